//! How the time and memory of each reader grow with a recording.

use std::fs;

use anyhow::Result;

use super::repeat::repeat;
use super::usage::Usage;
use super::{DISPATCHES, FLOOD, Size, once, read, record};
use crate::bench::sample::Sample;
use crate::bench::stage::Stage;
use crate::bench::table::Row;

const READERS: [&str; 6] = ["report", "perfetto", "csv", "html", "rocpd", "diff"];
const RECORDED: u64 = 10_000;
/// Of the time for a dispatch, and of the peak memory. It leaves room for noise.
const MAX_GROWTH: f64 = 1.25;

pub fn run(size: Size) -> Result<()> {
    let stage = Stage::new(&[FLOOD])?;
    let short = stage.file("short.db");
    let [few, many] = DISPATCHES.map(|full| size.of(full));
    let file = |dispatches: u64| stage.file(&format!("{dispatches}.db"));
    Usage::of(&mut record(&stage, &short, &[], FLOOD, &[RECORDED]))?;
    for dispatches in [few, many] {
        fs::copy(&short, file(dispatches))?;
        repeat(&file(dispatches), dispatches / RECORDED)?;
    }
    for reader in READERS {
        let measure = |dispatches| {
            let usage = Usage::of(&mut read(&stage, reader, &file(dispatches)))?;
            anyhow::Ok([usage.cpu_seconds * 1e6 / dispatches as f64, usage.peak_mb])
        };
        // The machine's speed drifts, so the short run comes both before and after the long one.
        let before = measure(few)?;
        let [time, memory] = measure(many)?.map(once);
        let after = measure(few)?;
        let [few_time, few_memory] =
            [0, 1].map(|figure| Sample::from_iter([before[figure], after[figure]]));
        let work = format!("`{reader}` of {many} dispatches, CPU µs for each");
        let baseline = format!("of {few}");
        Row::new(&work, &time)
            .beside(&baseline, &few_time)
            .at_most_times(MAX_GROWTH);
        Row::new("Its peak memory, MB", &memory)
            .beside(&baseline, &few_memory)
            .at_most_times(MAX_GROWTH);
    }
    Ok(())
}
