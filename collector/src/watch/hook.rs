//! `--on-stall`: a shell command, which can neither hold up the watcher nor signal it by accident.

use std::{
    fs::File,
    io::{self, Seek, Write},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use nix::{
    sys::{
        memfd::{MFdFlags, memfd_create},
        signal::{Signal, killpg},
    },
    unistd::{Pid, setsid},
};
use tokio::{
    process::{Child, Command},
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{inherited, user::SudoUser};

/// A hook may run on for this long once the watcher is told to end. Once killed, it is waited for as long again.
const GRACE: Duration = Duration::from_secs(2);

/// The hook is the user's `--on-stall` command, with those of its runs that have not been collected yet.
pub struct Hook {
    command: String,
    limit: Duration,
    user: Option<Arc<SudoUser>>,
    running: JoinSet<bool>,
    ending: watch::Sender<()>,
}

impl Hook {
    pub fn new(command: String, limit: Duration, user: Option<SudoUser>) -> Self {
        Self {
            command,
            limit,
            user: user.map(Arc::new),
            running: JoinSet::new(),
            ending: watch::Sender::new(()),
        }
    }

    pub fn run(&mut self, incident: u64, input: &str, variables: Vec<(&str, String)>) {
        let child = self.spawn(input, variables);
        let limit = self.limit;
        let ending = self.ending.subscribe();
        self.running.spawn(async move {
            let outcome =
                async { supervise(child.context("it could not be started")?, limit, ending).await }
                    .await;
            if let Err(error) = &outcome {
                log::warn!("--on-stall failed for incident {incident}: {error:#}.");
            }
            outcome.is_ok()
        });
    }

    /// How many runs have failed since this was last asked.
    pub fn new_failures(&mut self) -> u64 {
        std::iter::from_fn(|| self.running.try_join_next())
            .filter(|run| !matches!(run, Ok(true)))
            .count() as u64
    }

    pub async fn finish(self) {
        drop(self.ending);
        let _ = timeout(2 * GRACE, self.running.join_all()).await;
    }

    fn spawn(&self, input: &str, variables: Vec<(&str, String)>) -> Result<Child> {
        // Unlike a pipe, a file does not care whether it is read.
        let mut stdin = File::from(memfd_create("gpu-trace-incident", MFdFlags::MFD_CLOEXEC)?);
        stdin.write_all(input.as_bytes())?;
        stdin.rewind()?;
        let mut command = Command::new("/bin/sh");
        // Our stdout has the incidents' lines, and nothing else.
        command
            .args(["-c", &self.command])
            .stdin(stdin)
            .stdout(io::stderr());
        command
            .envs(variables)
            .envs(self.user.iter().flat_map(|user| user.variables()));
        let user = self.user.clone();
        let prepare = move || {
            setsid()?;
            if let Some(user) = &user {
                user.assume()?;
            }
            inherited::restore_signals()
        };
        // SAFETY: it only makes system calls.
        unsafe { command.pre_exec(prepare) };
        Ok(command.spawn()?)
    }
}

async fn supervise(
    mut child: Child,
    limit: Duration,
    mut ending: watch::Receiver<()>,
) -> Result<()> {
    let group = Pid::from_raw(child.id().context("it has no pid")?.cast_signed());
    let last_call = async {
        let _ = ending.changed().await;
        sleep(GRACE).await;
    };
    let why = tokio::select! {
        status = child.wait() => {
            let status = status?;
            ensure!(status.success(), "it ended with {status}");
            return Ok(());
        }
        () = sleep(limit) => format!("it took over {} (--on-stall-timeout)", humantime::format_duration(limit)),
        () = last_call => "gpu-trace is ending".into(),
    };
    // The child has not been waited for, so the group is still its own.
    killpg(group, Signal::SIGKILL)?;
    child.wait().await?;
    bail!("it was killed, as {why}")
}
