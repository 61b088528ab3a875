//! The processes in a recording, whichever source found each. It sees to it that a process starts once, and
//! ends after its last record.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::{Context, Result};

use crate::{
    event::{Event, Events, now},
    link::{Drained, Link},
    row::{Ending, ProcessInfo},
    target::{Target, deadline, topology},
};

/// Every other process's records wait meanwhile.
const PATIENCE: Duration = Duration::from_secs(5);
const DEATH_CHECK_PERIOD_NS: u64 = 250_000_000;

#[derive(Default)]
pub struct Tracees {
    live: HashMap<u32, Tracee>,
    last_death_check: u64,
}

struct Tracee {
    /// `None` if it was gone too soon, or has once kept us waiting.
    target: Option<Arc<Target>>,
    /// Stays even then.
    process: Option<procfs::process::Process>,
    link: Option<Link>,
    found_dead: Option<u64>,
}

impl Tracees {
    /// Does nothing for a known process. `glimpse` stands in for what `/proc` can no longer tell.
    pub fn start(&mut self, glimpse: ProcessInfo, events: &mut Events) {
        let pid = glimpse.pid;
        if self.live.contains_key(&pid) {
            return;
        }
        let (target, process) = (Target::open(pid).ok().map(Arc::new), procfs::process::Process::new(pid as i32).ok());
        self.live.insert(pid, Tracee { target, process, link: None, found_dead: None });
        let (info, gpus) = self
            .look(pid, |target| Ok((target.info().ok(), target.gpus())))
            .unwrap_or_else(|_| (None, topology::of_this_host()));
        events.push(Event::Started { info: info.unwrap_or(glimpse), gpus });
    }

    /// Looks into a process, with a deadline.
    pub fn look<T: Send + 'static>(
        &mut self,
        pid: u32,
        look: impl FnOnce(&Target) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let tracee = self.live.get_mut(&pid).context("it has ended")?;
        let target = tracee.target.clone().context("it has ended, or cannot be read")?;
        deadline::within(PATIENCE, move || look(&target)).inspect_err(|_| tracee.target = None)?
    }

    pub fn add_link(&mut self, pid: u32, link: Link, events: &mut Events) {
        // An agent connects once, so this is another program's.
        if self.live.get(&pid).is_some_and(|tracee| tracee.link.is_some()) {
            self.end(pid, now(), Ending::Exec, events);
        }
        self.start(ProcessInfo { pid, start: now(), ..Default::default() }, events);
        events.push(Event::Linked { pid });
        self.live.entry(pid).and_modify(|tracee| tracee.link = Some(link));
    }

    /// Returns false if there is more.
    pub fn drain_links(&mut self, events: &mut Events) -> bool {
        let mut is_empty = true;
        for (&pid, tracee) in &mut self.live {
            match tracee.link.as_mut().map(|link| link.drain(pid, events)) {
                Some(Drained::Partly) => is_empty = false,
                Some(Drained::Broken) => tracee.link = None,
                Some(Drained::Fully) | None => {}
            }
        }
        is_empty
    }

    pub fn end(&mut self, pid: u32, time: u64, ending: Ending, events: &mut Events) {
        let Some(tracee) = self.live.remove(&pid) else { return };
        if let Some(link) = tracee.link {
            link.close(pid, events);
        }
        events.push(Event::Ended { pid, time, ending });
    }

    /// Ends the processes whose end no source has reported. They get until the next check to do so.
    pub fn end_dead(&mut self, time: u64, events: &mut Events) {
        if time < self.last_death_check + DEATH_CHECK_PERIOD_NS {
            return;
        }
        self.last_death_check = time;
        let dead: Vec<_> = self.live.iter().filter_map(|(&pid, tracee)| Some((pid, tracee.found_dead?))).collect();
        dead.into_iter().for_each(|(pid, time)| self.end(pid, time, Ending::Gone, events));
        self.live.values_mut().filter(|tracee| !tracee.is_alive()).for_each(|tracee| tracee.found_dead = Some(time));
    }

    pub fn end_all(&mut self, time: u64, events: &mut Events) {
        let ending = |tracee: &Tracee| if tracee.is_alive() { Ending::StillRunning } else { Ending::Gone };
        let endings: Vec<_> = self.live.iter().map(|(&pid, tracee)| (pid, ending(tracee))).collect();
        endings.into_iter().for_each(|(pid, ending)| self.end(pid, time, ending, events));
    }
}

impl Tracee {
    /// A zombie counts as alive, which gives its parent time to tell us how it ended.
    fn is_alive(&self) -> bool {
        self.process.as_ref().is_some_and(|process| process.open_relative("comm").is_ok())
    }
}
