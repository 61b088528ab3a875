//! Turns over-advances and stalls into findings, through the same `gpu_trace_diagnose` as `dump`.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use anyhow::Result;
use gpu_trace_capture::event::{Cause, Event};
use gpu_trace_common::{record, shadow::MAX_QUEUES};
use gpu_trace_diagnose::{self, Rules, diagnose};
use gpu_trace_model::{evidence, row::OverAdvance};
use gpu_trace_process::clock::now;

use crate::monitor::{
    self, Incident, MonitorOptions,
    hints::{FirstOverAdvance, HintSource},
};

pub struct Findings {
    hint_source: HintSource,
    stall: Duration,
    /// The process and cause of each of the monitor's open incidents.
    incidents: HashMap<u64, (u32, Cause)>,
    /// The ids of such queues, by pid.
    over_advanced: HashMap<u32, HashSet<u64>>,
}

impl Findings {
    pub fn start(options: MonitorOptions) -> Result<Self> {
        Ok(Self {
            stall: options.stall,
            hint_source: HintSource::start(options, true)?,
            incidents: HashMap::new(),
            over_advanced: HashMap::new(),
        })
    }

    /// Passes the events on, with findings in their places among them.
    pub fn add_to(&mut self, events: Vec<Event>) -> Vec<Event> {
        let news = self
            .hint_source
            .polls()
            .into_iter()
            .flat_map(|poll| poll.events);
        let mut all: Vec<_> = news.filter_map(|news| self.incident(news)).collect();
        for event in events {
            let over_advances = self.hint_source.take(&event);
            let others = self.other_queues(&event);
            all.push(event);
            all.extend(
                over_advances
                    .into_iter()
                    .filter_map(over_advance)
                    .chain(others),
            );
        }
        all
    }

    /// A process has one finding for its over-advances, so each further queue gets a remark.
    fn other_queues(&mut self, event: &Event) -> Vec<Event> {
        let mut remarks = Vec::new();
        if let Event::Ended { pid, .. } = event {
            self.over_advanced.remove(pid);
        } else if let Event::Records { batch, .. } = event {
            for (pid, record) in batch.records() {
                let record::Decoded::OverAdvance(seen, _) = record else {
                    continue;
                };
                let record::OverAdvance {
                    tid,
                    queue,
                    value,
                    write_index,
                    ..
                } = seen;
                let queues = self.over_advanced.entry(pid).or_default();
                if queues.len() < MAX_QUEUES && queues.insert(queue) && queues.len() > 1 {
                    remarks.push(Event::Remark(format!(
                        "Process {pid} has over-advanced queue {queue} too: thread {tid} rang it with {value}, \
                         while its write index was {write_index}."
                    )));
                }
            }
        }
        remarks
    }

    fn incident(&mut self, news: monitor::Event) -> Option<Event> {
        match news {
            monitor::Event::Began(incident) => {
                let Incident {
                    id,
                    verdict,
                    evidence,
                } = *incident;
                let finding = verdict.findings.first()?;
                let pid = *finding
                    .pids
                    .iter()
                    .find(|&&pid| self.hint_source.follows(pid))?;
                let is_over_advance = finding.kind == gpu_trace_diagnose::Kind::DoorbellOverAdvance;
                // A recording has its crashes from the agent, which knows more of them.
                if !is_over_advance && evidence.processes.iter().any(|it| it.ended.is_some()) {
                    return None;
                }
                let cause = if is_over_advance {
                    Cause::OverAdvance
                } else {
                    Cause::Stall(id)
                };
                self.incidents.insert(id, (pid, cause));
                let since = now().saturating_sub(self.stall.as_nanos() as u64);
                let diagnosis = finding.for_recording(pid, Some(&evidence));
                Some(Event::Found {
                    pid,
                    tid: pid,
                    cause,
                    since,
                    diagnosis: diagnosis.into(),
                })
            }
            monitor::Event::Ended { id, how, .. } => {
                let (pid, cause) = self
                    .incidents
                    .remove(&id)
                    .filter(|_| how == monitor::Ending::Recovered)?;
                self.hint_source.follows(pid).then(|| Event::Recovered {
                    pid,
                    cause,
                    time: now(),
                })
            }
        }
    }
}

/// This needs no waiting, and its process may be gone before the monitor has had a look.
fn over_advance(
    FirstOverAdvance {
        pid,
        record,
        evidence: seen,
    }: FirstOverAdvance,
) -> Option<Event> {
    let record::OverAdvance {
        time,
        tid,
        queue,
        queue_address,
        value: doorbell,
        write_index,
        ..
    } = record;
    let stack = seen.frames.clone();
    let queues = vec![evidence::Queue {
        address: queue_address,
        id: queue,
        write_index,
        ..Default::default()
    }];
    let processes = vec![evidence::Process {
        pid,
        queues,
        over_advance: Some(seen),
        ..Default::default()
    }];
    let verdict = diagnose(
        &[evidence::Dump {
            processes,
            ..Default::default()
        }],
        &Rules::default(),
    );
    let mut diagnosis = verdict.findings.first()?.for_recording(pid, None);
    // The rest of the chain would tell of the queue's state now, which was not looked at.
    diagnosis.chain = stack.iter().map(|frame| format!("  {frame}")).collect();
    diagnosis.over_advance = Some(OverAdvance {
        queue,
        doorbell,
        write_index,
        stack,
    });
    Some(Event::Found {
        pid,
        tid,
        cause: Cause::OverAdvance,
        since: time,
        diagnosis: diagnosis.into(),
    })
}
