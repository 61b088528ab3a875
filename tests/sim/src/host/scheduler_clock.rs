//! The scheduler's clock, on which Linux keeps its log. No `clock_gettime` offers it, but perf's samples are on it.

use std::num::NonZeroUsize;
use std::os::fd::{FromRawFd, OwnedFd};
use std::time::Duration;

use nix::sys::mman::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};
use nix::time::{ClockId, clock_gettime};
use perf_event_open_sys::{bindings as perf, perf_event_open};

const PAGE_BYTES: usize = 4096;

/// Where perf is forbidden, the other clock that NTP does not steer stands in.
pub fn now() -> nix::Result<Duration> {
    sampled().map_or_else(
        || clock_gettime(ClockId::CLOCK_MONOTONIC_RAW).map(Duration::from),
        Ok,
    )
}

/// Takes a sample of a page fault of our own.
fn sampled() -> Option<Duration> {
    let mut event = perf::perf_event_attr {
        size: size_of::<perf::perf_event_attr>() as u32,
        type_: perf::PERF_TYPE_SOFTWARE,
        config: perf::PERF_COUNT_SW_PAGE_FAULTS.into(),
        sample_type: perf::PERF_SAMPLE_TIME.into(),
        ..Default::default()
    };
    event.__bindgen_anon_1.sample_period = 1;
    event.set_exclude_kernel(1);
    // SAFETY: the structure states its own size.
    let descriptor = unsafe { perf_event_open(&mut event, 0, -1, -1, 0) };
    // SAFETY: the descriptor is new.
    let event = (descriptor >= 0).then(|| unsafe { OwnedFd::from_raw_fd(descriptor) })?;
    let bytes = NonZeroUsize::new(2 * PAGE_BYTES)?;
    let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
    // SAFETY: both mappings are new, each access is within one, and nothing points into them afterwards. The ring
    // follows a page that describes it, and its first sample is a header of 8 bytes and the time.
    let nanoseconds = unsafe {
        let ring = mmap(None, bytes, access, MapFlags::MAP_SHARED, &event, 0).ok()?;
        let fresh = mmap_anonymous(None, bytes, access, MapFlags::MAP_PRIVATE).ok()?;
        fresh.cast::<u8>().write_volatile(1);
        let time = ring.byte_add(PAGE_BYTES + 8).cast::<u64>().read_volatile();
        munmap(ring, bytes.get())
            .and(munmap(fresh, bytes.get()))
            .ok()?;
        time
    };
    (nanoseconds > 0).then(|| Duration::from_nanos(nanoseconds))
}
