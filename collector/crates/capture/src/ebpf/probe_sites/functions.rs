//! Finds the code behind an exported function: where to probe its entry, and its returns.
//!
//! An export jumps through a table that is filled at run time, so this reads a live process. Return
//! instructions are probed because a uretprobe replaces the return address that stacks are unwound through.

use anyhow::{Context, Result, ensure};
use gpu_trace_common::hsa::TableVersion;
use gpu_trace_process::outside::Memory;
use iced_x86::{
    FlowControl, OpKind,
    Register::{R8, RCX, RDI, RDX, RSI, RSP},
};
use zerocopy::IntoBytes;

use super::{
    library::Library,
    walk::{self, Spot, Value},
};

/// A body is where a function's code is entered, and where it returns.
pub struct Body {
    pub entry: u64,
    pub returns: Vec<u64>,
}

pub fn locate(library: &Library, export: u64, memory: &Memory, load_delta: u64) -> Result<Body> {
    let start = implementation(library, export, memory, load_delta)?;
    let has_arguments = |spot: &Spot| {
        [RSP, RDI, RSI, RDX, RCX, R8]
            .into_iter()
            .all(|name| spot.is_intact(name))
    };
    let entry = walk::to_probe_site(
        start,
        |at| library.instructions(at).next(),
        |_| Value::Unknown,
        has_arguments,
    );
    let entry = entry.context("its code cannot be decoded")?;
    let end = library.function_end(entry.function)?;
    let body = library
        .instructions(entry.function)
        .take_while(|instruction| instruction.ip() < end);
    let returns: Vec<_> = body
        .filter(|at| at.flow_control() == FlowControl::Return)
        .map(|at| at.ip())
        .collect();
    ensure!(!returns.is_empty(), "it has no return instruction");
    Ok(Body {
        entry: entry.address,
        returns,
    })
}

fn implementation(library: &Library, export: u64, memory: &Memory, load_delta: u64) -> Result<u64> {
    let (table_pointer, slot) =
        decode_stub(library, export).context("it does not jump through a table")?;
    let entry_in = |table: u64| {
        let entry = memory
            .get::<u64>(table.wrapping_add(slot))
            .ok()?
            .wrapping_sub(load_delta);
        library.code.contains(&entry).then_some(entry)
    };
    let table: u64 = memory.get(table_pointer.wrapping_add(load_delta))?;
    if let Some(entry) = entry_in(table) {
        return Ok(entry);
    }
    // A tool has replaced it. The runtime keeps a second table for its own use, which starts alike.
    let version: TableVersion = memory.get(table)?;
    let mut variables = library.variables().filter_map(|range| {
        let start = range.start.wrapping_add(load_delta) & !7;
        Some((start, memory.bytes(start, range.end - range.start).ok()?))
    });
    let original = variables.find_map(|(start, bytes)| {
        let places = (0..)
            .step_by(8)
            .zip(bytes.windows(size_of::<TableVersion>()).step_by(8));
        places
            .filter(|(_, bytes)| *bytes == version.as_bytes())
            .find_map(|(at, _)| entry_in(start + at))
    });
    original.context("another tool has replaced it")
}

/// Where the table's address is kept, and the offset of the function in the table.
pub fn decode_stub(library: &Library, export: u64) -> Option<(u64, u64)> {
    let mut reads = library
        .instructions(export)
        .take(32)
        .filter(|at| at.op_kinds().any(|kind| kind == OpKind::Memory));
    let table = reads.find(|read| read.is_ip_rel_memory_operand())?;
    let slot = reads.find(|read| read.memory_base() == table.op0_register())?;
    Some((table.ip_rel_memory_address(), slot.memory_displacement64()))
}
