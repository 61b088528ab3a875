//! Compares the kernels of two recordings, by name and by time per call.

mod sample;

use std::{cmp::Reverse, collections::BTreeMap, path::PathBuf};

use anyhow::{Result, ensure};
use gpu_trace_rocpd::trace::{Scan, Trace};
use gpu_trace_text::{Block, Layout, count, counted, duration, fit_kernel, render};
use serde::Serialize;

use self::sample::{Measure, Sample};
use crate::report::Histogram;

/// Where there is a single call, only a change by this factor is believed.
const FACTOR_FOR_ONE_CALL: f64 = 2.0;
/// And it fails only if the kernel had this share of the time, as any pause of the system multiplies a short one.
const PERCENT_FOR_ONE_CALL: u64 = 10;
const NAME_IN_A_SENTENCE: usize = 60;

/// Holds the result of a comparison. It is the JSON of `gpu-trace diff --json`: add fields, but never change one.
#[derive(Debug, Serialize)]
pub struct Comparison {
    schema: u32,
    pub failed: bool,
    fail_above_percent: Option<f64>,
    before: Side,
    after: Side,
    /// The kernels that fail come first, and the rest by how much time they gained or lost.
    kernels: Vec<Kernel>,
    notes: Vec<String>,
}

#[derive(Debug, Serialize)]
struct Side {
    /// The file's path. If a run has several files, spaces separate their paths.
    file: String,
    kernels: u64,
    gpu_time_ns: u64,
}

#[derive(Debug, Serialize)]
struct Kernel {
    name: String,
    verdict: Verdict,
    fails: bool,
    /// What the change and the noise are of.
    measure: Measure,
    change_percent: Option<f64>,
    noise_percent: Option<f64>,
    before: Option<Sample>,
    after: Option<Sample>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Slower,
    Faster,
    /// The change is within the noise.
    Same,
    New,
    Gone,
}

impl Comparison {
    pub fn of(
        before: &[PathBuf],
        after: &[PathBuf],
        fail_above_percent: Option<f64>,
    ) -> Result<Self> {
        let mut notes = Vec::new();
        let (before, mut old) = load(before, &mut notes)?;
        let (after, new) = load(after, &mut notes)?;
        let mut pairs: Vec<_> = new
            .into_iter()
            .map(|(name, new)| (old.remove(&name), Some(new), name))
            .collect();
        let has_pair = pairs.iter().any(|(old, ..)| old.is_some());
        ensure!(
            has_pair || fail_above_percent.is_none(),
            "{} and {} have no kernel in common, so nothing can pass; give recordings of the same program",
            before.file,
            after.file
        );
        pairs.extend(old.into_iter().map(|(name, old)| (Some(old), None, name)));
        let mut kernels: Vec<_> = pairs
            .into_iter()
            .map(|(old, new, name)| judge(name, old, new, fail_above_percent, &before))
            .collect();
        let total = |sample: Option<Sample>| sample.map_or(0, |sample| sample.total_ns);
        kernels.sort_by_key(|it| {
            (
                !it.fails,
                it.verdict == Verdict::Same,
                Reverse(total(it.before).abs_diff(total(it.after))),
            )
        });
        let single = kernels
            .iter()
            .filter(|it| it.change_percent.is_some() && it.noise_percent.is_none())
            .count() as u64;
        if single > 0 {
            notes.push(format!(
                "{} ran only once, which shows no noise. Such a one fails only if it had {PERCENT_FOR_ONE_CALL}% of \
                 the time, and grows by a factor of {FACTOR_FOR_ONE_CALL}.",
                counted(single, "kernel")
            ));
        }
        notes.extend(
            kernels
                .iter()
                .filter_map(|kernel| kernel.note(fail_above_percent)),
        );
        let failed = kernels.iter().any(|kernel| kernel.fails);
        Ok(Self {
            schema: 1,
            failed,
            fail_above_percent,
            before,
            after,
            kernels,
            notes,
        })
    }

    pub fn render(&self, width: usize) -> String {
        let rows = self.kernels.iter().map(|kernel| {
            let time = |it: Option<Sample>| {
                it.map(|it| duration(it.mean(kernel.measure).ns.round() as u64))
                    .unwrap_or_default()
            };
            let calls = match [kernel.before, kernel.after].map(|it| it.map_or(0, |it| it.calls)) {
                [before, after] if before == after => count(after),
                [before, after] => format!("{} > {}", count(before), count(after)),
            };
            let verdict = if kernel.fails {
                "SLOWER".to_owned()
            } else {
                format!("{:?}", kernel.verdict).to_lowercase()
            };
            let change = kernel
                .change_percent
                .map(|change| format!("{change:+.1}"))
                .unwrap_or_default();
            let noise = kernel
                .noise_percent
                .map(|noise| format!("{noise:.1}"))
                .unwrap_or_default();
            [
                verdict,
                change,
                noise,
                time(kernel.before),
                time(kernel.after),
                calls,
                kernel.name.clone(),
            ]
        });
        let header = &[
            "VERDICT", "CHANGE%", "NOISE%", "BEFORE", "AFTER", "CALLS", "KERNEL",
        ];
        let totals = [&self.before, &self.after].map(|side| {
            format!(
                "{}: {} in {}.",
                side.file,
                counted(side.kernels, "kernel"),
                duration(side.gpu_time_ns)
            )
        });
        let notes = Block::notes(self.notes.iter().cloned().chain(totals));
        render(
            &[
                Block::notes([self.headline()]),
                Block::table("kernel", header, rows),
                notes,
            ],
            Layout {
                width,
                max_rows: None,
            },
        )
    }

    fn headline(&self) -> String {
        let failing: Vec<_> = self.kernels.iter().filter(|kernel| kernel.fails).collect();
        let number = |verdict| {
            self.kernels
                .iter()
                .filter(|kernel| kernel.verdict == verdict)
                .count()
        };
        match (self.fail_above_percent, &failing[..]) {
            (Some(limit), []) => {
                let pass = format!("PASS: no kernel is slower by more than {limit}% and the noise");
                let growth = 100.0
                    * (self.after.gpu_time_ns as f64 / self.before.gpu_time_ns.max(1) as f64 - 1.0);
                if growth > limit {
                    format!("{pass}, but the total GPU time has grown by {growth:.1}%.")
                } else {
                    format!("{pass}.")
                }
            }
            (Some(limit), [only]) => {
                let name = fit_kernel(&only.name, NAME_IN_A_SENTENCE);
                let change = only.change_percent.unwrap_or_default();
                format!("FAIL: {name} is {change:.1}% slower; the limit is {limit}%.")
            }
            (Some(limit), many) => format!(
                "FAIL: {} kernels are slower by more than {limit}%.",
                many.len()
            ),
            (None, _) => {
                use Verdict::*;
                let [slower, faster, same, new, gone] =
                    [Slower, Faster, Same, New, Gone].map(number);
                format!(
                    "Kernels: {slower} slower, {faster} faster, {same} the same within noise, {new} new, {gone} gone."
                )
            }
        }
    }
}

impl Kernel {
    /// What its row does not show.
    fn note(&self, limit: Option<f64>) -> Option<String> {
        let name = fit_kernel(&self.name, NAME_IN_A_SENTENCE);
        if self.measure == Measure::Mean {
            return Some(format!(
                "{name} is judged by the mean of all its calls, as its slowest make the change."
            ));
        }
        let change = self
            .before?
            .mean(Measure::Mean)
            .change_to(&self.after?.mean(Measure::Mean));
        if self.fails || change <= limit? || self.change_percent > limit {
            return None;
        }
        Some(format!(
            "{name} takes {change:.1}% longer on average, from too few slow calls to tell that from noise."
        ))
    }
}

fn load(paths: &[PathBuf], notes: &mut Vec<String>) -> Result<(Side, BTreeMap<String, Sample>)> {
    let file = paths
        .iter()
        .map(|path| path.display().to_string())
        .collect::<Vec<_>>()
        .join(" ");
    let trace = Trace::open(paths)?;
    let mut times = BTreeMap::<String, Histogram>::new();
    notes.extend(trace.notes.iter().cloned());
    trace.for_each(|part| {
        let metadata = part.set.metadata;
        let file = part.file.display();
        let lost = metadata.lost.values().copied().fold(0, u64::saturating_add);
        if metadata.incomplete {
            notes.push(format!("{file} is incomplete."));
        }
        if lost > 0 {
            notes.push(format!("{file} lost {}.", counted(lost, "record")));
        }
        let mut by_id = BTreeMap::<i64, Histogram>::new();
        part.dispatches(Scan::Plain, |dispatch| {
            by_id
                .entry(dispatch.kernel)
                .or_default()
                .add(dispatch.span.duration());
            Ok(())
        })?;
        for (id, histogram) in by_id {
            times
                .entry(part.catalog.kernels[id].name.clone())
                .or_default()
                .merge(&histogram);
        }
        Ok(())
    })?;
    ensure!(
        !times.is_empty(),
        "{file} is empty: it has no kernel with GPU times; `gpu-trace report {file}` says why"
    );
    let sample = |times: Histogram| Sample::of(&times.durations(), times.gpu_time()?.total_ns);
    let samples: BTreeMap<_, _> = times
        .into_iter()
        .filter_map(|(name, times)| Some((name, sample(times)?)))
        .collect();
    let kernels = samples.values().map(|sample| sample.calls).sum();
    let gpu_time_ns = samples
        .values()
        .map(|sample| sample.total_ns)
        .fold(0, u64::saturating_add);
    Ok((
        Side {
            file,
            kernels,
            gpu_time_ns,
        },
        samples,
    ))
}

/// The trimmed mean decides, unless the plain one shows a slowdown that it does not.
fn judge(
    name: String,
    before: Option<Sample>,
    after: Option<Sample>,
    limit: Option<f64>,
    baseline: &Side,
) -> Kernel {
    let trimmed = judge_by(
        Measure::TrimmedMean,
        name.clone(),
        before,
        after,
        limit,
        baseline,
    );
    let plain = judge_by(Measure::Mean, name, before, after, limit, baseline);
    let severity = |kernel: &Kernel| (kernel.fails, kernel.verdict == Verdict::Slower);
    if severity(&plain) > severity(&trimmed) {
        plain
    } else {
        trimmed
    }
}

fn judge_by(
    measure: Measure,
    name: String,
    before: Option<Sample>,
    after: Option<Sample>,
    limit: Option<f64>,
    baseline: &Side,
) -> Kernel {
    let means = before
        .zip(after)
        .map(|(before, after)| (before.mean(measure), after.mean(measure)));
    let change_percent = means.map(|(before, after)| before.change_to(&after));
    let noise_percent = means.and_then(|(before, after)| before.noise_with(&after));
    let without_noise = (
        100.0 / FACTOR_FOR_ONE_CALL - 100.0,
        100.0 * FACTOR_FOR_ONE_CALL - 100.0,
    );
    let (lowest, highest) = noise_percent.map_or(without_noise, |noise| (-noise, noise));
    let verdict = match change_percent {
        None if before.is_none() => Verdict::New,
        None => Verdict::Gone,
        Some(change) if change >= highest => Verdict::Slower,
        Some(change) if change <= lowest => Verdict::Faster,
        Some(_) => Verdict::Same,
    };
    let is_weighty =
        before.is_some_and(|it| it.total_ns >= baseline.gpu_time_ns / 100 * PERCENT_FOR_ONE_CALL);
    let is_sure = noise_percent.is_some() || is_weighty;
    let fails = verdict == Verdict::Slower && is_sure && limit.is_some() && change_percent > limit;
    Kernel {
        name,
        verdict,
        fails,
        measure,
        change_percent,
        noise_percent,
        before,
        after,
    }
}
