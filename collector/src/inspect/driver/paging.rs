//! The driver's page faults, migrations and evictions, for a recording.

use std::{
    collections::HashSet,
    fs::File,
    os::fd::AsFd,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{self, Receiver, Sender, SyncSender, TryRecvError},
    },
    thread,
};

use anyhow::Result;
use gpu_trace_common::timeline::{DriverEvent, EVICTIONS, Happening, MIGRATIONS, PAGE_FAULTS};
use nix::{
    poll::{PollFd, PollFlags, poll},
    unistd::geteuid,
};
use zerocopy::try_transmute;

use super::smi::{Stream, open_driver};
use crate::{
    event::{Event, Events, Loss, Source},
    outside::topology::{self, Gpu},
};

const KINDS: [(u64, &[Happening]); 3] = [
    (PAGE_FAULTS, &[Happening::FaultStart, Happening::FaultEnd, Happening::Unmap]),
    (MIGRATIONS, &[Happening::MigrationStart, Happening::MigrationEnd]),
    (EVICTIONS, &[Happening::Eviction, Happening::Restore]),
];
const MAX_WAITING: usize = 1 << 16;
const PAGE_BYTES: u64 = 4096;

/// Listens on a thread of its own, as the driver has room for few events, and a sick one may never answer.
pub struct Paging {
    /// A process through which to reach the driver, and the ids of its GPUs.
    requests: Sender<(u32, Vec<u32>)>,
    news: Receiver<News>,
    dropped: Arc<AtomicU64>,
}

enum News {
    Event(u32, DriverEvent),
    Remark(String),
}

impl Paging {
    /// `None` if none of its events is `wanted`, or can be had.
    pub fn start(wanted: u64, events: &mut Events) -> Result<Option<Self>> {
        let kinds = KINDS.iter().filter(|(bit, _)| wanted & bit != 0).flat_map(|(_, kinds)| *kinds);
        let kinds: Vec<_> = kinds.map(|&kind| kind as u8).collect();
        if !kinds.is_empty() && !geteuid().is_root() {
            events.remark("Page faults, migrations and evictions are not recorded, as that needs root.".into());
        }
        if kinds.is_empty() || !geteuid().is_root() {
            return Ok(None);
        }
        let ((requests, requested), (tell, news)) = (mpsc::channel(), mpsc::sync_channel(MAX_WAITING));
        let paging = Self { requests, news, dropped: Arc::default() };
        let dropped = paging.dropped.clone();
        paging.listen_to(std::process::id(), &topology::of_this_host());
        thread::Builder::new().name("paging".into()).spawn(move || listen(&kinds, &requested, &tell, &dropped))?;
        Ok(Some(paging))
    }

    fn listen_to(&self, pid: u32, gpus: &[Gpu]) {
        let _ = self.requests.send((pid, gpus.iter().map(|gpu| gpu.gpu_id).collect()));
    }

    /// A container may have GPUs that we cannot see.
    pub fn notice(&self, event: &Event) {
        if let Event::Started { info, gpus } = event {
            self.listen_to(info.pid, gpus);
        }
    }

    /// They count as eBPF's, the other source that is the kernel.
    pub fn drain(&self, events: &mut Events) {
        for news in self.news.try_iter().take(MAX_WAITING) {
            match news {
                News::Event(pid, event) => events.record(Source::Ebpf, pid, &event),
                News::Remark(remark) => events.remark(remark),
            }
        }
        // Relaxed: it is only a count.
        events.lose(Loss::DriverEvent, self.dropped.swap(0, Relaxed));
    }
}

fn listen(kinds: &[u8], requests: &Receiver<(u32, Vec<u32>)>, tell: &SyncSender<News>, dropped: &AtomicU64) {
    let (mut streams, mut tried) = (Vec::<Stream>::new(), HashSet::new());
    loop {
        match requests.try_recv() {
            Ok((pid, gpu_ids)) => {
                let mut driver: Option<File> = None;
                for gpu_id in gpu_ids.into_iter().filter(|&gpu_id| tried.insert(gpu_id)) {
                    let mut open = || {
                        let opened = driver.take().map_or_else(|| open_driver(pid), Ok)?;
                        Stream::open(driver.insert(opened), gpu_id, kinds)
                    };
                    match open() {
                        Ok(stream) => streams.push(stream),
                        Err(error) => {
                            let remark = format!("The driver's events for GPU id {gpu_id} are not recorded: {error}.");
                            let _ = tell.send(News::Remark(remark));
                        }
                    }
                }
                continue;
            }
            Err(TryRecvError::Disconnected) => return,
            Err(TryRecvError::Empty) => {}
        }
        let mut files: Vec<_> = streams.iter().map(|it| PollFd::new(it.file.as_fd(), PollFlags::POLLIN)).collect();
        let _ = poll(&mut files, 10u8);
        let is_over = |file: &PollFd| file.revents().is_some_and(|what| !PollFlags::POLLIN.contains(what));
        let mut are_over = files.iter().map(is_over).collect::<Vec<_>>().into_iter();
        streams.retain_mut(|stream| {
            for (pid, event) in stream.read_lines().lines().filter_map(parse) {
                dropped.fetch_add(tell.try_send(News::Event(pid, event)).is_err().into(), Relaxed);
            }
            are_over.next() == Some(false)
        });
    }
}

/// The formats are those of `kfd_ioctl.h`. Older drivers leave out the last field of some.
pub(super) fn parse(line: &str) -> Option<(u32, DriverEvent)> {
    let words: Vec<_> = line.split([' ', '@', '(', ')', ':']).filter(|word| !word.is_empty()).collect();
    let [kind, time, pid, rest @ ..] = &words[..] else { return None };
    let happening = u16::from_str_radix(kind, 16).ok()?;
    let pages = |word| u64::from_str_radix(word, 16).ok()?.checked_mul(PAGE_BYTES);
    let gpu = |word| Some([u32::from_str_radix(word, 16).ok()?, 0]);
    let route = |word: &'_ str| {
        let (from, to) = word.split_once("->")?;
        Some([u32::from_str_radix(from, 16).ok()?, u32::from_str_radix(to, 16).ok()?])
    };
    let letter = |word: &str| word.bytes().next().map_or(0, u16::from);
    let (address, bytes, gpu_ids, detail, error) = match (try_transmute!(happening).ok()?, rest) {
        (Happening::FaultStart | Happening::FaultEnd, [at, id, how]) => (pages(at)?, 0, gpu(id)?, letter(how), 0),
        (Happening::MigrationStart, [at, size, ends, _, _, trigger]) => {
            (pages(at)?, pages(size)?, route(ends)?, trigger.parse().ok()?, 0)
        }
        (Happening::MigrationEnd, [at, size, ends, _, error @ ..]) => {
            (pages(at)?, pages(size)?, route(ends)?, 0, error.first().map_or(Ok(0), |error| error.parse()).ok()?)
        }
        (Happening::Eviction, [id, trigger, ..]) => (0, 0, gpu(id)?, trigger.parse().ok()?, 0),
        (Happening::Restore, [id, how @ ..]) => (0, 0, gpu(id)?, how.first().map_or(0, |how| letter(how)), 0),
        (Happening::Unmap, [at, size, id, trigger]) => (pages(at)?, pages(size)?, gpu(id)?, trigger.parse().ok()?, 0),
        _ => return None,
    };
    let event = DriverEvent { time: time.parse().ok()?, address, bytes, gpu_ids, error, happening, detail };
    Some((pid.strip_prefix('-')?.parse().ok()?, event))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lines_of_old_and_new_drivers_are_understood() {
        let fields = |line| parse(line).map(|(pid, it)| (pid, it.time, it.address, it.bytes, it.gpu_ids, it.error));
        let detail = |line| parse(line).unwrap().1.detail;
        assert_eq!(fields("5 90 -42 @7f(2) 0->1092 0:1092 1"), Some((42, 90, 0x7f000, 8192, [0, 0x1092], 0)));
        assert_eq!(fields("6 91 -42 @7f(2) 1092->0 2 -12"), Some((42, 91, 0x7f000, 8192, [0x1092, 0], -12)));
        assert_eq!(fields("6 91 -42 @7f(2) 1092->0 2"), Some((42, 91, 0x7f000, 8192, [0x1092, 0], 0)));
        assert_eq!(fields("7 92 -42 @7f(1092) W"), Some((42, 92, 0x7f000, 0, [0x1092, 0], 0)));
        let lines = ["7 1 -1 @0(1) W", "9 1 -1 1 2", "a 1 -1 1 R", "a 1 -1 1", "b 1 -1 @0(1) 1 2"];
        assert_eq!(lines.map(detail), [87, 2, 82, 0, 2]);
        assert_eq!(["1 2a:python", "7 92 -42 @ffffffffffffffff(1) W", "9 1 42 1 1", "5", ""].map(fields), [None; 5]);
    }
}
