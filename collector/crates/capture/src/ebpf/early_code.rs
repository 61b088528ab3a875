//! A code object that was being loaded as the probes came is not in the runtime's list yet, and is never reported.
//!
//! So the list is read again at each of the process's first kernels. Its own come after at most three of the
//! runtime's, which upload the code.

use std::collections::HashSet;

use gpu_trace_common::aql::Packet;
use gpu_trace_process::outside::code::Loaded;

const FIRST_KERNELS: usize = 4;

/// This decides when one process's list of code objects is read again.
#[derive(Default)]
pub struct EarlyCode {
    pub had_late_probes: bool,
    /// The load delta and URI of each code object that has been read.
    read: HashSet<(u64, String)>,
    kernels: HashSet<u64>,
}

impl EarlyCode {
    pub fn may_be_missing(&mut self, packet: &Packet) -> bool {
        self.is_in_doubt()
            && packet
                .dispatch()
                .is_some_and(|dispatch| self.kernels.insert(dispatch.kernel_object))
    }

    /// Notes a code object that is about to be read. Returns false if an earlier reading has covered it.
    pub fn is_news(&mut self, code: &Loaded) -> bool {
        !self.had_late_probes || self.read.insert((code.load_delta, code.uri.clone()))
    }

    pub fn reported(&mut self, code: &Loaded) {
        if self.is_in_doubt() {
            self.is_news(code);
        }
    }

    fn is_in_doubt(&self) -> bool {
        self.had_late_probes && self.kernels.len() < FIRST_KERNELS
    }
}

#[cfg(test)]
mod tests {
    use gpu_trace_common::aql::DISPATCH;
    use zerocopy::FromZeros;

    use super::*;

    #[test]
    fn only_the_first_kernels_after_late_probes_have_the_list_read() {
        let reads = |had_late_probes| {
            let mut early = EarlyCode {
                had_late_probes,
                ..EarlyCode::default()
            };
            [1, 1, 2, 3, 4, 5].map(|kernel_object| {
                early.may_be_missing(&Packet {
                    header: DISPATCH.into(),
                    kernel_object,
                    ..Packet::new_zeroed()
                })
            })
        };
        assert_eq!(reads(true), [true, false, true, true, true, false]);
        assert_eq!(reads(false), [false; 6]);
    }
}
