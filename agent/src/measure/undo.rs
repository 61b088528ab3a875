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
    changes::{Difference, History, Runs, Verdict},
    host::{HostMemory, Sieve},
    inventory::Footprint,
    reach::Target,
    snapshot::{Image, Snapshot, Store},
    station::Station,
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

/// What a launch gives its kernel.
pub struct Arguments {
    pub bytes: Vec<u8>,
    /// It is one of HIP's own copies and fills.
    pub is_for_hip: bool,
}

pub struct Undo<'a> {
    station: &'a Station,
    snapshot: Snapshot<'a>,
    /// The regions that the kernel can reach, and what its passes have written to each.
    reachable: Vec<usize>,
    histories: Vec<History>,
    /// With its fingerprint, until the first pass has been reviewed.
    host: Option<(HostMemory, u128)>,
    /// What the last pass changed.
    changed: Vec<(usize, Runs)>,
    /// When memory last had its saved contents.
    since: Instant,
}

/// What is to become of a pass.
#[derive(Clone, Copy, PartialEq)]
pub enum Review {
    /// It may be undone, or kept.
    Clean,
    /// It may be undone. If it is kept, a store by the CPU may be lost.
    Unclear,
    /// It must be kept.
    Final(Shortfall),
}

impl<'a> Undo<'a> {
    /// The GPU is closed, and its caches have been flushed. An error says why the kernel must run only once.
    pub fn prepare(
        station: &'a Station,
        footprint: &Footprint,
        arguments: &Arguments,
        sieve: &mut Sieve,
        store: &'a mut Option<Store>,
        copying: Signal,
    ) -> Result<Self, Shortfall> {
        let map = footprint.address_map();
        let mut host = sieve.sift(footprint.host.clone());
        let mut roots = map.targets_in(&arguments.bytes);
        // Asking now spares most of the kernels that are declined the cost of a snapshot.
        host.admit(&roots, footprint, arguments.is_for_hip)?;
        if !arguments.is_for_hip {
            roots.extend(footprint.kernels_own.iter().copied().map(Target::Device));
        }

        let since = Instant::now();
        let snapshot = Snapshot::take(station, &footprint.device, store, copying)?;
        let reached: BTreeSet<_> = match arguments.is_for_hip {
            // A copy moves pointers, and does not follow them.
            true => roots,
            false => map.reachable(roots, |region| snapshot.words(Image::Saved, region).as_bytes()),
        };
        host.admit(&reached, footprint, arguments.is_for_hip)?;

        let mut reachable = snapshot.all();
        reachable.retain(|&region| reached.contains(&Target::Device(region)));
        let histories = reachable.iter().map(|_| History::default()).collect();
        let fingerprint = host.fingerprint();
        let host = Some((host, fingerprint));
        Ok(Self { station, snapshot, reachable, histories, host, changed: Vec::new(), since })
    }

    pub fn saved_bytes(&self) -> u64 {
        self.snapshot.bytes()
    }

    /// After each pass. An error means that the runtime failed, or is closing.
    pub fn review(&mut self) -> Result<Review, Shortfall> {
        let is_first = self.host.is_some();
        if let Some((host, fingerprint)) = self.host.take() {
            if host.fingerprint() != fingerprint {
                return Ok(Review::Final(Shortfall::HostMemoryChanged));
            }
            self.snapshot.read(Image::Latest, &self.snapshot.all())?;
            if self.has_unreachable_changed() {
                return Ok(Review::Final(Shortfall::UnexplainedWrites));
            }
        } else {
            self.snapshot.read(Image::Latest, &self.reachable)?;
        }

        let verdict = self.compare();
        let has_other_writer = match verdict {
            Verdict::More | Verdict::Less => true,
            Verdict::Same => is_first && self.changes_by_itself()?,
            Verdict::Unclear => self.changes_by_itself()?,
        };
        if has_other_writer {
            self.put_back(History::put_back_missing)?;
            return Ok(Review::Final(Shortfall::UnexplainedWrites));
        }
        Ok(if verdict == Verdict::Same { Review::Clean } else { Review::Unclear })
    }

    /// Takes back the pass that was last reviewed.
    pub fn undo(&mut self) -> Result<(), Shortfall> {
        self.since = Instant::now();
        self.snapshot.write(Image::Saved, &self.changed)
    }

    /// After a pass that was cut off, brings back the effect of the one before.
    pub fn redo(&mut self) -> Result<(), Shortfall> {
        self.snapshot.read(Image::Latest, &self.reachable)?;
        self.put_back(History::put_back_all)
    }

    fn has_unreachable_changed(&self) -> bool {
        let mut others = self.snapshot.all().into_iter().filter(|it| self.reachable.binary_search(it).is_err());
        others.any(|region| self.snapshot.words(Image::Saved, region) != self.snapshot.words(Image::Latest, region))
    }

    fn compare(&mut self) -> Verdict {
        let mut difference = Difference::default();
        self.changed.clear();
        for (&region, history) in self.reachable.iter().zip(&mut self.histories) {
            let (saved, latest) = self.snapshot.images(region);
            self.changed.push((region, history.add(saved, latest, &mut difference)));
        }
        difference.verdict()
    }

    /// Watches the idle GPU for as long as the pass took, so that whoever wrote during the pass may do so again.
    fn changes_by_itself(&mut self) -> Result<bool, Shortfall> {
        let end = Instant::now() + self.since.elapsed().min(LONGEST_WATCH);
        let before = self.latest_fingerprint();
        self.station.wait_for(|| (Instant::now() >= end).then_some(())).ok_or(Shortfall::Stopped)?;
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

    fn put_back(&mut self, mend: fn(&History, &[u32], &mut [u32]) -> Runs) -> Result<(), Shortfall> {
        let mut mended = Vec::new();
        for (&region, history) in self.reachable.iter().zip(&self.histories) {
            let (saved, latest) = self.snapshot.images(region);
            mended.push((region, mend(history, saved, latest)));
        }
        self.snapshot.write(Image::Latest, &mended)
    }
}
