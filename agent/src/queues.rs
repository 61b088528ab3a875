//! The traced queues: finding one without a lock, and their beginnings and ends.

use crate::{
    agent::Agent,
    doorbell::Doorbell,
    hsa::{Gpu, Queue},
    kernels::Described,
    os::lock,
    owners::Owners,
    timing::{InFlight, Results},
    tracer::Tracer,
};
use gpu_trace_common::{
    link::{MAX_QUEUES as PLACES, TracedQueue},
    record::{Doubt, QueueCreated},
};
use std::sync::{
    Arc, Mutex, OnceLock,
    atomic::{
        AtomicUsize,
        Ordering::{Acquire, Relaxed, Release},
    },
};

const NEVER_USED: usize = 0;
const VACATED: usize = 1;
/// How many dispatches are reaped in one turn of a queue's lock, which its producers may be waiting for.
const REAP_BATCH: usize = 64;

/// Never freed, only reused, so that a producer that is late out of its hook still finds valid memory.
pub struct Traced {
    pub doorbell: Doorbell<Tracer>,
    pub owners: Owners,
}

#[derive(Default)]
struct Place {
    number: usize,
    address: AtomicUsize,
    traced: OnceLock<Box<Traced>>,
}

struct Live {
    queue: Queue,
    place: &'static Place,
    traced: &'static Traced,
    results: Arc<Results>,
    /// Everyone who asks a GPU for a cooperative queue gets the same one.
    references: u32,
    capacity: usize,
}

pub struct Queues {
    /// A hash table by the queue's address.
    places: Box<[Place]>,
    /// Held throughout a harvest, so that no thread returns from its own while another still has results in hand.
    live: Mutex<Vec<Live>>,
}

impl Queues {
    pub fn new() -> Self {
        Self {
            places: (0..PLACES).map(|number| Place { number, ..Place::default() }).collect(),
            live: Mutex::default(),
        }
    }

    /// Each queue has a page or more to itself.
    fn places_for(&self, queue: Queue) -> impl Iterator<Item = &Place> {
        (0..PLACES).map(move |step| &self.places[((queue.address() >> 12) + step) % PLACES])
    }

    pub fn find(&self, queue: Queue) -> Option<&Traced> {
        for place in self.places_for(queue) {
            // Acquire: pairs with the store in `adopt`.
            match place.address.load(Acquire) {
                NEVER_USED => break,
                address if address == queue.address() => return place.traced.get().map(Box::as_ref),
                _ => {}
            }
        }
        None
    }

    /// Starts to trace a queue that has just been created.
    pub fn adopt(&'static self, agent: &'static Agent, queue: Queue, gpu: Gpu) -> Result<(), Doubt> {
        if !queue.is_hardware() {
            return Err(Doubt::NotHardware);
        }
        let results = Arc::new(Results::new(queue.id(), gpu, &agent.link));
        let in_flight = InFlight::new(queue.slots(), results.clone(), &agent.watches).ok_or(Doubt::NoResources)?;
        let mut live = lock(&self.live);
        if let Some(shared) = live.iter_mut().find(|live| live.queue == queue) {
            shared.references += 1;
            in_flight.close();
            return Ok(());
        }
        let created = QueueCreated { queue: queue.id(), slots: queue.slots(), gpu: gpu.address() };
        let place = self.places_for(queue).find(|place| place.address.load(Relaxed) <= VACATED);
        let Some(place) = place.filter(|_| queue.enable_profiling() && agent.link.send(&created, &[])) else {
            in_flight.close();
            return Err(Doubt::NoResources);
        };
        let traced = place.traced.get_or_init(|| Box::new(Traced { doorbell: Doorbell::new(), owners: Owners::new() }));
        let (owners, described) = (&traced.owners, Described::new());
        traced.doorbell.attach(Tracer { agent, queue, owners, described, in_flight, last_over_advance: 0 });
        let (address, indices) = (queue.address() as u64, &raw const traced.doorbell as u64);
        agent.link.list_queue(place.number, TracedQueue { address, indices });
        // Release: pairs with the load in `find`.
        place.address.store(queue.address(), Release);
        live.push(Live { queue, place, traced, results, references: 1, capacity: InFlight::capacity(queue.slots()) });
        agent.watches.make_room(live.iter().map(|live| live.capacity).sum());
        Ok(())
    }

    /// Lets go of a queue that is about to be destroyed. What is left must be closed once it has been.
    pub fn release(&self, queue: Queue) -> Option<InFlight> {
        let mut live = lock(&self.live);
        let position = live.iter().position(|live| live.queue == queue)?;
        live[position].references -= 1;
        if live[position].references > 0 {
            return None;
        }
        live.swap_remove(position).detach()
    }

    pub fn release_all(&self) {
        lock(&self.live).drain(..).filter_map(Live::detach).for_each(InFlight::close);
    }

    /// Reports every dispatch that has ended. Returns whether any had, or any is left.
    pub fn harvest(&self) -> bool {
        let mut active = false;
        for Live { traced, results, .. } in lock(&self.live).iter() {
            let mut reap = |tracer: &mut Tracer| {
                active |= !tracer.in_flight.is_empty();
                tracer.in_flight.reap(REAP_BATCH)
            };
            while traced.doorbell.with_device(&mut reap) == Some(REAP_BATCH) {}
            results.send_clock();
        }
        active
    }

    pub fn nudge(&self) {
        lock(&self.live).iter().for_each(|live| live.traced.doorbell.nudge());
    }

    pub fn hand_back(&self, doubt: Doubt) {
        for Live { traced, .. } in lock(&self.live).iter().filter(|live| live.traced.doorbell.hand_back()) {
            traced.doorbell.with_device(|tracer| tracer.handed_back(doubt));
        }
    }
}

impl Live {
    fn detach(self) -> Option<InFlight> {
        let tracer = self.traced.doorbell.detach();
        // Release: pairs with the load in `find`, whose caller goes on to the real write index.
        self.place.address.store(VACATED, Release);
        let Tracer { agent, in_flight, .. } = tracer?;
        agent.link.list_queue(self.place.number, TracedQueue { address: 0, indices: 0 });
        Some(in_flight)
    }
}
