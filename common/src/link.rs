//! The memory that an agent shares with the collector: a control block, then the record ring.
//!
//! The agent makes it as a sealed memfd and sends it to the socket that [`SOCKET_VARIABLE`] names. The
//! collector locks the file, sets [`Link::wishes`] and closes the connection. It holds the lock for as long
//! as it records, so the agent notices its death.

use crate::ring::{COUNTER_WORDS, Ring};
use core::sync::atomic::AtomicU64;

pub const SOCKET_VARIABLE: &str = "GPU_TRACE_SOCKET";

/// Sent along with the memfd. Anything else says why the agent cannot trace this process.
pub const GREETING: &[u8] = b"gpu-trace link 1";

const CONTROL_WORDS: usize = 8;
/// 64 MiB: half a million dispatches. Pages cost nothing until they are first written.
const RING_WORDS: usize = 1 << 23;
pub const WORDS: usize = CONTROL_WORDS + COUNTER_WORDS + RING_WORDS;

/// The collector holds the lock.
pub const RECORD: u64 = 1;
/// No probe sees the process's signal waits, so the agent should record them.
pub const RECORD_WAITS: u64 = 2;

#[derive(Clone, Copy)]
pub struct Link<'a> {
    pub wishes: &'a AtomicU64,
    pub ring: Ring<'a>,
}

impl<'a> Link<'a> {
    pub fn new(memory: &'a [AtomicU64; WORDS]) -> Self {
        Self { wishes: &memory[0], ring: Ring::new(&memory[CONTROL_WORDS..]).expect("the size is a power of two") }
    }
}
