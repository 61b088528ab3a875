//! Follows one process, and never waits for it past a deadline.

use std::{
    collections::HashMap,
    io,
    sync::mpsc::{self, Receiver},
    time::{Duration, Instant, SystemTime},
};

use anyhow::Result;
use gpu_trace_model::evidence::{Dump, FORMAT, Process};

use super::{
    Hint,
    blocking_worker::BlockingWorker,
    reader::{Reader, SnapshotRequest},
    thread_states::{ThreadStates, kernel_stack, milliseconds},
};
use crate::{
    outside::deadline::within,
    select::{Member, container_of},
};

/// This limits the reading of the files that show a thread's place in the kernel, which block only
/// while its process calls exec.
const KERNEL_STACK_TIMEOUT: Duration = Duration::from_secs(1);
const SLOWEST_PULSE: Duration = Duration::from_secs(3);

/// An inspector follows one process. It reads the process's memory on a worker thread, which it can
/// stop waiting for.
pub struct ProcessInspector {
    pub member: Member,
    pub thread_states: ThreadStates,
    /// The value is `None` until a first attempt has been made to open the process.
    reader: BlockingWorker<Option<Result<Reader>>>,
    pub hints: Vec<Hint>,
}

impl ProcessInspector {
    pub fn new(member: Member) -> Self {
        Self {
            member,
            thread_states: ThreadStates::new(member.pid),
            reader: BlockingWorker::new(None),
            hints: Vec::new(),
        }
    }

    /// Starts `work`, after a poll, unless the process still blocks an earlier one.
    pub fn start(&mut self, work: impl FnOnce(&mut Reader) + Send + 'static) -> bool {
        if self.reader.finish(Instant::now()).is_none() {
            return false;
        }
        let pid = self.member.pid;
        let hints = std::mem::take(&mut self.hints);
        self.reader.start(move |reader| {
            reader.take_if(|reader| reader.is_err());
            if let Ok(reader) = reader.get_or_insert_with(|| Reader::open(pid)) {
                reader.take(hints);
                reader.poll();
                work(reader);
            }
        })
    }

    /// Asks the reader what it already knows, once its work is done. `ask` must not read the process.
    pub fn finish<T>(
        &mut self,
        deadline: Instant,
        ask: impl FnOnce(&mut Reader) -> T,
    ) -> Option<T> {
        self.reader
            .finish(deadline)?
            .as_mut()?
            .as_mut()
            .ok()
            .map(ask)
    }

    /// Since when the process has not answered.
    pub fn blocked_since(&self) -> Option<Instant> {
        self.reader.busy_since()
    }

    /// What can be seen of any process.
    fn outline(&self) -> Process {
        let pid = self.member.pid;
        let threads = self.thread_states.threads();
        let main = self.thread_states.states.get(&pid);
        Process {
            pid,
            inner_pid: main
                .map(|main| main.inner_tid)
                .filter(|&inner| inner != pid),
            container: container_of(pid),
            command: threads
                .iter()
                .find(|thread| thread.tid == pid)
                .map(|main| main.name.clone())
                .unwrap_or_default(),
            stopped: self.thread_states.stopped_by(),
            threads,
            ..Process::default()
        }
    }

    /// Starts a snapshot, whose stages come until `deadline`. None do if the process has been
    /// blocking for some time.
    fn start_snapshot(
        &mut self,
        snapshot: &SnapshotRequest,
        deadline: Instant,
    ) -> (Receiver<Result<Process>>, Instant) {
        self.finish(
            self.blocked_since()
                .map_or(deadline, |since| deadline.min(since + SLOWEST_PULSE)),
            |_| (),
        );
        self.thread_states.tick();
        let mut process = self.outline();
        let tids = self.thread_states.tids();
        let snapshot = snapshot.clone();
        let (stages, received) = mpsc::channel();
        let has_started = self.start(move |reader| {
            let keep = |process: &Process| drop(stages.send(Ok(process.clone())));
            let is_too_new = reader.since.elapsed() < snapshot.window;
            process.unreadable = is_too_new.then(|| "it was not watched for a whole window".into());
            reader
                .snapshot(process, &tids, &snapshot, keep)
                .unwrap_or_else(|error| drop(stages.send(Err(error))));
        });
        (
            received,
            if has_started {
                deadline
            } else {
                Instant::now()
            },
        )
    }

    /// Collects the stages of a snapshot. Returns `None` if the process has ended.
    fn finish_snapshot(
        &mut self,
        stages: &Receiver<Result<Process>>,
        deadline: Instant,
    ) -> Option<Process> {
        let failure = match self.reader.finish(deadline).as_deref() {
            Some(Some(Err(error))) => Some(explain(error)),
            Some(_) => Some("it could not be inspected".into()),
            None => None,
        };
        let waited = self.reader.away_for().as_secs_f32();
        let failure =
            failure.unwrap_or_else(|| format!("reading its memory has blocked for {waited:.1}s"));
        self.thread_states.tick();
        if self.thread_states.states.is_empty()
            || Member::of(self.member.pid).ok() != Some(self.member)
        {
            return None;
        }
        let mut process = match stages.try_iter().last() {
            Some(Ok(process)) => process,
            Some(Err(error)) => Process {
                unreadable: Some(explain(&error)),
                ..self.outline()
            },
            None => Process {
                unreadable: Some(failure),
                ..self.outline()
            },
        };
        // A thread that has woken meanwhile may not be where it was seen.
        for thread in &mut process.threads {
            let since = self
                .thread_states
                .states
                .get(&thread.tid)
                .map(|it| it.since);
            thread.still_ms = thread
                .still_ms
                .min(since.map_or(0, |since| milliseconds(since.elapsed())));
        }
        add_kernel_stacks(&mut process);
        Some(process)
    }
}

fn explain(error: &anyhow::Error) -> String {
    let is_denied = error.chain().any(|cause| {
        matches!(
            cause.downcast_ref(),
            Some(procfs::ProcError::PermissionDenied(_))
        ) || cause
            .downcast_ref()
            .is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::PermissionDenied)
    });
    if is_denied {
        let advice = crate::yama::Scope::of_this_host().advice(nix::unistd::geteuid().is_root());
        format!("permission denied; {advice}")
    } else {
        format!("{error:#}")
    }
}

/// Adds the kernel stacks of the threads in state D, or of all threads if nothing else could be
/// read.
fn add_kernel_stacks(process: &mut Process) {
    let wanted = process
        .threads
        .iter()
        .filter(|thread| thread.state == 'D' || process.unreadable.is_some());
    let pid = process.pid;
    let tids = wanted.map(|thread| thread.tid).collect::<Vec<_>>();
    if tids.is_empty() {
        return;
    }
    let read = move || {
        tids.into_iter()
            .map(|tid| (tid, kernel_stack(pid, tid)))
            .collect()
    };
    let mut stacks: HashMap<_, _> = within(KERNEL_STACK_TIMEOUT, read).unwrap_or_default();
    for thread in process.threads.iter_mut() {
        thread.kernel_stack = stacks.remove(&thread.tid).unwrap_or_default();
    }
}

/// Takes the full evidence of all at once.
pub fn snapshot(
    inspectors: &mut [&mut ProcessInspector],
    window: Duration,
    may_pause: bool,
    deadline: Instant,
) -> Dump {
    let snapshot = SnapshotRequest {
        may_pause,
        window,
        pids: inspectors
            .iter()
            .map(|inspector| inspector.member.pid)
            .collect(),
    };
    let started: Vec<_> = inspectors
        .iter_mut()
        .map(|inspector| inspector.start_snapshot(&snapshot, deadline))
        .collect();
    let finished = inspectors
        .iter_mut()
        .zip(&started)
        .filter_map(|(inspector, (stages, deadline))| inspector.finish_snapshot(stages, *deadline));
    Dump {
        format: FORMAT,
        processes: finished.collect(),
        host: nix::unistd::gethostname()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned(),
        time: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
        window_ms: milliseconds(window),
        ..Dump::default()
    }
}
