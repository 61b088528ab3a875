//! Names the kernels in a process's rings, and looks at the code of those that may be running.

use std::collections::{BTreeMap, BTreeSet};

use gpu_trace_common::hsa::KernelDescriptor;
use gpu_trace_model::{
    evidence::{COARSE_STEP, Kernel, Queue},
    kernel_names::KernelNames,
};

use crate::outside::{Memory, ProcessHandle, Runtime};

/// Device memory is slow to read, and a longer kernel is almost sure to have a loop.
const MAX_CODE_BYTES: u64 = 4 << 10;
/// Further from its code object's start, an address is not worth reading that object for.
const MAX_CODE_OBJECT_BYTES: u64 = 4 << 30;

pub fn describe(
    target: &ProcessHandle,
    memory: &Memory,
    runtimes: &[Runtime],
    queues: &[Queue],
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
    let describe = |address| {
        let name = name(address)?;
        Some((
            address,
            Kernel {
                name,
                can_loop: may_run
                    .get(&address)
                    .and_then(|_| code_loops(memory, address)),
            },
        ))
    };
    launched(u64::MAX)
        .into_iter()
        .filter_map(describe)
        .collect()
}

fn code_loops(memory: &Memory, descriptor: u64) -> Option<bool> {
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
    can_loop(code.as_chunks().0.iter().copied().map(u32::from_le_bytes))
}

/// Looks at every word as if it were a gfx9 instruction, up to the `s_endpgm` that no branch goes past. An operand can
/// pass for a branch, and later GPUs encode the end differently; neither makes a loop go unseen.
fn can_loop(code: impl Iterator<Item = u32>) -> Option<bool> {
    const END: u32 = 0xbf81_0000;
    let mut furthest = 0;
    for (position, word) in code.enumerate() {
        let is_branch = matches!(word >> 16, 0xbf82 | 0xbf84..=0xbf89);
        let is_call = word >> 23 == 0x17d && matches!(word >> 8 & 0xff, 0x1d | 0x1e);
        match usize::try_from(word as i16) {
            _ if is_call => return Some(true),
            Err(_) if is_branch => return Some(true),
            Ok(ahead) if is_branch => furthest = furthest.max(position + 1 + ahead),
            _ if word == END && position >= furthest => return Some(false),
            _ => {}
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loop_is_seen_behind_an_early_end_but_not_in_the_next_kernel() {
        let nop = 0xbf80_0000;
        let end = 0xbf81_0000;
        let skip_one = 0xbf88_0001;
        let back = 0xbf85_fffe;
        let call = 0xbe9e_1e04;
        assert_eq!(
            can_loop([nop, skip_one, nop, end, back].into_iter()),
            Some(false)
        );
        assert_eq!(can_loop([skip_one, end, nop, back].into_iter()), Some(true));
        assert_eq!(can_loop([call, end].into_iter()), Some(true));
        assert_eq!(can_loop([nop; 4].into_iter()), None);
    }
}
