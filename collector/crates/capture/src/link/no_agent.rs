//! Finds out why one of a command's processes would go without the agent that the command was given.

use std::{
    io::{ErrorKind, Read},
    path::Path,
};

use anyhow::Result;
use gpu_trace_common::link::SOCKET_VARIABLE;
use gpu_trace_process::outside::ProcessHandle;

use super::library::{LIBRARY_NAME, TOOLS_VARIABLE};

/// This is the reason that a process has no agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoAgent {
    NotListed,
    OutOfSight,
    NoSocket,
    Privileged,
    Closed,
    NotLoaded,
}

impl NoAgent {
    /// Returns the likeliest reason. It is asked for early, while the process can be read and its agent may yet call.
    pub fn of(target: &ProcessHandle) -> Result<Self> {
        let variables = target.read("environ")?;
        let value_of = |name: &str| {
            variables
                .split('\0')
                .find_map(|variable| variable.strip_prefix(name)?.strip_prefix('='))
        };
        // A program that sets its title has written over its variables, and then has none that look like one.
        if variables.is_empty() || variables.contains('=') {
            let mut tools = value_of(TOOLS_VARIABLE).unwrap_or_default().split(' ');
            let Some(library) = tools.find(|tool| tool.ends_with(LIBRARY_NAME)) else {
                // The variables of a process that is ending read as empty too.
                anyhow::ensure!(!target.read("cmdline")?.is_empty(), "it has ended");
                return Ok(Self::NotListed);
            };
            let opened = target.open_file(Path::new(library));
            if opened.is_err_and(|error| error.kind() == ErrorKind::NotFound) {
                return Ok(Self::OutOfSight);
            }
            if value_of(SOCKET_VARIABLE).is_none() {
                return Ok(Self::NoSocket);
            }
        }
        Ok(if is_privileged(target)? {
            Self::Privileged
        } else {
            Self::NotLoaded
        })
    }

    /// Whether no agent can come, whatever the runtime's release.
    pub fn is_certain(self) -> bool {
        matches!(self, Self::NotListed | Self::OutOfSight)
    }

    pub fn text(self) -> &'static str {
        match self {
            Self::NotListed => {
                "it was started without our entry in HSA_TOOLS_LIB, as in a clean environment; pass the variables on, \
                 and add other tools after \"$HSA_TOOLS_LIB \""
            }
            Self::OutOfSight => {
                "it cannot see the agent's folder, as under a private /tmp; share that folder, or run gpu-trace inside"
            }
            Self::NoSocket => "it was started without GPU_TRACE_SOCKET; pass that variable on",
            Self::Privileged => {
                "it is set-uid or has file capabilities, so its runtime ignores HSA_TOOLS_LIB; attach to it as root"
            }
            Self::Closed => {
                "it did not load the agent, and we may not look into it, as when it is set-uid or has file \
                 capabilities; attach to it as root"
            }
            Self::NotLoaded => {
                "it did not load the agent. It may have changed HSA_TOOLS_LIB after it started, or it uses the GPU \
                 without the HSA runtime; try attaching to it with `record -p`"
            }
        }
    }
}

fn is_privileged(target: &ProcessHandle) -> Result<bool> {
    let mut vector = Vec::new();
    target
        .process()
        .open_relative("auxv")?
        .read_to_end(&mut vector)?;
    let words: Vec<_> = vector
        .as_chunks()
        .0
        .iter()
        .copied()
        .map(u64::from_ne_bytes)
        .collect();
    Ok(words.as_chunks().0.contains(&[libc::AT_SECURE, 1]))
}
