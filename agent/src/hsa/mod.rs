//! The HSA runtime, behind safe types. The agent links against no ROCm library.

mod executable;
mod queue;
mod signal;
pub mod table;

pub use executable::{Executable, LoadedCode, LoadedKernel};
pub use queue::Queue;
pub use signal::Signal;
pub use table::{RootTable, Tables};

use gpu_trace_common::record::GpuAddress;

/// `hsa_status_t`.
pub type Status = u32;
pub const SUCCESS: Status = 0;

/// `hsa_agent_t`. The runtime checks these handles itself.
#[repr(transparent)]
#[derive(Clone, Copy, Default)]
pub struct Gpu(u64);

impl Gpu {
    pub fn address(self) -> GpuAddress {
        const DRIVER_NODE_ID: u32 = 0xa004;
        const BDFID: u32 = 0xa006;
        const DOMAIN: u32 = 0xa00f;
        let [node, pci_location, pci_domain] = [DRIVER_NODE_ID, BDFID, DOMAIN].map(|attribute| {
            let mut value = 0u32;
            // SAFETY: each of these attributes is 32 bits.
            unsafe { table::AGENT_GET_INFO.original()(self, attribute, (&raw mut value).cast()) };
            value
        });
        GpuAddress { node, pci_domain, pci_location }
    }

    /// In the driver's system clock, `CLOCK_BOOTTIME`. May make a system call.
    pub fn time_of(self, tick: u64) -> Option<u64> {
        let mut time = 0;
        // SAFETY: the pointer is to a local.
        (unsafe { table::CONVERT_TICK.original()(self, tick, &mut time) } == SUCCESS).then_some(time)
    }
}
