//! Puts the kernels and ranges of a trace in order of time, whichever process or file they are from.
//!
//! The files are read once. Steps and the report then pass over these records as often as they need, which costs far
//! less than a query. A record names its process, thread, GPU and kernel by a position in [`Names`].

mod names;
mod recent;

use std::{cmp::Reverse, rc::Rc};

use anyhow::Result;
use gpu_trace_rocpd::trace::{Call, Dispatch, Part, Scan, Trace};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{
    spill::{Record, Sorted, Sorter, Text, Texts},
    stacks::SiteNumbers,
};

pub use names::{Gpu, Kernel, Names, Process, RUNTIME_KERNELS, Work};
pub use recent::Recent;

/// Holds the kernels and ranges of a trace, in order.
pub struct Timeline {
    pub names: Names,
    pub texts: Rc<Texts>,
    pub sites: SiteNumbers,
    /// By node, and then by start.
    pub runs: Sorted<Run>,
    /// By process, and then by time. They are left out where no range could hold them.
    pub launches: Sorted<Launch>,
    /// By process, and then by start, the outer one first.
    pub ranges: Sorted<Range>,
    /// By node, and then by start.
    pub pauses: Sorted<Pause>,
}

/// Collects a [`Timeline`]. It must be given a table set's calls before its dispatches.
#[derive(Default)]
pub struct Builder {
    pub names: Names,
    pub texts: Texts,
    pub sites: SiteNumbers,
    runs: Sorter<Run>,
    launches: Sorter<Launch>,
    ranges: Sorter<Range>,
    pauses: Sorter<Pause>,
    /// The last table set that had a range.
    part_with_ranges: Option<usize>,
    /// Room for a range's pattern.
    pattern: String,
}

/// Describes one run of a kernel.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Run {
    pub start: u64,
    pub end: u64,
    /// It is 0 if the time is unknown.
    launched: u64,
    /// The size of its grid.
    pub work_items: u64,
    pub node: u32,
    pub process: u32,
    pub thread: u32,
    pub gpu: u32,
    pub kernel: u32,
    /// The row ids of its queue and its code object.
    pub queue: u32,
    pub code_object: u32,
    /// The id of its graph, or 0 for none.
    pub graph: u32,
    /// The kernels of one launch of a graph share this, and later launches have higher ones.
    pub stack_id: u32,
    /// How many times gpu-trace ran it for counters.
    pub passes: u32,
}

/// Describes the launch of a kernel, which counts as its start where the time is unknown.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Launch {
    pub time: u64,
    /// The kernel's start and end.
    pub start: u64,
    pub end: u64,
    /// The innermost range, if the file says which that was.
    pub range: Text,
    pub process: u32,
    pub thread: u32,
    pub kernel: u32,
    /// It is 1 if `time` is only the start.
    lacks_time: u32,
}

/// Describes one roctx range.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Range {
    pub start: u64,
    pub end: u64,
    pub name: Text,
    /// The name with `N` for each number, as in `step N`.
    pub pattern: Text,
    pub process: u32,
    pub thread: u32,
}

/// Describes a time in which the launches of a process were not recorded.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Pause {
    /// For a break in a selection, this is the start of the kernel after it, as it says nothing of earlier ones.
    pub start: u64,
    pub end: u64,
    pub node: u32,
    pub process: u32,
}

impl Timeline {
    pub fn read(trace: &Trace) -> Result<Self> {
        let mut builder = Builder::default();
        trace.for_each(|part| {
            part.markers(|call| builder.add_call(part, call).map(drop))?;
            part.dispatches(Scan::Plain, |dispatch| {
                builder.add_dispatch(part, dispatch).map(drop)
            })
        })?;
        Ok(builder.finish())
    }
}

impl Builder {
    /// Keeps ranges and pauses, and returns the former.
    pub fn add_call(&mut self, part: &Part, call: &Call) -> Result<Option<Range>> {
        if call.is_pause() {
            let (process, _) = self.names.process_and_thread(part, call.span);
            self.pauses.add(Pause {
                start: call.span.start,
                end: call.span.end,
                node: part.node as u32,
                process,
            })?;
        }
        if !call.is_range() {
            return Ok(None);
        }
        self.part_with_ranges = Some(part.number);
        write_pattern(call.name, &mut self.pattern);
        let (process, thread) = self.names.process_and_thread(part, call.span);
        let range = Range {
            start: call.span.start,
            end: call.span.end,
            name: self.texts.add(call.name)?,
            pattern: self.texts.add(&self.pattern)?,
            process,
            thread,
        };
        self.ranges.add(range)?;
        Ok(Some(range))
    }

    pub fn add_dispatch(&mut self, part: &Part, dispatch: &Dispatch) -> Result<Run> {
        let span = dispatch.span;
        let (process, thread) = self.names.process_and_thread(part, span);
        let gpu = self.names.gpu(part, dispatch.agent);
        let kernel = self.names.kernel(part, dispatch);
        self.names.count(process, gpu, kernel, span);
        let sizes = dispatch.grid.iter().map(|size| size.unsigned_abs());
        let run = Run {
            start: span.start,
            end: span.end,
            launched: dispatch.launched.unwrap_or(0).min(span.start),
            work_items: sizes.fold(1, u64::saturating_mul),
            node: part.node as u32,
            process,
            thread,
            gpu,
            kernel,
            queue: dispatch.queue as u32,
            code_object: part.catalog.kernels[dispatch.kernel].code_object as u32,
            graph: dispatch.graph as u32,
            stack_id: span.stack_id as u32,
            passes: dispatch.passes,
        };
        self.runs.add(run)?;
        // What a selection leaves out is like a pause.
        if let Some(&end) = part.subset.and_then(|it| it.resumptions.get(&run.start)) {
            self.pauses.add(Pause {
                start: run.start,
                end,
                node: run.node,
                process,
            })?;
        }

        let range = &*part.string(dispatch.region)?;
        if self.part_with_ranges == Some(part.number) || !range.is_empty() {
            self.launches.add(Launch {
                time: run.launched().unwrap_or(run.start),
                start: run.start,
                end: run.end,
                range: self.texts.add(range)?,
                process,
                thread,
                kernel,
                lacks_time: run.launched().is_none().into(),
            })?;
        }
        Ok(run)
    }

    pub fn finish(self) -> Timeline {
        Timeline {
            names: self.names,
            texts: Rc::new(self.texts),
            sites: self.sites,
            runs: self.runs.finish(),
            launches: self.launches.finish(),
            ranges: self.ranges.finish(),
            pauses: self.pauses.finish(),
        }
    }
}

impl Run {
    pub fn launched(&self) -> Option<u64> {
        (self.launched > 0).then_some(self.launched)
    }

    pub fn duration(&self) -> u64 {
        self.end - self.start
    }

    /// A kernel of no length that the same thread launches.
    pub fn successor(&self, launched: u64, start: u64) -> Self {
        Self {
            start,
            end: start,
            launched: self.launched().map_or(0, |_| launched),
            passes: 0,
            ..*self
        }
    }
}

impl Record for Run {
    type Key = (u32, u64, u64);

    fn key(&self) -> Self::Key {
        (self.node, self.start, self.end)
    }
}

impl Launch {
    /// Whether its time is that of the launch.
    pub fn is_exact(&self) -> bool {
        self.lacks_time == 0
    }
}

impl Record for Pause {
    type Key = (u32, u64);

    fn key(&self) -> Self::Key {
        (self.node, self.start)
    }
}

impl Record for Launch {
    type Key = (u32, u64);

    fn key(&self) -> Self::Key {
        (self.process, self.time)
    }
}

impl Record for Range {
    type Key = (u32, u64, Reverse<u64>);

    fn key(&self) -> Self::Key {
        (self.process, self.start, Reverse(self.end))
    }
}

impl Range {
    /// Whether it comes before the launch in a pass over both.
    pub fn precedes(&self, launch: &Launch) -> bool {
        (self.process, self.start) <= launch.key()
    }
}

fn write_pattern(name: &str, pattern: &mut String) {
    pattern.clear();
    let mut is_in_number = false;
    for character in name.chars() {
        if !character.is_ascii_digit() {
            pattern.push(character);
        } else if !is_in_number {
            pattern.push('N');
        }
        is_in_number = character.is_ascii_digit();
    }
}
