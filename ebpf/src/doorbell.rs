//! Reports the packets that a doorbell write hands to the device.
//!
//! Threads that share a queue ring it in any order, and past slots that a neighbour has yet to write. They
//! also share its cursor without a lock: a race repeats packets, which the collector drops, and skips none.

use crate::{
    events::{Urgency, count_dropped, emit, emit_with_stack},
    helpers::{now, repeat, user},
    process::Caller,
};
use aya_ebpf::{bindings::BPF_NOEXIST, macros::map, maps::LruHashMap};
use core::{mem::offset_of, ops::ControlFlow};
use gpu_trace_common::{
    aql,
    hsa::{self, Queue, Signal},
    probe::Loss,
    record::{Doorbell, Frame, OVER_ADVANCE_PAUSE_NS, OverAdvance},
};

#[repr(C)]
struct QueueKey {
    pid: u64,
    first_seen: u64,
    address: u64,
    id: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Cursor {
    /// Every packet below this one has been reported.
    reported: u64,
    /// Every slot below this one has been looked at. It is ahead of `reported` after a slot that was empty.
    scanned: u64,
    last_over_advance: u64,
}

#[map]
static CURSORS: LruHashMap<QueueKey, Cursor> = LruHashMap::with_max_entries(16384, 0);

/// The code that wrote a doorbell.
pub struct Ringer {
    pub frame: Frame,
    /// The write index is taken to be at least this.
    pub reserved: u64,
}

/// A doorbell write, and its queue at that moment.
struct Write {
    pid: u32,
    tid: u32,
    time: u64,
    value: u64,
    address: u64,
    queue: Queue,
    read_index: u64,
}

/// `address` is the queue's. A write of an unknown `value` is taken to be for all that has been reserved.
#[inline(never)]
pub fn written(caller: &Caller, address: u64, value: Option<u64>, ringer: &Ringer) {
    let Some(read_index) = user(address.wrapping_add(Queue::READ_INDEX_OFFSET)) else { return };
    let Some(mut queue) = user::<Queue>(address).filter(Queue::is_plausible) else { return };
    queue.write_index = queue.write_index.max(ringer.reserved);
    let key = QueueKey { pid: caller.pid.into(), first_seen: caller.first_seen, address, id: queue.id };
    let Some(shared) = CURSORS.get_ptr_mut(&key).or_else(|| {
        // Of a queue that is older than the probe, the packets still waiting are worth knowing.
        let cursor = Cursor { reported: read_index, scanned: read_index, last_over_advance: 0 };
        let _ = CURSORS.insert(&key, cursor, BPF_NOEXIST.into());
        CURSORS.get_ptr_mut(&key)
    }) else {
        return count_dropped(Loss::Packet);
    };
    let value = value.unwrap_or(queue.write_index.wrapping_sub(1));
    let write = Write { pid: caller.pid, tid: caller.tid, time: now(), value, address, queue, read_index };
    // SAFETY: a map entry outlives a running program, and racing writers store whole words.
    unsafe { shared.write_volatile(write.scan(write.judge(shared.read_volatile(), &ringer.frame))) };
}

/// `signal_field` is where the runtime's queue object points to its doorbell signal. The probed code also serves
/// queues that only a tool reads, whose doorbell is an ordinary signal.
#[inline(always)]
pub fn hardware_queue(signal_field: u64) -> Option<u64> {
    let signal: u64 = user(signal_field)?;
    if user::<i64>(signal)? != hsa::DOORBELL {
        return None;
    }
    user(signal.wrapping_add(offset_of!(Signal, queue) as u64))
}

impl Write {
    /// The write index only grows, and was read after the value was chosen, so no legal order of producers is blamed.
    #[inline(always)]
    fn judge(&self, mut cursor: Cursor, frame: &Frame) -> Cursor {
        let Self { pid, tid, time, value, address: queue_address, queue: Queue { id: queue, write_index, .. }, .. } =
            *self;
        if value.wrapping_add(1) > write_index && time >= cursor.last_over_advance + OVER_ADVANCE_PAUSE_NS {
            cursor.last_over_advance = time;
            let record =
                || OverAdvance { time, tid, padding: 0, queue, queue_address, value, write_index, frame: *frame };
            emit_with_stack(pid, frame.sp, record);
        }
        cursor
    }

    #[inline(always)]
    fn scan(&self, mut cursor: Cursor) -> Cursor {
        let slots = u64::from(self.queue.slots);
        // Later slots hold nothing yet, or the previous lap's packets, whatever the doorbell says.
        let end = self.value.wrapping_add(1).min(self.queue.write_index).min(self.read_index.wrapping_add(slots));
        // Producers may already be filling earlier slots again. The collector counts what it never hears of.
        let intact = self.queue.write_index.saturating_sub(slots).min(self.read_index);
        cursor.reported = cursor.reported.max(intact);

        let still_empty = cursor.reported < cursor.scanned && !self.is_written(cursor.reported);
        let (start, end) = if still_empty { (cursor.scanned, end) } else { (cursor.reported, end.max(cursor.scanned)) };
        let mut index = start.min(self.value).max(intact);
        cursor.scanned = cursor.scanned.max(end);
        repeat(end.saturating_sub(index).min(slots) as u32, || {
            if self.is_written(index) {
                self.report(index);
                cursor.reported += u64::from(cursor.reported == index);
            }
            index += 1;
            ControlFlow::Continue(())
        });
        cursor
    }

    /// A neighbour's doorbell can let the device consume a packet before its own producer rings.
    #[inline(always)]
    fn is_written(&self, index: u64) -> bool {
        index == self.value
            || index < self.read_index
            || user::<u8>(self.queue.slot_address(index)).is_some_and(|kind| kind != aql::INVALID)
    }

    #[inline(always)]
    fn report(&self, index: u64) {
        let Self { pid, tid, time, value, address: queue_address, read_index, .. } = *self;
        let Queue { slots, id: queue, .. } = self.queue;
        let Some(packet) = user(self.queue.slot_address(index)) else { return count_dropped(Loss::Packet) };
        emit(pid, Urgency::Routine, || Doorbell {
            time,
            tid,
            slots,
            queue_address,
            queue,
            value,
            read_index,
            index,
            packet,
        });
    }
}
