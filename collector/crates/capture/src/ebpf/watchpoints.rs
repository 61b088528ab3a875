//! Hardware watchpoints on the doorbells of a process, for programs that write them without the runtime.

use std::{
    collections::{BTreeMap, HashSet},
    io,
    os::fd::{AsRawFd, BorrowedFd, OwnedFd},
};

use anyhow::{Context, Result, ensure};
use gpu_trace_common::hsa::{DOORBELL, Queue, Signal};
use gpu_trace_process::{inspect, outside::Memory, perf_event};
use perf_event_open_sys::ioctls;
use procfs::process::Process;

use super::programs::Programs;

/// An x86 thread has this many debug registers for watchpoints.
const LIMIT: usize = 4;

/// This identifies the doorbell register of one queue in a process.
#[derive(Clone, Copy)]
pub struct Doorbell {
    queue_address: u64,
    pub queue: u64,
    address: u64,
    agent_table: u64,
}

/// These are the watchpoints of one process, and the doorbells that are waiting for one.
#[derive(Default)]
pub struct Watchpoints {
    /// By the address of the queue: an event for each thread.
    covered: BTreeMap<u64, Vec<OwnedFd>>,
    /// The doorbells that have no watchpoint, oldest first.
    uncovered: Vec<Doorbell>,
}

impl Doorbell {
    pub fn of(memory: &Memory, queue_address: u64) -> Result<Self> {
        let queue: Queue = memory.get(queue_address)?;
        let signal: Signal = memory.get(queue.doorbell)?;
        ensure!(
            signal.kind == DOORBELL && signal.queue == queue_address,
            "there is no queue at {queue_address:#x}"
        );
        // A doorbell signal has the register's address in place of a value.
        let address = signal.value as u64;
        let agent_table = inspect::agent_table(memory).unwrap_or(0);
        Ok(Self {
            queue_address,
            queue: queue.id,
            address,
            agent_table,
        })
    }
}

impl Watchpoints {
    /// An error says why the queue is not covered.
    pub fn add(&mut self, pid: u32, doorbell: Doorbell, programs: &mut Programs) -> Result<()> {
        let Doorbell {
            queue_address,
            address,
            agent_table,
            ..
        } = doorbell;
        if self.covered.contains_key(&queue_address)
            || self.uncovered.iter().any(|old| old.address == address)
        {
            return Ok(());
        }
        let events = match self.covered.len() {
            LIMIT.. => Err(anyhow::anyhow!("a thread has only four watchpoints")),
            _ => programs
                .watch(pid, address, queue_address, agent_table)
                .and_then(|program| watch_threads(pid, address, program)),
        };
        self.covered.insert(
            queue_address,
            events.inspect_err(|_| self.uncovered.push(doorbell))?,
        );
        Ok(())
    }

    /// Gives the watchpoint to the next queue, if one lacks it, and returns that queue.
    pub fn remove(
        &mut self,
        pid: u32,
        queue_address: u64,
        programs: &mut Programs,
    ) -> Option<Doorbell> {
        self.uncovered
            .retain(|doorbell| doorbell.queue_address != queue_address);
        self.covered.remove(&queue_address)?;
        let next = (!self.uncovered.is_empty()).then(|| self.uncovered.remove(0))?;
        self.add(pid, next, programs).ok().map(|()| next)
    }
}

/// Proves that watchpoints work. While it is kept, the next ones take microseconds, where a first takes a kernel's
/// grace period.
pub fn warm_up(programs: &mut Programs) -> Result<OwnedFd> {
    static NEVER_WRITTEN: u64 = 0;
    let program = programs.watchpoint_program()?;
    watch_thread(0, &raw const NEVER_WRITTEN as u64, program)
        .context("this machine has no hardware watchpoints for us")
}

/// A thread that starts later inherits its creator's. One that starts meanwhile is caught by the second round.
fn watch_threads(pid: u32, address: u64, program: BorrowedFd) -> Result<Vec<OwnedFd>> {
    let mut events = Vec::new();
    let mut done = HashSet::new();
    for is_first_round in [true, false] {
        for thread in Process::new(pid as i32)?
            .tasks()?
            .flatten()
            .filter(|thread| done.insert(thread.tid))
        {
            match watch_thread(thread.tid, address, program) {
                Ok(event) => events.push(event),
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) || !is_first_round => {}
                Err(error) if error.raw_os_error() == Some(libc::ENOSPC) => {
                    anyhow::bail!(
                        "a debugger or another tool holds some of a thread's four watchpoints"
                    )
                }
                Err(error) => return Err(error).context("the kernel refused a watchpoint"),
            }
        }
    }
    Ok(events)
}

fn watch_thread(tid: i32, address: u64, program: BorrowedFd) -> io::Result<OwnedFd> {
    let mut attributes = perf_event::watchpoint(address, perf_event::Access::Write);
    attributes.__bindgen_anon_1.sample_period = 1;
    attributes.set_inherit(1);
    attributes.set_inherit_thread(1);
    attributes.set_remove_on_exec(1);
    let event = perf_event::open(attributes, tid)?;
    // SAFETY: the argument is a number.
    match unsafe { ioctls::SET_BPF(event.as_raw_fd(), program.as_raw_fd() as u32) } {
        ..0 => Err(io::Error::last_os_error()),
        _ => Ok(event),
    }
}
