//! What only the runtime's C++ objects say. They are searched, never assumed: each find must prove itself, and every
//! read is one that cannot fault.

use super::{Gpu, Queue};
use crate::os;
use gpu_trace_common::{
    PAGE_BYTES,
    aql::Packet,
    hsa::{DOORBELL, Queue as QueueLayout, Signal as SignalLayout},
};
use std::{
    num::NonZeroUsize,
    sync::atomic::{
        AtomicUsize,
        Ordering::{Relaxed, Release},
    },
};
use zerocopy::FromBytes;

/// This is the offset from a signal's handle to the pointer to its object. A doorbell's object is part of its queue's.
const OBJECT_OFFSET: usize = 72;
const OBJECT_BYTES: usize = 640;
/// A queue's object starts with its links to other objects.
const HEAD_BYTES: usize = 128;

/// This is `hsa_amd_queue_intercept_handler`.
pub type LastHandler = unsafe extern "C" fn(*const Packet, u64, u64, usize, usize);

/// An interception is the inside of a queue that another tool intercepts.
pub struct Interception {
    /// The queue that the device reads.
    pub hardware: Queue,
    pub object: usize,
    /// Where the last of its handlers is.
    place: usize,
}

fn words(address: usize, bytes: usize) -> Vec<usize> {
    let is_pointer = address >= 1 << 16 && address.is_multiple_of(8);
    let bytes = if is_pointer {
        os::peek(address, bytes)
    } else {
        Vec::new()
    };
    bytes
        .as_chunks()
        .0
        .iter()
        .copied()
        .map(usize::from_ne_bytes)
        .collect()
}

pub(super) fn read<T: FromBytes>(address: usize) -> Option<T> {
    T::read_from_bytes(&os::peek(address, size_of::<T>())).ok()
}

/// Finds the copy of a table of entry points that the runtime keeps for its extensions. No tool is given that one.
pub(super) fn distance_to_copy(table: usize) -> Option<isize> {
    // The two are defined side by side, and each set of tables takes about 2 KiB.
    const REACH: usize = 16 << 10;
    const VERSION_BYTES: usize = 12;
    let version: [u8; VERSION_BYTES] = read(table)?;
    let start = table.checked_sub(REACH)?;
    let around = os::peek(start, 2 * REACH);
    (0..around.len())
        .step_by(8)
        .filter(|&offset| offset != REACH && around[offset..].starts_with(&version))
        .map(|offset| offset as isize - REACH as isize)
        .min_by_key(|distance| distance.abs())
}

impl Queue {
    fn doorbell_object(self) -> Option<usize> {
        read(self.doorbell()?.0.get() + OBJECT_OFFSET)
    }

    /// Finds the queue's GPU on runtimes that cannot be asked. A GPU's handle is the address of its object.
    pub(super) fn gpu_among(self, gpus: &[Gpu]) -> Option<Gpu> {
        let members = words(self.doorbell_object()?, OBJECT_BYTES);
        members
            .into_iter()
            .find_map(|member| gpus.iter().copied().find(|gpu| gpu.0 == member as u64))
    }

    /// Finds the word in which a hardware queue keeps its callback for errors. The callback's argument follows it, then
    /// one more word in older runtimes, and then the address and the size of a page for the runtime's own commands.
    pub fn error_callback(&self, is_code: impl Fn(usize) -> bool) -> Option<&AtomicUsize> {
        let object = self.doorbell_object()?;
        let ring = read::<QueueLayout>(self.address())?.ring as usize;
        let members = words(object, OBJECT_BYTES);
        let after_ring = members.iter().position(|&member| member == ring)? + 1;
        let is_page = |&[_, _, _, address, bytes]: &[usize; 5]| {
            address != 0
                && (address as u64).is_multiple_of(PAGE_BYTES)
                && u64::from(bytes as u32) == PAGE_BYTES
        };
        let first = after_ring + members[after_ring..].array_windows().position(is_page)?;
        let position = match (is_code(members[first]), is_code(members[first + 1])) {
            (true, false) => first,
            (false, true) => first + 1,
            _ => return None,
        };
        // SAFETY: the word is a member of the queue's object, and the queue is live.
        Some(unsafe { AtomicUsize::from_ptr((object as *mut usize).add(position)) })
    }

    pub fn interception(self) -> Option<Interception> {
        let doorbell = self.doorbell_object()?;
        let members = words(doorbell, OBJECT_BYTES);
        // A vector of functions and their arguments. That which runs last is the first, and takes the queue's object.
        members.array_windows().find_map(|&[start, end, capacity]| {
            let is_vector = start < end
                && end <= capacity
                && capacity - start <= 1024
                && (end - start) % 16 == 0;
            let &[_, object] = is_vector.then(|| words(start, 16))?.first_chunk()?;
            let head = (doorbell.checked_sub(object)? <= OBJECT_BYTES)
                .then(|| words(object, HEAD_BYTES))?;
            head.contains(&self.address()).then_some(())?;
            let wrapped = head
                .into_iter()
                .flat_map(|member| words(member, HEAD_BYTES));
            let hardware = wrapped
                .filter(|address| address.is_multiple_of(4096))
                .find_map(|address| self.twin(address))?;
            Some(Interception {
                hardware,
                object,
                place: start,
            })
        })
    }

    /// The hardware queue at `address`, if it is the one whose id this one has copied.
    fn twin(self, address: usize) -> Option<Self> {
        let queue = read::<QueueLayout>(address)
            .filter(|queue| queue.id == self.id() && queue.slots == self.slots())?;
        let doorbell: SignalLayout = read(queue.doorbell as usize)?;
        (doorbell.kind == DOORBELL && doorbell.queue == address as u64)
            .then(|| NonZeroUsize::new(address))?
            .map(Self)
    }
}

impl Interception {
    fn place(&self) -> &AtomicUsize {
        // SAFETY: tools register their handlers when they create a queue, so the vector no longer moves.
        unsafe { AtomicUsize::from_ptr(self.place as *mut usize) }
    }

    pub fn handler(&self) -> LastHandler {
        // SAFETY: the runtime calls it as one.
        unsafe { std::mem::transmute::<usize, LastHandler>(self.place().load(Relaxed)) }
    }

    pub fn set_handler(&self, handler: LastHandler) {
        // Release: the runtime reads it plainly, which on x86 is enough to see what the handler needs.
        self.place().store(handler as usize, Release);
    }
}
