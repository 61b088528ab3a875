//! Development tasks, run as `cargo xtask TASK`. See docs/testing.md.

mod ebpf;
mod setup;
mod shell;

use anyhow::Result;
use clap::Parser;

/// Development tasks of gpu-trace
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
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
        Task::Ebpf { check: true } => ebpf::check(),
        Task::Ebpf { check: false } => ebpf::rebuild(),
    }
}
