//! The memory that an agent shares with the collector: a control block, a table of queues, and the record ring.
//!
//! The agent makes it as a sealed memfd and sends it to the socket that [`SOCKET_VARIABLE`] names. The
//! collector locks the file, sets [`Link::wishes`] and closes the connection. It holds the lock for as long
//! as it records, so the agent notices its death.

use crate::ring::{COUNTER_WORDS, Ring};
pub use crate::shadow::{Indices, MAX_QUEUES, SHADOW_OFF, TracedQueue};
use core::sync::atomic::AtomicU64;

pub const SOCKET_VARIABLE: &str = "GPU_TRACE_SOCKET";

/// Sent along with the memfd. Anything else says why the agent cannot trace this process.
pub const GREETING: &[u8] = b"gpu-trace link 1";

const CONTROL_WORDS: usize = 8;
/// 64 MiB: half a million dispatches. Pages cost nothing until they are first written.
const RING_WORDS: usize = 1 << 23;
const QUEUE_WORDS: usize = MAX_QUEUES * size_of::<TracedQueue>() / 8;
pub const WORDS: usize = CONTROL_WORDS + QUEUE_WORDS + COUNTER_WORDS + RING_WORDS;

/// In bytes: where [`MAX_QUEUES`] of [`TracedQueue`] are, in no order. They let a hang be diagnosed as if there were
/// no agent.
pub const QUEUES_OFFSET: u64 = 8 * CONTROL_WORDS as u64;

/// The collector holds the lock.
pub const RECORD: u64 = 1;
/// No probe sees the process's signal waits, so the agent should record them.
pub const RECORD_WAITS: u64 = 2;

#[derive(Clone, Copy)]
pub struct Link<'a> {
    pub wishes: &'a AtomicU64,
    pub queues: &'a [[AtomicU64; 2]],
    pub ring: Ring<'a>,
}

impl<'a> Link<'a> {
    pub fn new(memory: &'a [AtomicU64; WORDS]) -> Self {
        let (queues, ring) = memory[CONTROL_WORDS..].split_at(QUEUE_WORDS);
        let ring = Ring::new(ring).expect("the size is a power of two");
        Self { wishes: &memory[0], queues: queues.as_chunks().0, ring }
    }
}
