//! Sums up the steps of each process, and finds what made the slow ones slow.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
    ops::Range,
};

use anyhow::Result;
use gpu_trace_rocpd::trace::Trace;

use super::{
    host::Span,
    idle::Piece,
    kernels::Kernels,
    model::{self, Difference, IdleReason, SlowStep, StepSummary},
    usage::UsageTally,
};
use crate::{
    report::{Histogram, tally::accumulate},
    steps::{Sequence, Step, Steps},
    timeline::{Process, Run, Timeline},
};

const MAX_STEPS_LISTED: usize = 10_000;
const MAX_SLOW_STEPS: usize = 15;
const MAX_DIFFERENCES: usize = 3;

/// Holds the times in which processes and GPUs were past their warm-up.
pub struct SteadyStates {
    /// From the first step after the warm-up to the last.
    pub of_processes: Vec<Option<Range<u64>>>,
    /// That of the process which uses the GPU most.
    pub of_gpus: Vec<Option<Range<u64>>>,
    /// Each process that has steps, the one with the most GPU time first.
    pub summaries: Vec<(u32, StepSummary)>,
    /// By process: how many waits and copies began in that time.
    waits_and_copies: Vec<u64>,
}

/// Looks into the slowest steps of one process and its median one, during a pass over a timeline.
pub struct Inspector<'a> {
    timeline: &'a Timeline,
    sequence: &'a Sequence,
    process: u32,
    gpu: Option<u32>,
    /// The median step, and then the slow ones, the slowest first.
    steps: Vec<Inspected>,
}

struct Inspected {
    step: Step,
    kernels: BTreeMap<u32, KernelSums>,
    usage: UsageTally,
}

#[derive(Clone, Copy, Default)]
struct KernelSums {
    launches: u64,
    gpu_time_ns: u64,
    largest_grid: u64,
}

impl SteadyStates {
    pub fn find(trace: &Trace, timeline: &Timeline, steps: &Steps) -> Result<Self> {
        let names = &timeline.names;
        let mut of_processes = Vec::new();
        let mut summaries = Vec::new();
        let mut of_gpus = vec![(0, None); names.gpus.len()];
        for (number, process) in (0..).zip(&names.processes) {
            let mut window = None;
            if let Some(sequence) = steps.of_process(process.part, process.id)
                && let Some(summary) = summarize(trace, process, sequence)?
            {
                window = Some(summary.steady_start_ns..summary.steady_end_ns);
                summaries.push((number, summary));
            }
            for work in &process.work {
                let gpu = &mut of_gpus[work.gpu as usize];
                if work.gpu_time_ns > gpu.0 {
                    *gpu = (work.gpu_time_ns, window.clone());
                }
            }
            of_processes.push(window);
        }
        summaries.sort_by_key(|&(number, _)| Reverse(names.processes[number as usize].gpu_time()));
        Ok(Self {
            waits_and_copies: vec![0; of_processes.len()],
            of_processes,
            of_gpus: of_gpus.into_iter().map(|(_, window)| window).collect(),
            summaries,
        })
    }

    pub fn add_span(&mut self, span: &Span) {
        let process = span.process as usize;
        let is_steady =
            (self.of_processes[process].as_ref()).is_some_and(|it| it.contains(&span.start));
        if is_steady && (span.kind().is_wait() || span.kind().is_copy()) {
            self.waits_and_copies[process] += 1;
        }
    }

    /// The host neither waits nor copies between most layers of a model.
    pub fn finish(self) -> Vec<StepSummary> {
        let summaries = self.summaries.into_iter().map(|(process, mut summary)| {
            let steps = summary.steps - summary.warm_up_steps;
            summary.may_be_layers &= 2 * self.waits_and_copies[process as usize] <= steps;
            summary
        });
        summaries.collect()
    }

    /// Whether a kernel ran after the warm-up. All do in a process without steps.
    pub fn holds(&self, run: &Run) -> bool {
        let window = self.of_processes[run.process as usize].as_ref();
        window.is_none_or(|window| window.contains(&run.start))
    }
}

fn summarize(trace: &Trace, process: &Process, sequence: &Sequence) -> Result<Option<StepSummary>> {
    let mut walls = Histogram::default();
    let mut window: Option<Range<u64>> = None;
    for step in sequence.iter() {
        let step = step?;
        if !sequence.is_warm_up(&step) {
            walls.add(step.wall_ns());
            window.get_or_insert(step.start..step.end).end = step.end;
        }
    }
    Ok(walls
        .gpu_time()
        .zip(window)
        .map(|(wall, window)| StepSummary {
            host: trace.nodes[process.node].host.clone(),
            pid: process.pid,
            rank: process.rank,
            source: sequence.source,
            pattern: sequence.pattern.clone(),
            may_be_layers: sequence.may_be_layers,
            steps: sequence.count(),
            warm_up_steps: sequence.count() - walls.count(),
            start_up_ns: window.start.saturating_sub(process.first_start()),
            after_steps_ns: process.last_end().saturating_sub(window.end),
            steady_start_ns: window.start,
            steady_end_ns: window.end,
            wall,
        }))
}

impl<'a> Inspector<'a> {
    /// A step is slow if it takes a quarter longer than the median.
    pub fn new(
        timeline: &'a Timeline,
        steps: &'a Steps,
        steady: &SteadyStates,
    ) -> Result<Option<Self>> {
        let Some((number, summary)) = steady.summaries.first() else {
            return Ok(None);
        };
        let process = &timeline.names.processes[*number as usize];
        let Some(sequence) = steps.of_process(process.part, process.id) else {
            return Ok(None);
        };
        let median_ns = summary.wall.p50_ns;
        let distance = |step: &Step| step.wall_ns().abs_diff(median_ns);
        let mut median: Option<Step> = None;
        let mut slow = Vec::<Step>::new();
        for step in sequence.iter() {
            let step = step?;
            if sequence.is_warm_up(&step) {
                continue;
            }
            // Of equals the last is taken, as the first one's idle time may precede all kernels.
            if median.is_none_or(|best| distance(&step) <= distance(&best)) {
                median = Some(step);
            }
            if step.wall_ns() > median_ns.saturating_add(median_ns / 4) {
                slow.insert(
                    slow.partition_point(|it| it.wall_ns() >= step.wall_ns()),
                    step,
                );
                slow.truncate(MAX_SLOW_STEPS);
            }
        }
        let steps = median.into_iter().chain(slow).map(|step| Inspected {
            step,
            kernels: BTreeMap::new(),
            usage: UsageTally::new(step.start..step.end),
        });
        Ok(Some(Self {
            timeline,
            sequence,
            process: *number,
            gpu: process.main_gpu(),
            steps: steps.collect(),
        }))
    }

    pub fn add_gap(&mut self, gpu: u32, pieces: &[Piece]) {
        if self.gpu == Some(gpu) {
            for inspected in &mut self.steps {
                inspected.usage.add_gap(pieces);
            }
        }
    }

    /// `pieces` are those of the gap before the kernel.
    pub fn add_run(&mut self, run: &Run, pieces: &[Piece]) {
        self.add_gap(run.gpu, pieces);
        let time = self.sequence.source.time_of(run.launched(), run.start);
        for Inspected { step, kernels, .. } in &mut self.steps {
            if run.process == self.process && (step.from..step.until).contains(&time) {
                let sums = kernels.entry(run.kernel).or_default();
                sums.launches += 1;
                accumulate(&mut sums.gpu_time_ns, run.duration());
                sums.largest_grid = sums.largest_grid.max(run.work_items);
            }
        }
    }

    /// The steps in order. If there are too many, it has the longest, and also returns true.
    pub fn list(&self) -> Result<(Vec<model::Step>, bool)> {
        let mut longest = BinaryHeap::new();
        for step in self.sequence.iter() {
            let step = step?;
            let entry = (Reverse(step.wall_ns()), step.index);
            if longest.len() < MAX_STEPS_LISTED {
                longest.push(entry);
            } else if let Some(mut shortest) = longest.peek_mut().filter(|it| entry < **it) {
                *shortest = entry;
            }
        }
        let mut indices: Vec<_> = longest.into_iter().map(|(_, index)| index).collect();
        indices.sort_unstable();
        let mut steps = Vec::new();
        for step in indices
            .iter()
            .filter_map(|&index| self.sequence.get(index).transpose())
        {
            steps.push(self.describe(&step?)?);
        }
        Ok((steps, self.sequence.count() > indices.len() as u64))
    }

    fn describe(&self, step: &Step) -> Result<model::Step> {
        Ok(model::Step {
            index: self.sequence.number(step),
            name: self.sequence.name(step)?,
            start_ns: step.start,
            wall_ns: step.wall_ns(),
            kernels: step.kernels,
            gpu_time_ns: step.gpu_time_ns,
            collective_ns: step.collective_ns,
            warm_up: self.sequence.is_warm_up(step),
        })
    }

    /// A difference is told if it is a tenth of the step's excess.
    pub fn slow_steps(&self, kernels: &Kernels) -> Result<Vec<SlowStep>> {
        let Some((median, slow)) = self.steps.split_first() else {
            return Ok(Vec::new());
        };
        let usual = median.usage.finish(self.timeline)?;
        let mut steps = Vec::new();
        for inspected in slow {
            let usage = inspected.usage.finish(self.timeline)?;
            let mut differences = idle_differences(&usage.idle_reasons, &usual.idle_reasons);
            for (&kernel, sums) in &inspected.kernels {
                let usual = median.kernels.get(&kernel).copied().unwrap_or_default();
                let difference = model::What::Kernel {
                    kernel: kernels.label(kernel),
                    launches: sums.launches,
                    usual_launches: usual.launches,
                    grid: sums.largest_grid,
                    usual_grid: usual.largest_grid,
                };
                differences.push(Difference {
                    extra_ns: sums.gpu_time_ns.saturating_sub(usual.gpu_time_ns),
                    what: difference,
                });
            }
            let excess = inspected
                .step
                .wall_ns()
                .saturating_sub(median.step.wall_ns());
            differences.retain(|it| it.extra_ns > excess / 10);
            differences.sort_by_key(|it| Reverse(it.extra_ns));
            differences.truncate(MAX_DIFFERENCES);
            steps.push(SlowStep {
                step: self.describe(&inspected.step)?,
                idle_ns: usage.idle_ns,
                differences,
            });
        }
        Ok(steps)
    }
}

/// How much longer each reason held than it usually does.
pub fn idle_differences(reasons: &[IdleReason], usual: &[IdleReason]) -> Vec<Difference> {
    let differences = reasons.iter().map(|idle| {
        let same = usual.iter().find(|it| it.is_like(idle));
        Difference {
            extra_ns: idle.idle_ns.saturating_sub(same.map_or(0, |it| it.idle_ns)),
            what: model::What::Idle {
                cause: idle.cause,
                reason: idle.reason,
                detail: idle.detail.clone(),
            },
        }
    });
    differences.collect()
}
