//! Loads the agent into a running process, with ptrace. `docs/attaching.md` tells how, and when it declines.
//!
//! Anything here can block for ever on a sick process, so it runs on a thread of its own.

mod borrow;
mod glibc;
mod seccomp;
mod stub;

use std::{
    cell::OnceCell,
    fs::File,
    os::unix::fs::{FileExt, MetadataExt},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use gpu_trace_common::link;
use gpu_trace_process::outside::{Memory, ProcessHandle, Runtime, StopError, path_of};
use gpu_trace_process::yama::Scope;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use procfs::process::LimitValue;

use self::{
    borrow::{Injection, SafePoint},
    glibc::Glibc,
    stub::{Parameters, REPLY_BYTES},
};
use crate::{
    ebpf,
    link::{library::LIBRARY, memfds},
};

/// How long a safe thread is looked for.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(1);
/// Only after this long are running threads stopped, to see where they are.
const SEARCH_AMONG_SLEEPERS: Duration = Duration::from_millis(50);
/// The loader's lock may be taken, and the machine busy.
const LOAD_TIMEOUT: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(1);
const NO_REPLY: u8 = 0xff;

/// This error says that the process uses the driver, though not through a runtime that we know.
#[derive(Debug, thiserror::Error)]
#[error("it has no HSA runtime that gpu-trace knows")]
pub struct NoRuntime;

/// Leaves the agent dormant in the process. In one that `is_starting`, every thread may be busy for a while.
pub fn inject(target: &ProcessHandle, is_starting: bool) -> Result<()> {
    let earlier: Vec<_> = memfds(target, stub::MEMFD_NAME)?
        .iter()
        .map(inode)
        .collect();
    start_loader(
        target,
        if is_starting {
            LOAD_TIMEOUT
        } else {
            SEARCH_TIMEOUT
        },
    )
    .map_err(|error| {
        if error.downcast_ref() == Some(&StopError::Forbidden) {
            why_forbidden(target)
        } else {
            error
        }
    })?;

    let is_new = |memfd: &File| !earlier.contains(&inode(memfd));
    let memfd = wait_for(target, SEARCH_TIMEOUT * 3, || {
        Ok(memfds(target, stub::MEMFD_NAME)?.into_iter().find(is_new))
    })?;
    let memfd = memfd
        .context("it could not start a thread or make a memfd; it may be at one of its limits")?;
    // Another collector may have filled it first, with the same bytes.
    if memfd.metadata()?.len() == 0 {
        memfd
            .write_all_at(&[LIBRARY, &[NO_REPLY; REPLY_BYTES]].concat(), 0)
            .context("gpu-trace cannot write it to a memfd")?;
        fcntl(
            &memfd,
            FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SHRINK),
        )?;
    }
    let reply = wait_for(target, LOAD_TIMEOUT, || {
        let mut reply = [NO_REPLY; REPLY_BYTES];
        let _ = memfd.read_at(&mut reply, LIBRARY.len() as u64);
        Ok((reply[0] != NO_REPLY).then_some(reply))
    })?;
    let reply = reply.context("its dynamic loader is busy")?;
    let reason = String::from_utf8_lossy(reply.split(|&byte| byte == 0).next().unwrap_or_default());
    ensure!(
        reason.is_empty(),
        "the agent cannot run in it: {}",
        reason.escape_debug()
    );
    Ok(())
}

fn inode(file: &File) -> u64 {
    file.metadata().map_or(0, |metadata| metadata.ino())
}

fn wait_for<T>(
    target: &ProcessHandle,
    limit: Duration,
    mut attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    let deadline = Instant::now() + limit;
    loop {
        let found = attempt()?;
        if found.is_some() || Instant::now() >= deadline {
            return Ok(found);
        }
        ensure!(target.process().is_alive(), "it has ended");
        sleep(PAUSE);
    }
}

fn start_loader(target: &ProcessHandle, search: Duration) -> Result<()> {
    let status = target.read("status")?;
    let field = |name| {
        status
            .lines()
            .find_map(|line| line.strip_prefix(name))
            .unwrap_or_default()
            .trim()
    };
    ensure!(
        !field("State:").starts_with('T'),
        "it is stopped; continue it with `kill -CONT`"
    );
    ensure!(
        !field("x86_Thread_features:").contains("shstk"),
        "it has a shadow stack"
    );
    ensure!(is_x86_feature_detected!("xsave"), "this CPU has no XSAVE");

    // The agent's memory counts as a file. The stub could not even write its reply.
    if let Ok(LimitValue::Value(limit)) = target
        .process()
        .limits()
        .map(|limits| limits.max_file_size.soft_limit)
    {
        let pid = target.pid();
        let needed = 8 * link::WORDS as u64;
        ensure!(
            limit >= needed,
            "its limit on the size of files is below 65 MiB (`prlimit --fsize=unlimited: -p {pid}`)"
        );
    }

    let memory = target.memory().map_err(|_| StopError::Forbidden)?;
    let runtime = runtime_in_use(target, &memory)?;
    let glibc = Glibc::of(target, &memory)?;
    let stub = stub::with(&Parameters {
        errno_location: glibc.function("__errno_location")?,
        pthread_create: glibc.function("pthread_create")?,
        pthread_detach: glibc.function("pthread_detach")?,
        dlopen: glibc.function("dlopen")?,
        dlsym: glibc.function("dlsym")?,
        dlerror: glibc.function("dlerror")?,
        tables: ebpf::tables(&runtime, &memory).context("its runtime's tables cannot be found")?,
        library_bytes: LIBRARY.len() as u64,
    });
    let stub_address = glibc::spare_room(target, &memory, stub.len() as u64)?;
    // Like `memory`, it never comes to mean the program that an `exec` brings.
    let writable = File::options()
        .write(true)
        .open(path_of(&target.process().mem()?))?;

    let start = Instant::now();
    let mut obstacle = anyhow!("each is busy, or waits in a call that a signal may end");
    let mut is_checked = false;
    let sent = wait_for(target, search, || {
        match (!is_checked).then(|| seccomp::check(target)).transpose() {
            Err(error)
                if error
                    .downcast_ref()
                    .is_some_and(|&why: &StopError| why != StopError::Forbidden) =>
            {
                obstacle = error;
                return Ok(None);
            }
            checked => is_checked = checked.map(|_| true)?,
        }
        let memory = &target.memory()?;
        let injection = Injection {
            memory,
            glibc: &glibc,
            runtime: &runtime,
            writable: &writable,
            stub: &stub,
            stub_address,
        };
        let worst = if start.elapsed() < SEARCH_AMONG_SLEEPERS {
            SafePoint::Sleeps
        } else {
            SafePoint::Runs
        };
        let spinners = OnceCell::new();
        for (point, tid) in borrow::candidates(target)?
            .into_iter()
            .filter(|&(point, _)| point <= worst)
        {
            let thread = borrow::stop_at(target, point, tid, &spinners);
            match thread
                .map_err(anyhow::Error::new)
                .and_then(|thread| injection.send(&thread))
            {
                Ok(()) => return Ok(Some(())),
                Err(error) => obstacle = error,
            }
        }
        // Being stopped again and again would slow it down.
        sleep(5 * PAUSE);
        Ok(None)
    })?;
    sent.ok_or_else(|| obstacle.context("none of its threads can be borrowed safely"))
}

/// A Python wheel may bring a second copy, which is then the only one to have been opened.
fn runtime_in_use(target: &ProcessHandle, memory: &Memory) -> Result<Runtime> {
    let mut runtimes = target.runtimes(memory);
    if runtimes.len() > 1 {
        let has_code = |runtime: &Runtime| {
            target
                .memory()
                .is_ok_and(|memory| !runtime.code_objects(&memory).is_empty())
        };
        let used = wait_for(target, LOAD_TIMEOUT, || {
            Ok(runtimes.iter().position(has_code))
        })?;
        let Some(used) = used else {
            bail!("it has several HSA runtimes, and has loaded no kernels with any")
        };
        return Ok(runtimes.swap_remove(used));
    }
    Ok(runtimes.pop().ok_or(NoRuntime)?)
}

fn why_forbidden(target: &ProcessHandle) -> anyhow::Error {
    let tasks = target.process().tasks().into_iter().flatten().flatten();
    let tracer = tasks
        .filter_map(|task| task.status().ok())
        .map(|status| status.tracerpid)
        .find(|&pid| pid != 0);
    match (tracer, Scope::of_this_host()) {
        (Some(tracer), _) => {
            anyhow!("process {tracer} is tracing it with ptrace, as a debugger does")
        }
        (_, Scope::Nobody) => anyhow!("this host forbids ptrace (kernel.yama.ptrace_scope is 3)"),
        (_, scope @ (Scope::Descendants | Scope::RootOnly)) => {
            let scope = scope as u8;
            anyhow!("ptrace needs root here (kernel.yama.ptrace_scope is {scope}); use sudo")
        }
        _ => anyhow!(
            "ptrace of it is not permitted; use sudo, and in a container add CAP_SYS_PTRACE"
        ),
    }
}
