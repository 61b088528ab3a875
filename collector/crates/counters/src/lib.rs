//! Hardware counters: what they are called, which passes collect them, and how metrics follow from them.
//!
//! A [`Request`] names counters. `definitions` turn each into a formula over hardware events, `pack` deals those into
//! passes, and the [`Plan`] tells the agent what to count and `merge` what to make of it.

#![forbid(unsafe_code)]

mod builtin;
mod definitions;
mod document;
mod expression;
mod filter;
mod hardware;
pub mod job;
mod measurement;
mod pack;
mod plan;
#[cfg(test)]
mod tests;
mod values;
mod yaml;

pub use builtin::targets as built_in_targets;
pub use definitions::{Counter, Definitions, Library};
pub use filter::{Filter, Iterations, pattern};
pub use hardware::{Event, Properties};
pub use measurement::{Measurement, Reading};
pub use plan::{Group, Name, Pass, Plan, Request, Schedule};
pub use values::Values;

/// Ends a message about a word that is none of `known`.
fn suggestion<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<String> {
    let word = word.to_lowercase();
    let likeness = |name: &str| strsim::normalized_damerau_levenshtein(&word, &name.to_lowercase());
    let (likeness, name) = known
        .into_iter()
        .map(|name| (likeness(name), name))
        .max_by(|a, b| a.0.total_cmp(&b.0))?;
    (likeness >= 0.5).then(|| format!("; did you mean {name}?"))
}
