//! The PC_SAMPLE and PROFILER ioctls of AMD's own build of the driver, and Linux's PROFILER.

use nix::errno::Errno;

use super::Machine;
use super::abi::{PcSample, PmcSettings, SamplingMode, with};
use super::process::Process;
use crate::gpu::{Chip, Gpu, now_ns};
use crate::host::process::may_monitor;
use crate::inject::Call;
use crate::profile::{Method, Session};
use crate::truth::Event;

const PROFILER_PMC: u32 = 0;
const PROFILER_PC_SAMPLE: u32 = 1;
const PROFILER_VERSION: u32 = 2;

const QUERY: u32 = 0;
const CREATE: u32 = 1;
const DESTROY: u32 = 2;
const START: u32 = 3;
const STOP: u32 = 4;
const QUERY_ALL: u32 = 1;
const SAMPLING_VERSION: u32 = 1 << 16 | 5;
const POWER_OF_TWO: u64 = 1;

/// In the order of [`Method`].
const MODES: [SamplingMode; 2] = [
    SamplingMode {
        interval: 0,
        least: 1,
        most: u64::MAX,
        flags: 0,
        method: 1,
        unit: 0,
    },
    SamplingMode {
        interval: 0,
        least: 256,
        most: 1 << 31,
        flags: POWER_OF_TWO,
        method: 2,
        unit: 1,
    },
];

fn methods(gpu: Gpu) -> &'static [Method] {
    match gpu.chip {
        Chip::Gfx90a => &[Method::HostTrap],
        Chip::Gfx942 | Chip::Gfx950 => &[Method::HostTrap, Method::Stochastic],
        Chip::Gfx1030 | Chip::Gfx1100 | Chip::Gfx1151 | Chip::Gfx1201 => &[],
    }
}

/// It has no sampling, and no padding after its operation.
pub fn linux_profiler(
    process: &Process,
    machine: &mut Machine,
    argument: &mut [u8],
) -> Result<(), Errno> {
    let (operation, rest) = argument.split_at_mut_checked(4).ok_or(Errno::EINVAL)?;
    let is_absent = machine.injector.refuses(machine.gpus[0], Call::Profiler);
    if is_absent || operation != PROFILER_PMC.to_le_bytes() {
        return Err(Errno::EINVAL);
    }
    with(rest, |args| lock(process.pid, machine, args))
}

pub fn amd_profiler(
    process: &Process,
    machine: &mut Machine,
    argument: &mut [u8],
) -> Result<(), Errno> {
    let (operation, rest) = argument.split_at_mut_checked(8).ok_or(Errno::EINVAL)?;
    let calls = [Call::Profiler, Call::AmdProfiler];
    if calls
        .into_iter()
        .any(|call| machine.injector.refuses(machine.gpus[0], call))
    {
        return Err(Errno::EINVAL);
    }
    match with(operation, |&mut operation: &mut u32| Ok(operation))? {
        PROFILER_PMC => with(rest, |args| lock(process.pid, machine, args)),
        PROFILER_PC_SAMPLE => with(rest, |args| pc_sample(process, machine, args)),
        PROFILER_VERSION => super::abi::fill(rest, |version: &mut u32| *version = 1),
        _ => Err(Errno::EINVAL),
    }
}

/// The lock keeps out nobody but another who asks for it.
fn lock(pid: u32, machine: &mut Machine, args: &PmcSettings) -> Result<(), Errno> {
    let gpu = machine.gpu(args.gpu_id)?;
    let lock = args.lock != 0;
    let locks = &mut machine.profilers.locks;
    let result = match (lock, locks.get(&gpu.physical()).map(|&owner| owner == pid)) {
        _ if !may_monitor(pid) || machine.injector.refuses(gpu, Call::ProfilerLock) => {
            Err(Errno::EPERM)
        }
        (true, None) => Ok(locks.insert(gpu.physical(), pid)),
        (true, Some(true)) => Err(Errno::EALREADY),
        (true, Some(false)) => Err(Errno::EBUSY),
        (false, Some(true)) => Ok(locks.remove(&gpu.physical())),
        (false, _) => Err(Errno::EINVAL),
    };
    let all_queues = args.all_queues != 0;
    let error = error_name(result);
    machine.truth.log(
        pid,
        gpu,
        Event::ProfilerLock {
            lock,
            all_queues,
            error,
            time_ns: now_ns(),
        },
    );
    result.map(drop)
}

fn error_name<T>(result: Result<T, Errno>) -> Option<String> {
    result.err().map(|error| format!("{error:?}"))
}

pub fn pc_sample(
    process: &Process,
    machine: &mut Machine,
    args: &mut PcSample,
) -> Result<(), Errno> {
    let pid = process.pid;
    let gpu = machine.gpu(args.gpu_id)?;
    args.version = SAMPLING_VERSION;
    if machine.injector.refuses(gpu, Call::Sampling) {
        return Err(Errno::EOPNOTSUPP);
    }
    let (action, result) = match args.operation {
        QUERY => return query(process, machine, gpu, args),
        CREATE => ("create", create(process, machine, gpu, args)),
        DESTROY => ("destroy", destroy(pid, machine, gpu, args.trace_id)),
        START => ("start", switch(pid, machine, gpu, args.trace_id, true)),
        STOP => ("stop", switch(pid, machine, gpu, args.trace_id, false)),
        _ => return Err(Errno::EINVAL),
    };
    let (method, interval) = result.ok().unzip();
    let error = error_name(result);
    machine.truth.log(
        pid,
        gpu,
        Event::Sampling {
            action,
            method,
            interval,
            error,
            time_ns: now_ns(),
        },
    );
    if args.operation == START && result.is_ok() {
        machine
            .profilers
            .expect_no_counting(&machine.truth, pid, gpu);
    }
    result.map(drop)
}

/// A GPU samples in one way at a time, which its first session sets.
fn setting_in_force(machine: &Machine, gpu: Gpu) -> Option<(Method, u64)> {
    machine
        .profilers
        .sessions
        .iter()
        .find(|session| session.gpu == gpu)
        .map(Session::setting)
}

fn query(process: &Process, machine: &Machine, gpu: Gpu, args: &mut PcSample) -> Result<(), Errno> {
    let modes = match setting_in_force(machine, gpu).filter(|_| args.flags & QUERY_ALL == 0) {
        Some((method, interval)) => {
            vec![SamplingMode {
                interval,
                least: interval,
                most: interval,
                ..MODES[method as usize]
            }]
        }
        None => methods(gpu)
            .iter()
            .map(|&method| MODES[method as usize])
            .collect(),
    };
    match std::mem::replace(&mut args.count, modes.len() as u32) {
        0 => Ok(()),
        room if room < args.count => Err(Errno::ENOSPC),
        _ => process.copy_out(args.modes, &modes),
    }
}

fn create(
    process: &Process,
    machine: &mut Machine,
    gpu: Gpu,
    args: &mut PcSample,
) -> Result<(Method, u64), Errno> {
    let [wanted] = process.copy_in::<SamplingMode>(args.modes, args.count)?[..] else {
        return Err(Errno::EINVAL);
    };
    let mut offered = methods(gpu)
        .iter()
        .map(|&method| (method, MODES[method as usize]));
    let found = offered.find(|(_, mode)| (mode.method, mode.unit) == (wanted.method, wanted.unit));
    let (method, mode) = found.ok_or(Errno::EOPNOTSUPP)?;
    let interval = wanted.interval;
    if !(mode.least..=mode.most).contains(&interval)
        || mode.flags & POWER_OF_TWO != 0 && !interval.is_power_of_two()
    {
        return Err(Errno::EINVAL);
    } else if setting_in_force(machine, gpu).is_some_and(|setting| setting != (method, interval)) {
        return Err(Errno::EEXIST);
    } else if machine.injector.refuses(gpu, Call::SamplingCreate) {
        return Err(Errno::ENOMEM);
    }
    machine.profilers.sessions_made += 1;
    args.trace_id = machine.profilers.sessions_made;
    machine.profilers.sessions.push(Session::new(
        args.trace_id,
        process.pid,
        gpu,
        method,
        interval,
    ));
    Ok((method, interval))
}

fn position(pid: u32, machine: &Machine, gpu: Gpu, id: u32) -> Result<usize, Errno> {
    let is_it = |session: &Session| (session.pid, session.gpu, session.id) == (pid, gpu, id);
    machine
        .profilers
        .sessions
        .iter()
        .position(is_it)
        .ok_or(Errno::EINVAL)
}

fn destroy(pid: u32, machine: &mut Machine, gpu: Gpu, id: u32) -> Result<(Method, u64), Errno> {
    let index = position(pid, machine, gpu, id)?;
    let sessions = &mut machine.profilers.sessions;
    if sessions[index].is_running {
        Err(Errno::EBUSY)
    } else {
        Ok(sessions.remove(index).setting())
    }
}

fn switch(
    pid: u32,
    machine: &mut Machine,
    gpu: Gpu,
    id: u32,
    run: bool,
) -> Result<(Method, u64), Errno> {
    let index = position(pid, machine, gpu, id)?;
    let session = &mut machine.profilers.sessions[index];
    if session.is_running == run {
        return Err(Errno::EALREADY);
    } else if machine.injector.refuses(
        gpu,
        if run {
            Call::SamplingStart
        } else {
            Call::SamplingStop
        },
    ) {
        return Err(Errno::EIO);
    }
    session.is_running = run;
    Ok(session.setting())
}
