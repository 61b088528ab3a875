//! Reads the operations by which a stream waits for a word of memory, or writes it. HIP runs each as a kernel of its
//! own, unless `GPU_STREAMOPS_CP_WAIT` makes a wait a barrier.

use std::collections::{BTreeMap, BTreeSet};

use gpu_trace_common::hsa::KernelDescriptor;
use gpu_trace_model::{
    evidence::{Comparison, Kernel, Process, Queue, Slot},
    waits::{ValueAccess, ValueAction, ValueCondition, ValueWait},
};
use procfs::process::MMPermissions;

use super::{WaitInspector, shared_place};
use crate::{
    inspect::{compute::Ring, signals},
    outside::Memory,
};

const WAIT_KERNEL: &str = "__amd_rocclr_streamOpsWait";
const WRITE_KERNEL: &str = "__amd_rocclr_streamOpsWrite";
/// HIP allows a kernel no more arguments than this.
const MAX_ARGUMENT_BYTES: u32 = 4 << 10;
/// The arguments of so many kernels of each queue are searched for a word's address.
const MAX_KERNELS_SEARCHED: usize = 64;

/// A word is the place that a stream operation is about.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub struct Word {
    pub address: u64,
    is_wide: bool,
}

impl Word {
    /// Memory that only the GPU has is reserved on the CPU without rights, and would read as zeros.
    fn is_hidden(self, memory: &Memory) -> bool {
        let map = memory.mapping(self.address);
        map.is_none_or(|map| !map.perms.contains(MMPermissions::READ))
    }

    pub fn read(self, memory: &Memory) -> Option<u64> {
        if self.is_hidden(memory) || memory.may_be_on_gpu(self.address, 8) {
            None
        } else if self.is_wide {
            memory.get(self.address).ok()
        } else {
            memory.get::<u32>(self.address).ok().map(u64::from)
        }
    }
}

/// What a packet does to a word, if it is a stream operation. A wait does not yet say what the word holds.
pub fn operation(
    memory: &Memory,
    ring: &Ring,
    slot: &Slot,
    kernels: &BTreeMap<u64, Kernel>,
) -> Option<(Word, ValueAction)> {
    let Some(kernel_object) = slot.kernel_object() else {
        return barrier_wait(slot);
    };
    let name = &*kernels.get(&kernel_object)?.name;
    if name != WAIT_KERNEL && name != WRITE_KERNEL {
        return None;
    }
    // Both kernels take a pointer to 32 bits and one to 64, of which one is null.
    let [narrow, wide, value, condition, mask] = memory
        .get::<[u64; 5]>(ring.arguments(memory, slot.index)?)
        .ok()?;
    if (narrow == 0) == (wide == 0) {
        return None;
    }
    let word = Word {
        address: narrow | wide,
        is_wide: wide != 0,
    };
    let bits = if word.is_wide { !0 } else { u32::MAX.into() };
    let value = value & bits;
    if name == WRITE_KERNEL {
        return Some((word, ValueAction::Write { value }));
    }
    let condition = match condition as u32 {
        0 => ValueCondition::AtLeast,
        1 => ValueCondition::Equal,
        2 => ValueCondition::And,
        3 => ValueCondition::Nor,
        _ => return None,
    };
    Some((word, wait(condition, value, mask & bits)))
}

/// Other barriers wait for a completion, which is a signal that falls to zero.
fn barrier_wait(slot: &Slot) -> Option<(Word, ValueAction)> {
    let [dependency] = slot.dependencies() else {
        return None;
    };
    let condition = match dependency.comparison {
        Comparison::Equal if dependency.value == 0 && dependency.mask == -1 => return None,
        Comparison::Less => return None,
        Comparison::Equal => ValueCondition::Equal,
        Comparison::NotEqual => ValueCondition::NotEqual,
        Comparison::AtLeast => ValueCondition::AtLeast,
    };
    let word = Word {
        address: dependency.signal.checked_add(signals::VALUE_OFFSET)?,
        is_wide: true,
    };
    let value = dependency.value.cast_unsigned();
    Some((
        word,
        wait(condition, value, dependency.mask.cast_unsigned()),
    ))
}

fn wait(condition: ValueCondition, value: u64, mask: u64) -> ValueAction {
    ValueAction::Wait(ValueWait {
        condition,
        value,
        mask,
        holds: None,
        last_change: None,
    })
}

/// The stream operations in a process's rings, and the kernels that are given a word for which one of them waits.
pub fn accesses(inspector: &WaitInspector, process: &Process) -> Vec<ValueAccess> {
    let memory = inspector.memory;
    let access = |queue: &Queue, slot: &Slot, word: Word, action| ValueAccess {
        queue: queue.address,
        index: slot.index,
        address: word.address,
        place: shared_place(memory, word.address),
        is_hidden: word.is_hidden(memory),
        action,
    };
    let mut accesses = Vec::new();
    let mut awaited = BTreeSet::new();
    let mut others = Vec::new();
    for queue in &process.queues {
        let Some(ring) = inspector.ring(queue.address) else {
            continue;
        };
        let mut searches = MAX_KERNELS_SEARCHED;
        for slot in &queue.slots {
            match operation(memory, ring, slot, &process.kernels) {
                Some((word, ValueAction::Wait(mut wait))) if queue.may_have_reached(slot) => {
                    wait.holds = word.read(memory);
                    wait.last_change = inspector.tracker.last_change(word, wait.holds);
                    awaited.insert(word);
                    accesses.push(access(queue, slot, word, ValueAction::Wait(wait)));
                }
                Some((_, ValueAction::Wait(_))) => {}
                Some((word, action)) => accesses.push(access(queue, slot, word, action)),
                None if searches > 0 && (slot.valid || queue.may_have_reached(slot)) => {
                    searches -= 1;
                    others.push((queue, ring, slot));
                }
                None => {}
            }
        }
    }
    // The values of other writes are the program's business. Another process can wait only for shared memory.
    accesses.retain(|access| {
        let mut queues = process.queues.iter();
        let is_queued =
            queues.any(|it| it.address == access.queue && it.read_index <= access.index);
        awaited.iter().any(|word| word.address == access.address)
            || is_queued && (access.place.is_some() || access.is_hidden)
    });
    if awaited.is_empty() {
        return accesses;
    }
    for (queue, ring, slot) in others {
        let arguments = arguments(memory, ring, slot).unwrap_or_default();
        for &word in &awaited {
            if arguments.contains(&word.address) {
                accesses.push(access(queue, slot, word, ValueAction::Argument));
            }
        }
    }
    accesses
}

/// The arguments of a dispatch, with the hidden ones, as words of 64 bits.
pub fn arguments(memory: &Memory, ring: &Ring, slot: &Slot) -> Option<Vec<u64>> {
    let descriptor: KernelDescriptor = memory.get(slot.kernel_object()?).ok()?;
    let length = descriptor.kernarg_bytes.min(MAX_ARGUMENT_BYTES + 256);
    let start = ring.arguments(memory, slot.index)?;
    let bytes = memory.bytes(start, length.into()).ok()?;
    let words = bytes.as_chunks().0.iter().copied();
    Some(words.map(u64::from_le_bytes).collect())
}
