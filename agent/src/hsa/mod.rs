//! The HSA runtime, behind safe types. The agent links against no ROCm library.

mod executable;
mod private;
mod queue;
mod signal;
pub mod table;

pub use executable::{Executable, LoadedCode, LoadedKernel};
pub use private::{Interception, LastHandler};
pub use queue::Queue;
pub use signal::Signal;
pub use table::{RootTable, Tables};

use gpu_trace_common::record::GpuAddress;

/// `hsa_status_t`.
pub type Status = u32;
pub const SUCCESS: Status = 0;

/// `hsa_agent_t`. The runtime checks these handles itself.
#[repr(transparent)]
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Gpu(u64);

impl Gpu {
    pub fn all() -> Vec<Self> {
        extern "C" fn collect(agent: Gpu, gpus: &mut Vec<Gpu>) -> Status {
            const DEVICE: u32 = 17;
            const GPU: u32 = 1;
            gpus.extend(Some(agent).filter(|agent| agent.number(DEVICE) == GPU));
            SUCCESS
        }
        let mut gpus = Vec::new();
        table::ITERATE_AGENTS.original()(collect, &mut gpus);
        gpus
    }

    /// For an attribute of 32 bits.
    pub fn number(self, attribute: u32) -> u32 {
        let mut value = 0u32;
        // SAFETY: there is room for the attribute.
        unsafe { table::AGENT_GET_INFO.original()(self, attribute, (&raw mut value).cast()) };
        value
    }

    pub fn address(self) -> GpuAddress {
        const DRIVER_NODE_ID: u32 = 0xa004;
        const BDFID: u32 = 0xa006;
        const DOMAIN: u32 = 0xa00f;
        let [node, pci_location, pci_domain] = [DRIVER_NODE_ID, BDFID, DOMAIN].map(|attribute| self.number(attribute));
        GpuAddress { node, pci_domain, pci_location }
    }

    /// In the driver's system clock, `CLOCK_BOOTTIME`. May make a system call.
    pub fn time_of(self, tick: u64) -> Option<u64> {
        let mut time = 0;
        // SAFETY: the pointer is to a local.
        (unsafe { table::CONVERT_TICK.original()(self, tick, &mut time) } == SUCCESS).then_some(time)
    }
}
