//! Reads counter rows with gpu-trace, and through `counters_collection` with the sqlite3 shell.

use std::fs::File;
use std::process::Command;

use anyhow::Result;

use super::repeat::repeat;
use super::usage::Usage;
use super::{FLOOD, Size, fresh, query, read, record};
use crate::bench::sample::interleave;
use crate::bench::stage::Stage;
use crate::bench::table::Row;

/// gfx90a counts each of them in 8 shader engines, all in one pass.
const COUNTERS: &str = "SQ_WAVES,SQ_WAVE_CYCLES,SQ_BUSY_CYCLES,SQ_INSTS_VALU,SQ_INSTS_SALU,SQ_INSTS_SMEM,SQ_INSTS_LDS,SQ_INSTS_FLAT";
const DISPATCHES: u64 = 500;
const REPEATS: u64 = 100;
const ROUNDS: usize = 3;

pub fn run(size: Size) -> Result<()> {
    let stage = Stage::new(&[FLOOD])?;
    let file = stage.file("counters.db");
    Usage::of(&mut record(
        &stage,
        &file,
        &["--pmc", COUNTERS],
        FLOOD,
        &[DISPATCHES],
    ))?;
    repeat(&file, size.of(REPEATS))?;
    let rows = query(&file, "select count(*) from rocpd_pmc_event")?;

    let [[shell], [report], [csv]] =
        interleave(ROUNDS, [None, Some("report"), Some("csv")], |reader| {
            let mut shell = Command::new("sqlite3");
            shell
                .arg("-csv")
                .arg(&file)
                .arg("select * from counters_collection");
            shell.stdout(File::create(fresh(&stage, "shell.csv"))?);
            Ok([
                Usage::of(&mut reader.map_or(shell, |reader| read(&stage, reader, &file)))?.seconds,
            ])
        })?;
    for (reader, seconds) in [("`report`", report), ("CSV export", csv)] {
        Row::new(&format!("{reader} of {rows} counter rows, s"), &seconds)
            .beside("sqlite3", &shell)
            .at_most_times(0.2);
    }
    Ok(())
}
