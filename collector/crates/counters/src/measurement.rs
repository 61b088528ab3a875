//! What counting and replay found out about one dispatch.

use std::sync::Arc;

use gpu_trace_common::counters::Shortfall;
use serde::{Serialize, Serializer};

use crate::{Counter, Values};

/// Holds the passes and readings of one dispatch. It serializes as its part of the dispatch's `extdata`.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Measurement {
    /// How long each pass took, in nanoseconds.
    pub pass_durations: Vec<u64>,
    /// Why it had fewer passes than were asked for.
    #[serde(
        skip_serializing_if = "is_no_shortfall",
        serialize_with = "serialize_reason"
    )]
    pub shortfall: Shortfall,
    /// It had one of several groups, and its kernel's other launches have the others.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub rotated: bool,
    /// Always 0, as snapshots are kept on the host. The format has the field.
    pub saved_on_device: u64,
    /// The bytes of its snapshot.
    pub saved_on_host: u64,
    #[serde(skip)]
    pub readings: Vec<Reading>,
}

/// Holds the values of one counter in one pass.
#[derive(Clone, Debug, PartialEq)]
pub struct Reading {
    pub counter: Arc<Counter>,
    pub pass: u32,
    pub values: Values,
}

impl Measurement {
    /// For each counter, the mean of its passes' sums. That is never their total.
    pub fn means(&self) -> impl Iterator<Item = (&Counter, f64)> {
        let mut sums = std::collections::BTreeMap::new();
        for Reading {
            counter, values, ..
        } in &self.readings
        {
            let (_, sum, passes) = sums.entry(&counter.name).or_insert((&**counter, 0.0, 0.0));
            *sum += values.sum();
            *passes += 1.0;
        }
        sums.into_values()
            .map(|(counter, sum, passes)| (counter, sum / passes))
    }
}

fn is_no_shortfall(shortfall: &Shortfall) -> bool {
    *shortfall == Shortfall::None
}

fn serialize_reason<S: Serializer>(
    shortfall: &Shortfall,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    shortfall.reason().serialize(serializer)
}
