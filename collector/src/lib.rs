//! The collector behind the `gpu-trace` command. `docs/architecture.md` has the picture.

pub mod cli;
pub mod report;
pub mod rocpd;
pub mod row;
pub mod symbols;
pub mod target;
