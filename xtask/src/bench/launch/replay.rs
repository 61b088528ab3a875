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
const PASSES: f64 = 3.0;

pub fn run() -> Result<()> {
    let stage = Stage::new(&[PROGRAM])?;
    let time = |&is_replayed: &bool| {
        let [time] = figures(&round_trips(&stage, &[], is_replayed, ["200", "0"])?, ["round_trip_us"])?;
        Ok([if is_replayed { time / PASSES } else { time }])
    };
    let [[pass], [round_trip]] = interleave(ROUNDS, [true, false], time)?;
    Row::new("Replay: a pass with its share of the snapshot, µs", &pass)
        .beside("launch and wait", &round_trip)
        .at_most_times(10.0);

    let truth = stage.file("truth");
    let to_host = |&memory: &&str| {
        let device = ["--memory", memory, "--truth", truth.to_str().context("the path is not UTF-8")?];
        round_trips(&stage, &device, true, ["1", "48"])?;
        let log = fs::read_to_string(&truth)?;
        fs::remove_file(&truth)?;
        let values = log.split("\"bytes_to_host\":").skip(1).filter_map(|rest| rest.split([',', '}']).next());
        Ok([values.map(str::parse::<f64>).sum::<Result<_, _>>()?])
    };
    let [[roomy], [full]] = interleave(1, ["1G", "80M"], to_host)?;
    Row::new("Replay: bytes copied to the host, for 48 MiB in use", &roomy)
        .beside("a full GPU", &full)
        .judge("0", roomy.max() == 0.0 && full.min() > 0.0);
    Ok(())
}

fn round_trips(stage: &Stage, device: &[&str], is_replayed: bool, arguments: [&str; 2]) -> Result<String> {
    let (mut command, file) = (on_simulator(device), stage.file("t.db"));
    if is_replayed {
        command.arg(places::program("gpu-trace")).args(["record", "--no-ebpf", "--force", "-o"]).arg(&file);
        command.args(COUNTERS).arg("--");
    }
    let output = Background::start(command.arg(stage.app(PROGRAM)).args(arguments), stage.file("program"))?.finish()?;
    if is_replayed {
        let query = format!("select count(*) from rocpd_event where extdata ->> 'passes' = {PASSES}");
        let replayed = Command::new("sqlite3").arg(file).arg(query).read()?;
        ensure!(replayed == arguments[0], "{replayed} of {} kernels were replayed:\n{output}", arguments[0]);
    }
    Ok(output)
}
