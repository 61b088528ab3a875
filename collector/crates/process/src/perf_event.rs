//! Opens one of the kernel's performance events.

use std::{
    io,
    os::fd::{FromRawFd, OwnedFd},
};

use perf_event_open_sys::{bindings as perf, perf_event_open};

/// Says what a watchpoint counts.
#[derive(Clone, Copy)]
pub enum Access {
    Write,
    ReadOrWrite,
}

/// The attributes of a hardware watchpoint, which counts a thread's own accesses to the eight bytes at an address.
pub fn watchpoint(address: u64, access: Access) -> perf::perf_event_attr {
    let mut attributes = perf::perf_event_attr {
        type_: perf::PERF_TYPE_BREAKPOINT,
        bp_type: match access {
            Access::Write => perf::HW_BREAKPOINT_W,
            Access::ReadOrWrite => perf::HW_BREAKPOINT_RW,
        },
        ..Default::default()
    };
    attributes.__bindgen_anon_3.bp_addr = address;
    attributes.__bindgen_anon_4.bp_len = perf::HW_BREAKPOINT_LEN_8.into();
    attributes.set_exclude_kernel(1);
    attributes
}

/// The event follows that thread, or the caller for 0, on any CPU.
pub fn open(attributes: perf::perf_event_attr, tid: i32) -> io::Result<OwnedFd> {
    open_on(attributes, tid, -1)
}

/// For a probe in every process. It must name a CPU, and yet runs its program on all.
pub fn open_for_all(attributes: perf::perf_event_attr) -> io::Result<OwnedFd> {
    open_on(attributes, -1, 0)
}

fn open_on(mut attributes: perf::perf_event_attr, tid: i32, cpu: i32) -> io::Result<OwnedFd> {
    attributes.size = size_of::<perf::perf_event_attr>() as u32;
    // SAFETY: the attributes state their own size.
    match unsafe {
        perf_event_open(
            &mut attributes,
            tid,
            cpu,
            -1,
            perf::PERF_FLAG_FD_CLOEXEC.into(),
        )
    } {
        ..0 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new.
        descriptor => Ok(unsafe { OwnedFd::from_raw_fd(descriptor) }),
    }
}
