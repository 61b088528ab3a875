//! Another tool traces the same process, and both get their results. In AMD's builds, rocprofiler-sdk is loaded first.

use gpu_trace_e2e::{Command, Finished, Recording, Release, Suite, TestEnv};

use crate::attach::{finish, ready, record_until};
use crate::record::{FILE, recording};
use crate::replay::{assert_remarks_on, steps};

const PROFILER: &str = "libprofiling_tool.so";
const INTERPOSER: &str = "libinterposer.so";
const ONE_PASS: &str = "--pmc SQ_WAVES";
const THREE_PASSES: &str = "--pmc SQ_WAVES --pmc SQ_WAVES SQ_INSTS_VALU";
/// Each scenario of `replay` launches `step` this often.
const LAUNCHES: usize = 3;

/// This says where the other tool lies.
#[derive(Clone, Copy, Debug)]
enum Order {
    Beneath,
    Above,
}

pub fn add(suite: &mut Suite) {
    for order in [Order::Beneath, Order::Above] {
        let mut add = |name: &str, tool, test: fn(&TestEnv, &str, Order)| {
            let name = format!("{name} {order:?}").to_lowercase();
            suite
                .add_named(name, move |env| test(env, tool, order))
                .on([Release::Rocm7])
                .simulator_only();
        };
        add("timing with a profiler", PROFILER, both_time_every_kernel);
        add(
            "counting with a profiler",
            PROFILER,
            the_tool_sees_each_launch_once,
        );
        add(
            "counting with an interposer",
            INTERPOSER,
            the_tool_sees_each_launch_once,
        );
    }
    suite
        .add(more_packets_than_fit_are_all_counted)
        .on([Release::Rocm7])
        .simulator_only();
    suite.add(roctx_serves_two_callbacks).on([Release::Rocm7]);
    suite
        .add(attaching_counts_on_an_intercept_queue)
        .on([Release::Rocm7])
        .needs_root();
}

fn with_tool<'a>(env: &TestEnv, command: Command<'a>) -> Command<'a> {
    command
        .env("INTERPOSER_FAULT", "0")
        .env("ROC_ENABLE_LARGE_BAR", "0")
        .env("MAPPINGS", env.app("libdriver_mappings.so"))
        .sim(["--strict-doorbell"])
}

fn record<'a>(
    env: &'a TestEnv,
    tool: &str,
    order: Order,
    options: &str,
    line: &str,
) -> Command<'a> {
    let tools = match order {
        Order::Beneath => "$0 $HSA_TOOLS_LIB",
        Order::Above => "$HSA_TOOLS_LIB $0",
    };
    let script = format!(r#"LD_PRELOAD="$MAPPINGS" HSA_TOOLS_LIB="{tools}" exec "$@""#);
    let mut words = line.split(' ');
    with_tool(env, env.on_device(env.gpu_trace()))
        .args(["record", "--force", "--exact", "--no-ebpf", "-o", FILE])
        .args(options.split_whitespace())
        .args(["--", "sh", "-c", &script])
        .arg(env.app(tool))
        .arg(env.app(words.next().unwrap()))
        .args(words)
}

/// Returns what the tool says that it saw.
fn tools_result(run: &Finished) -> &str {
    let line = run
        .stderr
        .lines()
        .find(|line| line.starts_with("the tool saw"));
    line.unwrap_or_else(|| panic!("{run}"))
}

#[track_caller]
fn assert_tool_saw_every_kernel(run: &Finished, recording: &Recording) {
    let kernels = recording.count("kernels");
    let expected = format!("the tool saw {kernels} kernels, timed {kernels}");
    assert!(
        tools_result(run).starts_with(&expected),
        "{expected}\n{run}"
    );
}

fn both_time_every_kernel(env: &TestEnv, tool: &str, order: Order) {
    let run = record(env, tool, order, "", "threads_launch 4 200")
        .run()
        .success();
    let recording = recording(env);
    recording.assert_sound();
    recording.assert_kernels_match(run.truth.as_ref().unwrap());
    assert_tool_saw_every_kernel(&run, &recording);
}

fn the_tool_sees_each_launch_once(env: &TestEnv, tool: &str, order: Order) {
    let alone = with_tool(env, env.on_device(env.app("replay")))
        .arg("plain")
        .env("HSA_TOOLS_LIB", env.app(tool))
        .run()
        .success();
    for (counters, passes, scenario) in [
        (ONE_PASS, 1, "plain"),
        (THREE_PASSES, 3, "plain"),
        (THREE_PASSES, 3, "dependents"),
    ] {
        let options = format!("{counters} --kernel-include-regex step");
        let run = record(env, tool, order, &options, &format!("replay {scenario}"))
            .run()
            .success();
        let recording = recording(env);
        recording.assert_sound();
        assert_eq!(
            steps(run.truth.as_ref().unwrap()).len(),
            LAUNCHES * passes,
            "{run}"
        );
        let waves: Vec<f64> = recording
            .column("select value from counters_collection where counter_name = 'SQ_WAVES'");
        assert_eq!(waves, [4.0; LAUNCHES], "{run}");
        if scenario == "plain" {
            assert_eq!(tools_result(&run), tools_result(&alone));
        }
    }
}

/// The tool makes two packets of each launch, and the ring has 64 slots.
fn more_packets_than_fit_are_all_counted(env: &TestEnv) {
    let line = "soak_producers producers 4 100 100";
    let run = record(env, PROFILER, Order::Beneath, ONE_PASS, line)
        .run()
        .success();
    let recording = recording(env);
    assert_eq!(recording.count("counters_collection where value = 1"), 400);
    assert_tool_saw_every_kernel(&run, &recording);
    // Thread N launches workgroups of N.
    let launchers: Vec<String> =
        recording.column("select distinct 'thread ' || workgroup_x || ' is ' || tid from kernels");
    assert_eq!(launchers.len(), 4);
    assert!(
        launchers.iter().all(|line| run.stdout.contains(line)),
        "{launchers:?}\n{run}"
    );
}

fn attaching_counts_on_an_intercept_queue(env: &TestEnv) {
    let command = with_tool(env, env.on_device("sh"))
        .args(["-c", r#"LD_PRELOAD="$MAPPINGS" exec "$0" threads 2"#])
        .arg(env.app("attach_target"))
        .env("HSA_TOOLS_LIB", env.app(PROFILER));
    let (program, pid) = ready(command);
    let options = format!("-p {pid} --exact --no-ebpf");
    let counted = record_until(
        env,
        "1.db",
        &format!("{options} {ONE_PASS}"),
        "counters_collection",
    );
    assert_eq!(counted.count("counters_collection where value != 1"), 0);
    let timed = record_until(env, "2.db", &options, "kernels");
    finish(env, &program, &[&timed]);
}

/// The program checks that the other tool's callback heard of every mark.
fn roctx_serves_two_callbacks(env: &TestEnv) {
    let markers = |mode| {
        let line = format!("timeline_markers {mode}");
        crate::record::record(env, "--exact --no-ebpf --marker-trace", &line).run()
    };
    markers("retake").success();
    assert_eq!(
        recording(env).count("regions where extdata ->> 'message' = 'step'"),
        60
    );
    let run = markers("seize").exits_with(2);
    assert_eq!(run.stdout, "OK\n");
    assert_remarks_on(&recording(env), "another tool took roctx's callback");
}
