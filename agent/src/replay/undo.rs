//! Decides whether a pass can be undone, and undoes it. `docs/counters.md` has the argument in full.
//!
//! The problem: the CPU, or a network card, may read and write the same memory while a kernel is replayed.
//!
//! The method: a kernel is replayed only if it can [reach](super::reach) nothing but the GPU's own memory. After its first
//! pass, all that it should not have reached must be unchanged, and what it can reach must stay still while nothing runs.
//! Then only the words that changed are put back, and the [changes](super::changes) of each later pass are compared.
//!
//! The invariant: whenever the replay ends, memory holds the effect of one pass, and all that others have written.

use super::{
    allocation_tracker::Footprint,
    changes::{History, Outcome, Places, Runs, Vote},
    gpu_gate::GpuGate,
    host::{HipBufferFilter, HostMemory},
    reach::Target,
    snapshot::{Image, Snapshot, Store},
};
use crate::hsa::Signal;
use gpu_trace_common::counters::Shortfall;
use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};
use xxhash_rust::xxh3::Xxh3;
use zerocopy::IntoBytes;

const LONGEST_WATCH: Duration = Duration::from_millis(250);
const MAX_COPIES: usize = 1 << 15;

/// What a launch gives its kernel.
pub struct Arguments {
    pub bytes: Vec<u8>,
    /// It is one of HIP's own copies and fills.
    pub is_for_hip: bool,
}

/// Watches the memory of one dispatch, and takes its passes back.
pub struct Undo<'a> {
    gpu_gate: &'a GpuGate,
    snapshot: Snapshot<'a>,
    /// The regions that the kernel can reach.
    reachable: Vec<usize>,
    host: HostMemory,
    /// Of the host memory that is to stay as it is during the next pass.
    host_fingerprint: u128,
    history: History,
    is_first: bool,
    /// What the last pass changed.
    changed: Vec<(usize, Runs)>,
    began: Instant,
}

impl<'a> Undo<'a> {
    /// The GPU is closed, and its caches have been flushed. An error says why the kernel must run only once.
    pub fn prepare(
        gpu_gate: &'a GpuGate,
        footprint: &Footprint,
        arguments: &Arguments,
        hip_filter: &mut HipBufferFilter,
        store: &'a mut Option<Store>,
        copying: Signal,
    ) -> Result<Self, Shortfall> {
        let map = footprint.address_map();
        let mut host = hip_filter.sift(footprint.host.clone());
        let mut roots = map.targets_in(&arguments.bytes);
        roots.extend(map.host_targets_by_offset(&arguments.bytes));
        // Asking now spares most of the kernels that are declined the cost of a snapshot.
        host.admit(&roots, footprint, arguments.is_for_hip)?;
        if !arguments.is_for_hip {
            roots.extend(footprint.kernels_own.iter().copied().map(Target::Device));
        }

        let began = Instant::now();
        let snapshot = Snapshot::take(gpu_gate, &footprint.device, store, copying)?;
        let reached: BTreeSet<_> = match arguments.is_for_hip {
            // A copy moves pointers, and does not follow them.
            true => roots,
            false => map.reachable(roots, |region| {
                snapshot.words(Image::Saved, region).as_bytes()
            }),
        };
        host.admit(&reached, footprint, arguments.is_for_hip)?;

        let mut reachable = snapshot.all();
        reachable.retain(|&region| reached.contains(&Target::Device(region)));
        let host_fingerprint = host.fingerprint();
        let history = History::default();
        Ok(Self {
            gpu_gate,
            snapshot,
            reachable,
            host,
            host_fingerprint,
            history,
            is_first: true,
            changed: Vec::new(),
            began,
        })
    }

    pub fn saved_bytes(&self) -> u64 {
        self.snapshot.bytes()
    }

    /// After each pass. Returns why the pass must stay, if it must. An error means that the runtime failed, or is closing.
    pub fn review(&mut self) -> Result<Option<Shortfall>, Shortfall> {
        if self.host.fingerprint() != self.host_fingerprint {
            return Ok(Some(Shortfall::HostMemoryChanged));
        }
        let is_first = std::mem::take(&mut self.is_first);
        if is_first {
            // The kernel has left the rest alone, so from now on the CPU is free to use that.
            self.host.keep_only_reached();
            self.host_fingerprint = self.host.fingerprint();
            self.snapshot.read(Image::Latest, &self.snapshot.all())?;
            if self.has_unreachable_changed() {
                return Ok(Some(Shortfall::UnexplainedWrites));
            }
        } else {
            self.snapshot.read(Image::Latest, &self.reachable)?;
        }

        let watch = match self.compare() {
            Places::More => return Ok(Some(Shortfall::UnexplainedWrites)),
            // Whoever wrote during the pass is likely to do so again within as long a time.
            Places::Same if is_first => self.began.elapsed().min(LONGEST_WATCH),
            Places::Same => return Ok(None),
            Places::Different => LONGEST_WATCH,
        };
        if !self.changes_by_itself(watch)? {
            return Ok(None);
        }
        if !is_first {
            self.edit(History::put_back_missing)?;
        }
        Ok(Some(Shortfall::UnexplainedWrites))
    }

    /// Whether the last pass would take too many copies to undo.
    pub fn is_scattered(&self) -> bool {
        self.changed
            .iter()
            .map(|(_, runs)| runs.ranges.len())
            .sum::<usize>()
            > MAX_COPIES
    }

    /// Takes back the pass that was last reviewed.
    pub fn undo(&mut self) -> Result<(), Shortfall> {
        self.snapshot.write(Image::Saved, &self.changed)
    }

    /// Whether one more pass is needed to tell whose outcome is to stay.
    pub fn is_undecided(&self) -> bool {
        self.history.vote() == Vote::Undecided
    }

    /// After the last pass has been reviewed, leaves the outcome that is to stay. Returns why the kernel is not to be
    /// replayed again, if it is not.
    pub fn conclude(&mut self) -> Result<Shortfall, Shortfall> {
        let (position, lesson) = match self.history.vote() {
            Vote::Any => return Ok(Shortfall::None),
            Vote::Irregular => return Ok(Shortfall::Irregular),
            Vote::Undecided => (0, Shortfall::Irregular),
            Vote::OddValues(position) => (position, Shortfall::Irregular),
            Vote::OddPlaces(position) => (position, Shortfall::UnexplainedWrites),
        };
        self.impose(position)?;
        Ok(lesson)
    }

    /// After a pass that was cut off, brings back the outcome of the first.
    pub fn redo_first(&mut self) -> Result<(), Shortfall> {
        self.snapshot.read(Image::Latest, &self.reachable)?;
        self.impose(0)
    }

    fn impose(&mut self, position: usize) -> Result<(), Shortfall> {
        self.edit(|history, region, saved, latest| {
            history.outcome(position).impose(region, saved, latest)
        })
    }

    fn has_unreachable_changed(&self) -> bool {
        let mut others = self
            .snapshot
            .all()
            .into_iter()
            .filter(|it| self.reachable.binary_search(it).is_err());
        others.any(|region| {
            self.snapshot.words(Image::Saved, region) != self.snapshot.words(Image::Latest, region)
        })
    }

    fn compare(&mut self) -> Places {
        let mut outcome = Outcome::default();
        self.changed.clear();
        for &region in &self.reachable {
            let (saved, latest) = self.snapshot.images(region);
            self.changed
                .push((region, outcome.add(region, saved, latest)));
        }
        self.history.add(outcome)
    }

    /// Watches the memory of the idle GPU for a while.
    fn changes_by_itself(&mut self, time: Duration) -> Result<bool, Shortfall> {
        let end = Instant::now() + time;
        let before = self.latest_fingerprint();
        self.gpu_gate
            .wait_for(|| (Instant::now() >= end).then_some(()))
            .ok_or(Shortfall::Stopped)?;
        self.snapshot.read(Image::Latest, &self.reachable)?;
        Ok(self.latest_fingerprint() != before)
    }

    fn latest_fingerprint(&self) -> u128 {
        let mut hasher = Xxh3::new();
        for &region in &self.reachable {
            hasher.update(self.snapshot.words(Image::Latest, region).as_bytes());
        }
        hasher.digest128()
    }

    /// Lets `change` edit the latest words of each region, given the saved ones, and copies its edits to the device.
    fn edit(
        &mut self,
        change: impl Fn(&History, usize, &[u32], &mut [u32]) -> Runs,
    ) -> Result<(), Shortfall> {
        let mut edited = Vec::new();
        for &region in &self.reachable {
            let (saved, latest) = self.snapshot.images(region);
            edited.push((region, change(&self.history, region, saved, latest)));
        }
        self.snapshot.write(Image::Latest, &edited)
    }
}
