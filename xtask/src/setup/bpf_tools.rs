//! What rebuilding the BPF object takes. Its bytes depend on each tool's version, so all are pinned.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use xtask::places;

use super::cache::cached;
use super::fetch::{Fetch, conda};
use crate::shell::{Run, cargo};

const RUSTC: &str = "1.95.0";
/// Links with rustc's own LLVM, where newer versions want one installed.
const BPF_LINKER: &str = "0.10.3";

pub fn check_rustc() -> Result<()> {
    let found = Command::new("rustc").arg("--version").read()?;
    ensure!(
        found.split(' ').nth(1) == Some(RUSTC),
        "the BPF object is reproducible only with rustc {RUSTC}, and this is {found}; \
         run `rustup toolchain install {RUSTC}`, then `cargo +{RUSTC} xtask ebpf`"
    );
    Ok(())
}

pub fn linker() -> Result<PathBuf> {
    let folder = cached(
        "bpf-linker",
        &format!("bpf-linker {BPF_LINKER}"),
        |folder| {
            cargo()
                .args([
                    "install",
                    "bpf-linker",
                    "--locked",
                    "--debug",
                    "--version",
                    BPF_LINKER,
                    "--root",
                ])
                .arg(folder)
                .fetch()
        },
    )?;
    Ok(folder.join("bin/bpf-linker"))
}

/// The source of the standard library: the BPF target comes with no compiled `core`.
pub fn rust_library() -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let component = Path::new(&Command::new("rustc").arg("--print=sysroot").read()?).join(LIBRARY);
    let part = "rust-src";
    if !component.exists() && !places::is_installed(part) {
        eprintln!("Installing rustup's rust-src component");
        if !Command::new("rustup")
            .args(["component", "add", "rust-src"])
            .succeeds()
        {
            eprintln!("rustup could not add it");
        }
    }
    if component.exists() {
        return Ok(component);
    }
    check_rustc()?;
    let package = format!("rust-src={RUSTC}");
    let folder = cached(part, &format!("conda-forge's {package}"), |folder| {
        conda(folder, &["--no-deps", &package])
    });
    Ok(folder
        .context("no source of the standard library; run `rustup component add rust-src`")?
        .join(LIBRARY))
}
