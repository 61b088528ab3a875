//! The agent's life in a process, and the one guarded way in to it.

use crate::{
    hsa::{Gpu, Queue, Signal},
    kernels::Kernels,
    link::Link,
    os,
    queues::Queues,
    timing::Watches,
};
use gpu_trace_common::record::{Doubt, HandedBack, ThreadName};
use std::{
    cell::Cell,
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
    sync::{
        Once,
        atomic::{
            AtomicBool, AtomicPtr,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
    thread,
    time::{Duration, Instant},
};

const BUSY_PAUSE: Duration = Duration::from_millis(2);
const IDLE_PAUSE: Duration = Duration::from_millis(20);
const NUDGE_PERIOD: Duration = Duration::from_millis(50);

pub struct Agent {
    pub link: Link,
    pub queues: Queues,
    pub kernels: Kernels,
    pub watches: Watches,
    stopped: AtomicBool,
}

/// Null until the agent starts, and in a forked child, which has none of the GPU's memory.
static AGENT: AtomicPtr<Agent> = AtomicPtr::new(ptr::null_mut());

thread_local! {
    /// The agent may call another tool's hook, and that tool the runtime, while the agent holds a lock.
    static INSIDE: Cell<bool> = const { Cell::new(false) };
    static THREAD_ID: Cell<u32> = const { Cell::new(0) };
}

/// Connects to the collector, unless an earlier `hsa_init` in this process has.
pub fn start() -> io::Result<()> {
    if with(|_| ()).is_some() {
        return Ok(());
    }
    let agent = Agent {
        link: Link::connect()?,
        queues: Queues::new(),
        kernels: Kernels::default(),
        watches: Watches::default(),
        stopped: AtomicBool::new(false),
    };
    // Release: pairs with the load in `with`.
    AGENT.store(Box::into_raw(Box::new(agent)), Release);

    extern "C" fn in_child() {
        AGENT.store(ptr::null_mut(), Relaxed);
        THREAD_ID.set(0);
    }
    // Only catches kernels that nobody waited for. The others have been reported already.
    extern "C" fn at_exit() {
        with(|agent| agent.queues.harvest());
    }
    static HANDLERS: Once = Once::new();
    HANDLERS.call_once(|| os::on_fork_and_exit(in_child, at_exit));
    os::spawn_deaf("gpu-trace", look_after)
}

/// Runs `action`, if there is an agent. After `None`, a hook must do what the runtime would have done.
pub fn with<R>(action: impl FnOnce(&'static Agent) -> R) -> Option<R> {
    // SAFETY: an agent is never freed. Acquire: pairs with the store in `start`.
    let agent = unsafe { AGENT.load(Acquire).as_ref() }?;
    if INSIDE.replace(true) {
        return None;
    }
    let result = catch_unwind(AssertUnwindSafe(|| action(agent)));
    if result.is_err() {
        let _ = catch_unwind(AssertUnwindSafe(|| agent.stop()));
    }
    INSIDE.set(false);
    result.ok()
}

/// The agent's thread. It keeps the recording fresh, and notices when the collector has gone.
fn look_after() {
    let mut nudged = Instant::now();
    while let Some(active) = with(|agent| agent.queues.harvest()) {
        if nudged.elapsed() >= NUDGE_PERIOD {
            nudged = Instant::now();
            if with(Agent::check_in) != Some(true) {
                return;
            }
        }
        thread::sleep(if active { BUSY_PAUSE } else { IDLE_PAUSE });
    }
}

impl Agent {
    /// Returns whether the agent is still wanted.
    fn check_in(&'static self) -> bool {
        if self.link.is_abandoned() {
            self.stop();
        }
        self.queues.nudge();
        !self.is_stopped()
    }

    fn stop(&self) {
        self.stopped.store(true, Relaxed);
        self.queues.hand_back(Doubt::AgentFault);
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped.load(Relaxed)
    }

    /// Makes system calls only the first time on each thread.
    pub fn thread_id(&self) -> u32 {
        if THREAD_ID.get() == 0 {
            THREAD_ID.set(os::thread_id());
            self.link.send(&ThreadName { tid: THREAD_ID.get(), name: os::thread_name() }, &[]);
        }
        THREAD_ID.get()
    }

    pub fn queue_created(&'static self, queue: Queue, gpu: Gpu) {
        if !self.is_stopped()
            && let Err(doubt) = self.queues.adopt(self, queue, gpu)
        {
            self.link.send(&HandedBack { queue: queue.id(), doubt: doubt as u64 }, &[]);
        }
    }

    /// Called before the program learns that `signal`, or some signal, has changed. It may be killed right
    /// after, and must lose no kernel that it has waited for.
    pub fn before_reporting_completion(&self, signal: Option<Signal>) {
        if self.is_stopped() {
            return;
        }
        if let Some(signal) = signal {
            self.watches.settle(signal, None);
        }
        self.queues.harvest();
    }

    pub fn runtime_closing(&self) {
        self.queues.release_all();
        self.kernels.forget_all();
    }
}
