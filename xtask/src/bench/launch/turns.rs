//! The cost of a launch under several tools.
//!
//! A shared machine's speed changes within a second, by more than the agent costs. So the rivals live side by side, and
//! take short turns. They start anew in each round, as the layout of a process's memory matters too.

use std::array;
use std::thread::sleep;
use std::time::Instant;

use anyhow::Result;

use super::ROUNDS;
use super::tool::{Tool, Traced};
use crate::bench::sample::{Sample, interleave};
use crate::bench::stage::{Stage, figures};

pub const PROGRAM: &str = "launch_cost";

/// CPU time, in nanoseconds.
#[derive(Default)]
pub struct Costs {
    pub thread: Sample,
    pub process: Sample,
    /// On each of 32 threads.
    pub crowd: Sample,
}

/// The first tool is the one that the others are compared with.
pub fn costs<const TOOLS: usize>(
    stage: &Stage,
    tools: [Tool; TOOLS],
    with_crowd: bool,
) -> Result<[Costs; TOOLS]> {
    let mut costs = array::from_fn(|_| Costs::default());
    for _ in 0..ROUNDS {
        let mut programs = tools
            .iter()
            .map(|tool| tool.start(stage, PROGRAM))
            .collect::<Result<Vec<_>>>()?;
        let alone: [_; TOOLS] =
            take_turns(&mut programs, 50, "alone 4", ["thread_ns", "process_ns"])?;
        for (costs, [thread, process]) in costs.iter_mut().zip(alone) {
            costs.thread.push(thread);
            costs.process.push(process);
        }
        if with_crowd {
            let crowd: [_; TOOLS] = take_turns(&mut programs, 15, "crowd 1", ["thread_ns"])?;
            for (costs, [thread]) in costs.iter_mut().zip(crowd) {
                costs.crowd.push(thread);
            }
        }
        programs
            .into_iter()
            .try_for_each(|program| program.finish().map(drop))?;
    }
    Ok(costs)
}

/// Each one's figure is that of the first, plus the median of the differences between their turns.
fn take_turns<const TOOLS: usize, const FIGURES: usize>(
    programs: &mut [Traced],
    turns: usize,
    request: &str,
    names: [&str; FIGURES],
) -> Result<[[f64; FIGURES]; TOOLS]> {
    let measure = |&rival: &usize| {
        let start = Instant::now();
        let answer = programs[rival].ask(request)?;
        // Otherwise a collector would still be at work in the next one's turn.
        sleep(start.elapsed());
        figures(&answer, names)
    };
    let samples = interleave(turns, array::from_fn(|rival| rival), measure)?;
    let figure = |own: &Sample, first: &Sample| first.median() + own.minus(first).median();
    Ok(samples
        .each_ref()
        .map(|own| array::from_fn(|which| figure(&own[which], &samples[0][which]))))
}
