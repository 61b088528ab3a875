//! The harness of the end-to-end tests. docs/testing.md shows how to write one.
//!
//! Everything here panics on failure, with what a reader of the test's log needs to know.

pub mod attach;
pub mod call_stacks;
mod cgroup;
mod child;
mod command;
pub mod dump_stage;
pub mod expected;
pub mod rccl;
pub mod recording;
pub mod samples;
mod suite;
mod test_env;
mod truth;
pub mod waves;

pub use cgroup::Cgroup;
pub use child::{Child, Finished};
pub use command::Command;
pub use nix::sys::signal::Signal;
pub use recording::Recording;
pub use suite::{Suite, Test};
pub use test_env::{TestEnv, skip};
pub use truth::{Dispatch, Truth};
pub use xtask::places;
pub use xtask::release::Release;
