//! Where a ROCm is installed, and what it has for counting. Files are only looked for and read, never loaded.

mod pip;

use std::{
    env,
    ffi::OsString,
    fs::{self, File},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use gpu_trace_counters::Library;
use gpu_trace_process::rocm_paths;
use object::{LittleEndian, ReadCache, elf::DT_NEEDED, read::elf::ElfFile64};

const METRICS_PATH: &str = "ROCPROFILER_METRICS_PATH";
const FILE_NAMES: [&str; 2] = ["counter_defs.yaml", "config.yaml"];
const SHARED_FOLDER: &str = "share/rocprofiler-sdk";
const AQLPROFILE: &str = "libhsa-amd-aqlprofile64.so";

/// The definitions of the ROCm that `command` will use, and those in the `extra` files.
pub fn library(command: &[OsString], extra: &[PathBuf]) -> Result<Library> {
    let mut library = Library::default();
    if let Some(given) = variable(METRICS_PATH) {
        let file = Some(given.clone())
            .filter(|path| path.is_file())
            .or_else(|| file_in(&given));
        library.install(&file.with_context(|| {
            format!(
                "{METRICS_PATH} is {}, which has no {}; correct or unset it",
                given.display(),
                FILE_NAMES[0]
            )
        })?)?;
    } else if let Some(file) = roots(command)
        .iter()
        .find_map(|root| file_in(&root.join(SHARED_FOLDER)))
        && let Err(error) = library.install(&file)
    {
        log::warn!("{error:#}. The built-in counters are used in place of that file's.");
    }
    extra.iter().try_for_each(|file| library.add_extra(file))?;
    Ok(library)
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name)
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
}

fn file_in(folder: &Path) -> Option<PathBuf> {
    FILE_NAMES
        .iter()
        .map(|name| folder.join(name))
        .find(|file| file.is_file())
}

/// Libraries are in a root's `lib`, or in a folder below that.
fn roots(command: &[OsString]) -> Vec<PathBuf> {
    let command = with_program_found(command);
    let runtime = runtime(&rocm_paths::folders(&command)).and_then(|file| file.canonicalize().ok());
    let beside = runtime
        .iter()
        .flat_map(|file| file.ancestors().skip(2).take(2))
        .map(PathBuf::from);
    let mut roots = Vec::from_iter(variable("ROCM_PATH"));
    // Python's packages load the ROCm beside them, whatever else is installed.
    let program = command.first().map(Path::new);
    if program.and_then(rocm_library_of).is_some() {
        roots.extend(beside.chain(pip::roots(&command)));
    } else {
        roots.extend(pip::roots(&command).into_iter().chain(beside));
    }
    roots.push("/opt/rocm".into());
    roots
}

fn runtime(folders: &[PathBuf]) -> Option<PathBuf> {
    folders
        .iter()
        .map(|folder| folder.join(rocm_paths::NAME))
        .find(|file| file.is_file())
}

/// The runtime for gpu-trace's own workload: the one that the environment names, else the system's, else Python's.
pub fn own_runtime() -> Option<PathBuf> {
    let mut folders = Vec::from_iter(variable("ROCM_PATH").map(|root| root.join("lib")));
    folders.extend(rocm_paths::folders(&[env::current_exe().ok()?.into()]));
    folders.extend(variable("CONDA_PREFIX").map(|root| root.join("lib")));
    folders.extend(pip::roots(&[]).iter().map(|root| root.join("lib")));
    runtime(&folders).or_else(pip::runtime_of_pytorch)
}

/// The names under which the library for counting may be loaded with `runtime`.
pub fn aqlprofile_names(runtime: &Path) -> Vec<PathBuf> {
    let names = ["", ".1"].map(|end| PathBuf::from(format!("{AQLPROFILE}{end}")));
    let beside = names.iter().map(|name| runtime.with_file_name(name));
    beside.chain(names.clone()).collect()
}

fn with_program_found(command: &[OsString]) -> Vec<OsString> {
    let mut command = command.to_vec();
    if let Some(program) = command
        .first_mut()
        .filter(|program| !program.as_encoded_bytes().contains(&b'/'))
    {
        let path = env::var_os("PATH").unwrap_or_default();
        let found = env::split_paths(&path)
            .map(|folder| folder.join(&*program))
            .find(|file| file.is_file());
        *program = found.unwrap_or_default().into();
    }
    command
}

/// Fails only if the program itself is linked with ROCm, and the library is nowhere that it could be found. A script
/// or a launcher may yet pick another ROCm, so there it is left to the agent to say.
pub fn require_aqlprofile(command: &[OsString]) -> Result<()> {
    let command = with_program_found(&command[..command.len().min(1)]);
    let Some(needed) = command
        .first()
        .and_then(|program| rocm_library_of(program.as_ref()))
    else {
        return Ok(());
    };
    let mut folders = rocm_paths::folders(&command);
    let Some(library) = folders
        .iter()
        .map(|folder| folder.join(&needed))
        .find(|file| file.is_file())
    else {
        return Ok(());
    };
    folders.extend(rocm_paths::own_folders(&library).unwrap_or_default());
    folders.extend(variable("ROCM_PATH").map(|root| root.join("lib")));
    let Some(runtime) = runtime(&folders) else {
        return Ok(());
    };
    folders.extend(
        runtime
            .canonicalize()
            .ok()
            .and_then(|file| Some(file.parent()?.to_owned())),
    );
    folders.extend(rocm_paths::own_folders(&runtime).unwrap_or_default());

    let has_it = |folder: &PathBuf| {
        ["", ".1"]
            .iter()
            .any(|end| folder.join(format!("{AQLPROFILE}{end}")).is_file())
    };
    let cache = fs::read("/etc/ld.so.cache").unwrap_or_default();
    let preloads =
        env::var_os("LD_PRELOAD").is_some_and(|list| list.to_string_lossy().contains("libhsa"));
    if folders.iter().any(has_it)
        || String::from_utf8_lossy(&cache).contains(AQLPROFILE)
        || preloads
    {
        return Ok(());
    }
    bail!(
        "counters need {AQLPROFILE}, which the ROCm of {} does not have. Install it (AMD's package is \
         hsa-amd-aqlprofile), add its folder to LD_LIBRARY_PATH, or record without --pmc",
        runtime.display()
    )
}

fn rocm_library_of(program: &Path) -> Option<String> {
    let cache = ReadCache::new(program.is_file().then(|| File::open(program).ok())??);
    let elf = ElfFile64::<LittleEndian, _>::parse(&cache).ok()?;
    let table = elf.elf_dynamic_table().ok()?;
    let needed = table
        .iter()
        .filter(|entry| entry.tag == DT_NEEDED)
        .filter_map(|entry| table.string(entry).ok());
    let mut names = needed.map(|name| String::from_utf8_lossy(name).into_owned());
    names.find(|name| name.starts_with("libamdhip64.so") || name.starts_with("libhsa-runtime64.so"))
}
