//! A queue with one producer.

use std::{
    ptr::{null, null_mut},
    sync::atomic::{AtomicU32, Ordering},
};

use gpu_trace_common::{
    aql::{INVALID, Packet},
    hsa,
};

use super::{Agent, Runtime, Signal, call};
use crate::{Failure, Task};

const SLOTS: u32 = 256;

/// A queue takes packets in two steps: they are written into its ring, and then announced.
pub struct Queue {
    runtime: &'static Runtime,
    handle: *mut hsa::Queue,
    header: hsa::Queue,
    written: u64,
    announced: u64,
}

impl Queue {
    /// Like HIP's queues, it has its profiling bit from the start.
    pub fn new(runtime: &'static Runtime, gpu: &Agent) -> Result<Self, Failure> {
        const MULTI: u32 = 0;
        const ANY_SIZE: u32 = u32::MAX;
        let api = &runtime.api;
        let mut handle = null_mut();
        // SAFETY: the callback is optional, and the queue that the first call gives is an `amd_queue_t`.
        let header = unsafe {
            call!(
                api,
                hsa_queue_create(
                    gpu.handle,
                    SLOTS,
                    MULTI,
                    null(),
                    null_mut(),
                    ANY_SIZE,
                    ANY_SIZE,
                    &mut handle
                )
            )?;
            call!(api, hsa_amd_profiling_set_profiler_enabled(handle, 1))?;
            handle.read_volatile()
        };
        Ok(Self {
            runtime,
            handle,
            header,
            written: 0,
            announced: 0,
        })
    }

    /// Writes a valid packet into the next slot, and returns its index.
    pub fn write(&mut self, packet: Packet) -> Result<u64, Failure> {
        let index = self.written;
        let load_read_index = self.runtime.api.hsa_queue_load_read_index_scacquire;
        // SAFETY: the queue is never destroyed.
        let is_free =
            || index < unsafe { load_read_index(self.handle) } + u64::from(self.header.slots);
        self.runtime.poll(Task::Slot, is_free)?;
        let slot = self.slot(index);
        // SAFETY: the slot is in the ring, and the device has given it back.
        let first_word = unsafe {
            slot.write_volatile(Packet {
                header: INVALID.into(),
                ..packet
            });
            AtomicU32::from_ptr(slot.cast())
        };
        // Release: pairs with the device's fetch of the header, after which it reads the body.
        first_word.store(
            u32::from(packet.header) | u32::from(packet.setup) << 16,
            Ordering::Release,
        );
        self.written += 1;
        Ok(index)
    }

    /// Moves the write index past a packet that has been written, and rings for it.
    pub fn announce(&mut self, index: u64) {
        assert!((self.announced..self.written).contains(&index));
        let api = &self.runtime.api;
        // SAFETY: the queue and its doorbell are never destroyed.
        unsafe {
            (api.hsa_queue_add_write_index_screlease)(self.handle, index + 1 - self.announced);
            (api.hsa_signal_store_screlease)(self.header.doorbell, index as i64);
        }
        self.announced = index + 1;
    }

    pub fn submit(&mut self, packet: Packet) -> Result<u64, Failure> {
        let index = self.write(packet)?;
        self.announce(index);
        Ok(index)
    }

    pub fn read(&self, index: u64) -> Packet {
        // SAFETY: the slot is in the ring. The device may write there, so the read is volatile.
        unsafe { self.slot(index).read_volatile() }
    }

    /// Changes one word of a packet, so that it is valid at every moment.
    pub fn replace_signal(&mut self, index: u64, signal: Signal) {
        // SAFETY: the slot is in the ring.
        unsafe { (&raw mut (*self.slot(index)).completion_signal).write_volatile(signal.handle) };
    }

    fn slot(&self, index: u64) -> *mut Packet {
        self.header.slot_address(index) as *mut Packet
    }
}
