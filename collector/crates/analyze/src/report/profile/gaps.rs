//! Finds what the host was doing while a GPU stood idle.

use std::{cmp::Reverse, collections::BTreeMap};

use anyhow::Result;
use gpu_trace_rocpd::{
    category,
    trace::{Call, Trace},
};

use super::{
    activity::Launcher,
    model::{HostCall, IdleGap},
};

const MAX_CANDIDATES: usize = 1000;
const MAX_CALLS_SHOWN: usize = 5;

/// By thread, category and name: how much of the gap such calls cover, and how long the shortest of them is.
type Candidates = BTreeMap<(i64, String, String), (u64, u64)>;

pub fn explain(trace: &Trace, gaps: Vec<(Launcher, IdleGap)>) -> Result<Vec<IdleGap>> {
    let mut gaps: Vec<_> = gaps
        .into_iter()
        .map(|(launcher, gap)| (launcher, gap, Candidates::new()))
        .collect();
    if gaps.is_empty() {
        return Ok(Vec::new());
    }
    let time = |gap: &IdleGap| (gap.start_ns, gap.start_ns + gap.duration_ns);
    trace.for_each(|part| {
        let mut here: Vec<_> = gaps
            .iter_mut()
            .filter(|(launcher, ..)| launcher.part == part.number)
            .collect();
        let times: Vec<_> = here.iter().map(|(_, gap, _)| time(gap)).collect();
        part.calls_during(&times, |call| {
            let span = call.span;
            let tid = part.catalog.threads[call.span.thread].tid;
            for (_, gap, candidates) in here
                .iter_mut()
                .filter(|(launcher, ..)| launcher.process == span.process)
            {
                let overlap = span
                    .end
                    .min(time(gap).1)
                    .saturating_sub(span.start.max(gap.start_ns));
                if overlap == 0 || !is_telling(call, tid == gap.tid) {
                    continue;
                }
                let (covered, shortest) = candidates
                    .entry((tid, call.category.into(), call.name.into()))
                    .or_insert((0, u64::MAX));
                *covered = (*covered + overlap).min(gap.duration_ns);
                *shortest = span.duration().min(*shortest);
                if candidates.len() > 2 * MAX_CANDIDATES {
                    *candidates = ranked(std::mem::take(candidates), gap)
                        .take(MAX_CANDIDATES)
                        .collect();
                }
            }
            Ok(())
        })
    })?;
    let explained = gaps.into_iter().map(|(_, gap, candidates)| {
        let calls = ranked(candidates, &gap).take(MAX_CALLS_SHOWN);
        let calls = calls.map(|((tid, category, name), (overlap_ns, _))| HostCall {
            tid,
            category,
            name,
            overlap_ns,
        });
        IdleGap {
            host_calls: calls.collect(),
            ..gap
        }
    });
    Ok(explained.collect())
}

/// The runtime's own threads wait all the time.
fn is_telling(call: &Call, is_of_launcher: bool) -> bool {
    let is_low_level = call.category == category::KFD_IOCTL || call.category.starts_with("HSA_");
    call.category != category::FINDING && (is_of_launcher || !is_low_level)
}

/// First those that fill most of the gap: the launching thread's, and of these the innermost.
fn ranked(
    candidates: Candidates,
    gap: &IdleGap,
) -> impl Iterator<Item = ((i64, String, String), (u64, u64))> + use<> {
    let mut candidates: Vec<_> = candidates.into_iter().collect();
    let fills = |covered| covered > gap.duration_ns / 2;
    let is_in_hip = (candidates.iter()).any(|((tid, category, _), (covered, _))| {
        *tid == gap.tid && category.starts_with("HIP_") && fills(*covered)
    });
    // What the runtime does says less than the call that asked for it.
    let is_inner = |category: &str| {
        category == category::KFD_IOCTL || is_in_hip && category.starts_with("HSA_")
    };
    candidates.sort_by_key(
        |&((tid, ref category, _), (covered, shortest))| match fills(covered) {
            true => (
                Reverse(u64::MAX),
                tid != gap.tid,
                is_inner(category),
                shortest,
            ),
            false => (Reverse(covered), false, false, shortest),
        },
    );
    candidates.into_iter()
}
