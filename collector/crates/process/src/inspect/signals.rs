//! Recognises signals, whose handle is the address of an `amd_signal_t`.

use std::collections::BTreeSet;

use gpu_trace_common::hsa::Signal;

use crate::outside::Memory;

const USER_KIND: i64 = 1;
pub const VALUE_OFFSET: u64 = 8;
/// ROCr's `SharedSignal` has, behind the public part, the runtime's own object for it and then this number.
const OBJECT_OFFSET: u64 = 72;
const MAGIC: u64 = 0x71FC_CA6A_3D5D_5276;
/// That object begins with its vtable and the handle.
const HANDLE_IN_OBJECT: u64 = 8;

/// Reads a signal that a packet names.
pub fn read(memory: &Memory, handle: u64) -> Option<Signal> {
    memory
        .get::<Signal>(handle)
        .ok()
        .filter(|signal| handle.is_multiple_of(64) && signal.kind == USER_KIND)
}

/// The signal that a register or a word of a stack refers to: as its handle, its value or its object.
pub fn referred_to(memory: &Memory, word: u64, known: &BTreeSet<u64>) -> Option<u64> {
    let private = |handle: u64| {
        let [object, magic] = memory.peek::<[u64; 2]>(handle.checked_add(OBJECT_OFFSET)?)?;
        (magic == MAGIC && read(memory, handle).is_some()).then_some(object)
    };
    if !word.is_multiple_of(8) || memory.mapping(word).is_none() {
        return None;
    }
    let handle = word & !VALUE_OFFSET;
    if handle.is_multiple_of(64) && (known.contains(&handle) || private(handle).is_some()) {
        return Some(handle);
    }
    let handle = memory
        .peek::<u64>(word + HANDLE_IN_OBJECT)
        .filter(|handle| handle.is_multiple_of(64))?;
    (private(handle)? == word).then_some(handle)
}
