//! Runs eBPF and the agents side by side, and drains them in an order that `merge` can rely on.

use std::{ffi::OsString, future::pending, process::ExitStatus};

use anyhow::{Context, Result, ensure};
use nix::{
    sys::resource::{Resource, getrlimit, setrlimit},
    unistd::geteuid,
};

use super::{
    Plan,
    findings::Findings,
    recorder::{Recorder, Stopped},
    user::SudoUser,
};
use crate::{
    event::{Event, Events, now},
    link::{Arrival, Link, Preload},
    observe::Observer,
    rocpd,
    target::{self, Target, deadline},
    tracees::Tracees,
};

/// A ring is empty after this many drains, unless it is being filled again.
const DRAINS_PER_RING: usize = 64;

pub struct Sources {
    observer: Option<Observer>,
    preload: Option<Preload>,
    tracees: Tracees,
    findings: Findings,
    events: Events,
}

pub enum Woken {
    Routine,
    Agent(Arrival),
}

impl Sources {
    pub fn start(plan: &Plan, user: Option<&SudoUser>) -> Result<Self> {
        let (mut tracees, mut events) = (Tracees::default(), Events::default());
        let whole_node = plan.command.is_empty();
        let has_agent = plan.use_agent && !whole_node;
        let mut observer = match plan.use_ebpf.then(|| Observer::start(whole_node, plan.watch_doorbells)).transpose() {
            result if plan.watch_doorbells => result.context("cannot watch doorbells")?,
            Err(error) if has_agent => {
                events.remark(format!("Recording with the agent alone, so without ioctls, as {error:#}."));
                None
            }
            result if whole_node => result.context("cannot trace the whole node")?,
            result => result.context("cannot trace without the agent")?,
        };
        ensure!(observer.is_some() || has_agent, "nothing is left to record with; drop --no-ebpf");
        observer.iter_mut().for_each(|observer| observer.anticipate(&plan.command));
        match &mut observer {
            Some(observer) if whole_node => {
                gpu_processes().for_each(|pid| observer.adopt(pid, &mut tracees, &mut events));
            }
            Some(observer) => observer.add_target(std::process::id())?,
            None => {}
        }
        let preload = has_agent.then(|| Preload::new(user.map_or(geteuid(), SudoUser::uid).as_raw())).transpose()?;
        Ok(Self { observer, preload, tracees, findings: Findings::start(plan.monitor.clone())?, events })
    }

    pub fn active(&self) -> rocpd::Sources {
        rocpd::Sources { ebpf: self.observer.is_some(), agent: self.preload.is_some() }
    }

    pub fn variables(&self) -> Vec<(&'static str, OsString)> {
        self.preload.iter().flat_map(Preload::variables).collect()
    }

    /// Takes for this thread what the command should not inherit.
    pub fn started(&mut self) {
        // Probes race a new process to its first launch. Without privilege there are none, and this fails.
        // SAFETY: it takes no pointer.
        unsafe { libc::nice(-20) };
        // Each traced process takes a few.
        if let Ok((_, most)) = getrlimit(Resource::RLIMIT_NOFILE) {
            let _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
        }
    }

    /// Waits for something that should not wait for the next tick.
    pub async fn wake(&mut self) -> Woken {
        let Self { observer, preload, .. } = self;
        tokio::select! {
            Some(()) = async { Some(observer.as_mut()?.urgent().await) } => Woken::Routine,
            Some(arrival) = async { Some(preload.as_mut()?.accept().await) } => Woken::Agent(arrival),
            else => pending().await,
        }
    }

    pub async fn collect(&mut self, woken: Woken, recorder: &Recorder) -> Result<(), Stopped> {
        // First, so that a calling agent's process has its probes, and its pid's last holder has ended.
        self.drain(recorder).await?;
        if let Woken::Agent(arrival) = woken {
            let link = arrival.memory.as_ref().map_err(|reason| anyhow::anyhow!("{reason}"));
            match link.and_then(|memory| Link::open(memory, self.observer.is_none())) {
                Ok(link) => self.tracees.add_link(arrival.pid, link, &mut self.events),
                Err(error) => self.events.remark(format!("Process {} gets no GPU times: {error:#}.", arrival.pid)),
            }
        }
        Ok(())
    }

    async fn drain(&mut self, recorder: &Recorder) -> Result<(), Stopped> {
        let Self { observer, tracees, findings, events, .. } = self;
        let time = now();
        for _ in 0..DRAINS_PER_RING {
            let is_observer_empty = observer.as_mut().is_none_or(|observer| observer.drain(tracees, events));
            let is_empty = tracees.drain_links(events) && is_observer_empty;
            if is_empty {
                tracees.end_dead(time, events);
                events.push(Event::Tick(time));
            }
            recorder.send(findings.add_to(events.take())).await?;
            if is_empty {
                break;
            }
        }
        Ok(())
    }

    /// `ended` is the command's pid and status, which nobody else can tell us without eBPF.
    pub async fn finish(mut self, ended: Option<(u32, ExitStatus)>, recorder: &Recorder) {
        let _ = self.drain(recorder).await;
        if let Some((pid, status)) = ended {
            self.tracees.end(pid, now(), status.into(), &mut self.events);
        }
        self.tracees.end_all(now(), &mut self.events);
        let _ = recorder.send(self.findings.add_to(self.events.take())).await;
    }
}

/// A forked child has the driver open too, but none of its mappings.
fn gpu_processes() -> impl Iterator<Item = u32> {
    let all = procfs::process::all_processes().into_iter().flatten().flatten();
    all.filter(|process| target::has_driver_open(process).unwrap_or(false)).map(|process| process.pid as u32).filter(
        |&pid| {
            let look = move || anyhow::Ok(Target::open(pid)?.memory()?.maps_the_driver());
            // One that does not answer is all the more likely to be a GPU's.
            deadline::within(std::time::Duration::from_secs(1), look).map_or(true, |maps| maps.unwrap_or(false))
        },
    )
}
