//! The sentences that a report opens with: how long a step takes, where the time goes, and the largest thing to gain.

use gpu_trace_text::{count, counted, duration, fit, fit_kernels};
use strum::VariantArray;

use super::{
    model::Report,
    profile::{
        model::{
            Cause, Difference, Gpu, IdleReason, Profile, Reason, StepSummary, Straggler, Usage,
        },
        text::{NAME_IN_A_SENTENCE, difference, idle_reasons},
    },
};
use crate::steps::Source;

/// Holds the sums over all GPUs, after the warm-up.
struct Times {
    whole: u64,
    busy: u64,
    compute: u64,
    exposed_collective: u64,
}

/// It is empty for the live table, and without GPU times.
pub fn answer(report: &Report) -> Vec<String> {
    let Some(profile) = &report.profile else {
        return Vec::new();
    };
    let sum = |part: fn(&Usage) -> u64| profile.sum_after_warm_up(part);
    let times = Times {
        whole: sum(|usage| usage.busy_ns.saturating_add(usage.idle_ns)),
        busy: sum(|usage| usage.busy_ns),
        compute: sum(|usage| usage.compute_ns),
        exposed_collective: sum(|usage| usage.exposed_collective_ns),
    };
    if times.whole == 0 {
        return Vec::new();
    }
    let steps = profile.step_summaries.first();
    let mut sentences = vec![
        steps.map_or_else(|| no_steps(profile), |steps| step_time(profile, steps)),
        where_it_goes(profile, &times),
    ];
    match (&profile.straggler, largest_gain(profile, &times)) {
        (Some(straggler), None) => sentences.push(wait_for("Most to gain: rank", straggler)),
        (straggler, gain) => {
            sentences.extend(gain);
            sentences.extend(straggler.iter().map(|it| wait_for("Rank", it)));
        }
    }
    if let Some(steps) = steps.filter(|_| !profile.is_by_ranges) {
        sentences.extend(between_steps(steps));
        sentences.extend(after_steps(steps));
    }
    if steps.is_some_and(|it| it.may_be_layers) {
        sentences.push(
            "Whether those are steps or the layers of a model is unknown, as no pause, sync or copy is seen between them."
                .to_owned(),
        );
    }
    sentences
}

fn step_time(profile: &Profile, steps: &StepSummary) -> String {
    let whose = match (profile.step_summaries.len(), steps.rank) {
        (1, _) => String::new(),
        (_, Some(rank)) => format!(" of rank {rank}"),
        (_, None) => format!(" of process {}", steps.pid),
    };
    let [median, p99] = [steps.wall.p50_ns, steps.wall.p99_ns].map(duration);
    let steady = count(steps.steps - steps.warm_up_steps);
    let start = match steps.warm_up_steps {
        0 if steps.start_up_ns < steps.wall.p50_ns => String::new(),
        0 => format!(", after {} of start-up", duration(steps.start_up_ns)),
        _ => format!(", after {} of warm-up", duration(steps.start_up_ns)),
    };
    let or_layer = if steps.may_be_layers { " or layer" } else { "" };
    format!("A step{or_layer}{whose} takes {median} (median of {steady}; P99 {p99}){start}.")
}

fn no_steps(profile: &Profile) -> String {
    let kernels = counted(profile.gpus.iter().map(|gpu| gpu.kernels).sum(), "kernel");
    let spans = profile
        .gpus
        .iter()
        .map(|gpu| gpu.usage.busy_ns + gpu.usage.idle_ns);
    let span = duration(spans.max().unwrap_or(0));
    format!("{kernels} ran in {span}, and no steps were found.")
}

fn between_steps(steps: &StepSummary) -> Option<String> {
    let whole = steps.steady_end_ns - steps.steady_start_ns;
    let between = whole.saturating_sub(steps.wall.total_ns);
    let place = if steps.source == Source::Ranges {
        "between the steps' ranges"
    } else {
        "in pauses"
    };
    (between > whole / 10).then(|| format!("Another {} passes {place}.", duration(between)))
}

fn after_steps(steps: &StepSummary) -> Option<String> {
    let whole = steps.steady_end_ns - steps.steady_start_ns;
    let after = duration(steps.after_steps_ns);
    (steps.after_steps_ns > whole / 10)
        .then(|| format!("That leaves out {after} from the last step to the last kernel."))
}

fn where_it_goes(profile: &Profile, times: &Times) -> String {
    let share = |part| share(part, times.whole);
    let device = |gpu: &Gpu| {
        fit(
            gpu.product_name.as_ref().unwrap_or(&gpu.name),
            NAME_IN_A_SENTENCE,
        )
    };
    let gpus = match &profile.gpus[..] {
        [
            gpu @ Gpu {
                gpu: Some(index), ..
            },
        ] => format!("GPU {index} ({}) is", device(gpu)),
        [gpu] => format!("The GPU ({}) is", device(gpu)),
        [first, rest @ ..] if rest.iter().all(|gpu| device(gpu) == device(first)) => {
            format!("The {} GPUs ({}) are", profile.gpus.len(), device(first))
        }
        gpus => format!("The {} GPUs are", gpus.len()),
    };
    let when = if profile.is_by_ranges {
        " in the selected ranges"
    } else if profile.step_summaries.is_empty() {
        ""
    } else {
        " in those steps"
    };
    let busy = format!("{gpus} {} busy{when}", share(times.busy));
    if times.exposed_collective == 0 {
        return busy + ".";
    }
    let [compute, exposed] = [times.compute, times.exposed_collective].map(share);
    format!("{busy}: {compute} with compute, and {exposed} with only a collective running.")
}

fn wait_for(opening: &str, straggler: &Straggler) -> String {
    let Straggler {
        rank,
        last_to,
        collectives,
        ..
    } = *straggler;
    let cost = duration(straggler.cost_ns);
    let instead = |it: &Difference| format!(" Against the others, it has {}.", difference(it, &[]));
    format!(
        "{opening} {rank} is the straggler. It comes last to {} of {}, and costs each other rank {cost}.{}",
        count(last_to),
        counted(collectives, "collective"),
        straggler.instead.first().map(instead).unwrap_or_default()
    )
}

/// It is `None` if a straggler costs more.
fn largest_gain(profile: &Profile, times: &Times) -> Option<String> {
    let advice = if profile.ranks.len() > 1 {
        "Overlap it with compute, or send less."
    } else {
        "Overlap it with compute, or record all ranks to see if one is late."
    };
    let cost = profile.straggler.as_ref().map(|it| it.cost_ns);
    let gpus = profile.gpus.len() as u64;
    let waits = cost.unwrap_or(0).saturating_mul(gpus - 1);
    let mut gains = vec![(
        times.exposed_collective.saturating_sub(waits),
        "exposed communication".to_owned(),
        advice,
    )];
    let reasons = idle_reasons(profile.gpus.iter().map(Gpu::after_warm_up));
    for &cause in Cause::VARIANTS {
        if let Some(largest) = reasons.iter().find(|it| it.cause == cause) {
            let time = profile.sum_after_warm_up(|usage| usage.idle_by_cause.of(cause));
            gains.push((time, idle_time(largest, time), advice_on(largest.reason)));
        }
    }
    // A wait can be removed, and a kernel only made faster.
    if let (Some((name, time)), None) = (&profile.heaviest_kernel, cost) {
        let name = fit_kernels(&[name], NAME_IN_A_SENTENCE).concat();
        gains.push((*time.min(&times.compute), format!("the kernel {name}"), ""));
    }
    let (time, what, advice) = gains.into_iter().max_by_key(|&(time, ..)| time)?;
    if cost.is_some_and(|cost| cost >= time / gpus) {
        return None;
    }
    let sentence = format!(
        "Most to gain: {what}, {} of the time. {advice}",
        share(time, times.whole)
    );
    Some(sentence.trim_end().to_owned())
}

/// The detail is named only if it stands for most of the cause's `time`.
fn idle_time(largest: &IdleReason, time: u64) -> String {
    let words = if largest.idle_ns > time / 2 {
        largest.reason.text(largest.detail.as_deref())
    } else {
        largest.cause.text().to_owned()
    };
    format!("idle time ({words})")
}

fn advice_on(reason: Reason) -> &'static str {
    match reason {
        Reason::LaunchBound => "Launch fewer and larger kernels, or use a graph.",
        Reason::Host => "Do that work ahead of time, or while the GPU runs.",
        Reason::Callback => "Keep callbacks short, or give them a stream of their own.",
        Reason::AfterSync => "Queue the next work before waiting, or wait less often.",
        Reason::Copy => "Copy ahead of time, on another stream.",
        Reason::OtherGpu => "Give each GPU other work to do meanwhile.",
        Reason::CodeLoading => "Compile and load kernels ahead of time.",
        Reason::Tracer => "Record without counters to see the real times.",
        Reason::Queued => "Fuse small kernels.",
        Reason::Held | Reason::UnexplainedWait => "",
        Reason::NoLaunchTime => "Record with --hip-trace to learn why.",
    }
}

fn share(part: u64, whole: u64) -> String {
    let percent = 100.0 * part as f64 / whole as f64;
    format!("{percent:.*}%", usize::from(part > 0 && percent < 0.95))
}
