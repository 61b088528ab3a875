//! The real runtimes work on gpu-sim, and its truth log says what they did.

use std::collections::BTreeSet;

use gpu_trace_e2e::expected::{self, Ending, Run};
use gpu_trace_e2e::{Command, Release, Suite, TestEnv, Truth};

const ONLY_7: &[Release] = &[Release::Rocm7];

/// A way to run programs: a name, options of gpu-sim, a variable, and the releases.
type Variant = (
    &'static str,
    &'static str,
    Option<(&'static str, &'static str)>,
    &'static [Release],
);

const VARIANTS: [Variant; 6] = [
    ("plain", "", None, &Release::ALL),
    (
        "userptr",
        "",
        Some(("HSA_USERPTR_FOR_PAGED_MEM", "1")),
        &Release::BOTH,
    ),
    ("xnack", "", Some(("HSA_XNACK", "1")), &Release::BOTH),
    (
        "launch",
        "--read-index launch",
        Some(("HSA_XNACK", "0")),
        ONLY_7,
    ),
    ("by8", "--read-index by8", None, &[Release::Rocm5]),
    ("gfx942", "--arch gfx942", None, ONLY_7),
];

pub fn add(suite: &mut Suite) {
    for variant @ (name, _, _, releases) in VARIANTS {
        let on = || releases.iter().copied();
        suite
            .add_named(format!("cases {name}"), move |env| cases(env, variant))
            .on(on())
            .simulator_only();
        suite
            .add_named(format!("features {name}"), move |env| {
                features(env, variant)
            })
            .on(on())
            .simulator_only();
    }
    suite
        .add(rocminfo_lists_every_gpu)
        .on(Release::ALL)
        .simulator_only();
    suite.add(eight_gpus_reach_one_another).simulator_only();
    suite.add(processes_share_the_device).simulator_only();
    suite.add(processes_share_a_buffer).simulator_only();
    suite
        .add(memory_runs_out_and_copies_are_counted)
        .on([Release::Rocm7])
        .simulator_only();
    suite
        .add(fork_and_exec_leave_the_device_usable)
        .simulator_only();
    suite.add(the_runtime_can_start_again).simulator_only();
    suite.add(signals_carry_the_logged_times).simulator_only();
    suite
        .add(each_mode_moves_the_read_index_in_its_own_way)
        .simulator_only();
    suite
        .add(a_short_doorbell_is_forgiven_by_default)
        .simulator_only();
    suite
        .add(an_unknown_packet_is_fatal_and_named)
        .simulator_only();
}

fn start<'a>(env: &'a TestEnv, app: &str, (_, options, variable, _): Variant) -> Command<'a> {
    let command = env
        .on_device(env.app(app))
        .with_host_atomics()
        .sim(options.split_whitespace());
    variable
        .into_iter()
        .fold(command, |command, (name, value)| command.env(name, value))
}

/// The runs that take long say nothing new about a variant.
fn cases(env: &TestEnv, variant: Variant) {
    let is_slow = |run: &Run| {
        ["idle_polling 1", "steady_server 1", "graph_batch 20000"].contains(&run.line.as_str())
    };
    for run in expected::runs()
        .iter()
        .filter(|run| variant.0 == "plain" || !is_slow(run))
    {
        let mut child = start(env, run.app(), variant)
            .args(run.args())
            .sim(&run.sim)
            .spawn();
        for _ in 0..run.ready {
            let _ = child.wait_ready();
        }
        match run.ends {
            Ending::Code(code) => drop(child.wait().exits_with(code)),
            Ending::Hang => child.wait_until("its last kernel", || {
                let truth = child.truth().unwrap();
                run.kernels
                    .iter()
                    .all(|(name, kernel)| started(&truth, name) >= kernel.count.given(""))
            }),
        }
        let truth = child.truth().unwrap();
        let stdout = child.stdout();
        for (name, kernel) in &run.kernels {
            assert_eq!(
                started(&truth, name),
                kernel.count.given(&stdout),
                "{name} in {child}"
            );
        }
        for dispatch in truth
            .started
            .iter()
            .filter(|dispatch| !dispatch.is_runtime_kernel())
        {
            let kernel = &run.kernels[dispatch.kernel.as_ref().unwrap()];
            assert_eq!(
                (dispatch.grid, dispatch.workgroup),
                (kernel.grid, kernel.workgroup),
                "{dispatch:?}"
            );
        }
        assert_eq!(child.is_running(), run.ends == Ending::Hang, "{child}");
    }
}

fn started(truth: &Truth, kernel: &str) -> usize {
    truth
        .started
        .iter()
        .filter(|dispatch| dispatch.is(kernel))
        .count()
}

fn features(env: &TestEnv, variant: Variant) {
    let mut parts =
        "copies windows events concurrency registered managed capacity cooperative cu_mask scratch scratch_on_streams"
            .to_owned();
    // printf needs atomics that hold against the host's, which the simulator cannot have on a process's own pages.
    let prints = variant.0 != "userptr";
    if prints {
        parts += " print";
    }
    // The programs of 6.3.3 are compiled with the headers of 5.2.3, which lack these.
    if env.release() == Release::Rocm7 {
        parts += " pool virtual_memory";
    }
    let run = start(env, "sim_features", variant)
        .args(parts.split(' '))
        .run()
        .success();
    let (greetings, passed): (Vec<_>, Vec<_>) = run
        .stdout
        .lines()
        .partition(|line| line.ends_with("greets"));
    assert_eq!(passed.join(" "), parts);
    assert_eq!(
        BTreeSet::from_iter(greetings).len(),
        if prints { 32 } else { 0 }
    );

    let truth = run.truth.unwrap();
    assert!(
        truth
            .events("copy")
            .any(|copy| copy["bytes"].as_u64() >= Some(1 << 20))
    );
    assert!(truth.events("cu_mask").any(|event| {
        event["mask"]
            .as_array()
            .unwrap()
            .iter()
            .any(|word| word != 0)
    }));
    assert_ne!(truth.events("scratch_request").count(), 0);
    assert_eq!(
        truth.events("queue_create").count(),
        truth.events("queue_destroy").count()
    );
}

fn rocminfo_lists_every_gpu(env: &TestEnv) {
    let newest = if matches!(env.release(), Release::Rocm5 | Release::AmdBuild) {
        "gfx90a"
    } else {
        "gfx942"
    };
    for (gpus, arch) in [(1, "gfx90a"), (3, "gfx90a"), (8, newest)] {
        let run = env
            .on_device(env.app("rocminfo"))
            .sim(["--gpus", &gpus.to_string(), "--arch", arch])
            .run();
        let run = run.success();
        let agents = run
            .stdout
            .lines()
            .filter(|line| line.split_whitespace().eq(["Name:", arch]));
        assert_eq!(agents.count(), gpus, "{run}");
    }
}

fn eight_gpus_reach_one_another(env: &TestEnv) {
    let run = env
        .on_device(env.app("sim_features"))
        .arg("peers")
        .sim(["--gpus", "8"])
        .run()
        .success();
    let kernels = run
        .truth
        .unwrap()
        .finished
        .into_iter()
        .filter(|dispatch| dispatch.is("add_one"));
    assert_eq!(
        kernels.map(|dispatch| dispatch.gpu).collect::<Vec<_>>(),
        [1, 2, 3, 4, 5, 6, 7, 0]
    );
}

/// While one program's kernel never ends, others come and go, on both releases.
fn processes_share_the_device(env: &TestEnv) {
    let script =
        r#"{ "$0" & } | { read ready; "$1" & "$2" & ROCR_VISIBLE_DEVICES=1 "$1" & wait; }"#;
    let others = Release::BOTH.map(|release| env.app_for(release, "inplace_update"));
    let command = env
        .on_device("sh")
        .args(["-c", script])
        .arg(env.app("spin_kernel"))
        .args(others);
    let run = command.sim(["--gpus", "2"]).run().success();
    assert_eq!(run.stdout, "OK\nOK\nOK\n");
    let truth = run.truth.unwrap();
    let updates: Vec<_> = truth
        .finished
        .iter()
        .filter(|dispatch| dispatch.is("inplace_add_one"))
        .collect();
    assert_eq!(
        updates
            .iter()
            .map(|dispatch| dispatch.pid)
            .collect::<BTreeSet<_>>()
            .len(),
        3
    );
    assert_eq!(
        [0, 1].map(|gpu| updates
            .iter()
            .filter(|dispatch| dispatch.gpu == gpu)
            .count()),
        [10, 5]
    );
    assert_eq!(started(&truth, "spin_on_flag"), 1);
}

fn processes_share_a_buffer(env: &TestEnv) {
    let run = env
        .on_device(env.app("sim_features"))
        .arg("share")
        .run()
        .success();
    assert_eq!(run.stdout, "borrow\nshare\n");
    let truth = run.truth.unwrap();
    assert_eq!(
        truth.events("ipc_import").next().unwrap()["pid"],
        truth.runs("add_one")[0].pid
    );
}

/// Without copy engines, kernels make the same copies.
fn memory_runs_out_and_copies_are_counted(env: &TestEnv) {
    for engines in ["1", "0"] {
        let command = env
            .on_device(env.app("sim_features"))
            .arg("tight")
            .env("HSA_ENABLE_SDMA", engines);
        let truth = command
            .sim(["--memory", "90M"])
            .run()
            .success()
            .truth
            .unwrap();
        assert_eq!(
            (truth.bytes_to_device() >> 20, truth.bytes_to_host()),
            (32, 8 << 20)
        );
    }
}

fn fork_and_exec_leave_the_device_usable(env: &TestEnv) {
    let run = env
        .on_device(env.app("sim_features"))
        .args(["children", "exec"])
        .run()
        .success();
    assert_eq!(run.stdout, "registered\nchildren\nregistered\n");
}

fn the_runtime_can_start_again(env: &TestEnv) {
    assert_eq!(
        env.on_device(env.app("sim_queues"))
            .arg("restart")
            .run()
            .success()
            .stdout,
        "OK\n"
    );
}

fn signals_carry_the_logged_times(env: &TestEnv) {
    let run = env
        .on_device(env.app("sim_queues"))
        .arg("times")
        .run()
        .success();
    let printed: Vec<u64> = run
        .stdout
        .split_whitespace()
        .map(|number| number.parse().unwrap())
        .collect();
    let [pid, queue, start_ticks, end_ticks, start_ns] = printed[..] else {
        panic!("{run}")
    };
    let dispatch = run
        .truth
        .unwrap()
        .finished
        .into_iter()
        .find(|dispatch| dispatch.is("count"))
        .unwrap();
    assert_eq!(
        (dispatch.pid.into(), dispatch.queue, dispatch.index),
        (pid, queue, 0)
    );
    assert_eq!(
        dispatch.end_ns,
        Some(dispatch.start_ns + 10 * (end_ticks - start_ticks))
    );
    assert!(
        dispatch.start_ns.abs_diff(start_ns) <= 10,
        "{dispatch:?} began at {start_ns}"
    );
}

fn each_mode_moves_the_read_index_in_its_own_way(env: &TestEnv) {
    for (mode, read_index) in [("launch", "11\n"), ("completion", "10\n"), ("by8", "8\n")] {
        let run = env
            .on_device(env.app("sim_queues"))
            .arg("read-index")
            .sim(["--read-index", mode])
            .run();
        assert_eq!(run.success().stdout, read_index, "{mode}");
    }
}

fn a_short_doorbell_is_forgiven_by_default(env: &TestEnv) {
    // The program takes it for a failure that its wait returns.
    let run = env.on_device(env.app("doorbell_short")).run().exits_with(1);
    assert_eq!(started(&run.truth.unwrap(), "ring_batch_item"), 8);
}

fn an_unknown_packet_is_fatal_and_named(env: &TestEnv) {
    for (first_word, name) in [
        ("0x9", "AQL packet of type 9"),
        ("0x630000", "AQL vendor packet of format 99"),
    ] {
        let run = env
            .on_device(env.app("sim_queues"))
            .args(["submit", first_word])
            .run()
            .exits_with(125);
        assert!(run.stderr.contains(name), "{run}");
        assert_eq!(
            run.truth.unwrap().events("fatal").next().unwrap()["message"],
            name
        );
    }
}
