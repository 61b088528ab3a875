//! Builds the agent, for `gpu-trace` to carry. Stable Cargo cannot depend on another crate's library file.

use std::{env, path::PathBuf, process::Command};

fn main() {
    for input in ["agent", "common", "Cargo.lock", "Cargo.toml"] {
        println!("cargo::rerun-if-changed=../{input}");
    }
    let variable = |name| env::var_os(name).unwrap_or_else(|| panic!("cargo sets {name}"));
    let (folder, target) = (PathBuf::from(variable("OUT_DIR")), variable("TARGET"));
    let status = Command::new(variable("CARGO"))
        .args(["build", "--package=gpu-trace-agent", "--profile=agent", "--target"])
        .arg(&target)
        // The outer cargo has locked its own folders.
        .env("CARGO_TARGET_DIR", &folder)
        .env("CARGO_BUILD_BUILD_DIR", &folder)
        // Clippy checks the agent as a member of the workspace.
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status();
    assert!(status.is_ok_and(|status| status.success()), "cannot build the agent");
    println!("cargo::rustc-env=AGENT_LIBRARY={}", folder.join(target).join("agent/libgpu_trace_agent.so").display());
}
