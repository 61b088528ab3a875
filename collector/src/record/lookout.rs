//! Polls a [`Monitor`] on a thread of its own, as taking evidence can last seconds.

use std::{
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;

use crate::{
    inspect::{Event, Hint, Monitor, MonitorOptions},
    select::Member,
};

const POLLS_PER_STALL: u32 = 8;

pub struct Lookout {
    orders: Sender<Order>,
    news: Receiver<Event>,
}

enum Order {
    Add(Member),
    Hint(u32, Hint),
}

impl Lookout {
    /// Nobody waits for the thread, which a sick process may be holding up.
    pub fn start(options: MonitorOptions) -> Result<Self> {
        let ((orders, received), (sender, news)) = (mpsc::channel(), mpsc::channel());
        thread::Builder::new().name("lookout".into()).spawn(move || keep_watch(options, &received, &sender))?;
        Ok(Self { orders, news })
    }

    pub fn add(&self, member: Member) {
        let _ = self.orders.send(Order::Add(member));
    }

    pub fn hint(&self, pid: u32, hint: Hint) {
        let _ = self.orders.send(Order::Hint(pid, hint));
    }

    pub fn news(&self) -> Vec<Event> {
        self.news.try_iter().collect()
    }
}

fn keep_watch(options: MonitorOptions, orders: &Receiver<Order>, news: &Sender<Event>) {
    let period = (options.stall / POLLS_PER_STALL).clamp(Duration::from_millis(10), Duration::from_secs(1));
    let mut monitor = Monitor::new(options);
    loop {
        let next_poll = Instant::now() + period;
        loop {
            match orders.recv_timeout(next_poll.saturating_duration_since(Instant::now())) {
                Ok(Order::Add(member)) => monitor.add(member),
                Ok(Order::Hint(pid, hint)) => monitor.hint(pid, hint),
                Err(RecvTimeoutError::Timeout) => break,
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
        monitor.poll().into_iter().for_each(|event| drop(news.send(event)));
    }
}
