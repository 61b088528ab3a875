//! Measures what the docs state. Nothing here is a test, as times depend on the machine.

mod attach;
mod dump;

use anyhow::Result;

#[derive(clap::Subcommand)]
pub enum Benchmark {
    /// How soon `gpu-trace record -p` records its first kernel
    Attach,
    /// How long after its window `gpu-trace dump` answers, for 8 processes
    Dump,
}

pub fn run(benchmark: &Benchmark) -> Result<()> {
    match benchmark {
        Benchmark::Attach => attach::run(),
        Benchmark::Dump => dump::run(),
    }
}
