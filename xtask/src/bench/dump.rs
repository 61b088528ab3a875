//! Times `gpu-trace dump` on a job whose ranks all spin in `hipStreamSynchronize`.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use xtask::places;
use xtask::release::Release;

use super::sample::Sample;
use super::table::Row;
use crate::shell::{Run, cargo};
use crate::{apps, setup};

const PROGRAM: &str = "hip_hang";
const RANKS: usize = 8;
const RUNS: usize = 11;
const WINDOW: Duration = Duration::from_secs(1);
const SCENARIOS: [(&str, &str); 2] = [
    ("all_reduce", "small"),
    ("large", "with 500 GiB in 1,000 more mappings each"),
];

pub fn run() -> Result<()> {
    let releases = setup::for_tests(&Release::BOTH)?.ready;
    cargo().args(["build", "--release"]).run()?;
    apps::build(&releases, &[PROGRAM.into()])?;
    for (release, (scenario, label)) in releases
        .into_iter()
        .flat_map(|it| SCENARIOS.map(|scenario| (it, scenario)))
    {
        let work = format!("`dump` past its window, {RANKS} processes, {label}, ROCm {release}, s");
        Row::new(&work, &measure(release, scenario)?).show();
    }
    Ok(())
}

fn measure(release: Release, scenario: &str) -> Result<Sample> {
    let script = format!(
        r#"for rank in $(seq 0 {}); do RANK=$rank ROCR_VISIBLE_DEVICES=$rank "$@" & done; wait"#,
        RANKS - 1
    );
    let mut job = Command::new(places::program("gpu-sim"));
    job.args([
        "--gpus",
        &RANKS.to_string(),
        "--",
        "sh",
        "-c",
        &script,
        "sh",
    ])
    .arg(release.apps().join(PROGRAM));
    let mut job = job.arg(scenario).stdout(Stdio::piped()).spawn()?;
    let lines = BufReader::new(job.stdout.take().context("no output")?)
        .lines()
        .map_while(Result::ok);
    let ready = lines
        .filter(|line| line.starts_with("READY"))
        .take(RANKS)
        .count();

    let mut dump = Command::new(places::program("gpu-trace"));
    dump.args([
        "dump",
        "-p",
        &job.id().to_string(),
        "--window",
        &format!("{}ms", WINDOW.as_millis()),
    ]);
    let time = |_| {
        let start = Instant::now();
        let page = String::from_utf8(dump.output()?.stdout)?;
        let is_whole = page.contains(&format!("ranks 0-{} are alike", RANKS - 1))
            && page.contains("hipStreamSynchronize");
        ensure!(
            ready == RANKS && is_whole,
            "{ready} ranks started, and dump said:\n{page}"
        );
        Ok(start.elapsed().saturating_sub(WINDOW).as_secs_f64())
    };
    let times = (0..RUNS).map(time).collect();
    job.kill()?;
    job.wait()?;
    times
}
