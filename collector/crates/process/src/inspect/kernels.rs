//! Names the kernels in a process's rings, and looks at the code of those that may be running.

use std::collections::{BTreeMap, BTreeSet};

use gpu_trace_common::{
    gfx::Architecture,
    hsa::KernelDescriptor,
    isa::{CODE_END, Flow, InstructionSet, NO_OPERATION},
};
use gpu_trace_model::{
    evidence::{COARSE_STEP, Kernel, Queue},
    kernel_names::KernelNames,
};

use crate::outside::{Memory, ProcessHandle, Runtime};

/// Device memory is slow to read, and a longer kernel is almost sure to have a loop.
const MAX_CODE_BYTES: u64 = 4 << 10;
/// Further from its code object's start, an address is not worth reading that object for.
const MAX_CODE_OBJECT_BYTES: u64 = 4 << 30;

/// `gpus` are those on which the process has queues, if that is known.
pub fn describe(
    target: &ProcessHandle,
    memory: &Memory,
    runtimes: &[Runtime],
    queues: &[Queue],
    gpus: &[u32],
) -> BTreeMap<u64, Kernel> {
    let loaded = runtimes
        .iter()
        .flat_map(|runtime| runtime.code_objects(memory));
    let mut unread: BTreeMap<_, _> = loaded.map(|code| (code.load_delta, Some(code))).collect();
    let mut names = KernelNames::default();
    let mut name = |address: u64| {
        // A framework loads thousands of code objects, so only those that a packet points into are read.
        let below = address.saturating_sub(MAX_CODE_OBJECT_BYTES)..=address;
        if let Some(code) = unread.range_mut(below).next_back()?.1.take() {
            names.load(code.load_delta, target.symbols(&code).ok());
        }
        Some(names.at(address).ok()?.to_string())
    };
    let launched = |distance: u64| {
        let near = queues.iter().flat_map(|queue| {
            queue
                .slots
                .iter()
                .filter(move |slot| slot.index.abs_diff(queue.read_index) <= distance)
        });
        near.filter_map(|slot| slot.kernel_object())
            .collect::<BTreeSet<_>>()
    };
    let may_run = launched(COARSE_STEP);
    let set = instruction_set(target, gpus);
    let describe = |address| {
        let name = name(address)?;
        Some((
            address,
            Kernel {
                name,
                can_loop: may_run
                    .get(&address)
                    .and_then(|_| code_loops(memory, address, set?)),
            },
        ))
    };
    launched(u64::MAX)
        .into_iter()
        .filter_map(describe)
        .collect()
}

/// The one instruction set of the GPUs on which a process has queues, or of all if the driver names none.
fn instruction_set(target: &ProcessHandle, used: &[u32]) -> Option<InstructionSet> {
    let gpus = target.gpus();
    let mut sets = gpus
        .iter()
        .filter(|gpu| used.is_empty() || used.contains(&gpu.info.index))
        .map(|gpu| Architecture::of(&gpu.info.target).instruction_set);
    let first = sets.next()?;
    first.filter(|_| sets.all(|set| set == first))
}

fn code_loops(memory: &Memory, descriptor: u64, set: InstructionSet) -> Option<bool> {
    let entry = descriptor.wrapping_add_signed(
        memory
            .get::<KernelDescriptor>(descriptor)
            .ok()?
            .entry_offset,
    );
    let code = memory
        .bytes(
            entry,
            MAX_CODE_BYTES.min(memory.mapping(entry)?.address.1 - entry),
        )
        .ok()?;
    let words = code.as_chunks().0.iter().copied().map(u32::from_le_bytes);
    can_loop(&words.collect::<Vec<_>>(), set)
}

/// Looks at every word as if it were an instruction, up to the `s_endpgm` that no branch goes past. An operand that
/// passes for a branch makes no loop go unseen. One that passes for the end would, so padding must follow that.
fn can_loop(code: &[u32], set: InstructionSet) -> Option<bool> {
    /// Each kernel starts at a multiple of this.
    const ALIGNMENT_WORDS: usize = 64;
    let mut furthest = 0;
    for (position, &word) in code.iter().enumerate() {
        let next = position + 1;
        let is_last = next % ALIGNMENT_WORDS == 0
            || matches!(code.get(next), Some(&(0 | NO_OPERATION | CODE_END)));
        match set.flow(word) {
            Flow::Jump | Flow::Branch(..0) => return Some(true),
            Flow::Branch(ahead) => furthest = furthest.max(next + ahead as usize),
            Flow::End if is_last && position >= furthest => return Some(false),
            Flow::End | Flow::Next => {}
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOP: u32 = NO_OPERATION;

    #[test]
    fn a_loop_is_seen_behind_an_early_end_but_not_in_the_next_kernel() {
        use InstructionSet::*;
        for (set, [end, skip_one, back, call]) in [
            (Gfx9, [0xbf81_0000, 0xbf88_0001, 0xbf85_fffe, 0xbe9e_1e04]),
            (Gfx10, [0xbf81_0000, 0xbf88_0001, 0xbf85_fffe, 0xbe9e_2104]),
            (Gfx11, [0xbfb0_0000, 0xbfa5_0001, 0xbfa2_fffe, 0xbe9e_4904]),
            (Gfx12, [0xbfb0_0000, 0xbfa5_0001, 0xbfa2_fffe, 0xbe9e_4904]),
        ] {
            assert_eq!(can_loop(&[skip_one, NOP, end, NOP, back], set), Some(false));
            assert_eq!(can_loop(&[skip_one, end, NOP, back], set), Some(true));
            assert_eq!(can_loop(&[call, end, NOP], set), Some(true));
            assert_eq!(can_loop(&[NOP; 4], set), None);
        }
    }

    #[test]
    fn a_constant_that_looks_like_the_end_hides_no_loop() {
        let move_constant = 0x7e00_02ff;
        let back = 0xbfa2_fffd;
        let code = [move_constant, (-1.375f32).to_bits(), back];
        assert_eq!(can_loop(&code, InstructionSet::Gfx11), Some(true));
    }
}
