//! Waits out the threads that fetched an entry from the runtime's table before it was hooked.
//!
//! Such a thread may still move a real write index, and would be given the same slot as the shadow's first user. It is
//! a few instructions from doing so. So it is past that point once it has been seen asleep, has ended, or has run for
//! a while.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

const ENOUGH_CPU_NS: u64 = 1_000_000;
/// Nobody holds a lock this long just to move an index, once all who could hold it have run.
const LONG_LOCK_WAIT: Duration = Duration::from_millis(100);
/// The unit of times in `stat`.
const TICK_NS: u64 = 10_000_000;

/// A grace period lasts until no thread can still be using a table entry that it fetched before the hooks came.
pub struct Grace {
    suspects: Vec<Suspect>,
    /// Another tool's hook may take a lock on the way.
    may_wait_for_lock: bool,
    /// When a suspect was last seen to be awake.
    stirred: Instant,
}

struct Suspect {
    folder: PathBuf,
    /// Its CPU time when the hooks were new. The kernel may not yet have counted all that it had used by then.
    used: u64,
    /// The first count of its CPU time after `used`, which does include all that it had used by then.
    counted: Option<u64>,
}

enum Thread {
    Past,
    WaitsForLock,
    Awake,
}

impl Grace {
    pub fn begin(may_wait_for_lock: bool) -> io::Result<Self> {
        let own = fs::read_link("/proc/thread-self")?;
        let mut grace = Self {
            suspects: Vec::new(),
            may_wait_for_lock,
            stirred: Instant::now(),
        };
        for entry in fs::read_dir("/proc/self/task")? {
            let folder = entry?.path();
            let (thread, used) = look_at(&folder, may_wait_for_lock)?;
            if folder.file_name() != own.file_name() && !matches!(thread, Thread::Past) {
                grace.suspects.push(Suspect {
                    folder,
                    used,
                    counted: None,
                });
            }
        }
        Ok(grace)
    }

    pub fn is_over(&mut self) -> bool {
        self.suspects.retain_mut(|suspect| {
            let (thread, used) =
                look_at(&suspect.folder, self.may_wait_for_lock).unwrap_or((Thread::Awake, 0));
            match thread {
                Thread::Past => return false,
                Thread::WaitsForLock => {}
                Thread::Awake => self.stirred = Instant::now(),
            }
            used <= suspect.used || used < *suspect.counted.get_or_insert(used) + ENOUGH_CPU_NS
        });
        self.suspects.is_empty() || self.stirred.elapsed() >= LONG_LOCK_WAIT
    }
}

/// A thread's state, and its CPU time.
fn look_at(folder: &Path, may_wait_for_lock: bool) -> io::Result<(Thread, u64)> {
    let stat = match fs::read(folder.join("stat")) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => {
            return Ok((Thread::Past, 0));
        }
        stat => stat?,
    };
    let stat = String::from_utf8_lossy(&stat);
    let fields: Vec<_> = stat
        .rsplit(')')
        .next()
        .unwrap_or_default()
        .split_whitespace()
        .collect();
    let thread = match fields.first() {
        Some(&"S") if may_wait_for_lock => {
            sleeper(&fs::read_to_string(folder.join("syscall")).unwrap_or_default())
        }
        Some(&("S" | "Z" | "X")) => return Ok((Thread::Past, 0)),
        _ => Thread::Awake,
    };
    let number = |text: &str| text.parse::<u64>().ok();
    let exact = fs::read_to_string(folder.join("schedstat"))
        .ok()
        .and_then(|text| number(text.split(' ').next()?));
    let ticks: u64 = fields
        .iter()
        .skip(11)
        .take(2)
        .filter_map(|field| number(field))
        .sum();
    Ok((
        thread,
        exact.filter(|&exact| exact > 0).unwrap_or(ticks * TICK_NS),
    ))
}

/// Judges a thread by its system call, as `/proc` shows it. Locks differ too much to tell them from other futex waits.
fn sleeper(syscall: &str) -> Thread {
    match syscall.split_whitespace().next().map(str::parse) {
        None | Some(Ok(libc::SYS_futex)) => Thread::WaitsForLock,
        Some(Ok(_)) => Thread::Past,
        Some(Err(_)) => Thread::Awake,
    }
}
