//! Reads SDMA queues. The packets are those of ROCr's `sdma_registers.h`.

use gpu_trace_model::evidence::{CopyCommand, CopyQueue};

use super::signals;
use crate::outside::Memory;

const HISTORY_BYTES: u64 = 4 << 10;
const PENDING_BYTES: u64 = 256 << 10;

/// These are the addresses and the size of an SDMA queue, as the driver was told them when the
/// queue was made.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CopyRing {
    pub ring: u64,
    pub bytes: u64,
    pub read_pointer: u64,
    pub write_pointer: u64,
}

impl CopyRing {
    /// The read and the write index, unless the queue is gone.
    pub(super) fn indices(&self, memory: &Memory) -> Option<(u64, u64)> {
        let read = memory.get(self.read_pointer).ok()?;
        let write = memory.get(self.write_pointer).ok()?;
        self.bytes.is_power_of_two().then_some((read, write))
    }

    pub(super) fn read(&self, memory: &Memory) -> Option<CopyQueue> {
        let (read_index, write_index) = self.indices(memory)?;
        let mut commands = self.history(memory, read_index);
        let pending = write_index.saturating_sub(read_index).min(PENDING_BYTES);
        commands.extend(decode(&self.words(memory, read_index, pending), read_index).0);
        commands.retain(|(_, command)| {
            command
                .signal()
                .is_none_or(|handle| signals::read(memory, handle).is_some())
        });
        Some(CopyQueue {
            address: self.ring,
            read_index,
            write_index,
            still_ms: 0,
            commands,
        })
    }

    /// The signal of the last copy that was done.
    pub(super) fn last_signal(&self, memory: &Memory, read_index: u64) -> Option<u64> {
        self.history(memory, read_index)
            .into_iter()
            .rev()
            .find_map(|(_, command)| match command {
                CopyCommand::Complete { signal } => signals::read(memory, signal).map(|_| signal),
                _ => None,
            })
    }

    /// Packets differ in length, so this starts at the earliest word from which they add up to `end`.
    fn history(&self, memory: &Memory, end: u64) -> Vec<(u64, CopyCommand)> {
        let start = end.saturating_sub(HISTORY_BYTES);
        let words = self.words(memory, start, end - start);
        let mut attempts =
            (0..words.len()).map(|skipped| decode(&words[skipped..], start + 4 * skipped as u64));
        attempts.find(|(_, whole)| *whole).unwrap_or_default().0
    }

    fn words(&self, memory: &Memory, index: u64, bytes: u64) -> Vec<u32> {
        let offset = index % self.bytes;
        let bytes = bytes.min(self.bytes);
        let before_wrap = bytes.min(self.bytes - offset);
        let read = || {
            let first = memory.bytes(self.ring.wrapping_add(offset), before_wrap)?;
            anyhow::Ok([first, memory.bytes(self.ring, bytes - before_wrap)?].concat())
        };
        read()
            .unwrap_or_default()
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(u32::from_le_bytes)
            .collect()
    }
}

/// The commands that matter, up to the first unknown packet, and whether that was all.
fn decode(mut words: &[u32], mut index: u64) -> (Vec<(u64, CopyCommand)>, bool) {
    let mut commands = Vec::new();
    while let Some(&header) = words.first() {
        let length = match header as u16 {
            0x0000 => 1 + (header >> 16 & 0x3fff) as usize,
            LINEAR_COPY => 7,
            WINDOW_COPY => 13,
            FENCE => 4,
            TRAP => 2,
            POLL => 6,
            ATOMIC => 8,
            FILL | CACHE_CONTROL => 5,
            TIMESTAMP => 3,
            _ => break,
        };
        let Some((packet, rest)) = words.split_at_checked(length) else {
            break;
        };
        if let Some(command) = command(packet) {
            commands.push((index, command));
        }
        words = rest;
        index = index.wrapping_add(4 * length as u64);
    }
    (commands, words.is_empty())
}

/// A packet's type has the opcode in the low byte, and its variant in the high.
const LINEAR_COPY: u16 = 0x0001;
const WINDOW_COPY: u16 = 0x0401;
const FENCE: u16 = 0x0005;
const TRAP: u16 = 0x0006;
const POLL: u16 = 0x0008;
const ATOMIC: u16 = 0x000a;
const FILL: u16 = 0x000b;
const TIMESTAMP: u16 = 0x020d;
const CACHE_CONTROL: u16 = 0x0111;

fn command(packet: &[u32]) -> Option<CopyCommand> {
    let count = |word: usize, shift: u32, bits: u32| {
        u64::from(packet[word] >> shift & ((1 << bits) - 1)) + 1
    };
    // Either half of a signal's value may be the operand.
    let signal = || {
        let address = u64::from(packet[1]) | u64::from(packet[2]) << 32;
        ((address % 64) & !4 == signals::VALUE_OFFSET).then_some(address & !63)
    };
    Some(match packet[0] as u16 {
        LINEAR_COPY => CopyCommand::Copy {
            bytes: count(1, 0, 30),
        },
        WINDOW_COPY => CopyCommand::Copy {
            bytes: (count(11, 0, 14) * count(11, 16, 14) * count(12, 0, 11)) << (packet[0] >> 29),
        },
        FILL => CopyCommand::Fill {
            bytes: count(4, 0, 22),
        },
        POLL if packet[0] >> 31 == 1 => CopyCommand::Await { signal: signal()? },
        ATOMIC | FENCE => CopyCommand::Complete { signal: signal()? },
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_decoded_up_to_an_unknown_packet() {
        let poll = [0xb000_0008, 0x100c, 0, 0, !0, 0];
        let copy = [1, 4095, 0, 0, 0, 0, 0];
        let atomic = [47 << 25 | 0xa, 0x2008, 0, !0, !0, 0, 0, 0];
        let words = [&poll[..], &[0], &copy, &atomic, &[6, 0]].concat();
        let commands = vec![
            (100, CopyCommand::Await { signal: 0x1000 }),
            (128, CopyCommand::Copy { bytes: 4096 }),
            (156, CopyCommand::Complete { signal: 0x2000 }),
        ];
        assert_eq!(decode(&words, 100), (commands.clone(), true));
        assert_eq!(
            decode(&[&words[..], &[0x7f], &copy].concat(), 100),
            (commands, false)
        );
        assert_eq!(decode(&copy[..6], 0), (vec![], false));
    }
}
