//! Finds a ROCm that pip has installed, without running Python.

use std::{
    env,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
};

use super::{variable, with_program_found};

/// The package that has the runtime and the profiler's files, laid out like `/opt/rocm`.
const CORE_PACKAGE: &str = "_rocm_sdk_core";

/// The roots of the ROCms that `command` may import, likeliest first.
pub fn roots(command: &[OsString]) -> Vec<PathBuf> {
    package_folders(command)
        .iter()
        .flat_map(|folder| entries(folder, CORE_PACKAGE))
        .collect()
}

/// PyTorch's own wheels carry a runtime, and no other part of a ROCm's layout.
pub fn runtime_of_pytorch() -> Option<PathBuf> {
    package_folders(&[])
        .iter()
        .map(|folder| folder.join("torch/lib/libhsa-runtime64.so"))
        .find(|file| file.is_file())
}

fn package_folders(command: &[OsString]) -> Vec<PathBuf> {
    let mut folders = Vec::new();
    if let Some(list) = variable("PYTHONPATH") {
        folders.extend(env::split_paths(&list));
    }
    for prefix in prefixes(command) {
        for library in ["lib", "lib64", "local/lib"] {
            for version in entries(&prefix.join(library), "python3") {
                folders.extend(["site-packages", "dist-packages"].map(|it| version.join(it)));
            }
        }
    }
    folders
}

/// The environments that the command's programs belong to, and then those that a script would get.
fn prefixes(command: &[OsString]) -> Vec<PathBuf> {
    // A link is not followed, as a virtual environment's interpreter is one to the system's.
    let prefix_of = |program: &OsString| {
        let folder = Path::new(program).parent()?;
        Some(folder.parent().filter(|_| folder.ends_with("bin"))?.into())
    };
    let on_path = with_program_found(&["python3".into()]);
    let mut prefixes: Vec<_> = command.iter().filter_map(prefix_of).collect();
    prefixes.extend(variable("VIRTUAL_ENV"));
    prefixes.extend(variable("CONDA_PREFIX"));
    prefixes.extend(on_path.iter().filter_map(prefix_of));
    prefixes.extend(variable("HOME").map(|home| home.join(".local")));
    prefixes
}

/// What `folder` has whose name begins with `start`, in order.
fn entries(folder: &Path, start: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = all
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(start))
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    paths
}
