//! Polls a [`Monitor`] on a thread of its own, as taking evidence can last seconds.

use std::{
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use gpu_trace_process::{
    inspect::{ExitInfo, Hint},
    select::Member,
};

use crate::monitor::{Event, Monitor, MonitorOptions, ProcessCounts};

const POLLS_PER_STALL: u32 = 8;
const SHORTEST_PERIOD: Duration = Duration::from_millis(10);

pub struct PollingThread {
    requests: Sender<Request>,
    polls: Receiver<Poll>,
}

pub enum Request {
    Add(Member),
    Hint(u32, Hint),
    ExitInfo(u32, ExitInfo),
}

pub struct Poll {
    pub events: Vec<Event>,
    pub process_counts: ProcessCounts,
}

pub fn poll_period(stall: Duration) -> Duration {
    (stall / POLLS_PER_STALL).clamp(SHORTEST_PERIOD, Duration::from_secs(1))
}

impl PollingThread {
    /// Nobody waits for the thread, which a sick process may be holding up.
    pub fn start(options: MonitorOptions) -> Result<Self> {
        let (requests, received) = mpsc::channel();
        let (sender, polls) = mpsc::channel();
        thread::Builder::new()
            .name("lookout".into())
            .spawn(move || keep_watch(options, &received, &sender))?;
        Ok(Self { requests, polls })
    }

    pub fn request(&self, request: Request) {
        let _ = self.requests.send(request);
    }

    pub fn polls(&self) -> Vec<Poll> {
        self.polls.try_iter().collect()
    }
}

fn keep_watch(options: MonitorOptions, requests: &Receiver<Request>, polls: &Sender<Poll>) {
    let period = poll_period(options.stall);
    let mut monitor = Monitor::new(options);
    loop {
        let mut next_poll = Instant::now() + period;
        loop {
            match requests.recv_timeout(next_poll.saturating_duration_since(Instant::now())) {
                Ok(Request::Add(member)) => {
                    monitor.add(member);
                    // It may die young, and should be known by then.
                    next_poll = next_poll.min(Instant::now() + SHORTEST_PERIOD);
                }
                Ok(Request::Hint(pid, hint)) => monitor.hint(pid, hint),
                Ok(Request::ExitInfo(pid, exit_info)) => monitor.exit_info(pid, exit_info),
                Err(RecvTimeoutError::Timeout) => break,
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
        let _ = polls.send(Poll {
            events: monitor.poll(),
            process_counts: monitor.process_counts(),
        });
    }
}
