//! Work on a process that may block for ever, without a new thread being lost at each attempt.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc},
    thread,
    time::{Duration, Instant},
};

/// A worker holds a value, and sends one thread at a time to work on it.
pub struct BlockingWorker<T> {
    value: Arc<Mutex<T>>,
    /// Since when a thread has been at it, and a channel that closes when it is done.
    busy: Option<(Instant, mpsc::Receiver<()>)>,
}

impl<T: Send + 'static> BlockingWorker<T> {
    pub fn new(value: T) -> Self {
        Self {
            value: Arc::new(Mutex::new(value)),
            busy: None,
        }
    }

    /// Does nothing, and returns false, while earlier work goes on.
    pub fn start(&mut self, work: impl FnOnce(&mut T) + Send + 'static) -> bool {
        if self.finish(Instant::now()).is_none() {
            return false;
        }
        let value = Arc::clone(&self.value);
        let (done, closed) = mpsc::channel();
        self.busy = Some((Instant::now(), closed));
        let run = move || {
            let _done = done;
            work(&mut value.lock().unwrap_or_else(PoisonError::into_inner));
        };
        thread::Builder::new()
            .name("inspect".into())
            .spawn(run)
            .is_ok()
    }

    /// The value, if no work on it goes on past `deadline`.
    pub fn finish(&mut self, deadline: Instant) -> Option<MutexGuard<'_, T>> {
        let timeout = deadline.saturating_duration_since(Instant::now());
        self.busy.take_if(|(_, closed)| {
            closed.recv_timeout(timeout) != Err(mpsc::RecvTimeoutError::Timeout)
        });
        self.busy
            .is_none()
            .then(|| self.value.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// When the work began that has not been seen to finish.
    pub fn busy_since(&self) -> Option<Instant> {
        self.busy.as_ref().map(|(since, _)| *since)
    }

    pub fn away_for(&self) -> Duration {
        self.busy_since()
            .map_or(Duration::ZERO, |since| since.elapsed())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocked_work_gets_no_second_thread_and_may_come_back() {
        let (release, blocked) = mpsc::channel();
        let mut worker = BlockingWorker::new(0);
        assert!(worker.start(move |value| *value = blocked.recv().unwrap()));
        assert!(
            worker
                .finish(Instant::now() + Duration::from_millis(5))
                .is_none()
        );
        assert!(!worker.start(|value| *value = 1));
        release.send(7).unwrap();
        assert_eq!(
            worker
                .finish(Instant::now() + Duration::from_secs(60))
                .as_deref(),
            Some(&7)
        );
    }
}
