//! ROCr's own kernel for aligned copies, done at once. Interpreting it would take a second for every 100 MB.

use super::Context;
use crate::isa::MemoryFault;
use crate::truth::Traffic;

const PIECE: u64 = 1 << 20;

/// Does the copy that a nameless kernel's arguments describe, if they do describe one.
pub fn copy(context: &Context, arguments: u64) -> Result<Option<Traffic>, MemoryFault> {
    // Source and destination at the start of each of four phases, and at the end.
    let Ok(phases @ [[from, to], .., [from_end, _]]) =
        context.memory.read::<[[u64; 2]; 5]>(arguments)
    else {
        return Ok(None);
    };
    let keeps_in_step = phases
        .iter()
        .all(|&[source, target]| source.wrapping_sub(from) == target.wrapping_sub(to));
    if !keeps_in_step || !phases.is_sorted() || from % 4 != to % 4 || from_end - from < PIECE {
        return Ok(None);
    }
    let bytes = from_end - from;
    let mut buffer = Vec::new();
    for done in (0..bytes).step_by(PIECE as usize) {
        buffer.resize(PIECE.min(bytes - done) as usize, 0);
        context.memory.read_bytes(from + done, &mut buffer)?;
        context.memory.write_bytes(to + done, &buffer)?;
    }
    let mut traffic = Traffic::default();
    traffic.add(
        context.memory.is_on_device(from),
        context.memory.is_on_device(to),
        bytes,
    );
    Ok(Some(traffic))
}
