//! The collector behind the `gpu-trace` command. `docs/architecture.md` has the picture.

pub mod annotate;
pub mod cli;
pub mod counters;
pub mod diagnose;
pub mod diff;
pub mod disassemble;
pub mod event;
pub mod export;
pub mod inject;
pub mod inspect;
pub mod kfd;
pub mod link;
pub mod merge;
pub mod observe;
pub mod outside;
mod perf_event;
#[cfg(test)]
mod properties;
pub mod record;
pub mod redact;
pub mod report;
pub mod rocpd;
pub mod row;
pub mod sampling;
pub mod select;
pub mod symbols;
pub mod trace;
pub mod tracees;
pub mod watch;
