//! Shell completions and man pages, both made from the command line's own description.

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context, Result};
use clap::CommandFactory;

use super::Arguments;
use crate::terminal;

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
    // clap_complete spells the hyphen in our name in two ways for bash, and so would complete no option.
    terminal::print(&String::from_utf8(script)?.replace("gpu__subcmd__trace", "gpu__trace"))?;
    Ok(ExitCode::SUCCESS)
}

pub fn pages(Folder { folder }: &Folder) -> Result<ExitCode> {
    clap_mangen::generate_to(Arguments::command(), folder)
        .with_context(|| format!("cannot write the man pages into {}", folder.display()))?;
    Ok(ExitCode::SUCCESS)
}
