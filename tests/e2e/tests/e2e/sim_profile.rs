//! The real counter library and the real runtime's PC sampling work on gpu-sim.

use std::collections::BTreeSet;

use gpu_trace_e2e::{Command, Finished, Release, Suite, TestEnv};

/// Each `run` of `sim_profile` has this many waves, and each wave loops over 200 vector instructions.
const WAVES: u64 = 360;
const COUNT_WAVES: &str = "count=6:4:1:0";
const HOST_TRAP: &str = "create=0:512:4194304";

pub fn add(suite: &mut Suite) {
    let on = [Release::Rocm7];
    for arch in ["gfx90a", "gfx942"] {
        suite
            .add_named(format!("counters {arch}"), move |env| counters(env, arch))
            .on(on)
            .simulator_only();
    }
    suite
        .add(other_processes_are_counted_and_locked_out)
        .on(on)
        .simulator_only();
    suite
        .add(every_sample_arrives_with_its_dispatch)
        .on(on)
        .simulator_only();
    suite
        .add(a_full_buffer_loses_samples)
        .on(on)
        .simulator_only();
    suite
        .add(the_driver_refuses_what_it_cannot_do)
        .on(on)
        .simulator_only();
    suite.add(an_overlap_fails_the_run).on(on).simulator_only();
}

fn profile<'a>(env: &'a TestEnv, steps: &str) -> Command<'a> {
    env.on_device(env.app("sim_profile")).args(steps.split(' '))
}

/// The step that runs a second process on `gpu`.
fn other(env: &TestEnv, gpu: u8, steps: &str) -> String {
    format!(
        "shell=ROCR_VISIBLE_DEVICES={gpu} {} {steps}",
        env.app("sim_profile").display()
    )
}

/// What follows `label` on each line that starts with it.
fn printed<'a>(run: &'a Finished, label: &str) -> Vec<&'a str> {
    run.stdout
        .lines()
        .filter_map(|line| line.strip_prefix(label)?.strip_prefix(' '))
        .collect()
}

fn numbers(run: &Finished, label: &str) -> Vec<u64> {
    printed(run, label)
        .into_iter()
        .flat_map(|line| line.split(' '))
        .map(|word| word.parse().unwrap())
        .collect()
}

fn counters(env: &TestEnv, arch: &str) {
    let (xccs, engines, channels, wave_cycles) = if arch == "gfx90a" {
        (1, 8, 32, 74)
    } else {
        (8, 32, 16, 79)
    };
    let sq = format!("6:4:1:0,6:26:1:0,6:{wave_cycles}:1:0,6:5:1:2");
    let others = format!(
        "3:0:1:0,3:2:1:0,5:49:1:0,12:3:{channels}:0,12:17:{channels}:0,12:19:{channels}:0,13:60:14:0"
    );
    let without_model = "0:25:1:0,1:23:1:0,2:1:1:0,11:1:2:0";
    let steps = format!("run count={sq},{others},{without_model} run read run");
    let run = profile(env, &steps).sim(["--arch", arch]).run().success();
    let values = |event: &str| numbers(&run, &format!("counter {event}"));
    let sum = |event: &str| values(event).iter().sum::<u64>();

    assert_eq!(
        (values("6:4:0").len(), sum("6:4:0"), sum("5:49:0")),
        (engines, WAVES, WAVES / 2)
    );
    assert!(
        BTreeSet::from_iter(values("6:4:0")).len() >= 8 && !values("6:4:0").contains(&0),
        "{run}"
    );
    assert!(
        sum("6:26:0") % WAVES == 0 && (200..210).contains(&(sum("6:26:0") / WAVES)),
        "{run}"
    );
    let level = values("6:5:2")
        .into_iter()
        .map(|cycles| cycles / 4)
        .sum::<u64>();
    assert!(
        level > sum("6:26:0") && level == sum(&format!("6:{wave_cycles}:0")),
        "{run}"
    );
    assert_eq!(values("3:2:0").len(), xccs);
    assert!(
        values("3:2:0")
            .into_iter()
            .zip(values("3:0:0"))
            .all(|(busy, all)| 0 < busy && busy < all),
        "{run}"
    );
    // A workgroup reads three cache lines and writes three, and each XCC misses each of them once.
    assert_eq!(
        [
            sum("12:3:0"),
            sum("13:60:0"),
            sum("12:17:0") + sum("12:19:0")
        ],
        [3 * WAVES; 3]
    );
    assert_eq!(sum("12:19:0"), 6 * xccs as u64);
    assert_eq!(values("0:25:0"), vec![0; xccs]);

    let runs = run
        .truth
        .as_ref()
        .unwrap()
        .runs("churn")
        .into_iter()
        .map(|run| (run.waves, run.counted));
    assert_eq!(
        runs.collect::<Vec<_>>(),
        [(1, false), (WAVES, false), (WAVES, true), (WAVES, false)]
    );
}

fn other_processes_are_counted_and_locked_out(env: &TestEnv) {
    let command = profile(env, &format!("lock=4242 lock=4242 {COUNT_WAVES}"));
    let command = command.args([
        &other(env, 0, "lock=4242 run"),
        &other(env, 1, "lock=5353 run"),
        "read",
    ]);
    let run = command.sim(["--gpus", "2"]).run().success();
    let truth = run.truth.as_ref().unwrap();
    let counted = truth
        .finished
        .iter()
        .filter(|dispatch| dispatch.counted)
        .map(|dispatch| dispatch.waves)
        .sum::<u64>();
    assert!(
        counted > WAVES
            && truth
                .finished
                .iter()
                .all(|dispatch| dispatch.gpu == 0 || !dispatch.counted)
    );
    assert_eq!(numbers(&run, "counter 6:4:0").iter().sum::<u64>(), counted);
    // Only a process with CAP_PERFMON gets the lock.
    let errors: Vec<_> = truth
        .events("profiler_lock")
        .map(|event| event["error"].as_str())
        .collect();
    assert!(
        errors == [None, Some("EALREADY"), Some("EBUSY"), None] || errors == [Some("EPERM"); 4],
        "{errors:?}"
    );
}

fn every_sample_arrives_with_its_dispatch(env: &TestEnv) {
    for (arch, create) in [
        ("gfx90a", HOST_TRAP),
        ("gfx942", HOST_TRAP),
        ("gfx942", "create=1:1048576:4194304"),
    ] {
        let steps = format!("{create} start run stop flush run start run stop flush destroy");
        let run = profile(env, &steps).sim(["--arch", arch]).run().success();
        let numbers = numbers(&run, "sample");
        let samples: &[[u64; 4]] = numbers.as_chunks().0;
        for (ran, was_sampled) in run
            .truth
            .as_ref()
            .unwrap()
            .runs("churn")
            .into_iter()
            .zip([false, true, false, true])
        {
            let arrived = samples
                .iter()
                .filter(|[slot, ..]| *slot == ran.index)
                .count() as u64;
            assert_eq!(
                (arrived, ran.sampled, arrived > 200),
                (ran.samples, was_sampled, was_sampled),
                "{ran:?}"
            );
        }
        assert!(samples.iter().all(|[_, offset, ..]| *offset < 512));
        let xccs = BTreeSet::from_iter(samples.iter().map(|[_, _, xcc, _]| xcc));
        assert_eq!(xccs.len(), if arch == "gfx90a" { 1 } else { 8 });
        // Stalled for the ALU, stalled for memory, and issued.
        let states = BTreeSet::from_iter(
            samples
                .iter()
                .map(|[.., snapshot]| (snapshot & 3, snapshot >> 7 & 7)),
        );
        assert_eq!(
            Vec::from_iter(states),
            if create == HOST_TRAP {
                vec![(0, 0)]
            } else {
                vec![(1, 1), (1, 2), (3, 7)]
            }
        );
    }
}

/// After a restart, the runtime drains nothing until it is told to.
fn a_full_buffer_loses_samples(env: &TestEnv) {
    let run = profile(env, "create=0:64:32768 start stop restart run stop flush")
        .run()
        .success();
    let ran = run.truth.as_ref().unwrap().runs("churn")[1];
    assert_eq!(
        (printed(&run, "sample").len(), numbers(&run, "lost")),
        (256, vec![ran.lost_samples])
    );
    assert_eq!(ran.samples, 256 + ran.lost_samples);
}

fn the_driver_refuses_what_it_cannot_do(env: &TestEnv) {
    let restart = format!("{HOST_TRAP} start stop start start stop");
    let rival = other(env, 0, "create=0:100:4194304");
    for (options, steps, last, refused) in [
        (
            "--arch gfx90a",
            "create=1:256:4194304",
            "list",
            ("create", "EOPNOTSUPP"),
        ),
        (
            "--arch gfx942",
            "create=1:300:4194304",
            "list",
            ("create", "EINVAL"),
        ),
        ("--arch gfx942", HOST_TRAP, &rival, ("create", "EEXIST")),
        (
            "--inject sampling-create",
            HOST_TRAP,
            "list",
            ("create", "ENOMEM"),
        ),
        (
            "--inject sampling-start,skip=1",
            &restart,
            "list",
            ("start", "EIO"),
        ),
        (
            "--inject sampling-stop,skip=1",
            &restart,
            "list",
            ("stop", "EIO"),
        ),
    ] {
        let truth = profile(env, steps)
            .arg(last)
            .sim(options.split(' '))
            .run()
            .success()
            .truth
            .unwrap();
        let errors = truth
            .events("sampling")
            .filter_map(|event| event["action"].as_str().zip(event["error"].as_str()));
        assert_eq!(errors.collect::<Vec<_>>(), [refused], "{options}");
    }
    assert_eq!(
        profile(env, "list")
            .sim(["--inject", "no-sampling"])
            .run()
            .success()
            .stdout,
        "list 0x1000\n"
    );
}

fn an_overlap_fails_the_run(env: &TestEnv) {
    let sample = format!("{HOST_TRAP} start");
    let beside = |first: &str, gpu, second: &str, partitions| {
        profile(env, first)
            .arg(other(env, gpu, second))
            .sim(["--gpus", "2", "--partitions", partitions])
            .run()
    };
    for run in [
        profile(env, &format!("{sample} {COUNT_WAVES}")).run(),
        beside(COUNT_WAVES, 0, &sample, "1"),
        beside(&sample, 1, COUNT_WAVES, "2"),
    ] {
        let run = run.exits_with(125);
        assert!(
            run.stderr.contains("counters and PC sampling overlap"),
            "{run}"
        );
        assert_eq!(run.truth.unwrap().events("overlap").count(), 1);
    }
    beside(&sample, 1, COUNT_WAVES, "1").success();
    profile(env, &format!("{sample} stop {COUNT_WAVES} read start stop"))
        .run()
        .success();
}
