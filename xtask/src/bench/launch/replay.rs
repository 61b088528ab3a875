//! The cost of replaying a kernel.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use xtask::places;

use super::ROUNDS;
use crate::bench::background::Background;
use crate::bench::sample::interleave;
use crate::bench::stage::{Stage, figures, on_simulator};
use crate::bench::table::Row;
use crate::shell::Run;

const PROGRAM: &str = "round_trips";
/// Two groups, and so three passes with the one that has no counters.
const COUNTERS: [&str; 4] = ["--pmc", "SQ_WAVES", "--pmc", "GRBM_COUNT"];
const PASSES: u32 = 3;

pub fn run() -> Result<()> {
    let stage = Stage::new(&[PROGRAM])?;
    let time = |&passes: &Option<u32>| {
        let [time] = figures(
            &round_trips(&stage, &[], passes, ["200", "0"])?,
            ["round_trip_us"],
        )?;
        Ok([time / f64::from(passes.unwrap_or(1))])
    };
    let [[pass], [round_trip]] = interleave(ROUNDS, [Some(PASSES), None], time)?;
    Row::new("Replay: a pass with its share of the snapshot, µs", &pass)
        .beside("launch and wait", &round_trip)
        .at_most_times(10.0);

    let truth = stage.file("truth");
    let to_host = |&(memory, is_replayed): &(&str, bool)| {
        let device = [
            "--memory",
            memory,
            "--truth",
            truth.to_str().context("the path is not UTF-8")?,
        ];
        round_trips(
            &stage,
            &device,
            Some(if is_replayed { PASSES } else { 1 }),
            ["1", "48"],
        )?;
        let log = fs::read_to_string(&truth)?;
        fs::remove_file(&truth)?;
        let values = log
            .split("\"bytes_to_host\":")
            .skip(1)
            .filter_map(|rest| rest.split([',', '}']).next());
        Ok([values.map(str::parse::<f64>).sum::<Result<_, _>>()?])
    };
    let [[pool], [replayed]] = interleave(1, [("80M", false), ("1G", true)], to_host)?;
    Row::new(
        "Bytes copied to the host for a launch, with a pool of 48 MiB",
        &pool,
    )
    .beside("a replay, with the same on a larger GPU", &replayed)
    .judge("0", pool.max() == 0.0 && replayed.min() > 0.0);
    Ok(())
}

/// Runs the program, with counters if each kernel is expected to get so many `passes`.
fn round_trips(
    stage: &Stage,
    device: &[&str],
    passes: Option<u32>,
    arguments: [&str; 2],
) -> Result<String> {
    let mut command = on_simulator(device);
    let file = stage.file("t.db");
    if passes.is_some() {
        command
            .arg(places::program("gpu-trace"))
            .args(["record", "--no-ebpf", "--force", "-o"])
            .arg(&file);
        command.args(COUNTERS).arg("--");
    }
    let output = Background::start(
        command.arg(stage.app(PROGRAM)).args(arguments),
        stage.file("program"),
    )?
    .finish()?;
    if let Some(passes) = passes {
        let query =
            format!("select count(*) from rocpd_event where extdata ->> 'passes' = {passes}");
        let replayed = Command::new("sqlite3").arg(file).arg(query).read()?;
        ensure!(
            replayed == arguments[0],
            "{replayed} of {} kernels had {passes} passes:\n{output}",
            arguments[0]
        );
    }
    Ok(output)
}
