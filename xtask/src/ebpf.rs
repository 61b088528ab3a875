//! Builds the committed BPF object, to the same bytes on every machine.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use xtask::places;

use crate::setup::bpf_tools;
use crate::shell::{self, Run};

const TARGET: &str = "bpfel-unknown-none";
const OBJECT: &str = "ebpf/gpu-trace.bpf.o";
/// Set when cargo runs this program as its rustc wrapper.
pub const WRAPPER_VARIABLE: &str = "XTASK_WRAPS_RUSTC";

pub fn rebuild() -> Result<()> {
    let object = build()?;
    let path = places::checkout().join(OBJECT);
    // An untouched file spares the collector a rebuild.
    if fs::read(&path).is_ok_and(|committed| committed == object) {
        return Ok(());
    }
    fs::write(&path, object).with_context(|| format!("cannot write {OBJECT}"))
}

pub fn check() -> Result<()> {
    shell::cargo()
        .current_dir(places::checkout().join("ebpf"))
        .args(["fetch", "--locked"])
        .run()?;
    let object = build()?;
    let fresh =
        fs::read(places::checkout().join(OBJECT)).is_ok_and(|committed| committed == object);
    ensure!(
        fresh,
        "{OBJECT} is stale; run `cargo xtask ebpf` and commit the result"
    );
    Ok(())
}

fn build() -> Result<Vec<u8>> {
    bpf_tools::check_rustc()?;
    let linker = bpf_tools::linker()?;
    let _lock = shell::lock(&target_folder().join("lock"))?;
    cargo("build")?
        .env("CARGO_TARGET_BPFEL_UNKNOWN_NONE_LINKER", linker)
        .run()?;

    // DWARF goes, BTF stays.
    let libraries = PathBuf::from(Command::new("rustc").arg("--print=target-libdir").read()?);
    let stripped = target_folder().join("stripped.o");
    Command::new(libraries.with_file_name("bin").join("rust-objcopy"))
        .arg("--strip-debug")
        .arg(target_folder().join(TARGET).join("release/gpu-trace-ebpf"))
        .arg(&stripped)
        .run()?;
    Ok(fs::read(stripped)?)
}

fn target_folder() -> PathBuf {
    places::target().join("ebpf")
}

/// A cargo command for the BPF crate and target.
pub fn cargo(subcommand: &str) -> Result<Command> {
    let library = bpf_tools::rust_library()?;
    let folder = places::checkout().join("ebpf");
    // Version 3 of the instruction set has the atomics that return a value.
    let mut flags = [
        r#"--cfg=bpf_target_arch="x86_64""#,
        "-Ctarget-cpu=v3",
        "-Cdebuginfo=2",
        "-Clink-arg=--btf",
    ]
    .map(String::from)
    .to_vec();
    // Otherwise a structure is zeroed by a call, one byte at a time.
    flags.push("-Clink-arg=--disable-expand-memcpy-in-order".into());

    // BTF names source files. The last matching prefix wins.
    let mut remap =
        |from: &Path, to: &str| flags.push(format!("--remap-path-prefix={}={to}", from.display()));
    remap(places::checkout(), "");
    remap(&library, "library");
    shell::cargo().current_dir(&folder).arg("fetch").run()?;
    for registry in unpacked_registries()? {
        remap(&registry, "crates");
    }

    let mut cargo = shell::cargo();
    cargo
        .current_dir(folder)
        .args([
            subcommand,
            "--release",
            "--target",
            TARGET,
            "-Zbuild-std=core",
        ])
        .env("CARGO_TARGET_DIR", target_folder())
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        // `.ci/run` sets it, and the object must not change with it.
        .env_remove("CARGO_PROFILE_RELEASE_OPT_LEVEL")
        // An incremental build gives other code, which the verifier refuses.
        .env("CARGO_INCREMENTAL", "0")
        .env("RUSTC_BOOTSTRAP", "1")
        .env("RUSTC_WRAPPER", env::current_exe()?)
        .env(WRAPPER_VARIABLE, "1")
        // Cargo's only way to find the library outside the toolchain.
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", library);
    Ok(cargo)
}

/// The folders of downloaded crates, whose names depend on the configured registry.
fn unpacked_registries() -> Result<Vec<PathBuf>> {
    let home =
        env::var_os("CARGO_HOME").context("CARGO_HOME is not set; run this as `cargo xtask`")?;
    let entries = fs::read_dir(Path::new(&home).join("registry/src"))?;
    let mut registries = entries
        .map(|entry| Ok(entry?.path()))
        .collect::<Result<Vec<_>>>()?;
    registries.sort();
    Ok(registries)
}

/// Runs rustc with a fixed `-C metadata`. Cargo hashes absolute paths into it, and it ends up in symbol names.
pub fn wrap_rustc() -> anyhow::Error {
    let mut arguments: Vec<OsString> = env::args_os().skip(1).collect();
    if arguments.iter().any(|argument| argument == TARGET)
        && let Some(metadata) = arguments
            .iter_mut()
            .find(|argument| argument.as_encoded_bytes().starts_with(b"metadata="))
    {
        *metadata = format!(
            "metadata={}",
            env::var("CARGO_PKG_VERSION").unwrap_or_default()
        )
        .into();
    }
    Command::new(&arguments[0])
        .args(&arguments[1..])
        .exec()
        .into()
}
