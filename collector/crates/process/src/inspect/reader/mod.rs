//! Everything that needs a process's memory, and so may block. This part finds its queues and follows their progress.

mod abandoned;
mod snapshot;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::Result;
use gpu_trace_model::evidence::{Driver, Subject};

pub use self::snapshot::SnapshotRequest;
use super::{
    Hint, agent,
    compute::{Position, Ring},
    copy::CopyRing,
    discover, driver,
    launch_history::LaunchHistory,
    rccl::{RcclLook, RcclTracker},
    signals,
    waits::{Look, SpinTracker, ThreadActivity, WaitTracker},
};
use crate::outside::{Memory, ProcessHandle, Runtime};

/// A queue is announced before the runtime has filled it in.
const PROBES_PER_HINT: u8 = 20;

/// A reader finds the queues of one process, follows their progress, and takes snapshots of it.
pub struct Reader {
    target: ProcessHandle,
    memory: Memory,
    runtimes: Vec<Runtime>,
    driver: driver::DriverState,
    /// Where the agent's table is.
    agent: Option<u64>,
    compute: BTreeMap<u64, (Ring, Progress)>,
    copy: BTreeMap<u64, (CopyRing, Progress)>,
    /// Addresses at which a queue may appear, and how often they will still be tried.
    hinted: BTreeMap<u64, u8>,
    /// One more than each queue's highest real doorbell.
    announced: BTreeMap<u64, u64>,
    pub launch_history: LaunchHistory,
    waits: WaitTracker,
    spins: SpinTracker,
    rccl: RcclTracker,
    /// Whether a look may sample running threads.
    pub may_sample: bool,
    searched: Search,
    /// Since when its queues have been followed.
    pub since: Instant,
}

/// Describes the last search for queues.
struct Search {
    when: Instant,
    address_space: u64,
    /// The search before it met the same size. A queue's memory is mapped before the queue can be found in it.
    is_settled: bool,
}

#[derive(Clone, Copy)]
struct Progress {
    position: Position,
    outstanding: bool,
    since: Instant,
}

impl Progress {
    fn new() -> Self {
        Self {
            position: Position {
                read_index: 0,
                frontier: 0,
            },
            outstanding: false,
            since: Instant::now(),
        }
    }

    /// More work behind a packet that does not retire is no progress.
    fn advance(&mut self, position: Position, outstanding: bool) {
        let is_still = position == self.position && (self.outstanding || !outstanding);
        *self = Self {
            position,
            outstanding,
            since: if is_still { self.since } else { Instant::now() },
        };
    }
}

impl Reader {
    pub fn open(pid: u32) -> Result<Self> {
        let target = ProcessHandle::open(pid)?;
        let memory = target.memory()?;
        let driver = driver::DriverState::new(&target);
        let now = Instant::now();
        let mut reader = Self {
            target,
            memory,
            runtimes: Vec::new(),
            driver,
            agent: None,
            compute: BTreeMap::new(),
            copy: BTreeMap::new(),
            hinted: BTreeMap::new(),
            announced: BTreeMap::new(),
            launch_history: LaunchHistory::default(),
            waits: WaitTracker::default(),
            spins: SpinTracker::default(),
            rccl: RcclTracker::default(),
            may_sample: false,
            searched: Search {
                when: now,
                address_space: 0,
                is_settled: false,
            },
            since: now,
        };
        reader.search()?;
        reader.poll();
        reader.since = Instant::now();
        Ok(reader)
    }

    fn address_space(&self) -> u64 {
        self.target.process().statm().map_or(0, |statm| statm.size)
    }

    fn may_have_unknown_queues(&self) -> bool {
        !self.searched.is_settled || self.searched.address_space != self.address_space()
    }

    fn search(&mut self) -> Result<()> {
        let address_space = self.address_space();
        self.searched = Search {
            when: Instant::now(),
            address_space,
            is_settled: address_space == self.searched.address_space,
        };
        self.memory = self.target.memory()?;
        self.runtimes = self.target.runtimes(&self.memory);
        self.agent = agent::agent_table(&self.memory);
        self.rccl.find_library(&self.target, &self.memory);
        let found = discover::queues(&self.memory, &self.runtimes);
        for (address, ring) in found.compute {
            self.compute
                .entry(address)
                .or_insert((ring, Progress::new()));
        }
        for ring in found.copy.into_values() {
            self.copy
                .entry(ring.ring)
                .or_insert((ring, Progress::new()));
        }
        self.locate_in_driver();
        Ok(())
    }

    fn locate_in_driver(&mut self) {
        let rings = self.compute.values().map(|(ring, _)| ring.bytes());
        self.driver
            .locate(&self.target, &self.memory, rings.collect());
    }

    /// Searches again if it may have made a queue, and its known ones have been quiet for `quiet`. A process that
    /// keeps busy is searched only after `busy`.
    pub fn search_if_due(&mut self, quiet: Duration, busy: Duration) {
        let is_quiet = self
            .progress()
            .all(|(_, progress)| progress.since.elapsed() >= quiet);
        let period = if is_quiet { quiet } else { busy };
        if self.searched.when.elapsed() >= period && self.may_have_unknown_queues() {
            let _ = self.search();
        }
    }

    pub fn take(&mut self, hints: Vec<Hint>) {
        let mut is_new = false;
        for hint in hints {
            match hint {
                Hint::ComputeQueue { address } => {
                    self.announced.remove(&address);
                    self.hinted.insert(address, PROBES_PER_HINT);
                }
                Hint::CopyQueue(ring) => {
                    is_new |= self
                        .copy
                        .insert(ring.ring, (ring, Progress::new()))
                        .is_none()
                }
                Hint::Doorbell { queue, value } => {
                    let announced = self.announced.entry(queue).or_insert_with(|| {
                        self.hinted.insert(queue, PROBES_PER_HINT);
                        0
                    });
                    *announced = value.wrapping_add(1).max(*announced);
                }
                Hint::UsesGpu(gpu_id) => self.driver.note_use(gpu_id),
                // The monitor keeps these, as they hold even if the process cannot be read.
                Hint::OverAdvance(_) => {}
            }
        }
        self.hinted
            .retain(|address, _| !self.compute.contains_key(address));
        if is_new && let Ok(memory) = self.target.memory() {
            self.memory = memory;
        }
    }

    /// Notes the progress of each queue, which takes a few reads.
    pub fn poll(&mut self) {
        self.driver.listen(&self.target, self.queue_count());
        let traced = agent::Table::read(&self.memory, self.agent);
        self.hinted.extend(
            traced
                .queues()
                .filter(|address| !self.compute.contains_key(address))
                .map(|address| (address, 1)),
        );
        if !self.hinted.is_empty()
            && let Ok(memory) = self.target.memory()
        {
            self.memory = memory;
        }
        let memory = &self.memory;
        self.hinted.retain(|&address, probes| {
            let ring = Ring::at(memory, address);
            if let Some(ring) = ring {
                self.compute.insert(address, (ring, Progress::new()));
            }
            *probes -= 1;
            ring.is_none() && *probes > 0
        });
        self.compute.retain(|&address, (ring, progress)| {
            let poll = ring.poll(memory, traced.shadow(memory, address));
            match poll {
                Some((position, outstanding)) => progress.advance(position, outstanding),
                // The queue is gone, and another may have taken its place.
                None => drop(self.hinted.insert(address, 1)),
            }
            poll.is_some()
        });
        self.copy.retain(|_, (ring, progress)| {
            let advance = |(read_index, write_index)| {
                progress.advance(
                    Position {
                        read_index,
                        frontier: read_index,
                    },
                    read_index < write_index,
                );
            };
            ring.indices(memory).map(advance).is_some()
        });
    }

    pub fn update_launch_history(&mut self) {
        self.launch_history.update(
            &self.target,
            &self.memory,
            &self.runtimes,
            self.compute.values().map(|(ring, _)| ring),
        );
    }

    /// The driver's evidence, if the process has died of what that reported. This does not read the process.
    pub fn crash(&mut self, last_hints: &[Hint]) -> Option<Driver> {
        for hint in last_hints {
            if let &Hint::UsesGpu(gpu_id) = hint {
                self.driver.note_use(gpu_id);
            }
        }
        self.driver.read_crash(&self.target, &self.memory)
    }

    pub fn queue_count(&self) -> usize {
        self.compute.len() + self.copy.len()
    }

    fn progress(&self) -> impl Iterator<Item = (u64, Progress)> {
        let compute = self
            .compute
            .iter()
            .map(|(address, (_, progress))| (*address, *progress));
        compute.chain(
            self.copy
                .iter()
                .map(|(address, (_, progress))| (*address, *progress)),
        )
    }

    /// The queues that have work outstanding, and since when they have not moved.
    pub fn stalls(&self) -> Vec<(Subject, Instant)> {
        let outstanding = self.progress().filter(|(_, progress)| progress.outstanding);
        outstanding
            .map(|(address, progress)| (Subject::Queue(address), progress.since))
            .collect()
    }

    /// The completion signals of the last work of each empty queue, oldest first, and since when it has been empty.
    fn last_signals(&self) -> Vec<(Vec<u64>, Instant)> {
        let mut found = Vec::new();
        for (ring, progress) in self.compute.values().filter(|(_, it)| !it.outstanding) {
            let signals = ring.last_signals(&self.memory, progress.position);
            found.push((signals, progress.since));
        }
        for (ring, progress) in self.copy.values().filter(|(_, it)| !it.outstanding) {
            let signal = ring.last_signal(&self.memory, progress.position.read_index);
            found.push((Vec::from_iter(signal), progress.since));
        }
        found
    }

    /// Takes another look at the waits that the rings do not show.
    pub fn track_waits(&mut self, threads: &[ThreadActivity]) {
        let stalled = self.compute.values().filter(|(_, progress)| {
            progress.outstanding && progress.since.elapsed() >= super::TICK
        });
        let near = |(ring, progress): &(Ring, Progress)| {
            (*ring, ring.near(&self.memory, progress.position))
        };
        let last_signals = self.last_signals().into_iter();
        self.waits.look(&Look {
            target: &self.target,
            memory: &self.memory,
            runtimes: &self.runtimes,
            threads,
            stalled: stalled.map(near).collect(),
            last_signals: last_signals.flat_map(|(signals, _)| signals).collect(),
        });
        if self.rccl.is_loaded() {
            self.track_rccl(threads);
        }
    }

    /// A queue whose collective has moved data has made progress.
    fn track_rccl(&mut self, threads: &[ThreadActivity]) {
        let is_still = |progress: &Progress| progress.since.elapsed() >= super::TICK;
        let still = self.compute.values().filter(|(_, it)| is_still(it));
        let near = still.map(|(ring, it)| (*ring, ring.near(&self.memory, it.position)));
        let look = RcclLook {
            target: &self.target,
            memory: &self.memory,
            runtimes: &self.runtimes,
            threads,
            still: near.collect(),
            is_idle: self
                .progress()
                .all(|(_, it)| is_still(&it) && !it.outstanding),
            may_sample: self.may_sample,
        };
        for address in self.rccl.look(&look) {
            if let Some((_, progress)) = self.compute.get_mut(&address) {
                progress.since = Instant::now();
            }
        }
    }

    /// The waits that no ring shows and that may be stuck, and since when.
    pub fn halts(&self) -> Vec<(Subject, Instant)> {
        self.waits
            .halts()
            .into_iter()
            .chain(self.rccl.halts())
            .collect()
    }

    /// What may have been stuck for `quiet` although the rings are empty, and since when.
    pub fn hidden_stalls(
        &mut self,
        threads: &[ThreadActivity],
        quiet: Duration,
    ) -> Vec<(Subject, Instant)> {
        let is_quiet =
            |progress: &Progress| !progress.outstanding && progress.since.elapsed() >= quiet;
        self.track_waits(threads);
        let mut stalls = self.halts();
        // A thread can also sleep on although its signal has been set.
        for (signals, retired) in self.last_signals() {
            if let Some(&handle) = signals.last()
                && let Some(signal) = signals::read(&self.memory, handle)
                && let Some(asleep) = self.waits.asleep_on(signal.event_id)
            {
                stalls.push((Subject::Signal(handle), retired.max(asleep)));
            }
        }
        let moved = self.progress().map(|(_, progress)| progress.since).max();
        let moved = moved.unwrap_or(self.since);
        // A stalled queue brings on a snapshot anyway, which this must not hold up.
        if moved.elapsed() >= quiet && self.stalls().is_empty() {
            let mut blocked = self
                .waits
                .blocked_threads(&self.target, &self.memory, quiet);
            blocked.extend(self.spins.look(
                &self.target,
                &self.memory,
                threads,
                quiet,
                self.may_sample,
            ));
            stalls.extend(
                blocked
                    .into_iter()
                    .map(|(subject, since)| (subject, since.max(moved))),
            );
        } else {
            self.spins = SpinTracker::default();
        }
        stalls.retain(|(_, since)| since.elapsed() >= quiet);
        if self.queue_count() > 0
            && self.progress().all(|(_, progress)| is_quiet(&progress))
            && self.driver.shows_waves(&self.target)
        {
            stalls.push((Subject::Waves, moved));
        }
        stalls
    }

    /// A number that changes when the subject moves. None if it is gone, or is a thread.
    pub fn position(&self, subject: Subject) -> Option<u64> {
        match subject {
            Subject::Queue(wanted) => {
                let (_, Progress { position, .. }) =
                    self.progress().find(|&(address, _)| address == wanted)?;
                Some(position.read_index.wrapping_add(position.frontier))
            }
            Subject::Signal(handle) => {
                signals::read(&self.memory, handle).map(|signal| signal.value.cast_unsigned())
            }
            Subject::Waves => self
                .driver
                .occupancy(&self.target)
                .units
                .map(|units| units.min(1)),
            Subject::Wait(_) | Subject::Event(_) => {
                (self.rccl.position(subject)).or_else(|| self.waits.position(subject))
            }
            Subject::Thread(_) => None,
        }
    }
}
