//! Runs a program under gpu-trace in each of its modes, or under a baseline.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use xtask::places;

use crate::bench::background::Background;
use crate::bench::stage::{Stage, figures, gpu_trace, on_simulator};

const RUNTIME: &str = "libhsa-runtime64.so.1";
/// What the script prints once it traces.
pub const BPFTRACE_READY: &str = "attached";

#[derive(Clone, Copy)]
pub enum Tool {
    None,
    /// `gpu-trace record`, with these options.
    Record(&'static [&'static str]),
    Dormant,
    Watch,
    /// eBPF records another command, so its probe returns at once.
    Bystander,
    Intercept,
    Bpftrace,
}

pub const AGENT: Tool = Tool::Record(&["--no-ebpf"]);
pub const EBPF: Tool = Tool::Record(&["--no-agent"]);

/// Puts programs beside a copy of the runtime, which they then prefer. A uprobe holds for every user of a file.
pub fn copy_with_runtime(stage: &Stage, programs: &[&str]) -> Result<()> {
    fs::copy(stage.release.libraries().join(RUNTIME), stage.file(RUNTIME))?;
    programs.iter().try_for_each(|name| Ok(fs::copy(stage.app(name), stage.file(name)).map(drop)?))
}

/// The baseline for eBPF.
pub fn bpftrace(stage: &Stage) -> Command {
    let mut command = Command::new("bpftrace");
    command.arg(places::checkout().join("tests/apps/bench/doorbells.bt")).arg(stage.file(RUNTIME));
    command
}

impl Tool {
    /// `program` is one of [`copy_with_runtime`]. It says that it is ready, and goes on when its input ends.
    pub fn run(self, stage: &Stage, program: &str, arguments: &[&str]) -> Result<String> {
        let mut command = on_simulator(&[]);
        match self {
            Self::Record(options) => {
                command.arg(places::program("gpu-trace")).args(["record", "--force", "-o"]).arg(stage.file("t.db"));
                command.args(options).arg("--");
            }
            Self::Dormant => _ = command.arg(places::program("gpu-trace")).args(["run", "--"]),
            Self::Intercept => _ = command.env("HSA_TOOLS_LIB", stage.app("libintercept_tracer.so")),
            Self::None | Self::Watch | Self::Bystander | Self::Bpftrace => {}
        }
        let mut program = Background::start(command.arg(stage.file(program)).args(arguments), stage.file("program"))?;
        let pid = program.wait_for("READY ")?;
        let beside = self.start_beside(stage, &pid)?;
        let output = program.finish()?;
        let printed = beside.map(|tool| (tool.pid(), tool)).map(|(pid, tool)| tool.interrupt(pid)).transpose()?;
        self.check(&output, &printed.unwrap_or_default())?;
        Ok(output)
    }

    fn start_beside(self, stage: &Stage, pid: &str) -> Result<Option<Background>> {
        let mut command = gpu_trace();
        let ready = match self {
            Self::Watch => {
                // It then polls four times as often as by default.
                command.args(["watch", "--stall", "2s", "-p", pid, "--dir"]).arg(stage.file(""));
                "Watching"
            }
            Self::Bystander => {
                command.args(["record", "--no-agent", "--force", "-o"]).arg(stage.file("t.db"));
                command
                    .args(["--", "sh", "-c", "trap '' INT; echo probing; cat"])
                    .env("LD_LIBRARY_PATH", stage.file(""));
                "probing"
            }
            Self::Bpftrace => {
                command = bpftrace(stage);
                BPFTRACE_READY
            }
            _ => return Ok(None),
        };
        let mut tool = Background::start(&mut command, stage.file("tool"))?;
        tool.wait_for(ready)?;
        Ok(Some(tool))
    }

    /// A tracer that has missed the launches would look cheap.
    fn check(self, output: &str, printed_beside: &str) -> Result<()> {
        let [launched] = figures(output, ["launched"])?;
        let has_traced = match self {
            Self::Record(_) => output.replace(',', "").contains(&format!(" {launched} kernels 0 records lost")),
            Self::Intercept => figures(output, ["intercepted"])?[0] >= launched,
            // Its buffer overflows at this rate.
            Self::Bpftrace => printed_beside.contains("\nlaunch "),
            Self::None | Self::Dormant | Self::Watch | Self::Bystander => true,
        };
        ensure!(has_traced, "launches went untraced:\n{output}{printed_beside}");
        Ok(())
    }
}
