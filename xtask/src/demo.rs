//! Traces a real HIP program on the simulated GPU, and prints the report.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use xtask::places;

use crate::shell::{Run, cargo};
use crate::{apps, setup};

const PROGRAM: &str = "heat";

pub fn run() -> Result<()> {
    ensure!(
        Path::new("/dev/fuse").exists(),
        "the simulated GPU needs /dev/fuse; run `sudo modprobe fuse`, or give the container that device"
    );
    let release = setup::for_demo()?;
    cargo().args(["build", "--release"]).run()?;
    apps::build(&[release], &[PROGRAM.into()])?;

    let gpu_trace = places::program("gpu-trace");
    let file = places::target().join("demo.db");
    eprintln!("\nTracing tests/apps/demo/{PROGRAM}.hip, with ROCm {release} on a simulated GPU");
    let mut record = Command::new(places::program("gpu-sim"));
    record
        .arg("--")
        .arg(&gpu_trace)
        .args(["record", "--force", "-o"])
        .arg(&file);
    record.arg("--").arg(release.apps().join(PROGRAM)).run()?;
    eprintln!();
    Command::new(&gpu_trace).arg("report").arg(&file).run()?;
    eprintln!(
        "\nThe times are the simulator's. The recording is {}",
        file.display()
    );
    Ok(())
}
