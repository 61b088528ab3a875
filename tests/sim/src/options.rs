//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Parser, ValueEnum};

use crate::inject::Injection;
use crate::isa::Arch;

/// Runs a command on simulated AMD GPUs, with the real ROCm libraries.
#[derive(Debug, Parser)]
#[command(name = "gpu-sim", version)]
pub struct Options {
    /// How many GPUs there are
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=8))]
    pub gpus: u8,

    /// The architecture of all of them
    #[arg(long, default_value = "gfx90a", value_parser = arch_parser())]
    pub arch: Arch,

    /// When a compute queue's read index moves
    #[arg(long, value_name = "MODE", default_value = "completion")]
    pub read_index: ReadIndex,

    /// Never reload a stalled queue's write index, so that a lost doorbell hangs
    #[arg(long)]
    pub strict_doorbell: bool,

    /// Raise memory-fault, gpu-hang or wave-trap at the program's first kernel; FAULT=TEXT picks the first whose
    /// name contains TEXT
    #[arg(long, value_name = "FAULT")]
    pub inject: Vec<Injection>,

    /// Log what the device really did, as JSON lines
    #[arg(long, value_name = "FILE")]
    pub truth: Option<PathBuf>,

    /// The command and its arguments
    #[arg(value_name = "CMD", required = true, last = true)]
    pub command: Vec<OsString>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum ReadIndex {
    /// As a kernel starts
    Launch,
    /// As a packet completes
    Completion,
    /// As every eighth packet completes
    By8,
}

fn arch_parser() -> impl TypedValueParser<Value = Arch> {
    PossibleValuesParser::new(["gfx90a", "gfx942"])
        .map(|name| if name == "gfx90a" { Arch::Gfx90a } else { Arch::Gfx942 })
}
