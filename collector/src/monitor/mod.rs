//! Watches processes for stalls, for as long as it is polled.

pub mod hints;
pub mod journal;
pub mod polling_thread;
#[cfg(test)]
mod tests;
mod watched;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use gpu_trace_diagnose::{Finding, Kind, Rules, Verdict, diagnose, jobs};
use gpu_trace_model::evidence::{Departed, Dump, Process, Subject};
use gpu_trace_process::{
    inspect::{
        Hint,
        exited::{ExitInfo, ExitedProcesses},
        inspector,
    },
    select::Member,
};

use self::watched::Watched;

/// How long a poll waits for the processes. One that takes longer is heard at a later poll.
const POLL_TIMEOUT: Duration = Duration::from_millis(100);
const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(10);
/// Hints wait while a process blocks.
const MAX_HINTS: usize = 1 << 16;
/// A process that has not answered so many polls in a row counts as unreadable.
const SILENT_POLLS: u32 = 8;

#[derive(Clone)]
pub struct MonitorOptions {
    /// How long something may be outstanding without progress.
    pub stall: Duration,
    /// Whether a running thread of a stalled job may be stopped for a moment, for its stack.
    pub may_pause: bool,
    pub rules: Rules,
}

/// One job's stall. Its verdict has at least one finding, and is what `report` makes of its evidence.
pub struct Incident {
    /// Counts from 1.
    pub id: u64,
    pub verdict: Verdict,
    pub evidence: Dump,
}

pub enum Event {
    Began(Box<Incident>),
    /// Comes once for each incident.
    Ended {
        id: u64,
        how: Ending,
        lasted: Duration,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    /// What was stuck has moved.
    Recovered,
    /// The stuck processes have ended, or are no longer watched.
    Gone,
}

#[derive(Clone, Copy, Default)]
pub struct ProcessCounts {
    pub processes: usize,
    pub unreadable: usize,
    pub queues: usize,
}

pub struct Monitor {
    options: MonitorOptions,
    watched: BTreeMap<u32, Watched>,
    exited: ExitedProcesses,
    open: Vec<Open>,
    incidents: u64,
}

struct Open {
    id: u64,
    began: Instant,
    /// The whole job, of which no process can be in a second incident.
    job: Vec<Member>,
    stuck: Vec<Member>,
    /// It began with a doorbell, and not with a stall.
    is_over_advance: bool,
}

impl Monitor {
    pub fn new(options: MonitorOptions) -> Self {
        Self {
            options,
            watched: BTreeMap::new(),
            exited: ExitedProcesses::default(),
            open: Vec::new(),
            incidents: 0,
        }
    }

    /// Watches a process. It is dropped when it ends.
    pub fn add(&mut self, member: Member) {
        if self
            .watched
            .get(&member.pid)
            .is_none_or(|watched| watched.inspector.member != member)
        {
            let earlier = self.watched.insert(member.pid, Watched::new(member));
            if let Some(watched) = earlier {
                self.bury(watched);
            }
        }
    }

    /// Says how a process has ended, before or after a poll has missed it.
    pub fn exit_info(&mut self, pid: u32, exit_info: ExitInfo) {
        match self.watched.get_mut(&pid) {
            Some(watched) => watched.exit_info = exit_info,
            None => self.exited.exit_info(pid, exit_info),
        }
    }

    pub fn process_counts(&self) -> ProcessCounts {
        let unreadable = self
            .watched
            .values()
            .filter(|watched| watched.silent_polls >= SILENT_POLLS)
            .count();
        ProcessCounts {
            processes: self.watched.len(),
            unreadable,
            queues: self.watched.values().map(|it| it.queues).sum(),
        }
    }

    /// Takes effect at the next poll. A hint about a process that is not watched is dropped.
    pub fn hint(&mut self, pid: u32, hint: Hint) {
        match (self.watched.get_mut(&pid), hint) {
            (Some(watched), Hint::OverAdvance(seen)) => {
                watched
                    .over_advance
                    .get_or_insert((seen, Instant::now(), false))
                    .1 = Instant::now();
            }
            (None, Hint::OverAdvance(seen)) => self.exited.over_advanced(pid, seen),
            (Some(watched), hint) if watched.inspector.hints.len() < MAX_HINTS => {
                watched.inspector.hints.push(hint)
            }
            _ => {}
        }
    }

    /// To be called several times in each stall time, and not on an async thread: it waits for a tenth of a second at
    /// most while all is well, and for seconds when it takes evidence.
    pub fn poll(&mut self) -> Vec<Event> {
        let stall = self.options.stall;
        for watched in self.watched.values_mut() {
            watched.start_pulse(stall);
        }
        let deadline = Instant::now() + POLL_TIMEOUT;
        for watched in self.watched.values_mut() {
            watched.finish_pulse(deadline);
        }
        self.bury_the_dead();

        let mut events = self.over_advances_of_the_dead();
        events.extend(self.end_incidents());
        let is_in_incident =
            |member: &Member| self.open.iter().any(|open| open.job.contains(member));
        let due = self
            .watched
            .values()
            .filter(|watched| watched.is_due(stall))
            .map(|watched| watched.inspector.member);
        let due: Vec<_> = due
            .filter(|member| !is_in_incident(member))
            .map(|member| member.pid)
            .collect();
        if !due.is_empty() {
            events.extend(self.begin_incidents(&due));
        }
        events
    }

    fn bury_the_dead(&mut self) {
        let dead: Vec<_> = self
            .watched
            .extract_if(.., |_, watched| !watched.is_alive())
            .collect();
        for (_, watched) in dead {
            self.bury(watched);
        }
    }

    fn bury(&mut self, mut watched: Watched) {
        // A wait that was found harmless may have been for this one.
        for other in self.watched.values_mut() {
            other.looked = None;
        }
        let member @ Member { pid, .. } = watched.inspector.member;
        let noted = watched
            .inspector
            .finish(Instant::now() + POLL_TIMEOUT, |reader| {
                reader.launch_history.departed(pid)
            });
        let mut process = noted.unwrap_or(Departed {
            pid,
            ..Departed::default()
        });
        watched.exit_info.complete(&mut process);
        let is_in_incident = self.open.iter().any(|open| open.job.contains(&member));
        self.exited.add(
            process,
            watched.over_advance.map(|(first, ..)| first),
            is_in_incident,
        );
    }

    fn over_advances_of_the_dead(&mut self) -> Vec<Event> {
        let incidents =
            self.exited
                .take_over_advances()
                .into_iter()
                .filter_map(|(departed, seen)| {
                    let Departed {
                        pid, command, job, ..
                    } = departed;
                    let not_seen = vec!["its queues and threads (it has ended)".into()];
                    let process = Process {
                        pid,
                        command,
                        job,
                        over_advance: Some(seen),
                        not_seen,
                        ..Process::default()
                    };
                    let empty =
                        inspector::snapshot(&mut [], self.options.stall / 2, false, Instant::now());
                    self.judge(Dump {
                        processes: vec![process],
                        ..empty
                    })
                });
        incidents
            .map(|incident| Event::Began(Box::new(incident)))
            .collect()
    }

    fn begin_incidents(&mut self, due: &[u32]) -> Vec<Event> {
        let is_free = |watched: &&mut Watched| {
            !self
                .open
                .iter()
                .any(|open| open.job.contains(&watched.inspector.member))
        };
        let mut inspectors: Vec<_> = self
            .watched
            .values_mut()
            .filter(is_free)
            .map(|it| &mut it.inspector)
            .collect();
        // Ranks do not stall at the same moment, and a later one must not pass for one that is still moving.
        let window = self.options.stall / 2;
        let mut node = inspector::snapshot(
            &mut inspectors,
            window,
            self.options.may_pause,
            Instant::now() + SNAPSHOT_TIMEOUT,
        );
        // One that has ended meanwhile may be what the others wait for.
        self.bury_the_dead();
        node.processes
            .retain(|process| self.watched.contains_key(&process.pid));
        for process in &mut node.processes {
            process.over_advance = self.watched[&process.pid]
                .over_advance
                .clone()
                .map(|(first, ..)| first);
        }
        let mut events = Vec::new();
        for job in jobs(&node)
            .into_iter()
            .filter(|job| job.iter().any(|process| due.contains(&process.pid)))
        {
            let living: Vec<_> = job
                .iter()
                .map(|it| (self.watched[&it.pid].inspector.member, &it.job))
                .collect();
            let departed = self.exited.peers_of(&living, self.options.stall);
            let mut evidence = Dump {
                processes: job.into_iter().cloned().collect(),
                departed,
                ..node.clone()
            };
            self.recall_over_advances(&mut evidence);
            events.extend(
                self.judge(evidence)
                    .map(|incident| Event::Began(Box::new(incident))),
            );
        }
        for watched in self
            .watched
            .values_mut()
            .filter(|watched| due.contains(&watched.inspector.member.pid))
        {
            watched.looked = Some(Instant::now());
            for (.., is_reported) in watched.over_advance.iter_mut() {
                *is_reported = true;
            }
        }
        events
    }

    /// Adds an earlier over-advance to the evidence of a process that now shows one of its symptoms.
    fn recall_over_advances(&self, evidence: &mut Dump) {
        let findings = diagnose(std::slice::from_ref(evidence), &self.options.rules).findings;
        let symptoms = findings
            .iter()
            .filter(|it| matches!(it.kind, Kind::SignalStuck | Kind::SlotNeverPublished));
        let ailing: Vec<_> = symptoms.flat_map(|finding| &finding.pids).collect();
        for process in evidence
            .processes
            .iter_mut()
            .filter(|it| it.over_advance.is_none() && ailing.contains(&&it.pid))
        {
            process.over_advance = self.watched[&process.pid].earlier_over_advance.clone();
        }
    }

    fn judge(&mut self, evidence: Dump) -> Option<Incident> {
        let verdict = diagnose(std::slice::from_ref(&evidence), &self.options.rules);
        let first = verdict.findings.first()?;
        if !verdict.findings.iter().any(|finding| self.is_ripe(finding)) {
            return None;
        }
        let member = |pid: &u32| {
            self.watched
                .get(pid)
                .map(|watched| watched.inspector.member)
        };
        let job = evidence
            .processes
            .iter()
            .filter_map(|process| member(&process.pid))
            .collect();
        // An absent rank has nothing that could move, and its peers' moving is what ends the incident.
        let can_move = |pid: &&u32| {
            first.subjects.is_empty() || first.subjects.iter().any(|(owner, _)| owner == *pid)
        };
        let stuck = first
            .pids
            .iter()
            .filter(can_move)
            .filter_map(member)
            .collect();
        self.incidents += 1;
        let is_over_advance = first.kind == Kind::DoorbellOverAdvance;
        self.open.push(Open {
            id: self.incidents,
            began: Instant::now(),
            job,
            stuck,
            is_over_advance,
        });
        for process in &evidence.processes {
            let Some(watched) = self.watched.get_mut(&process.pid) else {
                continue;
            };
            let subjects = first
                .subjects
                .iter()
                .filter(|(pid, _)| *pid == process.pid)
                .map(|&(_, subject)| subject);
            watched.mark_stuck(subjects.collect(), process);
        }
        Some(Incident {
            id: self.incidents,
            verdict,
            evidence,
        })
    }

    /// Whether a finding is about something that has stood for the whole stall time, or about a new doorbell.
    fn is_ripe(&self, finding: &Finding) -> bool {
        let is_ripe = |(pid, subject): &(u32, Subject)| {
            let Some(watched) = self.watched.get(pid) else {
                return finding.kind == Kind::DoorbellOverAdvance;
            };
            let mut halts = watched.halts().filter(|(halted, _)| halted == subject);
            finding.kind == Kind::DoorbellOverAdvance
                && matches!(watched.over_advance, Some((.., false)))
                || halts.any(|(_, since)| since.elapsed() >= self.options.stall)
        };
        finding.subjects.iter().any(is_ripe)
    }

    fn end_incidents(&mut self) -> Vec<Event> {
        let stall = self.options.stall;
        let mut events = Vec::new();
        self.open.retain(|open| {
            let left = open.stuck.iter().filter_map(|member| {
                self.watched
                    .get(&member.pid)
                    .filter(|watched| watched.inspector.member == *member)
            });
            let is_well = |watched: &Watched| {
                if open.is_over_advance {
                    watched.is_calm(stall)
                } else {
                    watched.has_recovered()
                }
            };
            let how = if left.clone().next().is_none() {
                Ending::Gone
            } else {
                Ending::Recovered
            };
            let has_ended = left.clone().all(is_well);
            events.extend(has_ended.then(|| Event::Ended {
                id: open.id,
                how,
                lasted: open.began.elapsed(),
            }));
            !has_ended
        });
        for watched in self.watched.values_mut() {
            if !self
                .open
                .iter()
                .any(|open| open.stuck.contains(&watched.inspector.member))
            {
                watched.stuck.clear();
                let past = watched
                    .over_advance
                    .take_if(|(_, last, is_reported)| *is_reported && last.elapsed() >= stall);
                watched.earlier_over_advance = past
                    .map(|(first, ..)| first)
                    .or(watched.earlier_over_advance.take());
            }
        }
        events
    }
}
