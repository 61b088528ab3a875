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
use gpu_trace_common::timeline::{DriverEvent, EVICTIONS, MIGRATIONS, PAGE_FAULTS, SmiEventKind};
use gpu_trace_process::{
    inspect::driver::{
        smi::{Stream, open_driver},
        smi_line::parse,
    },
    outside::topology::{self, Gpu},
};
use nix::{
    poll::{PollFd, PollFlags, poll},
    unistd::geteuid,
};

use crate::event::{Event, Events, Loss, Source};

const KINDS: [(u64, &[SmiEventKind]); 3] = [
    (
        PAGE_FAULTS,
        &[
            SmiEventKind::FaultStart,
            SmiEventKind::FaultEnd,
            SmiEventKind::Unmap,
        ],
    ),
    (
        MIGRATIONS,
        &[SmiEventKind::MigrationStart, SmiEventKind::MigrationEnd],
    ),
    (EVICTIONS, &[SmiEventKind::Eviction, SmiEventKind::Restore]),
];
const MAX_WAITING: usize = 1 << 16;

/// This source listens for the driver's paging events. It has a thread of its own, as the driver
/// has room for few events, and a sick one may never answer.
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
        let kinds = KINDS
            .iter()
            .filter(|(bit, _)| wanted & bit != 0)
            .flat_map(|(_, kinds)| *kinds);
        let kinds: Vec<_> = kinds.map(|&kind| kind as u8).collect();
        if !kinds.is_empty() && !geteuid().is_root() {
            events.remark(
                "Page faults, migrations and evictions are not recorded, as that needs root."
                    .into(),
            );
        }
        if kinds.is_empty() || !geteuid().is_root() {
            return Ok(None);
        }
        let (requests, requested) = mpsc::channel();
        let (tell, news) = mpsc::sync_channel(MAX_WAITING);
        let paging = Self {
            requests,
            news,
            dropped: Arc::default(),
        };
        let dropped = paging.dropped.clone();
        paging.listen_to(std::process::id(), &topology::of_this_host());
        thread::Builder::new()
            .name("paging".into())
            .spawn(move || listen(&kinds, &requested, &tell, &dropped))?;
        Ok(Some(paging))
    }

    fn listen_to(&self, pid: u32, gpus: &[Gpu]) {
        let _ = self
            .requests
            .send((pid, gpus.iter().map(|gpu| gpu.gpu_id).collect()));
    }

    /// Listens to the GPUs of a process that starts, as a container may have some that we cannot
    /// see.
    pub fn notice(&self, event: &Event) {
        if let Event::Started { info, gpus } = event {
            self.listen_to(info.pid, gpus);
        }
    }

    /// Passes on the events so far. They count as eBPF's, the other source that is the kernel.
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

fn listen(
    kinds: &[u8],
    requests: &Receiver<(u32, Vec<u32>)>,
    tell: &SyncSender<News>,
    dropped: &AtomicU64,
) {
    let mut streams = Vec::<Stream>::new();
    let mut tried = HashSet::new();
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
                            let remark = format!(
                                "The driver's events for GPU id {gpu_id} are not recorded: {error}."
                            );
                            let _ = tell.send(News::Remark(remark));
                        }
                    }
                }
                continue;
            }
            Err(TryRecvError::Disconnected) => return,
            Err(TryRecvError::Empty) => {}
        }
        let mut files: Vec<_> = streams
            .iter()
            .map(|it| PollFd::new(it.file.as_fd(), PollFlags::POLLIN))
            .collect();
        let _ = poll(&mut files, 10u8);
        let is_over = |file: &PollFd| {
            file.revents()
                .is_some_and(|what| !PollFlags::POLLIN.contains(what))
        };
        let mut are_over = files.iter().map(is_over).collect::<Vec<_>>().into_iter();
        streams.retain_mut(|stream| {
            for (pid, event) in stream.read_lines().lines().filter_map(parse) {
                dropped.fetch_add(
                    tell.try_send(News::Event(pid, event)).is_err().into(),
                    Relaxed,
                );
            }
            are_over.next() == Some(false)
        });
    }
}
