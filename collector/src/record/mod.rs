//! One recording: drains the sources on a timer, and hands what they saw to the thread that writes the file.

mod announcer;
mod attach;
mod command;
mod file;
mod findings;
mod lag;
mod loading;
mod recorder;
mod scout;
mod signals;
mod sink;
mod sources;
mod user;
mod weight;

use std::{ffi::OsString, future::pending, path::PathBuf, process::ExitStatus, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use gpu_trace_common::settings::Settings;
use tokio::time::{MissedTickBehavior, interval, sleep};

pub use recorder::Watcher;
pub use signals::Signals;
pub use user::SudoUser;

use self::{
    command::Command,
    file::Claim,
    recorder::Recorder,
    sink::Sink,
    sources::{Sources, Woken},
};
use crate::{event::now, inspect::MonitorOptions, report::Summary, rocpd::Header, select::Selection};

/// Far shorter than the time in which a program can fill a ring.
const TICK: Duration = Duration::from_millis(10);

pub struct Plan {
    /// If it is empty, the selection is recorded.
    pub command: Vec<OsString>,
    pub selection: Selection,
    pub file: Option<PathBuf>,
    pub replace: bool,
    pub duration: Option<Duration>,
    pub max_size: Option<u64>,
    pub use_ebpf: bool,
    pub use_agent: bool,
    pub may_inject: bool,
    /// Whether a process without GPU times is a failure.
    pub is_exact: bool,
    pub watch_doorbells: bool,
    pub monitor: MonitorOptions,
    pub settings: Arc<Settings>,
    pub counters: Arc<crate::counters::Plan>,
}

pub struct Recording {
    pub file: PathBuf,
    signals: Signals,
    sources: Sources,
    recorder: Recorder,
    command: Option<Command>,
    duration: Option<Duration>,
    is_exact: bool,
    /// A cgroup may be filled again.
    ends_with_targets: bool,
}

/// The command of a recording that has ended. It may still be running.
pub struct Aftermath {
    signals: Signals,
    command: Option<Command>,
}

impl Recording {
    /// If this fails, nothing has changed on disk. It must be called before any other thread starts.
    pub fn start(plan: &Plan, watcher: Option<Watcher>) -> Result<Self> {
        let user = SudoUser::find()?;
        file::check(plan.file.as_deref(), plan.replace)?;
        let signals = Signals::catch()?;
        let start = now();
        let mut sources = Sources::start(plan, user.as_ref(), &signals)?;
        let claim = Claim::new(plan.file.as_deref(), plan.replace, user.as_ref())?;
        let header = Header::for_this_host(start, sources.active())?;
        let recorder = Recorder::start(Sink::create(claim.path(), &header, plan)?, &header, watcher)?;
        let spawn = || Command::spawn(&plan.command, sources.variables(), user, &signals);
        let command = (!plan.command.is_empty()).then(spawn).transpose()?;
        sources.started();
        let &Plan { duration, is_exact, .. } = plan;
        let ends_with_targets = !plan.selection.is_whole_node() && plan.selection.cgroup.is_none();
        Ok(Self { file: claim.keep(), signals, sources, recorder, command, duration, is_exact, ends_with_targets })
    }

    /// Records until the command or the targets end, the time is up, or a signal asks to stop.
    pub async fn run(mut self) -> (Result<Summary>, Aftermath) {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut time_up = std::pin::pin!(sleep(self.sources.time_left(self.duration)));
        loop {
            let woken = tokio::select! {
                _ = ticks.tick() => Woken::Routine,
                woken = self.sources.wake() => woken,
                signal = self.signals.next() => match &self.command {
                    Some(command) => {
                        self.sources.hurry();
                        command.pass_on(signal);
                        continue;
                    }
                    None => break,
                },
                () = command_end(&mut self.command) => break,
                () = &mut time_up => break,
            };
            if self.sources.collect(woken, &self.recorder).await.is_err()
                || (self.ends_with_targets && self.sources.have_all_ended)
                || (self.is_exact && self.sources.refusal().is_some())
            {
                break;
            }
        }
        let ended = self.command.as_ref().and_then(|command| Some((command.pid(), command.status()?)));
        let [refusal, failure] = self.sources.finish(ended, &self.recorder).await;
        let summary = self.recorder.finish().and_then(|summary| match (refusal.filter(|_| self.is_exact), failure) {
            (Some(refusal), _) => {
                bail!("{refusal}. --exact has ended the recording; {} has what came before", self.file.display())
            }
            (_, Some(failure)) => bail!("{failure}. {} has what could be recorded", self.file.display()),
            _ => Ok(summary),
        });
        (summary, Aftermath { signals: self.signals, command: self.command })
    }
}

async fn command_end(command: &mut Option<Command>) {
    match command {
        Some(command) => command.wait().await,
        None => pending().await,
    }
}

impl Aftermath {
    /// How the command ends, if there is one.
    pub async fn status(mut self) -> Option<ExitStatus> {
        let mut command = self.command?;
        loop {
            tokio::select! {
                () = command.wait() => return command.status(),
                signal = self.signals.next() => command.pass_on(signal),
            }
        }
    }
}
