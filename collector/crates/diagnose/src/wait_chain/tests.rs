//! Waits that must not be taken for hangs, and hangs that are hard to bring about on a device.

use gpu_trace_model::{
    evidence::{Dump, Frame, Kernel, Layer, Packet, Process, Queue, Slot, Thread, Wait},
    waits::{
        InterprocessEvent, Owner, Query, SharedPlace, UnsetSignal, ValueAccess, ValueAction,
        ValueChange, ValueCondition, ValueWait,
    },
};

use crate::{Certainty, Kind, Rules, Status, Verdict, diagnose};

const WINDOW_MS: u64 = 2000;
const SIGNAL: u64 = 0x40;

fn verdict(processes: impl IntoIterator<Item = Process>) -> Verdict {
    let dump = Dump {
        window_ms: WINDOW_MS,
        processes: processes.into_iter().collect(),
        ..Dump::default()
    };
    diagnose(&[dump], &Rules::default())
}

fn asleep(tid: u32, wait: Option<Wait>) -> Thread {
    Thread {
        tid,
        state: 'S',
        still_ms: WINDOW_MS,
        waited_ms: wait.map(|_| WINDOW_MS),
        wait,
        ..Thread::default()
    }
}

fn awake(tid: u32, wait: Option<Wait>) -> Thread {
    Thread {
        still_ms: 0,
        ..asleep(tid, wait)
    }
}

fn process(threads: impl Into<Vec<Thread>>) -> Process {
    let threads = threads.into();
    Process {
        pid: threads[0].tid,
        threads,
        ..Process::default()
    }
}

fn lock_of(tid: u32) -> Option<Wait> {
    Some(Wait::Lock {
        address: 8,
        owner: Some(tid),
        timed: false,
    })
}

fn shared_lock_of(owner: Owner) -> Option<Wait> {
    Some(Wait::SharedLock {
        address: 8,
        owner,
        timed: false,
    })
}

fn status(threads: impl Into<Vec<Thread>>) -> Status {
    verdict([process(threads)]).status
}

#[test]
fn a_lock_that_changes_hands_is_fine_although_one_waiter_sleeps_on() {
    let waiter = asleep(1, lock_of(2));
    assert_eq!(status([waiter.clone(), awake(2, None)]), Status::Unknown);
    let under_a_new_owner = Thread {
        waited_ms: Some(100),
        ..waiter.clone()
    };
    assert_eq!(status([under_a_new_owner, awake(2, None)]), Status::Ok);
    let beside_one_that_was_woken = [waiter, awake(2, None), awake(3, lock_of(2))];
    assert_eq!(status(beside_one_that_was_woken), Status::Ok);
}

#[test]
fn a_lock_whose_owner_keeps_the_gpu_busy_is_explained() {
    let mut busy = process([asleep(1, lock_of(2)), awake(2, None)]);
    busy.queues.push(Queue::default());
    assert_eq!(verdict([busy]).status, Status::Ok);
}

#[test]
fn a_sleep_in_the_runtime_is_unknown_unless_the_runtime_started_the_thread() {
    let frame = |layer| Frame {
        layer,
        function: Some("hipModuleLoad".into()),
        ..Frame::default()
    };
    let called_by = |caller| Thread {
        frames: [Layer::System, Layer::Hip, caller, Layer::System]
            .map(frame)
            .into(),
        ..asleep(2, None)
    };
    let main = asleep(1, None);
    assert_eq!(
        status([main.clone(), called_by(Layer::Program)]),
        Status::Unknown
    );
    assert_eq!(status([main, called_by(Layer::Hip)]), Status::Ok);
}

#[test]
fn only_the_last_owner_of_a_chain_of_locks_is_suspected() {
    for (may_be_hidden, certainty) in [(false, Certainty::Proven), (true, Certainty::Suspected)] {
        let ended = Owner::Ended {
            id: Some(3),
            pid: Some(3),
            may_be_hidden,
        };
        let mut first = process([asleep(1, shared_lock_of(Owner::Thread { pid: 2, tid: 2 }))]);
        first.outsiders = vec![process([awake(2, shared_lock_of(ended))])];
        let finding = verdict([first]).findings.remove(0);
        assert_eq!(
            (finding.kind, finding.certainty, finding.suspect_pids),
            (Kind::LockOwnerGone, certainty, vec![3])
        );
    }
}

/// A process with one packet in a queue that stands still. It has been consumed if it has no kernel.
fn with_packet(mut process: Process, kernel: Option<&str>) -> Process {
    let mut slot = Slot {
        packet: Packet::Other,
        signal: Some(SIGNAL),
        ..Slot::default()
    };
    if let Some(name) = kernel {
        slot.valid = true;
        slot.packet = Packet::Dispatch {
            kernel_object: 1,
            grid: [1; 3],
        };
        let kernel = Kernel {
            name: name.into(),
            ..Kernel::default()
        };
        process.kernels.insert(1, kernel);
    }
    process.signals.insert(SIGNAL, 1);
    process.queues.push(Queue {
        size: 64,
        read_index: kernel.is_none().into(),
        write_index: 1,
        still_ms: WINDOW_MS,
        slots: vec![slot],
        ..Queue::default()
    });
    process
}

#[test]
fn an_unset_signal_counts_only_if_something_wants_it() {
    let status = |threads: Vec<Thread>, is_awaited_by_hip| {
        let mut process = with_packet(process(threads), None);
        process.waits.unset_signals.push(UnsetSignal {
            handle: SIGNAL,
            still_ms: WINDOW_MS,
            is_awaited_by_hip,
            ..UnsetSignal::default()
        });
        verdict([process]).status
    };
    let query = Query::Signal;
    let poller = awake(1, Some(Wait::Poll { query }));
    assert_eq!(status(vec![awake(1, None)], false), Status::Ok);
    assert_eq!(status(vec![awake(1, None)], true), Status::Stuck);
    assert_eq!(status(vec![poller.clone()], false), Status::Stuck);
    assert_eq!(status(vec![poller, awake(2, None)], false), Status::Unknown);
}

#[test]
fn a_wait_beside_moving_work_counts_only_if_its_signal_is_abandoned() {
    let status = |layer, has_packet: bool, is_abandoned| {
        let wait = Wait::Signal {
            handle: SIGNAL,
            asleep: false,
        };
        let mut spinner = awake(1, Some(wait));
        spinner.busy_ms = WINDOW_MS;
        spinner.frames.push(Frame {
            layer,
            ..Frame::default()
        });
        let mut process = with_packet(process([spinner, awake(2, None)]), None);
        process.queues[0].still_ms = 0;
        process.queues[0].slots[0].signal = has_packet.then_some(SIGNAL);
        process.waits.unset_signals.push(UnsetSignal {
            handle: SIGNAL,
            is_abandoned,
            ..UnsetSignal::default()
        });
        verdict([process]).status
    };
    assert_eq!(status(Layer::Hsa, false, false), Status::Ok);
    assert_eq!(status(Layer::Hsa, false, true), Status::Unknown);
    assert_eq!(status(Layer::Hip, true, false), Status::Ok);
    assert_eq!(status(Layer::Hip, true, true), Status::Stuck);
}

#[test]
fn a_poll_is_a_finding_only_if_the_lost_signal_is_what_it_asks_about() {
    let status = |queue_still_ms, is_abandoned: bool, is_polled| {
        let query = Query::Event;
        let mut process = with_packet(process([awake(1, Some(Wait::Poll { query }))]), None);
        process.queues[0].still_ms = queue_still_ms;
        process.waits.unset_signals.push(UnsetSignal {
            handle: SIGNAL,
            still_ms: if is_abandoned { 0 } else { WINDOW_MS },
            is_abandoned,
            is_polled,
            ..UnsetSignal::default()
        });
        verdict([process]).status
    };
    for is_abandoned in [false, true] {
        assert_eq!(status(0, is_abandoned, Some(true)), Status::Stuck);
        assert_eq!(status(0, is_abandoned, Some(false)), Status::Ok);
        assert_eq!(status(0, is_abandoned, None), Status::Unknown);
    }
    assert_eq!(status(WINDOW_MS, false, Some(true)), Status::Stuck);
    assert_eq!(status(WINDOW_MS, false, Some(false)), Status::Unknown);
    assert_eq!(status(WINDOW_MS, false, None), Status::Stuck);
}

#[test]
fn a_command_buffer_of_the_runtime_is_not_blamed_for_the_programs_signal() {
    let summary = |call: Option<&str>| {
        let wait = Wait::Signal {
            handle: SIGNAL,
            asleep: true,
        };
        let mut waiter = asleep(1, Some(wait));
        waiter.frames.push(Frame {
            layer: Layer::Hsa,
            function: call.map(String::from),
            ..Frame::default()
        });
        let process = with_packet(process([waiter]), None);
        verdict([process]).findings.remove(0).summary
    };
    for call in [Some("hsa_signal_wait_scacquire"), None] {
        assert!(summary(call).contains("which no packet will set"));
    }
    assert!(summary(Some("hsa_executable_freeze")).contains("has retired"));
}

#[test]
fn a_signal_that_the_agent_has_set_back_is_not_lost() {
    let status = |ended, still_ms| {
        let query = Query::Stream;
        let poller = awake(1, Some(Wait::Poll { query }));
        let mut process = with_packet(process([poller]), Some("step"));
        let queue = &mut process.queues[0];
        queue.slots[0].valid = false;
        queue.read_index = 1;
        queue.published = Some(1);
        queue.ended = Some(ended);
        queue.still_ms = still_ms;
        process.driver.occupancy = Some(0);
        process.waits.unset_signals.push(UnsetSignal {
            handle: SIGNAL,
            still_ms: WINDOW_MS,
            ..UnsetSignal::default()
        });
        verdict([process]).status
    };
    assert_eq!(status(0, WINDOW_MS), Status::Stuck);
    assert_eq!(status(1, WINDOW_MS), Status::Ok);
    // The agent has not yet told of the kernel that has just ended.
    assert_eq!(status(0, 0), Status::Ok);
}

#[test]
fn a_word_that_moves_is_fine_only_while_it_comes_nearer() {
    let status = |from, holds| {
        let kernel = Some("__amd_rocclr_streamOpsWait");
        let mut process = with_packet(process([asleep(1, None)]), kernel);
        process.waits.value_accesses.push(ValueAccess {
            queue: 0,
            index: 0,
            address: 8,
            place: None,
            is_hidden: false,
            action: ValueAction::Wait(ValueWait {
                condition: ValueCondition::Equal,
                value: 10,
                mask: u64::MAX,
                holds: Some(holds),
                last_change: Some(ValueChange { from, ago_ms: 5 }),
            }),
        });
        verdict([process]).findings.first().map(|it| it.kind)
    };
    assert_eq!(status(3, 4), None);
    assert_eq!(status(13, 14), Some(Kind::StreamWaitUnsatisfied));
}

#[test]
fn an_event_of_a_dead_producer_matters_only_to_one_who_may_be_waiting() {
    let status = |thread| {
        let mut process = process([thread]);
        process.waits.events.push(InterprocessEvent {
            address: 4096,
            place: SharedPlace {
                device: 1,
                inode: 1,
                offset: 0,
            },
            pending_offsets: vec![20],
            still_ms: WINDOW_MS,
            is_own: false,
            peer: Owner::Ended {
                id: Some(9),
                pid: Some(9),
                may_be_hidden: false,
            },
        });
        verdict([process]).status
    };
    assert_eq!(status(asleep(1, None)), Status::Ok);
    assert_eq!(status(awake(1, None)), Status::Unknown);
    let wait = Wait::Event { address: 4096 };
    assert_eq!(status(awake(1, Some(wait))), Status::Stuck);
}
