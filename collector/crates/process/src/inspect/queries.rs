//! Single questions that `record` has of a process. Each can block, like any read of it.

use gpu_trace_common::record::Frame;

use super::{
    agent::Table,
    discover,
    stack::{Registers, Stack, Unwinder},
};
use crate::outside::{Memory, ProcessHandle};

/// Unwinds a copy of a stack, which starts at `frame.sp`. The process need not be alive.
pub fn name_stack(
    target: &ProcessHandle,
    memory: &Memory,
    Frame { pc, sp, bp }: Frame,
    bytes: Vec<u8>,
) -> Vec<String> {
    let registers = Registers {
        pc,
        sp,
        bp: Some(bp),
        bx: None,
    };
    let stack = Stack::from_earlier(sp, bytes);
    let names = Unwinder::new(target, memory)
        .frames(registers, &stack)
        .into_iter()
        .map(|(frame, _)| frame.name());
    // Our agent's own frames tell nothing of the program.
    names
        .skip_while(|name| name.contains("gpu_trace_agent"))
        .collect()
}

/// The address of its agent's table of queues.
pub fn agent_table(memory: &Memory) -> Option<u64> {
    Table::find(memory)
}

/// The addresses of its AQL queues.
pub fn compute_queues(target: &ProcessHandle, memory: &Memory) -> Vec<u64> {
    discover::queues(memory, &target.runtimes(memory))
        .compute
        .into_keys()
        .collect()
}
