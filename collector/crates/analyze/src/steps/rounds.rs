//! Divides the kernels of each process into rounds: those between two syncs, two copies, or two launches of graphs.
//!
//! Kernels alone cannot tell a run of twice as many steps from one that calls every kernel twice as often in each. The
//! number of rounds can. A wait for work that has already ended leaves no record, so only rounds of the usual length count.

use std::{cmp::Reverse, collections::VecDeque};

use anyhow::Result;
use gpu_trace_model::row::CopiedBy;
use gpu_trace_rocpd::trace::{Part, Scan, Span, Trace};
use rustc_hash::FxHashMap;
use strum::VariantArray;

use super::{Sequence, Source, Step, Steps, repeats::Marker, sequence::Store};
use crate::{
    report::profile::is_wait,
    spill::{Sorted, Sorter},
    timeline::{Run, Timeline},
};

/// Fewer rounds may be the phases of a program.
const MIN_ROUNDS: u64 = 4;
/// A host is followed for so many syncs ahead of its GPU.
const MAX_AHEAD: usize = 1024;

/// Says what ends a round.
#[derive(Clone, Copy, VariantArray)]
pub enum Divider {
    Syncs,
    Copies,
    GraphLaunches,
}

/// Holds the rounds that one kind of divider makes.
pub struct Rounds<'a> {
    timeline: &'a Timeline,
    divider: Divider,
    /// The node, the end, the process and the thread id of each sync or copy.
    ends: Sorted<[u64; 4]>,
    /// By process.
    usual: Vec<Option<Usual>>,
}

/// Describes the like rounds that hold most kernels of a process's main GPU.
#[derive(Clone, Copy)]
pub struct Usual {
    pub count: u64,
    /// How many of those kernels each has.
    pub kernels: u64,
}

impl Divider {
    pub fn text(self) -> &'static str {
        match self {
            Self::Syncs => "syncs",
            Self::Copies => "copies",
            Self::GraphLaunches => "graph launches",
        }
    }
}

impl<'a> Rounds<'a> {
    pub fn find(trace: &Trace, timeline: &'a Timeline, divider: Divider) -> Result<Self> {
        let mut rounds = Self {
            timeline,
            divider,
            ends: read_ends(trace, timeline, divider)?,
            usual: Vec::new(),
        };
        let processes = &timeline.names.processes;
        let mut counts = vec![FxHashMap::<u64, u64>::default(); processes.len()];
        rounds.for_each(|process, kernels, _| {
            *counts[process].entry(kernels).or_default() += 1;
            Ok(())
        })?;
        for counts in counts {
            let all: u64 = counts.iter().map(|(kernels, count)| kernels * count).sum();
            let mut lengths = (counts.into_iter()).map(|(kernels, count)| Usual { count, kernels });
            let is_usual =
                |it: &Usual| it.count >= MIN_ROUNDS && 3 * it.count * it.kernels >= 2 * all;
            rounds.usual.push(lengths.find(is_usual));
        }
        Ok(rounds)
    }

    /// Those of the process with the most GPU time.
    pub fn usual(&self) -> Option<Usual> {
        let processes = self.timeline.names.processes.iter().zip(&self.usual);
        *processes.min_by_key(|(it, _)| Reverse(it.gpu_time()))?.1
    }

    /// Makes a step of each usual round.
    pub fn steps(&self) -> Result<Steps> {
        let store = Store::shared(self.timeline);
        let mut sequences = Vec::new();
        for process in 0..self.usual.len() as u32 {
            let source = Source::RepeatingKernels;
            let mut sequence = Sequence::new(self.timeline, process, source, &store);
            sequence.pattern = Some(self.divider.text().to_owned());
            sequences.push(sequence);
        }
        self.for_each(|process, kernels, round| {
            if self.usual[process].is_some_and(|usual| usual.kernels == kernels) {
                sequences[process].push(round)?;
            }
            Ok(())
        })?;
        sequences.retain(|sequence| sequence.count() > 0);
        Steps::of_sequences(sequences)
    }

    /// Visits each round with its process, and with the number of its kernels on that process's main GPU.
    fn for_each(&self, mut visit: impl FnMut(usize, u64, Step) -> Result<()>) -> Result<()> {
        let names = &self.timeline.names;
        let gpus: Vec<_> = names.processes.iter().map(|it| it.main_gpu()).collect();
        let mut markers: Vec<_> = gpus.iter().map(|_| Marker::default()).collect();
        let mut open = vec![(0, Step::default()); gpus.len()];
        let mut ahead = vec![VecDeque::new(); gpus.len()];
        let mut ends = self.ends.cursor()?;
        let mut runs = self.timeline.runs.cursor()?;
        while let Some(run) = runs.take()? {
            let now = (u64::from(run.node), run.start);
            while let Some([_, end, process, tid]) =
                ends.take_if(|&[node, end, ..]| (node, end) <= now)?
            {
                let ahead = &mut ahead[process as usize];
                if ahead.len() < MAX_AHEAD {
                    ahead.push_back((end, tid));
                }
            }
            let process = run.process as usize;
            let (kernels, round) = &mut open[process];
            if round.kernels == 0 {
                round.start = run.start;
                round.from = run.start;
            }
            if gpus[process] == Some(run.gpu) {
                let begins = match self.divider {
                    Divider::GraphLaunches => markers[process].marks(&run).1,
                    _ => self.follows_end(&run, &mut ahead[process]),
                };
                if begins && *kernels > 0 {
                    round.end = round.end.min(run.start);
                    visit(process, std::mem::take(kernels), *round)?;
                    *round = Step {
                        start: round.end,
                        from: run.start,
                        ..Step::default()
                    };
                }
                *kernels += 1;
            }
            let is_collective = names.kernels[run.kernel as usize].is_collective;
            round.add_kernel(run.start, run.end, is_collective);
            round.until = run.start.saturating_add(1);
        }
        for (process, (kernels, round)) in open.into_iter().enumerate() {
            visit(process, kernels, round)?;
        }
        Ok(())
    }

    /// Takes the ends that come before a kernel out of `ahead`. A sync holds up its launch, and a copy its start. In a
    /// process with several GPUs, another thread's may be for another GPU.
    fn follows_end(&self, run: &Run, ahead: &mut VecDeque<(u64, u64)>) -> bool {
        let names = &self.timeline.names;
        let time = match self.divider {
            Divider::Syncs => run.launched().unwrap_or(run.start),
            _ => run.start,
        };
        let has_one_gpu = names.processes[run.process as usize].work.len() == 1;
        let mut follows = false;
        while let Some((_, tid)) = ahead.pop_front_if(|&mut (end, _)| end <= time) {
            follows |= has_one_gpu || tid == names.tids[run.thread as usize] as u64;
        }
        follows
    }
}

fn read_ends(trace: &Trace, timeline: &Timeline, divider: Divider) -> Result<Sorted<[u64; 4]>> {
    let mut ends = Sorter::default();
    let mut add = |part: &Part, span: Span| {
        let Some(process) = timeline.names.known_process(part, span) else {
            return Ok(());
        };
        let tid = part.catalog.threads[span.thread].tid;
        ends.add([part.node as u64, span.end, process.into(), tid as u64])
    };
    trace.for_each(|part| match divider {
        Divider::Syncs => part.calls(Scan::Plain, |call| {
            if is_wait(call) {
                add(part, call.span)?;
            }
            Ok(())
        }),
        // A copy that a kernel makes is among the kernels, and one that is not timed has no place among them.
        Divider::Copies => part.copies(Scan::Plain, |copy| {
            if copy.is_timed && copy.by != CopiedBy::Kernel {
                add(part, copy.span)?;
            }
            Ok(())
        }),
        Divider::GraphLaunches => Ok(()),
    })?;
    Ok(ends.finish())
}
