//! Notices when a recording lacks, as a whole, something that was asked for: the GPU times of a process, or any counts.

use gpu_trace_model::row::{LaunchOutcome, ProcessId, Row, UntimedReason};
use rustc_hash::{FxHashMap, FxHashSet};

use super::kernels::INTERNAL;
use crate::link::NoAgent;

/// An agent calls before its process can launch anything, and waits this long to be heard.
const AGENT_PATIENCE_NS: u64 = 5_000_000_000;

/// Follows the rows of a recording, and says what is missing from them.
#[derive(Default)]
pub struct Omissions {
    /// Every process is meant to get GPU times.
    pub expects_times: bool,
    pub expects_counts: bool,
    /// The processes that have no timed kernel so far.
    untimed: FxHashMap<ProcessId, Untimed>,
    /// The pids of the processes whose lack has been explained.
    explained: FxHashSet<u32>,
    has_timed: bool,
    has_selected: bool,
    has_counted: bool,
    /// The first omission, which fails `--exact`.
    pub first: Option<String>,
}

#[derive(Default)]
struct Untimed {
    pid: u32,
    no_agent: Option<NoAgent>,
    /// Why its first kernel has no times, if an agent could tell.
    reason: Option<UntimedReason>,
    /// When it was first known, or else presumed, to have launched a kernel.
    since: Option<u64>,
    is_presumed: bool,
}

impl Omissions {
    pub fn add(&mut self, row: &Row, now: u64) {
        match row {
            Row::Process(process) if self.expects_times => {
                let untimed = Untimed {
                    pid: process.info.pid,
                    ..Untimed::default()
                };
                self.untimed.insert(process.id, untimed);
            }
            Row::Dispatch(dispatch) => {
                self.untimed.remove(&dispatch.thread.process);
                self.has_timed = true;
                if let Some(measurement) = &dispatch.measurement {
                    self.has_selected = true;
                    self.has_counted |= !measurement.readings.is_empty();
                }
            }
            Row::Launch(launch) => {
                let reason = match launch.outcome {
                    LaunchOutcome::Unknown => None,
                    LaunchOutcome::Untimed(reason) => Some(reason),
                    _ => return,
                };
                if let Some(untimed) = self.untimed.get_mut(&launch.thread.process)
                    && *launch.kernel_name != *INTERNAL
                {
                    untimed.since.get_or_insert(now);
                    untimed.reason = untimed.reason.or(reason);
                }
            }
            _ => {}
        }
    }

    /// Notes why a process will have had no agent, if none calls. Without eBPF its launches cannot be seen, so it
    /// `is_presumed` to make some.
    pub fn awaits_agent(&mut self, id: ProcessId, why: NoAgent, is_presumed: bool, now: u64) {
        if let Some(untimed) = self.untimed.get_mut(&id) {
            untimed.no_agent = Some(why);
            untimed.is_presumed = is_presumed;
            if is_presumed {
                untimed.since = Some(now);
            }
        }
    }

    pub fn linked(&mut self, id: ProcessId) {
        if let Some(untimed) = self.untimed.get_mut(&id) {
            *untimed = Untimed {
                pid: untimed.pid,
                ..Untimed::default()
            };
        }
    }

    pub fn explained(&mut self, pid: u32) {
        self.explained.insert(pid);
    }

    /// Returns a remark on each process that has launched kernels, and whose agent can no longer be expected.
    pub fn overdue(&mut self, now: u64) -> Vec<Row> {
        let is_overdue = |_: &ProcessId, untimed: &mut Untimed| match untimed.no_agent {
            Some(why) if why.is_certain() => untimed.since.is_some(),
            Some(_) => !untimed.is_presumed && untimed.has_waited(now),
            None => false,
        };
        let overdue: Vec<_> = self.untimed.extract_if(is_overdue).collect();
        overdue
            .into_iter()
            .filter_map(|(_, untimed)| self.explain(&untimed))
            .collect()
    }

    /// Returns a remark, if the process has launched kernels and none has been timed.
    pub fn end(&mut self, id: ProcessId, pid: u32, is_running: bool, now: u64) -> Option<Row> {
        // One that runs on may still be opening the runtime.
        let is_certain =
            |untimed: &Untimed| !(untimed.is_presumed && is_running) || untimed.has_waited(now);
        let untimed = self.untimed.remove(&id).filter(is_certain);
        let remark = untimed.and_then(|untimed| self.explain(&untimed));
        self.explained.remove(&pid);
        remark
    }

    fn explain(&mut self, untimed: &Untimed) -> Option<Row> {
        let pid = untimed.pid;
        if untimed.since.is_none() || self.explained.contains(&pid) {
            return None;
        }
        let why = match (untimed.no_agent, untimed.reason) {
            (Some(no_agent), _) => no_agent.text().to_owned(),
            (None, Some(reason)) => format!("its first kernel has none because {}", reason.text()),
            (None, None) => "no agent saw it launch its kernels".to_owned(),
        };
        self.note(format!("process {pid} gets no GPU times: {why}"));
        Some(Row::Remark(format!(
            "Process {pid} gets no GPU times: {why}."
        )))
    }

    /// Returns a remark, if counters were asked for and the recording has none.
    pub fn finish(&mut self) -> Option<Row> {
        if !self.expects_counts || self.has_counted {
            return None;
        }
        let why = if self.has_selected {
            "none of those that were selected could be measured, for the reasons in the other remarks"
        } else if self.has_timed {
            "the filters selected none, unless another remark gives a reason"
        } else {
            "none was timed"
        };
        self.note(format!("no kernel was counted: {why}"));
        Some(Row::Remark(format!("No kernel was counted: {why}.")))
    }

    pub fn note(&mut self, omission: String) {
        self.first.get_or_insert(omission);
    }
}

impl Untimed {
    fn has_waited(&self, now: u64) -> bool {
        self.since
            .is_some_and(|since| now.saturating_sub(since) >= AGENT_PATIENCE_NS)
    }
}
