//! Checks that the producers of an AQL queue keep its rules. It only reports: the queue goes on as hardware would.
//!
//! Producers may ring in any order, ring past a slot that a neighbour has reserved and not yet written, reserve more
//! slots than the ring has, and edit a packet until a doorbell covers it.

use std::collections::VecDeque;

use serde::Serialize;

use super::aql::{self, Words};
use super::{Ring, amd_queue};
use crate::isa::MemoryFault;
use crate::memory::Memory;

#[derive(Debug, PartialEq, Serialize)]
#[serde(tag = "rule", rename_all = "snake_case")]
pub enum Violation {
    /// The device was told of a packet that nobody has reserved.
    DoorbellPastWriteIndex { doorbell: u64, write_index: u64 },
    /// The device was told of a packet whose slot still belongs to an earlier one.
    RingOverrun { doorbell: u64, read_index: u64 },
    /// Packets that the device was told of are no longer reserved.
    WriteIndexMovedBack { doorbell: u64, write_index: u64 },
    /// A packet changed after the device was told of it, and before its slot was given back.
    PacketChanged {
        index: u64,
        published: Words,
        found: Words,
    },
}

pub struct Checker {
    ring: Ring,
    doorbell: Option<u64>,
    /// One past the highest packet that was both reserved and rung for.
    announced: u64,
    /// Copies of the announced packets from `first` on, as far as they have been written without a gap.
    packets: VecDeque<Words>,
    /// The oldest packet whose slot the device still holds.
    first: u64,
    violations: Vec<Violation>,
}

impl Checker {
    pub fn new(ring: Ring) -> Self {
        Self {
            ring,
            doorbell: None,
            announced: 0,
            packets: VecDeque::new(),
            first: 0,
            violations: Vec::new(),
        }
    }

    /// Judges a doorbell, and copies what it has published. `read_index` is what the producers have been told.
    pub fn look(
        &mut self,
        memory: &Memory,
        doorbell: Option<u64>,
        read_index: u64,
    ) -> Result<(), MemoryFault> {
        if let Some(value) = doorbell.filter(|_| doorbell != self.doorbell) {
            self.doorbell = doorbell;
            self.judge(memory, value, read_index)?;
        }
        let end = self.announced.min(self.first + self.ring.slots());
        for index in self.first + self.packets.len() as u64..end {
            // Slots behind an unwritten one may be half written: it is that header which publishes a batch.
            let Some(words) = aql::fetch(memory, self.ring.slot(index))? else {
                break;
            };
            self.packets.push_back(words);
        }
        Ok(())
    }

    /// The write index is read after the doorbell, and so is at least what the ringer knew.
    fn judge(
        &mut self,
        memory: &Memory,
        doorbell: u64,
        read_index: u64,
    ) -> Result<(), MemoryFault> {
        let write_index = memory.read(self.ring.field(amd_queue::WRITE_INDEX))?;
        if doorbell >= write_index {
            self.violations.push(Violation::DoorbellPastWriteIndex {
                doorbell,
                write_index,
            });
        } else if doorbell >= read_index + self.ring.slots() {
            self.violations.push(Violation::RingOverrun {
                doorbell,
                read_index,
            });
        } else if write_index < self.announced {
            self.violations.push(Violation::WriteIndexMovedBack {
                doorbell: self.announced - 1,
                write_index,
            });
        }
        self.announced = self.announced.max(doorbell + 1).min(write_index);
        Ok(())
    }

    /// Compares the slot of the oldest packet with what was published there.
    pub fn verify(&mut self, memory: &Memory) -> Result<(), MemoryFault> {
        let Some(published) = self.packets.front_mut() else {
            return Ok(());
        };
        let found = memory.read(self.ring.slot(self.first))?;
        if found != *published {
            let published = std::mem::replace(published, found);
            self.violations.push(Violation::PacketChanged {
                index: self.first,
                published,
                found,
            });
        }
        Ok(())
    }

    /// The oldest packet's slot goes back to the producers.
    pub fn release(&mut self) {
        self.packets.pop_front();
        self.first += 1;
    }

    pub fn take_violations(&mut self) -> Vec<Violation> {
        std::mem::take(&mut self.violations)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::AddressSpace;
    use crate::memory::tests::{GPU, space};

    const RING: Ring = Ring {
        base: 0x1000,
        bytes: 4 * 64,
        read_index_address: 0x1800 + 128,
    };
    const INVALID: Words = [1, 0, 0, 0, 0, 0, 0, 0];

    fn barrier(signal: u64) -> Words {
        [3, 0, 0, 0, 0, 0, 0, signal]
    }

    /// A queue of four slots, with the test as its producers.
    struct Queue(AddressSpace, Checker);

    impl Queue {
        fn reserved(write_index: u64) -> Self {
            let queue = Self(space(&[0x1000], 0x1000), Checker::new(RING));
            for index in 0..4 {
                queue.write(index, INVALID);
            }
            queue.set_write_index(write_index);
            queue
        }

        fn set_write_index(&self, index: u64) {
            self.0
                .seen_by(GPU)
                .write(RING.field(amd_queue::WRITE_INDEX), index)
                .unwrap();
        }

        fn write(&self, index: u64, words: Words) {
            self.0.seen_by(GPU).write(RING.slot(index), words).unwrap();
        }

        fn ring(&mut self, doorbell: u64) -> Vec<Violation> {
            self.1
                .look(&self.0.seen_by(GPU), Some(doorbell), self.1.first)
                .unwrap();
            self.1.take_violations()
        }

        fn consume(&mut self) -> Vec<Violation> {
            self.1.verify(&self.0.seen_by(GPU)).unwrap();
            self.write(self.1.first, INVALID);
            self.1.release();
            self.1.take_violations()
        }
    }

    #[test]
    fn producers_may_race_wrap_and_reserve_far_ahead() {
        let mut queue = Queue::reserved(100);
        for lap in [0, 4] {
            queue.write(lap + 3, barrier(lap));
            assert_eq!(queue.ring(lap + 3), []);
            // A batch: its later packets look valid while they are still being written.
            queue.write(lap + 1, barrier(0));
            assert_eq!(queue.ring(lap + 3), []);
            for slot in [1, 2, 0].iter() {
                queue.write(lap + slot, barrier(7));
            }
            assert_eq!(queue.ring(lap + 2), []);
            assert_eq!(queue.1.packets.len(), 4);
            for _ in 0..4 {
                assert_eq!(queue.consume(), []);
            }
        }
    }

    #[test]
    fn a_packet_may_be_edited_until_it_is_rung_for() {
        let mut queue = Queue::reserved(2);
        for index in 0..2 {
            queue.write(index, barrier(0));
        }
        assert_eq!(queue.ring(0), []);
        for index in 0..2 {
            queue.write(index, barrier(9));
        }
        assert_eq!(queue.ring(1), []);
        assert_eq!(
            queue.consume(),
            [Violation::PacketChanged {
                index: 0,
                published: barrier(0),
                found: barrier(9)
            }]
        );
        assert_eq!(queue.consume(), []);
    }

    #[test]
    fn each_bad_doorbell_is_reported_once() {
        let mut queue = Queue::reserved(2);
        assert_eq!(
            queue.ring(2),
            [Violation::DoorbellPastWriteIndex {
                doorbell: 2,
                write_index: 2
            }]
        );
        assert_eq!(queue.ring(2), []);
        queue.set_write_index(9);
        assert_eq!(queue.ring(3), []);
        assert_eq!(
            queue.ring(4),
            [Violation::RingOverrun {
                doorbell: 4,
                read_index: 0
            }]
        );
        queue.set_write_index(2);
        assert_eq!(
            queue.ring(1),
            [Violation::WriteIndexMovedBack {
                doorbell: 4,
                write_index: 2
            }]
        );
        assert_eq!(queue.ring(0), []);
    }
}
