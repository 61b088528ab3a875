//! The lines of the kernel log that are about a process, or about its GPUs in its lifetime.

use std::{
    fs::File,
    io::{ErrorKind, Read},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    sync::LazyLock,
    time::Duration,
};

use anyhow::Result;
use gpu_trace_model::evidence::{DriverEvent, DriverEventKind};
use nix::time::{ClockId, clock_gettime};
use regex::Regex;

use crate::{
    inspect::thread_states::milliseconds,
    outside::{Memory, ProcessHandle, topology::Gpu},
};

const LOG: &str = "/dev/kmsg";
const MAX_LOG_BYTES: usize = 32 << 20;
const MAX_EVENTS: usize = 32;

/// This identifies the process that the log's lines must be about.
struct Subject {
    pid: u32,
    /// When it started, and the present, on the log's clock.
    lifetime: (Duration, Duration),
    /// Its GPUs, as the log names PCI devices.
    devices: Vec<String>,
}

pub fn events(target: &ProcessHandle, memory: &Memory, gpus: &[&Gpu]) -> Result<Vec<DriverEvent>> {
    let own = || {
        File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(LOG)
    };
    let log = read(target.open_system_file(Path::new(LOG)).or_else(|_| own())?);
    let [now, since_boot] = [ClockId::CLOCK_MONOTONIC, ClockId::CLOCK_BOOTTIME]
        .map(|id| clock_gettime(id).map(Duration::from));
    let started =
        Duration::from_secs(target.process().stat()?.starttime) / procfs::ticks_per_second() as u32;
    let lifetime = (
        now?.saturating_sub(since_boot?.saturating_sub(started)),
        now?,
    );
    let device = |gpu: &&Gpu| {
        let domain = gpu.address.pci_domain;
        let place = gpu.address.pci_location;
        format!("{domain:04x}:{:02x}:{:02x}.", place >> 8, place >> 3 & 0x1f)
    };
    let mut events = Subject {
        pid: target.pid(),
        lifetime,
        devices: gpus.iter().map(device).collect(),
    }
    .events_in(&log);
    // An eviction is logged with no more than the address of one of the queue's buffers.
    for event in events
        .iter_mut()
        .filter(|event| event.kind == DriverEventKind::Eviction)
    {
        let address = event
            .text
            .split([' ', ','])
            .find_map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok());
        event.names_process |= address.is_some_and(|address| memory.mapping(address).is_some());
    }
    Ok(events)
}

/// The device gives a record for each read, and EPIPE where some were overwritten.
fn read(mut file: File) -> String {
    let mut log = Vec::new();
    let mut record = [0; 8192];
    while log.len() < MAX_LOG_BYTES {
        match file.read(&mut record) {
            Ok(length @ 1..) => log.extend(&record[..length]),
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
            _ => break,
        }
    }
    String::from_utf8_lossy(&log).into_owned()
}

impl Subject {
    fn events_in(&self, log: &str) -> Vec<DriverEvent> {
        let (start, now) = self.lifetime;
        let record = |line| {
            let (prefix, text) = str::split_once(line, ';')?;
            let time = Duration::from_micros(prefix.split(',').nth(2)?.parse().ok()?);
            (time >= start && text.contains("amdgpu")).then_some((time, text))
        };
        let records: Vec<_> = log.lines().filter_map(record).collect();
        let event = |(position, &(time, text)): (usize, &(Duration, &str))| {
            let kind = classify(text)?;
            // Newer drivers name the process of a fault on the next line.
            let next = records
                .get(position + 1)
                .filter(|_| kind == DriverEventKind::MemoryFault);
            let pid = named_pid(text)
                .or_else(|| named_pid(next?.1))
                .filter(|_| kind != DriverEventKind::Reset);
            let fits = match (pid, kind) {
                (Some(pid), _) => pid == self.pid,
                (None, DriverEventKind::MemoryFault) => false,
                (None, _) => {
                    named_device(text).is_none_or(|named| self.devices.iter().any(|it| it == named))
                }
            };
            let ago_ms = milliseconds(now.saturating_sub(time));
            fits.then(|| DriverEvent {
                kind,
                ago_ms,
                names_process: pid.is_some(),
                text: text.into(),
            })
        };
        let mut events: Vec<_> = records.iter().enumerate().filter_map(event).collect();
        events.split_off(events.len().saturating_sub(MAX_EVENTS))
    }
}

fn classify(text: &str) -> Option<DriverEventKind> {
    let text = text.to_lowercase();
    let has = |part| text.contains(part);
    Some(match () {
        // A fault that is retried is how memory is paged in.
        () if has("page fault") && (has("no-retry") || !has("retry")) => {
            DriverEventKind::MemoryFault
        }
        () if has("gpu reset begin") => DriverEventKind::Reset,
        () if has("queue evicted") || has("evicting") && has("queues") => DriverEventKind::Eviction,
        () if has("restoring") && has("queues") => DriverEventKind::Restore,
        () => return None,
    })
}

fn named_pid(text: &str) -> Option<u32> {
    static PID: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?-u) pid[ :]+(\d+)").expect("a pattern"));
    PID.captures(text)?[1].parse().ok().filter(|&pid| pid != 0)
}

fn named_device(text: &str) -> Option<&str> {
    let name = text.strip_prefix("amdgpu ")?;
    name.get(..=name.find('.')?)
        .filter(|device| device.len() == "0000:00:00.".len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_lines_and_those_about_others_are_left_out() {
        let log = "3,1,5000000,-;amdgpu 0000:03:00.0: amdgpu: GPU reset begin!
3,2,11000000,-;amdgpu 0000:13:00.0: amdgpu: GPU reset begin!
3,3,12000000,-;amdgpu 0000:03:00.0: amdgpu: [gfxhub0] no-retry page fault (vmid:8, for process a pid 41 thread a pid 42)
3,4,13000000,-;amdgpu 0000:03:00.0: amdgpu: [gfxhub0] retry page fault (vmid:8, for process a pid 42 thread a pid 42)
3,5,14000000,-;amdgpu 0000:03:00.0: amdgpu: [gfxhub] page fault (src_id:0 ring:24 vmid:8 pasid:32769)
 SUBSYSTEM=pci
3,6,14000001,-;amdgpu 0000:03:00.0: amdgpu:  Process a pid 42 thread a pid 43
4,7,15000000,-;amdgpu: Freeing queue vital buffer 0x7f00, queue evicted
6,8,16000000,-;amdgpu 0000:03:00.0: amdgpu: GPU reset begin!";
        let lifetime = (Duration::from_secs(10), Duration::from_secs(20));
        let events = Subject {
            pid: 42,
            lifetime,
            devices: vec!["0000:03:00.".into()],
        }
        .events_in(log);
        let found: Vec<_> = events
            .iter()
            .map(|event| (event.kind, event.ago_ms, event.names_process))
            .collect();
        use DriverEventKind::*;
        assert_eq!(
            found,
            [
                (MemoryFault, 6000, true),
                (Eviction, 5000, false),
                (Reset, 4000, false)
            ]
        );
    }
}
