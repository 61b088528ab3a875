//! Tests of the remarks on processes that have no GPU times.

use super::*;
use crate::link::NoAgent;

const SECOND: u64 = 1_000_000_000;

fn timing(mut script: Script) -> Script {
    let mut timing = Script(Events::default());
    timing.event(Event::Timing);
    for event in script.0.take() {
        timing.event(event);
    }
    timing
}

fn awaiting(otherwise: NoAgent) -> Script {
    let mut script = timing(Script::observed());
    script.event(Event::AwaitsAgent {
        pid: PID,
        otherwise,
    });
    script
}

fn causes(script: &mut Script) -> Vec<String> {
    script.rows(|row| match row {
        Row::Remark(remark) => remark
            .strip_prefix("Process 7 gets no GPU times: ")
            .map(String::from),
        _ => None,
    })
}

#[test]
fn only_a_process_that_launched_gets_a_remark() {
    assert_eq!(causes(&mut awaiting(NoAgent::NotListed)), [""; 0]);
    let launched = causes(awaiting(NoAgent::Privileged).ring(PID, 0, [0]));
    assert_eq!(launched, [format!("{}.", NoAgent::Privileged.text())]);
}

#[test]
fn a_refusal_is_not_explained_again() {
    let mut script = awaiting(NoAgent::NotLoaded);
    script.event(Event::Refused { pid: PID }).ring(PID, 0, [0]);
    assert_eq!(causes(&mut script), [""; 0]);
}

#[test]
fn an_agent_is_waited_for_only_while_it_could_still_call() {
    for (why, now, is_missed) in [
        (NoAgent::NotListed, SECOND, true),
        (NoAgent::NotLoaded, SECOND, false),
        (NoAgent::NotLoaded, 10 * SECOND, true),
    ] {
        let mut script = awaiting(why);
        script.ring(PID, 0, [0]).event(Event::Tick(now));
        let mut merge = Merge::new(true, 0);
        for event in script.0.take() {
            merge.add(event).count();
        }
        assert_eq!(merge.omission().is_some(), is_missed, "{why:?} at {now}");
    }
}

#[test]
fn an_agent_that_times_nothing_gives_its_reason() {
    let shared = || {
        let mut script = timing(Script::with_agent());
        script
            .launch(PID, 0)
            .ring(PID, 0, [0])
            .agent(record::Finish {
                queue: QUEUE,
                outcome: Outcome::SharedSignal as u64,
                ..FromZeros::new_zeroed()
            });
        script
    };
    assert_eq!(
        causes(&mut shared()),
        ["its first kernel has none because its completion signal counts other work too."]
    );
    assert_eq!(
        causes(shared().launch(PID, 1).ring(PID, 1, [1]).finish(1)),
        [""; 0]
    );
}

#[test]
fn a_kernel_that_never_ends_is_no_omission() {
    let mut script = timing(Script::with_agent());
    assert_eq!(causes(script.launch(PID, 0).ring(PID, 0, [0])), [""; 0]);
}
