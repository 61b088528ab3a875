//! Reads AQL queues.

use std::ops::Range;

use gpu_trace_common::{aql, hsa};
use gpu_trace_model::evidence::{COARSE_STEP, Comparison, Dependency, Packet, Queue, Slot};
use zerocopy::{FromZeros, IntoBytes, transmute};

use super::{agent::Shadow, signals};
use crate::outside::Memory;

const LEGACY_DOORBELL: i64 = -2;
const INACTIVE_SIGNAL_OFFSET: u64 = 192;
const HISTORY_SLOTS: u64 = 128;
const PENDING_SLOTS: u64 = 1024;
/// The runtime allows no larger ring.
const MAX_SLOTS_READ: u64 = 1 << 17;

/// A ring is an AQL queue that has been found in a process.
#[derive(Clone, Copy)]
pub struct Ring {
    pub address: u64,
    header: hsa::Queue,
}

/// A position tells how far a queue has come. It has made progress if either number has changed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Position {
    pub read_index: u64,
    /// The first packet that is still valid. A coarse read index lags behind it.
    pub frontier: u64,
}

impl Ring {
    /// The queue at `address`, if one is there: its doorbell must point back to it.
    pub fn at(memory: &Memory, address: u64) -> Option<Self> {
        let header = memory.peek::<hsa::Queue>(address)?;
        let fits = header.is_plausible() && header.ring != 0 && header.doorbell.is_multiple_of(64);
        let doorbell = fits.then(|| memory.peek::<hsa::Signal>(header.doorbell))??;
        let is_doorbell = [hsa::DOORBELL, LEGACY_DOORBELL].contains(&doorbell.kind);
        (is_doorbell && doorbell.queue == address).then_some(Self { address, header })
    }

    pub fn bytes(&self) -> u64 {
        u64::from(self.header.slots) * size_of::<aql::Packet>() as u64
    }

    /// The read index and the real write index, unless the queue is gone.
    fn indices(&self, memory: &Memory) -> Option<(u64, u64)> {
        // In this order, the read index is never seen past the write index unless it really is.
        let read_index = memory
            .get(self.address + hsa::Queue::READ_INDEX_OFFSET)
            .ok()?;
        let now = memory.get::<hsa::Queue>(self.address).ok()?;
        let is_same = hsa::Queue {
            write_index: self.header.write_index,
            ..now
        } == self.header;
        is_same.then_some((read_index, now.write_index))
    }

    /// The position, and whether anything may be outstanding. Three small reads at most.
    pub fn poll(&self, memory: &Memory, shadow: Option<Shadow>) -> Option<(Position, bool)> {
        let (read_index, published) = self.indices(memory)?;
        let write_index = published.max(shadow.map_or(0, |shadow| shadow.reserved));
        let near = self.slots(
            memory,
            read_index..write_index.min(read_index.saturating_add(COARSE_STEP)),
        );
        let consumed = near
            .iter()
            .take_while(|slot| !slot.valid && slot.packet != Packet::Blank)
            .count() as u64;
        // Our agent passes an unwritten slot on after a while. That is no progress, so the frontier does not depend on it.
        let frontier = read_index.saturating_add(consumed);
        let is_drained = frontier.min(published.max(read_index)) == write_index
            && (consumed == 0 || read_index.is_multiple_of(COARSE_STEP));
        Some((
            Position {
                read_index,
                frontier,
            },
            !is_drained,
        ))
    }

    pub fn id(&self) -> u64 {
        self.header.id
    }

    /// Of the packets from index `from` on, the last `count` that have been written, and the index after them.
    pub fn written_since(
        &self,
        memory: &Memory,
        from: u64,
        count: u64,
    ) -> Option<(u64, Vec<Slot>)> {
        let (read_index, write_index) = self.indices(memory)?;
        let size = u64::from(self.header.slots);
        let end = write_index.min(read_index.saturating_add(size));
        let mut slots = self.slots(memory, from.max(end.saturating_sub(count.min(size)))..end);
        // A slot that is only reserved still holds the packet of the lap before.
        let is_first_lap = |slot: &Slot| slot.index < size && slot.packet != Packet::Blank;
        let is_written = |slot: &Slot| slot.valid || slot.index < read_index || is_first_lap(slot);
        slots.truncate(
            slots
                .iter()
                .rposition(is_written)
                .map_or(0, |last| last + 1),
        );
        Some((
            slots.last().map_or(from.min(end), |last| last.index + 1),
            slots,
        ))
    }

    /// The completion signals of the last consumed packets, oldest first.
    pub fn last_signals(&self, memory: &Memory, Position { frontier, .. }: Position) -> Vec<u64> {
        let slots = self.slots(memory, frontier.saturating_sub(COARSE_STEP)..frontier);
        slots.iter().filter_map(|slot| slot.signal).collect()
    }

    /// The consumed packets that have signals, are older than those that `queue` holds, and are still in the ring.
    pub fn older_signals(&self, memory: &Memory, queue: &Queue) -> Vec<Slot> {
        let end = queue.slots.first().map_or(0, |slot| slot.index);
        let mut slots = self.slots(memory, queue.write_index.saturating_sub(queue.size)..end);
        // Producers may have gone on while the slots were read.
        let oldest = (self.indices(memory)).map_or(end, |(_, it)| it.saturating_sub(queue.size));
        slots.retain(|slot| slot.signal.is_some() && slot.index >= oldest);
        slots
    }

    /// The packets at which the device may be, with the read index. The rest of the queue's evidence is left out.
    pub fn near(&self, memory: &Memory, position: Position) -> Queue {
        let Position { frontier, .. } = position;
        Queue {
            read_index: frontier,
            slots: self.slots(
                memory,
                frontier.saturating_sub(1)..frontier.saturating_add(1),
            ),
            ..Queue::default()
        }
    }

    /// The address of the arguments of the dispatch at an index.
    pub fn arguments(&self, memory: &Memory, index: u64) -> Option<u64> {
        let packet: aql::Packet = memory.get(self.header.slot_address(index)).ok()?;
        Some(packet.kernarg_address)
    }

    /// How many workgroups a dispatch has.
    pub fn workgroups(&self, memory: &Memory, slot: &Slot) -> Option<u64> {
        let packet: aql::Packet = memory.get(self.header.slot_address(slot.index)).ok()?;
        let dispatch = packet.dispatch()?;
        let mut total = 1u64;
        for (items, size) in dispatch.grid.into_iter().zip(dispatch.workgroup) {
            total = total.checked_mul(items.div_ceil(size.max(1).into()).into())?;
        }
        Some(total).filter(|_| slot.kernel_object() == Some(dispatch.kernel_object))
    }

    pub fn read(&self, memory: &Memory, shadow: Option<Shadow>) -> Option<Queue> {
        let (read_index, published) = self.indices(memory)?;
        let write_index = published.max(shadow.map_or(0, |shadow| shadow.reserved));
        let size = u64::from(self.header.slots);
        // Producers may have reserved more than fits, and wait for room.
        let end = write_index
            .min(read_index.saturating_add(size.min(MAX_SLOTS_READ)))
            .max(read_index);
        let pending = self.slots(memory, read_index..end);
        // A slot that is only reserved still holds the packet of the lap before, which may be the one that runs.
        let last_valid = pending
            .iter()
            .rfind(|slot| slot.valid)
            .map_or(0, |slot| slot.index + 1);
        let written = last_valid.max(end.min(read_index.saturating_add(COARSE_STEP)));
        let oldest = read_index
            .saturating_sub(HISTORY_SLOTS)
            .max(written.saturating_sub(size));
        let mut slots = [self.slots(memory, oldest..read_index), pending].concat();
        slots.retain(|slot| {
            slot.index < read_index.saturating_add(PENDING_SLOTS) || slot.signal.is_some()
        });
        let announced = shadow.and_then(|shadow| shadow.announced);
        let request = memory.get(self.address + INACTIVE_SIGNAL_OFFSET).ok();
        Some(Queue {
            address: self.address,
            id: self.header.id,
            size,
            read_index,
            write_index,
            published: announced.map(|_| published),
            announced,
            request: request
                .and_then(|handle| signals::read(memory, handle))
                .map_or(0, |signal| signal.value),
            slots,
            ..Queue::default()
        })
    }

    /// Ends early where the ring cannot be read.
    fn slots(&self, memory: &Memory, indices: Range<u64>) -> Vec<Slot> {
        let size = u64::from(self.header.slots);
        let mut slots = Vec::new();
        let mut index = indices.start;
        while index < indices.end {
            let count = (indices.end - index).min(size - index % size);
            let mut packets = vec![aql::Packet::new_zeroed(); count as usize];
            if memory
                .read_into(self.header.slot_address(index), packets.as_mut_bytes())
                .is_err()
            {
                break;
            }
            slots.extend(
                packets
                    .iter()
                    .zip(index..index + count)
                    .map(|(packet, index)| decode(index, packet)),
            );
            index += count;
        }
        slots
    }
}

fn decode(index: u64, raw: &aql::Packet) -> Slot {
    let words: [u64; 8] = transmute!(*raw);
    let barrier = |any| Packet::Barrier {
        dependencies: raw
            .signal_conditions()
            .into_iter()
            .flatten()
            .map(dependency)
            .collect(),
        any,
    };
    let packet = match (raw.dispatch(), raw.kind()) {
        (Some(dispatch), _) => Packet::Dispatch {
            kernel_object: dispatch.kernel_object,
            grid: dispatch.grid,
        },
        (_, aql::INVALID) if words == [aql::INVALID.into(), 0, 0, 0, 0, 0, 0, 0] => Packet::Blank,
        (_, aql::BARRIER_OR) => barrier(true),
        (_, aql::BARRIER_AND) => barrier(false),
        (_, aql::INVALID) if raw.setup == 0 => barrier(false),
        (_, aql::VENDOR | aql::INVALID) if raw.setup as u8 == aql::BARRIER_VALUE => {
            Packet::Barrier {
                dependencies: Vec::from_iter(raw.value_condition().map(dependency)),
                any: false,
            }
        }
        _ => Packet::Other,
    };
    // A device may erase the whole header, and most packets have the barrier bit.
    let overlaps = !raw.is_ordered() && raw.header != u16::from(aql::INVALID);
    let signal = Some(raw.completion_signal).filter(|&signal| signal != 0);
    Slot {
        index,
        valid: raw.kind() != aql::INVALID,
        overlaps,
        packet,
        signal,
    }
}

fn dependency(condition: aql::Condition) -> Dependency {
    let comparison = match condition.relation % 4 {
        0 => Comparison::Equal,
        1 => Comparison::NotEqual,
        2 => Comparison::Less,
        _ => Comparison::AtLeast,
    };
    Dependency {
        signal: condition.signal,
        comparison,
        value: condition.value,
        mask: condition.mask,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn packet(words: [u64; 8]) -> Packet {
        decode(0, &transmute!(words)).packet
    }

    #[test]
    fn packets_are_decoded_before_and_after_they_are_consumed() {
        let zero = |signal| Dependency {
            signal,
            comparison: Comparison::Equal,
            value: 0,
            mask: -1,
        };
        let both = |any| Packet::Barrier {
            dependencies: vec![zero(64), zero(128)],
            any,
        };
        assert_eq!(packet([0x103, 64, 0, 128, 0, 0, 0, 0]), both(false));
        assert_eq!(packet([0x101, 64, 0, 128, 0, 0, 0, 0]), both(false));
        assert_eq!(packet([0x105, 64, 0, 128, 0, 0, 0, 0]), both(true));
        let at_least = Dependency {
            signal: 64,
            comparison: Comparison::AtLeast,
            value: 5,
            mask: 0xff,
        };
        assert_eq!(
            packet([0x2_0100, 64, 5, 0xff, 3, 0, 0, 0]),
            Packet::Barrier {
                dependencies: vec![at_least],
                any: false
            }
        );
        assert_eq!(packet([1, 0, 0, 0, 0, 0, 0, 0]), Packet::Blank);
        assert_eq!(packet([0x77_0100, 1, 2, 3, 4, 5, 6, 0]), Packet::Other);
    }
}
