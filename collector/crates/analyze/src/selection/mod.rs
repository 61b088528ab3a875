//! Narrows a trace to the part that `--since`, `--until`, `--range` and `--steps` select.
//!
//! An event must meet all that are given. The trace then hides the rest from whatever reads it.

mod breaks;
mod ranges;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    fmt,
    ops::{Range, RangeInclusive},
    path::Path,
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use gpu_trace_rocpd::trace::{Event, EventKind, Subset, Trace};
use gpu_trace_text::{duration, fit};
use regex::Regex;

use self::{breaks::Breaks, ranges::Ranges};
use crate::steps::{Source, Steps};

const PATTERN_IN_A_SENTENCE: usize = 60;

/// Says which part of a trace is wanted. By default that is all of it.
#[derive(Clone, Default, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Selection {
    /// Use only what starts at this time or later, counted from the recording's start, such as 1.5s
    #[arg(long, value_name = "TIME", value_parser = time)]
    pub since: Option<Duration>,
    /// Use only what starts before this time
    #[arg(long, value_name = "TIME", value_parser = time)]
    pub until: Option<Duration>,
    /// Use only what is launched inside the roctx ranges whose text matches
    #[arg(long, value_name = "REGEX")]
    pub range: Option<Regex>,
    /// Use only these steps, as `report` numbers them from 0: such as 7, 2-9, or 2- for all from there
    #[arg(long, value_name = "FIRST-LAST", value_parser = step_numbers)]
    pub steps: Option<RangeInclusive<u64>>,
}

/// Holds the times of the selected steps of one process.
struct StepTimes {
    source: Source,
    /// The times that put a kernel in those steps.
    kernels: Range<u64>,
    wall: Range<u64>,
}

impl Selection {
    pub fn is_everything(&self) -> bool {
        self.since.is_none() && self.until.is_none() && self.range.is_none() && self.steps.is_none()
    }

    /// A saved dump is of one moment.
    pub fn refuse_for_dump(&self, dump: &Path) -> Result<()> {
        let dump = dump.display();
        ensure!(
            self.is_everything(),
            "{self} is for recordings, and {dump} is a saved dump"
        );
        Ok(())
    }

    /// Fails if the selection holds nothing.
    pub fn open(&self, paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Trace> {
        if let (Some(since), Some(until)) = (self.since, self.until) {
            ensure!(since < until, "--since must be earlier than --until");
        }
        let mut trace = gpu_trace_import::open(paths)?;
        if self.is_everything() {
            return Ok(trace);
        }
        let steps = match &self.steps {
            Some(numbers) => Some(step_times(&Steps::find(&trace)?, numbers)?),
            None => None,
        };
        let mut subsets = Vec::new();
        let mut has_match = false;
        let mut example = None;
        let mut length = 0;
        trace.for_each(|part| {
            let origin = match trace.nodes[part.node].start {
                Some(start) => start,
                None => part.times()?.start,
            };
            let ranges = self.range.as_ref().map(|it| Ranges::matching(part, it));
            let mut ranges = ranges.transpose()?;
            let mut times = self.times(origin);
            let mut breaks = Breaks::default();
            let mut subset = Subset::of(part, |event| {
                length = length.max(event.span.end.saturating_sub(origin));
                let is_in_steps = steps.as_ref().is_none_or(|steps| {
                    let times = steps.get(&(part.number, event.span.process));
                    times.is_some_and(|times| times.hold(event))
                });
                let is_selected = is_in_steps
                    && meets(event, event.span.start, &times)
                    && ranges
                        .as_mut()
                        .map_or(Ok(true), |it| it.take(part, event))?;
                if event.kind == EventKind::Kernel {
                    let stretch = || match &ranges {
                        Some(ranges) => ranges.stretch_of(event),
                        None => Range::default(),
                    };
                    breaks.add_kernel(part, event, is_selected.then(stretch));
                    if event.span.start >= times.end {
                        breaks.add_later_kernel(part, event);
                    }
                }
                Ok(is_selected)
            })?;
            if let Some(steps) = &steps {
                let here = steps.range((part.number, i64::MIN)..=(part.number, i64::MAX));
                narrow(&mut times, here.map(|(_, steps)| &steps.wall));
            }
            if let Some(ranges) = ranges {
                has_match |= ranges.has_match();
                narrow(&mut times, ranges.times());
                subset.is_by_ranges = true;
                example = example.take().or(ranges.example);
            }
            subset.resumptions = breaks.resumptions(times.start);
            subset.rests = breaks.rests(times.end);
            subset.successors = breaks.successors();
            subset.loaded_before = breaks.loaded_before();
            subset.times = times;
            subset.steps.clone_from(&self.steps);
            subsets.push(subset);
            Ok(())
        })?;
        match example {
            _ if self.range.is_none() || has_match => {}
            Some(name) => bail!(
                "{self} holds nothing, as no range matches; one is called {:?}, and `gpu-trace report -v` lists more",
                fit(&name, PATTERN_IN_A_SENTENCE)
            ),
            None => {
                bail!("--range needs roctx ranges, and there are none; record with --marker-trace")
            }
        }
        ensure!(
            !subsets.iter().all(Subset::is_empty),
            "{self} holds nothing; the last event ends {} after the recording's start",
            duration(length)
        );
        trace.select(subsets);
        trace
            .notes
            .push(format!("This is only the part that {self} selects."));
        Ok(trace)
    }

    fn times(&self, origin: u64) -> Range<u64> {
        let at = |time: Duration| origin.saturating_add(nanoseconds(time));
        self.since.map_or(0, at)..self.until.map_or(u64::MAX, at)
    }
}

impl fmt::Display for Selection {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut flags = Vec::new();
        for (flag, time) in [("since", self.since), ("until", self.until)] {
            if let Some(time) = time {
                flags.push(format!("--{flag} {time:?}"));
            }
        }
        if let Some(pattern) = &self.range {
            flags.push(format!(
                "--range '{}'",
                fit(pattern.as_str(), PATTERN_IN_A_SENTENCE)
            ));
        }
        flags.extend(self.steps.clone().map(|steps| match steps.into_inner() {
            (first, u64::MAX) => format!("--steps {first}-"),
            (first, last) if first == last => format!("--steps {first}"),
            (first, last) => format!("--steps {first}-{last}"),
        }));
        write!(formatter, "`{}`", flags.join(" "))
    }
}

impl StepTimes {
    fn hold(&self, event: &Event) -> bool {
        let time = self.source.time_of(Some(event.launched), event.span.start);
        if event.kind == EventKind::Kernel {
            self.kernels.contains(&time)
        } else if self.source.goes_by_launch() {
            meets(event, time, &self.kernels)
        } else {
            meets(event, time, &self.wall)
        }
    }
}

/// The times of those steps, by table set and process.
fn step_times(
    steps: &Steps,
    numbers: &RangeInclusive<u64>,
) -> Result<BTreeMap<(usize, i64), StepTimes>> {
    let Some(most) = steps.sequences().iter().map(|it| it.count()).max() else {
        bail!(
            "--steps needs steps, and no ranges, graph launches or kernels repeat; use --since and --until"
        );
    };
    ensure!(
        *numbers.start() < most,
        "--steps holds nothing, as the steps are 0 to {}",
        most.saturating_sub(1)
    );
    let mut times = BTreeMap::new();
    for sequence in steps.sequences() {
        let last = sequence.count().saturating_sub(1).min(*numbers.end());
        if let (Some(first), Some(last)) = (sequence.get(*numbers.start())?, sequence.get(last)?) {
            let steps = StepTimes {
                source: sequence.source,
                kernels: first.from..last.until,
                wall: first.start.min(first.from)..last.end,
            };
            times.insert((sequence.part, sequence.process), steps);
        }
    }
    Ok(times)
}

/// Leaves of `times` what lies between the first and the last of `windows`.
fn narrow<'a>(times: &mut Range<u64>, windows: impl Iterator<Item = &'a Range<u64>>) {
    let join = |a: Range<u64>, b: Range<u64>| a.start.min(b.start)..a.end.max(b.end);
    let hull = windows.cloned().reduce(join).unwrap_or_default();
    *times = times.start.max(hull.start)..times.end.min(hull.end);
}

/// A call counts wherever it reaches. Any other event counts at one `time`, so that parts add up to the whole.
fn meets(event: &Event, time: u64, window: &Range<u64>) -> bool {
    let reaches_in = event.span.start < window.start && event.span.end > window.start;
    window.contains(&time) || event.kind == EventKind::Call && reaches_in
}

fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

fn time(text: &str) -> Result<Duration, &'static str> {
    humantime::parse_duration(text)
        .map_err(|_| "give a number and a unit, such as 500ms, 1.5s or 2m")
}

fn step_numbers(text: &str) -> Result<RangeInclusive<u64>, &'static str> {
    let number = |text: &str| {
        text.parse::<u64>()
            .map_err(|_| "give a step or a span of them, such as 7, 2-9 or 2-")
    };
    let numbers = match text.split_once('-') {
        None => number(text)?..=number(text)?,
        Some((first, "")) => number(first)?..=u64::MAX,
        Some((first, last)) => number(first)?..=number(last)?,
    };
    if numbers.is_empty() {
        return Err("the first step must not come after the last");
    }
    Ok(numbers)
}
