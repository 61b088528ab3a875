//! The functions that take the place of the runtime's own. Each ends by doing what the program asked.

mod batch_copy;
mod clock;
mod code;
mod copy;
pub mod detours;
mod index;
pub mod intercept;
mod life;
mod memory;
mod opaque;
mod signal;
mod signal_creation;
mod wait;

pub use clock::install as correct_clock;
pub use life::{watch_new_queues, watch_shut_down};

use crate::hsa::Tables;

/// Installs all the hooks that a recording needs. [`Tables::restore`] leaves only those that no launch calls.
pub fn install(tables: &mut Tables) {
    tables.save_originals();
    life::watch_queues(tables);
    code::install(tables);
    copy::install(tables);
    batch_copy::install(tables);
    memory::install(tables);
    opaque::install(tables);
    index::install(tables);
    signal::install(tables);
    signal_creation::install(tables);
    wait::install(tables);
}
