//! Looks at an agent's records as they pass, for what the recording as a whole must know.

use gpu_trace_common::record::{Decoded, Kind, Outcome};

/// `merge` remembers each of these until its process ends.
const LIMITS: [(Kind, u32, &str); 3] = [
    (
        Kind::QueueCreated,
        1 << 16,
        "it has made more than 65,536 queues",
    ),
    (
        Kind::CodeObject,
        1 << 20,
        "it has loaded more than 1,048,576 code objects",
    ),
    (Kind::Kernel, 1 << 22, "it has more than 4,194,304 kernels"),
];
const MAX_NOTICES: u32 = 50;
const MAX_NAME_BYTES: usize = 1 << 30;

/// An audit counts one agent's records against their limits, and notes whether a queue went
/// untimed.
#[derive(Default)]
pub struct Audit {
    counts: [u32; LIMITS.len()],
    name_bytes: usize,
    notices: u32,
    /// Why one of the process's queues has gone without GPU times.
    pub untimed_queue: Option<&'static str>,
}

impl Audit {
    /// One process must not use up the recording's remarks.
    pub fn admits_notice(&mut self) -> bool {
        self.notices = self.notices.saturating_add(1);
        self.notices <= MAX_NOTICES
    }

    /// An error says which limit the process has passed.
    pub fn admit(&mut self, record: &Decoded) -> Result<(), &'static str> {
        match record {
            Decoded::HandedBack(_) => self.untimed_queue = Some("its agent had to hand it back"),
            Decoded::Unseen(unseen) if unseen.has_run != 0 => {
                self.untimed_queue = Some("it ran packets without a doorbell through the runtime");
            }
            Decoded::Finish(finish) if finish.outcome == Outcome::NotStamped as u64 => {
                self.untimed_queue =
                    Some("it first ran without profiling; start the program with `gpu-trace run`");
            }
            Decoded::Kernel(kernel, symbol) => {
                self.name_bytes += size_of_val(kernel) + symbol.len()
            }
            _ => {}
        }
        if self.name_bytes > MAX_NAME_BYTES {
            return Err("the names of its kernels take more than 1 GiB");
        }
        let Some(position) = LIMITS
            .iter()
            .position(|&(limited, ..)| limited == record.kind())
        else {
            return Ok(());
        };
        let count = &mut self.counts[position];
        let (_, limit, refusal) = LIMITS[position];
        *count = count.saturating_add(1);
        if *count > limit { Err(refusal) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_limit_is_the_one_that_its_refusal_states() {
        for (kind, limit, refusal) in LIMITS {
            let mut audit = Audit::default();
            let zeros = [0; 128];
            let record = (0..zeros.len())
                .find_map(|length| Decoded::new(kind, &zeros[..length]))
                .unwrap();
            assert!((0..limit).all(|_| audit.admit(&record).is_ok()));
            assert_eq!(audit.admit(&record), Err(refusal));
            assert!(refusal.contains(&gpu_trace_text::count(limit.into())));
        }
    }
}
