//! PC sampling under replay, and beside counters. gpu-sim fails any run in which the two overlap.

use gpu_trace_e2e::samples::{FILE, assert_on_its_loop, sample, two_ranks};
use gpu_trace_e2e::{Recording, Release, Signal, Suite, TestEnv, Truth};
use nix::sys::signal::kill;

use crate::attach::{ready, touch};
use crate::sampling::{parent_of, wait_for_a_run};

const COUNT: &str = "--pmc SQ_WAVES --kernel-include-regex hot";

pub fn add(suite: &mut Suite) {
    suite
        .add(counters_and_samples_come_from_one_run)
        .on([Release::Rocm7])
        .may_wedge();
    let mut add = |name: &str, body: Box<dyn Fn(&TestEnv) + Send + Sync>| {
        suite
            .add_named(name, move |env| body(env))
            .on([Release::Rocm7])
            .simulator_only();
    };
    // A letter for each pass: `s` has samples, `c` has counters, and `-` neither.
    for (name, options, passes) in [
        ("all passes", "--replay-passes 3", "sss"),
        (
            "stopped from the start",
            "--replay-passes 3 --pc-sampling-passes none",
            "---",
        ),
        (
            "stopped after pass 0",
            "--replay-passes 4 --pc-sampling-passes 0",
            "s---",
        ),
        (
            "stopped then restarted",
            "--replay-passes 5 --pc-sampling-passes 0,3-4",
            "s--ss",
        ),
        (
            "counters then samples",
            "--pmc SQ_WAVES --pmc SQ_INSTS_VALU",
            "ccs",
        ),
        (
            "samples then counters",
            "--pmc SQ_WAVES --pc-sampling-passes 0-1",
            "ssc-",
        ),
        (
            "samples on pass 0 alone",
            "--pmc SQ_WAVES --pmc SQ_INSTS_VALU --pc-sampling-passes 0",
            "scc-",
        ),
    ] {
        add(
            name,
            Box::new(move |env| each_pass_has_what_was_asked(env, options, passes)),
        );
    }
    add(
        "ranks take turns",
        Box::new(|env| ranks_take_turns(env, "--gpus 1", ["", ""])),
    );
    let partitions = ["ROCR_VISIBLE_DEVICES=0", "ROCR_VISIBLE_DEVICES=1"];
    add(
        "partitions take turns",
        Box::new(move |env| ranks_take_turns(env, "--gpus 2 --partitions 2", partitions)),
    );
    add(
        "a stranger on the gpu is refused",
        Box::new(a_stranger_on_the_gpu_is_refused),
    );
    add(
        "pausing races an open ended replay",
        Box::new(pausing_races_an_open_ended_replay),
    );
    add(
        "the lease dies with the collector",
        Box::new(the_lease_dies_with_the_collector),
    );
    add(
        "sampling stays off between counted launches",
        Box::new(sampling_stays_off_between_counted_launches),
    );
    add(
        "the driver is opened once",
        Box::new(the_driver_is_opened_once),
    );
    for call in ["start", "stop", "flush"] {
        add(
            &format!("a failed {call} is survived"),
            Box::new(move |env| a_failure_is_survived(env, call)),
        );
    }
}

/// It needs no truth log, and so runs on hardware too.
fn counters_and_samples_come_from_one_run(env: &TestEnv) {
    let rounds = if env.on_hardware() {
        100_000_000
    } else {
        20_000
    };
    sample(env, COUNT, &format!("sampled hot={rounds} hot={rounds}"))
        .run()
        .success();
    let recording = Recording::open(env.path(FILE));
    let waves: Vec<f64> = recording.column("select value from counters_collection");
    assert_eq!(waves, [1.0; 2]);
    assert!(recording.count("pc_samples where kernel_name = 'hot'") > 0);
}

fn letters(truth: &Truth) -> String {
    let letter = |run: &&gpu_trace_e2e::Dispatch| match (run.samples, run.counted) {
        (0, false) => '-',
        (0, true) => 'c',
        (_, false) => 's',
        (_, true) => '!',
    };
    truth.runs("hot").iter().map(letter).collect()
}

fn each_pass_has_what_was_asked(env: &TestEnv, options: &str, passes: &str) {
    let options = format!("{options} --kernel-include-regex hot --pc-sampling-interval 16384");
    let record =
        sample(env, &options, "sampled hot=2000 waiting=100 hot=2000").sim(["--arch", "gfx942"]);
    let truth = record.run().success().truth.unwrap();
    let recording = Recording::open(env.path(FILE));
    recording.assert_sound();
    assert_eq!(letters(&truth), passes.repeat(2));
    recording.assert_samples_match(&truth, "hot", passes.len());
    // Between replays, sampling is as the recording wants it.
    assert!(recording.assert_samples_match(&truth, "waiting", 1)[0] > 0);
    if passes.contains('s') {
        assert_on_its_loop(env, "hot");
    }
    let waves = recording
        .column::<f64>("select value from counters_collection where counter_name = 'SQ_WAVES'");
    assert_eq!(
        waves,
        [1.0].repeat(if passes.contains('c') { 2 } else { 0 })
    );
}

/// Each stop preempts every queue on the GPU. One is the agent's trial of the driver, and the others follow the
/// kernels with which HIP copies before and after.
fn sampling_stays_off_between_counted_launches(env: &TestEnv) {
    let options = format!("{COUNT} --pc-sampling-passes none");
    let run = sample(env, &options, "sampled hot=100 hot=100 hot=100 hot=100")
        .run()
        .success();
    let truth = run.truth.unwrap();
    assert_eq!(letters(&truth), "c-".repeat(4));
    let stops = truth
        .events("sampling")
        .filter(|event| event["action"] == "stop");
    assert_eq!(stops.count(), 3);
}

/// Closing a second descriptor would take away the record locks by which processes take turns.
fn the_driver_is_opened_once(env: &TestEnv) {
    let (program, pid) = ready(sample(env, COUNT, "sampled until=stop"));
    wait_for_a_run(&program, true);
    let files = std::fs::read_dir(format!("/proc/{pid}/fd"))
        .unwrap()
        .flatten();
    let targets = files.filter_map(|file| std::fs::read_link(file.path()).ok());
    let descriptors = targets.filter(|target| target.ends_with("kfd")).count();
    touch(env, "stop");
    program.wait().success();
    assert_eq!(descriptors, 2, "one is the runtime's");
}

fn ranks_take_turns(env: &TestEnv, gpus: &str, variables: [&str; 2]) {
    let program = two_ranks(sample(env, COUNT, ""), env, variables, "until=stop")
        .sim(gpus.split(' '))
        .spawn();
    program.wait_until("several hand-overs", || {
        let truth = program.truth().unwrap();
        truth
            .runs("hot")
            .windows(2)
            .filter(|runs| runs[0].pid != runs[1].pid)
            .count()
            >= 6
    });
    touch(env, "stop");
    let truth = program.wait().success().truth.unwrap();
    let recording = Recording::open(env.path(FILE));
    assert_eq!(
        letters(&truth),
        "cs".repeat(recording.count("kernels where name = 'hot'"))
    );
    recording.assert_samples_match(&truth, "hot", 2);
}

/// One that is there first keeps the program from starting. One that comes later fails the recording.
fn a_stranger_on_the_gpu_is_refused(env: &TestEnv) {
    let record = format!("\"$1\" record --no-ebpf --experimental --pc-sampling {COUNT}");
    let script = format!(
        "{record} -o late.db -- \"$0\" hot=3000 await=go hot=3000 & first=$!
         until [ -e stranger ]; do sleep 0.01; done
         \"$0\" await=stop &
         wait $first; echo late $?
         {record} -o early.db -- touch ran; echo early $?
         touch stop; wait"
    );
    let (program, _) = ready(
        env.on_device("sh")
            .args(["-c", &script])
            .args([env.app("sampled"), env.gpu_trace()]),
    );
    touch(env, "stranger");
    program.wait_for_output("has queues on");
    touch(env, "go");
    let run = program.wait().success();
    assert!(
        run.stdout.contains("late 2")
            && run.stdout.contains("early 2")
            && !env.path("ran").exists(),
        "{}",
        run.stdout
    );
    assert_eq!(
        (
            run.stdout.matches("OK").count(),
            letters(&run.truth.unwrap())
        ),
        (2, "cs-".into())
    );
}

fn pausing_races_an_open_ended_replay(env: &TestEnv) {
    let options = format!("{COUNT} --replay-until-stable --pc-sampling-interval 64");
    let (program, pid) = ready(sample(env, &options, "sampled until=stop"));
    program.wait_until("last passes with samples and without, in turn", || {
        kill(parent_of(pid), Signal::SIGUSR1).unwrap();
        let last_passes = letters(&program.truth().unwrap()).replace('c', "");
        last_passes.matches("s-").count() >= 10
    });
    touch(env, "stop");
    let truth = program.wait().success().truth.unwrap();
    let recording = Recording::open(env.path(FILE));
    recording.assert_sound();
    assert_eq!(
        letters(&truth).replace('s', "-"),
        "ccc-".repeat(recording.count("kernels where name = 'hot'"))
    );
    recording.assert_samples_match(&truth, "hot", 4);
}

fn the_lease_dies_with_the_collector(env: &TestEnv) {
    let ranks = "\"$0\" until=stop & \"$0\" until=stop && wait $! && touch done";
    let record = format!(
        "\"$1\" record --no-ebpf --experimental --pc-sampling {COUNT} --replay-patience 1h -- sh -c '{ranks}' \"$0\""
    );
    let script = format!("{record}; until [ -e done ]; do sleep 0.01; done");
    let (program, pid) = ready(
        env.on_device("sh")
            .args(["-c", &script])
            .args([env.app("sampled"), env.gpu_trace()]),
    );
    program.wait_until("both ranks", || {
        program.stdout().matches("READY").count() == 2
    });
    wait_for_a_run(&program, true);
    kill(parent_of(parent_of(pid).as_raw() as u32), Signal::SIGKILL).unwrap();
    program.wait_until("plain runs", || {
        letters(&program.truth().unwrap()).ends_with("------")
    });
    touch(env, "stop");
    assert_eq!(program.wait().success().stdout.matches("OK").count(), 2);
}

/// The first dispatch meets the failure, and the second is measured in full.
fn a_failure_is_survived(env: &TestEnv, call: &str) {
    let record = sample(env, COUNT, "env");
    // The agent tries the driver once before it lets the runtime start.
    let (record, expected) = match call {
        "start" => (record.sim(["--inject", "sampling-start,skip=2"]), "ccs"),
        "stop" => (record.sim(["--inject", "sampling-stop,skip=1"]), "scs"),
        _ => (
            record.arg(format!(
                "LD_PRELOAD={}",
                env.app("libfailing_flush.so").display()
            )),
            "scs",
        ),
    };
    let run = record
        .arg(env.app("sampled"))
        .args(["hot=3000"; 2])
        .run()
        .success();
    assert!(
        run.stderr
            .contains(&format!("failed to {call} PC sampling")),
        "{}",
        run.stderr
    );
    let truth = run.truth.unwrap();
    let recording = Recording::open(env.path(FILE));
    assert_eq!(letters(&truth), expected);
    let taken: u64 = truth.runs("hot").iter().map(|run| run.samples).sum();
    assert_eq!(
        recording.count("pc_samples where kernel_name = 'hot'") as u64,
        taken
    );
}
