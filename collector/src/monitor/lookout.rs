//! Polls a [`Monitor`] on a thread of its own, as taking evidence can last seconds.

use std::{
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use gpu_trace_process::{
    inspect::{Farewell, Hint},
    select::Member,
};

use crate::monitor::{Census, Event, Monitor, MonitorOptions};

const POLLS_PER_STALL: u32 = 8;
const SHORTEST_PERIOD: Duration = Duration::from_millis(10);

pub struct Lookout {
    orders: Sender<Order>,
    polls: Receiver<Poll>,
}

pub enum Order {
    Add(Member),
    Hint(u32, Hint),
    Farewell(u32, Farewell),
}

pub struct Poll {
    pub events: Vec<Event>,
    pub census: Census,
}

pub fn poll_period(stall: Duration) -> Duration {
    (stall / POLLS_PER_STALL).clamp(SHORTEST_PERIOD, Duration::from_secs(1))
}

impl Lookout {
    /// Nobody waits for the thread, which a sick process may be holding up.
    pub fn start(options: MonitorOptions) -> Result<Self> {
        let ((orders, received), (sender, polls)) = (mpsc::channel(), mpsc::channel());
        thread::Builder::new().name("lookout".into()).spawn(move || keep_watch(options, &received, &sender))?;
        Ok(Self { orders, polls })
    }

    pub fn order(&self, order: Order) {
        let _ = self.orders.send(order);
    }

    pub fn polls(&self) -> Vec<Poll> {
        self.polls.try_iter().collect()
    }
}

fn keep_watch(options: MonitorOptions, orders: &Receiver<Order>, polls: &Sender<Poll>) {
    let period = poll_period(options.stall);
    let mut monitor = Monitor::new(options);
    loop {
        let mut next_poll = Instant::now() + period;
        loop {
            match orders.recv_timeout(next_poll.saturating_duration_since(Instant::now())) {
                Ok(Order::Add(member)) => {
                    monitor.add(member);
                    // It may die young, and should be known by then.
                    next_poll = next_poll.min(Instant::now() + SHORTEST_PERIOD);
                }
                Ok(Order::Hint(pid, hint)) => monitor.hint(pid, hint),
                Ok(Order::Farewell(pid, farewell)) => monitor.farewell(pid, farewell),
                Err(RecvTimeoutError::Timeout) => break,
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
        let _ = polls.send(Poll { events: monitor.poll(), census: monitor.census() });
    }
}
