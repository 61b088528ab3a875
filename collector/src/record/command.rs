//! The command of `record -- CMD`. It should notice nothing but the agent.

use std::{ffi::OsString, process::ExitStatus};

use anyhow::{Context, Result};
use nix::{sys::signal::kill, unistd::Pid};
use tokio::process::Child;

use super::{
    signals::{Received, Signals},
    user::SudoUser,
};

pub struct Command {
    child: Child,
    pid: u32,
    status: Option<ExitStatus>,
}

impl Command {
    pub fn spawn(
        words: &[OsString],
        variables: Vec<(&'static str, OsString)>,
        user: Option<SudoUser>,
        signals: &Signals,
    ) -> Result<Self> {
        let mut command = tokio::process::Command::new(&words[0]);
        command.args(&words[1..]).envs(variables).envs(user.iter().flat_map(SudoUser::variables));
        let mask = signals.original_mask;
        let prepare = move || {
            user.as_ref().map(SudoUser::assume).transpose()?;
            Ok(mask.thread_set_mask()?)
        };
        // SAFETY: it only makes system calls.
        unsafe { command.pre_exec(prepare) };
        let child = command.spawn().with_context(|| format!("cannot run {}", words[0].display()))?;
        Ok(Self { pid: child.id().unwrap_or_default(), child, status: None })
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    pub fn status(&self) -> Option<ExitStatus> {
        self.status
    }

    pub async fn wait(&mut self) {
        self.status = self.child.wait().await.ok();
    }

    pub fn pass_on(&self, received: Received) {
        // It has no id once it has been waited for.
        if let Some(pid) = self.child.id().filter(|_| !received.from_keyboard) {
            let _ = kill(Pid::from_raw(pid as i32), received.signal);
        }
    }
}
