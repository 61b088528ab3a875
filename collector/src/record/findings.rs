//! Turns over-advances and stalls into findings, through the same `diagnose` as `dump`.
//!
//! A stalled process emits nothing, so a [`Monitor`] polls each one. It gets from here what only a source can see.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use gpu_trace_common::record::{self, CallExit, Doorbell, Kind};
use zerocopy::FromBytes;

use super::lookout::Lookout;
use crate::{
    diagnose::{self, Rules, diagnose},
    event::{Batch, Cause, Event, NOT_RUNG, now},
    inspect::{self, Hint, Incident, MonitorOptions, evidence},
    kfd::NewQueue,
    row::{Diagnosis, OverAdvance},
    select::Member,
    target::{Memory, Target, deadline},
};

const PATIENCE: Duration = Duration::from_secs(2);

pub struct Findings {
    lookout: Lookout,
    stall: Duration,
    processes: HashMap<u32, Followed>,
    /// The process and cause of each of the monitor's open incidents.
    incidents: HashMap<u64, (u32, Cause)>,
}

#[derive(Default)]
struct Followed {
    /// With its libraries as they were at its last new queue, so that a stack can be named even after it has ended.
    view: Option<Arc<(Target, Memory)>>,
    has_over_advanced: bool,
}

impl Findings {
    pub fn start(options: MonitorOptions) -> Result<Self> {
        let (processes, incidents) = Default::default();
        Ok(Self { stall: options.stall, lookout: Lookout::start(options)?, processes, incidents })
    }

    /// Passes the events on, with findings in their places among them.
    pub fn add_to(&mut self, events: Vec<Event>) -> Vec<Event> {
        let mut all: Vec<_> = self.lookout.news().into_iter().filter_map(|news| self.incident(news)).collect();
        for event in events {
            let mut found = Vec::new();
            match &event {
                Event::Started { info, .. } => {
                    self.processes.insert(info.pid, Followed { view: view(info.pid), ..Followed::default() });
                    Member::of(info.pid).into_iter().for_each(|member| self.lookout.add(member));
                }
                Event::Ended { pid, .. } => _ = self.processes.remove(pid),
                Event::Records { batch, .. } => found = self.examine(batch),
                _ => {}
            }
            all.push(event);
            all.append(&mut found);
        }
        all
    }

    fn examine(&mut self, batch: &Batch) -> Vec<Event> {
        let (mut highest, mut grown, mut over_advances) = (HashMap::new(), HashSet::new(), Vec::new());
        for (pid, kind, bytes) in batch.records() {
            if kind == Kind::Doorbell
                && let Ok(Doorbell { queue_address, value, .. }) = FromBytes::read_from_bytes(bytes)
                && value != NOT_RUNG
            {
                highest.entry((pid, queue_address)).and_modify(|old| *old = value.max(*old)).or_insert(value);
            } else if kind == Kind::CallExit
                && let Some(queue) = CallExit::read_from_bytes(bytes).ok().as_ref().and_then(NewQueue::of)
            {
                highest.remove(&(pid, queue.address));
                self.lookout.hint(pid, Hint::ComputeQueue { address: queue.address });
                grown.insert(pid);
            } else if kind == Kind::QueueCreated {
                grown.insert(pid);
            } else if kind == Kind::OverAdvance {
                over_advances.extend(record::OverAdvance::read_from_prefix(bytes).map(|seen| (pid, seen)));
            }
        }
        highest.into_iter().for_each(|((pid, queue), value)| self.lookout.hint(pid, Hint::Doorbell { queue, value }));
        for pid in grown {
            // One that has kept us waiting is not asked again.
            let process = self.processes.get_mut(&pid).filter(|process| process.view.is_some());
            process.into_iter().for_each(|process| process.view = view(pid).or(process.view.take()));
        }
        over_advances.into_iter().filter_map(|(pid, (seen, stack))| self.over_advance(pid, seen, stack)).collect()
    }

    /// This needs no waiting, and its process may be gone before the monitor has had a look.
    fn over_advance(&mut self, pid: u32, seen: record::OverAdvance, stack: &[u8]) -> Option<Event> {
        let process = self.processes.get_mut(&pid)?;
        let record::OverAdvance { time, tid, queue, queue_address, value: doorbell, write_index, frame, .. } = seen;
        let is_first = !std::mem::replace(&mut process.has_over_advanced, true);
        let stack = stack.to_vec();
        let unwind = move |target: &Target, memory: &Memory| inspect::name_stack(target, memory, frame, stack);
        let frames = is_first.then(|| process.look(unwind)).flatten().unwrap_or_default();
        let stack = frames.clone();
        let seen = evidence::OverAdvance { queue: queue_address, doorbell, write_index, tid: Some(tid), frames };
        self.lookout.hint(pid, Hint::OverAdvance(seen.clone()));

        let queues = vec![evidence::Queue { address: queue_address, id: queue, write_index, ..Default::default() }];
        let processes = vec![evidence::Process { pid, queues, over_advance: Some(seen), ..Default::default() }];
        let verdict = diagnose(&[evidence::Dump { processes, ..Default::default() }], &Rules::default());
        let mut diagnosis = summarize(pid, verdict.findings.first().filter(|_| is_first)?);
        // The rest of the chain would tell of the queue's state now, which was not looked at.
        diagnosis.chain = stack.iter().map(|frame| format!("  {frame}")).collect();
        diagnosis.over_advance = Some(OverAdvance { queue, doorbell, write_index, stack });
        Some(Event::Found { pid, tid, cause: Cause::OverAdvance, since: time, diagnosis: diagnosis.into() })
    }

    fn incident(&mut self, news: inspect::Event) -> Option<Event> {
        match news {
            inspect::Event::Began(incident) => {
                let Incident { id, verdict, .. } = *incident;
                let finding = verdict.findings.first()?;
                let pid = *finding.pids.iter().find(|pid| self.processes.contains_key(pid))?;
                let is_over_advance = finding.kind == diagnose::Kind::DoorbellOverAdvance;
                let cause = if is_over_advance { Cause::OverAdvance } else { Cause::Stall(id) };
                self.incidents.insert(id, (pid, cause));
                let since = now().saturating_sub(self.stall.as_nanos() as u64);
                Some(Event::Found { pid, tid: pid, cause, since, diagnosis: summarize(pid, finding).into() })
            }
            inspect::Event::Ended { id, how, .. } => {
                let (pid, cause) = self.incidents.remove(&id).filter(|_| how == inspect::Ending::Recovered)?;
                self.processes.get_mut(&pid)?.has_over_advanced &= cause != Cause::OverAdvance;
                Some(Event::Recovered { pid, cause, time: now() })
            }
        }
    }
}

impl Followed {
    fn look<T: Send + 'static>(&mut self, look: impl FnOnce(&Target, &Memory) -> T + Send + 'static) -> Option<T> {
        let view = self.view.clone()?;
        deadline::within(PATIENCE, move || look(&view.0, &view.1)).inspect_err(|_| self.view = None).ok()
    }
}

fn view(pid: u32) -> Option<Arc<(Target, Memory)>> {
    let open = move || {
        let target = Target::open(pid).ok()?;
        let memory = target.memory().ok().filter(|memory| !memory.maps().is_empty())?;
        Some(Arc::new((target, memory)))
    };
    deadline::within(PATIENCE, open).ok()?
}

fn summarize(pid: u32, finding: &diagnose::Finding) -> Diagnosis {
    let lines = finding.chain.iter().flat_map(|link| {
        let indent = "  ".repeat(link.depth);
        let details = link.details.iter().map(|detail| format!("{indent}    {detail}")).collect::<Vec<_>>();
        std::iter::once(format!("{indent}{}", link.text)).chain(details)
    });
    Diagnosis {
        kind: finding.kind.name().into(),
        certainty: if finding.certainty == diagnose::Certainty::Proven { "proven" } else { "suspected" }.into(),
        alternatives: finding.alternatives.iter().map(|kind| kind.name().into()).collect(),
        pids: finding.pids.clone(),
        kernels: finding.kernels.clone(),
        // Whoever shows it names the process.
        summary: finding.summary.trim_start_matches(&format!("pid {pid}: ")).into(),
        chain: lines.collect(),
        over_advance: None,
    }
}
