//! Whether a process's seccomp filters let the agent live. Nearly every container has one, so they are read and tried
//! on each system call that loading and running the agent makes.

use std::{
    cell::OnceCell,
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use gpu_trace_process::outside::{ProcessHandle, StopError, Stopped};
use libc::sock_filter as Instruction;

use super::borrow;

macro_rules! calls {
    ($($name:ident)*) => { &[$((stringify!($name), libc::$name)),*] };
}

const NEEDED: &[(&str, i64)] = calls! {
    SYS_rt_sigprocmask SYS_mmap SYS_mprotect SYS_munmap SYS_madvise SYS_memfd_create SYS_fcntl SYS_openat SYS_read
    SYS_pwrite64 SYS_close SYS_ftruncate SYS_futex SYS_getdents64 SYS_readlink SYS_gettid SYS_exit SYS_prlimit64
};
/// These may fail, as long as that is all that happens.
const TRIED: &[(&str, i64)] = calls! {
    SYS_clone SYS_clone3 SYS_rseq SYS_set_robust_list SYS_rt_sigaction SYS_brk SYS_mremap SYS_nanosleep SYS_pread64
    SYS_fstat SYS_newfstatat SYS_statx SYS_lseek SYS_prctl SYS_getpid SYS_getrandom SYS_sched_getaffinity
    SYS_sched_yield SYS_clock_gettime SYS_restart_syscall SYS_process_vm_readv
};
/// Waits that have nothing to lose by one stop, beside those of a thread that can be borrowed.
const PLAIN_WAITS: &[(&str, i64)] = calls! {
    SYS_futex SYS_poll SYS_ppoll SYS_select SYS_pselect6 SYS_epoll_wait SYS_epoll_pwait SYS_epoll_pwait2 SYS_pause
    SYS_rt_sigsuspend SYS_rt_sigtimedwait SYS_wait4 SYS_waitid SYS_accept SYS_accept4 SYS_read SYS_restart_syscall
};
const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;

/// Filters belong to threads, and the agent's hooks run on all of them.
pub fn check(target: &ProcessHandle) -> Result<()> {
    let status = |tid: i32| target.read(&format!("task/{tid}/status")).ok();
    let mut filtered: BTreeMap<u32, Vec<u32>> = BTreeMap::new();
    for task in target.process().tasks()?.flatten() {
        if let Some(count) = status(task.tid).and_then(|status| filter_count(&status)) {
            filtered
                .entry(count)
                .or_default()
                .push(task.tid.cast_unsigned());
        }
    }
    for (count, tids) in filtered {
        let filters = read_filters(&stop_one_of(target, &tids)?);
        match filters {
            Ok(filters) => judge(&filters)?,
            // No process with a filter may read one. In our own container, the same number means the same ones.
            Err(_)
                if count > 0
                    && filter_count(&std::fs::read_to_string("/proc/self/status")?)
                        == Some(count)
                    && shares_pids(target) => {}
            Err(error) => {
                return Err(error)
                    .context("it has a seccomp filter, which only root on the host can check");
            }
        }
    }
    Ok(())
}

/// Only a stopped thread shows its filters. This takes the one that a stop disturbs least.
fn stop_one_of(target: &ProcessHandle, tids: &[u32]) -> Result<Stopped> {
    let spinners = OnceCell::new();
    for (point, tid) in borrow::candidates(target)?
        .into_iter()
        .filter(|(_, tid)| tids.contains(tid))
    {
        match borrow::stop_at(target, point, tid, &spinners) {
            Err(StopError::Busy) => {}
            stopped => return Ok(stopped?),
        }
    }
    let is_in_plain_wait = |tid: &&u32| {
        let call = target
            .read(&format!("task/{tid}/syscall"))
            .unwrap_or_default();
        PLAIN_WAITS
            .iter()
            .any(|(_, number)| call.starts_with(&format!("{number} ")))
    };
    let &tid = tids.iter().find(is_in_plain_wait).ok_or(StopError::Busy)?;
    Ok(Stopped::new(tid, Duration::MAX)?)
}

/// `None` without seccomp, and 0 if the kernel does not say.
fn filter_count(status: &str) -> Option<u32> {
    let field = |name| {
        status
            .lines()
            .find_map(|line| line.strip_prefix(name)?.trim().parse().ok())
    };
    field("Seccomp:")
        .filter(|&mode| mode != 0)
        .map(|_| field("Seccomp_filters:").unwrap_or(0))
}

fn shares_pids(target: &ProcessHandle) -> bool {
    target
        .process()
        .status()
        .is_ok_and(|status| status.nspid.is_some_and(|pids| pids.len() == 1))
}

fn read_filters(thread: &Stopped) -> nix::Result<Vec<Vec<Instruction>>> {
    (0..)
        .map(|index| thread.seccomp_filter(index))
        .take_while(|filter| !matches!(filter, Err(nix::Error::ENOENT)))
        .collect()
}

fn judge(filters: &[Vec<Instruction>]) -> Result<()> {
    let is_allowed =
        |action: &u32| matches!(*action, libc::SECCOMP_RET_ALLOW | libc::SECCOMP_RET_LOG);
    let may_succeed = |number| {
        filters
            .iter()
            .all(|filter| actions(filter, number).iter().any(is_allowed))
    };
    for &(name, number) in NEEDED.iter().chain(TRIED) {
        let mut all = filters.iter().flat_map(|filter| actions(filter, number));
        let is_harmless =
            all.all(|action| is_allowed(&action) || action == libc::SECCOMP_RET_ERRNO);
        if !is_harmless || (NEEDED.contains(&(name, number)) && !may_succeed(number)) {
            bail!(
                "its seccomp filter forbids {}",
                name.trim_start_matches("SYS_")
            );
        }
    }
    ensure!(
        may_succeed(libc::SYS_clone) || may_succeed(libc::SYS_clone3),
        "its seccomp filter forbids new threads"
    );
    Ok(())
}

/// All that a filter may do about a call, whatever its arguments. What is not understood is unknown, and an unknown
/// value takes both branches.
fn actions(filter: &[Instruction], number: i64) -> HashSet<u32> {
    const LOAD_FIELD: u16 = 0x20;
    const AND: u16 = 0x54;
    const JUMP: u16 = 0x05;
    const RETURN: u16 = 0x06;
    let mut actions = HashSet::new();
    let mut seen = HashSet::new();
    let mut ways = vec![(0, None)];
    while let Some(way @ (at, value)) = ways.pop() {
        let Some(&Instruction { code, jt, jf, k }) = filter.get(at).filter(|_| seen.insert(way))
        else {
            continue;
        };
        let mut go = |skip: u32, value: Option<u32>| ways.push((at + 1 + skip as usize, value));
        match (code, code & 7) {
            (LOAD_FIELD, _) => go(
                0,
                [(0, number as u32), (4, AUDIT_ARCH_X86_64)]
                    .iter()
                    .find(|field| field.0 == k)
                    .map(|field| field.1),
            ),
            (AND, _) => go(0, value.map(|value| value & k)),
            (JUMP, _) => go(k, value),
            (RETURN, _) => _ = actions.insert(k & libc::SECCOMP_RET_ACTION_FULL),
            (_, RETURN) => _ = actions.insert(libc::SECCOMP_RET_KILL_PROCESS),
            (_, JUMP) => {
                let holds = value.and_then(|value| match code {
                    0x15 => Some(value == k),
                    0x25 => Some(value > k),
                    0x35 => Some(value >= k),
                    0x45 => Some(value & k != 0),
                    _ => None,
                });
                for &(_, skip) in [(true, jt), (false, jf)]
                    .iter()
                    .filter(|(way, _)| holds != Some(!way))
                {
                    go(skip.into(), value);
                }
            }
            _ => go(0, None),
        }
    }
    actions
}

#[cfg(test)]
mod tests {
    use libc::{SECCOMP_RET_ALLOW as ALLOW, SECCOMP_RET_ERRNO as ERRNO, SECCOMP_RET_TRAP as TRAP};

    use super::*;

    /// Takes `action` at a call: always, or if its first argument is odd.
    fn verdict(call: i64, only_if_odd: bool, action: u32) -> String {
        let filter = [
            (0x20, 0, 0, 0),
            (0x15, 0, 3, call as u32),
            (0x20, 0, 0, 16),
            (0x45, 0, only_if_odd.into(), 1),
            (0x06, 0, 0, action),
            (0x06, 0, 0, ALLOW),
        ];
        let filter = filter
            .map(|(code, jt, jf, k)| Instruction { code, jt, jf, k })
            .to_vec();
        judge(&[filter]).map_or_else(|error| error.to_string(), |()| "fine".into())
    }

    #[test]
    fn a_filter_matters_only_if_it_stands_in_the_agents_way() {
        assert_eq!(verdict(libc::SYS_mount, false, TRAP), "fine");
        assert_eq!(verdict(libc::SYS_clone3, false, ERRNO | 38), "fine");
        assert_eq!(verdict(libc::SYS_mmap, true, ERRNO | 1), "fine");
        assert_eq!(
            verdict(libc::SYS_memfd_create, false, ERRNO | 1),
            "its seccomp filter forbids memfd_create"
        );
        assert_eq!(
            verdict(libc::SYS_clone, true, TRAP),
            "its seccomp filter forbids clone"
        );
    }
}
