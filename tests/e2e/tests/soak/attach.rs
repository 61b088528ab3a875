//! Attaching and detaching under load, and killing the collector at any moment.

use std::time::{Duration, Instant};
use std::{fs, thread};

use fastrand::Rng;
use gpu_trace_e2e::attach::{assert_free, assert_unbroken, collector, wait_for_rows};
use gpu_trace_e2e::{Child, Recording, Release, Signal, Suite, TestEnv};

use crate::plan::{Plan, pick};
use crate::tally::Tally;

const CYCLES: Tally = Tally("attach");
const KILLS: Tally = Tally("kill");
/// So many of a campaign's runs share one program, and are one test. They come with five kills.
const CYCLES_PER_PROGRAM: u64 = 25;
/// Both check every answer, and end at the first wrong one.
const PROGRAMS: [&str; 2] = ["steady_server 120 5000", "attach_target threads 16"];

pub fn add(suite: &mut Suite, plan: &Plan) {
    for (number, mut dice) in plan
        .runs(1)
        .filter(|(number, _)| number % CYCLES_PER_PROGRAM == 0)
    {
        for (release, program) in Release::BOTH
            .into_iter()
            .flat_map(|release| PROGRAMS.map(|it| (release, it)))
        {
            let seed = dice.u64(..);
            let name = program.split(' ').next().unwrap();
            let cycles = move |env: &TestEnv| cycles(env, program, Rng::with_seed(seed));
            suite
                .add_named(format!("cycles {number:04} {name}"), cycles)
                .on([release])
                .needs_root()
                .simulator_only();
        }
        let seed = dice.u64(..);
        let kills = move |env: &TestEnv| kills(env, Rng::with_seed(seed));
        suite
            .add_named(format!("kills {number:04}"), kills)
            .needs_root()
            .simulator_only();
    }
}

fn start(env: &TestEnv, line: &str, dice: &mut Rng) -> (Child, u32) {
    let (name, arguments) = line.split_once(' ').unwrap();
    let mut program = (env.on_device(env.app(name)).args(arguments.split(' ')))
        .sim([
            "--strict-doorbell",
            "--read-index",
            pick(dice, ["launch", "completion", "by8"]),
        ])
        .env("ROC_AQL_QUEUE_SIZE", pick(dice, ["64", "16384"]))
        .deadline(Duration::from_secs(110))
        .spawn();
    let pid = program.wait_ready();
    (program, pid)
}

/// Checks the program, and then the recordings.
fn finish(env: &TestEnv, tally: Tally, program: Child, pid: u32, files: &[String]) {
    tally.check("programs that hung, crashed or went wrong", || {
        assert_free(&program, pid)
    });
    let truth = program.truth().unwrap();
    tally.check("programs with protocol violations", || drop(program));
    for recording in files.iter().map(|file| Recording::open(env.path(file))) {
        tally.check(
            "recordings that are no unbroken run of the truth log",
            || {
                recording.assert_sound();
                assert_unbroken(&recording, &truth);
            },
        );
        tally.add("dispatches recorded", recording.count("kernels"));
    }
}

fn cycles(env: &TestEnv, line: &str, mut dice: Rng) {
    let (program, pid) = start(env, line, &mut dice);
    // Removing eBPF's probes takes ten times as long as the rest of a cycle.
    let with_ebpf = dice.u64(..CYCLES_PER_PROGRAM);
    let cycle = |number| {
        let file = format!("{number}.db");
        let source = if number == with_ebpf { "" } else { "--no-ebpf" };
        // A recording that ends while eBPF loads does without it.
        let milliseconds = dice.u32(1..20) + if number == with_ebpf { 1000 } else { 0 };
        let options = format!("-p {pid} --exact --duration {milliseconds}ms {source}");
        CYCLES.add("cycles", 1);
        CYCLES.check("cycles that failed", || {
            collector(env, &file, &options).run().success()
        });
        file
    };
    let files: Vec<_> = (0..CYCLES_PER_PROGRAM).map(cycle).collect();
    finish(env, CYCLES, program, pid, &files);
}

/// Each kill comes a random time after the collector reaches a stage: injecting, waking the agent, or recording.
fn kills(env: &TestEnv, mut dice: Rng) {
    let (program, pid) = start(env, pick(&mut dice, PROGRAMS), &mut dice);
    let has_mapped = |name| {
        fs::read_to_string(format!("/proc/{pid}/maps"))
            .unwrap()
            .contains(name)
    };
    let options = format!("-p {pid} --no-ebpf --force");
    for stage in [0, 0, 1, 2, 2] {
        let victim = collector(env, "killed.db", &options).spawn();
        let is_attaching = || {
            let threads = fs::read_dir(format!("/proc/{}/task", victim.pid()))
                .unwrap()
                .flatten();
            threads
                .filter_map(|thread| fs::read(thread.path().join("comm")).ok())
                .any(|name| name == b"attach\n")
        };
        let has_reached = || match stage {
            0 => is_attaching(),
            1 => has_mapped("/memfd:gpu-trace-agent"),
            _ => false,
        };
        let deadline = Instant::now() + Duration::from_secs(60);
        while !has_reached() && victim.stderr().is_empty() && Instant::now() < deadline {
            thread::sleep(Duration::from_micros(100));
        }
        thread::sleep(Duration::from_micros(
            dice.u64(..[8_000, 4_000, 30_000][stage]),
        ));
        victim.signal(Signal::SIGKILL);
        KILLS.check("collectors that ended otherwise", || {
            victim.wait().exits_with(137)
        });
        KILLS.add("kills", 1);
        KILLS.add(
            "kills before the agent was in",
            usize::from(!has_mapped("/memfd:gpu-trace (deleted)")),
        );
        KILLS.check("programs that hung, crashed or went wrong", || {
            assert_free(&program, pid)
        });
    }
    let last = collector(env, "last.db", &options).spawn();
    KILLS.check("programs that could not be recorded afterwards", || {
        wait_for_rows(env, &last, "last.db", "kernels")
    });
    last.signal(Signal::SIGINT);
    last.wait().success();
    finish(env, KILLS, program, pid, &["last.db".into()]);
}
