//! Hears of a GPU's faults from the runtime, which aborts the process right afterwards.
//!
//! The agent only listens. Whatever the runtime and the program would have done about a fault, they still do.

pub mod blocks;
mod queue_errors;
mod suspects;

pub use queue_errors::{listen_to_older_queue, listen_to_queue};

use crate::{
    agent::{self, Agent},
    clock,
    hsa::{
        Gpu, Status,
        table::{AMD, Any, Entry},
    },
};
use gpu_trace_common::crash::{CrashKind, Crashed, Exiting};
use std::{ffi::c_int, ptr};
use zerocopy::IntoBytes;

/// This is as many as the collector would show.
const MAX_SUSPECTS: usize = 64;

type EventHandler = extern "C" fn(&SystemEvent, Any) -> Status;
const REGISTER_EVENT_HANDLER: Entry<extern "C" fn(EventHandler, Any) -> Status> =
    Entry::new(AMD, 36);

/// This is `hsa_amd_event_t`. Its last two words are a union.
#[repr(C)]
struct SystemEvent {
    kind: u32,
    gpu: Gpu,
    details: [u32; 4],
}

const _: () = assert!(size_of::<SystemEvent>() == 32);

/// Must be called once for each opening of the runtime, which offers no way to take a handler back.
pub fn listen() {
    REGISTER_EVENT_HANDLER.original()(on_system_event, ptr::null_mut());
}

extern "C" fn on_system_event(event: &SystemEvent, _: Any) -> Status {
    const MEMORY_FAULT: u32 = 0;
    const HARDWARE_EXCEPTION: u32 = 1;
    /// Any other answer would keep the runtime from aborting.
    const NOT_HANDLED: Status = 0x1000;
    let [first, second, third, _] = event.details;
    let (kind, address, detail) = match event.kind {
        MEMORY_FAULT => (
            CrashKind::MemoryFault,
            u64::from(second) << 32 | u64::from(first),
            third,
        ),
        HARDWARE_EXCEPTION => (CrashKind::Reset, 0, second),
        _ => return NOT_HANDLED,
    };
    let crash = Crash {
        kind,
        gpu: event.gpu,
        queue: None,
        address,
        detail,
    };
    agent::with(|agent| crash.report(agent));
    NOT_HANDLED
}

struct Crash {
    kind: CrashKind,
    gpu: Gpu,
    /// The id of the program's queue that had the fault.
    queue: Option<u64>,
    address: u64,
    detail: u32,
}

impl Crash {
    fn report(&self, agent: &Agent) {
        if agent.queues.is_dormant() {
            return;
        }
        for traced in agent.queues.all() {
            traced
                .doorbell
                .with_device(|tracer| tracer.in_flight.reap_out_of_order());
        }
        agent.poll_completions();

        let mut suspects = Vec::new();
        for traced in agent.queues.on(self.gpu) {
            traced.doorbell.with_device(|tracer| {
                if self.queue.is_none_or(|id| id == tracer.queue.id()) {
                    suspects.extend(suspects::of(tracer));
                }
            });
        }
        suspects.truncate(MAX_SUSPECTS);
        let crashed = Crashed {
            time: clock::now(),
            address: self.address,

            gpu: self.gpu.address(),
            kind: self.kind as u32,
            detail: self.detail,
            padding: 0,
        };
        agent.link.send(&crashed, suspects.as_bytes());
    }
}

/// Whether a failed allocation mattered shows in the exit status.
pub extern "C" fn on_exit(status: c_int, _: Any) {
    agent::with(|agent| {
        if !agent.queues.is_dormant() {
            let status = status.into();
            agent.link.send(&Exiting { status }, &[]);
        }
    });
}
