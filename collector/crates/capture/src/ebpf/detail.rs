//! How much eBPF reports, and so what it costs.

use gpu_trace_common::probe::Site;
use gpu_trace_process::kfd;

use super::probe_sites::Probe;

/// This says how much the kernel programs report. Each level includes those before it.
#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    /// Processes and their rarer ioctls. Nothing in a process is probed.
    Queues,
    /// Also doorbells, and the code objects that name their kernels.
    Doorbells,
    /// Also every ioctl, and the runtime's waits.
    Everything,
}

impl Detail {
    /// The ring counts twice in our resident memory, as it is mapped twice.
    pub(super) fn ring_bytes(self) -> u32 {
        match self {
            Self::Queues => 1 << 20,
            Self::Doorbells => 8 << 20,
            Self::Everything => 64 << 20,
        }
    }

    pub(super) fn ignored_ioctls(self) -> u64 {
        if self == Self::Everything {
            0
        } else {
            kfd::FREQUENT.iter().map(|number| 1 << number).sum()
        }
    }

    /// Chooses those of `probes` that this level needs.
    pub(super) fn choose(self, probes: &[Probe]) -> Vec<Probe> {
        let is_call = |probe: &Probe| {
            matches!(
                Site::from_cookie(probe.cookie).0,
                Site::Enter { .. } | Site::Return { .. }
            )
        };
        probes
            .iter()
            .filter(|probe| self == Self::Everything || !is_call(probe))
            .cloned()
            .collect()
    }
}
