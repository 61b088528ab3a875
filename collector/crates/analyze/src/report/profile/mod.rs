//! The parts of a report that the live table lacks, as they need the whole of a file.
//!
//! The files are read once, into sums and a timeline. Steps are found in that, and one more pass over it gives what
//! depends on the order of kernels: when each GPU was busy and why not, slow steps, and the straggler.

mod activity;
pub mod category;
mod cause;
mod gaps;
mod host;
mod idle;
mod kernels;
pub mod model;
mod overview;
mod ranges;
mod ranks;
mod shapes;
mod steps;
#[cfg(test)]
mod tests;
pub(super) mod text;
mod usage;

use std::cmp::Reverse;

use anyhow::Result;
use gpu_trace_model::row::CopiedBy;
use gpu_trace_rocpd::{
    extdata,
    trace::{self, Call, Dispatch, MemoryCopy, Part, Scan, Trace},
};
use gpu_trace_text::bytes;

pub use self::host::{is_signal_wait, is_wait};
use self::{
    activity::Activity,
    host::{Kind, Span},
    kernels::Kernels,
    model::{Copies, LaunchDelay, NamedCalls, Profile},
    overview::{Extents, Painter},
    ranks::Ranks,
    shapes::Shapes,
    steps::{Inspector, SteadyStates},
};
use super::{
    histogram::Histogram,
    list::List,
    model::Calls,
    tally::{accumulate, count_call},
};
use crate::{
    collectives::CollectiveTally,
    memory::Memory,
    spill::{Sorted, Sorter, Text},
    steps::Steps,
    timeline::{self, Timeline},
};

/// A copy of fewer bytes takes no longer than any round trip to the GPU.
const SMALL_COPY_BYTES: u64 = 64 << 10;

/// Gathers the sums from which a profile is made. It must be given a table set's calls before its dispatches.
#[derive(Default)]
pub struct Profiler {
    pub rccl: CollectiveTally,
    timeline: timeline::Builder,
    spans: Sorter<Span>,
    extents: Extents,
    shapes: Shapes,
    delays: Histogram,
    copies: List<String, Copies>,

    /// The calls by category, and then by name.
    calls: List<String, List<String, Calls>>,
}

impl Profiler {
    pub fn dispatch(&mut self, part: &Part, dispatch: &Dispatch) -> Result<()> {
        if let Some(launched) = dispatch.launched {
            self.delays
                .add(dispatch.span.start.saturating_sub(launched));
        }
        self.extents.add(part.node, dispatch.span);
        let run = self.timeline.add_dispatch(part, dispatch)?;
        self.shapes.add(part, dispatch, &run);
        Ok(())
    }

    /// It must come after the table set's dispatches.
    pub fn counters(&mut self, part: &Part) -> Result<()> {
        self.shapes.add_counters(part, &mut self.timeline.names)
    }

    pub fn call(&mut self, part: &Part, call: &Call, extdata: &extdata::Call) -> Result<()> {
        let range = self.timeline.add_call(part, call)?;
        if call.is_pause() {
            return Ok(());
        }
        self.calls
            .update(call.category, call.category.len(), |names| {
                names.update_weighed(call.name, call.name.len(), |calls| {
                    count_call(calls, call.span.duration(), extdata)
                });
            });
        if let Some(range) = range {
            self.add_span(part, call.span, Kind::Range, range.pattern, 0)?;
        } else if let Some(kind) = Kind::of_call(call, extdata.signal_wait) {
            let label = self.timeline.texts.add(call.name)?;
            let site = self.timeline.sites.number(part, call.stack.call)?;
            self.add_span(part, call.span, kind, label, site)?;
        }
        Ok(())
    }

    fn add_span(
        &mut self,
        part: &Part,
        span: trace::Span,
        kind: Kind,
        label: Text,
        site: u64,
    ) -> Result<()> {
        let (process, thread) = self.timeline.names.process_and_thread(part, span);
        self.spans.add(Span {
            start: span.start,
            end: span.end,
            label,
            site,
            node: part.node as u32,
            process,
            thread,
            kind: kind as u32,
        })
    }

    pub fn copies(&mut self, part: &Part) -> Result<()> {
        part.copies(Scan::Plain, |copy| self.copy(part, copy))
    }

    /// The time of a copy that the CPU made is that of a call, and includes its wait for the stream.
    fn copy(&mut self, part: &Part, copy: &MemoryCopy) -> Result<()> {
        let direction = copy.direction();
        let has_device_time = copy.is_timed && copy.by != CopiedBy::Cpu;
        self.copies.update(&direction, direction.len(), |sums| {
            sums.copies += 1;
            sums.by_kernels += u64::from(copy.by == CopiedBy::Kernel);
            accumulate(&mut sums.bytes, copy.bytes);
            if has_device_time {
                accumulate(&mut sums.timed_bytes, copy.bytes);
                accumulate(&mut sums.total_ns, copy.span.duration());
            }
        });
        if !has_device_time || copy.by != CopiedBy::Engine {
            return Ok(());
        }
        self.extents.add(part.node, copy.span);
        let label = format!("{} {direction}", bytes(copy.bytes));
        let label = self.timeline.texts.add(&label)?;
        let is_small = copy.bytes < SMALL_COPY_BYTES;
        let kind = if is_small {
            Kind::SmallCopy
        } else {
            Kind::Copy
        };
        self.add_span(part, copy.span, kind, label, 0)
    }

    pub fn finish(self, trace: &Trace) -> Result<Profile> {
        let timeline = self.timeline.finish();
        let (ranges, lacks_ranges) = ranges::sum_up(&timeline)?;
        let (calls, lacks_calls) = named_calls(self.calls);
        let lacks_shapes = self.shapes.is_cut();
        let mut profile = in_order(
            trace,
            &timeline,
            &self.spans.finish(),
            &self.extents,
            self.shapes,
        )?;
        for (list, is_cut) in [
            ("calls", lacks_calls),
            ("ranges", lacks_ranges),
            ("shapes", lacks_shapes),
        ] {
            if is_cut {
                profile.truncated.push(list);
            }
        }
        let copies = self.copies.sorted().into_iter();

        Ok(Profile {
            collectives: self.rccl.finish(),
            launch_delay: self.delays.gpu_time().map(|time| LaunchDelay {
                kernels: self.delays.count(),
                time,
            }),
            copies: copies
                .map(|(direction, sums)| Copies { direction, ..sums })
                .collect(),

            calls,
            ranges,
            ..profile
        })
    }
}

/// Fills in what depends on the order of kernels.
fn in_order(
    trace: &Trace,
    timeline: &Timeline,
    spans: &Sorted<Span>,
    extents: &Extents,
    shapes: Shapes,
) -> Result<Profile> {
    let names = &timeline.names;
    let steps = Steps::of_trace(trace, timeline)?;
    let mut steady = SteadyStates::find(trace, timeline, &steps)?;
    let mut inspector = Inspector::new(timeline, &steps, &steady)?;
    let mut activity = Activity::new(trace, timeline, &steady);
    let mut painter = Painter::new(trace, names, extents);
    let mut kernels = Kernels::new(names);
    let mut ranks = Ranks::new(trace, names);

    let mut runs = timeline.runs.cursor()?;
    let mut pauses = timeline.pauses.cursor()?;
    let mut spans = spans.cursor()?;
    loop {
        let run = runs.take()?;
        let now = run.map_or((u32::MAX, u64::MAX), |run| (run.node, run.start));
        while let Some(span) = spans.take_if(|span| (span.node, span.start) <= now)? {
            if span.kind().is_copy() {
                painter.add_copy(&span);
            }
            steady.add_span(&span);
            activity.add_span(span);
        }
        while let Some(pause) = pauses.take_if(|pause| (pause.node, pause.start) <= now)? {
            activity.add_pause(&pause);
        }
        let Some(run) = run else { break };
        let alone_from = activity.add_run(&run);
        painter.add_run(&run, alone_from);
        kernels.add_run(&run, steady.holds(&run));
        ranks.add_run(&run, &steady)?;
        if let Some(inspector) = &mut inspector {
            inspector.add_run(&run, &activity.pieces);
        }
    }

    for (gpu, pieces) in activity.end_selection() {
        if let Some(inspector) = &mut inspector {
            inspector.add_gap(gpu, &pieces);
        }
    }
    let gpus = activity.gpus(trace)?;
    let (ranks, straggler) = ranks.finish(&gpus)?;
    let mut gpus: Vec<_> = names.gpus.iter().zip(gpus).collect();
    gpus.sort_by_key(|(gpu, _)| (gpu.node, gpu.absolute_index));
    let mut profile = Profile {
        gpus: gpus.into_iter().map(|(_, gpu)| gpu).collect(),
        is_by_ranges: trace.subsets().iter().any(|it| it.is_by_ranges),
        idle_gaps: activity.longest_gaps.explain(trace, timeline)?,
        step_summaries: steady.finish(),
        categories: kernels.categories(),
        heaviest_kernel: kernels.heaviest(),
        kernel_details: kernels.details(shapes),
        memory: Memory::of(trace, &steps)?,
        skew: ranks::skew(&ranks),
        ranks,
        straggler,
        named_kernels: painter.named_kernels.clone(),
        overview: painter.finish(),
        ..Profile::default()
    };
    if let Some(inspector) = inspector {
        let (steps, is_cut) = inspector.list()?;
        profile.steps = steps;
        profile.slow_steps = inspector.slow_steps(&kernels)?;
        if is_cut {
            profile.truncated.push("steps");
        }
    }
    Ok(profile)
}

/// The call with the most time comes first. Also returns whether some were left out.
fn named_calls(by_category: List<String, List<String, Calls>>) -> (Vec<NamedCalls>, bool) {
    let mut is_cut = by_category.truncated;
    let mut all = Vec::new();
    for (category, names) in by_category.sorted() {
        is_cut |= names.truncated;
        all.extend(names.sorted().into_iter().map(|(name, calls)| NamedCalls {
            category: category.clone(),
            name,
            calls,
        }));
    }
    all.sort_by_key(|named| Reverse((named.calls.total_ns, named.calls.calls)));
    (all, is_cut)
}
