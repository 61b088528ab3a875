//! Divides the work of each process into steps: the iterations of a training loop, or the tokens of a model.
//!
//! Ranges are believed first (`ranges`). Without them, `repeats` finds the graph or the kernel that comes once in each
//! step, and `cut` divides the kernels there. A process whose work does not repeat has no steps.

mod cut;
mod ranges;
mod repeats;
mod rounds;
mod sequence;
#[cfg(test)]
mod tests;

use anyhow::Result;
use gpu_trace_rocpd::trace::{Dispatch, Trace};
use serde::Serialize;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{spill::Text, timeline::Timeline};

pub use rounds::{Divider, Rounds};
pub use sequence::Sequence;

/// Holds the steps of all processes of a trace.
pub struct Steps {
    /// By table set and row id.
    sequences: Vec<Sequence>,
}

/// Says how the steps of a process were found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Ranges,
    GraphLaunches,
    RepeatingKernels,
}

/// Describes one step of one process, on all of its GPUs.
#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Step {
    /// It counts from 0, warm-up included.
    pub index: u64,
    /// A step begins once the one before it has ended, and not before its range.
    pub start: u64,
    /// It ends when its kernels and its range have.
    pub end: u64,
    /// Its kernels are those whose [time](Source::time_of) is in `from..until`.
    pub from: u64,
    pub until: u64,
    pub kernels: u64,
    /// The sum of its kernels' times, and the part of that in collectives.
    pub gpu_time_ns: u64,
    pub collective_ns: u64,
    /// The text of its range.
    name: Text,
}

impl Steps {
    /// Reads the trace once.
    pub fn find(trace: &Trace) -> Result<Self> {
        Self::of_trace(trace, &Timeline::read(trace)?)
    }

    /// Steps that were selected by their numbers stay as they are in the whole trace, however few they are.
    pub fn of_trace(trace: &Trace, timeline: &Timeline) -> Result<Self> {
        let Some(numbers) = trace.subsets().first().and_then(|it| it.steps.as_ref()) else {
            return Self::in_timeline(timeline, !trace.subsets().is_empty());
        };
        let mut sequences = Vec::new();
        for sequence in Self::find(&trace.whole())?.sequences {
            if *numbers.start() < sequence.count() {
                sequences.push(sequence.only(numbers)?);
            }
        }
        Ok(Self { sequences })
    }

    /// `is_part` says that the timeline is of a selection, which may hold a single step.
    pub fn in_timeline(timeline: &Timeline, is_part: bool) -> Result<Self> {
        let store = sequence::Store::shared(timeline);
        let mut sequences = ranges::find(timeline, is_part, &store)?;
        let anchors = repeats::find(timeline, &sequences)?;
        sequences.extend(cut::at_anchors(timeline, anchors, &store)?);
        Self::of_sequences(sequences)
    }

    fn of_sequences(mut sequences: Vec<Sequence>) -> Result<Self> {
        for sequence in &mut sequences {
            sequence.find_warm_up()?;
        }
        sequences.sort_by_key(|sequence| (sequence.part, sequence.process));
        Ok(Self { sequences })
    }

    /// One for each process that has steps.
    pub fn sequences(&self) -> &[Sequence] {
        &self.sequences
    }

    /// `part` is the number of a table set, and `process` a row id in it.
    pub fn of_process(&self, part: usize, process: i64) -> Option<&Sequence> {
        let key = |sequence: &Sequence| (sequence.part, sequence.process);
        let position = self.sequences.binary_search_by_key(&(part, process), key);
        Some(&self.sequences[position.ok()?])
    }

    /// The step that a dispatch of the table set `part` belongs to.
    pub fn of(&self, part: usize, dispatch: &Dispatch) -> Result<Option<Step>> {
        let span = dispatch.span;
        match self.of_process(part, span.process) {
            Some(sequence) => sequence.at(sequence.source.time_of(dispatch.launched, span.start)),
            None => Ok(None),
        }
    }
}

impl Source {
    /// A kernel belongs to the range in which it was launched, however much later it ran.
    pub fn goes_by_launch(self) -> bool {
        self == Self::Ranges
    }

    /// The time that decides which step a kernel belongs to.
    pub fn time_of(self, launched: Option<u64>, start: u64) -> u64 {
        match launched {
            Some(launched) if self.goes_by_launch() => launched.min(start),
            _ => start,
        }
    }
}

impl Step {
    pub fn wall_ns(&self) -> u64 {
        self.end - self.start
    }

    fn add_kernel(&mut self, start: u64, end: u64, is_collective: bool) {
        self.end = self.end.max(end);
        self.kernels += 1;
        self.gpu_time_ns = self.gpu_time_ns.saturating_add(end - start);
        if is_collective {
            self.collective_ns = self.collective_ns.saturating_add(end - start);
        }
    }
}
