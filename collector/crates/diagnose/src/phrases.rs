//! Phrases that findings share.

use std::collections::BTreeSet;

use gpu_trace_model::evidence::{CopyCommand, CopyQueue, Slot};
use gpu_trace_text::{count, counted};

use crate::{
    process_view::{ProcessView, pending_copies},
    ring::Ring,
};

const MAX_RUNS: usize = 6;

/// `0-4,6-7`
pub fn ranges(numbers: impl IntoIterator<Item = u32>) -> String {
    let mut numbers = Vec::from_iter(numbers);
    numbers.sort_unstable();
    numbers.dedup();
    let runs = numbers.chunk_by(|a, b| b - a == 1).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        only => only[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

/// `rank 5`, `ranks 0-4,6-7`, `pid 41200`
pub fn who(views: &[&ProcessView]) -> String {
    let plural = if views.len() == 1 { "" } else { "s" };
    if let Some(ranks) = views
        .iter()
        .map(|view| view.process.job.rank)
        .collect::<Option<BTreeSet<_>>>()
        && ranks.len() == views.len()
    {
        return format!("rank{plural} {}", ranges(ranks));
    }
    let host = views
        .first()
        .filter(|view| view.needs_host)
        .map(|view| format!(" on {}", view.dump.host));
    format!(
        "pid{plural} {}{}",
        ranges(views.iter().map(|view| view.process.pid)),
        host.unwrap_or_default()
    )
}

/// `rank 5  pid 41205 (7 inside)  container train  GPU 5  python train.py`
pub fn identity(view: &ProcessView) -> String {
    let process = view.process;
    let inner = process
        .inner_pid
        .map(|pid| format!(" ({pid} inside)"))
        .unwrap_or_default();
    let (program, arguments) = process
        .command
        .split_once(' ')
        .unwrap_or((&process.command, ""));
    let parts = [
        process.job.rank.map(|rank| format!("rank {rank}")),
        view.needs_host.then(|| view.dump.host.clone()),
        Some(format!("pid {}{inner}", process.pid)),
        process
            .container
            .as_ref()
            .map(|container| format!("container {container}")),
        (!process.driver.gpus.is_empty())
            .then(|| format!("GPU {}", ranges(process.driver.gpus.iter().copied()))),
        Some(
            format!(
                "{} {arguments}",
                program.rsplit('/').next().unwrap_or_default()
            )
            .trim_end()
            .to_owned(),
        ),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("  ")
}

/// `4 compute and 2 copy queues, all empty`
pub fn queues(view: &ProcessView) -> String {
    let compute = view.rings.len();
    let copy = view.process.copy_queues.len();
    let state = match view.stillness().filter(|&(_, has_work)| has_work).count() {
        _ if compute + copy == 0 => return "no GPU work pending: it has no queues".into(),
        0 if view.is_moving() => "moving".into(),
        0 if view.has_waves() => "with a kernel running".into(),
        0 => "all empty: no GPU work pending".into(),
        busy if view.is_moving() => format!("moving, {busy} with work"),
        busy => format!("{busy} with work"),
    };
    format!(
        "{compute} compute and {}, {state}",
        counted(copy as u64, "copy queue")
    )
}

pub fn queue(ring: &Ring) -> String {
    format!(
        "queue {} (read {}, write {})",
        ring.queue.id, ring.queue.read_index, ring.queue.write_index
    )
}

pub fn copy_queue(position: usize, queue: &CopyQueue) -> String {
    format!(
        "copy queue {position} (read {}, write {})",
        queue.read_index, queue.write_index
    )
}

/// `a copy of 1,048,576 bytes`
pub fn transfer(commands: impl Iterator<Item = CopyCommand>) -> String {
    let mut noun = None;
    let mut total = 0u64;
    for command in commands.take_while(|command| !matches!(command, CopyCommand::Complete { .. })) {
        if let CopyCommand::Copy { bytes } | CopyCommand::Fill { bytes } = command {
            noun = Some(if matches!(command, CopyCommand::Copy { .. }) {
                "copy"
            } else {
                "fill"
            });
            total = total.saturating_add(bytes);
        }
    }
    noun.map_or("a copy".into(), |noun| {
        format!("a {noun} of {} bytes", count(total))
    })
}

pub fn next_transfer(queue: &CopyQueue) -> String {
    transfer(pending_copies(queue))
}

/// `20 x step, (barrier)`
pub fn runs(view: &ProcessView, slots: &[Slot]) -> Vec<String> {
    let names: Vec<_> = slots.iter().map(|slot| view.name(slot)).collect();
    let run = |run: &[String]| {
        if run.len() == 1 {
            run[0].clone()
        } else {
            format!("{} x {}", count(run.len() as u64), run[0])
        }
    };
    names.chunk_by(|a, b| a == b).map(run).collect()
}

/// What waits behind the first `skipped` pending packets.
pub fn behind(view: &ProcessView, ring: &Ring, skipped: usize) -> Option<String> {
    let total = ring
        .pending_count()
        .checked_sub(skipped as u64)
        .filter(|&total| total > 0)?;
    let mut runs = runs(view, ring.pending.get(skipped..)?);
    if runs.len() > MAX_RUNS {
        runs.splice(MAX_RUNS - 1.., ["…".into()]);
    }
    Some(format!(
        "{} behind it, from any stream that shares the queue: {}",
        counted(total, "packet"),
        runs.join(", ")
    ))
}

/// The last kernels that are known to have ended before packet `index`.
pub fn before(view: &ProcessView, ring: &Ring, index: u64) -> Option<String> {
    let ended: Vec<_> = ring
        .consumed
        .iter()
        .filter(|it| it.index < index && it.kernel_object().is_some())
        .cloned()
        .collect();
    let runs = runs(view, &ended);
    (!runs.is_empty()).then(|| {
        format!(
            "ran before: {}",
            runs[runs.len().saturating_sub(3)..].join(", ")
        )
    })
}

pub fn seconds(milliseconds: u64) -> String {
    format!("{:.1}s", milliseconds as f64 / 1e3)
}
