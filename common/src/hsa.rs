//! The HSA runtime's public structures, which are the same in ROCr 5.2 to 7.2.

use crate::layouts;

/// `amd_signal_t.kind` of a hardware queue's doorbell.
pub const DOORBELL: i64 = -1;

layouts! {
    /// This is the start of `amd_queue_t` (`amd_hsa_queue.h`), which itself starts with
    /// `hsa_queue_t`.
    pub struct Queue: 64 {
        pub kind: u32,
        pub features: u32,
        pub ring: u64,
        pub doorbell: u64,
        /// A power of two.
        pub slots: u32,
        pub reserved1: u32,
        pub id: u64,
        pub reserved2: [u64; 2],
        pub write_index: u64,
    }

    /// This is `amd_signal_t` (`amd_hsa_signal.h`). A signal's handle is its address.
    pub struct Signal: 64 {
        pub kind: i64,
        pub value: i64,
        pub event_mailbox: u64,
        pub event_id: u32,
        pub reserved1: u32,
        /// GPU ticks, written if the queue has profiling on.
        pub start_tick: u64,
        pub end_tick: u64,
        /// In a doorbell, this is the address of its queue.
        pub queue: u64,
        pub reserved2: u64,
    }

    /// This is `kernel_descriptor_t` (`AMDHSAKernelDescriptor.h`), which a packet's `kernel_object`
    /// points to.
    pub struct KernelDescriptor: 64 {
        pub lds_bytes: u32,
        pub scratch_bytes: u32,
        pub kernarg_bytes: u32,
        pub reserved0: u32,
        pub entry_offset: i64,
        pub reserved1: [u32; 5],
        pub rsrc3: u32,
        pub rsrc1: u32,
        pub rsrc2: u32,
        pub properties: u16,
        pub reserved2: [u16; 3],
    }

    /// This is the start of glibc's `r_debug`. The runtime lists its code objects in one,
    /// `_amdgpu_r_debug`.
    pub struct DebugHead: 16 {
        pub version: u32,
        pub padding: u32,
        pub first: u64,
    }

    /// This is glibc's `link_map`, which is one entry in the list of code objects.
    pub struct LinkMap: 40 {
        pub load_delta: u64,
        pub uri: u64,
        pub dynamic: u64,
        pub next: u64,
        pub previous: u64,
    }

    /// This is `ApiTableVersion` (`hsa_api_trace.h`), which starts every table of entry points.
    pub struct TableVersion: 16 {
        pub major: u32,
        /// The header calls this the minor version, but it holds the size of the table.
        pub bytes: u32,
        pub step: u32,
        pub reserved: u32,
    }
}

impl Queue {
    pub const READ_INDEX_OFFSET: u64 = 128;
    /// A larger ring is not believed. The runtime allows 131,072 slots.
    pub const MAX_SLOTS: u32 = 1 << 20;
    /// The bit of `features` that a queue for kernels has.
    pub const KERNEL_DISPATCH: u32 = 1;

    /// Whether this can be a ring of AQL packets. A copy engine's queue has the same header and the same kind of
    /// doorbell, but it has no features, and counts in bytes.
    pub fn is_plausible(&self) -> bool {
        self.features & Self::KERNEL_DISPATCH != 0
            && self.slots.is_power_of_two()
            && self.slots <= Self::MAX_SLOTS
    }

    pub fn slot_address(&self, index: u64) -> u64 {
        self.ring.wrapping_add(
            (index & u64::from(self.slots.wrapping_sub(1)))
                * size_of::<crate::aql::Packet>() as u64,
        )
    }
}
