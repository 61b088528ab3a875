//! Counters and kernel replay. `docs/counters.md` says what the program sees, and why.
//!
//! Each queue's [`Gate`] holds a selected dispatch back. Its GPU's `worker` then closes the `station` to new work, waits for
//! it to fall quiet, and runs the `replay` on a `lane` of its own. The dispatch's slot becomes a barrier that does nothing.

mod changes;
mod clock;
mod company;
mod counting;
mod driver;
mod gate;
mod host;
mod inventory;
mod lane;
mod pass;
mod policy;
mod reach;
mod replay;
mod rotation;
mod schedule;
mod select;
mod snapshot;
mod station;
mod traffic;
mod turns;
mod undo;
mod uses;
mod worker;

pub use gate::Gate;
pub use inventory::Inventory;

use self::{
    clock::Clocks,
    inventory::Footprint,
    select::{Choice, Selector},
    station::Station,
    traffic::{Traffic, Visit},
    undo::Arguments,
    uses::Uses,
};
use crate::{
    agent::{self, Agent},
    hsa::{self, Gpu, LoadedKernel, SUCCESS, Signal, Status, aqlprofile::Library},
    os,
    sync::lock,
};
use gpu_trace_common::{
    aql::Packet,
    counters::{LARGE_BAR_VARIABLE, Settings as CounterSettings, Shortfall},
    link::HURRY,
    settings::Settings,
};
use std::{
    env,
    fs::File,
    sync::{
        Arc, Mutex, Once,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
    time::{Duration, Instant},
};

/// How long the runtime's end, or the program's, waits for the pass under way.
const WINDING_UP: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Measuring {
    /// Whether there is a campaign, so that other recordings take no lock. SeqCst, as are all flags here.
    is_on: AtomicBool,
    campaign: Mutex<Option<Arc<Campaign>>>,
    pub clocks: Clocks,
}

/// The measuring of one recording.
pub struct Campaign {
    agent: &'static Agent,
    settings: Box<CounterSettings>,
    is_sampling: bool,
    /// The process was at work before it began.
    is_late: bool,
    /// Only for counters.
    library: Option<Library>,
    /// Only for counters. Closing any descriptor of it would take all of the process's turns away, so there is just this one.
    driver: Option<Arc<File>>,
    selector: Mutex<Selector>,
    /// Only for replay.
    inventory: Option<Mutex<Inventory>>,
    traffic: Arc<Traffic>,
    uses: Uses,
    stations: Mutex<Vec<Arc<Station>>>,
    has_loose_queue: AtomicBool,
    is_stopping: AtomicBool,
    /// The runtime is about to close, so the stations must not call it again.
    is_abandoned: AtomicBool,
}

impl Measuring {
    /// Unless the runtime `is_new`, it has memory that we have not seen.
    pub fn begin(&self, agent: &'static Agent, all: &Settings, is_new: bool) {
        if !all.counters.is_on() {
            return;
        }
        let library = match (!all.counters.events().is_empty()).then(Library::open).transpose() {
            Ok(library) => library,
            Err(reason) => return agent.link.report_inability(&reason),
        };
        // Registered now, it runs before the destructors of that library and of HIP.
        extern "C" fn at_exit() {
            agent::with(|agent| agent.measuring.wind_up());
        }
        static HANDLER: Once = Once::new();
        HANDLER.call_once(|| os::on_exit(at_exit));

        let hazard = match is_new {
            false => Some(Shortfall::LateAttach),
            true if env::var_os(LARGE_BAR_VARIABLE).is_none_or(|value| value != "0") => Some(Shortfall::SharedWithCpu),
            true => hsa::gpus_reach_pageable_memory().then_some(Shortfall::ManagedMemory),
        };
        *lock(&self.campaign) = Some(Arc::new(Campaign {
            agent,
            settings: Box::new(all.counters),
            is_sampling: all.is_sampling(),
            is_late: !is_new,
            library,
            driver: library.and_then(|_| driver::open()).map(Arc::new),
            selector: Selector::new(&all.counters).into(),
            inventory: all.may_replay().then(|| Inventory::with_hazard(hazard).into()),
            traffic: Arc::default(),
            uses: Uses::default(),
            stations: Mutex::default(),
            has_loose_queue: false.into(),
            is_stopping: false.into(),
            is_abandoned: false.into(),
        }));
        self.is_on.store(true, SeqCst);
    }

    pub fn is_on(&self) -> bool {
        self.is_on.load(SeqCst)
    }

    fn campaign(&self) -> Option<Arc<Campaign>> {
        self.is_on().then(|| lock(&self.campaign).clone())?
    }

    pub fn gate(&self, gpu: Gpu) -> Option<Gate> {
        Some(Gate::new(self.campaign()?.station(gpu)?))
    }

    /// Some queue, of unknown GPU, cannot be held back.
    pub fn lose_control(&self) {
        if let Some(campaign) = self.campaign() {
            campaign.has_loose_queue.store(true, SeqCst);
        }
    }

    pub fn note(&self, change: impl FnOnce(&mut Inventory)) {
        if let Some(inventory) = self.campaign().as_ref().and_then(|campaign| campaign.inventory.as_ref()) {
            change(&mut lock(inventory));
        }
    }

    pub fn between_replays(&self) -> Option<Visit> {
        Some(self.campaign()?.traffic.visit())
    }

    /// `None` if it is for the caller to start the copy.
    pub fn copy(
        &self,
        after: &[Signal],
        done: Signal,
        start: impl FnOnce(&[Signal], bool) -> Status + Send + 'static,
    ) -> Option<Status> {
        let campaign = self.campaign()?;
        campaign.traffic.copy(after, done, start, &campaign.uses).or_else(|| {
            campaign.stations().first().inspect(|station| station.wake());
            Some(SUCCESS)
        })
    }

    /// Before the program changes a signal's value, or `destroys` it.
    pub fn settle(&self, signal: Signal, destroys: bool) {
        if let Some(campaign) = self.campaign()
            && !campaign.uses.have_ended(signal)
            && destroys
        {
            campaign.uses.forget(signal);
        }
        if destroys {
            self.note(|inventory| inventory.released(signal.handle() as usize));
        }
    }

    /// For copies that were put off before any GPU had a station. Returns whether any is left.
    pub fn resume_copies(&self) -> bool {
        self.campaign().is_some_and(|campaign| campaign.resume_copies())
    }

    /// Opens every gate. A pass under way runs to its end.
    pub fn stop(&self) {
        self.campaign().inspect(|campaign| campaign.stop());
    }

    /// After [`Self::stop`]. Returns false while a station is still at work.
    pub fn try_end(&self) -> bool {
        let Some(campaign) = self.campaign() else { return true };
        let has_ended = campaign.stations().iter().all(|station| station.has_ended()) && !campaign.resume_copies();
        if has_ended {
            self.is_on.store(false, SeqCst);
            lock(&self.campaign).take();
            lock(&campaign.stations).clear();
        }
        has_ended
    }

    /// Ends now, as the runtime or the program is about to.
    pub fn wind_up(&self) {
        let Some(campaign) = self.campaign() else { return };
        campaign.stop();
        let start = Instant::now();
        while !self.try_end() && start.elapsed() < 2 * WINDING_UP {
            campaign.is_abandoned.store(start.elapsed() >= WINDING_UP, SeqCst);
            thread::sleep(Duration::from_micros(200));
        }
    }
}

impl Campaign {
    fn station(self: Arc<Self>, gpu: Gpu) -> Option<Arc<Station>> {
        let mut stations = lock(&self.stations);
        if !self.is_stopping() && stations.iter().all(|station| station.gpu != gpu) {
            stations.extend(Station::start(self.clone(), gpu));
        }
        stations.iter().find(|station| station.gpu == gpu).cloned()
    }

    fn stations(&self) -> Vec<Arc<Station>> {
        lock(&self.stations).clone()
    }

    fn choose(&self, kernel_object: u64) -> Option<Choice> {
        let symbol = self.agent.kernels.ask(kernel_object, &self.agent.link, |kernel| kernel.symbol.clone());
        lock(&self.selector).choose(symbol.unwrap_or_default())
    }

    /// `None` if they cannot be read.
    fn arguments(&self, packet: &Packet) -> Option<Arguments> {
        let describe = |kernel: &LoadedKernel| (kernel.record.descriptor.kernarg_bytes as usize, kernel.symbol.clone());
        let (length, symbol) = self.agent.kernels.ask(packet.kernel_object, &self.agent.link, describe)?;
        let mut bytes = os::peek(packet.kernarg_address as usize, length);
        if let Some(hidden) = lock(self.inventory.as_ref()?).hidden_arguments(packet.kernel_object, &symbol) {
            hidden.keep_pointers(&mut bytes);
        }
        (bytes.len() == length).then(|| Arguments { bytes, is_for_hip: symbol.starts_with(b"__amd_rocclr_") })
    }

    fn footprint(&self, gpu: Gpu, kernel_object: u64) -> Result<Footprint, Shortfall> {
        lock(self.inventory.as_ref().ok_or(Shortfall::LateAttach)?).footprint(gpu, kernel_object)
    }

    fn resume_copies(&self) -> bool {
        self.traffic.resume(&self.uses)
    }

    fn patience(&self) -> Duration {
        Duration::from_nanos(self.settings.patience_ns)
    }

    fn stop(&self) {
        self.is_stopping.store(true, SeqCst);
        self.traffic.end();
        self.stations().iter().for_each(|station| station.wake());
    }

    fn is_stopping(&self) -> bool {
        self.is_stopping.load(SeqCst)
    }

    fn is_hurried(&self) -> bool {
        self.is_stopping() || self.agent.link.request().wants(HURRY)
    }

    fn is_abandoned(&self) -> bool {
        self.is_abandoned.load(SeqCst)
    }
}
