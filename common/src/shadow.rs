//! The agent's shadow indices, as they are read from outside.

use crate::layouts;

/// Twice the driver's limit for a process.
pub const MAX_QUEUES: usize = 2048;

/// Set in [`Indices::shadow`] while producers use the real write index. The other bits then stay as they were: they
/// stand in for the real index until that has caught up.
pub const SHADOW_OFF: u64 = 1 << 63;

layouts! {
    /// This is an entry in the agent's table of the queues that it traces.
    pub struct TracedQueue: 16 {
        /// Of the `amd_queue_t`. 0 in an entry that is not in use.
        pub address: u64,
        /// The address, in the process, of its [`Indices`].
        pub indices: u64,
    }

    /// These are the indices that the agent keeps for a queue in place of the real ones.
    pub struct Indices: 16 {
        /// The write index that the program sees.
        pub shadow: u64,
        /// One more than the program's highest doorbell. 0 until it first rings.
        pub requested: u64,
    }
}
