//! The one thread of the simulator: it takes turns at running queues and answering system calls.

use std::os::fd::AsFd;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, ppoll};

use crate::driver::Driver;
use crate::engine::Activity;
use crate::gpu::now_ns;
use crate::host::keeper::Keeper;

/// How long busy queues run between two looks at the nodes.
const TURN_NS: u64 = 50_000;
const SHORTEST_NAP_NS: u64 = 20_000;
const LONGEST_NAP_NS: u64 = 2_000_000;

/// Serves until the command has ended. If the simulation fails first, the command is killed.
pub fn serve(driver: &mut Driver, keeper: &mut Keeper) -> Result<ExitStatus> {
    let mut failure = None;
    let mut last_busy_ns = now_ns();
    loop {
        let activity = match failure
            .is_none()
            .then(|| take_turn(driver, &mut last_busy_ns))
        {
            Some(Ok(activity)) => activity,
            Some(Err(error)) => {
                // Its threads need their replies in order to die, so serving goes on.
                keeper.kill_command();
                failure = Some(error);
                Activity::Waiting
            }
            None => Activity::Waiting,
        };
        if driver.has_blocked_calls() && (failure.is_some() || keeper.is_ending()) {
            driver.stop_blocking();
        }
        let now = now_ns();
        let until_deadline = driver
            .next_deadline_ns()
            .map(|deadline| deadline.saturating_sub(now));
        let timeout = nap_ns(activity, now - last_busy_ns).min(until_deadline.unwrap_or(u64::MAX));

        let [kfd, render] = driver.nodes().map(AsFd::as_fd);
        let mut sources =
            [kfd, render, keeper.signals().as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        ppoll(
            &mut sources,
            Some(Duration::from_nanos(timeout).into()),
            None,
        )?;
        let [kfd, render, signals] = sources.map(|source| source.any() == Some(true));
        driver.serve([kfd, render])?;
        if signals && let Some(status) = keeper.handle_signals()? {
            return failure.map_or(Ok(status), Err);
        }
    }
}

fn take_turn(driver: &mut Driver, last_busy_ns: &mut u64) -> Result<Activity> {
    let end = now_ns() + TURN_NS;
    loop {
        let activity = driver.run_queues()?;
        if activity != Activity::Busy {
            return Ok(activity);
        }
        *last_busy_ns = now_ns();
        if *last_busy_ns >= end {
            return Ok(activity);
        }
    }
}

/// A doorbell is a plain store that tells nobody, so queues are polled: often after work, then less and less.
fn nap_ns(activity: Activity, idle_ns: u64) -> u64 {
    match activity {
        Activity::Busy => 0,
        Activity::Waiting | Activity::Polling => {
            (idle_ns / 16).clamp(SHORTEST_NAP_NS, LONGEST_NAP_NS)
        }
    }
}
