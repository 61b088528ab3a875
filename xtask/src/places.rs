//! Where sources, build products and installed tools are.

use std::env;
use std::path::{Path, PathBuf};

/// The root of the checkout.
pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("xtask is a folder of the checkout")
}

/// Cargo's target folder.
pub fn target() -> PathBuf {
    checkout().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// The folder that holds whatever set-up installs outside the system's package manager.
pub fn cache() -> PathBuf {
    checkout().join(env::var_os("GPU_TRACE_CACHE").unwrap_or("/var/cache/gpu-trace".into()))
}

/// Whether the installation of a part of the cache ran to its end.
pub fn is_installed(part: &str) -> bool {
    cache().join(part).exists() && receipt(part).exists()
}

/// The file that an installation writes last. It says what was installed.
pub fn receipt(part: &str) -> PathBuf {
    cache().join(format!("{part}.installed"))
}

/// Looks a program up as a shell would.
pub fn on_path(program: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?)
        .map(|folder| folder.join(program))
        .find(|path| path.is_file())
}

/// The optimized build of one of the workspace's programs.
pub fn program(name: &str) -> PathBuf {
    target().join("release").join(name)
}

/// Cargo settings with which our own crates compile quickly.
pub fn unoptimized() -> PathBuf {
    checkout().join(".cargo/unoptimized.toml")
}
