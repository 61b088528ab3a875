//! The thread that merges events and writes the file, so that a slow disk does not hold up the sources.

use std::{
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{announcer::Announcer, lag::Lag, sink::Sink};
use crate::{event::Event, merge::Merge, report::Summary, rocpd::Header};

const COMMIT_PERIOD: Duration = Duration::from_millis(250);
/// Beyond this, records wait in the sources' rings, which count what they drop.
const BYTES_IN_FLIGHT: usize = 16 << 20;

/// Is shown the summary so far, at every commit.
pub type Watcher = Box<dyn FnMut(&Summary) + Send>;

pub struct Recorder {
    events: mpsc::Sender<Parcel>,
    room: Arc<Semaphore>,
    lag: Lag,
    thread: JoinHandle<Result<Summary>>,
}

/// Events, and the room that they take until they are written.
type Parcel = (Vec<Event>, OwnedSemaphorePermit);

/// The file takes no more. If that is a failure, [`Recorder::finish`] says why.
pub struct Stopped;

impl Recorder {
    pub fn start(sink: Sink, header: &Header, watcher: Option<Watcher>) -> Result<Self> {
        let merge = Merge::new(header.sources.ebpf, header.start);
        let (events, received) = mpsc::channel();
        let thread = thread::Builder::new().name("writer".into()).spawn(|| write(received, merge, sink, watcher))?;
        Ok(Self { events, room: Semaphore::new(BYTES_IN_FLIGHT).into(), lag: Lag::new(Instant::now()), thread })
    }

    pub async fn send(&self, mut events: Vec<Event>) -> Result<(), Stopped> {
        let (bytes, asked) = (events.iter().map(Event::bytes).sum::<usize>().min(BYTES_IN_FLIGHT), Instant::now());
        let room = self.room.clone().acquire_many_owned(bytes as u32).await.map_err(|_| Stopped)?;
        self.lag.note(asked, Instant::now());
        events.extend(self.lag.explain(&events).map(Event::Remark));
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
    mut sink: Sink,
    mut watcher: Option<Watcher>,
) -> Result<Summary> {
    let (mut committed, mut announcer) = (Instant::now(), Announcer::default());
    let mut disassembler = crate::disassemble::Disassembler::default();
    'parcels: for (events, _room) in received {
        for event in events {
            for row in merge.add(event).chain(disassembler.take()) {
                disassembler.add(&row);
                if sink.add(&row).is_err() {
                    break 'parcels;
                }
                announcer.add(&row);
            }
        }
        if committed.elapsed() >= COMMIT_PERIOD {
            if sink.commit().is_err() {
                break;
            }
            watcher.iter_mut().for_each(|watcher| watcher(sink.summary()));
            committed = Instant::now();
        }
    }
    let _ = disassembler.finish().try_for_each(|row| sink.add(&row).map(|()| announcer.add(&row)));
    sink.finish()
}
