//! The small GPU program on which `gpu-trace check --gpu` tries gpu-trace. It runs in a process of its own, as it loads
//! the host's HSA runtime.
//!
//! It cannot wedge a GPU. Its one kernel has no branch, and its one barrier is released when its input ends. It gives up
//! on any wait after [`Order::patience`], and an alarm ends it after [`Order::lifetime`] whatever it is doing.

pub mod code_object;
mod hsa;
pub mod kernel;
mod observed;
mod scenarios;

use std::{fs, io, path::PathBuf, time::Duration};

use nix::unistd::{alarm, getppid};
use serde::{Deserialize, Serialize};

pub use observed::{Failure, Packets, Released, Sum, Survey, Task, Work};
pub use scenarios::{BUFFER_BYTES, ITEMS, KERNELS_BEFORE_BARRIER};

/// An order tells the workload what to do.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Order {
    pub scenario: Scenario,
    /// The HSA runtime's library.
    pub runtime: PathBuf,
    /// The first GPU of this name is used.
    pub target: String,
    /// Where it writes what it observed, as the JSON of a `Result` with a [`Failure`].
    pub answer: PathBuf,
    /// The file that it makes when it is ready to be looked at.
    pub ready: PathBuf,
    pub patience: Duration,
    pub lifetime: Duration,
}

/// A scenario is one way of using the GPU.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum Scenario {
    /// Gives a [`Survey`], for which it tries to load any of these libraries for counting.
    Survey(Vec<PathBuf>),
    /// Gives [`Packets`].
    Packets,
    /// Uploads, launches and downloads, one at a time. Gives [`Work`].
    Work,
    /// Keeps launching until its input ends, while another thread sleeps. Gives [`Released`].
    Steady,
    /// Holds a kernel behind a barrier until its input ends. Gives [`Released`].
    Held,
}

pub fn run(order: &Order) -> io::Result<()> {
    alarm::set(order.lifetime.as_secs().min(i32::MAX as u64) as u32 + 1);
    // Yama would keep out a `dump` or `record` that is only our sibling. Without Yama this fails, and is not needed.
    // SAFETY: it takes only numbers.
    unsafe { libc::prctl(libc::PR_SET_PTRACER, getppid().as_raw() as libc::c_ulong) };
    let answer = match &order.scenario {
        Scenario::Survey(libraries) => serde_json::to_vec(&scenarios::survey(order, libraries)),
        Scenario::Packets => serde_json::to_vec(&scenarios::packets(order)),
        Scenario::Work => serde_json::to_vec(&scenarios::work(order)),
        Scenario::Steady => serde_json::to_vec(&scenarios::steady(order)),
        Scenario::Held => serde_json::to_vec(&scenarios::held(order)),
    };
    fs::write(&order.answer, answer?)
}
