//! The comparison in words and tables.

use gpu_trace_text::{Block, Layout, count, counted, duration, fit_kernel, render};

use super::{
    change::{Measure, Verdict},
    matching::{SAME_LENGTH, SHARE_FOR_ONE_CALL},
    model::{Calls, Comparison, Judgement, Kernel, Quantity, Sample, Shape, Time},
};

const NAME_IN_A_SENTENCE: usize = 60;
/// Unless all are asked for, so many kernels are shown, beside any that fail.
const MAX_KERNELS: usize = 10;
const MAX_SHAPES: usize = 3;

impl Comparison {
    pub fn render(&self, width: usize, shows_all: bool) -> String {
        let failing = self.kernels.iter().filter(|it| it.all.judgement.fails);
        let shown = if shows_all {
            usize::MAX
        } else {
            failing.count().max(MAX_KERNELS)
        };
        let mut notes = self.notes.clone();
        if self.kernels.len() > shown {
            let rest = counted((self.kernels.len() - shown) as u64, "more kernel");
            notes.insert(0, format!("-v shows {rest}."));
        }
        for side in [&self.before, &self.after] {
            let kernels = counted(side.kernels, "kernel");
            notes.push(format!(
                "{}: {kernels} in {}.",
                side.file,
                duration(side.gpu_time_ns)
            ));
        }
        let rows = self.kernels.iter().take(shown);
        let blocks = [
            Block::notes(self.headline()),
            self.times_table(),
            Block::table(
                "kernel",
                &[
                    "VERDICT", "CHANGE%", "NOISE%", "BEFORE", "AFTER", "CALLS", "ADDS%", "KERNEL",
                ],
                rows.flat_map(|kernel| kernel.rows(shows_all)),
            ),
            Block::notes(notes),
        ];
        let layout = Layout {
            width,
            max_rows: None,
        };
        render(&blocks, layout)
    }

    /// Adds notes on what the tables do not show. The second run did `length` times the work of the first.
    pub(super) fn explain(&mut self, length: f64) {
        match self.steps {
            Some(steps) => self.notes.push(format!(
                "{} are compared with {}, each after its warm-up.",
                counted(steps.before, "step"),
                count(steps.after)
            )),
            None if length.ln().abs() > SAME_LENGTH => self.notes.push(format!(
                "No steps could be compared. By its calls, the second run did {length:.2} times the work of the first, \
                 and its times are scaled to match."
            )),
            None => {}
        }
        let is_single = |it: Judgement| it.change_percent.is_some() && it.noise_percent.is_none();
        let single = self
            .kernels
            .iter()
            .filter(|it| is_single(it.all.judgement))
            .count();
        if single > 0 {
            self.notes.push(format!(
                "{} ran only once, which shows no noise. Such a one fails only if it grows by a factor of 2, and had \
                 {}% of the time or now takes more than all of it.",
                counted(single as u64, "kernel"),
                100.0 * SHARE_FOR_ONE_CALL
            ));
        }
        let limit = self.fail_above_percent;
        let notes = self.kernels.iter().take(MAX_KERNELS);
        self.notes
            .extend(notes.filter_map(|kernel| kernel.note(limit, self.before.gpu_time_ns)));
    }

    fn headline(&self) -> Vec<String> {
        let compute = &self.times[0];
        let failing_time = self.times.iter().find(|time| time.judgement.fails);
        let failing_kernel = self.kernels.first().filter(|it| it.all.judgement.fails);
        let mut lines = Vec::new();
        match (self.fail_above_percent, failing_time, failing_kernel) {
            (Some(limit), Some(time), kernel) => {
                lines.push(format!(
                    "FAIL: {}; the limit is {limit}%.",
                    self.describe(time)
                ));
                lines.extend(kernel.map(|kernel| format!("Most of all, {}.", kernel.describe())));
            }
            (Some(limit), None, Some(kernel)) => {
                lines.push(format!(
                    "FAIL: {}; the limit is {limit}%.",
                    kernel.describe()
                ));
            }
            (Some(limit), None, None) => {
                let growth = growth(
                    self.before.gpu_time_ns as f64,
                    self.after.gpu_time_ns as f64,
                );
                let judgement = compute.judgement;
                let mut line = format!("PASS: {}; the limit is {limit}%", self.describe(compute));
                if judgement.verdict == Verdict::Slower && judgement.change_percent > Some(limit) {
                    let drift = figure(judgement.drift_percent);
                    line += &format!(", on top of {drift}% of drift within the runs");
                }
                line.push('.');
                if growth > limit {
                    line += &format!(" But the total GPU time has grown by {growth:.1}%.");
                }
                lines.push(line);
                if judgement.verdict == Verdict::Same
                    && judgement.noise_percent > Some(2.0 * limit.max(1.0))
                {
                    let noise = figure(judgement.noise_percent);
                    lines.push(format!("These runs cannot show a change of under {noise}%; longer or quieter ones can."));
                }
            }
            (None, ..) => {
                use Verdict::*;
                let [slower, faster, same, new, gone] =
                    [Slower, Faster, Same, New, Gone].map(|verdict| {
                        let kernels = self.kernels.iter();
                        kernels
                            .filter(|it| it.all.judgement.verdict == verdict)
                            .count()
                    });
                lines.push(format!("Overall, {}.", self.describe(compute)));
                lines.push(format!(
                    "Kernels: {slower} slower, {faster} faster, {same} the same within noise, {new} new, {gone} gone."
                ));
            }
        }
        let is_unjudged = |time: &&Time| {
            matches!(time.name, Quantity::Wall)
                && time.judgement.verdict == Verdict::Slower
                && time.judgement.change_percent > self.fail_above_percent
        };
        if let Some(wall) = self.times.iter().find(is_unjudged).filter(|_| !self.failed) {
            let advice = match self.fail_above_percent {
                Some(_) => "; `--fail-on wall` judges that too",
                None => "",
            };
            lines.push(format!("Apart from that, {}{advice}.", self.describe(wall)));
        }
        lines
    }

    fn describe(&self, time: &Time) -> String {
        let unit = if self.steps.is_some() {
            "a step"
        } else {
            "like work"
        };
        let subject = match time.name {
            Quantity::Compute => format!("the compute time of {unit}"),
            Quantity::BusiestGpu => format!("the compute time of {unit} on the busiest GPU"),
            Quantity::SameLaunches => "the compute time of the launches that both runs have".into(),
            Quantity::WholeRun => "the compute time of the whole run".into(),
            Quantity::Wall => format!("the wall time of {unit}"),
            Quantity::Collectives => format!("the time in collectives of {unit}"),
            Quantity::Host => format!("the time on the host of {unit}"),
        };
        let change = time.judgement.change_percent.unwrap_or_default();
        let [before, after] = [time.before_ns, time.after_ns].map(rounded);
        let figures = format!("from {before} to {after}");
        match time.judgement.verdict {
            Verdict::Slower => format!("{subject} has grown by {change:.1}%, {figures}"),
            Verdict::Faster => format!("{subject} has fallen by {:.1}%, {figures}", -change),
            _ => format!("{subject} is the same within noise ({change:+.1}%)"),
        }
    }

    fn times_table(&self) -> Block {
        // With steps this is no time of a step, and it seldom says more than the first row.
        let is_shown = |it: &&Time| {
            it.name != Quantity::SameLaunches
                || it.judgement.fails && !self.times[0].judgement.fails
        };
        let rows = self.times.iter().filter(is_shown).map(|time| {
            let [verdict, change, noise] = cells(time.judgement);
            let name = match time.name {
                Quantity::Compute => "compute",
                Quantity::BusiestGpu => "compute, on the busiest GPU",
                Quantity::SameLaunches => "compute, of all launches that both runs have",
                Quantity::WholeRun => "compute, of the whole run at equal length",
                Quantity::Wall => "wall",
                Quantity::Collectives => "in collectives",
                Quantity::Host => "on the host, with no kernel running",
            };
            let [before, after] = [time.before_ns, time.after_ns].map(rounded);
            let drift = figure(time.judgement.drift_percent);
            [verdict, change, noise, drift, before, after, name.into()]
        });
        let header = match self.steps {
            Some(_) => &[
                "VERDICT",
                "CHANGE%",
                "NOISE%",
                "DRIFT%",
                "BEFORE",
                "AFTER",
                "TIME OF A STEP",
            ],
            None => &[
                "VERDICT",
                "CHANGE%",
                "NOISE%",
                "DRIFT%",
                "BEFORE",
                "AFTER",
                "TIME OF LIKE WORK",
            ],
        };
        Block::table("time", header, rows)
    }
}

impl Kernel {
    fn short_name(&self) -> String {
        fit_kernel(&self.name, NAME_IN_A_SENTENCE)
    }

    fn describe(&self) -> String {
        let mut name = self.short_name();
        let mut calls = &self.all;
        if let Some(shape) = self.shapes.iter().find(|it| it.calls.judgement.fails)
            && self.shapes.len() > 1
        {
            name = format!("{name} at {}", shape.label());
            calls = &shape.calls;
        }
        let what = match (calls.judgement.verdict, calls.judgement.change_percent) {
            (Verdict::New, _) => "is new".into(),
            (_, Some(change)) if !calls.has_more_to_do => format!("is {change:.1}% slower"),
            _ => "has more to do".into(),
        };
        format!(
            "{name} {what}, and adds {:.1}% to the compute time",
            calls.added_percent
        )
    }

    /// Its row, and those of the shapes that have changed.
    fn rows(&self, shows_all: bool) -> Vec<[String; 8]> {
        let mut rows = vec![self.all.row(self.name.clone(), self.collective)];
        if self.shapes.len() > 1 {
            let mut shapes: Vec<_> = self.shapes.iter().collect();
            shapes.sort_by(|a, b| {
                (b.calls.added_percent.abs()).total_cmp(&a.calls.added_percent.abs())
            });
            if !shows_all {
                shapes.retain(|shape| shape.calls.judgement.fails);
                shapes.truncate(MAX_SHAPES);
            }
            for shape in shapes {
                rows.push(
                    shape
                        .calls
                        .row(format!("  at {}", shape.label()), self.collective),
                );
            }
        }
        rows
    }

    /// What its row does not show.
    fn note(&self, limit: Option<f64>, whole_ns: u64) -> Option<String> {
        let name = self.short_name();
        let judgement = self.all.judgement;
        if judgement.measure == Measure::Mean {
            return Some(format!(
                "{name} is judged by the mean of all its calls, as its slowest make the change."
            ));
        }
        let mean = |sample: Sample| sample.total_ns as f64 / sample.calls as f64;
        let before = self.all.before?;
        let change = growth(mean(before), mean(self.all.after?));
        let added = change * before.total_ns as f64 / whole_ns.max(1) as f64;
        if self.collective || judgement.fails || added <= limit? || judgement.change_percent > limit
        {
            return None;
        }
        Some(format!(
            "{name} takes {change:.1}% longer on average, from its warm-up, its mix of shapes or a few slow calls."
        ))
    }
}

impl Shape {
    fn label(&self) -> String {
        let text = |[x, y, z]: [i64; 3]| format!("{x}x{y}x{z}");
        match self.size {
            Some(size) => format!(
                "grid {}, workgroup {}",
                text(size.grid),
                text(size.workgroup)
            ),
            None => "other sizes".into(),
        }
    }
}

impl Calls {
    fn row(&self, name: String, is_collective: bool) -> [String; 8] {
        let [mut verdict, change, noise] = cells(self.judgement);
        if self.judgement.fails && self.has_more_to_do && self.before.is_some() {
            verdict = "MORE".into();
        }
        let before = self.before.map(|_| rounded(self.per_call_ns.before));
        let after = self.after.map(|_| rounded(self.per_call_ns.after));
        let calls = match [self.before, self.after].map(|it| it.map_or(0, |it| it.calls)) {
            [before, after] if before == after => count(after),
            [before, after] => format!("{} > {}", count(before), count(after)),
        };
        let added = if is_collective {
            String::new()
        } else {
            format!("{:+.1}", self.added_percent)
        };
        [
            verdict,
            change,
            noise,
            before.unwrap_or_default(),
            after.unwrap_or_default(),
            calls,
            added,
            name,
        ]
    }
}

/// The verdict, the change and the noise. What fails is in capitals.
fn cells(judgement: Judgement) -> [String; 3] {
    let verdict = format!("{:?}", judgement.verdict);
    let verdict = match (judgement.fails, judgement.verdict) {
        (false, _) => verdict.to_lowercase(),
        (true, Verdict::New) => "NEW".into(),
        (true, _) => "SLOWER".into(),
    };
    let change = judgement.change_percent.map(|it| format!("{it:+.1}"));
    [
        verdict,
        change.unwrap_or_default(),
        figure(judgement.noise_percent),
    ]
}

fn figure(percent: Option<f64>) -> String {
    percent.map(|it| format!("{it:.1}")).unwrap_or_default()
}

fn rounded(nanoseconds: f64) -> String {
    duration(nanoseconds.round() as u64)
}

fn growth(before: f64, after: f64) -> f64 {
    100.0 * (after / before.max(1.0) - 1.0)
}
