//! What `cargo xtask dist` builds, and the old C library that it links with.

use std::path::PathBuf;

use crate::places;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// That of RHEL 8 and Debian 10.
pub const GLIBC: &str = "2.28";
pub const CACHE_PART: &str = "glibc-2.28";

pub fn folder() -> PathBuf {
    places::target().join("dist")
}

/// Of the tarball, and of the one folder in it.
pub fn name() -> String {
    format!("gpu-trace-{VERSION}-x86_64-linux")
}

pub fn tarball() -> PathBuf {
    folder().join(name() + ".tar.gz")
}

pub fn deb() -> PathBuf {
    folder().join(format!("gpu-trace_{VERSION}_amd64.deb"))
}

pub fn sysroot() -> PathBuf {
    places::cache()
        .join(CACHE_PART)
        .join("x86_64-conda-linux-gnu/sysroot")
}

/// The last has a libgcc that works with the others.
pub fn library_folders() -> [PathBuf; 3] {
    [
        sysroot().join("lib64"),
        sysroot().join("usr/lib64"),
        places::cache().join(CACHE_PART).join("lib"),
    ]
}
