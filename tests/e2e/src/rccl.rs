//! Starts the ranks of a job on the real RCCL. Tests of it run on ROCm 7.2, on the simulator, and as root.

use std::ffi::OsStr;
use std::time::Duration;

use xtask::addon::RCCL;
use xtask::places;

use crate::{Child, Command, Release, Test, TestEnv, test_env::require};

/// Each rank takes seconds of CPU to start, and those that wait for it spin.
const DEADLINE: Duration = Duration::from_secs(600);

/// The ranks of a job, each with a GPU, in a network namespace of their own.
#[derive(Clone, Copy)]
pub struct Ranks {
    /// RCCL takes these for different machines, and connects them through sockets.
    pub nodes: usize,
    pub per_node: usize,
}

impl Ranks {
    pub fn on_one_node(per_node: usize) -> Self {
        Self { nodes: 1, per_node }
    }

    pub fn count(self) -> usize {
        self.nodes * self.per_node
    }

    /// Each rank runs a scenario of `rccl_job`. `wrapper`, such as `gpu-trace record --`, is around the whole job.
    pub fn job<'a>(self, env: &'a TestEnv, wrapper: &[&OsStr], scenario: &str) -> Command<'a> {
        self.launcher(env, wrapper)
            .arg(env.app("rccl_job"))
            .arg(scenario)
    }

    /// A command that lacks only the program of the ranks.
    pub fn launcher<'a>(self, env: &'a TestEnv, wrapper: &[&OsStr]) -> Command<'a> {
        require(RCCL);
        env.on_device("env")
            .deadline(DEADLINE)
            .sim(["--gpus", &self.count().to_string()])
            .args(wrapper)
            .arg("sh")
            .arg(places::checkout().join("tests/apps/rccl/ranks.sh"))
            .args([self.nodes, self.per_node].map(|count| count.to_string()))
    }

    /// Waits until all have been started, and returns their pids in the order of their ranks.
    pub fn pids(self, job: &Child) -> Vec<u32> {
        job.wait_for("the pids of the ranks", || {
            let pid = |rank| job.printed_pids(&format!("RANK {rank}")).first().copied();
            (0..self.count()).map(pid).collect()
        })
    }
}

impl Test {
    /// Runs where the real RCCL does.
    pub fn with_rccl(&mut self) -> &mut Self {
        self.on([Release::Rocm7]).needs_root().simulator_only()
    }
}
