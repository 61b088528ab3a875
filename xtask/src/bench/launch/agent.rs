//! The agent beside an intercept queue, and at the program's exit.

use anyhow::Result;

use super::ROUNDS;
use super::tool::{AGENT, BOTH, Tool};
use super::turns::{Costs, PROGRAM, costs};
use crate::bench::sample::{Sample, interleave};
use crate::bench::stage::{Stage, figures};
use crate::bench::table::Row;

pub fn run() -> Result<()> {
    let stage = Stage::new(&[PROGRAM, "intercept_tracer"])?;
    launches(&stage)?;
    exits(&stage)
}

fn launches(stage: &Stage) -> Result<()> {
    let tools = [
        Tool::None,
        Tool::Intercept,
        AGENT,
        Tool::Record(&["--no-ebpf", "--hip-trace"]),
        Tool::Dormant,
    ];
    let [none, intercept, agent, hip_trace, dormant] = costs(stage, tools, true)?;
    let added = |figure: fn(&Costs) -> &Sample| {
        [&agent, &intercept].map(|it| figure(it).minus(figure(&none)))
    };
    let [thread, crowd, process] = [
        added(|it| &it.thread),
        added(|it| &it.crowd),
        added(|it| &it.process),
    ];
    for (place, [ours, theirs]) in [
        ("the launching thread", &thread),
        ("each of 32 threads", &crowd),
        ("the process", &process),
    ] {
        let work = format!("Agent: CPU added to {place}, ns a launch");
        Row::new(&work, ours)
            .beside("intercept queue", theirs)
            .at_most_times(0.2);
    }
    Row::new("Agent: the same for 32 threads and for one, ns", &crowd[0])
        .beside("one thread", &thread[0])
        .within_noise();
    Row::new(
        "One HIP API record, ns",
        &hip_trace.thread.minus(&agent.thread),
    )
    .beside("an untraced launch", &none.thread)
    .at_most_times(0.1);
    Row::new("Dormant agent: a launch, ns", &dormant.thread)
        .beside("no tool", &none.thread)
        .within_noise();
    Ok(())
}

fn exits(stage: &Stage) -> Result<()> {
    const WORK: &[&str] = &["alone 60", "crowd 2"];
    // The agent makes so many for HIP's four queues.
    const WITH_SIGNALS: &[&str] = &["alone 60", "crowd 2", "signals 66560"];
    let rivals = [(BOTH, WORK), (Tool::None, WORK), (Tool::None, WITH_SIGNALS)];
    let measure =
        |&(tool, requests): &(Tool, _)| figures(&tool.run(stage, PROGRAM, requests)?, ["exit_ms"]);
    let [[traced], [none], [with_signals]] = interleave(ROUNDS, rivals, measure)?;
    Row::new("The traced program's exit, ms", &traced)
        .beside("no tool", &none)
        .within_noise();
    Row::new("The same, ms", &traced)
        .beside("no tool, and as many signals", &with_signals)
        .show();
    Ok(())
}
