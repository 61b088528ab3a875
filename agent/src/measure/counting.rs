//! One GPU's groups of counters.

use crate::{
    hsa::{
        Gpu,
        aqlprofile::{Library, Packets},
    },
    link::Link,
    sampling::Run,
};
use gpu_trace_common::counters::{Counted, Event, unpadded};
use nix::errno::Errno;
use std::{fs::File, os::fd::AsRawFd};
use zerocopy::IntoBytes;

pub struct Counters {
    pub groups: Vec<Group>,
    _lock: Option<ProfilerLock>,
}

pub struct Group {
    pub packets: Packets,
    /// Where its events are in the settings.
    positions: Vec<u32>,
    xccs: u32,
}

impl Counters {
    pub fn new(library: Option<Library>, gpu: Gpu, events: &[Event], link: &Link) -> Result<Self, String> {
        let Some(library) = library else { return Ok(Self { groups: Vec::new(), _lock: None }) };
        let target = gpu.target();
        let own: Vec<_> = (0..).zip(events).filter(|(_, event)| unpadded(&event.target) == target).collect();
        let last = own
            .iter()
            .map(|(_, event)| event.group)
            .max()
            .ok_or(format!("no counters were planned for its {target}"))?;
        let refusal = |what: String| format!("its aqlprofile library cannot count {what} on {target}");
        let agent = library.register(gpu).ok_or_else(|| refusal("anything".into()))?;
        let group = |number| {
            let (positions, events) = own.iter().copied().filter(|(_, event)| event.group == number).unzip();
            let packets = library.packets(gpu, agent, events).ok_or_else(|| refusal(format!("group {number}")))?;
            Ok(Group { packets, positions, xccs: gpu.xccs() })
        };
        let groups = (0..=last).map(group).collect::<Result<_, String>>()?;
        Ok(Self { groups, _lock: ProfilerLock::take(gpu, link) })
    }
}

impl Group {
    /// After its pass. Returns each event's sum.
    pub fn report(&self, Run { queue, index, pass }: Run, link: &Link) -> Option<Vec<u64>> {
        let report = |(&event, (instances, values)): (&u32, (u32, Vec<u64>))| {
            link.send(&Counted { queue, index, pass, event, xccs: self.xccs, instances }, values.as_bytes());
            values.into_iter().fold(0, u64::saturating_add)
        };
        Some(self.positions.iter().zip(self.packets.values()?).map(report).collect())
    }
}

/// Keeps other profilers from programming the counters.
struct ProfilerLock {
    driver: File,
    gpu_id: u32,
}

impl ProfilerLock {
    fn take(gpu: Gpu, link: &Link) -> Option<Self> {
        const DRIVER_UID: u32 = 0xa112;
        let (driver, gpu_id) = (File::options().read(true).write(true).open("/dev/kfd").ok()?, gpu.number(DRIVER_UID));
        let why = match set_lock(&driver, gpu_id, true) {
            Ok(()) => return Some(Self { driver, gpu_id }),
            Err(Errno::EBUSY) => "another process holds it",
            Err(Errno::EPERM) => "that needs CAP_PERFMON",
            // The driver has no such lock, or this process has it already.
            Err(_) => return None,
        };
        link.remark(&format!("counts without the driver's profiler lock, as {why}; another profiler could disturb it"));
        None
    }
}

impl Drop for ProfilerLock {
    fn drop(&mut self) {
        let _ = set_lock(&self.driver, self.gpu_id, false);
    }
}

fn set_lock(driver: &File, gpu_id: u32, is_locked: bool) -> nix::Result<()> {
    /// It takes the 40 bytes of `kfd_ioctl_profiler_args`: operation 0, padding, and `kfd_ioctl_pmc_settings`.
    const PROFILER: libc::c_ulong = 0xc028_4b86;
    let mut arguments: [u32; 10] = [0, 0, gpu_id, is_locked.into(), 0, 0, 0, 0, 0, 0];
    // SAFETY: the driver reads and writes only those bytes.
    Errno::result(unsafe { libc::ioctl(driver.as_raw_fd(), PROFILER, &mut arguments) }).map(drop)
}
