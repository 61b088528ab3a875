//! The runtime's sampling API (`hsa_ven_amd_pc_sampling.h`), and the ways around its faults.
//!
//! As AMD's SDK does, the agent reserves the GPU from the driver itself and hands the runtime the id. A reservation that
//! the driver refused the runtime would never be undone. Having the id also lets it tell the driver what the runtime
//! will not.

use crate::{
    hsa::{
        Gpu, SUCCESS, Status,
        table::{AGENT_GET_INFO, AMD, Any, Entry},
    },
    kfd,
    sync::lock,
};
use gpu_trace_common::{
    counters::unpadded,
    sampling::{DriverCall, IOCTL, MAX_MODES, Method, Mode, Operation, Sample, Settings},
};
use nix::errno::Errno;
use std::{
    ffi::CStr,
    fs::File,
    mem::transmute_copy,
    os::fd::AsRawFd,
    sync::{Arc, Mutex},
};
use zerocopy::FromZeros;

/// This entry came after stochastic sampling began to work, and after `create` stopped zeroing four times its buffer.
const LATER_ENTRY: Entry<usize> = Entry::new(AMD, 72);
const BUFFER_BYTES: usize = 4 << 20;
/// Four times this, after a header, still lie within the page that the runtime allocates.
const SMALL_BUFFER_BYTES: usize = 896;
const LATENCY_US: usize = 1000;

type Fetch = unsafe extern "C" fn(Any, usize, *mut Sample) -> Status;
type Ready = unsafe extern "C" fn(&Mutex<Inbox>, usize, usize, Fetch, Any);
type Create = extern "C" fn(
    u32,
    Gpu,
    u32,
    u32,
    usize,
    usize,
    usize,
    Ready,
    &'static Mutex<Inbox>,
    &mut u64,
) -> Status;

/// This holds the runtime's functions for PC sampling.
#[derive(Clone, Copy)]
pub struct Api {
    iterate_configuration: extern "C" fn(Gpu, extern "C" fn(Any, Any) -> Status, Any) -> Status,
    create_from_id: Create,
    start: extern "C" fn(u64) -> Status,
    stop: extern "C" fn(u64) -> Status,
    flush: extern "C" fn(u64) -> Status,
}

/// An inbox holds what the runtime has delivered, on the thread that flushed or on its own.
#[derive(Default)]
pub struct Inbox {
    pub samples: Vec<Sample>,
    pub lost: u64,
}

/// This is the runtime's handle for sampling one GPU. It is never destroyed, as a second one can hang `flush`, so it
/// serves every recording.
#[derive(Clone, Copy)]
pub struct Handle {
    number: u64,
    pub method: Method,
    pub inbox: &'static Mutex<Inbox>,
}

/// A sampler is one recording's hold on a GPU.
pub struct Sampler {
    api: Api,
    pub handle: Handle,
    reservation: Reservation,
    control: Control,
}

/// What the runtime believes, which decides how it can be asked.
#[derive(Clone, Copy, PartialEq)]
enum Control {
    /// Stopped, and a start that the driver refused would wait for ever for the runtime's reader thread.
    Fragile,
    Stopped,
    Started,
    /// It has the id of an earlier recording's reservation.
    Outdated,
}

struct Reservation {
    /// The driver takes every opening by one process for the same.
    driver: Arc<File>,
    gpu_id: u32,
    trace_id: u32,
}

pub fn has_small_buffer() -> bool {
    LATER_ENTRY.if_present().is_none()
}

impl Api {
    /// Finds the functions by name, as the runtime leaves an entry of the extension's table unset.
    pub fn find() -> Option<Self> {
        // SAFETY: nothing is loaded, the runtime stays loaded without this reference, and the types are the header's.
        unsafe {
            unsafe fn function<F>(library: Any, name: &CStr) -> Option<F> {
                // SAFETY: the caller names a function of type `F`.
                unsafe { transmute_copy::<Any, Option<F>>(&libc::dlsym(library, name.as_ptr())) }
            }
            let library = libc::dlopen(
                c"libhsa-runtime64.so.1".as_ptr(),
                libc::RTLD_LAZY | libc::RTLD_NOLOAD,
            );
            let all = || {
                Some(Self {
                    iterate_configuration: function(
                        library,
                        c"hsa_ven_amd_pcs_iterate_configuration",
                    )?,
                    create_from_id: function(library, c"hsa_ven_amd_pcs_create_from_id")?,
                    start: function(library, c"hsa_ven_amd_pcs_start")?,
                    stop: function(library, c"hsa_ven_amd_pcs_stop")?,
                    flush: function(library, c"hsa_ven_amd_pcs_flush")?,
                })
            };
            let api = all();
            if !library.is_null() {
                libc::dlclose(library);
            }
            api
        }
    }

    /// `kept` is the GPU's handle from an earlier recording. An error completes "The GPU".
    pub fn open(
        self,
        gpu: Gpu,
        settings: &Settings,
        kept: Option<Handle>,
    ) -> Result<Sampler, String> {
        extern "C" fn ignore(_: Any, _: Any) -> Status {
            SUCCESS
        }
        let driver =
            kfd::open().map_err(|error| format!("cannot be reached through /dev/kfd ({error})"))?;
        let mut reservation = Reservation {
            driver,
            gpu_id: gpu.driver_id(),
            trace_id: 0,
        };
        let offered = reservation
            .modes(gpu)
            .map_err(|error| format!("offers no PC sampling here ({error})"))?;
        // If this fails, `create` would abort the program.
        if (self.iterate_configuration)(gpu, ignore, std::ptr::null_mut()) != SUCCESS {
            return Err(
                "has firmware or a driver with which the runtime cannot sample; update amdgpu"
                    .into(),
            );
        }
        let only = |method: Method, why: &str| {
            let narrowed = Settings {
                methods: settings.methods & 1 << method as u32,
                ..*settings
            };
            narrowed
                .choose(&offered)
                .map_err(|_| format!("can only be sampled by {}, as {why}", method.name()))
        };
        let mut mode = settings
            .choose(&offered)
            .map_err(|mismatch| mismatch.to_string())?;
        if let Some(kept) = kept {
            mode = only(
                kept.method,
                "an earlier recording of this process chose that",
            )?;
        } else if has_small_buffer() {
            mode = only(
                Method::HostTrap,
                "stochastic sampling crashes this ROCm; 7.0 and later have it",
            )?;
        }
        reservation.trace_id = (reservation
            .call(Operation::Create, std::slice::from_mut(&mut mode)))
        .map_err(|error| format!("was refused for PC sampling by the driver ({error})"))?
        .trace_id;
        let (handle, control) = match kept {
            Some(handle) => (handle, Control::Outdated),
            None => (
                self.create(gpu, &mode, reservation.trace_id)?,
                Control::Fragile,
            ),
        };
        Ok(Sampler {
            api: self,
            handle,
            reservation,
            control,
        })
    }

    fn create(self, gpu: Gpu, mode: &Mode, trace_id: u32) -> Result<Handle, String> {
        let method = Method::from_number(mode.method).ok_or("offers an unknown method")?;
        let inbox = &*Box::leak(Box::default());
        let mut number = 0;
        let bytes = if has_small_buffer() {
            SMALL_BUFFER_BYTES
        } else {
            BUFFER_BYTES
        };
        let kind = mode.method - 1;
        let interval = mode.interval as usize;
        match (self.create_from_id)(
            trace_id,
            gpu,
            kind,
            mode.unit,
            interval,
            LATENCY_US,
            bytes,
            ready,
            inbox,
            &mut number,
        ) {
            SUCCESS => Ok(Handle {
                number,
                method,
                inbox,
            }),
            status => Err(format!(
                "was refused for PC sampling by the runtime (status {status:#x})"
            )),
        }
    }
}

/// The runtime copies all that is ready, or nothing.
unsafe extern "C" fn ready(
    inbox: &Mutex<Inbox>,
    bytes: usize,
    lost: usize,
    fetch: Fetch,
    context: Any,
) {
    let inbox = &mut *lock(inbox);
    let count = bytes.div_ceil(size_of::<Sample>());
    let before = inbox.samples.len();
    let has_room = Sample::extend_vec_zeroed(&mut inbox.samples, count).is_ok();
    if !has_room
        // SAFETY: the runtime's own function and context, and there is room for that many bytes.
        || unsafe { fetch(context, bytes, inbox.samples[before..].as_mut_ptr()) } != SUCCESS
    {
        inbox.samples.truncate(before);
        inbox.lost += count as u64;
    }
    inbox.lost += lost as u64;
}

impl Sampler {
    pub fn start(&mut self) -> bool {
        let driver = |operation| self.reservation.call(operation, &mut []).is_ok();
        match self.control {
            Control::Outdated => return driver(Operation::Start),
            // It is better that the driver refuses us than that it refuses the runtime.
            Control::Fragile if !(driver(Operation::Start) && driver(Operation::Stop)) => {
                return false;
            }
            _ => {}
        }
        let has_started = (self.api.start)(self.handle.number) == SUCCESS;
        if has_started {
            self.control = Control::Started;
        }
        has_started
    }

    /// After a stop that failed, the runtime takes sampling to be off, and a second one succeeds without doing anything.
    pub fn stop(&mut self) -> bool {
        if self.control != Control::Started {
            return matches!(
                self.reservation.call(Operation::Stop, &mut []),
                Ok(_) | Err(Errno::EALREADY)
            );
        }
        let has_stopped = (self.api.stop)(self.handle.number) == SUCCESS;
        self.control = if has_stopped {
            Control::Stopped
        } else {
            Control::Fragile
        };
        has_stopped
    }

    pub fn flush(&self) -> bool {
        (self.api.flush)(self.handle.number) == SUCCESS
    }
}

impl Reservation {
    fn modes(&self, gpu: Gpu) -> Result<Vec<Mode>, Errno> {
        const NAME: u32 = 0;
        let mut target = [0u8; 64];
        // SAFETY: a name has 64 bytes.
        unsafe { AGENT_GET_INFO.original()(gpu, NAME, target.as_mut_ptr().cast()) };
        let mut modes = [Mode::new_zeroed(); MAX_MODES];
        let DriverCall { count, version, .. } = self.call(Operation::Query, &mut modes)?;
        Ok(modes
            .into_iter()
            .take(count as usize)
            .filter(|mode| mode.is_safe(unpadded(&target), version))
            .collect())
    }

    fn call(&self, operation: Operation, modes: &mut [Mode]) -> Result<DriverCall, Errno> {
        let mut call = DriverCall {
            modes: modes.as_mut_ptr() as u64,
            count: modes.len() as u32,
            operation: operation as u32,
            gpu_id: self.gpu_id,
            trace_id: self.trace_id,
            ..DriverCall::new_zeroed()
        };
        // SAFETY: the driver writes only to the structure, and to as many modes as that says there are.
        Errno::result(unsafe { libc::ioctl(self.driver.as_raw_fd(), IOCTL as _, &raw mut call) })
            .map(|_| call)
    }
}

impl Drop for Reservation {
    /// Lets others sample the GPU in another mode.
    fn drop(&mut self) {
        if self.trace_id != 0 {
            let _ = self.call(Operation::Destroy, &mut []);
        }
    }
}
