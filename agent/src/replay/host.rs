//! The host memory that the GPU can reach. The CPU uses it at any time, so a kernel's writes to it can never be undone.

use super::{
    allocation_tracker::{Footprint, HostRegion},
    reach::Target,
};
use crate::{api_trace::call_context, os};
use gpu_trace_common::counters::{Shortfall, THREAD_NAME};
use std::{
    collections::BTreeSet,
    sync::mpsc::{self, Receiver, Sender},
    time::Duration,
};
use xxhash_rust::xxh3::Xxh3;
use zerocopy::FromBytes;

const HIP_TIMEOUT: Duration = Duration::from_secs(1);

/// Tells HIP's own buffers from the program's. It asks HIP on a thread of its own, since the answer needs a lock that
/// the program may hold while it waits for the replay, as in `hipDeviceReset`.
pub struct HipBufferFilter {
    questions: Sender<Vec<HostRegion>>,
    answers: Receiver<Vec<Role>>,
    /// The last question has yet to be answered.
    is_overdue: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// The program's, for all we know.
    Program,
    /// HIP's staging buffers and pools of arguments, which change all the time. After the first pass, the program's too.
    Ignored,
    /// One of HIP's that the kernel can reach, such as those for `printf`.
    LentToKernel,
}

/// The pinned memory of one replay, and what is expected of each region.
pub struct HostMemory {
    regions: Vec<HostRegion>,
    roles: Vec<Role>,
}

impl HipBufferFilter {
    pub fn new() -> Self {
        let (questions, asked) = mpsc::channel::<Vec<HostRegion>>();
        let (answered, answers) = mpsc::channel();
        let role_of = |region: &HostRegion| match region.pinned_by {
            Some(hip) if hip.keeps_to_itself(region.addresses.start) => Role::Ignored,
            _ => Role::Program,
        };
        // Without the thread, every question goes unanswered at once.
        let _ = os::spawn_with_signals_blocked(THREAD_NAME, move || {
            for regions in asked {
                let _ = answered.send(call_context::unrecorded(|| {
                    regions.iter().map(role_of).collect()
                }));
            }
        });
        Self {
            questions,
            answers,
            is_overdue: false,
        }
    }

    /// The runtime's regions must stay allocated for as long as the result lives.
    pub fn sift(&mut self, regions: Vec<HostRegion>) -> HostMemory {
        let roles = self
            .ask(&regions)
            .unwrap_or_else(|| vec![Role::Program; regions.len()]);
        HostMemory { regions, roles }
    }

    fn ask(&mut self, regions: &[HostRegion]) -> Option<Vec<Role>> {
        if self.is_overdue {
            self.answers.try_recv().ok()?;
        }
        let _ = self.questions.send(regions.into());
        let answer = self.answers.recv_timeout(HIP_TIMEOUT).ok();
        self.is_overdue = answer.is_none();
        answer
    }
}

impl HostMemory {
    /// Fails unless each write that a kernel could make to what it has `reached` is harmless to repeat, or sure to show.
    pub fn admit(
        &mut self,
        reached: &BTreeSet<Target>,
        all: &Footprint,
        is_for_hip: bool,
    ) -> Result<(), Shortfall> {
        for &target in reached {
            match target {
                Target::Device(_) => {}
                Target::Signal => return Err(Shortfall::ReachesHost),
                Target::Host(region) if self.roles[region] == Role::Program => {
                    if !is_for_host_calls(&self.regions[region], all) {
                        return Err(Shortfall::ReachesHost);
                    }
                    self.roles[region] = Role::LentToKernel;
                }
                // Nobody looks at what one of HIP's copies has written until it has completed.
                Target::Host(_) if is_for_hip => {}
                Target::Host(region) => self.roles[region] = Role::LentToKernel,
            }
        }
        Ok(())
    }

    pub fn keep_only_reached(&mut self) {
        for role in self.roles.iter_mut().filter(|role| **role == Role::Program) {
            *role = Role::Ignored;
        }
    }

    /// Of all that is not ignored. It shows the writes of a kernel whose pointer the search could not recognize.
    pub fn fingerprint(&self) -> u128 {
        const PIECE: usize = 1 << 20;
        let mut hasher = Xxh3::new();
        for (region, _) in self
            .regions
            .iter()
            .zip(&self.roles)
            .filter(|&(_, &role)| role != Role::Ignored)
        {
            let addresses = &region.addresses;
            if region.locks > 0 {
                // The program can unmap its own pages while they are locked.
                for start in addresses.clone().step_by(PIECE) {
                    hasher.update(&os::peek(start, PIECE.min(addresses.end - start)));
                }
            } else {
                // SAFETY: see `sift`. A write at the same time only changes the hash.
                hasher.update(unsafe {
                    std::slice::from_raw_parts(addresses.start as *const u8, addresses.len())
                });
            }
        }
        hasher.digest128()
    }
}

/// HIP gives every kernel that could `assert` or `printf` a buffer for calls to the host. Each call advances a tag in it
/// for good, so its fingerprint does prove that there was none. It begins with the addresses of its headers and its
/// payloads, and the handle of its signal (`HostcallBuffer` in CLR's `devhostcall.hpp`).
fn is_for_host_calls(region: &HostRegion, all: &Footprint) -> bool {
    let start = os::peek(region.addresses.start, size_of::<[usize; 3]>());
    let Ok([headers, payloads, signal]) = <[usize; 3]>::read_from_bytes(&start) else {
        return false;
    };
    region.pinned_by.is_some()
        && region.addresses.contains(&headers)
        && region.addresses.contains(&payloads)
        && all.signals.iter().any(|known| known.start == signal)
}
