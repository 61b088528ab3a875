//! ROCr's own kernels for copies and fills, done at once. Interpreting one would take a second for every 100 MB, and a
//! Radeon's cannot be interpreted at all.

use super::Context;
use crate::isa::MemoryFault;
use crate::truth::Traffic;

const PIECE: u64 = 1 << 20;

/// Does what a nameless kernel's arguments describe, unless that is better left to the interpreter.
pub fn run(context: &Context, arguments: u64) -> Result<Option<Traffic>, MemoryFault> {
    // A copy has its source and destination at the start of each phase, and at the end. An aligned one has four
    // phases, and any other two.
    let Ok(pairs @ [[from, to], ..]) = context.memory.read::<[[u64; 2]; 5]>(arguments) else {
        return Ok(None);
    };
    let phases = if from % 4 == to % 4 {
        &pairs[..]
    } else {
        &pairs[..3]
    };
    let keeps_in_step = phases
        .iter()
        .all(|&[source, target]| source.wrapping_sub(from) == target.wrapping_sub(to));
    let can_interpret = context.gpu.chip.arch().is_some();
    if keeps_in_step && phases.is_sorted() {
        let bytes = phases[phases.len() - 1][0] - from;
        if can_interpret && (bytes < PIECE || from % 4 != to % 4) {
            return Ok(None);
        }
        return copy(context, from, to, bytes).map(Some);
    }
    // A fill has the starts of its two phases, its end and its value.
    let [[start, middle], [end, value], ..] = pairs;
    if can_interpret || ![start, middle, end].is_sorted() {
        return Ok(None);
    }
    for done in (start..end).step_by(PIECE as usize) {
        let words = PIECE.min(end - done) as usize / 4;
        let piece = (value as u32).to_le_bytes().repeat(words);
        context.memory.write_bytes(done, &piece)?;
    }
    Ok(Some(Traffic::default()))
}

fn copy(context: &Context, from: u64, to: u64, bytes: u64) -> Result<Traffic, MemoryFault> {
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
    Ok(traffic)
}
