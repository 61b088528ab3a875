//! Where sources, build products and installed tools are.

use std::env;
use std::path::{Path, PathBuf};

/// The root of the checkout.
pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is a folder of the checkout")
}

/// Cargo's target folder.
pub fn target() -> PathBuf {
    checkout().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// The folder that holds whatever set-up installs outside the system's package manager.
pub fn cache() -> PathBuf {
    checkout().join(env::var_os("GPU_TRACE_CACHE").unwrap_or("/var/cache/gpu-trace".into()))
}

/// A part of the cache, if its installation ran to the end.
pub fn installed(part: &str) -> Option<PathBuf> {
    let folder = cache().join(part);
    folder.join(INSTALLED_MARK).exists().then_some(folder)
}

/// The file that an installation writes last.
pub const INSTALLED_MARK: &str = ".installed";

/// Looks a program up as a shell would.
pub fn on_path(program: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|folder| folder.join(program)).find(|path| path.is_file())
}
