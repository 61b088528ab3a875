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
pub struct Sieve(Sender<(Regions, Sender<Regions>)>);

pub struct Sifting {
    all: Regions,
    answer: Receiver<Regions>,
}

pub struct HostMemory(Regions);

impl Sieve {
    pub fn new() -> Self {
        let (sender, requests) = mpsc::channel::<(Regions, Sender<Regions>)>();
        // Without the thread, every request goes unanswered at once.
        let _ = os::spawn_deaf(THREAD_NAME, move || {
            cause::hide_thread();
            for (mut regions, answer) in requests {
                regions.retain(|(region, pinning)| !pinning.by.is_some_and(|hip| hip.keeps_to_itself(region.start)));
                let _ = answer.send(regions);
            }
        });
        Self(sender)
    }

    /// The runtime's regions must stay allocated for as long as the result lives.
    pub fn sift(&self, all: Regions) -> Sifting {
        let (sender, answer) = mpsc::channel();
        let _ = self.0.send((all.clone(), sender));
        Sifting { all, answer }
    }
}

impl Sifting {
    /// With no answer, all of it counts as the program's.
    pub fn finish(self) -> HostMemory {
        HostMemory(self.answer.recv_timeout(HIP_PATIENCE).unwrap_or(self.all))
    }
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
