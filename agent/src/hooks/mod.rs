//! The functions that take the place of the runtime's own. Each ends by doing what the program asked.

mod code;
mod queue;
mod signal;
mod wait;

use crate::hsa::Tables;

pub fn install(tables: &Tables) {
    code::install(tables);
    queue::install(tables);
    signal::install(tables);
    wait::install(tables);
}
