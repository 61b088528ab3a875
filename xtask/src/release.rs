//! The ROCm releases that the tests run on.

use std::fmt;
use std::path::{Path, PathBuf};

use crate::places;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Release {
    /// 7.2, from Debian experimental, in a root of its own.
    Rocm7,
    /// 5.2.3, Debian 12's own.
    Rocm5,
    /// 6.3.3, from conda-forge. It has no compiler, so its programs are those of 5.2.3, linked anew.
    Rocm6,
    /// 5.4 as AMD built it, from a wheel of PyTorch's. Its programs are also those of 5.2.3.
    AmdBuild,
    /// Whichever the machine has, for its own GPU.
    Hardware,
}

impl Release {
    /// The releases that run on gpu-sim.
    pub const ALL: [Self; 4] = [Self::Rocm7, Self::Rocm5, Self::Rocm6, Self::AmdBuild];
    /// The two that every feature is tested on.
    pub const BOTH: [Self; 2] = [Self::Rocm7, Self::Rocm5];

    pub fn name(self) -> &'static str {
        match self {
            Self::Rocm7 => "7.2",
            Self::Rocm5 => "5.2.3",
            Self::Rocm6 => "6.3.3",
            Self::AmdBuild => "5.4",
            Self::Hardware => "hardware",
        }
    }

    /// The release whose compiler and headers build its programs.
    pub fn compiler(self) -> Self {
        match self {
            Self::Rocm6 | Self::AmdBuild => Self::Rocm5,
            _ => self,
        }
    }

    /// The part of the cache that holds it, unless it is the system's.
    pub fn cache_part(self) -> Option<&'static str> {
        match self {
            Self::Rocm7 => Some("rocm-7.2"),
            Self::Rocm6 => Some("rocm-6.3"),
            Self::AmdBuild => Some("rocm-5.4"),
            Self::Rocm5 | Self::Hardware => None,
        }
    }

    /// The folder that it is installed under.
    pub fn root(self) -> PathBuf {
        self.cache_part()
            .map_or("/".into(), |part| places::cache().join(part))
    }

    /// The folder of its libraries.
    pub fn libraries(self) -> PathBuf {
        match self {
            Self::Rocm7 | Self::Rocm5 => self.root().join("usr/lib/x86_64-linux-gnu"),
            Self::Rocm6 | Self::AmdBuild => self.root().join("lib"),
            Self::Hardware => local_rocm().join("lib"),
        }
    }

    pub fn is_installed(self) -> bool {
        let is_cached = self.cache_part().is_some_and(places::is_installed);
        match self {
            Self::Rocm7 => is_cached,
            Self::Rocm5 => {
                // Debian 13 and Ubuntu 24.04 have 5.7, under the same shorter names.
                self.libraries().join("libamdhip64.so.5.2.21153").exists()
                    && Path::new("/usr/bin/hipcc").exists()
            }
            Self::Rocm6 | Self::AmdBuild => is_cached && Self::Rocm5.is_installed(),
            Self::Hardware => local_rocm().join("bin/hipcc").exists(),
        }
    }

    /// The folder of the test programs that are built for it.
    pub fn apps(self) -> PathBuf {
        places::target().join("apps").join(self.name())
    }
}

impl fmt::Display for Release {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.name())
    }
}

/// The prefix of the machine's own ROCm.
pub fn local_rocm() -> PathBuf {
    let of_hipcc = || {
        Some(
            places::on_path("hipcc")?
                .canonicalize()
                .ok()?
                .parent()?
                .parent()?
                .to_owned(),
        )
    };
    std::env::var_os("ROCM_PATH")
        .map(PathBuf::from)
        .or_else(of_hipcc)
        .unwrap_or("/opt/rocm".into())
}

/// Why there is no GPU to test on, if there is none.
pub fn require_gpu() -> Result<(), &'static str> {
    if !Path::new("/dev/kfd").exists() {
        return Err(
            "--hardware needs an AMD GPU, and there is no /dev/kfd; leave the flag out to test on gpu-sim",
        );
    }
    if !Release::Hardware.is_installed() {
        return Err("--hardware needs ROCm's hipcc; put it on PATH or set ROCM_PATH");
    }
    Ok(())
}
