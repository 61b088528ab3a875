//! A queue's indices, doorbell and ring.

use super::{Gpu, SUCCESS, Signal, table};
use crate::os;
use gpu_trace_common::{
    aql::{self, Packet},
    hsa::Queue as Layout,
};
use std::{
    hint::cold_path,
    mem::offset_of,
    num::NonZeroUsize,
    ptr,
    sync::atomic::{
        AtomicU16, AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
    },
};

/// This is a live `hsa_queue_t*`. Only the runtime makes these, and the agent lets go of each before it is destroyed.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Queue(pub(super) NonZeroUsize);

/// These are the index words that the device shares, unless another tool has put itself between.
#[derive(Clone, Copy)]
pub struct HardwareIndices(Queue);

impl HardwareIndices {
    #[inline(always)]
    fn word(&self, offset: usize) -> Option<&AtomicU64> {
        if !table::ARE_INDICES_PLAIN.load(Relaxed) {
            cold_path();
            return None;
        }
        // SAFETY: the queue is live, and every `hsa_queue_t` starts an `amd_queue_t`.
        Some(unsafe { AtomicU64::from_ptr((self.0.address() as *mut u64).byte_add(offset)) })
    }

    pub fn read(self) -> u64 {
        // Acquire: pairs with the device's write, after which it is done with those slots.
        self.word(Layout::READ_INDEX_OFFSET as usize)
            .map_or_else(|| self.0.read_index(), |word| word.load(Acquire))
    }

    pub fn write(self) -> u64 {
        // Acquire: pairs with the store in `set_write`, and with the runtime's.
        self.word(offset_of!(Layout, write_index))
            .map_or_else(|| self.0.write_index(), |word| word.load(Acquire))
    }

    /// Prefetches the write index. The device has had its cache line, which would otherwise be fetched once to read and
    /// again to write.
    pub fn expect_write(self) {
        if let Some(word) = self.word(offset_of!(Layout, write_index)) {
            os::prefetch(word);
        }
    }

    pub fn set_write(self, index: u64) {
        os::flush_stores();
        match self.word(offset_of!(Layout, write_index)) {
            // Release: pairs with the device's read, and follows the packets.
            Some(word) => word.store(index, Release),
            None => self.0.set_write_index(index),
        }
    }
}

/// Reads one of the fields that never change.
macro_rules! fixed {
    ($queue:expr, $field:ident) => {
        // SAFETY: the queue is live.
        unsafe { (*($queue.address() as *const Layout)).$field }
    };
}

impl Queue {
    pub fn is_cooperative(self) -> bool {
        const COOPERATIVE: u32 = 2;
        fixed!(self, kind) == COOPERATIVE
    }

    pub fn address(self) -> usize {
        self.0.get()
    }

    pub fn id(self) -> u64 {
        fixed!(self, id)
    }

    pub fn slots(self) -> u32 {
        fixed!(self, slots)
    }

    /// Returns false for a copy engine's queue, and for one that the program serves itself.
    pub fn runs_kernels(self) -> bool {
        fixed!(self, features) & Layout::KERNEL_DISPATCH != 0
    }

    /// Returns the GPU of a hardware queue.
    pub fn gpu(self) -> Option<Gpu> {
        const AGENT: u32 = 0;
        let Some(get_info) = table::QUEUE_GET_INFO.if_present() else {
            return match &Gpu::all()[..] {
                &[only] => Some(only),
                gpus => self.gpu_among(gpus),
            };
        };
        let mut gpu = Gpu::default();
        // SAFETY: the attribute is an agent's handle.
        (unsafe { get_info(self, AGENT, (&raw mut gpu).cast()) } == SUCCESS).then_some(gpu)
    }

    pub fn doorbell(self) -> Option<Signal> {
        NonZeroUsize::new(fixed!(self, doorbell) as usize).map(Signal)
    }

    /// A counted queue's handle is a copy of a hardware queue's header, with that queue's doorbell. Returns that
    /// queue, or else this one.
    pub fn behind_handle(self) -> Self {
        self.doorbell().and_then(Signal::queue).unwrap_or(self)
    }

    /// Returns false for a queue that a tool reads in the device's place.
    pub fn is_hardware(self) -> bool {
        self.doorbell().and_then(Signal::queue) == Some(self) && self.slots().is_power_of_two()
    }

    /// Makes the device write ticks into completion signals. It may look only once, before the first packet.
    pub fn enable_profiling(self) -> bool {
        table::SET_PROFILING.original()(self, 1) == SUCCESS
    }

    pub fn read_index(self) -> u64 {
        table::LOAD_READ_INDEX.original()(self)
    }

    pub fn write_index(self) -> u64 {
        table::LOAD_WRITE_INDEX[0].original()(self)
    }

    pub fn set_write_index(self, index: u64) {
        table::STORE_WRITE_INDEX[0].original()(self, index);
    }

    /// Gives direct access to the indices of a hardware queue; of any other they are only a hint. The launch path uses
    /// them seven times, and a call costs many times as much as a load.
    pub fn indices(self) -> HardwareIndices {
        HardwareIndices(self)
    }

    pub fn ring(self, value: u64) {
        if let Some(doorbell) = self.doorbell() {
            table::SIGNAL_STORE[0].original()(doorbell, value as i64);
        }
    }

    fn slot(self, index: u64) -> *mut Packet {
        (fixed!(self, ring) as *mut Packet)
            .wrapping_add((index & u64::from(self.slots() - 1)) as usize)
    }

    pub fn is_written(self, index: u64) -> bool {
        // SAFETY: the slot is in the ring, and starts with its header.
        let header = unsafe { AtomicU16::from_ptr(self.slot(index).cast()) };
        // Acquire: pairs with the producer's store of the header, which follows the packet's body.
        header.load(Acquire) as u8 != aql::INVALID
    }

    /// The packet must have been written.
    pub fn packet(self, index: u64) -> Packet {
        // SAFETY: the slot is in the ring, and any bytes are a packet.
        unsafe { self.slot(index).read() }
    }

    /// The device must not have been told of the slot yet.
    pub fn write(self, index: u64, packet: Packet) {
        // SAFETY: the slot is in the ring, and starts with its header.
        unsafe {
            self.slot(index).write_volatile(Packet {
                header: aql::INVALID.into(),
                ..packet
            });
            os::flush_stores();
            // Release: pairs with the device's read of the header.
            AtomicU16::from_ptr(self.slot(index).cast()).store(packet.header, Release);
        }
    }

    /// Does what the runtime does with a marker that comes before slot `index`. Returns false for any other packet.
    pub fn call_marker(self, packet: &Packet, index: u64) -> bool {
        type Callback = unsafe extern "C" fn(*const Packet, Queue, u64);
        const CALLBACK_OFFSET: usize = 8;
        if is_marker(packet) {
            let marker = ptr::from_ref(packet);
            // SAFETY: a marker holds such a function there, which its tool expects to be called like this.
            unsafe {
                marker.byte_add(CALLBACK_OFFSET).cast::<Callback>().read()(marker, self, index)
            };
        }
        is_marker(packet)
    }

    /// The packet must have been written, and the device must not have been told of it yet.
    pub fn set_completion_signal(self, index: u64, signal: Option<Signal>) {
        // SAFETY: the slot is in the ring.
        unsafe {
            (&raw mut (*self.slot(index)).completion_signal)
                .write_volatile(signal.map_or(0, Signal::handle))
        };
    }
}

/// A marker holds a callback for the runtime of an intercepted queue, and takes no slot in the device's ring.
pub fn is_marker(packet: &Packet) -> bool {
    const INTERCEPT_MARKER: u8 = 0xfe;
    packet.kind() == aql::VENDOR && packet.setup as u8 == INTERCEPT_MARKER
}
