//! The collector's side of PC sampling: what the GPUs offer, who may sample when, and the rows that come of it.

mod arbiter;
mod check;
pub mod gpu_users;
mod leases;
mod pause;

use std::{fs::File, os::fd::AsRawFd};

use anyhow::{Context, Result, bail};
use gpu_trace_common::sampling::{DriverCall, IOCTL, MAX_MODES, Mode, Operation};
use gpu_trace_process::{outside::topology::Gpu, smi_relay};
use nix::errno::Errno;
use serde::{Serialize, Serializer};
use zerocopy::FromZeros;

pub use check::check;
pub use leases::Leases;

/// These are the ways to sample that a kind of GPU accepts, for `gpu-trace avail`.
#[derive(Serialize)]
pub struct Offers {
    modes: Vec<Offer>,
    /// Why there is no mode.
    unavailable: Option<String>,
}

struct Offer(Mode);

/// The modes that a GPU offers. An error says why there is none.
fn modes(gpu: &Gpu) -> Result<Vec<Mode>> {
    let driver = smi_relay::try_opening()
        .and_then(|()| File::options().read(true).write(true).open("/dev/kfd"))
        .context("/dev/kfd cannot be opened")?;
    let mut modes = [Mode::new_zeroed(); MAX_MODES];
    let mut call = DriverCall {
        modes: modes.as_mut_ptr() as u64,
        count: MAX_MODES as u32,
        operation: Operation::Query as u32,
        gpu_id: gpu.gpu_id,
        ..DriverCall::new_zeroed()
    };
    // SAFETY: the driver writes only to the structure, and to as many modes as that says there are.
    match Errno::result(unsafe { libc::ioctl(driver.as_raw_fd(), IOCTL as _, &raw mut call) }) {
        Ok(_) => {}
        Err(Errno::EOPNOTSUPP) => bail!("the driver cannot sample this kind of GPU"),
        Err(Errno::EBUSY) => bail!("a debugger has the GPU"),
        Err(error) => bail!("the driver has no PC sampling ({error}); AMD's amdgpu-dkms has"),
    }
    let listed = modes.into_iter().take(call.count as usize);
    let offers: Vec<_> = listed
        .filter(|mode| mode.is_safe(&gpu.info.target, call.version))
        .collect();
    if offers.is_empty() {
        bail!("the driver is too old to sample this GPU safely; update amdgpu");
    }
    Ok(offers)
}

impl Offers {
    /// `gpus` are alike, but one that is being sampled lists only the mode that is in use.
    pub fn of<'a>(gpus: impl Iterator<Item = &'a Gpu>) -> Self {
        match gpus
            .map(modes)
            .max_by_key(|modes| modes.as_ref().map_or(0, Vec::len))
        {
            Some(Ok(modes)) => Self {
                modes: modes.into_iter().map(Offer).collect(),
                unavailable: None,
            },
            other => Self {
                modes: Vec::new(),
                unavailable: other.and_then(Result::err).map(|why| format!("{why:#}")),
            },
        }
    }

    pub fn lines(&self) -> impl Iterator<Item = String> {
        let modes = self
            .modes
            .iter()
            .map(|Offer(mode)| format!("{mode}; {} by default", mode.usual_interval()));
        let why_none = self.unavailable.iter().map(|why| format!("none, as {why}"));
        modes
            .chain(why_none)
            .map(|text| format!("PC sampling: {text}"))
    }
}

impl Serialize for Offer {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mode = &self.0;
        let kind = self.0.kind();
        serde_json::json!({
            "method": kind.map(|(method, _)| method.name()),
            "unit": kind.map(|(_, unit)| unit.flag()),
            "min_interval": mode.min,
            "max_interval": mode.max,
            "default_interval": mode.usual_interval(),
            "power_of_two": mode.needs_power_of_two(),
        })
        .serialize(serializer)
    }
}
