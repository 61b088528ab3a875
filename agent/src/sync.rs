//! Locks and atomics. `tests/model.rs` puts loom's in their place.

pub use std::sync::{Mutex, atomic::AtomicU64};
use std::sync::{MutexGuard, PoisonError};

/// After a panic the agent still needs its locks, to hand the queues back.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
