//! A copy engine's queue (ROCr's `sdma_registers.h`). Its doorbell and its read index count bytes.

use super::signal::{Completions, Signal};
use super::{Activity, Context, Ring, Stop};
use crate::inject::{Fault, Work};
use crate::isa::MemoryFault;
use crate::options::Quirk;
use crate::truth::{Event, Traffic};

/// The opcode in the low byte, and the sub-opcode in the high.
const NOP: u16 = 0x0000;
const COPY_LINEAR: u16 = 0x0001;
const COPY_WINDOW: u16 = 0x0401;
const FENCE: u16 = 0x0005;
const TRAP: u16 = 0x0006;
const POLL: u16 = 0x0008;
const ATOMIC: u16 = 0x000a;
const FILL: u16 = 0x000b;
const TIMESTAMP: u16 = 0x020d;
/// A Radeon's request to flush its caches.
const CACHE_REQUEST: u16 = 0x0111;

const ATOMIC_ADD_64: u32 = 47;
const LONGEST_PACKET: usize = 13;
/// How much a step copies before other queues get their turn.
const SLICE_BYTES: u64 = 256 << 10;

pub struct CopyQueue {
    ring: Ring,
    position: u64,
    limit: u64,
    /// The copy in hand: when it began, and how many bytes are done.
    progress: Option<(u64, u64)>,
    completions: Completions,
}

/// One side of a copy.
struct Window {
    address: u64,
    row_pitch: u64,
    slice_pitch: u64,
}

struct Transfer {
    from: Window,
    to: Window,
    row_bytes: u64,
    rows: u64,
    slices: u64,
}

struct Words([u32; LONGEST_PACKET]);

impl Words {
    fn bits(&self, word: usize, first: u32, count: u32) -> u64 {
        u64::from(self.0[word]) >> first & ((1 << count) - 1)
    }

    fn pair(&self, word: usize) -> u64 {
        u64::from(self.0[word]) | u64::from(self.0[word + 1]) << 32
    }

    fn linear_copy(&self) -> Transfer {
        let side = |word| Window {
            address: self.pair(word),
            row_pitch: 0,
            slice_pitch: 0,
        };
        Transfer {
            from: side(3),
            to: side(5),
            row_bytes: self.bits(1, 0, 30) + 1,
            rows: 1,
            slices: 1,
        }
    }

    fn window_copy(&self) -> Transfer {
        let element = 1 << self.bits(0, 29, 3);
        let side = |word| {
            let row_pitch = (self.bits(word + 3, 13, 19) + 1) * element;
            let slice_pitch = (self.bits(word + 4, 0, 28) + 1) * element;
            let [x, y, z] = [
                self.bits(word + 2, 0, 14),
                self.bits(word + 2, 16, 14),
                self.bits(word + 3, 0, 11),
            ];
            let address = self
                .pair(word)
                .wrapping_add(x * element + y * row_pitch + z * slice_pitch);
            Window {
                address,
                row_pitch,
                slice_pitch,
            }
        };
        Transfer {
            from: side(1),
            to: side(6),
            row_bytes: (self.bits(11, 0, 14) + 1) * element,
            rows: self.bits(11, 16, 14) + 1,
            slices: self.bits(12, 0, 11) + 1,
        }
    }
}

impl CopyQueue {
    pub fn new(ring: Ring) -> Self {
        Self {
            ring,
            position: 0,
            limit: 0,
            progress: None,
            completions: Completions::default(),
        }
    }

    pub fn step(&mut self, context: &mut Context) -> Result<Activity, Stop> {
        self.limit = self.limit.max(context.doorbell.unwrap_or(0));
        self.completions.deliver(context)?;
        if self.position >= self.limit || context.suffers(Fault::Freeze) {
            return Ok(Activity::Waiting);
        }
        let words = self.fetch(context)?;
        let header = words.0[0];
        let unsupported = || Stop::Unsupported(format!("SDMA packet {header:#010x}"));
        let dwords = match header as u16 {
            NOP => 1 + words.bits(0, 16, 14),
            COPY_LINEAR if self.copy(context, &words.linear_copy())? => 7,
            COPY_WINDOW if self.copy(context, &words.window_copy())? => 13,
            COPY_LINEAR | COPY_WINDOW => return Ok(Activity::Busy),
            FILL if words.bits(0, 30, 2) == 2 => fill(context, &words).map(|()| 5)?,
            FENCE => context
                .memory
                .write(words.pair(1), words.0[3])
                .map(|()| 4)?,
            // A completion is an atomic decrement and then a trap. A fault takes over both at the first.
            ATOMIC if Completions::are_disturbed(context) && words.pair(3) == u64::MAX => self
                .completions
                .send(context, Signal::from_value_address(words.pair(1)), None)
                .map(|()| 8)?,
            TRAP if Completions::are_disturbed(context) => 2,
            TRAP => {
                context.events.interrupt(words.bits(1, 0, 28) as u32);
                2
            }
            POLL if is_satisfied(context, &words)?.ok_or_else(unsupported)? => 6,
            POLL => return Ok(Activity::Waiting),
            ATOMIC if header >> 25 == ATOMIC_ADD_64 => context
                .memory
                .update(words.pair(1), 8, &|old| old.wrapping_add(words.pair(3)))
                .map(|_| 8)?,
            CACHE_REQUEST => 5,
            TIMESTAMP if context.options.has(Quirk::NoCopyTimes) => 3,
            TIMESTAMP => context
                .memory
                .write(words.pair(1), context.gpu.ticks())
                .map(|()| 3)?,
            _ => return Err(unsupported()),
        };
        self.position += 4 * dwords;
        context
            .memory
            .write(self.ring.read_index_address, self.position)?;
        Ok(Activity::Busy)
    }

    fn fetch(&self, context: &Context) -> Result<Words, MemoryFault> {
        let mut bytes = [0; 4 * LONGEST_PACKET];
        let offset = self.position % self.ring.bytes;
        let (tail, wrapped) =
            bytes.split_at_mut((4 * LONGEST_PACKET).min((self.ring.bytes - offset) as usize));
        context.memory.read_bytes(self.ring.base + offset, tail)?;
        context.memory.read_bytes(self.ring.base, wrapped)?;
        Ok(Words(zerocopy::transmute!(bytes)))
    }

    /// Copies one slice's worth, and says whether that was the last.
    fn copy(&mut self, context: &mut Context, transfer: &Transfer) -> Result<bool, MemoryFault> {
        let bytes = transfer.row_bytes * transfer.rows * transfer.slices;
        let is_new = self.progress.is_none();
        let (start_ns, mut done) = *self.progress.get_or_insert_with(|| (context.now_ns(), 0));
        if is_new && context.inject(Work::Copy { bytes }) {
            return Ok(false);
        }
        let is_small_upload = bytes < 64 && context.memory.is_on_device(transfer.to.address);
        if is_small_upload && context.options.has(Quirk::LosesSmallUploads) {
            done = bytes;
        }
        let pause = bytes.min(done + SLICE_BYTES);
        let mut buffer = Vec::new();
        while done < pause {
            let row = done / transfer.row_bytes;
            let column = done % transfer.row_bytes;
            let at = |side: &Window| {
                let offset = row / transfer.rows * side.slice_pitch
                    + row % transfer.rows * side.row_pitch
                    + column;
                side.address.wrapping_add(offset)
            };
            buffer.resize((transfer.row_bytes - column).min(pause - done) as usize, 0);
            context.memory.read_bytes(at(&transfer.from), &mut buffer)?;
            context.memory.write_bytes(at(&transfer.to), &buffer)?;
            done += buffer.len() as u64;
        }
        self.progress = (done < bytes).then_some((start_ns, done));
        if done < bytes {
            return Ok(false);
        }
        let kfd_queue = context.kfd_queue;
        let from = transfer.from.address;
        let to = transfer.to.address;
        let mut traffic = Traffic::default();
        traffic.add(
            context.memory.is_on_device(from),
            context.memory.is_on_device(to),
            bytes,
        );
        context.log(Event::Copy {
            kfd_queue,
            from,
            to,
            bytes,
            traffic,
            start_ns,
            end_ns: context.now_ns(),
        });
        Ok(true)
    }
}

fn fill(context: &Context, words: &Words) -> Result<(), MemoryFault> {
    let to = words.pair(1);
    let dwords = words.bits(4, 0, 22) / 4 + 1;
    let start_ns = context.now_ns();
    context
        .memory
        .write_bytes(to, &words.0[3].to_le_bytes().repeat(dwords as usize))?;
    context.log(Event::Fill {
        kfd_queue: context.kfd_queue,
        to,
        bytes: 4 * dwords,
        start_ns,
        end_ns: context.now_ns(),
    });
    Ok(())
}

/// `None` for a comparison that does not exist.
fn is_satisfied(context: &Context, words: &Words) -> Result<Option<bool>, MemoryFault> {
    // The register form flushes the host data path, which holds nothing here.
    if words.bits(0, 31, 1) == 0 {
        return Ok(Some(true));
    }
    let seen = context.memory.read::<u32>(words.pair(1))? & words.0[4];
    let wanted = words.0[3];
    let outcomes = [
        true,
        seen < wanted,
        seen <= wanted,
        seen == wanted,
        seen != wanted,
        seen >= wanted,
        seen > wanted,
    ];
    Ok(outcomes.get(words.bits(0, 28, 3) as usize).copied())
}
