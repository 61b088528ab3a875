//! The result of `check --gpu`, as text and as JSON. It is meant for bug reports, so it has no path and nobody's name.

use std::{fmt::Write, fs};

use gpu_trace_process::outside::topology::Gpu;
use gpu_trace_text::{counted, printable};
use nix::{sys::utsname::uname, unistd::geteuid};
use serde::Serialize;

use super::{
    assumption::{Reason, Status},
    trials::Outcomes,
};

/// The JSON: add fields, but never change one.
#[derive(Serialize)]
pub struct Report {
    schema: u32,
    pub status: Status,
    /// Why nothing could be tried.
    detail: Option<String>,
    root: bool,
    versions: Versions,
    gpus: Vec<GpuReport>,
}

/// Holds the versions of the software that took part.
#[derive(Serialize)]
struct Versions {
    gpu_trace: &'static str,
    linux: Option<String>,
    /// Only AMD's own build of the driver has one.
    amdgpu: Option<String>,
    runtime: Option<String>,
}

/// Describes one kind of GPU, and how it fared.
#[derive(Serialize)]
pub struct GpuReport {
    name: String,
    pci_device_id: Option<u64>,
    simds: Option<u64>,
    xccs: Option<u64>,
    firmware: Option<u64>,
    sdma_firmware: Option<u64>,
    /// Why it was not tried.
    detail: Option<String>,
    assumptions: Vec<Row>,
    #[serde(skip)]
    is_cut_short: bool,
}

/// Gives the outcome of one assumption.
#[derive(Serialize)]
struct Row {
    name: &'static str,
    claim: &'static str,
    status: Status,
    detail: Option<String>,
}

impl GpuReport {
    pub fn new(name: &str, gpu: Option<&Gpu>, outcomes: Result<Outcomes, Reason>) -> Self {
        let property = |name| gpu?.properties.get(name).copied();
        let detail = outcomes.as_ref().err().map(Reason::to_string);
        let outcomes = outcomes.unwrap_or_default();
        let mut assumptions = Vec::new();
        for (assumption, outcome) in &outcomes {
            let (name, claim) = assumption.words();
            let reason = outcome.as_ref().err();
            assumptions.push(Row {
                name,
                claim,
                status: reason.map_or(Status::Holds, Reason::status),
                detail: reason.map(Reason::to_string),
            });
        }
        Self {
            name: printable(name),
            pci_device_id: property("device_id"),
            simds: property("simd_count"),
            xccs: property("num_xcc"),
            firmware: property("fw_version"),
            sdma_firmware: property("sdma_fw_version"),
            detail,
            assumptions,
            is_cut_short: outcomes.values().any(|it| *it == Err(Reason::OutOfTime)),
        }
    }
}

impl Report {
    pub fn new(runtime_version: Option<&str>, gpus: Result<Vec<GpuReport>, Reason>) -> Self {
        let system = uname().ok();
        let driver = fs::read_to_string("/sys/module/amdgpu/version").ok();
        let mut report = Self {
            schema: 1,
            status: Status::NotTried,
            detail: gpus.as_ref().err().map(Reason::to_string),
            root: geteuid().is_root(),
            versions: Versions {
                gpu_trace: env!("CARGO_PKG_VERSION"),
                linux: system.and_then(|it| version_in(it.release().to_str()?)),
                amdgpu: driver.as_deref().and_then(version_in),
                runtime: runtime_version.and_then(version_in),
            },
            gpus: gpus.unwrap_or_default(),
        };
        if report.count(Status::Fails) > 0 {
            report.status = Status::Fails;
        } else if report.count(Status::Holds) > 0 && !report.gpus.iter().any(|it| it.is_cut_short) {
            report.status = Status::Holds;
        }
        report
    }

    fn count(&self, status: Status) -> u64 {
        let rows = self.gpus.iter().flat_map(|gpu| &gpu.assumptions);
        rows.filter(|row| row.status == status).count() as u64
    }

    pub fn text(&self) -> String {
        let mut text = self.headline() + "\n";
        for gpu in &self.gpus {
            let _ = match &gpu.detail {
                Some(detail) => writeln!(text, "\n{} was not tried: {detail}.", gpu.name),
                None => writeln!(text, "\n{}", gpu.name),
            };
            for row in &gpu.assumptions {
                let (mark, label) = match row.status {
                    Status::Holds => ("ok", ""),
                    Status::Fails => ("NO", "But"),
                    Status::NotTried => ("--", "Not tried:"),
                };
                let _ = writeln!(text, "{mark:4} {:15} {}", row.name, row.claim);
                if let Some(detail) = &row.detail {
                    let _ = writeln!(text, "{:21}{label} {detail}.", "");
                }
            }
        }
        text
    }

    fn headline(&self) -> String {
        let failed = self.count(Status::Fails);
        let tried = counted(self.count(Status::Holds) + failed, "assumption");
        let rest = match self.count(Status::NotTried) {
            0 => String::new(),
            count => format!(", and could not try {count}"),
        };
        match (self.status, &self.detail) {
            (Status::Holds, _) => format!("OK: gpu-trace confirmed {tried}{rest}."),
            (Status::Fails, _) => format!(
                "FAILED: {failed} of {tried} did not hold. `--json` gives this for a bug report."
            ),
            (Status::NotTried, Some(detail)) => format!("UNKNOWN: {detail}."),
            (Status::NotTried, None) => "UNKNOWN: too little could be tried.".into(),
        }
    }
}

/// The numbers with which a version begins. A private build may have its owner's name after them.
fn version_in(text: &str) -> Option<String> {
    let is_numeric = |c: char| c.is_ascii_digit() || ".-".contains(c);
    let numbers = text.trim_matches('"').split(|c| !is_numeric(c)).next()?;
    let numbers = numbers.trim_matches(['.', '-']);
    (!numbers.is_empty()).then(|| numbers.into())
}

#[cfg(test)]
mod tests {
    use super::{super::assumption::Assumption::*, *};

    #[test]
    fn a_version_loses_its_builders_words() {
        assert_eq!(version_in("6.8.0-45-acme-lab7").unwrap(), "6.8.0-45");
        assert_eq!(
            version_in("\"1.18.0-local-build-alice\"").unwrap(),
            "1.18.0"
        );
        assert_eq!(version_in("alice"), None);
    }

    #[test]
    fn only_a_finished_check_without_a_failure_holds() {
        let status = |second| {
            let outcomes = [(Kernel, Ok(())), (Ebpf, second)].into();
            let gpus = vec![
                GpuReport::new("gfx942", None, Ok(outcomes)),
                GpuReport::new("gfx1036", None, Err(Reason::UnknownGpu(String::new()))),
            ];
            Report::new(None, Ok(gpus)).status
        };
        assert_eq!(status(Ok(())), Status::Holds);
        assert_eq!(status(Err(Reason::NoRoot)), Status::Holds);
        assert_eq!(status(Err(Reason::Unseen(0))), Status::Fails);
        assert_eq!(status(Err(Reason::OutOfTime)), Status::NotTried);
    }
}
