//! The thread that merges events and writes the file, so that a slow disk does not hold up the sources.

use std::{
    path::Path,
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::announcer::Announcer;
use crate::{
    event::{Event, now},
    merge::Merge,
    report::Summary,
    rocpd::{Header, Writer},
};

const COMMIT_PERIOD: Duration = Duration::from_millis(250);
/// Beyond this, records wait in the sources' rings, which count what they drop.
const BYTES_IN_FLIGHT: usize = 16 << 20;

/// Is shown the summary so far, at every commit.
pub type Watcher = Box<dyn FnMut(&Summary) + Send>;

pub struct Recorder {
    events: mpsc::Sender<Parcel>,
    room: Arc<Semaphore>,
    thread: JoinHandle<Result<Summary>>,
}

/// Events, and the room that they take until they are written.
type Parcel = (Vec<Event>, OwnedSemaphorePermit);

/// The file cannot be written. [`Recorder::finish`] says why.
pub struct Stopped;

impl Recorder {
    pub fn start(file: &Path, header: &Header, watcher: Option<Watcher>) -> Result<Self> {
        let (writer, merge) = (Writer::create(file, header)?, Merge::new(header.sources.ebpf, header.start));
        let (events, received) = mpsc::channel();
        let thread = thread::Builder::new().name("writer".into()).spawn(|| write(received, merge, writer, watcher))?;
        Ok(Self { events, room: Semaphore::new(BYTES_IN_FLIGHT).into(), thread })
    }

    pub async fn send(&self, events: Vec<Event>) -> Result<(), Stopped> {
        let bytes = events.iter().map(Event::bytes).sum::<usize>().min(BYTES_IN_FLIGHT);
        let room = self.room.clone().acquire_many_owned(bytes as u32).await.map_err(|_| Stopped)?;
        self.events.send((events, room)).map_err(|_| Stopped)
    }

    pub fn finish(self) -> Result<Summary> {
        drop(self.events);
        self.thread.join().map_err(|_| anyhow!("the writer failed; the file holds what it had committed"))?
    }
}

fn write(
    received: mpsc::Receiver<Parcel>,
    mut merge: Merge,
    mut writer: Writer,
    mut watcher: Option<Watcher>,
) -> Result<Summary> {
    let (mut summary, mut committed, mut announcer) = (Summary::default(), Instant::now(), Announcer::default());
    for (events, _room) in received {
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
