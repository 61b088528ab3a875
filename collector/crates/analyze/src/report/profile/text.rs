//! The profile's sections of the page.

use std::{cmp::Reverse, collections::BTreeMap};

use gpu_trace_text::{
    Block, bytes, count, counted, duration, fit, fit_kernel, fit_kernels, percent,
};
use strum::VariantArray;

use super::{
    category::Category,
    model::{Cause, Difference, Gpu, HostCall, IdleReason, NamedCalls, Profile, Usage, What},
};
use crate::{
    report::{
        page::Section,
        sites,
        tally::accumulate,
        text::{MAX_HOST_WIDTH, unless_zero},
    },
    steps::Source,
};

const MAX_GAPS: usize = 5;
/// How many rows are shown of a list that can have one for every call. The JSON has them all.
const MAX_CALLS: usize = 15;
/// How many rows most tables get on one screen.
const ROWS: usize = 5;
const CATEGORIES_IN_A_SENTENCE: usize = 4;
pub const NAME_IN_A_SENTENCE: usize = 40;
const KERNEL_IN_A_SENTENCE: usize = 26;

/// What the categories of API calls start with.
const API: [&str; 5] = ["HIP_", "RCCL_", "ROCDECODE_", "ROCJPEG_", "OMPT"];

pub fn sections(profile: &Profile) -> Vec<Section> {
    let first_host = profile.gpus.first().map(|gpu| &gpu.host);
    let has_many_hosts = profile.gpus.iter().any(|gpu| Some(&gpu.host) != first_host);
    let host = |host: &Option<String>| {
        let host = host.as_deref().filter(|_| has_many_hosts);
        fit(host.unwrap_or_default(), MAX_HOST_WIDTH)
    };
    let [collectives, collectives_note] = profile.collectives.blocks();
    let [memory, memory_note] = crate::memory::blocks(&profile.memory, host);
    let holders = crate::memory::holders(&profile.memory);
    let mut pools = profile.memory.pools.iter();
    let has_leak = pools.any(|pool| pool.growth_bytes_per_step > Some(0));
    let has_steps = profile.gpus.iter().any(|gpu| gpu.steady.is_some());
    let mut sections = vec![Section::always(
        idle(profile, has_steps),
        1,
        notable_causes(profile),
    )];
    if has_steps {
        sections.push(Section::verbose(idle(profile, false)));
    }
    sections.extend([
        Section::if_room(sites::text::syncs(profile), ROWS).at_most(MAX_CALLS),
        Section::verbose(steps(profile, host)),
        Section::if_room(slow_steps(profile), ROWS),
        Section::if_room(ranks(profile, host), 8),
        Section::if_room(
            Block::notes(main_categories(profile)).titled("Kernels by category"),
            1,
        ),
        Section::verbose(categories(profile)),
        Section::if_room(collectives, ROWS),
        Section::if_room(collectives_note, 1),
        Section::if_room(ranges(profile), 8).at_most(MAX_CALLS),
        Section::if_room(
            gpus(profile, host),
            if profile.gpus.len() > 1 { 8 } else { 0 },
        ),
        Section::verbose(Block::notes(delay(profile))),
        Section::verbose(gaps(profile, host)).at_most(MAX_GAPS),
        Section::if_room(copies(profile), ROWS),
        Section::verbose(allocations(profile)),
        Section::always(memory, if has_leak { 2 } else { 0 }, ROWS),
        Section::if_room(memory_note, 1),
        Section::always(holders, if has_leak { 3 } else { 0 }, ROWS).at_most(MAX_CALLS),
        Section::verbose(api_calls(profile)).at_most(MAX_CALLS),
        Section::verbose(markers(profile)).at_most(MAX_CALLS),
        Section::if_room(driver_events(profile), ROWS).at_most(MAX_CALLS),
    ]);
    sections
}

fn index(gpu: Option<u32>) -> String {
    gpu.map(|gpu| gpu.to_string()).unwrap_or_default()
}

fn total(times: impl Iterator<Item = u64>) -> u64 {
    times.fold(0, u64::saturating_add)
}

/// Categories say nothing of a program whose kernels have names of its own.
fn has_categories(profile: &Profile) -> bool {
    profile
        .categories
        .iter()
        .any(|it| it.category != Category::Other)
}

fn main_categories(profile: &Profile) -> Option<String> {
    let whole = total(profile.categories.iter().map(|it| it.steady_gpu_time_ns));
    let mut sums: Vec<_> = profile
        .categories
        .iter()
        .filter(|it| it.steady_gpu_time_ns > whole / 200)
        .collect();
    sums.sort_by_key(|it| Reverse(it.steady_gpu_time_ns));
    if sums.len() < 2 || sums[0].category == Category::Other {
        return None;
    }
    let shares = sums.iter().take(CATEGORIES_IN_A_SENTENCE).map(|it| {
        format!(
            "{} {}%",
            it.category.text(),
            percent(it.steady_gpu_time_ns, whole)
        )
    });
    let when = if profile.step_summaries.is_empty() {
        ""
    } else {
        " in steps"
    };
    Some(format!(
        "GPU time{when}: {}.",
        shares.collect::<Vec<_>>().join(", ")
    ))
}

fn categories(profile: &Profile) -> Block {
    let whole = total(profile.categories.iter().map(|it| it.gpu_time_ns));
    let rows = profile
        .categories
        .iter()
        .filter(|_| has_categories(profile))
        .map(|it| {
            [
                percent(it.gpu_time_ns, whole),
                duration(it.gpu_time_ns),
                count(it.kernels),
                it.category.text().to_owned(),
            ]
        });
    Block::table("row", &["TIME%", "TOTAL", "KERNELS", "CATEGORY"], rows)
}

/// The reasons of several GPUs together, the largest first.
pub fn idle_reasons<'a>(usages: impl Iterator<Item = &'a Usage>) -> Vec<IdleReason> {
    let mut reasons = BTreeMap::<_, IdleReason>::new();
    for idle in usages.flat_map(|usage| &usage.idle_reasons) {
        let entry = reasons.entry((idle.reason, &idle.detail));
        let add = |sums: &mut IdleReason| {
            sums.gaps += idle.gaps;
            accumulate(&mut sums.idle_ns, idle.idle_ns);
        };
        entry.and_modify(add).or_insert_with(|| idle.clone());
    }
    let mut reasons: Vec<_> = reasons.into_values().collect();
    reasons.sort_by_key(|idle| Reverse(idle.idle_ns));
    reasons
}

/// How many causes take at least half a percent of the time.
fn notable_causes(profile: &Profile) -> usize {
    let whole = profile.sum_after_warm_up(|usage| usage.busy_ns + usage.idle_ns);
    let times = Cause::VARIANTS
        .iter()
        .map(|&cause| profile.sum_after_warm_up(|it| it.idle_by_cause.of(cause)));
    times.filter(|&time| time > whole / 200).count()
}

/// Each cause has a row, which names its largest part.
fn idle(profile: &Profile, is_after_warm_up: bool) -> Block {
    let usages = || {
        let gpus = profile.gpus.iter();
        gpus.map(|gpu| {
            if is_after_warm_up {
                gpu.after_warm_up()
            } else {
                &gpu.usage
            }
        })
    };
    let whole = total(usages().flat_map(|usage| [usage.busy_ns, usage.idle_ns]));
    let reasons = idle_reasons(usages());
    let time_of = |cause| total(usages().map(|usage| usage.idle_by_cause.of(cause)));
    let mut causes = Vec::from_iter(Cause::VARIANTS.iter().map(|&cause| (cause, time_of(cause))));
    causes.sort_by_key(|&(_, time)| Reverse(time));
    let rows = causes
        .into_iter()
        .filter(|&(_, time)| time > 0)
        .map(|(cause, time)| {
            let mut words = cause.text().to_owned();
            if let Some(largest) = reasons.iter().find(|it| it.cause == cause) {
                let gaps = counted(largest.gaps, "gap");
                let part = match 100 * u128::from(largest.idle_ns) / u128::from(time) {
                    100 => gaps,
                    share => format!("{share}% of it, {gaps}"),
                };
                words = format!(
                    "{} ({part})",
                    largest.reason.text(largest.detail.as_deref())
                );
            }
            [percent(time, whole), duration(time), words]
        });
    if is_after_warm_up {
        Block::table("cause", &["TIME%", "IDLE", "CAUSE, IN STEPS"], rows)
            .titled("Idle time after the warm-up")
    } else {
        Block::table("cause", &["TIME%", "IDLE", "CAUSE"], rows).titled("Idle time")
    }
}

fn steps(profile: &Profile, host: impl Fn(&Option<String>) -> String) -> Block {
    let rows = profile.step_summaries.iter().map(|steps| {
        let source = match (steps.source, &steps.pattern) {
            (Source::Ranges, pattern) => {
                format!("the ranges \"{}\"", pattern.as_deref().unwrap_or_default())
            }
            (Source::GraphLaunches, _) => "graph launches".to_owned(),
            (Source::RepeatingKernels, _) => "repeating kernels".to_owned(),
        };
        [
            host(&steps.host),
            steps.pid.to_string(),
            count(steps.steps),
            count(steps.warm_up_steps),
            duration(steps.wall.p50_ns),
            duration(steps.wall.p99_ns),
            duration(steps.wall.max_ns),
            source,
        ]
    });
    let header = &[
        "HOST", "PID", "STEPS", "WARM-UP", "P50", "P99", "LONGEST", "FOUND BY",
    ];
    Block::table("process", header, rows).titled("Steps")
}

fn slow_steps(profile: &Profile) -> Block {
    let differences = profile.slow_steps.iter().flat_map(|slow| &slow.differences);
    let kernels = differences.filter_map(|it| match &it.what {
        What::Kernel { kernel, .. } => Some(kernel.as_str()),
        _ => None,
    });
    let kernels: Vec<_> = kernels.collect();
    let short_names: Vec<_> = kernels
        .iter()
        .copied()
        .zip(fit_kernels(&kernels, KERNEL_IN_A_SENTENCE))
        .collect();
    let rows = profile.slow_steps.iter().map(|slow| {
        let words = slow
            .differences
            .first()
            .map(|it| difference(it, &short_names));
        let mut name = fit(&slow.step.name, KERNEL_IN_A_SENTENCE);
        // Ranges that all have one name are told apart by the number that `--steps` takes.
        if !name.contains(|it: char| it.is_ascii_digit()) {
            name += &format!(" #{}", slow.step.index);
        }
        [
            name,
            duration(slow.step.wall_ns),
            duration(slow.step.gpu_time_ns),
            duration(slow.idle_ns),
            words.unwrap_or_else(|| "no one thing".to_owned()),
        ]
    });
    let header = &["SLOW STEP", "WALL", "GPU", "IDLE", "AGAINST THE MEDIAN"];
    Block::table("slow step", header, rows).titled("Slow steps")
}

/// `short_names` has what to call each kernel.
pub fn difference(difference: &Difference, short_names: &[(&str, String)]) -> String {
    let extra = duration(difference.extra_ns);
    match &difference.what {
        What::Kernel {
            kernel,
            launches,
            usual_launches,
            grid,
            usual_grid,
        } => {
            let short = short_names.iter().find(|(name, _)| name == kernel);
            let kernel = short.map_or(kernel, |(_, short)| short);
            let how = if launches > usual_launches {
                format!(
                    ": {}, usually {}",
                    counted(*launches, "launch"),
                    count(*usual_launches)
                )
            } else if grid > usual_grid {
                format!(": grid {grid}, usually {usual_grid}")
            } else {
                String::new()
            };
            format!("+{extra} in {kernel}{how}")
        }
        What::Idle { reason, detail, .. } => {
            format!("+{extra} idle, {}", reason.text(detail.as_deref()))
        }
        What::Compute => format!("+{extra} of compute"),
    }
}

fn ranges(profile: &Profile) -> Block {
    let whole = total(profile.gpus.iter().map(|gpu| gpu.gpu_time_ns));
    let do_nest = profile
        .ranges
        .iter()
        .any(|it| it.total_kernels > it.kernels);
    let rows = profile.ranges.iter().map(|it| {
        [
            percent(it.total_gpu_time_ns, whole),
            duration(it.total_gpu_time_ns),
            if do_nest {
                duration(it.gpu_time_ns)
            } else {
                String::new()
            },
            count(it.total_kernels),
            it.name.clone(),
        ]
    });
    Block::table(
        "range",
        &["TIME%", "GPU TIME", "SELF", "KERNELS", "RANGE"],
        rows,
    )
    .titled("GPU time by range")
}

fn gpus(profile: &Profile, host: impl Fn(&Option<String>) -> String) -> Block {
    let rows = profile.gpus.iter().map(|gpu @ Gpu { usage, .. }| {
        let device = match &gpu.product_name {
            Some(product) => format!("{product} ({})", gpu.name),
            None => gpu.name.clone(),
        };
        [
            host(&gpu.host),
            index(gpu.gpu),
            percent(usage.busy_ns, usage.busy_ns + usage.idle_ns),
            duration(usage.busy_ns),
            unless_zero(usage.exposed_collective_ns, duration),
            duration(usage.idle_ns),
            count(gpu.kernels),
            device,
        ]
    });
    let header = &[
        "HOST", "GPU", "BUSY%", "BUSY", "EXPOSED", "IDLE", "KERNELS", "DEVICE",
    ];
    Block::table("GPU", header, rows).titled("GPUs")
}

fn gaps(profile: &Profile, host: impl Fn(&Option<String>) -> String) -> Block {
    let rows = profile.idle_gaps.iter().map(|gap| {
        let call = |call: &HostCall| {
            let share = 100 * u128::from(call.overlap_ns) / u128::from(gap.duration_ns);
            (share > 0).then(|| format!("{} ({share}%)", fit(&call.name, NAME_IN_A_SENTENCE)))
        };
        let cause = match gap.host_calls.first().and_then(call) {
            Some(call) => format!("{} in {call}", gap.reason.text(None)),
            None => gap.reason.text(gap.detail.as_deref()),
        };
        let next = fit_kernel(&gap.next_kernel, KERNEL_IN_A_SENTENCE);
        [
            host(&gap.host),
            index(gap.gpu),
            duration(gap.duration_ns),
            gap.tid.to_string(),
            format!("{cause}, then {next}"),
        ]
    });
    Block::table("gap", &["HOST", "GPU", "IDLE GAP", "THREAD", "CAUSE"], rows)
        .titled("Longest idle gaps")
}

fn delay(profile: &Profile) -> Option<String> {
    let time = profile.launch_delay?.time;
    let [p50, p99, max] = [time.p50_ns, time.p99_ns, time.max_ns].map(duration);
    Some(format!(
        "Delay from launch to start: P50 {p50}, P99 {p99}, longest {max}."
    ))
}

fn ranks(profile: &Profile, host: impl Fn(&Option<String>) -> String) -> Block {
    let rows = profile.ranks.iter().filter_map(|rank| {
        let median = profile.skew?.median_ns as f64;
        let skew = if median > 0.0 {
            format!("{:+.1}", 100.0 * (rank.compute_ns as f64 / median - 1.0))
        } else {
            "".into()
        };
        let compute = duration(rank.compute_ns);
        let collective = unless_zero(rank.collective_ns, duration);
        Some([
            host(&rank.host),
            rank.pid.to_string(),
            count(rank.kernels),
            compute,
            skew,
            collective,
            rank.rank.to_string(),
        ])
    });
    Block::table(
        "rank",
        &[
            "HOST",
            "PID",
            "KERNELS",
            "COMPUTE",
            "SKEW%",
            "COLLECTIVES",
            "RANK",
        ],
        rows,
    )
    .titled("Ranks")
}

fn copies(profile: &Profile) -> Block {
    let rows = profile.copies.iter().map(|it| {
        let rate = if it.total_ns > 0 {
            format!("{:.2}", it.timed_bytes as f64 / it.total_ns as f64)
        } else {
            "".into()
        };
        [
            unless_zero(it.total_ns, duration),
            count(it.copies),
            bytes(it.bytes),
            rate,
            it.direction.clone(),
        ]
    });
    Block::table(
        "direction",
        &["TIME", "COPIES", "SIZE", "GB/S", "DIRECTION"],
        rows,
    )
    .titled("Memory copies")
}

fn allocations(profile: &Profile) -> Block {
    let rows = (profile.memory.allocations.iter()).map(|it| {
        [
            duration(it.total_ns),
            count(it.calls),
            unless_zero(it.bytes, bytes),
            it.operation.clone(),
        ]
    });
    Block::table("operation", &["TIME", "CALLS", "SIZE", "MEMORY"], rows).titled("Allocations")
}

fn api_calls(profile: &Profile) -> Block {
    let header = &["TIME", "CALLS", "LONGEST", "UNFINISHED", "API CALL"];
    Block::table("call", header, calls(profile, &API)).titled("API calls")
}

fn markers(profile: &Profile) -> Block {
    let header = &["TIME", "CALLS", "LONGEST", "UNFINISHED", "MARKER"];
    Block::table("marker", header, calls(profile, &["MARKER_"])).titled("Markers")
}

fn driver_events(profile: &Profile) -> Block {
    let header = &["TIME", "EVENTS", "LONGEST", "UNFINISHED", "DRIVER EVENT"];
    Block::table("event", header, calls(profile, &["KFD_"])).titled("Driver events")
}

/// The rows of the calls whose categories start with one of the prefixes.
fn calls(profile: &Profile, prefixes: &[&str]) -> impl Iterator<Item = [String; 5]> {
    let is_wanted = |named: &&NamedCalls| prefixes.iter().any(|it| named.category.starts_with(it));
    profile
        .calls
        .iter()
        .filter(is_wanted)
        .map(|NamedCalls { name, calls, .. }| {
            [
                unless_zero(calls.total_ns, duration),
                count(calls.calls),
                unless_zero(calls.max_ns, duration),
                unless_zero(calls.unfinished, count),
                name.strip_prefix("ROCPROFILER_").unwrap_or(name).to_owned(),
            ]
        })
}
