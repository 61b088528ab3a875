//! What `gpu-trace watch` takes while 8 processes launch on 8 queues each.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::usage::Process;
use super::{Size, once};
use crate::bench::background::Background;
use crate::bench::stage::{Stage, gpu_trace, on_simulator};
use crate::bench::table::Row;

const PROGRAM: &str = "many_queues";
/// Says when all are ready, and ends as soon as one of them has.
const JOB: &str = r#"exec 3< <(for _ in {1..8}; do "$0" 8 200000 & done; wait -n; echo ended)
    for _ in {1..8}; do read -u 3 word _ && [ "$word" = READY ] || exit; done; echo all ready; read -u 3"#;
const START: Duration = Duration::from_secs(3);
const SECONDS: u64 = 30;

pub fn run(size: Size) -> Result<()> {
    let stage = Stage::new(&[PROGRAM])?;
    let mut job = on_simulator(&[]);
    let mut job = Background::start(
        job.args(["bash", "-c", JOB]).arg(stage.app(PROGRAM)),
        stage.file("job.log"),
    )?;
    job.wait_for("all ready")?;
    let mut watch = gpu_trace();
    watch
        .args(["watch", "-p", &job.pid().to_string()])
        .current_dir(stage.file(""));
    let mut watch = Background::start(&mut watch, stage.file("watch.log"))?;
    watch.wait_for("Watching")?;

    sleep(START);
    let process = Process(watch.pid());
    let seconds = size.of(SECONDS);
    let before = process.cpu_seconds()?;
    sleep(Duration::from_secs(seconds));
    let percent = 100.0 * (process.cpu_seconds()? - before) / seconds as f64;
    let [resident, peak] = ["VmRSS", "VmHWM"].map(|key| process.megabytes(key));
    ensure!(
        !process.has_ended()? && !Process(job.pid()).has_ended()?,
        "watch or a watched process has ended"
    );

    Row::new(
        "`watch` on 8 processes with 8 queues each, % of a core",
        &once(percent),
    )
    .judge("under 1", percent < 1.0);
    Row::new("Its resident memory, MB", &once(resident)).judge("under 30", resident < 30.0);
    Row::new("Its peak memory, MB", &once(peak)).judge("under 30", peak < 30.0);
    Ok(())
}
