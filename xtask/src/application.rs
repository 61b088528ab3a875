//! The real applications that the tests run on gpu-sim.

use std::fmt;
use std::path::PathBuf;

use crate::places;

/// The part of the cache that has the Python which they share.
pub const PYTHON_PART: &str = "python-3.11";

/// Each is installed in a part of the cache, whose `usr` is laid over that of ROCm 7.2's root.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Application {
    Llama,
    Cupy,
    Triton,
    Jax,
}

impl Application {
    pub const ALL: [Self; 4] = [Self::Llama, Self::Cupy, Self::Triton, Self::Jax];
    /// The others take too long to install.
    pub const IN_CI: [Self; 2] = [Self::Llama, Self::Cupy];

    /// Also the name of its test, and of its part of the cache.
    pub fn name(self) -> &'static str {
        match self {
            Self::Llama => "llama.cpp",
            Self::Cupy => "cupy",
            Self::Triton => "triton",
            Self::Jax => "jax",
        }
    }

    pub fn root(self) -> PathBuf {
        places::cache().join(self.name())
    }

    /// The folder of its Python packages.
    pub fn python_path(self) -> PathBuf {
        self.root().join("python")
    }

    pub fn is_installed(self) -> bool {
        places::is_installed(self.name()) && places::is_installed(PYTHON_PART)
    }
}

impl fmt::Display for Application {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.name())
    }
}

pub fn python() -> PathBuf {
    places::cache().join(PYTHON_PART).join("bin/python")
}
