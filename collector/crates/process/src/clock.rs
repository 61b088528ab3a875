//! The clock of all recorded times: the host's `CLOCK_BOOTTIME`, in nanoseconds.

use std::{sync::LazyLock, time::Duration};

use nix::time::{ClockId, clock_gettime};

pub fn now() -> u64 {
    on_host_clock(
        clock_gettime(ClockId::CLOCK_BOOTTIME)
            .map_or(0, |time| Duration::from(time).as_nanos() as u64),
    )
}

/// Converts a time of our own time namespace. eBPF and the driver know of none.
pub fn on_host_clock(time: u64) -> u64 {
    static OFFSET: LazyLock<i64> = LazyLock::new(|| clock_offset(std::process::id()));
    time.saturating_sub_signed(*OFFSET)
}

/// How far a process's clock is ahead of the host's.
pub fn clock_offset(pid: u32) -> i64 {
    let offsets =
        std::fs::read_to_string(format!("/proc/{pid}/timens_offsets")).unwrap_or_default();
    let line = offsets
        .lines()
        .find_map(|line| line.strip_prefix("boottime"))
        .unwrap_or_default();
    let mut parts = line
        .split_whitespace()
        .map(|number| number.parse().unwrap_or(0i64));
    parts
        .next()
        .unwrap_or(0)
        .saturating_mul(1_000_000_000)
        .saturating_add(parts.next().unwrap_or(0))
}
