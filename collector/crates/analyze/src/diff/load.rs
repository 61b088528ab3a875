//! Reads the files of one run into its work.

use std::{mem, path::PathBuf, sync::Arc};

use anyhow::{Context, Result, ensure};
use gpu_trace_common::collective::is_collective;
use gpu_trace_rocpd::trace::{Dispatch, Part, Scan, Trace};
use gpu_trace_text::counted;
use rustc_hash::FxHashMap;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{
    gather::{GpuWork, Launch, RunBuilder, StepPlace},
    model::Side,
    spellings::Spellings,
    work::{Run, Shape, Size},
};
use crate::{
    selection::Selection,
    spill::{Record, Sorted, Sorter},
    steps::{Divider, Rounds, Sequence, Steps},
    timeline::{self, Timeline},
};

/// Further shapes of a kernel count as one.
const MAX_SHAPES: usize = 20_000;

/// Holds the kernels of a run, which can be divided into steps in several ways.
pub struct Loaded {
    trace: Trace,
    timeline: Timeline,
    kernels: Sorted<Kernel>,
    gpus: Vec<Gpu>,
    shapes: Vec<(Shape, bool)>,
}

/// Collects the kernels of a run, to go through them by GPU and in order of time.
#[derive(Default)]
struct Reader {
    kernels: Sorter<Kernel>,
    count: u64,
    gpus: Vec<Gpu>,
    /// Each shape, and whether it is a collective's.
    shapes: Vec<(Shape, bool)>,
    shape_numbers: FxHashMap<Shape, usize>,
    /// These three go by the row ids of one table set.
    gpus_by_id: FxHashMap<(i64, i64), usize>,
    shapes_by_id: FxHashMap<(i64, Option<Size>), usize>,
    names_by_id: FxHashMap<i64, Arc<str>>,
    spellings: Spellings,
}

/// Describes one run of a kernel. Its GPU and its shape are positions in the [`Reader`].
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Kernel {
    gpu: u32,
    shape: u32,
    start: u64,
    end: u64,
    launched: u64,
    /// Kernels that start together stay in the order of the file.
    position: u64,
}

impl Record for Kernel {
    type Key = (u32, u64, u64);

    fn key(&self) -> Self::Key {
        (self.gpu, self.start, self.position)
    }
}

/// Names one process on one GPU.
struct Gpu {
    part: usize,
    process: i64,
    name: String,
}

pub fn run(
    paths: &[PathBuf],
    selection: &Selection,
    spellings: &mut Spellings,
    notes: &mut Vec<String>,
) -> Result<(Side, Loaded)> {
    let files: Vec<_> = paths.iter().map(|it| it.display().to_string()).collect();
    let mut side = Side {
        file: files.join(" "),
        ..Side::default()
    };
    let file = &side.file;
    let trace = if selection.is_everything() {
        gpu_trace_import::open(paths)?
    } else {
        selection
            .open(paths)
            .with_context(|| format!("cannot compare {file}"))?
    };
    for note in &trace.notes {
        if !notes.contains(note) {
            notes.push(note.clone());
        }
    }
    let mut timeline = timeline::Builder::default();
    let mut reader = Reader {
        spellings: mem::take(spellings),
        ..Reader::default()
    };
    trace.for_each(|part| {
        note_losses(part, notes);
        reader.gpus_by_id.clear();
        reader.shapes_by_id.clear();
        reader.names_by_id.clear();
        part.markers(|call| timeline.add_call(part, call).map(drop))?;
        part.dispatches(Scan::Plain, |dispatch| {
            side.kernels += 1;
            side.gpu_time_ns = side.gpu_time_ns.saturating_add(dispatch.span.duration());
            timeline.add_dispatch(part, dispatch)?;
            reader.add(part, dispatch)
        })
    })?;
    ensure!(
        side.kernels > 0 || selection.is_everything(),
        "{selection} holds no kernel with GPU times in {file}"
    );
    ensure!(
        side.kernels > 0,
        "{file} is empty: it has no kernel with GPU times; `gpu-trace report {file}` says why"
    );
    *spellings = reader.spellings;
    let loaded = Loaded {
        trace,
        timeline: timeline.finish(),
        kernels: reader.kernels.finish(),
        gpus: reader.gpus,
        shapes: reader.shapes,
    };
    Ok((side, loaded))
}

fn note_losses(part: &Part, notes: &mut Vec<String>) {
    let metadata = part.set.metadata;
    let file = part.file.display();
    let lost = metadata.lost.values().copied().fold(0, u64::saturating_add);
    if metadata.incomplete {
        notes.push(format!("{file} is incomplete."));
    }
    if lost > 0 {
        notes.push(format!("{file} lost {}.", counted(lost, "record")));
    }
}

impl Reader {
    fn add(&mut self, part: &Part, dispatch: &Dispatch) -> Result<()> {
        let span = dispatch.span;
        let kernel = Kernel {
            gpu: self.gpu(part, span.process, dispatch.agent) as u32,
            shape: self.shape(part, dispatch) as u32,
            start: span.start,
            end: span.end,
            launched: dispatch.launched.unwrap_or(span.start),
            position: self.count,
        };
        self.count += 1;
        self.kernels.add(kernel)
    }

    fn gpu(&mut self, part: &Part, process: i64, agent: i64) -> usize {
        *self.gpus_by_id.entry((process, agent)).or_insert_with(|| {
            let info = &part.catalog.processes[process];
            let device = part.catalog.agents[agent].label();
            let name = match info.rank {
                Some(rank) => format!("rank {rank} on {device}"),
                None => format!("pid {} on {device}", info.pid),
            };
            self.gpus.push(Gpu {
                part: part.number,
                process,
                name,
            });
            self.gpus.len() - 1
        })
    }

    fn shape(&mut self, part: &Part, dispatch: &Dispatch) -> usize {
        let mut size = Some(Size {
            grid: dispatch.grid,
            workgroup: dispatch.workgroup,
        });
        let id = dispatch.kernel;
        if let Some(&number) = self.shapes_by_id.get(&(id, size)) {
            return number;
        }
        let name = || self.spellings.name(&part.catalog.kernels[id]);
        let name = self.names_by_id.entry(id).or_insert_with(name);
        if self.shapes.len() >= MAX_SHAPES
            && !self.shape_numbers.contains_key(&(name.clone(), size))
        {
            size = None;
        }
        let number = self.shape_numbers.entry((name.clone(), size));
        let number = *number.or_insert_with_key(|shape| {
            self.shapes.push((shape.clone(), is_collective(name)));
            self.shapes.len() - 1
        });
        self.shapes_by_id.insert((id, size), number);
        number
    }
}

impl Loaded {
    /// With the steps that `report` finds.
    pub fn work(&self) -> Result<Run> {
        self.work_in(&Steps::of_trace(&self.trace, &self.timeline)?)
    }

    pub fn rounds(&self, divider: Divider) -> Result<Rounds<'_>> {
        Rounds::find(&self.trace, &self.timeline, divider)
    }

    pub fn work_in(&self, steps: &Steps) -> Result<Run> {
        let mut kernels = self.kernels.cursor()?;
        let mut run = RunBuilder::default();
        for (number, gpu) in self.gpus.iter().enumerate() {
            let sequence = steps.of_process(gpu.part, gpu.process);
            let sequence = sequence.filter(|it| !it.is_of_bursts);
            let mut work = GpuWork::new(
                &mut run,
                gpu.name.clone(),
                sequence.and_then(|it| it.pattern.clone()),
            );
            while let Some(kernel) = kernels.take_if(|it| it.gpu as usize == number)? {
                let Kernel {
                    start,
                    end,
                    launched,
                    ..
                } = kernel;
                let shape = kernel.shape as usize;
                work.add(&Launch {
                    shape,
                    is_collective: self.shapes[shape].1,
                    start,
                    end,
                    step: place(sequence, launched, start)?,
                })?;
            }
            work.finish(|shape| self.shapes[shape].0.clone())?;
        }
        run.finish()
    }
}

fn place(sequence: Option<&Sequence>, launched: u64, start: u64) -> Result<StepPlace> {
    let Some(sequence) = sequence else {
        return Ok(StepPlace::Outside);
    };
    Ok(
        match sequence.at(sequence.source.time_of(Some(launched), start))? {
            None => StepPlace::Outside,
            Some(step) if sequence.is_warm_up(&step) => StepPlace::WarmUp,
            Some(step) => StepPlace::Steady {
                index: step.index,
                wall_ns: step.wall_ns(),
            },
        },
    )
}
