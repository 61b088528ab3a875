//! One watched process: what in it has stood still, and since when.

use std::{
    sync::mpsc,
    time::{Duration, Instant},
};

use gpu_trace_model::evidence::{OverAdvance, Process, Subject};
use gpu_trace_process::{
    inspect::{exited::ExitInfo, inspector::ProcessInspector},
    life::{Life, life_of},
    select::Member,
};

/// A program can go on for a while after an over-advance before it comes to wait for what that has broken.
const AFTERMATH: Duration = Duration::from_secs(3);
/// Threads are looked at, and a quiet process is searched for new queues, this often in each stall time.
const GLANCES: u32 = 4;
/// A busy process is searched after this many stall times.
const BUSY_SEARCH: u32 = 6;

pub struct Watched {
    pub inspector: ProcessInspector,
    glanced: Option<Instant>,
    /// From the last poll, and from the last glance.
    stalls: Vec<(Subject, Instant)>,
    hidden_stalls: Vec<(Subject, Instant)>,
    /// The first doorbell that went too far, when the last did, and whether that has been reported.
    pub over_advance: Option<(OverAdvance, Instant, bool)>,
    /// One that seemed to have done no harm. The hang that it leads to can come at any time.
    pub earlier_over_advance: Option<OverAdvance>,
    pub exit_info: ExitInfo,
    pub queues: usize,
    pub silent_polls: u32,
    pub looked: Option<Instant>,
    /// What the first finding of its incident holds to be stuck, and where that was.
    pub stuck: Vec<(Subject, Option<u64>)>,
    has_moved: bool,
    reports: (mpsc::Sender<Report>, mpsc::Receiver<Report>),
}

/// What a poll finds.
struct Report {
    stalls: Vec<(Subject, Instant)>,
    hidden_stalls: Option<Vec<(Subject, Instant)>>,
    queues: usize,
    positions: Vec<(Subject, Option<u64>)>,
}

impl Watched {
    pub fn new(member: Member) -> Self {
        Self {
            inspector: ProcessInspector::new(member),
            glanced: None,
            stalls: Vec::new(),
            hidden_stalls: Vec::new(),
            over_advance: None,
            earlier_over_advance: None,
            exit_info: ExitInfo::default(),
            queues: 0,
            silent_polls: 0,
            looked: None,
            stuck: Vec::new(),
            has_moved: false,
            reports: mpsc::channel(),
        }
    }

    pub fn is_alive(&self) -> bool {
        let Member { pid, start } = self.inspector.member;
        procfs::process::Process::new(pid.cast_signed()).is_ok_and(|process| {
            process.stat().is_ok_and(|stat| stat.starttime == start)
                && life_of(&process) != Life::Over
        })
    }

    /// The queues of a dying process vanish some time before it does, which is no recovery.
    pub fn has_recovered(&self) -> bool {
        let statm =
            || procfs::process::Process::new(self.inspector.member.pid.cast_signed())?.statm();
        self.has_moved && statm().is_ok_and(|statm| statm.size > 0)
    }

    pub fn start_pulse(&mut self, stall: Duration) {
        let quiet = stall / GLANCES;
        let glances = self.glanced.is_none_or(|when| when.elapsed() >= quiet)
            || !self.hidden_stalls.is_empty();
        if glances || !self.stuck.is_empty() {
            self.inspector.thread_states.tick();
            self.glanced = Some(Instant::now());
        }
        let states = self
            .inspector
            .thread_states
            .states
            .iter()
            .map(|(&tid, mark)| (tid, mark.is_running(), mark.since));
        let threads = glances.then(|| (states.collect::<Vec<_>>(), self.inspector.tids()));
        let subjects = self.stuck.clone();
        let reports = self.reports.0.clone();
        self.inspector.start(move |reader| {
            reader.search_if_due(quiet, stall.saturating_mul(BUSY_SEARCH));
            let _ = reports.send(Report {
                stalls: reader.stalls(),
                hidden_stalls: threads
                    .map(|(threads, tids)| reader.hidden_stalls(&threads, &tids, quiet)),
                queues: reader.queue_count(),
                positions: subjects
                    .into_iter()
                    .map(|(subject, _)| (subject, reader.position(subject)))
                    .collect(),
            });
            reader.update_memento();
        });
    }

    pub fn finish_pulse(&mut self, deadline: Instant) {
        self.inspector.finish(deadline, |_| ());
        self.silent_polls = self.silent_polls.saturating_add(1);
        for report in self.reports.1.try_iter() {
            self.stalls = report.stalls;
            self.hidden_stalls = report
                .hidden_stalls
                .unwrap_or(std::mem::take(&mut self.hidden_stalls));
            self.queues = report.queues;
            self.silent_polls = 0;
            let mut in_memory = report
                .positions
                .iter()
                .filter(|(subject, _)| !matches!(subject, Subject::Thread(_)));
            self.has_moved |= in_memory.any(|now| {
                self.stuck
                    .iter()
                    .any(|then| then.0 == now.0 && then.1 != now.1)
            });
        }
        let woke = |&(subject, then): &(Subject, _)| matches!(subject, Subject::Thread(tid) if self.switches(tid) != then);
        self.has_moved |= self.stuck.iter().any(woke);
    }

    fn switches(&self, tid: u32) -> Option<u64> {
        self.inspector
            .thread_states
            .states
            .get(&tid)
            .map(|mark| mark.switches)
    }

    /// The positions come from the evidence, so that nothing is missed that moved while it was judged.
    pub fn mark_stuck(&mut self, subjects: Vec<Subject>, process: &Process) {
        let position = |subject| match subject {
            Subject::Thread(tid) => self.switches(tid),
            Subject::Signal(handle) => process
                .signals
                .get(&handle)
                .map(|value| value.cast_unsigned()),
            Subject::Waves => Some(1),
            Subject::Queue(_) => None,
        };
        let mut stuck: Vec<_> = subjects
            .into_iter()
            .map(|subject| (subject, position(subject)))
            .collect();
        self.inspector.finish(Instant::now(), |reader| {
            let queues = stuck
                .iter_mut()
                .filter(|(subject, _)| matches!(subject, Subject::Queue(_)));
            for (subject, position) in queues {
                *position = reader.position(*subject);
            }
        });
        self.stuck = stuck;
        self.has_moved = false;
    }

    /// Since when each thing that may be stuck has not moved.
    pub fn halts(&self) -> impl Iterator<Item = (Subject, Instant)> {
        let blocked = self
            .inspector
            .thread_states
            .states
            .iter()
            .filter(|(_, mark)| mark.state == 'D');
        self.stalls
            .iter()
            .chain(&self.hidden_stalls)
            .copied()
            .chain(blocked.map(|(&tid, mark)| (Subject::Thread(tid), mark.since)))
    }

    /// A halt that a look has found harmless, such as a wait for a late rank, gets another each time its age doubles.
    pub fn is_due(&self, stall: Duration) -> bool {
        let is_due = |(_, since): (Subject, Instant)| {
            let age_at_look = self.looked.map_or(Duration::ZERO, |looked| {
                looked.saturating_duration_since(since)
            });
            since.elapsed()
                >= if age_at_look >= stall {
                    age_at_look * 2
                } else {
                    stall
                }
        };
        self.halts().any(is_due) || matches!(self.over_advance, Some((.., false)))
    }

    /// Whether it has gone on since its last over-advance for long enough to show a hang, and is not halted.
    pub fn is_calm(&self, stall: Duration) -> bool {
        self.over_advance
            .as_ref()
            .is_none_or(|(_, last, _)| last.elapsed() >= stall.saturating_add(AFTERMATH))
            && self.halts().all(|(_, since)| since.elapsed() < stall / 2)
    }
}
