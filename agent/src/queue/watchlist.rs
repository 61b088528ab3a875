//! The program's signals that work in flight will stamp, and what is known of that work.

use crate::{hsa::Signal, sync::lock};
use rustc_hash::FxHashMap;
use std::sync::{
    Mutex,
    atomic::{
        AtomicUsize,
        Ordering::{Acquire, Release},
    },
};

/// A watchlist maps each of the program's signals to the work in flight that will stamp it.
pub struct Watchlist<W> {
    /// The lock is held until a report has been sent, so that no thread learns of the work's end before that.
    watches: Mutex<FxHashMap<Signal, W>>,
    /// The number of watches is kept apart, so that a program with no such work never takes the lock.
    count: AtomicUsize,
}

impl<W> Default for Watchlist<W> {
    fn default() -> Self {
        Self {
            watches: Mutex::default(),
            count: AtomicUsize::new(0),
        }
    }
}

impl<W> Watchlist<W> {
    pub fn change<R>(&self, change: impl FnOnce(&mut FxHashMap<Signal, W>) -> R) -> R {
        let mut watches = lock(&self.watches);
        let result = change(&mut watches);
        // Release: pairs with the load in `change_if_any`.
        self.count.store(watches.len(), Release);
        result
    }

    pub fn change_if_any<R>(
        &self,
        change: impl FnOnce(&mut FxHashMap<Signal, W>) -> R,
    ) -> Option<R> {
        // Acquire: pairs with the store in `change`, so that 0 means that every report has been sent.
        (self.count.load(Acquire) != 0).then(|| self.change(change))
    }
}
