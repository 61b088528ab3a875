//! The waits that have lasted the whole window, and whose chains end in nothing that is known to be stuck or to move.
//! They are no findings, and yet a process that has one cannot be called well.

use gpu_trace_model::{
    evidence::{Layer, Subject, Thread, Wait},
    waits::Owner,
};

use crate::{
    phrases,
    process_view::ProcessView,
    stacks,
    wait_chain::{End, Node, WaitChain, is_abandoned, lost_signal, unset_ms},
    wait_step::Absence,
};

/// Describes such a wait, in a process whose GPU work stands still too. A watcher tells of it if it lasts.
#[derive(Debug)]
pub struct UnknownWait {
    pub pid: u32,
    /// What may time the wait, and whose moving would be its end.
    pub subjects: Vec<Subject>,
    /// A sentence that says what was seen.
    pub summary: String,
}

/// Describes the first such wait of a process.
pub fn first(view: &ProcessView) -> Option<String> {
    let threads = view.program_threads();
    let of_thread = threads.iter().find_map(|thread| describe(view, thread));
    of_thread.or_else(|| Some(orphaned_event(view)?.1))
}

/// The waits that may be what a process hangs in.
pub fn unknown_waits(view: &ProcessView) -> Vec<UnknownWait> {
    if view.is_moving() || view.process.stopped.is_some() {
        return Vec::new();
    }
    let mut waits = Vec::new();
    for thread in view.program_threads() {
        if let Some(text) = describe(view, thread).filter(|_| !is_parked(view, thread)) {
            waits.push((subjects(view, thread), text));
        }
    }
    if let Some((event, text)) = orphaned_event(view) {
        waits.push((vec![event], text));
    }
    let unknown = |(subjects, text)| UnknownWait {
        pid: view.process.pid,
        subjects,
        summary: format!("{}: {text}.", phrases::who(&[view])),
    };
    waits.into_iter().map(unknown).collect()
}

/// Whether it is a worker that waits on a signal of the program's own, which no GPU was to set. Idle workers do that.
fn is_parked(view: &ProcessView, thread: &Thread) -> bool {
    let is_own_signal = matches!(thread.wait, Some(Wait::Signal { handle, .. }) if unset_ms(view, handle).is_none());
    is_own_signal && thread.tid != view.process.pid && !stacks::is_in(thread, Layer::Hip)
}

fn subjects(view: &ProcessView, thread: &Thread) -> Vec<Subject> {
    let mut subjects = vec![Subject::Wait(thread.tid), Subject::Thread(thread.tid)];
    match thread.wait {
        // Only its own sleep shows that such a thread was never woken through the signal.
        Some(Wait::Signal { asleep: true, .. }) if thread.has_no_timeout => {}
        Some(Wait::Signal { handle, .. }) => subjects.push(Subject::Signal(handle)),
        Some(Wait::Poll { .. }) => {
            subjects = Vec::from_iter(lost_signal(view).map(|it| Subject::Signal(it.handle)))
        }
        _ => {}
    }
    subjects
}

fn describe(view: &ProcessView, thread: &Thread) -> Option<String> {
    let is_in_lock = waits_for_lock(view, thread);
    if !is_in_lock && !waits_in_runtime(view, thread) && !polls_lost_signal(view, thread) {
        return None;
    }
    let (chain, End::Host) = WaitChain::follow(view, Node::Thread(thread.tid)) else {
        return None;
    };
    let steps: Vec<_> = chain.steps.iter().map(ToString::to_string).collect();
    let (headline, links) = steps.split_first()?;
    Some(match (links, is_in_lock) {
        ([], true) => format!("{headline} waits for a lock that does not show its owner"),
        ([], false) => {
            format!("{headline} does not return, and nothing that it could wait for was found")
        }
        _ => format!(
            "{headline} {}; it is not known whether that will end",
            links.join(", ")
        ),
    })
}

fn waits_for_lock(view: &ProcessView, thread: &Thread) -> bool {
    let has_slept = view.is_whole_window(thread.still_ms);
    let (address, owner, timed) = match thread.wait {
        Some(Wait::Lock {
            address,
            owner,
            timed,
        }) => (address, owner.and_then(|tid| view.thread(tid)), timed),
        Some(Wait::SharedLock { address, timed, .. }) => (address, None, timed),
        None => return has_slept && stacks::call(thread).is_some_and(is_locking),
        Some(_) => return false,
    };
    if !view.is_whole_window(thread.waited_ms.unwrap_or(thread.still_ms)) {
        return false;
    }
    // An owner that takes the lock again at once is the same at every look, but each release wakes some waiter.
    let was_woken = |other: &Thread| {
        let awaits_it = matches!(
            other.wait,
            Some(
                Wait::Lock { address: its, timed: false, .. }
                    | Wait::SharedLock { address: its, timed: false, .. }
            ) if its == address
        );
        awaits_it && !view.is_whole_window(other.still_ms)
    };
    owner.is_some_and(|owner| view.is_whole_window(owner.still_ms))
        || (has_slept || timed) && !view.process.threads.iter().any(was_woken)
}

fn is_locking(function: &str) -> bool {
    let is_lock = function.contains("pthread_mutex_") || function.contains("pthread_rwlock_");
    is_lock && function.ends_with("lock")
}

fn waits_in_runtime(view: &ProcessView, thread: &Thread) -> bool {
    let is_in_hip = stacks::is_in(thread, Layer::Hip);
    // A stack that could not be unwound to its start may be that of one of the runtime's own threads.
    let is_programs = thread.tid == view.process.pid || thread.has_program();
    if !is_programs || !is_in_hip && !stacks::is_in(thread, Layer::Hsa) {
        return false;
    }
    let has_slept = view.is_whole_window(thread.still_ms);
    let has_stayed_unset =
        |handle| unset_ms(view, handle).is_some_and(|it| view.is_whole_window(it));
    if view.is_moving() || view.has_work() {
        // A call that names nothing may be waiting for all of that work.
        return match thread.wait {
            Some(Wait::Signal { handle, .. }) => {
                has_slept || is_abandoned(view, handle) || has_stayed_unset(handle)
            }
            Some(_) => has_slept,
            None => false,
        };
    }
    let has_napped = thread.waited_ms.is_some_and(|it| view.is_whole_window(it))
        && !matches!(
            thread.wait,
            Some(Wait::Lock { .. } | Wait::SharedLock { .. })
        );
    let has_waited = match thread.wait {
        Some(Wait::Signal { handle, .. }) => view.is_held(thread) || has_stayed_unset(handle),
        _ => is_in_hip && stacks::is_synchronizing(thread) && view.is_held(thread),
    };
    has_slept || has_napped || has_waited
}

fn polls_lost_signal(view: &ProcessView, thread: &Thread) -> bool {
    matches!(thread.wait, Some(Wait::Poll { .. })) && lost_signal(view).is_some()
}

/// A thread that is awake may be polling, in a way that its code does not show, for an event that will never complete.
fn orphaned_event(view: &ProcessView) -> Option<(Subject, String)> {
    let event = view.process.waits.events.iter().find(|event| {
        view.is_whole_window(event.still_ms)
            && !event.is_own
            && matches!(event.peer, Owner::Ended { .. })
    })?;
    let threads = view.program_threads();
    let awake = threads
        .iter()
        .find(|thread| !view.is_whole_window(thread.still_ms))?;
    (!view.is_moving()).then(|| {
        let text = format!(
            "thread {} may be polling the interprocess event at {:#x}, whose producer{}",
            awake.tid,
            event.address,
            Absence::of(event.peer)
        );
        (Subject::Event(event.address), text)
    })
}
