//! Measures what the docs state. Nothing here is a test, as times depend on the machine.

mod attach;
mod dump;
mod sample;
mod stage;
mod table;

use anyhow::Result;
use clap::ValueEnum;

#[derive(Clone, Copy, ValueEnum)]
pub enum Benchmark {
    /// How soon `gpu-trace record -p` records its first kernel
    Attach,
    /// How long after its window `gpu-trace dump` answers, for 8 processes
    Dump,
}

/// Runs them all if none is chosen. A missed target is a result, and no error.
pub fn run(chosen: &[Benchmark]) -> Result<()> {
    println!("{}", table::HEADER);
    let chosen = if chosen.is_empty() { Benchmark::value_variants() } else { chosen };
    chosen.iter().try_for_each(|benchmark| match benchmark {
        Benchmark::Attach => attach::run(),
        Benchmark::Dump => dump::run(),
    })
}
