//! Reads the calls that waves make to the host, such as `printf`. A kernel that makes any is given its queue's buffer
//! as a hidden argument. A wave marks a packet of that buffer as ready, and spins until the host has cleared the mark.

use gpu_trace_model::{
    evidence::{Layer, Process, Thread, Wait},
    waits::{HostService, Hostcalls},
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{WaitInspector, values};
use crate::{inspect::signals, outside::Memory};

/// The buffer's address is so many words before the end of the arguments: in code objects from version 5, and before.
const WORDS_FROM_END: [usize; 2] = [22, 4];
const MAX_PACKETS: u64 = 1 << 16;
const READY: u32 = 1;

/// This is the start of ROCclr's `HostcallBuffer`, behind which come the headers and then the payloads.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Buffer {
    headers: u64,
    payloads: u64,
    doorbell: u64,
}

/// This is ROCclr's `PacketHeader`.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Header {
    next: u64,
    lanes: u64,
    service: u32,
    control: u32,
}

const _: () = assert!(size_of::<Buffer>() == 24 && size_of::<Header>() == 24);

pub fn unanswered(inspector: &WaitInspector, process: &Process) -> Vec<Hostcalls> {
    let mut found = Vec::new();
    // What is taken for a buffer may be a pointer of the program's, so none is followed without need.
    if !process.threads.iter().any(may_be_serving) {
        return found;
    }
    let memory = inspector.memory;
    for queue in &process.queues {
        let Some(ring) = inspector.ring(queue.address) else {
            continue;
        };
        for slot in queue.slots.iter().filter(|it| queue.may_have_reached(it)) {
            let arguments = values::arguments(memory, ring, slot).unwrap_or_default();
            let services = WORDS_FROM_END.iter().find_map(|distance| {
                ready_services(memory, arguments[arguments.len().checked_sub(*distance)?])
            });
            if let Some(services @ [first, ..]) = services.as_deref() {
                found.push(Hostcalls {
                    queue: queue.address,
                    index: slot.index,
                    unanswered: services.len() as u64,
                    service: *first,
                });
            }
        }
    }
    found
}

/// Whether HIP has started the thread, and it is not waiting for a signal, as it does between calls.
fn may_be_serving(thread: &Thread) -> bool {
    let mut layers = thread.frames.iter().map(|frame| frame.layer);
    layers.rfind(|&layer| layer != Layer::System) == Some(Layer::Hip)
        && !matches!(thread.wait, Some(Wait::Signal { .. }))
}

/// What each ready packet asks for, if there is a buffer at that address.
fn ready_services(memory: &Memory, address: u64) -> Option<Vec<HostService>> {
    let buffer: Buffer = memory.peek(address)?;
    let bytes = buffer.payloads.checked_sub(buffer.headers)?;
    let packets = bytes / size_of::<Header>() as u64;
    if buffer.headers.checked_sub(address)? > 128 || packets > MAX_PACKETS {
        return None;
    }
    signals::read(memory, buffer.doorbell)?;
    let headers = memory.bytes(buffer.headers, bytes).ok()?;
    let ready = headers
        .chunks_exact(size_of::<Header>())
        .filter_map(|bytes| Header::read_from_bytes(bytes).ok())
        .filter(|header| header.control & READY != 0 && header.lanes != 0);
    let service = |header: Header| match header.service {
        2 => HostService::Printf,
        3 => HostService::Malloc,
        _ => HostService::Other,
    };
    Some(ready.map(service).collect())
}
