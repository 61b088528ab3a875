//! Runs a job, and gets the product's answer about it.

use std::fs;
use std::time::Duration;

use gpu_trace_e2e::dump_stage::{HungJob, has_thread_in_write};
use gpu_trace_e2e::{Child, Command, Recording, TestEnv};
use serde::Deserialize;
use serde_json::json;

use super::job::Job;
use super::programs::{Blame, Until};

/// The same for every job. What is healthy moves several times in it, even on a busy machine.
const WINDOW: &str = "1s";
const DEADLINE: Duration = Duration::from_secs(90);

/// Holds what the product said, and the pids that the plan's guilty processes turned out to have.
pub struct Outcome {
    pub is_unknown: bool,
    pub findings: Vec<Finding>,
    pub guilty_pids: Vec<u32>,
    /// The commands and their output, for the reader of a failure.
    pub transcript: String,
}

/// Holds the parts of a finding that are judged.
#[derive(Deserialize)]
pub struct Finding {
    pub kind: String,
    pub alternatives: Vec<String>,
    pub suspect_pids: Vec<u32>,
    pub kernels: Vec<String>,
    pub chain: Vec<Link>,
}

/// Holds what the page says under one line of a chain.
#[derive(Deserialize)]
pub struct Link {
    #[serde(default)]
    pub details: Vec<String>,
}

pub fn dump(job: &Job, env: &TestEnv) -> Outcome {
    let command = match job.has_more_tracing {
        true => record_command(env, &["--no-ebpf"]),
        false => env.on_device("env"),
    };
    let stage = HungJob::of(env, with_job(command, job, env), job.ranks.len());
    let stage = in_final_state(stage, job, env);
    let answer = stage.dump(&["--window", WINDOW, "-o", "dump.json"]);
    Outcome {
        is_unknown: answer.json["status"] == "unknown",
        findings: serde_json::from_value(answer.json["findings"].clone()).unwrap(),
        guilty_pids: guilty_pids(job, env, &stage.job),
        transcript: format!(
            "{}{:#}\n{}",
            stage.job, answer.json["findings"], answer.json["notes"]
        ),
    }
}

pub fn record(job: &Job, env: &TestEnv) -> Outcome {
    let options: &[&str] = match job.has_more_tracing {
        true => &[],
        false => &["--no-ebpf"],
    };
    let child = with_job(record_command(env, options), job, env).spawn();
    let run = child.wait().success();
    if job.is_healthy() {
        assert_eq!(run.stdout.matches("OK\n").count(), job.ranks.len(), "{run}");
    }
    let mut findings = Vec::new();
    // A recording has each finding under the process that it blames.
    for stored in Recording::open(env.path("trace.db")).findings() {
        let kernels = stored.extdata.get("kernels").cloned();
        findings.push(Finding {
            kind: stored.kind,
            alternatives: Vec::new(),
            suspect_pids: vec![stored.pid],
            kernels: serde_json::from_value(kernels.unwrap_or(json!([]))).unwrap(),
            chain: Vec::new(),
        });
    }
    Outcome {
        is_unknown: false,
        findings,
        guilty_pids: guilty_pids(job, env, &child),
        transcript: run.to_string(),
    }
}

fn record_command<'a>(env: &'a TestEnv, options: &[&str]) -> Command<'a> {
    env.on_device(env.gpu_trace())
        .args(["record", "-o", "trace.db"])
        .args(options)
        .arg("--")
}

/// Adds a shell that starts the ranks as a launcher would.
fn with_job<'a>(command: Command<'a>, job: &Job, env: &TestEnv) -> Command<'a> {
    let mut script = String::new();
    for (number, rank) in job.ranks.iter().enumerate() {
        if job.ranks.len() > 1 {
            // The shell's pid keeps the jobs of runs apart that go on at the same time.
            let [own, size, id] = job.launcher;
            script += &format!("{own}={number} {size}={} {id}=$$ ", job.ranks.len());
        }
        if let Some(gpu) = rank.visible_gpu {
            script += &format!("ROCR_VISIBLE_DEVICES={gpu} ");
        }
        let (app, arguments) = rank.line.split_once(' ').unwrap_or((&rank.line, ""));
        let app = env.app(app);
        script += &format!("'{}' {arguments} & echo $! > pid{number}\n", app.display());
    }
    let mut command = command
        .args(["sh", "-c", &(script + "wait")])
        .sim(["--arch", job.arch, "--read-index", job.read_index])
        .sim(["--gpus", &job.gpus.to_string()])
        .sim(&job.sim)
        .deadline(DEADLINE);
    if job.program.line.contains("printf") {
        command = command.with_host_atomics();
    }
    if job.program.kind == "doorbell_over_advance" {
        command = command.expects_violation();
    }
    command
}

fn in_final_state<'a>(stage: HungJob<'a>, job: &Job, env: &TestEnv) -> HungJob<'a> {
    let child = &stage.job;
    let is_guilty_one = |test: fn(Option<String>) -> bool| {
        let status = |pid: &u32| fs::read_to_string(format!("/proc/{pid}/status")).ok();
        guilty_pids(job, env, child).iter().map(status).any(test)
    };
    match job.program.until {
        Until::Ready => {}
        Until::Device(what, times) => return stage.reached(what, times),
        Until::Stopped => child.wait_until("a stop", || {
            is_guilty_one(|status| status.is_some_and(|it| it.contains("State:\tT")))
        }),
        Until::Ended => child.wait_until("an end", || is_guilty_one(|status| status.is_none())),
        Until::Write => {
            let pid = pid_of(job.subject, env, child);
            child.wait_until("a write to block", || has_thread_in_write(pid));
        }
    }
    stage
}

fn pid_of(rank: usize, env: &TestEnv, child: &Child) -> u32 {
    child.wait_for("the pid of a rank", || {
        let text = fs::read_to_string(env.path(format!("pid{rank}"))).ok()?;
        text.strip_suffix('\n')?.parse().ok()
    })
}

fn guilty_pids(job: &Job, env: &TestEnv, child: &Child) -> Vec<u32> {
    let mut guilty = child.printed_pids("CULPRIT");
    let mut ranks = Vec::new();
    for rank in 0..job.ranks.len() {
        ranks.push(pid_of(rank, env, child));
        if job.is_guilty(rank) {
            guilty.push(ranks[rank]);
        }
    }
    // Only the subject has children.
    if job.program.blame == Blame::Rank {
        let ready = child.printed_pids("READY").into_iter();
        guilty.extend(ready.filter(|pid| !ranks.contains(pid)));
    }
    guilty
}
