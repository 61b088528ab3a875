//! Finds what comes once in each step of a process that has no ranges for them.
//!
//! Every kernel on the process's main GPU is a candidate for that anchor: alone, with its grid, and after the kernel that
//! precedes it on its queue. A candidate is regular if it keeps coming after about as many kernels. Kernels that are
//! left out or change places in some steps do not disturb that, as they would a search for an exact period.
//!
//! Loops nest, so candidates fall into levels by how often they come: once in an epoch, a step or a layer. The outermost
//! level is taken, unless one inside it has the marks of a step itself.
//!
//! A loop of one kernel has no such pattern. Its steps are the bursts in which the host launches that kernel.

use std::{cmp::Reverse, hash::BuildHasher};

use anyhow::Result;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::Sequence;
use crate::timeline::{Process, Run, Timeline};

/// The limit for each kind of candidate, in one process.
const MAX_CANDIDATES: usize = 4096;
/// The start of a step is sought among so many of a process's first kernels.
const MAX_OPENING: usize = 1 << 15;
/// Layers have fewer kernels than this.
const KERNELS_OF_A_LONG_STEP: u64 = 300;
/// A few passes of a model have fewer layers than this.
const MAX_LAYERS: u64 = 400;
/// A run that holds so many repeats of another has layers of its own.
const MIN_LAYERS: u64 = 6;
/// From so many repeats on, regular distances are no accident. Fewer must also have the very same kernels.
const CONVINCING_COUNT: u64 = 8;
/// A GPU starts a queued kernel sooner than this after the one before it.
const QUEUED_GAP_NS: u64 = 20_000;
/// Bursts that come faster than this are a host that merely launches more slowly than its GPU runs.
const SHORTEST_BURST_PERIOD_NS: f64 = 500_000.0;

/// Says by which kernels the steps of a process are known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Mark {
    Kernel(u32),
    /// A kernel after another on one queue.
    Follows {
        kernel: u32,
        previous: u32,
    },
    Shape {
        kernel: u32,
        work_items: u64,
    },
    /// This kernel, where it was launched to a GPU that had run dry.
    Burst(u32),
    /// The first kernel of a launch of this graph, or of any.
    Graph(Option<u32>),
}

/// Says where the steps of a process begin.
#[derive(Clone, Copy)]
pub struct Anchor {
    pub process: u32,
    pub gpu: u32,
    pub mark: Mark,
    /// How many kernels of a step come before the marked one.
    pub lead: usize,
    /// The layers of a model would look the same.
    pub may_be_layers: bool,
}

/// Gives each kernel of one process and GPU its marks.
#[derive(Default)]
pub struct Marker {
    last_on_queue: FxHashMap<u32, u32>,
    last_graph_launch: u32,
    busy_until: u64,
}

/// Counts how regularly one mark comes. A period is the kernels from one of its times to the next.
#[derive(Default)]
struct Candidate {
    count: u64,
    first_positions: [u64; 2],
    last_seen: Totals,
    last_period: Totals,
    /// The period that most are like, by Boyer and Moore's vote.
    usual_period: Totals,
    votes: u64,
    /// The periods that were about as long as the last or the usual one: their number, and their sums.
    alike: u64,
    covered: Totals,
    /// Those of them that had the very same kernels.
    identical: u64,
    gaps: Gaps,
}

/// Holds sums over some kernels.
#[derive(Clone, Copy, Default)]
struct Totals {
    kernels: u64,
    compute_ns: u64,
    /// The same kernels give the same sum, in any order.
    checksum: u64,
}

/// Gives the geometric mean of the idle times before some kernels, which a few long ones do not move.
#[derive(Default)]
struct Gaps {
    count: u64,
    logarithms: u64,
}

/// Holds what is known of one process's kernels on its main GPU.
#[derive(Default)]
struct Search {
    marker: Marker,
    /// There is one map for each kind of mark, so that endless shapes do not crowd out the kernels.
    candidates: [FxHashMap<Mark, Candidate>; 3],
    /// By kernel.
    bursts: FxHashMap<u32, Candidate>,
    /// The launches and the kernels of each graph.
    graphs: FxHashMap<u32, (u64, u64)>,
    opening: Vec<u32>,
    totals: Totals,
    gaps: Gaps,
}

/// The processes of `known` have their steps already.
pub fn find(timeline: &Timeline, known: &[Sequence]) -> Result<Vec<Anchor>> {
    let known: FxHashSet<_> = known.iter().map(|it| (it.part, it.process)).collect();
    let mut gpus = Vec::new();
    for process in &timeline.names.processes {
        let is_known = known.contains(&(process.part, process.id));
        gpus.push(leading_gpu(process).filter(|_| !is_known));
    }
    let mut anchors = Vec::new();
    if gpus.iter().all(Option::is_none) {
        return Ok(anchors);
    }
    let mut searches = FxHashMap::<u32, Search>::default();
    let mut runs = timeline.runs.cursor()?;
    while let Some(run) = runs.take()? {
        let process = &timeline.names.processes[run.process as usize];
        if gpus[run.process as usize] != Some(run.gpu) {
            continue;
        }
        let search = searches.entry(run.process).or_default();
        search.add(
            &run,
            timeline.names.kernels[run.kernel as usize].is_collective,
        );
        // Only the processes that run at one time take memory.
        if search.totals.kernels == process.on(run.gpu).kernels {
            anchors.extend(search.conclude().map(|(mark, lead)| Anchor {
                process: run.process,
                gpu: run.gpu,
                mark,
                lead,
                may_be_layers: search.may_be_layers(mark),
            }));
            searches.remove(&run.process);
        }
    }
    Ok(anchors)
}

/// Of the GPUs with about as many kernels as the main one, the first to work begins each step, as in a pipeline.
fn leading_gpu(process: &Process) -> Option<u32> {
    let kernels = process.on(process.main_gpu()?).kernels;
    let alike = (process.work.iter()).filter(|work| is_near(work.kernels, kernels, 1));
    Some(alike.min_by_key(|work| work.first_start)?.gpu)
}

impl Marker {
    /// Returns the marks that the kernel has as such, and whether it is the first of a graph's launch.
    pub fn marks(&mut self, run: &Run) -> ([Mark; 3], bool) {
        let kernel = run.kernel;
        let previous = self.last_on_queue.insert(run.queue, kernel);
        let begins_graph = run.graph != 0 && run.stack_id > self.last_graph_launch;
        if begins_graph {
            self.last_graph_launch = run.stack_id;
        }
        let marks = [
            Mark::Kernel(kernel),
            Mark::Follows {
                kernel,
                previous: previous.unwrap_or(u32::MAX),
            },
            Mark::Shape {
                kernel,
                work_items: run.work_items,
            },
        ];
        (marks, begins_graph)
    }

    /// Whether all earlier kernels had ended when this one was launched.
    pub fn begins_burst(&mut self, run: &Run) -> bool {
        let latest_launch = run.start.saturating_sub(QUEUED_GAP_NS);
        let has_run_dry = run.launched().unwrap_or(latest_launch) >= self.busy_until;
        self.busy_until = self.busy_until.max(run.end);
        has_run_dry
    }
}

impl Search {
    fn add(&mut self, run: &Run, is_collective: bool) {
        let is_first = self.totals.kernels == 0;
        let gap = if is_first {
            0
        } else {
            run.start.saturating_sub(self.marker.busy_until)
        };
        self.gaps.add(gap);
        // The first of a loop of collectives must not pass for warm-up, as it may hold the wait for a late rank.
        if self.marker.begins_burst(run)
            && !is_collective
            && (self.bursts.len() < MAX_CANDIDATES || self.bursts.contains_key(&run.kernel))
        {
            let burst = self.bursts.entry(run.kernel).or_default();
            burst.add(self.totals, gap);
        }
        let (marks, begins_graph) = self.marker.marks(run);
        for (mark, candidates) in marks.into_iter().zip(&mut self.candidates) {
            if candidates.len() < MAX_CANDIDATES || candidates.contains_key(&mark) {
                candidates.entry(mark).or_default().add(self.totals, gap);
            }
        }
        if run.graph != 0
            && (self.graphs.len() < MAX_CANDIDATES || self.graphs.contains_key(&run.graph))
        {
            let (launches, kernels) = self.graphs.entry(run.graph).or_default();
            *launches += u64::from(begins_graph);
            *kernels += 1;
        }
        if self.opening.len() < MAX_OPENING {
            self.opening.push(run.kernel);
        }
        // A collective's time is mostly a wait, and is longest while the job starts.
        self.totals.add(Totals {
            kernels: 1,
            compute_ns: if is_collective { 0 } else { run.duration() },
            checksum: scramble(run.kernel),
        });
    }

    /// One graph that does most of the work is a step. Several may be the parts of one, which repeat together.
    fn conclude(&self) -> Option<(Mark, usize)> {
        let launches: u64 = self.graphs.values().map(|&(launches, _)| launches).sum();
        let in_graphs: u64 = self.graphs.values().map(|&(_, kernels)| kernels).sum();
        if launches < 2 || 2 * in_graphs < self.totals.kernels {
            return self.repeating_kernel().or_else(|| self.repeating_burst());
        }
        for (&graph, &(launches, kernels)) in &self.graphs {
            if launches >= 2 && 4 * kernels >= 3 * in_graphs {
                return Some((Mark::Graph(Some(graph)), 0));
            }
        }
        self.repeating_kernel().or(Some((Mark::Graph(None), 0)))
    }

    fn repeating_kernel(&self) -> Option<(Mark, usize)> {
        let all = self.candidates.iter().flatten();
        let mut regular: Vec<_> = all.filter(|(_, it)| it.is_regular()).collect();
        let shares = regular.iter().map(|(_, it)| it.share_of(self.totals));
        let least_share = (0.6 * shares.fold(0.0, f64::max)).max(0.4);
        regular.retain(|(_, it)| it.share_of(self.totals) >= least_share);
        regular.sort_by_key(|&(mark, it)| (it.count, it.first_positions, *mark));

        // Of the candidates with one count, the first to be seen stands for all.
        let by_count: Vec<_> = regular.chunk_by(|a, b| a.1.count == b.1.count).collect();
        let levels = by_count.chunk_by(|a, b| is_near(a[0].1.count, b[0].1.count, 1));
        let mut levels = levels.filter_map(|level| {
            let merit =
                |same: &&&[(&Mark, &Candidate)]| (same.len(), Reverse(same[0].1.first_positions));
            level.iter().max_by_key(merit).map(|same| same[0])
        });
        let mut chosen = levels.next()?;
        for inner in levels {
            if self.is_a_step_inside(inner.1, chosen.1) {
                chosen = inner;
            }
        }
        Some((*chosen.0, self.lead(chosen.1)))
    }

    fn repeating_burst(&self) -> Option<(Mark, usize)> {
        let (&kernel, bursts) =
            (self.bursts.iter()).max_by_key(|&(&kernel, it)| (it.count, kernel))?;
        let period_ns =
            bursts.covered.compute_ns as f64 / bursts.alike.max(1) as f64 + bursts.gaps.mean();
        let are_steps = bursts.has_like_periods()
            && bursts.share_of(self.totals) >= 0.6
            && period_ns >= SHORTEST_BURST_PERIOD_NS;
        are_steps.then_some((Mark::Burst(kernel), 0))
    }

    /// Steps between evaluations are nearly all the same. So are the layers in a step of inference, but those are short,
    /// and the host does not pause between them as it does around them.
    fn is_a_step_inside(&self, inner: &Candidate, outer: &Candidate) -> bool {
        // A kernel can come more often only because the layers of a prompt have it too.
        let periods = [inner, outer].map(|it| it.usual_period.kernels);
        if is_near(periods[0], periods[1], 0) {
            return false;
        }
        let [_, successions, _] = &self.candidates;
        let at_least = |count: u64| -> u64 {
            let counts = successions.values().map(|it| it.count);
            counts.filter(|&it| it >= count - count / 3).sum()
        };
        let is_alike = 100 * at_least(inner.count) >= 85 * at_least(outer.count);
        let pause = self.longest_pause(inner.count);
        let has_pause = self.is_a_pause(pause)
            && (outer.count < CONVINCING_COUNT || 4.0 * pause >= self.longest_pause(outer.count));
        is_alike && (has_pause || inner.usual_period.kernels >= KERNELS_OF_A_LONG_STEP)
    }

    /// Whether the runs of kernels that a mark begins have nothing that layers lack.
    fn may_be_layers(&self, mark: Mark) -> bool {
        let Some(chosen) = self.candidates.iter().find_map(|it| it.get(&mark)) else {
            return false;
        };
        let mut all = self.candidates.iter().flat_map(|it| it.values());
        chosen.count < MAX_LAYERS
            && chosen.usual_period.kernels < KERNELS_OF_A_LONG_STEP
            && !self.is_a_pause(self.longest_pause(chosen.count))
            && !all.any(|it| it.is_regular() && it.count >= MIN_LAYERS * chosen.count)
    }

    fn is_a_pause(&self, gap: f64) -> bool {
        gap >= 2.5 * self.gaps.mean()
    }

    /// The longest idle time that is usual before a mark which comes about so many times.
    fn longest_pause(&self, count: u64) -> f64 {
        let all = self.candidates.iter().flat_map(|it| it.values());
        let level = all.filter(|it| (count - count / 3..=count + count / 8).contains(&it.count));
        level.map(|it| it.gaps.mean()).fold(0.0, f64::max)
    }

    /// The kernels that precede the anchor both the first time and the second are the start of its step.
    fn lead(&self, anchor: &Candidate) -> usize {
        let [first, second] = anchor.first_positions.map(|position| position as usize);
        let Some(before_second) = self.opening.get(first + 1..second) else {
            return 0;
        };
        let pairs = before_second
            .iter()
            .rev()
            .zip(self.opening[..first].iter().rev());
        pairs.take_while(|(a, b)| a == b).count()
    }
}

impl Candidate {
    /// `now` has the sums of all kernels before this one.
    fn add(&mut self, now: Totals, gap: u64) {
        if let Some(position) = self.first_positions.get_mut(self.count as usize) {
            *position = now.kernels;
        }
        if self.count > 0 {
            self.add_period(now.since(self.last_seen));
        }
        self.count += 1;
        self.last_seen = now;
        self.gaps.add(gap);
    }

    fn add_period(&mut self, period: Totals) {
        let is_usual = is_near(period.kernels, self.usual_period.kernels, 0);
        if is_usual || is_near(period.kernels, self.last_period.kernels, 0) {
            self.alike += 1;
            self.covered.add(period);
            let checksums = [self.usual_period.checksum, self.last_period.checksum];
            self.identical += u64::from(checksums.contains(&period.checksum));
        }
        if is_usual {
            self.votes += 1;
        } else if self.votes > 0 {
            self.votes -= 1;
        } else {
            self.usual_period = period;
            self.votes = 1;
        }
        self.last_period = period;
    }

    /// One kernel that runs again and again is no run of kernels.
    fn is_regular(&self) -> bool {
        self.has_like_periods() && self.covered.kernels >= 2 * self.alike
    }

    fn has_like_periods(&self) -> bool {
        let is_most = |periods: u64| 5 * periods >= 3 * (self.count - 2);
        self.count >= 3
            && is_most(self.alike)
            && (self.count >= CONVINCING_COUNT || is_most(self.identical))
    }

    /// How much of all work is in its regular periods: the mean of the shares by number and by time.
    fn share_of(&self, all: Totals) -> f64 {
        // The first period has none to be like, and the last has no end.
        let scale = self.count as f64 / (self.count - 2) as f64;
        let share = |part: u64, whole: u64| (scale * part as f64 / whole.max(1) as f64).min(1.0);
        let by_number = share(self.covered.kernels, all.kernels);
        (by_number + share(self.covered.compute_ns, all.compute_ns)) / 2.0
    }
}

impl Totals {
    fn add(&mut self, more: Self) {
        self.kernels += more.kernels;
        self.compute_ns = self.compute_ns.saturating_add(more.compute_ns);
        self.checksum = self.checksum.wrapping_add(more.checksum);
    }

    fn since(self, earlier: Self) -> Self {
        Self {
            kernels: self.kernels - earlier.kernels,
            compute_ns: self.compute_ns - earlier.compute_ns,
            checksum: self.checksum.wrapping_sub(earlier.checksum),
        }
    }
}

impl Gaps {
    /// Any GPU leaves about this much between two kernels.
    const LEAST_NS: u64 = 4000;

    fn add(&mut self, gap: u64) {
        self.count += 1;
        self.logarithms += u64::from(gap.max(Self::LEAST_NS).ilog2());
    }

    fn mean(&self) -> f64 {
        (self.logarithms as f64 / self.count as f64).exp2()
    }
}

/// Whether two numbers differ by at most a tenth, or else by `slack`.
fn is_near(a: u64, b: u64, slack: u64) -> bool {
    a.abs_diff(b) <= (a.max(b) / 10).max(slack)
}

/// The hash of a number is nearly linear in it, so sums of hashes would agree too often.
fn scramble(kernel: u32) -> u64 {
    let hash = FxBuildHasher.hash_one(kernel + 1);
    hash.wrapping_mul(hash >> 17)
}
