//! The driver's stream of events. Unlike the kernel log it tells of every eviction and restore, but only from now on.

use std::{collections::VecDeque, path::Path, time::Instant};

use gpu_trace_common::timeline::SmiEventKind;
use gpu_trace_model::evidence::{DriverEvent, DriverEventKind};

use super::{
    claimants::{Claimants, inner_pid},
    smi_line,
};
use crate::{inspect::thread_states::milliseconds, outside::ProcessHandle, smi_relay::Relay};

const VM_FAULT: u8 = 1;
const PRE_RESET: u8 = 3;
const EVICTION: u8 = SmiEventKind::Eviction as u8;
const RESTORE: u8 = SmiEventKind::Restore as u8;
const TRIGGERS: [&str; 6] = [
    "SVM",
    "user memory",
    "TTM",
    "suspend",
    "CRIU checkpoint",
    "CRIU restore",
];
const MAX_EVENTS: usize = 32;

/// A listener keeps the last events that concern one process.
#[derive(Default)]
pub struct Listener {
    /// It is `None` while nothing is to be heard, and holds `None` if the relay could not be started.
    relay: Option<Option<Relay>>,
    claimants: Claimants,
    /// The threads that the process had when it first had a queue. A fault may be read only after their end.
    early_threads: Vec<u32>,
    events: VecDeque<(Instant, u32, DriverEvent)>,
}

/// This is whom an event is about, in the driver's terms.
#[derive(Debug, PartialEq)]
enum About {
    Gpu,
    /// The pid is the host's, or that of the process's own namespace.
    Process(u32),
    /// The thread that set up the process's address space on the GPU, by its id on the host.
    Thread(u32),
}

impl Listener {
    /// Does nothing if it has been started.
    pub fn start(&mut self, target: &ProcessHandle, gpu_ids: &[u32]) {
        if self.relay.is_none() {
            let tasks = target.process().tasks().into_iter().flatten().flatten();
            self.early_threads = tasks.map(|task| task.tid.cast_unsigned()).collect();
            let events = [VM_FAULT, PRE_RESET, EVICTION, RESTORE];
            self.relay = Some(Relay::start(target.pid(), gpu_ids, &events).ok());
        }
    }

    pub fn stop(&mut self) {
        self.relay = None;
    }

    /// Must be called often, as events are timed by it.
    pub fn drain(&mut self, target: &ProcessHandle, host_pid: Option<u32>) {
        let Some(Some(relay)) = &mut self.relay else {
            return;
        };
        for (gpu_id, line) in relay.events() {
            let Some((about, mut event)) = parse(&line) else {
                continue;
            };
            let is_ours = match about {
                About::Gpu => true,
                About::Process(pid) => {
                    Some(pid) == host_pid || Some(pid) == inner_pid(target.pid())
                }
                // From inside a container, the host's id is known only for the main thread.
                About::Thread(tid) if host_pid != Some(target.pid()) => Some(tid) == host_pid,
                About::Thread(tid) => {
                    self.early_threads.contains(&tid)
                        || Path::new(&format!("/proc/{}/task/{tid}", target.pid())).exists()
                }
            };
            if !is_ours {
                continue;
            }
            if let About::Process(pid) = about {
                let claimants = self.claimants.of(target, pid, gpu_id);
                event.names_process = claimants.iter().all(|&it| Some(it) == host_pid);
            }
            self.events.push_back((Instant::now(), gpu_id, event));
        }
        self.events
            .drain(..self.events.len().saturating_sub(MAX_EVENTS));
    }

    /// The events that have happened on these GPUs.
    pub fn events(&self, gpu_ids: &[u32]) -> impl Iterator<Item = DriverEvent> {
        let events = self
            .events
            .iter()
            .filter(|(_, gpu_id, _)| gpu_ids.contains(gpu_id));
        events.map(|(when, _, event)| DriverEvent {
            ago_ms: milliseconds(when.elapsed()),
            ..event.clone()
        })
    }
}

fn parse(line: &str) -> Option<(About, DriverEvent)> {
    let words: Vec<_> = line.split_whitespace().collect();
    let (about, kind, text) = match (u8::from_str_radix(words.first()?, 16).ok()?, &words[1..]) {
        (VM_FAULT, [task, ..]) => {
            let tid = u32::from_str_radix(task.split(':').next()?, 16).ok()?;
            (
                About::Thread(tid),
                DriverEventKind::MemoryFault,
                "a VM fault".to_owned(),
            )
        }
        (PRE_RESET, [_, cause @ ..]) => (
            About::Gpu,
            DriverEventKind::Reset,
            format!("a GPU reset {}", cause.join(" ")),
        ),
        (EVICTION, _) => {
            let (pid, event) = smi_line::parse(line)?;
            let trigger = TRIGGERS
                .get(usize::from(event.detail))
                .map_or_else(|| event.detail.to_string(), ToString::to_string);
            (
                About::Process(pid),
                DriverEventKind::Eviction,
                format!("a queue eviction, triggered by {trigger}"),
            )
        }
        (RESTORE, _) => {
            // R says that the restore has been put off.
            let (pid, _) =
                smi_line::parse(line).filter(|(_, event)| event.detail != u16::from(b'R'))?;
            (
                About::Process(pid),
                DriverEventKind::Restore,
                "a queue restore".into(),
            )
        }
        _ => return None,
    };
    let event = DriverEvent {
        kind,
        ago_ms: 0,
        names_process: about != About::Gpu,
        text: text.trim_end().into(),
    };
    Some((about, event))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_event_says_whom_it_is_about() {
        for (line, about, text) in [
            (
                "9 1000 -42 1092 1",
                About::Process(42),
                "a queue eviction, triggered by user memory",
            ),
            ("a 2000 -42 1092 0", About::Process(42), "a queue restore"),
            ("1 2a:python", About::Thread(42), "a VM fault"),
            ("3 1 HWS hang", About::Gpu, "a GPU reset HWS hang"),
        ] {
            let (found, event) = parse(line).unwrap();
            assert_eq!((found, &*event.text), (about, text));
        }
        assert_eq!(
            ["a 2000 -42 1092 R", "9", ""].map(parse),
            [const { None }; 3]
        );
    }
}
