use gpu_trace_common::{
    aql::{self, Packet},
    record::{self, Function, GpuAddress, IOCTL, Kind, Outcome, Record},
};
use gpu_trace_model::{
    row::{Call, Dispatch, Ending, FindingState, Launch, LaunchOutcome, ProcessInfo},
    symbols::Symbols,
};
use zerocopy::{FromZeros, IntoBytes};

use super::*;
use crate::event::{Cause, Events, Source};

const PID: u32 = 7;
const QUEUE: u64 = 2;
const QUEUE_ADDRESS: u64 = 0x7000;
const CODE: u64 = 0x10_0000;
const KERNEL: u64 = CODE + 0x40;
const GPU: GpuAddress = GpuAddress {
    node: 1,
    pci_domain: 0,
    pci_location: 0,
};
const WAIT: u32 = Function::SignalWaitAcquire as u32;
const WAIT_EVENTS: u32 = IOCTL | 0x0c;

/// One process's events.
struct Script(Events);

impl Script {
    /// It has made one queue, and loaded the kernel `step`.
    fn observed() -> Self {
        let mut script = Self(Events::default());
        script.0.push(Event::Started {
            info: ProcessInfo {
                pid: PID,
                ..Default::default()
            },
            gpus: Vec::new(),
        });
        let arguments = [0, QUEUE_ADDRESS + 56, 0, 0, 0, 2, 0, 0];
        script.ebpf(record::CallExit {
            time: 0,
            tid: PID,
            call: IOCTL | 0x02,
            result: 0,
            arguments,
        });
        script.load("step.kd");
        script
    }

    fn with_agent() -> Self {
        let mut script = Self::observed();
        script.0.push(Event::Linked { pid: PID });
        script.agent(record::QueueCreated {
            queue: QUEUE,
            slots: 64,
            gpu: GPU,
        });
        script.agent(record::CodeObject {
            load_base: CODE,
            load_size: 0x1000,
            gpu: GPU,
            ..FromZeros::new_zeroed()
        });
        let kernel = record::Kernel {
            kernel_object: KERNEL,
            ..FromZeros::new_zeroed()
        };
        script.0.record_bytes(
            Source::Agent,
            PID,
            Kind::Kernel,
            &[kernel.as_bytes(), b"step.kd"].concat(),
        );
        script
    }

    fn ebpf(&mut self, record: impl Record) -> &mut Self {
        self.0.record(Source::Ebpf, PID, &record);
        self
    }

    fn agent(&mut self, record: impl Record) -> &mut Self {
        self.0.record(Source::Agent, PID, &record);
        self
    }

    fn event(&mut self, event: Event) -> &mut Self {
        self.0.push(event);
        self
    }

    fn load(&mut self, symbol: &str) -> &mut Self {
        let symbols = Symbols {
            size: 0x1000,
            kernels: [(KERNEL - CODE, symbol.into())].into(),
        };
        self.event(Event::Code {
            pid: PID,
            load_delta: CODE,
            symbols: Some(symbols.into()),
        })
    }

    fn ring(&mut self, tid: u32, value: u64, indices: impl IntoIterator<Item = u64>) -> &mut Self {
        for index in indices {
            let queue_address = QUEUE_ADDRESS;
            let queue = QUEUE;
            let read_index = index;
            let packet = packet();
            self.ebpf(record::Doorbell {
                time: 9,
                tid,
                slots: 64,
                queue_address,
                queue,
                value,
                read_index,
                index,
                packet,
            });
        }
        self
    }

    fn launch(&mut self, tid: u32, index: u64) -> &mut Self {
        self.agent(record::Launch {
            time: 8,
            queue: QUEUE,
            index,
            tid,
            depth: 1,
            dispatch: packet().dispatch().unwrap(),
        })
    }

    /// It runs from 1,100 to 1,300.
    fn finish(&mut self, index: u64) -> &mut Self {
        let outcome = Outcome::Timed as u64;
        self.agent(record::Finish {
            queue: QUEUE,
            index,
            start_tick: 20,
            end_tick: 40,
            outcome,
        });
        self.agent(record::Clock {
            queue: QUEUE,
            ticks: [10, 50],
            times: [1000, 1400],
        })
    }

    fn enter(&mut self, call: u32, time: u64) -> &mut Self {
        self.ebpf(record::CallEnter {
            time,
            tid: PID,
            call,
            ..FromZeros::new_zeroed()
        })
    }

    fn exit(&mut self, call: u32, time: u64, result: i64) -> &mut Self {
        self.ebpf(record::CallExit {
            time,
            tid: PID,
            call,
            result,
            ..FromZeros::new_zeroed()
        })
    }

    fn rows<T>(&mut self, pick: impl Fn(Row) -> Option<T>) -> Vec<T> {
        self.event(Event::Ended {
            pid: PID,
            time: 10 * HOLD_NS,
            ending: Ending::Gone,
        });
        let mut merge = Merge::new(true, 0);
        self.0
            .take()
            .into_iter()
            .flat_map(|event| Vec::from_iter(merge.add(event)))
            .filter_map(pick)
            .collect()
    }

    fn launches(&mut self) -> Vec<Launch> {
        self.rows(|row| {
            if let Row::Launch(launch) = row {
                Some(launch)
            } else {
                None
            }
        })
    }

    fn calls(&mut self) -> Vec<Call> {
        self.rows(|row| {
            if let Row::Call(call) = row {
                Some(call)
            } else {
                None
            }
        })
    }

    fn lost(&mut self) -> u64 {
        self.rows(|row| {
            if let Row::Lost { count, .. } = row {
                Some(count)
            } else {
                None
            }
        })
        .iter()
        .sum()
    }
}

fn packet() -> Packet {
    let header = aql::DISPATCH.into();
    let kernel_object = KERNEL;
    Packet {
        header,
        setup: 1,
        workgroup: [64, 1, 1],
        grid: [64, 1, 1],
        kernel_object,
        ..FromZeros::new_zeroed()
    }
}

#[test]
fn a_launch_and_its_dispatch_are_joined_in_any_order() {
    for doorbell_position in 0..3 {
        let mut script = Script::with_agent();
        let ring_at = |script: &mut Script, position| {
            _ = script.ring(99, 0, (position == doorbell_position).then_some(0))
        };
        ring_at(&mut script, 0);
        ring_at(script.launch(8, 0), 1);
        ring_at(script.finish(0), 2);
        let rows =
            script.rows(|row| matches!(row, Row::Dispatch(_) | Row::Launch(_)).then_some(row));
        let [
            Row::Dispatch(
                dispatch @ Dispatch {
                    start: 1100,
                    end: 1300,
                    ..
                },
            ),
            Row::Launch(launch),
        ] = &rows[..]
        else {
            panic!("{rows:?}");
        };
        assert_eq!(
            (dispatch.stack_id, dispatch.thread.tid),
            (launch.stack_id, 8),
            "the agent's word counts"
        );
        assert_eq!(
            (&*launch.kernel_name, launch.outcome, launch.seen_by_ebpf),
            ("step", LaunchOutcome::Timed, true)
        );
    }
}

#[test]
fn a_packet_belongs_to_the_lowest_doorbell_that_covers_it_and_counts_once() {
    let mut script = Script::observed();
    script
        .ring(30, 3, 0..=3)
        .ring(10, 0, 0..=2)
        .ring(20, 2, [2])
        .ring(30, 3, [3]);
    let mut owners: Vec<_> = script
        .launches()
        .iter()
        .map(|launch| (launch.packet_index, launch.thread.tid))
        .collect();
    owners.sort_unstable();
    assert_eq!(owners, [(0, 10), (1, 20), (2, 20), (3, 30)]);
}

#[test]
fn a_slow_kernel_is_written_as_unfinished_and_then_replaced() {
    let mut script = Script::with_agent();
    script
        .launch(8, 0)
        .launch(8, 1)
        .ring(8, 1, 0..=1)
        .event(Event::Tick(HOLD_NS))
        .finish(0);
    let launches: Vec<_> = script
        .launches()
        .iter()
        .map(|launch| (launch.stack_id.0, launch.outcome))
        .collect();
    assert_eq!(
        launches,
        [
            (1, LaunchOutcome::Unfinished),
            (2, LaunchOutcome::Unfinished),
            (1, LaunchOutcome::Timed)
        ]
    );
}

#[test]
fn a_launch_whose_doorbell_comes_late_counts_once() {
    let mut script = Script::with_agent();
    let outcome = Outcome::SharedSignal as u64;
    script
        .launch(8, 0)
        .agent(record::Finish {
            queue: QUEUE,
            outcome,
            ..FromZeros::new_zeroed()
        })
        .event(Event::Tick(HOLD_NS))
        .ring(8, 0, [0]);
    assert_eq!(script.launches().len(), 1);
}

#[test]
fn packets_that_ran_before_the_first_doorbell_count_only_on_a_new_queue() {
    for (queue_address, expected) in [(QUEUE_ADDRESS, &[0, 1][..]), (0x9000, &[1])] {
        let mut script = Script::observed();
        for index in 0..2 {
            script.ebpf(record::Doorbell {
                slots: 64,
                queue_address,
                queue: QUEUE,
                value: 1,
                read_index: 2,
                index,
                packet: packet(),
                ..FromZeros::new_zeroed()
            });
        }
        let mut indices =
            Vec::from_iter(script.launches().iter().map(|launch| launch.packet_index));
        indices.sort_unstable();
        assert_eq!(indices, expected);
    }
}

#[test]
fn after_a_loss_no_kernel_is_called_unfinished() {
    let mut script = Script::with_agent();
    script.launch(8, 0).ring(8, 0, [0]).event(Event::Lost {
        cause: Loss::AgentRingFull { pid: PID },
        count: 1,
    });
    assert!(matches!(
        script.launches()[..],
        [Launch {
            outcome: LaunchOutcome::Untimed(_),
            ..
        }]
    ));
}

#[test]
fn a_reused_address_has_the_name_that_it_had_at_each_launch() {
    let launches = Script::observed()
        .ring(8, 0, [0])
        .load("_Z4nextPf.kd")
        .ring(8, 1, [1])
        .launches();
    assert_eq!(
        Vec::from_iter(launches.iter().map(|launch| &*launch.kernel_name)),
        ["step", "next(float*)"]
    );
}

#[test]
fn unseen_packets_count_as_lost_once() {
    let with_gaps = |dropped| {
        let mut script = Script::observed();
        script
            .ring(8, 2, [2])
            .event(Event::Lost {
                cause: Loss::EbpfPacket,
                count: dropped,
            })
            .ring(8, 6, [6])
            .lost()
    };
    assert_eq!([0, 3, 5].map(with_gaps), [5, 5, 5]);
    assert_eq!(Script::observed().ring(8, 6, 0..=6).lost(), 0);
}

#[test]
fn a_gap_that_the_read_index_never_reached_is_lost_if_the_program_ran_to_its_end() {
    let lost = |ending| {
        let last = record::Doorbell {
            slots: 64,
            queue_address: QUEUE_ADDRESS,
            queue: QUEUE,
            value: 4,
            index: 4,
            packet: packet(),
            ..FromZeros::new_zeroed()
        };
        let ended = Event::Ended {
            pid: PID,
            time: 10,
            ending,
        };
        Script::observed()
            .ring(8, 0, [0])
            .ebpf(last)
            .event(ended)
            .lost()
    };
    assert_eq!([Ending::Exited(0), Ending::StillRunning].map(lost), [3, 0]);
}

#[test]
fn packets_that_pass_the_agent_by_are_lost_unless_it_or_ebpf_sees_them_after_all() {
    let unseen = |start, end| record::Unseen {
        queue: QUEUE,
        start,
        end,
        has_run: 0,
    };
    assert_eq!(
        Script::with_agent()
            .agent(unseen(0, 3))
            .agent(unseen(0, 20))
            .lost(),
        20
    );
    assert_eq!(
        Script::with_agent()
            .agent(unseen(0, 3))
            .agent(unseen(0, 0))
            .lost(),
        0
    );
    assert_eq!(
        Script::with_agent()
            .agent(unseen(0, 3))
            .agent(unseen(10, 12))
            .lost(),
        5
    );
    assert_eq!(
        Script::with_agent()
            .agent(unseen(0, 20))
            .ring(8, 9, 5..=9)
            .lost(),
        15
    );
}

#[test]
fn an_ioctl_nests_in_its_wait_and_a_repeated_record_changes_nothing() {
    let mut script = Script::observed();
    script
        .enter(WAIT, 1)
        .enter(WAIT, 2)
        .enter(WAIT_EVENTS, 3)
        .exit(WAIT_EVENTS, 4, 0)
        .exit(WAIT, 5, 0)
        .exit(WAIT, 6, 0);
    let [ioctl, wait] = &script.calls()[..] else {
        panic!("two calls")
    };
    assert_eq!(
        (ioctl.name, ioctl.parent),
        ("AMDKFD_IOC_WAIT_EVENTS", Some(wait.stack_id))
    );
    assert_eq!(
        (wait.start, wait.end, wait.is_signal_wait, wait.unfinished),
        (2, 5, true, false)
    );
}

#[test]
fn a_wait_that_is_repeated_after_each_timeout_is_one_wait() {
    let spans = |script: &mut Script| {
        Vec::from_iter(
            script
                .calls()
                .iter()
                .map(|call| (call.start, call.end, call.unfinished)),
        )
    };
    let late = 10 * HOLD_NS - 9;
    let mut script = Script::observed();
    script
        .enter(WAIT, 1)
        .exit(WAIT, 2, 1)
        .enter(WAIT, 3)
        .exit(WAIT, 4, 0);
    script.enter(WAIT, 5).exit(WAIT, 6, 1);
    script
        .enter(WAIT, late)
        .exit(WAIT, late + 1, 1)
        .enter(WAIT, late + 2)
        .exit(WAIT, late + 3, 1);
    assert_eq!(
        spans(&mut script),
        [(1, 4, false), (5, 6, false), (late, 10 * HOLD_NS, true)]
    );
}

#[test]
fn an_interrupted_ioctl_has_returned_only_if_its_thread_goes_on() {
    let mut script = Script::observed();
    script
        .enter(WAIT_EVENTS, 1)
        .exit(WAIT_EVENTS, 2, -512)
        .enter(WAIT_EVENTS, 3)
        .exit(WAIT_EVENTS, 4, -4);
    let calls: Vec<_> = script
        .calls()
        .iter()
        .map(|call| (call.end, call.failed(), call.unfinished))
        .collect();
    assert_eq!(calls, [(2, true, false), (10 * HOLD_NS, false, true)]);
}

#[test]
fn an_incident_is_one_finding_until_it_recovers() {
    let found = || Event::Found {
        pid: PID,
        tid: PID,
        cause: Cause::OverAdvance,
        since: 1,
        diagnosis: Box::default(),
    };
    let mut script = Script::observed();
    script
        .event(found())
        .event(found())
        .event(Event::Recovered {
            pid: PID,
            cause: Cause::OverAdvance,
            time: 5,
        });
    let states = script.event(found()).rows(|row| {
        if let Row::Finding(it) = row {
            Some((it.stack_id.0, it.state))
        } else {
            None
        }
    });
    use FindingState::{Open, Recovered, Unresolved};
    assert_eq!(
        states,
        [(1, Open), (1, Recovered), (2, Open), (2, Unresolved)]
    );
}

#[test]
fn a_program_that_gets_what_it_waited_for_and_exits_has_recovered() {
    let state = |result, ending| {
        let mut script = Script::observed();
        script.enter(WAIT, 1).event(Event::Found {
            pid: PID,
            tid: PID,
            cause: Cause::Stall(1),
            since: 2,
            diagnosis: Box::default(),
        });
        script.exit(WAIT, 3, result).event(Event::Ended {
            pid: PID,
            time: 4,
            ending,
        });
        script.rows(|row| {
            if let Row::Finding(it) = row {
                Some(it.state)
            } else {
                None
            }
        })[1]
    };
    assert_eq!(state(0, Ending::Exited(0)), FindingState::Recovered);
    assert_eq!(
        state(1, Ending::Exited(0)),
        FindingState::Unresolved,
        "it gave up"
    );
    assert_eq!(
        state(0, Ending::Killed { signal: 9 }),
        FindingState::Unresolved
    );
}

#[test]
fn the_old_body_of_an_unwritten_slot_gives_way_to_its_packet() {
    let grids = |is_written_later: bool| {
        let mut script = Script::observed();
        let packet = Packet {
            header: aql::INVALID.into(),
            grid: [7; 3],
            ..packet()
        };
        script.ebpf(record::Doorbell {
            slots: 64,
            queue: QUEUE,
            packet,
            ..FromZeros::new_zeroed()
        });
        Vec::from_iter(
            script
                .ring(8, 0, is_written_later.then_some(0))
                .launches()
                .iter()
                .map(|it| it.shape.grid),
        )
    };
    assert_eq!(grids(true), [[64, 1, 1]]);
    assert_eq!(grids(false), [[7; 3]], "then it had been consumed");
}

#[test]
fn a_doorbell_that_comes_after_its_slot_was_reused_still_claims_its_packet() {
    let packet = Packet {
        header: record::UNREAD,
        ..FromZeros::new_zeroed()
    };
    let late = record::Doorbell {
        tid: 10,
        slots: 64,
        queue: QUEUE,
        packet,
        ..FromZeros::new_zeroed()
    };
    let launches = Script::observed().ring(20, 1, 0..=1).ebpf(late).launches();
    assert_eq!(
        Vec::from_iter(launches.iter().map(|it| (it.packet_index, it.thread.tid))),
        [(1, 20), (0, 10)]
    );
}

mod activity;
mod counters;
mod omissions;
mod properties;
