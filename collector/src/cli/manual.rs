//! Shell completions and man pages, both made from the command line's own description.

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context, Result};
use clap::CommandFactory;

use super::{Arguments, terminal};

#[derive(clap::Args)]
pub struct Shell {
    shell: clap_complete::Shell,
}

#[derive(clap::Args)]
pub struct Folder {
    folder: PathBuf,
}

pub fn completions(&Shell { shell }: &Shell) -> Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "gpu-trace", &mut script);
    terminal::print(&String::from_utf8(script)?)?;
    Ok(ExitCode::SUCCESS)
}

pub fn pages(Folder { folder }: &Folder) -> Result<ExitCode> {
    clap_mangen::generate_to(Arguments::command(), folder)
        .with_context(|| format!("cannot write the man pages into {}", folder.display()))?;
    Ok(ExitCode::SUCCESS)
}
