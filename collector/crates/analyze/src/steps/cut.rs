//! Divides the kernels of each process at its anchor.

use std::{collections::VecDeque, rc::Rc};

use anyhow::Result;

use super::{
    Sequence, Source, Step,
    repeats::{Anchor, Mark, Marker},
    sequence::Store,
};
use crate::timeline::{Run, Timeline};

/// No more kernels than these are held back, however many run on other GPUs.
const MAX_HELD: usize = 1 << 16;

/// Makes the steps of one process.
struct Cutter<'a> {
    timeline: &'a Timeline,
    anchor: Anchor,
    marker: Marker,
    sequence: Sequence,
    /// The newest kernels, which begin another step if the anchor comes next, and how many are on its GPU.
    held: VecDeque<Run>,
    held_on_gpu: usize,
    open: Option<Step>,
    /// How many kernels the last two steps had.
    lengths: [u64; 2],
    /// The open step as it was when it had as many. If no anchor follows, the rest is the end of the program.
    complete: Option<Step>,
    /// The open step as it was after its last kernel other than a collective.
    computed: Option<Step>,
    /// The end of the last pause of its recording.
    resumed: u64,
}

pub fn at_anchors(
    timeline: &Timeline,
    anchors: Vec<Anchor>,
    store: &Rc<Store>,
) -> Result<Vec<Sequence>> {
    if anchors.is_empty() {
        return Ok(Vec::new());
    }
    let mut cutters: Vec<_> = timeline.names.processes.iter().map(|_| None).collect();
    for anchor in anchors {
        cutters[anchor.process as usize] = Some(Cutter::new(timeline, anchor, store));
    }
    let mut runs = timeline.runs.cursor()?;
    let mut pauses = timeline.pauses.cursor()?;
    while let Some(run) = runs.take()? {
        while let Some(pause) = pauses.take_if(|it| (it.node, it.start) <= (run.node, run.start))? {
            if let Some(cutter) = &mut cutters[pause.process as usize] {
                cutter.resumed = pause.end;
            }
        }
        if let Some(cutter) = &mut cutters[run.process as usize] {
            cutter.add(run)?;
        }
    }
    cutters.into_iter().flatten().map(Cutter::finish).collect()
}

impl<'a> Cutter<'a> {
    fn new(timeline: &'a Timeline, anchor: Anchor, store: &Rc<Store>) -> Self {
        let source = match anchor.mark {
            Mark::Graph(_) => Source::GraphLaunches,
            _ => Source::RepeatingKernels,
        };
        let mut sequence = Sequence::new(timeline, anchor.process, source, store);
        sequence.is_of_bursts = matches!(anchor.mark, Mark::Burst(_));
        sequence.may_be_layers = anchor.may_be_layers;
        Self {
            timeline,
            anchor,
            marker: Marker::default(),
            sequence,
            held: VecDeque::new(),
            held_on_gpu: 0,
            open: None,
            lengths: [u64::MAX; 2],
            complete: None,
            computed: None,
            resumed: 0,
        }
    }

    fn add(&mut self, run: Run) -> Result<()> {
        let is_on_gpu = run.gpu == self.anchor.gpu;
        self.held.push_back(run);
        self.held_on_gpu += usize::from(is_on_gpu);
        if is_on_gpu && self.is_anchor(&run) {
            self.begin_step(self.held[0].start)?;
            self.release(0);
        } else {
            self.release(self.anchor.lead);
        }
        Ok(())
    }

    fn is_anchor(&mut self, run: &Run) -> bool {
        let (marks, begins_graph) = self.marker.marks(run);
        match self.anchor.mark {
            Mark::Graph(graph) => begins_graph && graph.is_none_or(|graph| graph == run.graph),
            Mark::Burst(kernel) => self.marker.begins_burst(run) && run.kernel == kernel,
            mark => marks.contains(&mark),
        }
    }

    /// The idle time before a step's first kernel is its own, as its input is prepared then. A pause is not.
    fn begin_step(&mut self, from: u64) -> Result<()> {
        let mut start = from;
        if let Some(mut step) = self.open {
            step.until = from;
            step.end = step.end.min(from);
            start = if (step.end..=from).contains(&self.resumed) {
                self.resumed
            } else {
                step.end
            };
            self.lengths = [self.lengths[1], step.kernels];
            self.sequence.push(step)?;
        }
        self.complete = None;
        self.computed = None;
        self.open = Some(Step {
            start,
            from,
            ..Step::default()
        });
        Ok(())
    }

    /// Gives the oldest kernels to the open step, until `kept` of those on the anchor's GPU are left.
    fn release(&mut self, kept: usize) {
        while let Some(&run) = self.held.front() {
            let is_on_gpu = run.gpu == self.anchor.gpu;
            if is_on_gpu && self.held_on_gpu <= kept && self.held.len() < MAX_HELD {
                break;
            }
            self.held.pop_front();
            self.held_on_gpu -= usize::from(is_on_gpu);
            if let Some(step) = &mut self.open {
                let kernel = &self.timeline.names.kernels[run.kernel as usize];
                step.add_kernel(run.start, run.end, kernel.is_collective);
                step.until = run.start.saturating_add(1);
                if !kernel.is_collective {
                    self.computed = Some(*step);
                }
                if step.kernels == self.lengths[0].min(self.lengths[1]) {
                    self.complete = Some(*step);
                }
            }
        }
    }

    /// A last step that lacks over a tenth of its kernels was cut short, and does not count. If it lacks fewer, a
    /// collective at its end is taken for the barrier with which a job ends.
    fn finish(mut self) -> Result<Sequence> {
        self.release(0);
        let usual = self.lengths[0].min(self.lengths[1]);
        let last = match self.anchor.mark {
            // Different graphs have different lengths.
            Mark::Graph(None) => self.open,
            _ => (self.complete).or(self
                .computed
                .filter(|step| step.kernels >= usual - usual / 10)),
        };
        if let Some(step) = last {
            self.sequence.push(step)?;
        }
        Ok(self.sequence)
    }
}
