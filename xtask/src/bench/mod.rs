//! Measures what the docs state. Nothing here is a test, as times depend on the machine.

mod attach;
mod background;
mod dump;
mod launch;
mod sample;
mod stage;
mod table;

use anyhow::{Result, ensure};
use clap::ValueEnum;

#[derive(Clone, Copy, ValueEnum)]
pub enum Benchmark {
    /// What the agent adds to a launch, a HIP call and an exit
    Agent,
    /// What eBPF adds to a launch and a system call, and how soon it starts and stops
    Ebpf,
    /// What a pass of a replay costs
    Replay,
    /// How soon `gpu-trace record -p` records its first kernel
    Attach,
    /// How long after its window `gpu-trace dump` answers, for 8 processes
    Dump,
}

/// Runs them all if none is chosen. A missed target is a result, and no error.
pub fn run(chosen: &[Benchmark]) -> Result<()> {
    ensure!(crate::shell::is_root(), "the benchmarks need root; run `sudo -E env \"PATH=$PATH\" cargo xtask bench`");
    println!("{}", table::HEADER);
    let chosen = if chosen.is_empty() { Benchmark::value_variants() } else { chosen };
    chosen.iter().try_for_each(|benchmark| match benchmark {
        Benchmark::Agent => launch::agent::run(),
        Benchmark::Ebpf => launch::probes::run(),
        Benchmark::Replay => launch::replay::run(),
        Benchmark::Attach => attach::run(),
        Benchmark::Dump => dump::run(),
    })
}
