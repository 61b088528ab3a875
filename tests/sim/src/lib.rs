//! Stands in for the amdgpu driver and the silicon, so that the real ROCm runtimes run without a GPU.
//!
//! `host` makes the namespace and keeps the processes, `fuse` brings their system calls to `driver`, `engine` reads
//! their queues, [`isa`] runs their kernels, and `profile` counts and samples those.

mod driver;
mod engine;
mod fuse;
mod gpu;
mod host;
mod inject;
pub mod isa;
mod layout;
mod memory;
mod options;
mod profile;
mod server;
mod truth;

use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, ExitStatus};

use anyhow::Result;

use crate::driver::Driver;
use crate::fuse::Node;
use crate::gpu::Gpu;
use crate::host::keeper::Keeper;
use crate::host::namespace;
pub use crate::host::process::exit_as;
pub use crate::options::Options;
use crate::truth::Truth;

/// The exit status when the simulator fails, and not the command.
pub const EXIT_FATAL: u8 = 125;

/// Runs the command to its end, and leaves none of its processes. This forks, so there must be no other thread.
pub fn run(options: &Options) -> Result<ExitStatus> {
    let result = simulate(options);
    host::process::kill_descendants();
    result
}

fn simulate(options: &Options) -> Result<ExitStatus> {
    let Options {
        arch: chip,
        partitions,
        memory: vram_bytes,
        ..
    } = *options;
    let gpus: Vec<_> = (0..options.gpus)
        .map(|index| Gpu {
            index,
            chip,
            partitions,
            vram_bytes,
        })
        .collect();
    let truth = Truth::create(options.truth.as_deref())?;
    namespace::enter()?;
    // Before the umask changes, and before FUSE is opened: a client's call fails only once every copy of that
    // descriptor is closed.
    let mut keeper = Keeper::fork(command(&options.command))?;
    namespace::populate(&gpus)?;

    let kfd = Node::mount(Path::new(namespace::KFD_NODE))?;
    // libdrm maps every GPU's memory through the first node, so all are one file.
    let first_render_node = namespace::render_node(gpus[0]);
    let render = Node::mount(&first_render_node)?;
    gpus[1..]
        .iter()
        .try_for_each(|&gpu| namespace::bind(&first_render_node, &namespace::render_node(gpu)))?;

    let mut driver = Driver::new(options, &gpus, truth, kfd, render)?;
    keeper.start_command();
    host::process::wake_promptly();
    server::serve(&mut driver, &mut keeper)
}

fn command(words: &[OsString]) -> Command {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    // Puts rings and signals in memory that the simulator can map, and so change atomically.
    const USERPTR: &str = "HSA_USERPTR_FOR_PAGED_MEM";
    if env::var_os(USERPTR).is_none() {
        command.env(USERPTR, "0");
    }
    let mut path = OsString::from(format!("{}:", namespace::TOOLS));
    path.push(env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into()));
    command.env("PATH", path);
    command
}
