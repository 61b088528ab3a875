//! What a sleeping thread waits for, from its system call alone. It is not woken: that could fail its call with EINTR,
//! and could cure the very hang that is being looked at.

use std::{collections::BTreeMap, time::Duration};

use gpu_trace_model::evidence::Wait;

use crate::outside::{Memory, ProcessHandle};

/// `AMDKFD_IOC_WAIT_EVENTS`, without the size and direction.
const WAIT_EVENTS: u64 = 0x4b0c;
const EVENT_BYTES: u64 = 48;
const EVENT_ID_OFFSET: u64 = 40;
const MAX_EVENTS: u32 = 64;
const FUTEX_LOCK_PI2: i32 = 13;
const FUTEX_TID_MASK: u32 = 0x3fff_ffff;
const FUTEX_WAITERS: u32 = 1 << 31;
/// glibc's `pthread_rwlock_t` has its two futexes at these offsets, and its writer at 24.
const RWLOCK_FUTEXES: [u64; 2] = [8, 12];

/// This maps the id of each thread in its process's own namespace to its id in ours.
pub type Tids = BTreeMap<u32, u32>;

/// A sleep is the system call that a thread is blocked in, and where the thread made it.
pub struct Sleep {
    /// The number of the system call, which is negative in a page fault.
    number: i64,
    arguments: [u64; 6],
    pub sp: u64,
    pub pc: u64,
}

impl Sleep {
    /// Returns `None` while the thread runs.
    pub fn of(target: &ProcessHandle, tid: u32) -> Option<Self> {
        let line = target.read(&format!("task/{tid}/syscall")).ok()?;
        let mut words = line.split_whitespace();
        let number = words.next()?.parse().ok()?;
        let values: Vec<_> = words
            .filter_map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok())
            .collect();
        let (arguments, &[sp, pc]) = values.split_last_chunk()?;
        Some(Self {
            number,
            arguments: arguments.try_into().unwrap_or_default(),
            sp,
            pc,
        })
    }

    /// Whether it sleeps for a time, and not for anything to happen.
    pub fn is_nap(&self) -> bool {
        [libc::SYS_nanosleep, libc::SYS_clock_nanosleep].contains(&self.number)
    }

    /// The start of `kfd_ioctl_wait_events_args`, if it sleeps in that call.
    fn wait_arguments(&self, memory: &Memory) -> Option<[u64; 3]> {
        let [_, request, argument, ..] = self.arguments;
        let is_wait = self.number == libc::SYS_ioctl && request & 0xffff == WAIT_EVENTS;
        is_wait.then(|| memory.get(argument).ok())?
    }

    /// After how long its sleep on the driver's events would end by itself.
    pub fn event_timeout(&self, memory: &Memory) -> Option<Duration> {
        let [_, _, timeout] = self.wait_arguments(memory)?;
        Some(Duration::from_millis((timeout as u32).into()))
    }

    /// The driver's events on which it sleeps.
    pub fn events(&self, memory: &Memory) -> Vec<u32> {
        let Some([array, count, _]) = self.wait_arguments(memory) else {
            return vec![];
        };
        let id = |at: u32| {
            memory
                .get(array.wrapping_add(EVENT_BYTES * u64::from(at) + EVENT_ID_OFFSET))
                .ok()
        };
        (0..MAX_EVENTS.min(count as u32)).map_while(id).collect()
    }

    /// The lock or the thread that it waits for, by glibc's layouts. Other futexes do not say who will wake them.
    pub fn lock(&self, memory: &Memory, tids: &Tids) -> Option<Wait> {
        let [address, operation, expected, timeout, ..] = self.arguments;
        let expected = expected as u32;
        let timed = timeout != 0;
        let is_private = operation as i32 & libc::FUTEX_PRIVATE_FLAG != 0;
        let held_by = |address, owner: u32| {
            let found = tids.get(&owner).copied();
            // The owner of a shared lock may be in another process.
            (owner != 0 && (found.is_some() || is_private)).then_some(Wait::Lock {
                address,
                owner: found,
                timed,
            })
        };
        let [word, count, owner, users] =
            (self.number == libc::SYS_futex).then(|| memory.get::<[u32; 4]>(address).ok())??;
        match operation as i32 & libc::FUTEX_CMD_MASK {
            libc::FUTEX_LOCK_PI | FUTEX_LOCK_PI2 => return held_by(address, word & FUTEX_TID_MASK),
            libc::FUTEX_WAIT | libc::FUTEX_WAIT_BITSET if word == expected => {}
            _ => return None,
        }
        let is_contended = word == 2 || word == owner | FUTEX_WAITERS;
        // A mutex counts its owner, and each wait for a condition that uses it. Only a recursive one has a count.
        if is_contended
            && owner != 0
            && (1..=tids.len() as u32 + 1).contains(&users)
            && count < 1 << 16
        {
            return held_by(address, owner);
        }
        let rwlock = RWLOCK_FUTEXES
            .iter()
            .filter(|_| word == 3)
            .find_map(|offset| {
                let start = address
                    .checked_sub(*offset)
                    .filter(|start| start.is_multiple_of(8))?;
                let [readers, _, _, _, padding, more_padding, writer] =
                    memory.get::<[u32; 7]>(start).ok()?;
                let is_write_locked = readers & 3 == 3 && padding | more_padding == 0;
                held_by(start, writer).filter(|_| is_write_locked)
            });
        rwlock.or_else(|| {
            Some(Wait::Join {
                tid: joined(memory, address, tids).filter(|_| !is_private)?,
                timed,
            })
        })
    }
}

/// `pthread_join` sleeps on a word of the other thread's `struct pthread`, which begins with its own address, twice.
fn joined(memory: &Memory, futex: u64, tids: &Tids) -> Option<u32> {
    const TID_OFFSET: u64 = 0x2d0;
    const ALIGNMENT: u64 = 64;
    let mut starts = (0..4096 / ALIGNMENT)
        .filter_map(|back| (futex & !(ALIGNMENT - 1)).checked_sub(back * ALIGNMENT));
    let start = starts.find(|&start| {
        memory
            .get::<[u64; 3]>(start)
            .is_ok_and(|[a, _, b]| a == start && b == start)
    })?;
    tids.get(&memory.get(start + TID_OFFSET).ok()?).copied()
}
