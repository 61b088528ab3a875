//! `gpu-trace check --gpu`: tries gpu-trace on one GPU of each kind that the host has.
//!
//! The `workload` crate uses the GPU, in a child. Each of the `trials` runs it alone or under one of gpu-trace's own
//! commands, and compares what comes back with what must.

mod assumption;
mod children;
mod recorded;
mod report;
mod trials;

use std::{collections::BTreeMap, process::ExitCode, time::Duration};

use anyhow::Result;
use gpu_trace_capture::sampling::gpu_users;
use gpu_trace_common::{
    gfx::{Architecture, KNOWN},
    lease::device_at,
};
use gpu_trace_process::outside::{
    ProcessHandle,
    topology::{self, Gpu},
};
use gpu_trace_workload::{Order, Scenario, Survey};

use crate::{installation, terminal};
use assumption::{Reason, Status};
use children::Children;
use report::{GpuReport, Report};
use trials::Subject;

/// The hidden command that runs the workload.
pub const SUBCOMMAND: &str = "check-workload";

#[derive(clap::Args)]
pub struct WorkloadOptions {
    #[arg(value_parser = |json: &str| serde_json::from_str::<Order>(json))]
    order: Order,
}

pub fn run_workload(options: &WorkloadOptions) -> Result<ExitCode> {
    gpu_trace_workload::run(&options.order)?;
    Ok(ExitCode::SUCCESS)
}

pub fn run(timeout: Duration, json: bool) -> Result<ExitCode> {
    let report = match check(timeout) {
        Ok(report) => report,
        Err(error) => Report::new(None, Err(error.downcast()?)),
    };
    if json {
        terminal::print_json(&report)?;
    } else {
        terminal::print(&report.text())?;
    }
    Ok(ExitCode::from(match report.status {
        Status::Holds => 0,
        Status::Fails => 1,
        Status::NotTried => 3,
    }))
}

/// An error that is a [`Reason`] says why nothing could be tried.
fn check(timeout: Duration) -> Result<Report> {
    let gpus = topology::of_this_host();
    anyhow::ensure!(!gpus.is_empty(), Reason::NoGpu);
    let runtime = installation::own_runtime().ok_or(Reason::NoRuntime)?;
    log::info!("Trying the GPU with {}.", runtime.display());
    // This comes before our own processes, which the driver lists for a while after their end.
    let viewer = ProcessHandle::open(std::process::id())?;
    let is_shared = |gpu: &&Gpu| !gpu_users::users(&viewer, device_at(gpu.address)).is_empty();
    let shared_nodes: Vec<_> = gpus
        .iter()
        .filter(is_shared)
        .map(|gpu| gpu.info.node)
        .collect();
    let scenario = Scenario::Survey(installation::aqlprofile_names(&runtime));
    let children = Children::new(runtime, timeout)?;
    terminal::with_progress("Checking", || {
        let order = children.order(scenario, "");
        let survey = children.start_workload(&order)?.answer(&order);
        let remarks = children.take_remarks();
        let survey: Survey = survey.inspect_err(|_| trials::show_remarks("runtime", &remarks))?;
        let reports = try_each_kind(&children, &survey, &gpus, &shared_nodes)?;
        let reports = if reports.is_empty() {
            Err(Reason::NoVisibleGpu)
        } else {
            Ok(reports)
        };
        Ok(Report::new(survey.runtime_version.as_deref(), reports))
    })
}

fn try_each_kind(
    children: &Children,
    survey: &Survey,
    gpus: &[Gpu],
    shared_nodes: &[u32],
) -> Result<Vec<GpuReport>> {
    let mut kinds = BTreeMap::new();
    for (name, node) in &survey.gpus {
        kinds.entry(name).or_insert(*node);
    }
    let mut reports = Vec::new();
    for (name, node) in kinds {
        let outcomes = if Architecture::of(name).elf_flags.is_some() {
            let subject = Subject {
                target: name,
                can_count: survey.can_count,
                is_shared: shared_nodes.contains(&node),
            };
            Ok(trials::run(children, &subject)?)
        } else {
            Err(Reason::UnknownGpu(KNOWN.map(|(name, _)| name).join(", ")))
        };
        let gpu = gpus.iter().find(|gpu| gpu.info.node == node);
        reports.push(GpuReport::new(name, gpu, outcomes));
    }
    Ok(reports)
}
