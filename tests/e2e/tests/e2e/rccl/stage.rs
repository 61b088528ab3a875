//! Starts the ranks of a scenario, and waits until they hang.

use gpu_trace_e2e::dump_stage::{Answer, HungJob};
use gpu_trace_e2e::rccl::Ranks;
use gpu_trace_e2e::{Command, TestEnv};
use serde_json::Value;

use crate::watch::{Watcher, watch};

pub const WINDOW: [&str; 2] = ["--window", "1s"];

/// `words` are variables, and then a scenario.
pub fn command<'a>(env: &'a TestEnv, ranks: Ranks, words: &str) -> Command<'a> {
    let mut words: Vec<_> = words.split(' ').collect();
    let scenario = words.pop().unwrap();
    let variables: Vec<_> = words.iter().map(AsRef::as_ref).collect();
    ranks.job(env, &variables, scenario)
}

/// Its pids are in the order of the ranks.
pub fn staged<'a>(env: &'a TestEnv, ranks: Ranks, command: Command) -> HungJob<'a> {
    let mut stage = HungJob::of(env, command, ranks.count());
    stage.pids = ranks.pids(&stage.job);
    stage
}

pub fn start<'a>(env: &'a TestEnv, ranks: usize, words: &str) -> HungJob<'a> {
    let ranks = Ranks::on_one_node(ranks);
    staged(env, ranks, command(env, ranks, words))
}

/// A rank is ready before its kernel has exchanged all that it can, so the job may not stand still yet. Or RCCL is still
/// clearing its buffers, with a kernel of the runtime's that takes the simulator long.
pub fn once_stuck(stage: &HungJob) -> Answer {
    let is_stuck = |answer: &Answer| {
        let findings = answer.json["findings"].to_string();
        // A busy simulator may not even have begun that kernel.
        let is_clearing = findings.contains("fillBufferAligned has not")
            || findings.contains("(not being fetched)");
        answer.run.code == 1 && !is_clearing
    };
    stage
        .job
        .wait_for("a finding", || Some(stage.dump(&WINDOW)).filter(is_stuck))
}

pub fn watcher<'a>(stage: &HungJob<'a>, stall: &str) -> Watcher<'a> {
    let options = format!("--json --metrics 0 --stall {stall}");
    Watcher::start(stage.env, watch(stage.env, stage.job.pid(), &options))
}

#[track_caller]
pub fn assert_suspects(stage: &HungJob, finding: &Value, ranks: &[usize]) {
    let mut found: Vec<u32> = serde_json::from_value(finding["suspect_pids"].clone()).unwrap();
    found.sort_by_key(|pid| stage.pids.iter().position(|it| it == pid));
    let expected: Vec<_> = ranks.iter().map(|&rank| stage.pids[rank]).collect();
    assert_eq!(found, expected, "{finding:#}");
}
