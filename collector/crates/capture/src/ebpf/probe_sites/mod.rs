//! Decides which instructions of an HSA runtime to probe.
//!
//! The exported functions will not do. They are stubs that another tool may have redirected, and a probe on
//! them costs ten times as much as one on an instruction that the kernel emulates.

mod doorbell;
mod functions;
mod library;
mod walk;

use std::{collections::BTreeMap, fs::File};

use anyhow::{Context, Result, ensure};
use gpu_trace_common::{
    probe::{ADDRESS_BITS, Site},
    record::Function,
};
use gpu_trace_process::outside::{Memory, Runtime};

use self::library::Library;

/// A probe is an instruction to attach to, with the cookie that tells the kernel program what it
/// is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Probe {
    /// The offset in the library's file.
    pub offset: u64,
    pub cookie: u64,
}

/// A plan lists the probes for one runtime, and what they will miss.
pub struct Plan {
    pub doorbells: Vec<Probe>,
    pub functions: Vec<Probe>,
    /// What no probe will see.
    pub gaps: Vec<String>,
}

/// The probes on the doorbell writes, which can be found without a process.
pub fn doorbells(file: &File) -> Result<Vec<Probe>> {
    let bytes = library::read(file)?;
    let library = Library::parse(&bytes)?;
    Ok(probes(&library, doorbell::sites(&library)))
}

/// Where the tables are that the exports jump through: the core one, and AMD's.
pub fn tables(runtime: &Runtime, memory: &Memory) -> Result<[u64; 2]> {
    let bytes = library::read(&runtime.file)?;
    let library = Library::parse(&bytes)?;
    let table = |name, expected_slot| {
        let stub = library
            .export(name)
            .and_then(|export| functions::decode_stub(&library, export));
        let (pointer, _) = stub
            .filter(|&(_, slot)| slot == expected_slot)
            .with_context(|| format!("{name} is unusual"))?;
        let table: u64 = memory.get(pointer.wrapping_add(runtime.load_delta))?;
        memory.get::<u64>(table).map(|_| table)
    };
    Ok([
        table("hsa_queue_create", 72)?,
        table("hsa_amd_profiling_set_profiler_enabled", 32)?,
    ])
}

pub fn plan(runtime: &Runtime, memory: &Memory) -> Result<Plan> {
    let bytes = library::read(&runtime.file)?;
    let library = Library::parse(&bytes)?;
    let debug_head = runtime.debug_head.wrapping_sub(runtime.load_delta);
    ensure!(
        debug_head.max(library.code.end) < 1 << ADDRESS_BITS,
        "it is too large"
    );
    let debug_head = debug_head as u32;
    let code_end = library.code.end as u32;

    let doorbells = probes(&library, doorbell::sites(&library));
    let mut sites = Vec::new();
    let mut gaps = Vec::from_iter(
        doorbells
            .is_empty()
            .then(|| "launches, as its doorbell was not found".to_owned()),
    );
    let calls = Function::ALL.map(|function| {
        let name = function.name();
        let function = function as u8;
        (
            name,
            Site::Enter { function, code_end },
            Site::Return { function, code_end },
        )
    });
    let loads = [(
        "hsa_executable_freeze",
        Site::Freezing { debug_head },
        Site::Frozen { debug_head },
    )];
    for (name, on_entry, on_return) in calls.into_iter().chain(loads) {
        // Older runtimes lack some of the functions.
        let Some(export) = library.export(name) else {
            continue;
        };
        match functions::locate(&library, export, memory, runtime.load_delta) {
            Ok(body) => {
                sites.extend(body.returns.into_iter().map(|address| (address, on_return)));
                sites.push((body.entry, on_entry));
            }
            Err(error) => gaps.push(format!("{name}, as {error:#}")),
        }
    }
    Ok(Plan {
        doorbells,
        functions: probes(&library, sites),
        gaps,
    })
}

/// Makes one probe for each address, as several ways can lead to the same code.
fn probes(library: &Library, sites: Vec<(u64, Site)>) -> Vec<Probe> {
    let probe = |(address, site): (u64, Site)| {
        let offset = library
            .file_offset(address)
            .filter(|_| address < 1 << ADDRESS_BITS)?;
        Some(Probe {
            offset,
            cookie: site.to_cookie(address as u32),
        })
    };
    BTreeMap::from_iter(sites)
        .into_iter()
        .filter_map(probe)
        .collect()
}
