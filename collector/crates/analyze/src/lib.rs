//! All that reads finished recordings: reports, comparisons, annotated code and exports.

#![forbid(unsafe_code)]

pub mod annotate;
pub mod diff;
pub mod export;
pub mod redact;
pub mod report;
