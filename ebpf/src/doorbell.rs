//! Reports the packets that a doorbell write hands to the device.
//!
//! Threads that share a queue ring it in any order, and past slots that a neighbour has yet to write. They
//! also share its cursor without a lock: a race repeats packets, which the collector drops, and skips none.

use crate::{
    events::{Urgency, count_dropped, emit_completed, emit_with_stack},
    helpers::{apart, now, repeat, user, user_bytes},
    process::Caller,
};
use aya_ebpf::{bindings::BPF_NOEXIST, macros::map, maps::LruHashMap};
use core::{mem::offset_of, ops::ControlFlow};
use gpu_trace_common::{
    aql,
    hsa::{self, Queue, Signal},
    probe::Loss,
    record::{Doorbell, Frame, OVER_ADVANCE_PAUSE_NS, OverAdvance, UNREAD},
};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

/// The device may find a new queue's first packets by its write index, before any doorbell. So many of them are still
/// reported at the first one. The collector drops them if the queue is older than the recording.
const EARLY_PACKETS: u64 = 16;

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

/// `amd_queue_t` up to its read index. Each read of the program's memory costs far more than its bytes do.
#[repr(C)]
#[derive(FromBytes, IntoBytes)]
struct WholeQueue {
    queue: Queue,
    unused: [u64; 8],
    read_index: u64,
}

const _: () = assert!(offset_of!(WholeQueue, read_index) as u64 == Queue::READ_INDEX_OFFSET);

/// The code that wrote a doorbell.
pub struct Ringer {
    pub frame: Frame,
    /// The write index is taken to be at least this.
    pub reserved: u64,
}

/// A doorbell write, and its queue at that moment.
#[derive(Default)]
struct Write {
    pid: u32,
    tid: u32,
    time: u64,
    value: u64,
    address: u64,
    id: u64,
    ring: u64,
    /// 0 if the queue could not be read.
    slots: u64,
    read_index: u64,
    write_index: u64,
}

/// `address` is the queue's. A write of an unknown `value` is taken to be for all that has been reserved.
#[inline(always)]
pub fn written(caller: &Caller, address: u64, value: Option<u64>, ringer: &Ringer) {
    let mut write = Write {
        pid: caller.pid,
        tid: caller.tid,
        time: now(),
        address,
        ..Write::default()
    };
    apart(|| write.read_queue());
    if write.slots == 0 {
        return;
    }
    write.write_index = write.write_index.max(ringer.reserved);
    write.value = value.unwrap_or(write.write_index.wrapping_sub(1));
    apart(|| {
        let Some(shared) = write.cursor(caller) else {
            return count_dropped(Loss::Packet);
        };
        // SAFETY: a map entry outlives a running program, and racing writers store whole words.
        unsafe {
            shared.write_volatile(write.scan(write.judge(shared.read_volatile(), &ringer.frame)))
        };
    });
}

/// `signal_field` is where the runtime's queue object points to its doorbell signal. The probed code also serves
/// queues that only a tool reads, whose doorbell is an ordinary signal.
#[inline(always)]
pub fn hardware_queue(signal_field: u64) -> Option<u64> {
    let (address, mut queue) = (user(signal_field)?, 0);
    apart(|| {
        queue = user::<Signal>(address)
            .filter(|it| it.kind == hsa::DOORBELL)
            .map_or(0, |it| it.queue)
    });
    (queue != 0).then_some(queue)
}

impl Write {
    #[inline(always)]
    fn read_queue(&mut self) {
        let mut whole = WholeQueue::new_zeroed();
        if user_bytes(self.address, whole.as_mut_bytes()) && whole.queue.is_plausible() {
            let WholeQueue {
                queue, read_index, ..
            } = &whole;
            (self.id, self.ring, self.slots) = (queue.id, queue.ring, queue.slots.into());
            (self.read_index, self.write_index) = (*read_index, queue.write_index);
        }
    }

    #[inline(always)]
    fn cursor(&self, caller: &Caller) -> Option<*mut Cursor> {
        let key = QueueKey {
            pid: self.pid.into(),
            first_seen: caller.first_seen,
            address: self.address,
            id: self.id,
        };
        CURSORS.get_ptr_mut(&key).or_else(|| {
            // Of a queue that is older than the probe, the packets still waiting are worth knowing.
            let start = if self.read_index <= EARLY_PACKETS {
                0
            } else {
                self.read_index
            };
            let cursor = Cursor {
                reported: start,
                scanned: start,
                last_over_advance: 0,
            };
            let _ = CURSORS.insert(&key, cursor, BPF_NOEXIST.into());
            CURSORS.get_ptr_mut(&key)
        })
    }

    #[inline(always)]
    fn slot_address(&self, index: u64) -> u64 {
        self.ring
            .wrapping_add((index & (self.slots - 1)) * size_of::<aql::Packet>() as u64)
    }

    /// The write index only grows, and was read after the value was chosen, so no legal order of producers is blamed.
    #[inline(always)]
    fn judge(&self, mut cursor: Cursor, frame: &Frame) -> Cursor {
        let Self {
            pid,
            tid,
            time,
            value,
            address: queue_address,
            id: queue,
            write_index,
            ..
        } = *self;
        if value.wrapping_add(1) > write_index
            && time >= cursor.last_over_advance + OVER_ADVANCE_PAUSE_NS
        {
            cursor.last_over_advance = time;
            let record = || OverAdvance {
                time,
                tid,
                padding: 0,
                queue,
                queue_address,
                value,
                write_index,
                frame: *frame,
            };
            emit_with_stack(pid, frame.sp, record);
        }
        cursor
    }

    #[inline(always)]
    fn scan(&self, mut cursor: Cursor) -> Cursor {
        let slots = self.slots;
        // Later slots hold nothing yet, or the previous lap's packets, whatever the doorbell says.
        let end = self
            .value
            .wrapping_add(1)
            .min(self.write_index)
            .min(self.read_index.wrapping_add(slots));
        // Producers may already be filling earlier slots again. The collector counts what it never hears of.
        let intact = self.write_index.saturating_sub(slots).min(self.read_index);
        cursor.reported = cursor.reported.max(intact);

        if self.value < intact {
            self.report(self.value, false);
        }

        let still_empty = cursor.reported < cursor.scanned && !self.is_written(cursor.reported);
        let (start, end) = if still_empty {
            (cursor.scanned, end)
        } else {
            (cursor.reported, end.max(cursor.scanned))
        };
        let mut index = start.min(self.value).max(intact);
        cursor.scanned = cursor.scanned.max(end);
        repeat(end.saturating_sub(index).min(slots) as u32, || {
            // The device may have consumed the ringer's own packet already, and not yet said so. Or it is unwritten.
            let is_own = index == self.value;
            let mut is_written = !is_own && self.is_written(index);
            if is_written || is_own {
                let was_empty = self.report(index, true);
                is_written |= !was_empty || index < self.read_index;
            }
            cursor.reported += u64::from(is_written && cursor.reported == index);
            index += 1;
            ControlFlow::Continue(())
        });
        cursor
    }

    /// A neighbour's doorbell can let the device consume a packet before its producer rings.
    #[inline(always)]
    fn is_written(&self, index: u64) -> bool {
        index < self.read_index
            || user::<u8>(self.slot_address(index)).is_some_and(|kind| kind != aql::INVALID)
    }

    /// Returns whether it found the slot empty.
    #[inline(always)]
    fn report(&self, index: u64, is_intact: bool) -> bool {
        let Self {
            pid,
            tid,
            time,
            value,
            address: queue_address,
            id: queue,
            read_index,
            ..
        } = *self;
        let (slots, packet) = (self.slots as u32, FromZeros::new_zeroed);
        let record = || Doorbell {
            time,
            tid,
            slots,
            queue_address,
            queue,
            value,
            read_index,
            index,
            packet: packet(),
        };
        let mut is_empty = false;
        let read_packet = |record: &mut Doorbell| {
            record.packet.header = UNREAD;
            let is_read =
                is_intact && user_bytes(self.slot_address(index), record.packet.as_mut_bytes());
            is_empty = is_read && record.packet.header as u8 == aql::INVALID;
            is_read || !is_intact
        };
        emit_completed(pid, Urgency::Routine, record, read_packet);
        is_empty
    }
}
