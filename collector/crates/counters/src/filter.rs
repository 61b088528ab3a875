//! Which launches are measured.

use std::{ops::RangeInclusive, str::FromStr};

use anyhow::{Result, ensure};
use gpu_trace_common::counters::{JobFilter, MAX_PATTERN_BYTES, MAX_RANGES, Settings};
use rangemap::RangeInclusiveSet;
use regex_lite::Regex;

/// Selects launches by their kernel's name and by their iteration.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub include: Option<Regex>,
    pub exclude: Option<Regex>,
    pub iterations: Option<Iterations>,
}

/// The agent matches with the same crate.
pub fn pattern(text: &str) -> Result<Regex, String> {
    if text.len() >= MAX_PATTERN_BYTES {
        return Err(format!(
            "a pattern must be shorter than {MAX_PATTERN_BYTES} bytes"
        ));
    }
    Regex::new(text).map_err(|error| {
        format!("it is not a regular expression: {error}. `.*` matches any text, and `\\(` a parenthesis")
    })
}

impl Filter {
    pub fn selects(&self, kernel: &str, iteration: u64) -> bool {
        self.include
            .as_ref()
            .is_none_or(|pattern| pattern.is_match(kernel))
            && !self
                .exclude
                .as_ref()
                .is_some_and(|pattern| !pattern.as_str().is_empty() && pattern.is_match(kernel))
            && self
                .iterations
                .as_ref()
                .is_none_or(|iterations| iterations.0.contains(&iteration))
    }

    /// Selects at least what either does.
    pub fn or(self, other: &Self) -> Self {
        let include = self
            .include
            .zip(other.include.as_ref())
            .and_then(|(one, other)| {
                if one.as_str() == other.as_str() {
                    Some(one)
                } else {
                    pattern(&format!("(?:{one})|(?:{other})")).ok()
                }
            });
        let exclude = self
            .exclude
            .filter(|one| one.as_str() == text(&other.exclude));
        let iterations = self
            .iterations
            .zip(other.iterations.clone())
            .map(|(one, other)| one.and(other));
        Self {
            include,
            exclude,
            iterations,
        }
    }

    pub fn configure(&self, settings: &mut Settings) -> Result<()> {
        for (field, pattern) in [
            (&mut settings.include, &self.include),
            (&mut settings.exclude, &self.exclude),
        ] {
            field[..text(pattern).len()].copy_from_slice(text(pattern).as_bytes());
        }
        let ranges = self.ranges();
        ensure!(
            ranges.len() <= MAX_RANGES,
            "there are {} separate ranges of iterations; give at most {MAX_RANGES}",
            ranges.len()
        );
        settings.ranges[..ranges.len()].copy_from_slice(&ranges);
        settings.range_count = ranges.len() as u64;
        Ok(())
    }

    /// Leaves out a part that does not fit. The agent then takes the job to want more launches than it does, which costs
    /// only turns of a rotation.
    pub fn configure_job(&self, job: &mut JobFilter) {
        for (field, pattern) in [
            (&mut job.include, &self.include),
            (&mut job.exclude, &self.exclude),
        ] {
            if let Some(room) = field.get_mut(..text(pattern).len()) {
                room.copy_from_slice(text(pattern).as_bytes());
            }
        }
        let ranges = self.ranges();
        if let Some(room) = job.ranges.get_mut(..ranges.len()) {
            room.copy_from_slice(&ranges);
        }
    }

    fn ranges(&self) -> Vec<[u64; 2]> {
        self.iterations
            .iter()
            .flat_map(|it| it.0.iter())
            .map(|it| [*it.start(), *it.end()])
            .collect()
    }
}

fn text(pattern: &Option<Regex>) -> &str {
    pattern.as_ref().map_or("", Regex::as_str)
}

impl PartialEq for Filter {
    fn eq(&self, other: &Self) -> bool {
        (text(&self.include), text(&self.exclude), &self.iterations)
            == (
                text(&other.include),
                text(&other.exclude),
                &other.iterations,
            )
    }
}

/// Selects some launches of a kernel, which are counted from 1.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Iterations(RangeInclusiveSet<u64>);

impl Iterations {
    pub fn and(mut self, other: Self) -> Self {
        self.0.extend(other.0);
        self
    }

    /// `None` if none of `parts` names a launch.
    pub fn all_of(parts: impl IntoIterator<Item = Self>) -> Option<Self> {
        parts
            .into_iter()
            .reduce(Self::and)
            .filter(|all| !all.0.is_empty())
    }
}

/// Parses a list such as `[1, 3, [5-8]]`. Brackets, commas and spaces all just separate.
impl FromStr for Iterations {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.split('-').map(str::trim).collect::<Vec<_>>().join("-");
        let parts = text
            .split(|c: char| c.is_whitespace() || "[],".contains(c))
            .filter(|part| !part.is_empty());
        parts.map(range).collect::<Result<_, _>>().map(Self)
    }
}

fn range(text: &str) -> Result<RangeInclusive<u64>, String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.parse::<u64>(), last.parse()) {
        (Ok(0), Ok(0)) => Err("a kernel's launches count from 1, so 0 is none of them".into()),
        (Ok(first), Ok(last)) if first <= last => Ok(first.max(1)..=last),
        (Ok(_), Ok(_)) => Err(format!("the range {text} runs backwards")),
        _ => Err(format!(
            "`{text}` is neither a number nor a range; write them as in [1, 3, 5-8]"
        )),
    }
}
