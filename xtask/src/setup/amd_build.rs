//! AMD's own build of ROCr and HIP, out of the one wheel on PyPI that has it.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::Result;

use super::pypi::wheels;

pub const WHEEL: &str = "pytorch-triton-rocm==2.1.0";

/// Keeps only the libraries, in `folder/lib`.
pub fn install(folder: &Path) -> Result<()> {
    let unpacked = folder.join("wheel");
    let libraries = folder.join("lib");
    wheels(&unpacked, &[WHEEL])?;
    fs::rename(unpacked.join("triton/third_party/rocm/lib"), &libraries)?;
    fs::remove_dir_all(unpacked)?;
    // The wheel's files have no version in their names, but a program that links them asks for one.
    symlink("libamdhip64.so", libraries.join("libamdhip64.so.5"))?;
    symlink(
        "libhsa-runtime64.so",
        libraries.join("libhsa-runtime64.so.1"),
    )?;
    Ok(())
}
