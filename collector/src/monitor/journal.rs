//! The last things that eBPF saw each process do, in case it dies.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
};

use gpu_trace_capture::event::Event;
use gpu_trace_common::record::{CallExit, Doorbell, IOCTL, Kind};
use gpu_trace_model::{
    row::{Ending, Value},
    symbols::Symbols,
};
use gpu_trace_process::{
    inspect::{ExitInfo, LAST_LAUNCHES, launch_text},
    kfd,
};
use nix::{errno::Errno, sys::signal::Signal};
use zerocopy::FromBytes;

const LAST_CALLS: usize = 16;
/// A program that compiles kernels as it goes can load any number.
const MAX_CODE_OBJECTS: usize = 4096;

/// The journal keeps the last driver calls and launches of each process, by pid.
#[derive(Default)]
pub struct Journal(HashMap<u32, Page>);

#[derive(Default)]
struct Page {
    calls: VecDeque<CallExit>,
    launches: VecDeque<Doorbell>,
    /// The symbols of each code object, by its load delta.
    code: BTreeMap<u64, Arc<Symbols>>,
}

impl Journal {
    /// Returns the last events of a process that this event ends.
    pub fn take(&mut self, event: &Event) -> Option<(u32, ExitInfo)> {
        match event {
            Event::Started { info, .. } => _ = self.0.insert(info.pid, Page::default()),
            Event::Code {
                pid,
                load_delta,
                symbols: Some(symbols),
            } => {
                let code = &mut self.0.get_mut(pid)?.code;
                if code.len() == MAX_CODE_OBJECTS {
                    code.pop_last();
                }
                code.insert(*load_delta, Arc::clone(symbols));
            }
            Event::Records { batch, .. } => {
                for (pid, kind, bytes) in batch.records() {
                    let _ = self.note(pid, kind, bytes);
                }
            }
            Event::Ended { pid, ending, .. } => {
                let page = self.0.remove(pid).filter(|_| *ending != Ending::Exec)?;
                return Some((*pid, page.exit_info(*ending)));
            }
            _ => {}
        }
        None
    }

    fn note(&mut self, pid: u32, kind: Kind, bytes: &[u8]) -> Option<()> {
        let page = self.0.get_mut(&pid)?;
        if kind == Kind::CallExit {
            let call = CallExit::read_from_bytes(bytes)
                .ok()
                .filter(|exit| exit.call & IOCTL != 0)?;
            push(&mut page.calls, call, LAST_CALLS);
        } else if kind == Kind::Doorbell {
            let launch = Doorbell::read_from_bytes(bytes)
                .ok()
                .filter(|it| it.packet.dispatch().is_some())?;
            push(&mut page.launches, launch, LAST_LAUNCHES);
        }
        Some(())
    }
}

fn push<T>(last: &mut VecDeque<T>, item: T, limit: usize) {
    if last.len() == limit {
        last.pop_front();
    }
    last.push_back(item);
}

impl Page {
    fn exit_info(self, ending: Ending) -> ExitInfo {
        let ending = match ending {
            Ending::Exited(status) => Some(format!("exit status {status}")),
            Ending::Killed { signal } => Some(format!(
                "killed by {}",
                Signal::try_from(signal).map_or("a real-time signal", Signal::as_str)
            )),
            _ => None,
        };
        let launch = |launch: &Doorbell| {
            launch_text(self.kernel(launch).as_deref(), launch.queue, launch.index)
        };
        ExitInfo {
            ending,
            launches: self.launches.iter().map(launch).collect(),
            calls: self.calls.iter().map(call_text).collect(),
        }
    }

    fn kernel(&self, launch: &Doorbell) -> Option<Arc<str>> {
        let address = launch.packet.dispatch()?.kernel_object;
        let (start, symbols) = self.code.range(..=address).next_back()?;
        symbols.name_at(address - start)
    }
}

/// Writes a call as `AMDKFD_IOC_FREE_MEMORY_OF_GPU(handle=0x12)`, with its error if it failed.
fn call_text(exit: &CallExit) -> String {
    let (name, fields) = kfd::decode(exit.call as u8, &exit.arguments);
    let fields = fields.into_iter().map(|(name, value)| match value {
        Value::Signed(number) => format!("{name}={number}"),
        Value::Unsigned(number) => format!("{name}={number}"),
        Value::Hex(number) | Value::Stream(number, _) => format!("{name}={number:#x}"),
        Value::Text(text) => format!("{name}={text}"),
    });
    let mut text = format!("{name}({})", fields.collect::<Vec<_>>().join(", "));
    if exit.result < 0 {
        let error = Errno::from_raw(exit.result.unsigned_abs() as i32);
        text += &format!(" failed, {error}");
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpu_trace_capture::event::{Events, Source};
    use gpu_trace_model::row::ProcessInfo;

    #[test]
    fn only_the_last_calls_are_kept_and_only_until_the_end() {
        let mut events = Events::default();
        let mut journal = Journal::default();
        events.push(Event::Started {
            info: ProcessInfo {
                pid: 7,
                ..Default::default()
            },
            gpus: Vec::new(),
        });
        for handle in 0..100 {
            let arguments = [handle, 0, 0, 0, 0, 0, 0, 0];
            let result = if handle == 99 { -22 } else { 0 };
            events.record(
                Source::Ebpf,
                7,
                &CallExit {
                    time: 0,
                    tid: 7,
                    call: IOCTL | 0x17,
                    result,
                    arguments,
                },
            );
        }
        events.push(Event::Ended {
            pid: 7,
            time: 0,
            ending: Ending::Killed { signal: 9 },
        });
        let (_, exit_info) = events
            .take()
            .iter()
            .find_map(|event| journal.take(event))
            .unwrap();
        assert_eq!(
            (exit_info.ending.as_deref(), exit_info.calls.len()),
            (Some("killed by SIGKILL"), LAST_CALLS)
        );
        let last = "AMDKFD_IOC_FREE_MEMORY_OF_GPU(handle=0x63) failed, EINVAL: Invalid argument";
        assert_eq!(exit_info.calls.last().unwrap(), last);
        assert!(journal.0.is_empty());
    }
}
