//! Keeps probes on every copy of the HSA runtime that a traced process has loaded.

use std::{fs::Metadata, os::unix::fs::MetadataExt};

use anyhow::{Context, Result, ensure};
use gpu_trace_common::probe::Site;

use super::{
    programs::Programs,
    sites::{self, Plan},
};
use crate::{
    event::{Events, now},
    target::{Memory, Runtime, Target},
    tracees::Tracees,
};

#[derive(Default)]
pub struct Runtimes(Vec<Probed>);

#[derive(Clone)]
struct Probed {
    file: Metadata,
    /// The address of one of its probes.
    site: u64,
    since: u64,
}

enum Found {
    Known { since: u64 },
    New(Runtime, Plan),
}

impl Runtimes {
    /// Returns the time since when the process's runtime has had its probes.
    pub fn probe(
        &mut self,
        pid: u32,
        tracees: &mut Tracees,
        programs: &mut Programs,
        events: &mut Events,
    ) -> Result<u64> {
        let known = self.0.clone();
        let mut latest = 0;
        for found in tracees.look(pid, move |target| find(target, &known))? {
            let since = match found {
                Found::Known { since } => since,
                Found::New(runtime, plan) => self.attach(&runtime, &plan, programs, events)?,
            };
            latest = latest.max(since);
        }
        Ok(latest)
    }

    fn attach(&mut self, runtime: &Runtime, plan: &Plan, programs: &mut Programs, events: &mut Events) -> Result<u64> {
        let path = runtime.path.display();
        let first = plan.probes.first().with_context(|| format!("nothing was found to probe in {path}"))?;
        programs.attach(&runtime.file, &plan.probes).with_context(|| format!("cannot probe {path}"))?;
        let (site, since) = (Site::from_cookie(first.cookie).1.into(), now());
        self.0.push(Probed { file: runtime.file.metadata()?, site, since });
        plan.gaps.iter().for_each(|gap| events.remark(format!("In {path}, eBPF cannot see {gap}.")));
        Ok(since)
    }
}

fn find(target: &Target, known: &[Probed]) -> Result<Vec<Found>> {
    let memory = target.memory()?;
    ensure!(!memory.maps().is_empty(), "it has ended");
    let runtimes = target.runtimes(&memory);
    ensure!(!runtimes.is_empty(), "it has no HSA runtime that gpu-trace knows");
    let examine = |runtime: Runtime| {
        let file = runtime.file.metadata()?;
        if let Some(probed) = known.iter().find(|probed| probed.covers(&file, &runtime, &memory)) {
            return Ok(Found::Known { since: probed.since });
        }
        let plan = sites::plan(&runtime, &memory).with_context(|| format!("cannot use {}", runtime.path.display()))?;
        Ok(Found::New(runtime, plan))
    };
    runtimes.into_iter().map(examine).collect()
}

impl Probed {
    /// Containers of one image see the same file on a device each, yet share its probes. Two mounts of one disk
    /// image look just the same, and do not. Only the breakpoint tells them apart.
    fn covers(&self, file: &Metadata, runtime: &Runtime, memory: &Memory) -> bool {
        const BREAKPOINT: u8 = 0xcc;
        let identity = |file: &Metadata| (file.ino(), file.size(), file.ctime(), file.ctime_nsec());
        let has_breakpoint = || memory.get(runtime.load_delta.wrapping_add(self.site)).ok() == Some(BREAKPOINT);
        (file.dev(), file.ino()) == (self.file.dev(), self.file.ino())
            || (identity(file) == identity(&self.file) && has_breakpoint())
    }
}
