//! Traces a real HIP program on the simulated GPU, and prints the report.

use std::process::Command;

use anyhow::Result;
use xtask::places;
use xtask::release::Release;

use crate::shell::{Run, cargo};
use crate::{apps, setup};

const PROGRAM: &str = "heat";

pub fn run() -> Result<()> {
    setup::for_demo()?;
    cargo().args(["build", "--release"]).run()?;
    apps::build(&[Release::Rocm5], &[PROGRAM.into()])?;

    let gpu_trace = places::program("gpu-trace");
    let file = places::target().join("demo.db");
    eprintln!(
        "\nTracing tests/apps/demo/{PROGRAM}.hip, with ROCm {} on a simulated GPU",
        Release::Rocm5
    );
    let mut record = Command::new(places::program("gpu-sim"));
    record
        .arg("--")
        .arg(&gpu_trace)
        .args(["record", "--force", "-o"])
        .arg(&file);
    record
        .arg("--")
        .arg(Release::Rocm5.apps().join(PROGRAM))
        .run()?;
    eprintln!();
    Command::new(&gpu_trace).arg("report").arg(&file).run()?;
    eprintln!(
        "\nThe times are the simulator's. The recording is {}",
        file.display()
    );
    Ok(())
}
