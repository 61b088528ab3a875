//! Keeps probes on every copy of the HSA runtime that a traced process has loaded.

use std::{
    fs::{File, Metadata},
    os::unix::fs::MetadataExt,
};

use anyhow::{Context, Result, ensure};
use gpu_trace_common::probe::Site;
use gpu_trace_process::{
    clock::now,
    outside::{Memory, ProcessHandle, Runtime, deadline},
};

use super::{
    probe_sites::{self, Plan, Probe},
    programs::Programs,
};
use crate::{event::Events, tracees::READ_TIMEOUT};

/// These are the copies of the runtime that have probes.
#[derive(Default)]
pub struct Runtimes(Vec<Probed>);

#[derive(Clone)]
struct Probed {
    file: Metadata,
    /// The address of one of its probes.
    site: u64,
    doorbells_since: u64,
    /// Its functions can be found only in a live process.
    functions_since: Option<u64>,
}

/// These are the times at which a process's runtime got its probes.
#[derive(Clone, Copy, Default)]
pub struct Since {
    pub doorbells: u64,
    pub functions: u64,
}

struct Found {
    runtime: Runtime,
    /// Its position in the list of probed runtimes.
    known: Option<usize>,
    /// `None` if it has all its probes.
    plan: Option<Plan>,
}

impl Runtimes {
    /// Probes the doorbells of a runtime that nobody has loaded yet, so that not even a first launch is missed.
    pub fn anticipate(&mut self, file: &File, programs: &mut Programs) -> Result<()> {
        let metadata = file.metadata()?;
        if !self.0.iter().any(|probed| probed.is(&metadata)) {
            self.attach(file, &probe_sites::doorbells(file)?, programs)?;
        }
        Ok(())
    }

    pub fn probe(
        &mut self,
        pid: u32,
        programs: &mut Programs,
        events: &mut Events,
    ) -> Result<Since> {
        let probed = self.0.clone();
        let mut latest = Since::default();
        let found = deadline::within(READ_TIMEOUT, move || {
            find(&ProcessHandle::open(pid)?, &probed)
        })??;
        for Found {
            runtime,
            mut known,
            plan,
        } in found
        {
            if let Some(Plan {
                doorbells,
                functions,
                gaps,
            }) = plan
            {
                let path = runtime.path.display();
                let attached = match known {
                    Some(position) => programs
                        .attach(&runtime.file, &functions)
                        .map(|()| position),
                    None => self.attach(&runtime.file, &[doorbells, functions].concat(), programs),
                };
                let position =
                    *known.insert(attached.with_context(|| format!("cannot probe {path}"))?);
                self.0[position].functions_since = Some(now());
                for gap in gaps.iter() {
                    events.remark(format!("In {path}, eBPF cannot see {gap}."));
                }
            }
            if let Some(probed) = known.map(|position| &self.0[position]) {
                latest.doorbells = latest.doorbells.max(probed.doorbells_since);
                latest.functions = latest.functions.max(probed.functions_since.unwrap_or(0));
            }
        }
        Ok(latest)
    }

    fn attach(&mut self, file: &File, probes: &[Probe], programs: &mut Programs) -> Result<usize> {
        let site = Site::from_cookie(probes.first().context("nothing was found to probe")?.cookie)
            .1
            .into();
        programs.attach(file, probes)?;
        self.0.push(Probed {
            file: file.metadata()?,
            site,
            doorbells_since: now(),
            functions_since: None,
        });
        Ok(self.0.len() - 1)
    }
}

fn find(target: &ProcessHandle, probed: &[Probed]) -> Result<Vec<Found>> {
    let memory = target.memory()?;
    ensure!(!memory.maps().is_empty(), "it has ended");
    let runtimes = target.runtimes(&memory);
    ensure!(
        !runtimes.is_empty(),
        "it has no HSA runtime that gpu-trace knows"
    );
    let examine = |runtime: Runtime| {
        let file = runtime.file.metadata()?;
        let known = probed
            .iter()
            .position(|probed| probed.is(&file) || probed.shows_in(&file, &runtime, &memory));
        let is_done = known.is_some_and(|position| probed[position].functions_since.is_some());
        let plan = (!is_done)
            .then(|| probe_sites::plan(&runtime, &memory))
            .transpose();
        Ok(Found {
            plan: plan.with_context(|| format!("cannot use {}", runtime.path.display()))?,
            runtime,
            known,
        })
    };
    runtimes.into_iter().map(examine).collect()
}

impl Probed {
    fn is(&self, file: &Metadata) -> bool {
        (file.dev(), file.ino()) == (self.file.dev(), self.file.ino())
    }

    /// Containers of one image see the same file on a device each, yet share its probes. Two mounts of one disk
    /// image look just the same, and do not. Only the breakpoint tells them apart.
    fn shows_in(&self, file: &Metadata, runtime: &Runtime, memory: &Memory) -> bool {
        const BREAKPOINT: u8 = 0xcc;
        let identity = |file: &Metadata| (file.ino(), file.size(), file.ctime(), file.ctime_nsec());
        identity(file) == identity(&self.file)
            && memory.get(runtime.load_delta.wrapping_add(self.site)).ok() == Some(BREAKPOINT)
    }
}
