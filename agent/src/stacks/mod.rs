//! Takes the stack of a thread that launches, copies, allocates or waits, with its native and its Python frames.
//!
//! The C library's unwinder takes the loader's lock and trusts the stack, so the agent has its own. A `walker` follows
//! cached `rules` up the stack, and reads it through `memory`, which cannot fault. The `registry` numbers each distinct
//! stack, and sends it once. Only a stack that is new, or that is not the thread's own, allocates or calls the kernel.

mod memory;
mod module;
mod python;
mod registry;
mod rules;
#[cfg(test)]
mod tests;
mod walker;

pub use module::CodeMapping;
pub use rules::Registers;

use self::{registry::Registry, walker::Walker};
use crate::{
    agent::Agent,
    api_trace::{pause, wants},
    clock,
    sync::lock,
};
use gpu_trace_common::{
    stacks::{Frame, Waiting},
    timeline::{CallContext, STACKS},
};
use std::{
    cell::Cell,
    sync::{LazyLock, Mutex},
};

/// Threads borrow these. One of its own would need a destructor, and registering that takes the loader's lock.
static WALKERS: [Mutex<Option<Box<Walker>>>; 32] = [const { Mutex::new(None) }; _];
/// This is locked after a walker, and only for what that has not met.
static REGISTRY: LazyLock<Mutex<Registry>> = LazyLock::new(Mutex::default);

thread_local! {
    static CALL: Cell<Option<HipCall>> = const { Cell::new(None) };
    static LAST_WALKER: Cell<usize> = const { Cell::new(0) };
}

/// This is the program's call of HIP that a thread is in. All the work of one call has one stack.
#[derive(Clone, Copy)]
struct HipCall {
    function: usize,
    /// These are the hook's, so HIP's own frames need no walk.
    registers: Registers,
    stack: Option<u32>,
    graph_launch: u32,
}

/// The thread is in a call of HIP's for as long as this lives.
pub struct HipEntry(());

impl HipEntry {
    /// `registers` are those of a frame that outlives the entry. Returns `None` for a call that HIP makes to itself.
    #[inline(never)]
    pub fn new(function: usize, registers: Registers) -> Option<Self> {
        if CALL.get().is_some() {
            return None;
        }
        CALL.set(Some(HipCall {
            function,
            registers,
            stack: None,
            graph_launch: 0,
        }));
        Some(Self(()))
    }
}

impl Drop for HipEntry {
    fn drop(&mut self) {
        CALL.set(None);
    }
}

pub fn launches_graph(graph_launch: u32) {
    CALL.set(CALL.get().map(|call| HipCall {
        graph_launch,
        ..call
    }));
}

/// The stack of the thread's call of HIP, if that has done anything which needed one.
pub fn taken_in_call() -> u32 {
    CALL.get().and_then(|call| call.stack).unwrap_or(0)
}

/// The number of the thread's stack, or 0 if none is wanted or it cannot be sent.
#[inline(always)]
pub fn current(agent: &Agent) -> u32 {
    if wants(STACKS) && !pause::is_on() {
        even_in_a_pause(agent)
    } else {
        0
    }
}

/// Adds the thread's stack to the context of the work that it starts.
#[inline(always)]
pub fn add_to(agent: &Agent, context: CallContext) -> CallContext {
    if !wants(STACKS) {
        return context;
    }
    CallContext {
        stack: current(agent),
        graph_launch: CALL.get().map_or(0, |call| call.graph_launch),
        ..context
    }
}

#[inline(always)]
pub fn before_wait(agent: &Agent) {
    if wants(STACKS) {
        let waiting = Waiting {
            stack: current(agent),
            tid: agent.thread_id(),
            time: clock::now(),
        };
        agent.link.send(&waiting, &[]);
    }
}

/// Like [`current`], for a graph that may be launched after the pause.
#[inline(never)]
pub fn even_in_a_pause(agent: &Agent) -> u32 {
    let Some(mut call) = CALL.get() else {
        return walk(agent, Registers::here(), None);
    };
    let entry_point = Frame::new(Frame::HIP_FUNCTIONS, call.function as u64);
    let stack = *call
        .stack
        .get_or_insert_with(|| walk(agent, call.registers, Some(entry_point)));
    CALL.set(Some(call));
    stack
}

/// The first walker that is free serves, so a program that launches from one thread at a time needs only one.
fn walk(agent: &Agent, registers: Registers, entry_point: Option<Frame>) -> u32 {
    let last = LAST_WALKER.get();
    let free = (last..last + WALKERS.len()).find_map(|number| {
        let number = number % WALKERS.len();
        let walker = WALKERS[number].try_lock().ok()?;
        LAST_WALKER.set(number);
        Some(walker)
    });
    let mut walker = free.unwrap_or_else(|| lock(&WALKERS[last]));
    let walker = walker.get_or_insert_default();
    let stack = walker.take(&agent.link, &REGISTRY, registers, entry_point);
    stack.unwrap_or(0)
}

/// Each recording needs its stacks sent anew.
pub fn forget_all() {
    let mut walkers = WALKERS.each_ref().map(lock);
    lock(&REGISTRY).forget_all();
    for walker in &mut walkers {
        **walker = None;
    }
}
