//! `gpu-trace run`.

use std::{
    ffi::OsString,
    os::unix::process::CommandExt,
    process::{Command, ExitCode},
};

use anyhow::{Context, Result};
use gpu_trace_capture::link::library;

use crate::{allow_dump, inherited, user::SudoUser};

#[derive(clap::Args)]
pub struct Options {
    /// Let your own `dump` and `watch` read the command, also where kernel.yama.ptrace_scope is 1
    #[arg(long)]
    allow_dump: bool,
    /// The command to become
    #[arg(trailing_var_arg = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// Returns only if it fails.
pub fn run(options: &Options) -> Result<ExitCode> {
    // First, so that the library is the user's own file.
    if let Some(user) = SudoUser::find()? {
        user.announce();
        user.assume()
            .context("cannot become the user who called sudo")?;
        for (name, value) in user.variables() {
            // SAFETY: there is no other thread.
            unsafe { std::env::set_var(name, value) };
        }
    }
    let variables = library::variables(&library::lasting_folder()?);
    let mut command = Command::new(&options.command[0]);
    command.args(&options.command[1..]).envs(variables);
    if options.allow_dump {
        allow_dump::apply_to(&mut command);
    }
    let prepare = || {
        inherited::restore_streams();
        inherited::restore_signals()
    };
    // SAFETY: it only makes system calls.
    let error = unsafe { command.pre_exec(prepare) }.exec();
    Err(error).with_context(|| format!("cannot run {}", options.command[0].display()))
}
