//! The queues that the agent has met: finding one without a lock, their beginnings and ends, and switching them.

pub mod backlog;
pub mod completion;
pub mod doorbell;
pub mod launch;
pub mod owners;
pub mod relay;
pub mod watchlist;

use crate::{
    agent::Agent,
    crash,
    hooks::intercept,
    hsa::{DoorbellRegister, Gpu, Queue},
    kernels::Described,
    queue::{
        completion::{InFlight, Results},
        doorbell::Doorbell,
        launch::Tracer,
        owners::Owners,
    },
    replay::Gate,
    sync::lock,
};
use gpu_trace_common::{
    link::{MAX_QUEUES as PLACES, QueueState, TracedQueue},
    record::{HandedBack, QueueCreated, UntracedReason},
};
use std::sync::{
    Arc, Mutex, OnceLock,
    atomic::{
        AtomicBool, AtomicU8, AtomicUsize,
        Ordering::{Acquire, Relaxed, Release, SeqCst},
    },
};
use zerocopy::FromZeros;

const NEVER_USED: usize = 0;
const VACATED: usize = 1;
/// How many dispatches are reaped in one turn of a queue's lock, which its producers may be waiting for.
const REAP_BATCH: usize = 64;

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// A producer on an unknown queue takes no lock, so only a grace period makes it safe to take one over.
    Dormant,
    /// Queues are adopted, and not yet taken over.
    Arming,
    Recording,
    /// Packets are still looked at, until the dispatches in flight have ended.
    Settling,
}

/// This is what the hooks need of one adopted queue. It is never freed, only reused, so that a producer that is late
/// out of its hook still finds valid memory.
pub struct Traced {
    /// This and `owners` are about the ring that the device reads.
    pub doorbell: Doorbell<Tracer>,
    pub owners: Owners,
    /// These are the owners of the slots that the program sees, if another tool intercepts the queue.
    pub proxy_owners: Owners,
    is_intercepted: AtomicBool,
}

#[derive(Default)]
struct TableEntry {
    number: usize,
    address: AtomicUsize,
    traced: OnceLock<Box<Traced>>,
}

struct Live {
    queue: Queue,
    place: &'static TableEntry,
    traced: &'static Traced,
    /// What is needed to time the queue, or else why it is not traced, if that is worth saying.
    timing: Result<(QueueCreated, Arc<Results>), Option<UntracedReason>>,
    /// Everyone who asks a GPU for a cooperative queue gets the same one.
    references: u32,
}

/// This holds all the queues that the agent has adopted.
pub struct Queues {
    /// A hash table by the queue's address.
    places: Box<[TableEntry; PLACES]>,
    /// The lock is held throughout a poll, so that no thread returns from its own while another still has results in hand.
    live: Mutex<Vec<Live>>,
    /// A [`Mode`]. It changes under the lock on `live`.
    mode: AtomicU8,
    /// Some queue's producers go without a lock, so no further queue can be adopted.
    has_overflowed: AtomicBool,
    /// The recording wants its probe to see every doorbell.
    rings_through_runtime: AtomicBool,
}

impl Queues {
    pub fn new() -> Self {
        let places: Box<[_]> = (0..PLACES)
            .map(|number| TableEntry {
                number,
                ..TableEntry::default()
            })
            .collect();
        Self {
            places: places.try_into().ok().expect("there are so many"),
            live: Mutex::default(),
            mode: AtomicU8::new(Mode::Dormant as u8),
            has_overflowed: AtomicBool::new(false),
            rings_through_runtime: AtomicBool::new(false),
        }
    }

    /// It holds for the queues that are taken over from now on.
    pub fn ring_through_runtime(&self, is_wanted: bool) {
        self.rings_through_runtime.store(is_wanted, Relaxed);
    }

    fn is(&self, mode: Mode) -> bool {
        // SeqCst: pairs with the store in `enter`.
        self.mode.load(SeqCst) == mode as u8
    }

    pub fn is_recording(&self) -> bool {
        self.is(Mode::Recording)
    }

    pub fn is_dormant(&self) -> bool {
        self.is(Mode::Dormant)
    }

    /// Each queue has a page or more to itself.
    fn places_for(&self, queue: Queue) -> impl Iterator<Item = &TableEntry> {
        (0..PLACES).map(move |step| &self.places[((queue.address() >> 12) + step) % PLACES])
    }

    pub fn find(&self, queue: Queue) -> Option<&Traced> {
        for place in self.places_for(queue) {
            // Acquire: pairs with the store in `adopt`.
            match place.address.load(Acquire) {
                NEVER_USED => break,
                address if address == queue.address() => {
                    return place.traced.get().map(Box::as_ref);
                }
                _ => {}
            }
        }
        None
    }

    /// Like [`Self::find`], for what may be a counted queue's handle. Also returns the queue that it stands for.
    #[inline(always)]
    pub fn find_by_handle(&self, handle: Queue) -> Option<(Queue, &Traced)> {
        if let Some(traced) = self.find(handle) {
            return Some((handle, traced));
        }
        std::hint::cold_path();
        let queue = handle.behind_handle();
        Some((queue, self.find(queue)?))
    }

    /// Takes on a queue that the caller is using, or has just had `created_on` a GPU.
    #[cold]
    pub fn adopt(
        &'static self,
        agent: &'static Agent,
        queue: Queue,
        created_on: Option<Gpu>,
    ) -> Option<&'static Traced> {
        if self.is_dormant() && created_on.is_none() {
            return None;
        }
        let mut live = lock(&self.live);
        if let Some(known) = live.iter_mut().find(|live| live.queue == queue) {
            known.references += u32::from(created_on.is_some());
            return Some(known.traced);
        }
        if !(self.is(Mode::Arming) || self.is_recording()) || self.has_overflowed.load(Relaxed) {
            return None;
        }
        let Some(place) = self
            .places_for(queue)
            .find(|place| place.address.load(Relaxed) <= VACATED)
        else {
            self.has_overflowed.store(true, Relaxed);
            agent.measuring.lose_control();
            agent.link.send(
                &HandedBack {
                    queue: queue.id(),
                    reason: UntracedReason::NoResources as u64,
                },
                &[],
            );
            return None;
        };
        let new = || Traced {
            doorbell: Doorbell::default(),
            owners: Owners::new(),
            proxy_owners: Owners::new(),
            is_intercepted: false.into(),
        };
        let traced = &**place.traced.get_or_init(|| Box::new(new()));
        let timing = if queue.runs_kernels() {
            if created_on.is_none() {
                crash::listen_to_older_queue(queue);
            }
            traced.equip(agent, queue, created_on).map_err(Some)
        } else {
            Err(None)
        };
        let adopted = Live {
            queue,
            place,
            traced,
            timing,
            references: 1,
        };
        let capacity = |live: &Live| {
            live.timing
                .as_ref()
                .map_or(0, |(created, _)| InFlight::capacity(created.slots))
        };
        agent
            .watches
            .make_room(live.iter().chain([&adopted]).map(capacity).sum());
        if self.is_recording() {
            adopted.start(agent);
        }
        // Release: pairs with the load in `find`.
        place.address.store(queue.address(), Release);
        live.push(adopted);
        Some(traced)
    }

    /// Lets go of a queue that is about to be destroyed. What is left must be closed once it has been.
    pub fn release(&self, agent: &Agent, queue: Queue) -> Option<InFlight> {
        let mut live = lock(&self.live);
        let position = live.iter().position(|live| live.queue == queue)?;
        live[position].references -= 1;
        if live[position].references > 0 {
            return None;
        }
        live.swap_remove(position).detach(agent)
    }

    /// Goes dormant, and keeps nothing of the runtime's.
    pub fn release_all(&self, agent: &Agent) {
        let mut live = lock(&self.live);
        for in_flight in live.drain(..).filter_map(|live| live.detach(agent)) {
            in_flight.close(true);
        }
        self.mode.store(Mode::Dormant as u8, SeqCst);
    }

    /// Reports every dispatch that has ended. Returns whether any had, or any is left.
    pub fn poll_completions(&self) -> bool {
        let mut active = false;
        for Live { traced, timing, .. } in lock(&self.live).iter() {
            if traced.is_intercepted() {
                intercept::forward_ended(traced);
            }
            let mut reap = |tracer: &mut Tracer| {
                active |= !tracer.in_flight.is_empty();
                tracer.abandon_missed_loan();
                tracer.in_flight.reap(REAP_BATCH)
            };
            while traced.doorbell.with_device(&mut reap) == Some(REAP_BATCH) {}
            traced.doorbell.count_unseen();
            if let Ok((_, results)) = timing {
                results.send_clock();
            }
        }
        active
    }

    pub fn all(&self) -> Vec<&'static Traced> {
        lock(&self.live).iter().map(|live| live.traced).collect()
    }

    /// Tells whoever diagnoses the process what its rings do not show.
    pub fn publish_states(&self, agent: &Agent) {
        let is_dormant = self.is_dormant();
        for live in lock(&self.live).iter() {
            let mut state = live.traced.state();
            if is_dormant {
                state.flags = 0;
            }
            agent.link.set_queue_state(live.place.number, state);
        }
    }

    /// Returns those queues of a GPU that can be timed.
    pub fn on(&self, gpu: Gpu) -> Vec<&'static Traced> {
        let is_its = |live: &&Live| {
            live.timing
                .as_ref()
                .is_ok_and(|(_, results)| results.gpu == gpu)
        };
        lock(&self.live)
            .iter()
            .filter(is_its)
            .map(|live| live.traced)
            .collect()
    }

    /// Called before the driver may remap the queues, which starts packets that still wait for a first doorbell.
    pub fn prepare_exposed(&self) {
        for live in lock(&self.live).iter() {
            live.traced.doorbell.prepare_exposed();
        }
    }

    pub fn nudge(&self) {
        for live in lock(&self.live).iter() {
            live.traced.doorbell.nudge();
        }
    }

    pub fn arm(&self) {
        self.enter(Mode::Arming, |_| {});
    }

    /// This may be called only after a grace period since [`Self::arm`], or before there is any queue.
    pub fn record(&self, agent: &'static Agent) {
        self.enter(Mode::Recording, |live| live.start(agent));
    }

    /// Records no further dispatch, while those in flight are still followed.
    pub fn stop_recording(&self) {
        self.enter(Mode::Settling, |live| {
            _ = live
                .traced
                .doorbell
                .with_device(|tracer| tracer.is_recording = false)
        });
    }

    /// Hands every queue back to the runtime. With a `reason`, none is ever taken over again.
    pub fn hand_back(&self, reason: Option<UntracedReason>) {
        self.enter(Mode::Dormant, |Live { traced, .. }| {
            traced.doorbell.hand_back();
            traced.doorbell.with_device(|tracer| {
                tracer.gate = None;
                if let Some(reason) = reason {
                    tracer.handed_back(reason);
                }
            });
        });
    }

    fn enter(&self, mode: Mode, switch: impl Fn(&Live)) {
        let live = lock(&self.live);
        for queue in live.iter() {
            switch(queue);
        }
        // SeqCst: pairs with the load in `is`, and comes before the grace period begins.
        self.mode.store(mode as u8, SeqCst);
    }
}

impl Traced {
    /// Gives the doorbell all that it needs to time a queue.
    fn equip(
        &'static self,
        agent: &'static Agent,
        queue: Queue,
        gpu: Option<Gpu>,
    ) -> Result<(QueueCreated, Arc<Results>), UntracedReason> {
        let interception = if queue.is_hardware() {
            None
        } else {
            Some(queue.interception().ok_or(UntracedReason::NotHardware)?)
        };
        let proxy = queue;
        let queue = interception
            .as_ref()
            .map_or(queue, |interception| interception.hardware);
        let gpu = gpu
            .or_else(|| queue.gpu())
            .filter(|_| queue.enable_profiling())
            .ok_or(UntracedReason::NoResources)?;
        let results = Arc::new(Results::new(queue.id(), gpu, &agent.link));
        let in_flight = InFlight::new(queue.slots(), results.clone(), &agent.watches)
            .ok_or(UntracedReason::NoResources)?;
        self.doorbell.attach(Tracer {
            agent,
            queue,
            register: None,
            gpu,
            owners: &self.owners,
            described: Described::new(),
            in_flight,
            gate: None,
            is_special: queue.is_cooperative(),
            last_over_advance: 0,
            is_recording: false,
            untraced: None,
            exposed: 0,
            last_unseen: FromZeros::new_zeroed(),
        });
        self.is_intercepted.store(interception.is_some(), Relaxed);
        if let Some(interception) = &interception {
            intercept::join(proxy, interception, self);
        }
        Ok((
            QueueCreated {
                queue: queue.id(),
                slots: queue.slots(),
                gpu: gpu.address(),
                skips_probe: 0,
            },
            results,
        ))
    }

    fn state(&self) -> QueueState {
        let ended = self.doorbell.with_device(|tracer| tracer.in_flight.ended);
        let mut flags = 0;
        if self.with_gate(|gate, in_flight| gate.waits_for_measurement(in_flight)) == Some(true) {
            flags |= QueueState::HELD;
        }
        // The doorbells of a queue that another tool intercepts do not come here.
        if !self.is_intercepted() && self.doorbell.was_never_rung() {
            flags |= QueueState::NEVER_RUNG;
        }
        QueueState {
            ended: ended.unwrap_or(0),
            flags,
        }
    }

    pub fn with_gate<R>(&self, action: impl FnOnce(&mut Gate, &mut InFlight) -> R) -> Option<R> {
        self.doorbell
            .with_device(|tracer| Some(action(tracer.gate.as_mut()?, &mut tracer.in_flight)))?
    }

    #[inline(always)]
    pub fn is_intercepted(&self) -> bool {
        self.is_intercepted.load(Relaxed)
    }
}

impl Live {
    /// Introduces the queue to a new recording, and takes it over.
    fn start(&self, agent: &'static Agent) {
        let link = &agent.link;
        let doorbell = &self.traced.doorbell;
        let register = DoorbellRegister::of(self.queue)
            .filter(|_| !agent.queues.rings_through_runtime.load(Relaxed));
        let introduce = |created: &QueueCreated| {
            let created = QueueCreated {
                skips_probe: register.is_some().into(),
                ..*created
            };
            link.send(&created, &[])
        };
        let reason = match &self.timing {
            Ok((created, _)) if introduce(created) => {
                doorbell.with_device(|tracer| tracer.untraced).flatten()
            }
            Ok(_) => Some(UntracedReason::NoResources),
            Err(None) => return,
            Err(reason) => *reason,
        };
        if let Some(reason) = reason {
            agent.measuring.lose_control();
            link.send(
                &HandedBack {
                    queue: self.queue.id(),
                    reason: reason as u64,
                },
                &[],
            );
            if reason == UntracedReason::Bypassed {
                doorbell.pass_through();
            }
            return;
        }
        let Some((queue, gpu)) = doorbell.with_device(|tracer| (tracer.queue, tracer.gpu)) else {
            return;
        };
        agent.sampling.queue_adopted(agent, queue, gpu);
        let detours = agent.detour_check.detours(agent, gpu);
        doorbell.with_device(|tracer| {
            tracer.is_special |= detours.cu_masks;
            tracer.register = register;
            tracer.in_flight.rearm();
            tracer.is_recording = true;
        });
        let is_intercepted = self.traced.is_intercepted();
        // Several proxies may write into the one cooperative queue, so the agent cannot be its only producer.
        if is_intercepted && self.queue.is_cooperative() {
            if agent.measuring.is_on() {
                link.remark(&format!(
                    "has a cooperative queue, {}, that another tool intercepts, so its kernels go unmeasured",
                    self.queue.id()
                ));
            }
            return;
        }
        let Some((address, has_gate)) = doorbell.with_device(|tracer| {
            tracer.gate = agent.measuring.gate(tracer.gpu);
            (tracer.queue.address() as u64, tracer.gate.is_some())
        }) else {
            return;
        };
        let indices = std::ptr::from_ref(doorbell) as u64;
        link.set_queue_state(self.place.number, QueueState::new_zeroed());
        link.list_queue(self.place.number, TracedQueue { address, indices });
        match (is_intercepted, has_gate) {
            (true, true) => intercept::take_over_if_unused(self.traced),
            (true, false) => {}
            // A gate cannot hold an exposed kernel: the device could run it as well as the agent.
            (false, true) if !detours.doorbells => doorbell.take_over(),
            (false, _) => doorbell.take_over_at_doorbell(),
        }
    }

    fn detach(self, agent: &Agent) -> Option<InFlight> {
        intercept::leave(self.traced);
        let tracer = self.traced.doorbell.detach();
        self.traced.is_intercepted.store(false, Relaxed);
        // Release: pairs with the load in `find`, whose caller goes on to the real write index.
        self.place.address.store(VACATED, Release);
        agent.link.list_queue(
            self.place.number,
            TracedQueue {
                address: 0,
                indices: 0,
            },
        );
        Some(tracer?.in_flight)
    }
}
