//! Notices changes to the host memory that the program's kernels can reach. They can never be undone.

use super::inventory::Pinning;
use crate::{os, timeline::cause};
use gpu_trace_common::counters::THREAD_NAME;
use std::{
    ops::Range,
    sync::mpsc::{self, Receiver, Sender},
    time::Duration,
};
use xxhash_rust::xxh3::Xxh3;

const HIP_PATIENCE: Duration = Duration::from_secs(1);

type Regions = Vec<(Range<usize>, Pinning)>;

/// Takes HIP's own buffers out of a list. It asks HIP on a thread of its own, since the answer needs a lock that the
/// program may hold while it waits for the replay, as in `hipDeviceReset`.
pub struct Sieve {
    questions: Sender<Regions>,
    answers: Receiver<Regions>,
    /// The last question has yet to be answered.
    is_overdue: bool,
}

pub struct HostMemory(Regions);

impl Sieve {
    pub fn new() -> Self {
        let ((questions, asked), (answered, answers)) = (mpsc::channel::<Regions>(), mpsc::channel());
        // Without the thread, every question goes unanswered at once.
        let _ = os::spawn_deaf(THREAD_NAME, move || {
            for mut regions in asked {
                cause::unrecorded(|| {
                    regions.retain(|(region, pinning)| !pinning.by.is_some_and(|hip| hip.keeps_to_itself(region.start)))
                });
                let _ = answered.send(regions);
            }
        });
        Self { questions, answers, is_overdue: false }
    }

    /// The runtime's regions must stay allocated for as long as the result lives. With no answer, all are the program's.
    pub fn sift(&mut self, mut all: Regions, arguments: Range<usize>) -> HostMemory {
        claim_those_named(&mut all, arguments);
        if self.is_overdue && self.answers.try_recv().is_err() {
            return HostMemory(all);
        }
        let _ = self.questions.send(all.clone());
        let answer = self.answers.recv_timeout(HIP_PATIENCE);
        self.is_overdue = answer.is_err();
        HostMemory(answer.unwrap_or(all))
    }
}

/// HIP gives a kernel some buffers of its own, such as the one for a buffered `printf`.
fn claim_those_named(regions: &mut Regions, arguments: Range<usize>) {
    let holds_them = |region: &Range<usize>| region.start <= arguments.start && arguments.end <= region.end;
    if !regions.iter().any(|(region, pinning)| pinning.locks == 0 && holds_them(region)) {
        return;
    }
    // SAFETY: see `sift`. They stay as they are until their kernel has ended.
    let bytes = unsafe { std::slice::from_raw_parts(arguments.start as *const u8, arguments.len()) };
    let words = || bytes.as_chunks().0.iter().copied().map(usize::from_ne_bytes);
    let named = regions.iter_mut().filter(|(region, _)| !holds_them(region) && words().any(|it| region.contains(&it)));
    named.for_each(|(_, pinning)| pinning.by = None);
}

impl HostMemory {
    pub fn fingerprint(&self) -> u128 {
        const PIECE: usize = 1 << 20;
        let mut hasher = Xxh3::new();
        for (region, pinning) in &self.0 {
            if pinning.locks > 0 {
                // The program can unmap its own pages while they are locked.
                region.clone().step_by(PIECE).for_each(|at| hasher.update(&os::peek(at, PIECE.min(region.end - at))));
            } else {
                // SAFETY: see `sift`. A write at the same time only changes the hash.
                hasher.update(unsafe { std::slice::from_raw_parts(region.start as *const u8, region.len()) });
            }
        }
        hasher.digest128()
    }
}
