//! Times `gpu-trace record -p` from its start to the first kernel that it records, in a process that nobody prepared.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use xtask::places;
use xtask::release::Release;

use super::table::Row;
use crate::shell::{Run, cargo};
use crate::{apps, setup};

const PROGRAM: &str = "steady_server";
const RUNS: usize = 11;

pub fn run() -> Result<()> {
    let releases = setup::for_tests(&Release::BOTH)?.ready;
    cargo().args(["build", "--release"]).run()?;
    apps::build(&releases, &[PROGRAM.into()])?;
    for release in releases {
        let times = (0..RUNS)
            .map(|_| Ok(measure(release)?.as_secs_f64() * 1e3))
            .collect::<Result<_>>()?;
        Row::new(
            &format!("`record -p` to its first kernel, ROCm {release}, ms"),
            &times,
        )
        .show();
    }
    Ok(())
}

fn measure(release: Release) -> Result<Duration> {
    let mut server = Command::new(places::program("gpu-sim"));
    let mut server = server
        .arg("--")
        .arg(release.apps().join(PROGRAM))
        .stdout(Stdio::piped())
        .spawn()?;
    let ready = BufReader::new(server.stdout.as_mut().context("no output")?)
        .lines()
        .next()
        .context("no output")??;
    let file = places::target().join(format!("bench-{}.db", std::process::id()));

    // The recording's clock, rounded down to 10 ms.
    let uptime = std::fs::read_to_string("/proc/uptime")?;
    let start = Duration::from_secs_f64(uptime.split(' ').next().unwrap_or_default().parse()?);
    let mut record = Command::new(places::program("gpu-trace"));
    record.args([
        "record",
        "--exact",
        "--duration",
        "50ms",
        "-p",
        ready.trim_start_matches("READY "),
        "-o",
    ]);
    let remarks = record.arg(&file).output()?.stderr;
    server.kill()?;
    server.wait()?;

    let first = Command::new("sqlite3")
        .arg(&file)
        .arg("select min(start) from kernels")
        .output();
    std::fs::remove_file(file)?;
    let first = String::from_utf8(first.context("cannot run sqlite3")?.stdout)?
        .trim()
        .parse();
    Ok(
        Duration::from_nanos(
            first.with_context(|| String::from_utf8_lossy(&remarks).into_owned())?,
        ) - start,
    )
}
