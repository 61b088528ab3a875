//! A process's events, on which its threads sleep until the GPU has news.

use std::collections::BTreeMap;

use nix::errno::Errno;

use super::abi::EventData;

pub const KIND_SIGNAL: u32 = 0;
pub const KIND_HARDWARE_EXCEPTION: u32 = 3;
const KIND_DEBUG: u32 = 5;
pub const KIND_MEMORY: u32 = 8;
/// Only this many have a mailbox. Number 0 is reserved.
const SIGNAL_LIMIT: u32 = 4096;

struct Event {
    kind: u32,
    auto_reset: bool,
    signaled: bool,
    /// Counts how often it was set, from 1.
    age: u64,
    waiters: u32,
    exception: [u64; 4],
}

#[derive(Default)]
pub struct Events(BTreeMap<u32, Event>);

/// One thread's wait. It must be ended with [`Events::end_wait`].
pub struct Wait {
    /// Each entry of the caller's list, and the age at which its event has not fired.
    entries: Vec<(EventData, u64)>,
    for_all: bool,
}

impl Events {
    pub fn has_mailbox(kind: u32) -> bool {
        matches!(kind, KIND_SIGNAL | KIND_DEBUG)
    }

    pub fn create(&mut self, kind: u32, auto_reset: bool) -> Result<u32, Errno> {
        let mut ids = if Self::has_mailbox(kind) {
            1..SIGNAL_LIMIT
        } else {
            1 << 30..u32::MAX
        };
        let mut used = self.0.range(ids.clone()).map(|(&id, _)| id);
        let id = ids
            .find(|&id| used.next() != Some(id))
            .ok_or(Errno::ENOSPC)?;
        self.0.insert(
            id,
            Event {
                kind,
                auto_reset,
                signaled: false,
                age: 1,
                waiters: 0,
                exception: [0; 4],
            },
        );
        Ok(id)
    }

    pub fn destroy(&mut self, id: u32) -> Result<(), Errno> {
        self.0.remove(&id).map(drop).ok_or(Errno::EINVAL)
    }

    pub fn set(&mut self, id: u32) -> Result<(), Errno> {
        self.0.get_mut(&id).map(Event::set).ok_or(Errno::EINVAL)
    }

    pub fn reset(&mut self, id: u32) -> Result<(), Errno> {
        self.0
            .get_mut(&id)
            .map(|event| event.signaled = false)
            .ok_or(Errno::EINVAL)
    }

    pub fn has_sleeper(&self, id: u32) -> bool {
        self.0.get(&id).is_some_and(|event| event.waiters > 0)
    }

    /// An interrupt for an event that has gone is dropped.
    pub fn interrupt(&mut self, id: u32) {
        self.0.get_mut(&id).map(Event::set);
    }

    /// A kernel's interrupt carries only part of the number. A needless wake-up does no harm.
    pub fn interrupt_by_low_byte(&mut self, low_byte: u8) {
        for id in (u32::from(low_byte)..SIGNAL_LIMIT).step_by(256) {
            self.interrupt(id);
        }
    }

    /// Sets every event of `kind`.
    pub fn raise(&mut self, kind: u32, exception: [u64; 4]) {
        for event in self.0.values_mut().filter(|event| event.kind == kind) {
            event.exception = exception;
            event.set();
        }
    }

    pub fn begin_wait(&mut self, list: &[EventData], for_all: bool) -> Result<Wait, Errno> {
        if !list
            .iter()
            .all(|entry| self.0.contains_key(&entry.event_id))
        {
            return Err(Errno::EINVAL);
        }
        let entries = list.iter().filter_map(|&entry| {
            let event = self.0.get_mut(&entry.event_id)?;
            let missed = event.kind == KIND_SIGNAL && ![0, event.age].contains(&entry.data[0]);
            let quiet_age = if event.signaled || missed {
                0
            } else {
                event.age
            };
            event.signaled &= !event.auto_reset;
            event.waiters += 1;
            Some((entry, quiet_age))
        });
        Ok(Wait {
            entries: entries.collect(),
            for_all,
        })
    }

    /// Fails if one of its events was destroyed.
    pub fn is_over(&self, wait: &Wait) -> Result<bool, Errno> {
        let mut fired = 0;
        for (entry, quiet_age) in &wait.entries {
            fired += usize::from(self.0.get(&entry.event_id).ok_or(Errno::EIO)?.age != *quiet_age);
        }
        Ok(if wait.for_all {
            fired == wait.entries.len()
        } else {
            fired > 0
        })
    }

    /// Returns the list with news of the events that fired. If the wait is not `over`, they stay set for the next.
    pub fn end_wait(&mut self, wait: Wait, over: bool) -> Vec<EventData> {
        let end = |(mut entry, quiet_age): (EventData, u64)| {
            let Some(event) = self.0.get_mut(&entry.event_id) else {
                return entry;
            };
            event.waiters = event.waiters.saturating_sub(1);
            if event.age != quiet_age {
                event.signaled |= !over;
                match event.kind {
                    KIND_SIGNAL if entry.data[0] != 0 => entry.data[0] = event.age,
                    KIND_MEMORY | KIND_HARDWARE_EXCEPTION => entry.data = event.exception,
                    _ => {}
                }
            }
            entry
        };
        wait.entries.into_iter().map(end).collect()
    }
}

impl Event {
    fn set(&mut self) {
        self.signaled = !self.auto_reset || self.waiters == 0;
        self.age += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wait(events: &mut Events, ids: &[u32], age: u64, for_all: bool) -> Wait {
        let entry = |&event_id| EventData {
            event_id,
            data: [age, 0, 0, 0],
            ..Default::default()
        };
        events
            .begin_wait(&ids.iter().map(entry).collect::<Vec<_>>(), for_all)
            .unwrap()
    }

    #[test]
    fn auto_reset_event_serves_one_late_waiter_and_all_who_know_its_age() {
        let mut events = Events::default();
        let id = events.create(KIND_SIGNAL, true).unwrap();
        events.set(id).unwrap();
        let waits = [0, 0, 1, 2].map(|age| wait(&mut events, &[id], age, false));
        assert_eq!(
            waits.each_ref().map(|wait| events.is_over(wait).unwrap()),
            [true, false, true, false]
        );
        let [_, _, aged, _] = waits;
        assert_eq!(events.end_wait(aged, true)[0].data[0], 2);
    }

    #[test]
    fn interrupted_wait_loses_no_event() {
        let mut events = Events::default();
        let ids = [(); 2].map(|()| events.create(KIND_SIGNAL, true).unwrap());
        let first = wait(&mut events, &ids, 0, true);
        events.set(ids[0]).unwrap();
        assert_eq!(events.is_over(&first), Ok(false));
        events.end_wait(first, false);

        let second = wait(&mut events, &ids, 0, true);
        events.set(ids[1]).unwrap();
        assert_eq!(events.is_over(&second), Ok(true));
    }

    #[test]
    fn destroyed_event_fails_its_waiter_and_frees_its_number() {
        let mut events = Events::default();
        let ids: Vec<_> = std::iter::from_fn(|| events.create(KIND_SIGNAL, true).ok()).collect();
        assert_eq!(ids, (1..SIGNAL_LIMIT).collect::<Vec<_>>());
        let waiter = wait(&mut events, &[7], 0, false);
        events.destroy(7).unwrap();
        assert_eq!(events.is_over(&waiter), Err(Errno::EIO));
        assert_eq!(events.create(KIND_SIGNAL, true), Ok(7));
    }
}
