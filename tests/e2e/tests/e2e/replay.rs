//! The program sees each replayed kernel run once, and a kernel that cannot safely be replayed does run once.

use gpu_trace_e2e::attach::{collector, wait_for_rows};
use gpu_trace_e2e::{Command, Dispatch, Recording, Release, Signal, Suite, Test, TestEnv, Truth};

use crate::attach::{finish, ready, record_until, target};
use crate::record::{FILE, record};

/// Two passes with counters, and so one without.
const COUNTERS: &str = "--pmc SQ_WAVES --pmc SQ_WAVES SQ_INSTS_VALU";
const PASSES: usize = 3;
/// Of `step` and its like, in every scenario.
const LAUNCHES: usize = 3;
const WAVES: f64 = 4.0;

pub fn add(suite: &mut Suite) {
    let simulated = |test: &mut Test| _ = test.on([Release::Rocm7]).simulator_only();
    suite
        .add(the_program_sees_each_kernel_run_once)
        .on([Release::Rocm7]);
    // What `streams` and `uploads` write would be undone if they ran during a replay, or if HIP had the CPU write it.
    // `dependents` would deadlock a replay that waited for all that has been submitted.
    let memory = ["variables", "indirect", "pooled", "mapped", "scratch"];
    for scenario in
        memory
            .into_iter()
            .chain(["graph", "streams", "uploads", "dependents", "pipeline"])
    {
        simulated(
            suite.add_named(format!("{scenario} are replayed"), move |env| {
                _ = is_replayed(env, scenario, "")
            }),
        );
    }
    for scenario in ["graph", "streams", "newcomers", "uploads"] {
        simulated(
            suite.add_named(format!("{scenario} on gfx942"), move |env| {
                _ = is_replayed(env, scenario, "--arch gfx942")
            }),
        );
    }
    for (scenario, device, reason) in [
        ("host", "", "it can reach host memory"),
        ("registered", "", "it can reach host memory"),
        ("signalled", "", "it can reach host memory or a signal"),
        ("managed", "", "it can reach host memory"),
        ("exported", "", "shares GPU memory with another"),
        ("peer", "--gpus 2", "shares memory between GPUs"),
        ("collective", "", "it is a collective"),
    ] {
        simulated(
            suite.add_named(format!("{scenario} runs once"), move |env| {
                assert_has_every_counter(&runs_once(env, scenario, device, reason));
            }),
        );
    }
    for (scenario, reason) in [
        ("masked", "has a CU mask"),
        ("cooperative", "is cooperative"),
    ] {
        simulated(
            suite.add_named(format!("{scenario} runs once"), move |env| {
                assert_eq!(
                    runs_once(env, scenario, "", reason).count("counters_collection"),
                    0
                );
            }),
        );
    }
    simulated(suite.add(without_room_a_kernel_runs_once));
    simulated(suite.add(a_kernel_prints_once));
    simulated(suite.add(a_reset_during_a_replay_goes_through));
    simulated(suite.add(copies_need_no_copy_engine));
    simulated(suite.add(kernels_that_share_a_signal_keep_their_counters));
    simulated(suite.add(a_long_replay_is_no_stall));
    simulated(suite.add(passes_are_not_taken_for_launches));
    simulated(suite.add(events_time_one_run));
    simulated(suite.add(two_gpus_replay_at_once));
    simulated(suite.add(a_pool_is_not_copied_to_the_host));
    simulated(suite.add(a_large_process_has_only_each_first_launch_replayed));
    simulated(suite.add(kernels_that_need_each_other_still_meet));
    simulated(suite.add(racing_producers_are_replayed));
    simulated(suite.add(an_endless_replay_stops_on_ctrl_c));
    simulated(suite.add(the_collectors_death_ends_a_replay));
    suite
        .add(a_late_attach_counts_and_does_not_replay)
        .on([Release::Rocm7]);
    suite
        .add(an_old_runtime_replays_too)
        .on([Release::Rocm5, Release::AmdBuild])
        .simulator_only();
}

fn replay<'a>(env: &'a TestEnv, options: &str, scenario: &str) -> Command<'a> {
    record(
        env,
        &format!("--no-ebpf --kernel-include-regex step|meet {options}"),
        &format!("replay {scenario}"),
    )
}

/// The program checks its own results.
fn outcome(env: &TestEnv, command: Command) -> (Recording, Truth) {
    let truth = command.run().success().truth.unwrap();
    let recording = Recording::open(env.path(FILE));
    recording.assert_sound();
    (recording, truth)
}

pub fn steps(truth: &Truth) -> Vec<&Dispatch> {
    truth
        .finished
        .iter()
        .filter(|run| {
            run.kernel
                .as_ref()
                .is_some_and(|name| name.contains("step"))
        })
        .collect()
}

fn duration(run: &Dispatch) -> u64 {
    run.end_ns.unwrap() - run.start_ns
}

#[track_caller]
pub fn assert_remarks_on(recording: &Recording, reason: &str) {
    assert!(
        recording
            .remarks()
            .iter()
            .any(|remark| remark.contains(reason)),
        "{:?}",
        recording.remarks()
    );
}

/// It needs no truth log, and so runs on hardware too.
fn the_program_sees_each_kernel_run_once(env: &TestEnv) {
    for scenario in ["uploads", "dependents"] {
        replay(env, COUNTERS, scenario).run().success();
        assert_eq!(
            Recording::open(env.path(FILE)).count("counters_collection"),
            2 * LAUNCHES
        );
    }
}

fn is_replayed(env: &TestEnv, scenario: &str, device: &str) -> (Recording, Truth) {
    let (recording, truth) = outcome(
        env,
        replay(env, COUNTERS, scenario).sim(device.split_whitespace()),
    );
    let counted = Vec::from_iter(steps(&truth).iter().map(|run| run.counted));
    assert_eq!(
        counted,
        [true, true, false].repeat(LAUNCHES),
        "{:?}",
        recording.remarks()
    );
    let waves: Vec<f64> =
        recording.column("select value from counters_collection where counter_name = 'SQ_WAVES'");
    assert_eq!(waves, [WAVES; LAUNCHES]);
    let durations: Vec<u64> =
        recording.column("select duration from kernels where name like 'step%' order by start");
    for (recorded, passes) in durations.into_iter().zip(steps(&truth).chunks(PASSES)) {
        assert!(
            recorded.abs_diff(duration(passes[PASSES - 1])) <= 2000 + recorded / 1000,
            "{recorded} {passes:?}"
        );
    }
    (recording, truth)
}

fn runs_once(env: &TestEnv, scenario: &str, device: &str, reason: &str) -> Recording {
    let (recording, truth) = outcome(
        env,
        replay(env, COUNTERS, scenario).sim(device.split_whitespace()),
    );
    assert_eq!(steps(&truth).len(), LAUNCHES);
    assert_eq!(
        recording.count("kernels where name like '%step%'"),
        LAUNCHES
    );
    assert_remarks_on(&recording, reason);
    recording
}

#[track_caller]
fn assert_has_every_counter(recording: &Recording) {
    let names: Vec<String> =
        recording.column("select distinct counter_name from counters_collection order by 1");
    assert_eq!(names, ["SQ_INSTS_VALU", "SQ_WAVES"]);
}

/// The simulated device has far more memory than the machine, and gives it only as it is touched.
fn without_room_a_kernel_runs_once(env: &TestEnv) {
    let command = replay(env, COUNTERS, "large 200000").sim(["--memory", "512G"]);
    let (recording, truth) = outcome(env, command);
    assert_eq!(steps(&truth).len(), LAUNCHES);
    assert_remarks_on(&recording, "no room");
}

fn a_kernel_prints_once(env: &TestEnv) {
    let finished = replay(env, COUNTERS, "printing")
        .with_host_atomics()
        .run()
        .success();
    assert_eq!(finished.stdout, "step 1\nstep 2\nstep 3\nOK\n");
    let buffered = record(env, &format!("--no-ebpf {COUNTERS}"), "buffered_printf")
        .run()
        .success();
    assert_eq!(buffered.stdout, "said 7\n");
}

fn copies_need_no_copy_engine(env: &TestEnv) {
    let (_, truth) = outcome(
        env,
        replay(env, COUNTERS, "pipeline").env("HSA_ENABLE_SDMA", "0"),
    );
    assert_eq!(steps(&truth).len(), LAUNCHES * PASSES);
}

fn kernels_that_share_a_signal_keep_their_counters(env: &TestEnv) {
    let command = record(
        env,
        "--no-ebpf --pmc SQ_WAVES",
        "doorbell_corners shared-signal",
    );
    let (recording, truth) = outcome(env, command);
    let runs = truth
        .finished
        .iter()
        .filter(|run| run.kernel.is_some())
        .count();
    assert!(runs > 1);
    assert_eq!(
        [
            recording.count("kernels"),
            recording.count("counters_collection")
        ],
        [runs; 2]
    );
}

/// The replay outlasts the stall time, which in turn is far longer than a pass, even on a busy machine.
fn a_long_replay_is_no_stall(env: &TestEnv) {
    let collector = replay(env, &format!("{ENDLESS} --stall 3s"), "serving").spawn();
    let has_lasted = |runs: &[&Dispatch]| {
        let ends = runs.first().zip(runs.last());
        ends.is_some_and(|(first, last)| last.start_ns - first.start_ns > 5_000_000_000)
    };
    collector.wait_until("a long replay", || {
        has_lasted(&steps(&collector.truth().unwrap()))
    });
    collector.signal(Signal::SIGINT);
    collector.wait().success();
    let findings = Recording::open(env.path(FILE)).findings();
    assert!(findings.is_empty(), "{findings:?}");
}

fn a_reset_during_a_replay_goes_through(env: &TestEnv) {
    let (recording, _) = outcome(
        env,
        replay(env, &format!("--hip-trace {COUNTERS}"), "resetting"),
    );
    assert_eq!(recording.count("regions where name = 'hipDeviceReset'"), 1);
    assert_eq!(
        recording.count("regions where name = 'hipMemGetAddressRange'"),
        0
    );
}

fn passes_are_not_taken_for_launches(env: &TestEnv) {
    let (recording, truth) = outcome(
        env,
        record(env, COUNTERS, "replay large 2").env("HSA_ENABLE_SDMA", "0"),
    );
    assert_eq!(steps(&truth).len(), LAUNCHES * PASSES);
    assert_eq!(recording.count("kernels where name = 'step'"), LAUNCHES);
    assert_eq!(recording.count("samples where name = 'step'"), LAUNCHES);
    // With no copy engine, the runtime copies the snapshot with kernels of its own.
    assert!(truth.finished.iter().any(|run| run.kernel.is_none()));
    assert_eq!(
        recording.count("samples where name = '(runtime internal)'"),
        0
    );
    assert_eq!(recording.findings().len(), 0);
}

fn events_time_one_run(env: &TestEnv) {
    let finished = replay(env, COUNTERS, "events").run().success();
    let printed = Vec::from_iter(
        finished
            .stdout
            .lines()
            .filter_map(|line| line.parse::<u64>().ok()),
    );
    let [around, carried] = printed[..].try_into().unwrap();
    let runs = steps(finished.truth.as_ref().unwrap());
    let slack = 2000 + carried / 1000;
    assert!(
        carried.abs_diff(duration(runs[8])) <= slack,
        "{carried} {runs:?}"
    );
    // Both events lie between the neighbouring launches.
    let at_most =
        runs[6].start_ns - runs[2].end_ns.unwrap() - duration(runs[3]) - duration(runs[4]);
    assert!(
        (duration(runs[5]) - slack..at_most + slack).contains(&around),
        "{around} {runs:?}"
    );
}

fn two_gpus_replay_at_once(env: &TestEnv) {
    let (recording, truth) = outcome(env, replay(env, COUNTERS, "gpus").sim(["--gpus", "2"]));
    let (first, second): (Vec<_>, Vec<_>) = steps(&truth).into_iter().partition(|run| run.gpu == 0);
    assert_eq!(
        [first.len(), second.len()],
        [LAUNCHES * PASSES; 2],
        "{:?}",
        recording.remarks()
    );
    let overlap = |one: &Dispatch, other: &Dispatch| {
        Some(one.start_ns.max(other.start_ns)) < one.end_ns.min(other.end_ns)
    };
    assert!(first.iter().any(|one| {
        second
            .iter()
            .any(|other| one.counted && other.counted && overlap(one, other))
    }));
    let waves: Vec<f64> =
        recording.column("select value from counters_collection where counter_name = 'SQ_WAVES'");
    assert_eq!(waves, [WAVES; 2 * LAUNCHES]);
}

fn a_pool_is_not_copied_to_the_host(env: &TestEnv) {
    let (recording, truth) = outcome(
        env,
        replay(env, COUNTERS, "large 40").sim(["--memory", "64M"]),
    );
    assert_eq!(truth.bytes_to_host() >> 20, 0);
    assert_remarks_on(&recording, "too much memory");
    assert_has_every_counter(&recording);
}

fn a_large_process_has_only_each_first_launch_replayed(env: &TestEnv) {
    let (recording, truth) = outcome(env, replay(env, COUNTERS, "large 513"));
    assert_eq!(steps(&truth).len(), PASSES + LAUNCHES - 1);
    assert_remarks_on(&recording, "too much memory");
}

fn kernels_that_need_each_other_still_meet(env: &TestEnv) {
    let (recording, truth) = outcome(
        env,
        replay(
            env,
            &format!("{COUNTERS} --replay-patience 200ms"),
            "together",
        ),
    );
    assert_eq!(truth.runs("meet").len(), 2);
    assert_remarks_on(&recording, "it outlasted the time");
    assert_eq!(recording.count("counters_collection"), 0);
}

/// Each kernel adds to a counter in host memory, so it gets one pass. They share a ring of 64 slots.
fn racing_producers_are_replayed(env: &TestEnv) {
    let command = record(
        env,
        &format!("--no-ebpf {COUNTERS}"),
        "soak_producers producers 8 20 4 1",
    );
    let (recording, truth) = outcome(env, command.sim(["--strict-doorbell"]));
    let runs = Vec::from_iter(truth.finished.iter().filter(|run| run.kernel.is_some()));
    assert!(runs.len() >= 160 && runs.iter().all(|run| run.counted));
    let counted =
        recording.count("counters_collection where counter_name = 'SQ_WAVES' and value = 1");
    assert_eq!([recording.count("kernels"), counted], [runs.len(); 2]);
}

const ENDLESS: &str = "--replay-until-stable=0.000001";

fn an_endless_replay_stops_on_ctrl_c(env: &TestEnv) {
    let collector = replay(env, ENDLESS, "serving").spawn();
    collector.wait_until("five passes", || {
        steps(&collector.truth().unwrap()).len() >= 5
    });
    collector.signal(Signal::SIGINT);
    let truth = collector.wait().success().truth.unwrap();
    let recording = Recording::open(env.path(FILE));
    recording.assert_sound();
    assert_remarks_on(&recording, "told to stop");
    let passes: Vec<usize> = recording.column(
        "select json_extract(extdata, '$.passes') from rocpd_event where extdata like '%passes%'",
    );
    assert_eq!(passes.iter().sum::<usize>(), steps(&truth).len());
}

fn the_collectors_death_ends_a_replay(env: &TestEnv) {
    let line = format!(
        r#""$0" record --no-ebpf {ENDLESS} -- "$1" serving & echo $! > collector; wait; sleep 100"#
    );
    let mut shell = env
        .on_device("sh")
        .args(["-c", &line])
        .arg(env.gpu_trace())
        .arg(env.app("replay"))
        .spawn();
    let program = shell.wait_ready();
    let signal = |pid: &str, signal| {
        nix::sys::signal::kill(
            nix::unistd::Pid::from_raw(pid.trim().parse().unwrap()),
            signal,
        )
        .unwrap()
    };
    let queues = || {
        std::collections::BTreeSet::from_iter(
            steps(&shell.truth().unwrap()).iter().map(|run| run.queue),
        )
        .len()
    };
    shell.wait_until("a second pass", || {
        steps(&shell.truth().unwrap()).len() >= 2
    });
    signal(
        &std::fs::read_to_string(env.path("collector")).unwrap(),
        Signal::SIGKILL,
    );
    shell.wait_until("a kernel on the program's own queue", || queues() == 2);
    signal(&program.to_string(), Signal::SIGINT);
    shell.wait_for_output("OK\n");
}

fn a_late_attach_counts_and_does_not_replay(env: &TestEnv) {
    let (program, pid) = ready(target(env, "threads 2"));
    let options = format!("--no-ebpf -p {pid} {COUNTERS}");
    let recording = record_until(
        env,
        "first.db",
        &options,
        "counters_collection where counter_name != 'SQ_WAVES'",
    );
    assert_remarks_on(&recording, "the recording began after its process");
    assert_has_every_counter(&recording);
    assert_eq!(
        recording.count("counters_collection where counter_name = 'SQ_WAVES' and value != 1"),
        0
    );
    let second = collector(env, "second.db", &options).spawn();
    wait_for_rows(env, &second, "second.db", "counters_collection");
    second.signal(Signal::SIGKILL);
    gpu_trace_e2e::attach::assert_free(&program, pid);
    finish(env, &program, &[]);
}

fn an_old_runtime_replays_too(env: &TestEnv) {
    let (recording, truth) = outcome(
        env,
        record(env, "--no-ebpf --replay-passes 3", "inplace_update"),
    );
    let runs = truth
        .finished
        .iter()
        .filter(|run| run.kernel.is_some() && !run.is_runtime_kernel())
        .count();
    assert_eq!(
        runs,
        3 * recording.count("kernels where name not like '__amd%'"),
        "{:?}",
        recording.remarks()
    );
}
