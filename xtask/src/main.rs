//! Development tasks, run as `cargo xtask TASK`. See docs/testing.md.

mod apps;
mod ebpf;
mod setup;
mod shell;

use anyhow::Result;
use clap::Parser;
use xtask::release::Release;

/// Development tasks of gpu-trace
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build the programs in tests/apps for each installed ROCm release
    Apps {
        /// Programs, or folders of them; all by default
        names: Vec<String>,
    },
    /// Rebuild the committed BPF object
    Ebpf {
        /// Change nothing, and fail if the object is stale
        #[arg(long)]
        check: bool,
    },
}

fn main() -> Result<()> {
    if std::env::var_os(ebpf::WRAPPER_VARIABLE).is_some() {
        return Err(ebpf::wrap_rustc());
    }
    match Task::parse() {
        Task::Apps { names } => {
            apps::build(&Release::ALL.into_iter().filter(|r| r.is_installed()).collect::<Vec<_>>(), &names)
        }
        Task::Ebpf { check: true } => ebpf::check(),
        Task::Ebpf { check: false } => ebpf::rebuild(),
    }
}
