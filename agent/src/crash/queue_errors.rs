//! A queue's errors go to the one callback that it was created with, so the agent puts its own in front of that.

use super::Crash;
use crate::{
    agent,
    hsa::{
        Queue, Status,
        table::{Any, CORE, Entry},
    },
    stacks::CodeMapping,
};
use gpu_trace_common::crash::CrashKind;
use std::{
    cell::LazyCell,
    env,
    ffi::{CStr, c_char},
    io::{self, Write},
    mem::transmute,
    process,
    sync::{
        OnceLock,
        atomic::Ordering::{Relaxed, Release},
    },
};

type Callback = unsafe extern "C" fn(Status, Queue, Any);

const STATUS_STRING: Entry<extern "C" fn(Status, &mut *const c_char) -> Status> =
    Entry::new(CORE, 95);

/// The address of each callback that the program has given, or 0 for none. A program has very few, so each gets a
/// listener of its own, and nothing has to be kept for a queue.
static CALLBACKS: [OnceLock<usize>; LISTENERS.len()] = [const { OnceLock::new() }; LISTENERS.len()];
const LISTENERS: [Callback; 8] = [
    on_error::<0>,
    on_error::<1>,
    on_error::<2>,
    on_error::<3>,
    on_error::<4>,
    on_error::<5>,
    on_error::<6>,
    on_error::<7>,
];

/// Returns the callback to create a queue with, in place of `callback`, which may be null.
pub fn listen_to_queue(callback: Any) -> Any {
    for (known, listener) in CALLBACKS.iter().zip(LISTENERS) {
        if listener as Any == callback
            || *known.get_or_init(|| callback as usize) == callback as usize
        {
            return listener as Any;
        }
    }
    callback
}

/// Does the same for a queue that may be older than the agent. The runtime has no call that changes its callback.
pub fn listen_to_older_queue(queue: Queue) {
    if !queue.is_hardware() {
        return;
    }
    let code = LazyCell::new(CodeMapping::all);
    let is_code = |address: usize| {
        code.iter()
            .any(|it| it.addresses.contains(&(address as u64)))
    };
    if let Some(callback) = queue.error_callback(is_code) {
        let listener = listen_to_queue(callback.load(Relaxed) as Any);
        // Release: the runtime reads it plainly, which on x86 is enough for the listener to find the program's.
        callback.store(listener as usize, Release);
    }
}

unsafe extern "C" fn on_error<const POSITION: usize>(status: Status, queue: Queue, data: Any) {
    agent::with(|agent| {
        let id = queue.id();
        let mut programs_gpu = None;
        for traced in agent.queues.all() {
            traced.doorbell.with_device(|tracer| {
                if tracer.queue.id() == id {
                    programs_gpu = Some(tracer.gpu);
                }
            });
        }
        // On a queue of the agent's, the kernel is one that it has taken from any of the program's.
        let crash = Crash {
            kind: CrashKind::QueueError,
            gpu: programs_gpu.or_else(|| queue.gpu())?,
            queue: programs_gpu.and(Some(id)),
            address: 0,
            detail: status,
        };
        crash.report(agent);
        Some(())
    });
    match CALLBACKS[POSITION].get() {
        // SAFETY: it is the program's callback, with the runtime's arguments.
        Some(&callback @ 1..) => unsafe {
            transmute::<usize, Callback>(callback)(status, queue, data)
        },
        _ => end_as_the_runtime_would(status, queue),
    }
}

/// Does what the runtime does for a queue that has no callback.
fn end_as_the_runtime_would(status: Status, queue: Queue) {
    if env::var_os("HSA_ENABLE_QUEUE_FAULT_MESSAGE").is_some_and(|value| value == "0") {
        return;
    }
    let mut text = c"UNKNOWN ERROR".as_ptr();
    STATUS_STRING.original()(status, &mut text);
    // SAFETY: the runtime's texts are constants.
    let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
    let address = queue.address();
    let _ = writeln!(
        io::stderr(),
        "Queue at {address:#x} inactivated due to async error:\n\t{text}"
    );
    process::abort();
}
