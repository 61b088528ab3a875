//! Watches processes for stalls, for as long as it is polled.

use std::{
    collections::BTreeMap,
    sync::mpsc,
    time::{Duration, Instant},
};

use super::{
    Hint,
    evidence::{Dump, Process},
    observer::{self, Observer},
};
use crate::{
    diagnose::{Kind, Rules, Subject, Verdict, diagnose, jobs},
    select::Member,
};

/// How long a poll waits for the processes. One that takes longer is heard at a later poll.
const PULSE_PATIENCE: Duration = Duration::from_millis(100);
const LOOK_PATIENCE: Duration = Duration::from_secs(10);
/// Threads are looked at, and a quiet process is searched for new queues, this often in each stall time.
const GLANCES: u32 = 4;
/// A busy process is searched after this many stall times.
const BUSY_SEARCH: u32 = 6;
/// Hints wait while a process blocks.
const MAX_HINTS: usize = 1 << 16;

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

pub struct Monitor {
    options: MonitorOptions,
    watched: BTreeMap<u32, Watched>,
    open: Vec<Open>,
    incidents: u64,
}

struct Watched {
    observer: Observer,
    glanced: Option<Instant>,
    /// From the last pulse, and from the last glance.
    stalls: Vec<(Subject, Instant)>,
    hidden_stalls: Vec<(Subject, Instant)>,
    /// When a doorbell last went too far, and whether that has been reported.
    over_advance: (Option<Instant>, bool),
    looked: Option<Instant>,
    /// What the first finding of its incident holds to be stuck, and where that was.
    stuck: Vec<(Subject, Option<u64>)>,
    has_moved: bool,
    reports: (mpsc::Sender<Report>, mpsc::Receiver<Report>),
}

/// What a pulse finds.
struct Report {
    stalls: Vec<(Subject, Instant)>,
    hidden_stalls: Option<Vec<(Subject, Instant)>>,
    over_advance: Option<Instant>,
    positions: Vec<(Subject, Option<u64>)>,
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
        Self { options, watched: BTreeMap::new(), open: Vec::new(), incidents: 0 }
    }

    /// Sets which processes are watched.
    pub fn watch(&mut self, members: &[Member]) {
        self.watched.retain(|_, watched| members.contains(&watched.observer.member));
        members.iter().for_each(|&member| self.add(member));
    }

    /// Watches one more. It is dropped when it ends.
    pub fn add(&mut self, member: Member) {
        if self.watched.get(&member.pid).is_none_or(|watched| watched.observer.member != member) {
            self.watched.insert(member.pid, Watched::new(member));
        }
    }

    /// Takes effect at the next poll. A hint about a process that is not watched is dropped.
    pub fn hint(&mut self, pid: u32, hint: Hint) {
        if let Some(watched) = self.watched.get_mut(&pid).filter(|watched| watched.observer.hints.len() < MAX_HINTS) {
            watched.observer.hints.push(hint);
        }
    }

    /// To be called several times in each stall time, and not on an async thread: it waits for a tenth of a second at
    /// most while all is well, and for seconds when it takes evidence.
    pub fn poll(&mut self) -> Vec<Event> {
        let stall = self.options.stall;
        self.watched.retain(|_, watched| watched.is_alive());
        self.watched.values_mut().for_each(|watched| watched.start_pulse(stall));
        let deadline = Instant::now() + PULSE_PATIENCE;
        self.watched.values_mut().for_each(|watched| watched.finish_pulse(deadline));

        let mut events = self.end_incidents();
        let is_in_incident = |member: &Member| self.open.iter().any(|open| open.job.contains(member));
        let due = self.watched.values().filter(|watched| watched.is_due(stall)).map(|watched| watched.observer.member);
        let due: Vec<_> = due.filter(|member| !is_in_incident(member)).map(|member| member.pid).collect();
        if !due.is_empty() {
            events.extend(self.begin_incidents(&due));
        }
        events
    }

    fn begin_incidents(&mut self, due: &[u32]) -> Vec<Event> {
        let is_free =
            |watched: &&mut Watched| !self.open.iter().any(|open| open.job.contains(&watched.observer.member));
        let mut observers: Vec<_> = self.watched.values_mut().filter(is_free).map(|it| &mut it.observer).collect();
        // Ranks do not stall at the same moment, and a later one must not pass for one that is still moving.
        let window = self.options.stall / 2;
        let node = observer::look(&mut observers, window, self.options.may_pause, Instant::now() + LOOK_PATIENCE);
        let mut events = Vec::new();
        for job in jobs(&node).into_iter().filter(|job| job.iter().any(|process| due.contains(&process.pid))) {
            let evidence = Dump { processes: job.into_iter().cloned().collect(), ..node.clone() };
            events.extend(self.judge(evidence).map(|incident| Event::Began(Box::new(incident))));
        }
        for watched in self.watched.values_mut().filter(|watched| due.contains(&watched.observer.member.pid)) {
            (watched.looked, watched.over_advance.1) = (Some(Instant::now()), watched.over_advance.0.is_some());
        }
        events
    }

    fn judge(&mut self, evidence: Dump) -> Option<Incident> {
        let verdict = diagnose(std::slice::from_ref(&evidence), &self.options.rules);
        let first = verdict.findings.first()?;
        let member = |pid: &u32| self.watched.get(pid).map(|watched| watched.observer.member);
        let job = evidence.processes.iter().filter_map(|process| member(&process.pid)).collect();
        let stuck = first.pids.iter().filter_map(member).collect();
        self.incidents += 1;
        let is_over_advance = first.kind == Kind::DoorbellOverAdvance;
        self.open.push(Open { id: self.incidents, began: Instant::now(), job, stuck, is_over_advance });
        for process in &evidence.processes {
            let Some(watched) = self.watched.get_mut(&process.pid) else { continue };
            let subjects = first.subjects.iter().filter(|(pid, _)| *pid == process.pid).map(|&(_, subject)| subject);
            watched.mark_stuck(subjects.collect(), process);
        }
        Some(Incident { id: self.incidents, verdict, evidence })
    }

    fn end_incidents(&mut self) -> Vec<Event> {
        let (stall, mut events) = (self.options.stall, Vec::new());
        self.open.retain(|open| {
            let left = open.stuck.iter().filter_map(|member| {
                self.watched.get(&member.pid).filter(|watched| watched.observer.member == *member)
            });
            let is_well =
                |watched: &Watched| if open.is_over_advance { watched.is_calm(stall) } else { watched.has_moved };
            let how = if left.clone().next().is_none() { Ending::Gone } else { Ending::Recovered };
            let has_ended = left.clone().all(is_well);
            events.extend(has_ended.then(|| Event::Ended { id: open.id, how, lasted: open.began.elapsed() }));
            !has_ended
        });
        for watched in self.watched.values_mut() {
            if !self.open.iter().any(|open| open.stuck.contains(&watched.observer.member)) {
                watched.stuck.clear();
            }
        }
        events
    }
}

impl Watched {
    fn new(member: Member) -> Self {
        Self {
            observer: Observer::new(member),
            glanced: None,
            stalls: Vec::new(),
            hidden_stalls: Vec::new(),
            over_advance: (None, false),
            looked: None,
            stuck: Vec::new(),
            has_moved: false,
            reports: mpsc::channel(),
        }
    }

    fn is_alive(&self) -> bool {
        let Member { pid, start } = self.observer.member;
        let stat = procfs::process::Process::new(pid.cast_signed()).and_then(|process| process.stat());
        stat.is_ok_and(|stat| stat.starttime == start && (stat.state != 'Z' || stat.num_threads > 1))
    }

    fn start_pulse(&mut self, stall: Duration) {
        let quiet = stall / GLANCES;
        let glances = self.glanced.is_none_or(|when| when.elapsed() >= quiet) || !self.hidden_stalls.is_empty();
        if glances || !self.stuck.is_empty() {
            self.observer.clock.tick();
            self.glanced = Some(Instant::now());
        }
        let marks = self.observer.clock.marks.iter().map(|(&tid, mark)| (tid, mark.is_running(), mark.since));
        let threads = glances.then(|| (marks.collect::<Vec<_>>(), self.observer.tids()));
        let (subjects, reports) = (self.stuck.clone(), self.reports.0.clone());
        self.observer.start(move |reader| {
            reader.search_if_due(quiet, stall.saturating_mul(BUSY_SEARCH));
            let _ = reports.send(Report {
                stalls: reader.stalls(),
                hidden_stalls: threads.map(|(threads, tids)| reader.hidden_stalls(&threads, &tids, quiet)),
                over_advance: reader.over_advance.as_ref().map(|(when, _)| *when),
                positions: subjects.into_iter().map(|(subject, _)| (subject, reader.position(subject))).collect(),
            });
        });
    }

    fn finish_pulse(&mut self, deadline: Instant) {
        self.observer.finish(deadline, |_| ());
        for report in self.reports.1.try_iter() {
            self.stalls = report.stalls;
            self.hidden_stalls = report.hidden_stalls.unwrap_or(std::mem::take(&mut self.hidden_stalls));
            self.over_advance.0 = report.over_advance;
            let mut in_memory = report.positions.iter().filter(|(subject, _)| !matches!(subject, Subject::Thread(_)));
            self.has_moved |= in_memory.any(|now| self.stuck.iter().any(|then| then.0 == now.0 && then.1 != now.1));
        }
        let woke =
            |&(subject, then): &(Subject, _)| matches!(subject, Subject::Thread(tid) if self.switches(tid) != then);
        self.has_moved |= self.stuck.iter().any(woke);
    }

    fn switches(&self, tid: u32) -> Option<u64> {
        self.observer.clock.marks.get(&tid).map(|mark| mark.switches)
    }

    /// The positions come from the evidence, so that nothing is missed that moved while it was judged.
    fn mark_stuck(&mut self, subjects: Vec<Subject>, process: &Process) {
        let position = |subject| match subject {
            Subject::Thread(tid) => self.switches(tid),
            Subject::Signal(handle) => process.signals.get(&handle).map(|value| value.cast_unsigned()),
            Subject::Waves => Some(1),
            Subject::Queue(_) => None,
        };
        let mut stuck: Vec<_> = subjects.into_iter().map(|subject| (subject, position(subject))).collect();
        self.observer.finish(Instant::now(), |reader| {
            let queues = stuck.iter_mut().filter(|(subject, _)| matches!(subject, Subject::Queue(_)));
            queues.for_each(|(subject, position)| *position = reader.position(*subject));
        });
        (self.stuck, self.has_moved) = (stuck, false);
    }

    /// Since when each thing that may be stuck has not moved.
    fn halts(&self) -> impl Iterator<Item = Instant> {
        let blocked = self.observer.clock.marks.values().filter(|mark| mark.state == 'D').map(|mark| mark.since);
        self.stalls.iter().chain(&self.hidden_stalls).map(|&(_, since)| since).chain(blocked)
    }

    /// A halt that a look has found harmless, such as a wait for a late rank, gets another each time its age doubles.
    fn is_due(&self, stall: Duration) -> bool {
        let is_due = |since: Instant| {
            let age_at_look = self.looked.map_or(Duration::ZERO, |looked| looked.saturating_duration_since(since));
            since.elapsed() >= if age_at_look >= stall { age_at_look * 2 } else { stall }
        };
        self.halts().any(is_due) || matches!(self.over_advance, (Some(_), false))
    }

    /// Whether it has gone a stall time since its last over-advance, and is not halted.
    fn is_calm(&self, stall: Duration) -> bool {
        self.over_advance.0.is_none_or(|when| when.elapsed() >= stall)
            && self.halts().all(|since| since.elapsed() < stall / 2)
    }
}
