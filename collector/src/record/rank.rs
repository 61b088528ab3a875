//! The rank that a launcher has given to gpu-trace itself.

use std::{env, path::Path};

use gpu_trace_model::row::RANK_VARIABLES;
use gpu_trace_rocpd::Reader;

pub fn own_rank() -> Option<u32> {
    RANK_VARIABLES
        .into_iter()
        .find_map(|variable| env::var(variable).ok()?.parse().ok())
}

/// The rank of the gpu-trace that wrote a recording. Its processes may have other ranks, or none.
pub fn rank_of(recording: &Path) -> Option<u32> {
    let reader = Reader::open(recording).ok()?;
    reader.sets().find_map(|set| set.metadata.rank)
}
