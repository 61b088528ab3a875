//! The charts of steps, of idle time by cause, and of memory.

use std::fmt::{Result, Write};

use gpu_trace_text::{bytes, count, counted, duration, fit, percent};
use strum::VariantArray;

use super::markup::{Text, legend, note, section};
use crate::{
    memory::{SLICES, Usage},
    report::profile::model::{Cause, Gpu, Profile, Step},
};

const LABEL_WIDTH: f64 = 64.0;
const PLOT_WIDTH: f64 = 1000.0;
const PLOT_HEIGHT: f64 = 120.0;
/// The room above the plot and below it, for labels.
const MARGIN: f64 = 18.0;
const MAX_BARS: usize = 250;
/// A warm-up that is longer than so many of the slowest other steps is cut off, so that those still show.
const MAX_WARM_UP: u64 = 2;
const MAX_GPUS: usize = 32;
const MAX_CURVES: usize = 8;
const NAME_WIDTH: usize = 44;
/// The colors of a step's parts.
const COMPUTE: usize = 0;
const COLLECTIVES: usize = 1;
const REST: usize = 6;

pub fn draw(page: &mut String, profile: &Profile) -> Result {
    if !profile.steps.is_empty() {
        section(page, "Time of each step", true, |page| {
            steps(page, &profile.steps)
        })?;
    }
    if profile
        .gpus
        .iter()
        .any(|gpu| gpu.after_warm_up().idle_ns > 0)
    {
        section(page, "Idle time by cause", true, |page| {
            idle(page, &profile.gpus)
        })?;
    }
    if !profile.memory.pools.is_empty() {
        section(page, "Memory over time", true, |page| {
            memory(page, &profile.memory.pools)
        })?;
    }
    Ok(())
}

fn steps(page: &mut String, steps: &[Step]) -> Result {
    let longest = |has_warm_up: bool| {
        let steps = steps.iter().filter(|step| has_warm_up || !step.warm_up);
        steps.map(|step| step.wall_ns).max().unwrap_or(0)
    };
    let top = longest(true)
        .min(longest(false).saturating_mul(MAX_WARM_UP))
        .max(1);
    let ends = [&steps[0], &steps[steps.len() - 1]].map(|step| format!("step {}", step.index));
    open_plot(page, "The wall time of each step", &duration(top), &ends)?;
    let steps_of_a_bar = steps.len().div_ceil(MAX_BARS);
    let width = PLOT_WIDTH / steps.len().div_ceil(steps_of_a_bar) as f64;
    let bars = steps.chunks(steps_of_a_bar);
    for (position, step) in bars
        .filter_map(|it| it.iter().max_by_key(|step| step.wall_ns))
        .enumerate()
    {
        let compute = step.gpu_time_ns.saturating_sub(step.collective_ns);
        let title = format!(
            "{}{}: {}, with {} of compute and {} in collectives",
            fit(&step.name, NAME_WIDTH),
            if step.warm_up { " (warm-up)" } else { "" },
            duration(step.wall_ns),
            duration(compute),
            duration(step.collective_ns)
        );
        let class = if step.warm_up { "step warm-up" } else { "step" };
        write!(
            page,
            r#"<g class="{class}"><title>{}</title>"#,
            Text(&title)
        )?;
        let x = LABEL_WIDTH + width * (position as f64 + 0.1);
        // Each part is drawn from the floor up, over those that stand on it. Kernels may overlap, so none passes the top.
        for (color, time) in [
            (REST, step.wall_ns),
            (COLLECTIVES, step.gpu_time_ns),
            (COMPUTE, compute),
        ] {
            let y = height_of(time.min(step.wall_ns), top);
            let height = MARGIN + PLOT_HEIGHT - y;
            let width = 0.8 * width;
            write!(
                page,
                r#"<rect class="c{color}" x="{x:.1}" y="{y:.1}" width="{width:.1}" height="{height:.1}"/>"#
            )?;
        }
        page.push_str("</g>");
    }
    writeln!(page, "</svg>")?;
    let mut parts = vec![
        (COMPUTE, "compute"),
        (COLLECTIVES, "collectives"),
        (REST, "the rest of the wall time"),
    ];
    parts.retain(|&(color, _)| {
        color != COLLECTIVES || steps.iter().any(|step| step.collective_ns > 0)
    });
    legend(page, parts)?;
    if steps[0].warm_up {
        note(
            page,
            "The warm-up is pale, and may be longer than the chart is high.",
        )?;
    }
    if steps_of_a_bar > 1 {
        note(
            page,
            &format!(
                "Each bar is the slowest of {} steps.",
                count(steps_of_a_bar as u64)
            ),
        )?;
    }
    Ok(())
}

/// Each bar is all of a GPU's time, so that a cause's length is what removing it could gain.
fn idle(page: &mut String, gpus: &[Gpu]) -> Result {
    let has_many_hosts = gpus.iter().any(|gpu| gpu.host != gpus[0].host);
    let shown = &gpus[..gpus.len().min(MAX_GPUS)];
    page.push_str(r#"<div class="causes">"#);
    for gpu in shown {
        let usage = gpu.after_warm_up();
        let whole = usage.busy_ns.saturating_add(usage.idle_ns);
        let name = gpu.gpu.map_or("GPU".into(), |index| format!("GPU {index}"));
        let name = on_host(name, gpu.host.as_deref().filter(|_| has_many_hosts));
        write!(page, r#"<span>{}</span><span class="stack">"#, Text(&name))?;
        for (color, cause) in Cause::VARIANTS.iter().copied().enumerate() {
            let time = usage.idle_by_cause.of(cause);
            if time > 0 {
                write!(
                    page,
                    r#"<i class="c{color}" style="width:{}%" title="{}: {}"></i>"#,
                    percent(time, whole),
                    Text(cause.text()),
                    duration(time)
                )?;
            }
        }
        write!(
            page,
            "</span><span>{}% idle</span>",
            percent(usage.idle_ns, whole)
        )?;
    }
    page.push_str("</div>");
    let causes = Cause::VARIANTS.iter().copied().enumerate();
    let is_used = |cause| {
        shown
            .iter()
            .any(|gpu| gpu.after_warm_up().idle_by_cause.of(cause) > 0)
    };
    legend(
        page,
        causes
            .filter(|it| is_used(it.1))
            .map(|(color, cause)| (color, cause.text())),
    )?;
    note(
        page,
        "A whole bar is a GPU's time, after the warm-up if there are steps.",
    )?;
    left_out(page, gpus.len() - shown.len(), "more GPU")
}

fn memory(page: &mut String, pools: &[Usage]) -> Result {
    let has_many_hosts = pools.iter().any(|pool| pool.host != pools[0].host);
    let shown = &pools[..pools.len().min(MAX_CURVES)];
    let length = |pool: &Usage| pool.times.end.saturating_sub(pool.times.start).max(1);
    let longest = shown.iter().map(length).max().unwrap_or(1);
    let top = shown.iter().map(|pool| pool.peak_bytes).max().unwrap_or(1);
    open_plot(
        page,
        "Live bytes over time",
        &bytes(top),
        &["0".into(), duration(longest)],
    )?;
    let mut names = Vec::new();
    for (color, pool) in shown.iter().enumerate() {
        let name = format!(
            "pid {}, {}: peak {}",
            pool.pid,
            pool.place(),
            bytes(pool.peak_bytes)
        );
        names.push(on_host(
            name,
            pool.host.as_deref().filter(|_| has_many_hosts),
        ));
        let slice_width = PLOT_WIDTH * length(pool) as f64 / longest as f64 / SLICES as f64;
        write!(
            page,
            r#"<path class="curve c{color}" d="M{LABEL_WIDTH} {}"#,
            height_of(0, top)
        )?;
        for run in pool.curve.chunk_by(|a, b| a == b) {
            write!(
                page,
                "V{:.1}h{:.2}",
                height_of(run[0], top),
                slice_width * run.len() as f64
            )?;
        }
        page.push_str(r#""/>"#);
    }
    writeln!(page, "</svg>")?;
    legend(page, names.iter().map(String::as_str).enumerate())?;
    left_out(page, pools.len() - shown.len(), "more curve")
}

/// Begins a picture with its axes. `ends` label the left and the right. The caller closes it.
fn open_plot(page: &mut String, label: &str, top: &str, ends: &[String; 2]) -> Result {
    let right = LABEL_WIDTH + PLOT_WIDTH;
    let floor = MARGIN + PLOT_HEIGHT;
    let height = floor + MARGIN;
    let baseline = height - 4.0;
    let [first, last] = ends;
    write!(
        page,
        r#"<svg class="chart" viewBox="0 0 {right} {height}" role="img" aria-label="{label}">
<path class="rule" d="M{LABEL_WIDTH} {MARGIN}H{right}M{LABEL_WIDTH} {floor}H{right}"/>
<text y="{MARGIN}" dy="4">{top}</text><text y="{floor}" dy="4">0</text>
<text x="{LABEL_WIDTH}" y="{baseline}">{first}</text><text x="{right}" y="{baseline}" text-anchor="end">{last}</text>"#
    )
}

/// The y of a value in a plot that reaches up to `top`.
fn height_of(value: u64, top: u64) -> f64 {
    MARGIN + PLOT_HEIGHT * (1.0 - value.min(top) as f64 / top.max(1) as f64)
}

fn on_host(name: String, host: Option<&str>) -> String {
    match host {
        Some(host) => format!("{} {name}", fit(host, NAME_WIDTH)),
        None => name,
    }
}

fn left_out(page: &mut String, number: usize, noun: &str) -> Result {
    if number > 0 {
        note(
            page,
            &format!("The chart leaves out {}.", counted(number as u64, noun)),
        )?;
    }
    Ok(())
}
