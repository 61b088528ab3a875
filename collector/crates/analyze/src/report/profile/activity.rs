//! Follows each GPU through its kernels, whichever process or file they are from, to see when it was busy and why not.

use std::ops::Range;

use anyhow::Result;
use gpu_trace_rocpd::trace::{Subset, Successor, Trace};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    gaps::LongestGaps,
    host::{Host, Span},
    idle::{self, Gap, Piece},
    model,
    steps::SteadyStates,
    usage::UsageTally,
};
use crate::timeline::{Pause, RUNTIME_KERNELS, Run, Timeline};

/// Holds the state of all GPUs, during a pass over a timeline.
pub struct Activity<'a> {
    /// The selected part of each table set, or none.
    subsets: &'a [Subset],
    timeline: &'a Timeline,
    gpus: Vec<Gpu>,
    host: Host,
    /// The last end, by table set and GPU. After it, nobody was watching.
    last_ends: FxHashMap<(usize, u32), u64>,
    /// The code objects that have run, by process.
    code_objects: FxHashSet<(u32, u32)>,
    pub longest_gaps: LongestGaps,
    /// The pieces of the gap before the last kernel.
    pub pieces: Vec<Piece>,
}

struct Gpu {
    whole: UsageTally,
    steady: Option<UsageTally>,
    steady_until: u64,
    busy_until: u64,
    computes_until: u64,
    watched_until: u64,
    paused_until: u64,
    /// The selected range of the last kernel goes on until then, with no other kernel.
    rests_until: u64,
    /// The kernel that ends at `busy_until`.
    last: Option<Run>,
}

impl<'a> Activity<'a> {
    pub fn new(trace: &'a Trace, timeline: &'a Timeline, steady: &SteadyStates) -> Self {
        let names = &timeline.names;
        let mut last_ends = FxHashMap::default();
        for process in &names.processes {
            for work in &process.work {
                let end = last_ends.entry((process.part, work.gpu)).or_default();
                *end = work.last_end.max(*end);
            }
        }
        let gpus = steady.of_gpus.iter().map(|window| Gpu {
            whole: UsageTally::new(0..u64::MAX),
            steady: window.clone().map(UsageTally::new),
            steady_until: window.as_ref().map_or(0, |window| window.end),
            busy_until: 0,
            computes_until: 0,
            watched_until: 0,
            paused_until: 0,
            rests_until: 0,
            last: None,
        });
        Self {
            subsets: trace.subsets(),
            timeline,
            gpus: gpus.collect(),
            host: Host::new(names),
            last_ends,
            code_objects: FxHashSet::default(),
            longest_gaps: LongestGaps::default(),
            pieces: Vec::new(),
        }
    }

    pub fn add_span(&mut self, span: Span) {
        self.host.add(span);
    }

    /// A GPU may well be busy while one of its processes is not recorded.
    pub fn add_pause(&mut self, pause: &Pause) {
        for work in &self.timeline.names.processes[pause.process as usize].work {
            let gpu = &mut self.gpus[work.gpu as usize];
            gpu.paused_until = gpu.paused_until.max(pause.end);
            // A break in a selection does not say when it began.
            if pause.start < pause.end {
                gpu.rests_until = gpu.rests_until.min(pause.start);
            }
        }
    }

    /// Returns the time from which no earlier kernel runs beside this one.
    pub fn add_run(&mut self, run: &Run) -> u64 {
        let names = &self.timeline.names;
        let kernel = &names.kernels[run.kernel as usize];
        let gpu = &mut self.gpus[run.gpu as usize];
        let part = names.processes[run.process as usize].part;
        let subset = self.subsets.get(part);
        let is_first_of_code = self.code_objects.insert((run.process, run.code_object))
            && subset.is_none_or(|it| !it.loaded_before.contains(&run.code_object.into()));
        let gap_start = gpu.busy_until.max(gpu.paused_until);
        self.pieces.clear();
        let is_watched = match gpu.last {
            Some(_) => gpu.watched_until > gpu.busy_until,
            None => subset.is_some_and(|it| it.resumptions.contains_key(&run.start)),
        };
        if is_watched && run.start > gap_start {
            let gap = Gap {
                start: gap_start,
                next: run,
                needs_new_code: is_first_of_code && !kernel.name.starts_with(RUNTIME_KERNELS),
                follows_replay: gpu.last.is_some_and(|last| last.passes > 0),
            };
            idle::divide(&gap, &self.host, &mut self.pieces);
            if let Some(last) = &gpu.last {
                self.longest_gaps.add(last, run, &self.pieces);
            }
        }
        // A break leaves out all the time since the last kernel, but the rest of that kernel's range is selected.
        let rest = gpu.busy_until..gpu.rests_until.min(gap_start).min(run.start);
        self.pieces
            .extend(gpu.idle_after_last(rest, None, &self.host));
        self.host.add_run(run);

        let busy_from = run.start.max(gpu.busy_until);
        let mut compute_from = run.end;
        if !kernel.is_collective {
            compute_from = run.start.max(gpu.computes_until);
            gpu.computes_until = gpu.computes_until.max(run.end);
        }
        for usage in [&mut gpu.whole].into_iter().chain(&mut gpu.steady) {
            usage.add_gap(&self.pieces);
            usage.add_kernel(busy_from, compute_from, run.end);
        }
        if run.end >= gpu.busy_until {
            gpu.busy_until = run.end;
            gpu.last = Some(*run);
            gpu.rests_until = match subset.and_then(|it| it.rests.get(&run.end)) {
                Some(&until) if gpu.paused_until <= run.end => until,
                _ => 0,
            };
        }
        gpu.watched_until = gpu.watched_until.max(self.last_ends[&(part, run.gpu)]);
        busy_from
    }

    /// Adds the idle time with which the selected time, steps or ranges end, and returns it for each GPU.
    pub fn end_selection(&mut self) -> Vec<(u32, Vec<Piece>)> {
        let mut ends = Vec::new();
        for gpu in &mut self.gpus {
            let Some(last) = gpu.last else { continue };
            let part = self.timeline.names.processes[last.process as usize].part;
            let Some(subset) = self.subsets.get(part) else {
                continue;
            };
            let from = gpu.busy_until.max(gpu.paused_until);
            let successor = subset.successors.get(&last.end).copied();
            let (rest, next) = if subset.is_by_ranges {
                (gpu.busy_until..gpu.rests_until, None)
            } else if subset.steps.is_some() {
                (from..gpu.steady_until.min(subset.times.end), None)
            } else if successor.is_some() {
                (from..subset.times.end, successor)
            } else {
                continue;
            };
            let pieces = gpu.idle_after_last(rest, next, &self.host);
            for usage in [&mut gpu.whole].into_iter().chain(&mut gpu.steady) {
                usage.add_gap(&pieces);
            }
            ends.push((last.gpu, pieces));
        }
        ends
    }

    /// The GPUs come in the order of their numbers.
    pub fn gpus(&self, trace: &Trace) -> Result<Vec<model::Gpu>> {
        let names = &self.timeline.names;
        let mut gpus = Vec::new();
        for (gpu, state) in names.gpus.iter().zip(&self.gpus) {
            gpus.push(model::Gpu {
                host: trace.nodes[gpu.node].host.clone(),
                gpu: gpu.index,
                name: gpu.target.clone(),
                product_name: Some(gpu.product.clone()).filter(|it| *it != gpu.target),
                kernels: 0,
                gpu_time_ns: 0,
                usage: state.whole.finish(self.timeline)?,
                steady: state
                    .steady
                    .as_ref()
                    .map(|it| it.finish(self.timeline))
                    .transpose()?,
            });
        }
        for work in names.processes.iter().flat_map(|process| &process.work) {
            let gpu = &mut gpus[work.gpu as usize];
            gpu.kernels += work.kernels;
            gpu.gpu_time_ns = gpu.gpu_time_ns.saturating_add(work.gpu_time_ns);
        }
        Ok(gpus)
    }
}

impl Gpu {
    /// Divides a time after the last kernel. The kernel that waited for it is hidden, and unless it is known as `next`, it
    /// is taken to be launched when that time ends.
    fn idle_after_last(
        &self,
        time: Range<u64>,
        next: Option<Successor>,
        host: &Host,
    ) -> Vec<Piece> {
        let next = next.unwrap_or(Successor {
            launched: time.end,
            start: time.end,
            needs_new_code: false,
        });
        let mut pieces = Vec::new();
        if !time.is_empty()
            && let Some(last) = &self.last
        {
            let gap = Gap {
                start: time.start,
                next: &last.successor(next.launched, next.start),
                needs_new_code: next.needs_new_code,
                follows_replay: last.passes > 0,
            };
            idle::divide(&gap, host, &mut pieces);
        }
        pieces.retain_mut(|piece| {
            piece.to = piece.to.min(time.end);
            piece.from < piece.to
        });
        pieces
    }
}
