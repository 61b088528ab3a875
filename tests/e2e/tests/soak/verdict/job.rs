//! Draws a job around one program, and so knows who and what in it is at fault.

use fastrand::Rng;

use super::programs::{Blame, Peers, Program};
use super::script::{Script, is_named};
use crate::plan::pick;

const SCRIPTED: &str = "soak_job";
const IDLE: &str = "BEFORE WAIT ready idle";
const BUSY: &str = "BEFORE ready repeat BEHIND WAIT nap=10";
const ENDING: &str = "BEFORE BEHIND WAIT";
const WAITING: &str = "BEFORE hang=COLLECTIVE BEHIND";
/// The variables in which launchers give the rank, the number of ranks, and the job.
const LAUNCHERS: [[&str; 3]; 2] = [
    ["RANK", "WORLD_SIZE", "MASTER_PORT"],
    ["SLURM_PROCID", "SLURM_NTASKS", "SLURM_JOB_ID"],
];

/// Holds the plan of one run.
pub struct Job {
    pub program: Program,
    pub ranks: Vec<Rank>,
    /// The position among them of the one that runs the program.
    pub subject: usize,
    pub launcher: [&'static str; 3],
    /// The symbols of the kernels that a finding may name first.
    pub stuck_kernels: Vec<String>,
    pub sim: Vec<String>,
    pub arch: &'static str,
    pub read_index: &'static str,
    pub gpus: usize,
    /// A job that is dumped has the agent in it. One that is recorded always has, and then this adds eBPF.
    pub has_more_tracing: bool,
}

/// Describes one process that the launcher starts.
pub struct Rank {
    /// A test program and its arguments.
    pub line: String,
    /// The only GPU that it sees, unless it sees all and its arguments pick among them.
    pub visible_gpu: Option<usize>,
}

impl Job {
    pub fn draw(program: Program, dice: &mut Rng) -> Self {
        let is_scripted = program.line.starts_with(SCRIPTED);
        let script = Script::draw(dice, is_scripted);
        let do_peers_wait = match program.peers {
            Peers::Waiting => true,
            Peers::Any => dice.bool(),
            Peers::Unaffected | Peers::Ending => false,
        };
        let members = match do_peers_wait {
            true => pick(dice, [2, 2, 3, 4]),
            false if program.is_alone => 1,
            false => pick(dice, [1, 1, 2, 3]),
        };
        // A process that stops or dies would take the work of its other GPUs with it.
        let lives_on = !program.line.ends_with("stop") && !program.line.ends_with("die");
        let is_one_process = is_scripted && do_peers_wait && lives_on && dice.u8(..4) == 0;
        let gpus = match is_one_process {
            true => members,
            false => pick(dice, [1, members, members, 4]),
        };
        let first_gpu = dice.usize(..gpus);
        let sees_all_gpus = is_one_process || dice.bool();
        let subject = dice.usize(..members);

        let mut ranks = Vec::new();
        for member in 0..members {
            let line = if member == subject {
                program.line.to_owned()
            } else if do_peers_wait {
                let ending = if is_one_process {
                    "waiter"
                } else {
                    "ready WAIT"
                };
                format!("{SCRIPTED} {WAITING} {ending}")
            } else if program.peers == Peers::Ending {
                format!("{SCRIPTED} {ENDING}")
            } else {
                format!("{SCRIPTED} {}", pick(dice, [IDLE, BUSY]))
            };
            let line = script.expand(&line, dice);
            let gpu = (first_gpu + member) % gpus;
            ranks.push(match line.strip_prefix(SCRIPTED) {
                Some(steps) if sees_all_gpus => Rank {
                    line: format!("{SCRIPTED} gpu={gpu}{steps}"),
                    visible_gpu: None,
                },
                _ => Rank {
                    line,
                    visible_gpu: Some(gpu),
                },
            });
        }
        if is_one_process {
            ranks = vec![in_one_process(ranks, subject)];
        }

        let mut stuck_kernels = program.kernels.to_vec();
        if do_peers_wait {
            stuck_kernels.push("COLLECTIVE");
        }
        let sim = script.with_names(program.sim);
        Self {
            program,
            subject: if is_one_process { 0 } else { subject },
            ranks,
            launcher: pick(dice, LAUNCHERS),
            stuck_kernels: stuck_kernels
                .iter()
                .map(|it| script.with_names(it))
                .collect(),
            sim: sim.split_whitespace().map(String::from).collect(),
            arch: pick(dice, ["gfx90a", "gfx942"]),
            read_index: pick(dice, ["launch", "completion", "by8"]),
            gpus,
            has_more_tracing: dice.u8(..3) == 0,
        }
    }

    pub fn is_healthy(&self) -> bool {
        self.program.kind.is_empty()
    }

    pub fn is_recorded(&self) -> bool {
        self.program.peers == Peers::Ending
    }

    pub fn has_agent(&self) -> bool {
        self.is_recorded() || self.has_more_tracing
    }

    /// Whether the product's text names a kernel that is at fault, or at which a queue stands.
    pub fn is_stuck(&self, shown: &str) -> bool {
        (self.stuck_kernels.iter()).any(|symbol| is_named(symbol, shown))
    }

    /// Whether the rank at this position is at fault itself.
    pub fn is_guilty(&self, rank: usize) -> bool {
        match self.program.blame {
            Blame::Rank => rank == self.subject,
            Blame::Culprit => false,
            Blame::Minority => rank == self.subject || self.ranks.len() == 2,
        }
    }

    pub fn name(&self) -> String {
        let kind = if self.is_healthy() {
            "healthy"
        } else {
            self.program.kind
        };
        let tool = match (self.is_recorded(), self.has_more_tracing) {
            (true, true) => "record",
            (true, false) => "record-no-ebpf",
            (false, true) => "dump-traced",
            (false, false) => "dump-cold",
        };
        format!(
            "{kind} {tool} ranks{} gpus{} {} {}",
            self.ranks.len(),
            self.gpus,
            self.arch,
            self.read_index
        )
    }
}

/// Joins the steps of all ranks. The subject's come last, as only they do not end.
fn in_one_process(mut ranks: Vec<Rank>, subject: usize) -> Rank {
    ranks.rotate_left(subject + 1);
    let steps: String = ranks.iter().map(|it| &it.line[SCRIPTED.len()..]).collect();
    Rank {
        line: format!("{SCRIPTED}{steps}"),
        visible_gpu: None,
    }
}
