//! Reads HIP's interprocess events. Each is a page of a file in `/dev/shm`, with a ring of words. A record sets the
//! next word, and queues a write that clears it.

use gpu_trace_model::waits::{InterprocessEvent, Owner, SharedPlace};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::shared_place;
use crate::{
    inspect::discover::{file_name, is_writable},
    outside::Memory,
};

const RECORDS: usize = 32;
const MAX_EVENTS: usize = 4096;
/// HIP's object for an event has the address of its page within this many bytes.
const OBJECT_BYTES: u64 = 512;

/// This is HIP's `ihipIpcEventShmem_t`.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Shared {
    users: i32,
    device: i32,
    /// The pid of the process that made the event, in that process's namespace.
    creator: u32,
    /// The number of the last record, which is -1 before the first.
    last_record: i32,
    next_record: i32,
    words: [u32; RECORDS],
}

const _: () = assert!(size_of::<Shared>() == 148);

/// This is the page of an event that has a record outstanding.
pub struct EventPage {
    pub address: u64,
    place: SharedPlace,
    shared: Shared,
}

pub fn pending(memory: &Memory) -> impl Iterator<Item = EventPage> {
    let maps = memory.maps().iter().filter(|map| {
        map.offset == 0
            && is_writable(map)
            && file_name(map).is_some_and(|name| name.starts_with("hip_"))
    });
    maps.take(MAX_EVENTS).filter_map(|map| {
        let address = map.address.0;
        let place = shared_place(memory, address)?;
        let shared: Shared = memory.get(address).ok()?;
        let is_pending = shared.words.iter().max() == Some(&1)
            && (0..shared.next_record).contains(&shared.last_record);
        is_pending.then_some(EventPage {
            address,
            place,
            shared,
        })
    })
}

impl EventPage {
    /// The words that are set, that of the oldest record first.
    fn set_words(&self) -> impl Iterator<Item = usize> {
        let oldest = self.shared.last_record as usize + 1;
        (oldest..oldest + RECORDS)
            .map(|record| record % RECORDS)
            .filter(|&word| self.shared.words[word] != 0)
    }

    /// How many of its records have completed.
    pub fn completed(&self) -> u64 {
        (self.shared.last_record as u64 + 1).saturating_sub(self.set_words().count() as u64)
    }

    pub fn describe(&self, still_ms: u64) -> InterprocessEvent {
        let offset = |word| (std::mem::offset_of!(Shared, words) + 4 * word) as u64;
        InterprocessEvent {
            address: self.address,
            place: self.place,
            pending_offsets: self.set_words().map(offset).collect(),
            still_ms,
            is_own: false,
            peer: Owner::Unknown {
                id: self.shared.creator,
            },
        }
    }
}

/// The event that a thread naps for in HIP. `words` are those of its stack, which lead to HIP's object for the event.
pub fn awaited_event(memory: &Memory, events: &[InterprocessEvent], words: &[u64]) -> Option<u64> {
    if let [only] = events {
        return Some(only.address);
    }
    let is_event = |word: &u64| events.iter().any(|event| event.address == *word);
    let in_object = |&word: &u64| {
        if memory.may_be_on_gpu(word, OBJECT_BYTES) {
            return None;
        }
        let object = memory.bytes(word, OBJECT_BYTES).ok()?;
        let fields = object.as_chunks().0.iter().copied();
        fields.map(u64::from_le_bytes).find(is_event)
    };
    let on_stack = words.iter().copied().find(is_event);
    on_stack.or_else(|| words.iter().find_map(in_object))
}
