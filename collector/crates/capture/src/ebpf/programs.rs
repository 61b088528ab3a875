//! Loads the kernel programs, and attaches them.

use std::{
    fs::{self, File},
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::fs::MetadataExt,
    },
};

use anyhow::{Context, Result};
use aya::{
    Btf, Ebpf, EbpfLoader, VerifierLogLevel,
    maps::{HashMap, Map, MapData, PerCpuArray, RingBuf},
    programs::{
        BtfTracePoint, PerfEvent, Program, RawTracePoint, UProbe,
        uprobe::{UProbeAttachPoint, UProbeScope},
    },
};
use aya_log::EbpfLogger;
use gpu_trace_common::probe::{Loss, Settings};
use gpu_trace_process::outside::path_of;
use zerocopy::IntoBytes;

use super::{
    Detail, btf,
    probe_sites::Probe,
    support::{self, refused},
    uprobe_multi::MultiProbe,
};

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../../../ebpf/gpu-trace.bpf.o");
const RUNTIME_PROGRAM: &str = "runtime";
/// `PROC_PID_INIT_INO`: the inode of the host's pid namespace.
const HOST_PID_NAMESPACE: u64 = 0xefff_fffc;

/// This holds the loaded kernel programs, their maps and their links. Dropping it detaches them.
pub struct Programs {
    // Declared first, so that the probes go before what they write to.
    links: Vec<OwnedFd>,
    /// `None` on a kernel without `uprobe_multi`.
    multi: Option<MultiProbe>,
    pub detail: Detail,
    ebpf: Ebpf,
    logger: EbpfLogger<&'static dyn log::Log>,
    dropped: PerCpuArray<MapData, u64>,
    processes: HashMap<MapData, u32, u64>,
    targets: HashMap<MapData, u32, u8>,
    watched: HashMap<MapData, [u64; 2], [u64; 2]>,
}

impl Programs {
    /// Unless `whole_node`, they trace only the [targets](Self::add_target) and their descendants.
    pub fn load(whole_node: bool, detail: Detail) -> Result<(Self, RingBuf<MapData>)> {
        let types = support::check()?;
        let offsets = btf::kernel_offsets(&types).context("cannot use this kernel's BTF")?;
        drop(types);
        let namespace = fs::metadata("/proc/self/ns/pid")
            .context("cannot read /proc")?
            .ino();
        let pid_namespace = if namespace == HOST_PID_NAMESPACE {
            0
        } else {
            namespace as u32
        };
        let settings = Settings {
            pid_namespace,
            whole_node: whole_node.into(),
            ignored_ioctls: detail.ignored_ioctls(),
        };
        let mut ebpf = EbpfLoader::new()
            // A refusal then gives its reason, without a listing of the program.
            .verifier_log_level(VerifierLogLevel::STATS)
            .override_global("OFFSETS", offsets.as_bytes(), true)
            .override_global("SETTINGS", settings.as_bytes(), true)
            .map_max_entries("EVENTS", detail.ring_bytes())
            .load(OBJECT)
            .map_err(|error| refused("its maps", error))?;

        let multi = MultiProbe::load(OBJECT, RUNTIME_PROGRAM, &ebpf).ok();
        if multi.is_none() {
            program::<UProbe>(&mut ebpf, RUNTIME_PROGRAM)?
                .load()
                .map_err(|error| refused("the probe", error))?;
        }
        // Ends come first, so that no process or call is seen to start and then never to end.
        for name in [
            "sched_process_exit",
            "sched_process_exec",
            "sched_process_fork",
        ] {
            let program = program::<RawTracePoint>(&mut ebpf, name)?;
            program
                .load()
                .and_then(|()| program.attach(name))
                .map_err(|error| refused(name, error))?;
        }
        // Only now, as the loader has had a copy of its own, and two at once would set our peak memory.
        let btf = Btf::from_sys_fs()?;
        for name in ["sys_exit", "sys_enter"] {
            let program = program::<BtfTracePoint>(&mut ebpf, name)?;
            program
                .load(name, &btf)
                .and_then(|()| program.attach())
                .map_err(|error| refused(name, error))?;
        }

        let events = take(&mut ebpf, "EVENTS")?;
        let programs = Self {
            links: Vec::new(),
            multi,
            detail,
            logger: EbpfLogger::init(&mut ebpf)?,
            dropped: take(&mut ebpf, "DROPPED")?,
            processes: take(&mut ebpf, "PROCESSES")?,
            targets: take(&mut ebpf, "TARGETS")?,
            watched: take(&mut ebpf, "WATCHED")?,
            ebpf,
        };
        Ok((programs, events))
    }

    /// Whether probes come and go in bulk. One by one, they take seconds to remove.
    pub fn has_quick_probes(&self) -> bool {
        self.multi.is_some()
    }

    /// Probes a library in every process that has it mapped, now or later.
    pub fn attach(&mut self, library: &File, probes: &[Probe]) -> Result<()> {
        let path = path_of(library);
        let probes = &self.detail.choose(probes);
        if let Some(multi) = self.multi.as_ref().filter(|_| !probes.is_empty()) {
            self.links.push(multi.attach(&path, probes)?);
            return Ok(());
        }
        let program = program::<UProbe>(&mut self.ebpf, RUNTIME_PROGRAM)?;
        for probe in probes {
            let point = UProbeAttachPoint {
                location: probe.offset.into(),
                cookie: Some(probe.cookie),
            };
            program.attach(point, &path, UProbeScope::AllProcesses)?;
        }
        Ok(())
    }

    /// Returns the program that a watchpoint on `doorbell` should run.
    pub fn watch(
        &mut self,
        pid: u32,
        doorbell: u64,
        queue: u64,
        agent_table: u64,
    ) -> Result<BorrowedFd<'_>> {
        self.watched
            .insert([pid.into(), doorbell], [queue, agent_table], 0)?;
        Ok(self.watchpoint_program()?.fd()?.as_fd())
    }

    /// The program that watchpoints run, which is loaded when first asked for.
    pub fn watchpoint_program(&mut self) -> Result<&PerfEvent> {
        let program = program::<PerfEvent>(&mut self.ebpf, "watched_doorbell")?;
        if program.fd().is_err() {
            program
                .load()
                .map_err(|error| refused("the program for watchpoints", error))?;
        }
        Ok(program)
    }

    pub fn add_target(&mut self, pid: u32) -> Result<()> {
        Ok(self.targets.insert(pid, 1, 0)?)
    }

    /// Counts a process as a GPU user before it next does anything, so that its end is reported.
    pub fn add_process(&mut self, pid: u32, time: u64) {
        const ONLY_IF_NEW: u64 = 1;
        let _ = self.processes.insert(pid, time, ONLY_IF_NEW);
    }

    /// How many records of this kind have been dropped so far.
    pub fn dropped(&self, loss: Loss) -> u64 {
        self.dropped
            .get(&(loss as u32), 0)
            .map_or(0, |per_cpu| per_cpu.iter().sum())
    }

    pub fn flush_log(&mut self) {
        self.logger.flush();
    }
}

fn program<'a, T>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut T>
where
    &'a mut T: TryFrom<&'a mut Program, Error = aya::programs::ProgramError>,
{
    Ok(ebpf
        .program_mut(name)
        .with_context(|| format!("there is no program {name}"))?
        .try_into()?)
}

fn take<T: TryFrom<Map, Error = aya::maps::MapError>>(ebpf: &mut Ebpf, name: &str) -> Result<T> {
    Ok(ebpf
        .take_map(name)
        .with_context(|| format!("there is no map {name}"))?
        .try_into()?)
}
