//! The monitor watches this very process, in which a queue is laid out by hand.

use std::{
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    thread::sleep,
    time::{Duration, Instant},
};

use gpu_trace_common::aql;
use gpu_trace_diagnose::{Certainty, Kind, Rules};
use gpu_trace_model::evidence::OverAdvance;
use gpu_trace_process::select::Member;

use super::{Ending, Event, Hint, Incident, Monitor, MonitorOptions};

const STALL: Duration = Duration::from_millis(40);
/// Where its parts are, in words. It starts at no page, so that only a hint leads to it.
const QUEUE: usize = 8;
const WRITE_INDEX: usize = QUEUE + 7;
const READ_INDEX: usize = QUEUE + 16;
const DOORBELL: usize = 64;
const RING: usize = 128;
const SLOTS: u64 = 16;

#[repr(align(4096))]
struct Words([AtomicU64; 512]);

struct Rig {
    words: Box<Words>,
    monitor: Monitor,
}

impl Rig {
    fn new() -> Self {
        let options = MonitorOptions {
            stall: STALL,
            may_pause: false,
            rules: Rules::default(),
        };
        let words = Box::new(Words([const { AtomicU64::new(0) }; 512]));
        let mut rig = Self {
            words,
            monitor: Monitor::new(options),
        };
        let header = [
            (QUEUE + 1, rig.address(RING)),
            (QUEUE + 2, rig.address(DOORBELL)),
            (QUEUE + 3, SLOTS),
        ];
        let doorbell = [(DOORBELL, u64::MAX), (DOORBELL + 6, rig.address(QUEUE))];
        for (word, value) in header.into_iter().chain(doorbell) {
            rig.set(word, value);
        }
        rig.monitor.add(Member::of(std::process::id()).unwrap());
        rig.hint(Hint::ComputeQueue {
            address: rig.address(QUEUE),
        });
        rig
    }

    fn address(&self, word: usize) -> u64 {
        self.words.0[word].as_ptr() as u64
    }

    fn set(&self, word: usize, value: u64) {
        self.words.0[word].store(value, SeqCst);
    }

    fn hint(&mut self, hint: Hint) {
        self.monitor.hint(std::process::id(), hint);
    }

    fn submit(&self, index: u64) {
        let slot = RING + 8 * (index % SLOTS) as usize;
        self.set(slot + 4, 0x1000);
        self.set(slot, 0x102);
        self.set(WRITE_INDEX, index + 1);
    }

    fn next(&mut self) -> Event {
        let deadline = Instant::now() + Duration::from_secs(120);
        loop {
            let mut events = self.monitor.poll();
            assert!(events.len() < 2 && Instant::now() < deadline);
            match events.pop() {
                Some(event) => return event,
                None => sleep(STALL / 8),
            }
        }
    }

    fn begins(&mut self) -> Incident {
        let Event::Began(incident) = self.next() else {
            panic!("an incident ended instead")
        };
        *incident
    }

    fn ends(&mut self) -> (u64, Ending) {
        let Event::Ended { id, how, .. } = self.next() else {
            panic!("an incident began instead")
        };
        (id, how)
    }

    fn stays_silent(&mut self) {
        for _ in 0..20 {
            assert!(self.monitor.poll().is_empty());
            sleep(STALL / 4);
        }
    }
}

#[test]
fn each_stall_begins_once_and_ends_once() {
    let mut rig = Rig::new();
    rig.stays_silent();
    rig.submit(0);
    let incident = rig.begins();
    assert_eq!(
        (incident.id, incident.verdict.findings[0].kind),
        (1, Kind::KernelNotFinishing)
    );
    // More work behind it is no recovery.
    rig.submit(1);
    rig.stays_silent();
    rig.set(READ_INDEX, 2);
    assert_eq!(rig.ends(), (1, Ending::Recovered));
    rig.stays_silent();

    rig.submit(2);
    assert_eq!(rig.begins().id, 2);
    rig.monitor.watched.clear();
    assert_eq!(rig.ends(), (2, Ending::Gone));
}

#[test]
fn a_doorbell_that_was_seen_proves_that_it_fell_short() {
    let mut rig = Rig::new();
    rig.set(READ_INDEX, 1);
    for index in 0..3 {
        rig.submit(index);
    }
    rig.hint(Hint::Doorbell {
        queue: rig.address(QUEUE),
        value: 0,
    });
    let finding = &rig.begins().verdict.findings[0];
    assert_eq!(
        (finding.kind, finding.certainty),
        (Kind::DoorbellShort, Certainty::Proven)
    );
}

#[test]
fn an_over_advance_and_the_stall_that_follows_are_one_incident() {
    let mut rig = Rig::new();
    rig.submit(0);
    let seen = OverAdvance {
        queue: rig.address(QUEUE),
        doorbell: 5,
        write_index: 1,
        ..OverAdvance::default()
    };
    rig.hint(Hint::OverAdvance(seen.clone()));
    assert_eq!(
        rig.begins().verdict.findings[0].kind,
        Kind::DoorbellOverAdvance
    );
    rig.hint(Hint::OverAdvance(seen));
    rig.stays_silent();
    rig.set(READ_INDEX, 1);
    assert_eq!(rig.ends(), (1, Ending::Recovered));
    rig.stays_silent();
}

#[test]
fn a_symptom_is_blamed_on_an_over_advance_that_had_seemed_harmless() {
    let mut rig = Rig::new();
    rig.hint(Hint::OverAdvance(OverAdvance {
        queue: rig.address(QUEUE),
        doorbell: 5,
        ..OverAdvance::default()
    }));
    rig.begins();
    assert_eq!(rig.ends(), (1, Ending::Recovered));
    rig.set(RING, aql::INVALID.into());
    rig.submit(1);
    let kinds: Vec<_> = rig
        .begins()
        .verdict
        .findings
        .iter()
        .map(|finding| finding.kind)
        .collect();
    assert_eq!(kinds, [Kind::DoorbellOverAdvance, Kind::SlotNeverPublished]);
}
