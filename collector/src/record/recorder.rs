//! The thread that merges events and writes the file, so that a slow disk does not hold up the sources.

use std::{
    path::Path,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use tokio::sync::mpsc;

use super::announcer::Announcer;
use crate::{
    event::{Event, now},
    merge::Merge,
    report::Summary,
    rocpd::{Header, Writer},
};

const COMMIT_PERIOD: Duration = Duration::from_millis(250);
/// Beyond this, records wait in the sources' rings, which count what they drop.
const DRAINS_IN_FLIGHT: usize = 4;

/// Is shown the summary so far, at every commit.
pub type Watcher = Box<dyn FnMut(&Summary) + Send>;

pub struct Recorder {
    events: mpsc::Sender<Vec<Event>>,
    thread: JoinHandle<Result<Summary>>,
}

/// The file cannot be written. [`Recorder::finish`] says why.
pub struct Stopped;

impl Recorder {
    pub fn start(file: &Path, header: &Header, watcher: Option<Watcher>) -> Result<Self> {
        let (writer, merge) = (Writer::create(file, header)?, Merge::new(header.sources.ebpf, header.start));
        let (events, received) = mpsc::channel(DRAINS_IN_FLIGHT);
        let thread = thread::Builder::new().name("writer".into()).spawn(|| write(received, merge, writer, watcher))?;
        Ok(Self { events, thread })
    }

    pub async fn send(&self, events: Vec<Event>) -> Result<(), Stopped> {
        self.events.send(events).await.map_err(|_| Stopped)
    }

    pub fn finish(self) -> Result<Summary> {
        drop(self.events);
        self.thread.join().map_err(|_| anyhow!("the writer failed; the file holds what it had committed"))?
    }
}

fn write(
    mut received: mpsc::Receiver<Vec<Event>>,
    mut merge: Merge,
    mut writer: Writer,
    mut watcher: Option<Watcher>,
) -> Result<Summary> {
    let (mut summary, mut committed, mut announcer) = (Summary::default(), Instant::now(), Announcer::default());
    while let Some(events) = received.blocking_recv() {
        for event in events {
            for row in merge.add(event) {
                writer.write(&row)?;
                summary.add(&row);
                announcer.add(&row);
            }
        }
        if committed.elapsed() >= COMMIT_PERIOD {
            writer.commit()?;
            watcher.iter_mut().for_each(|watcher| watcher(&summary));
            committed = Instant::now();
        }
    }
    writer.finish(now())?;
    Ok(summary)
}
