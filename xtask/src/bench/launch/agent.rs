//! The agent beside an intercept queue, and the modes that should cost nothing.

use anyhow::Result;

use super::ROUNDS;
use super::tool::{AGENT, Tool, copy_with_runtime};
use crate::bench::sample::{Sample, interleave};
use crate::bench::stage::{Stage, figures};
use crate::bench::table::Row;

const PROGRAM: &str = "launch_cost";

struct Costs {
    thread: Sample,
    process: Sample,
    crowd: Sample,
    exit: Sample,
    exit_cpu: Sample,
}

pub fn run() -> Result<()> {
    let stage = Stage::new(&[PROGRAM, "intercept_tracer"])?;
    copy_with_runtime(&stage, &[PROGRAM])?;
    let hip_trace = Tool::Record(&["--no-ebpf", "--hip-trace"]);
    let tools = [Tool::None, Tool::Intercept, AGENT, hip_trace, Tool::Record(&[]), Tool::Dormant, Tool::Watch];
    let measure = |tool: &Tool| {
        figures(&tool.run(&stage, PROGRAM, &["32"])?, ["thread_ns", "process_ns", "crowd_ns", "exit_ms", "exit_cpu_ms"])
    };
    let [none, intercept, agent, hip_trace, both, dormant, watch] = interleave(ROUNDS, tools, measure)?
        .map(|[thread, process, crowd, exit, exit_cpu]| Costs { thread, process, crowd, exit, exit_cpu });

    let added = |figure: fn(&Costs) -> &Sample| [&agent, &intercept].map(|it| figure(it).minus(figure(&none)));
    let [thread, crowd, process] = [added(|it| &it.thread), added(|it| &it.crowd), added(|it| &it.process)];
    for (place, [ours, theirs]) in
        [("the launching thread", &thread), ("each of 32 threads", &crowd), ("the process", &process)]
    {
        let work = format!("Agent: CPU added to {place}, ns a launch");
        Row::new(&work, ours).beside("intercept queue", theirs).at_most_times(0.2);
    }
    Row::new("Agent: the same for 32 threads and for one, ns", &crowd[0])
        .beside("one thread", &thread[0])
        .within_noise();
    for (work, ours) in [("Dormant agent: a launch, ns", &dormant.thread), ("`watch`: a launch, ns", &watch.thread)] {
        Row::new(work, ours).beside("no tool", &none.thread).within_noise();
    }
    Row::new("One HIP API record, ns", &hip_trace.thread.minus(&agent.thread))
        .beside("an untraced launch", &none.thread)
        .at_most_times(0.1);
    Row::new("Agent and eBPF together: a launch, ns", &both.thread).beside("no tool", &none.thread).show();
    Row::new("The traced program's exit, ms", &both.exit).beside("no tool", &none.exit).within_noise();
    Row::new("Its CPU time in that exit, ms", &both.exit_cpu).beside("no tool", &none.exit_cpu).show();
    Ok(())
}
