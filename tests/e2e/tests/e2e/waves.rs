//! `--waves` says where the waves of a stalled queue are. The scenarios are those of `wave_hang`.

use std::fs;

use gpu_trace_e2e::dump_stage::{Answer, CHAIN, COLD, HungJob, Setting, gpu_trace};
use gpu_trace_e2e::waves::dump_and_compare;
use gpu_trace_e2e::{Release, Signal, Suite, TestEnv, places};
use serde_json::{Value, json};

use crate::record::{FILE, record};
use crate::stall::STALL;
use crate::watch::{Watcher, signal, watch};

pub fn add(suite: &mut Suite) {
    let mut add = |name: String, test: fn(&TestEnv, &str), arch: &'static str| {
        let test = suite.add_named(name, move |env| test(env, arch));
        test.on([Release::Rocm7]).needs_root().simulator_only();
    };
    for arch in ["gfx90a", "gfx942"] {
        add(format!("a_spin_on_{arch}"), a_spin, arch);
        add(format!("a_barrier_on_{arch}"), a_barrier, arch);
        add(format!("a_trap_on_{arch}"), a_trap, arch);
    }
    for arch in ["gfx950", "gfx1100", "gfx1201"] {
        add(format!("the_areas_of_{arch}"), the_areas, arch);
    }
    let test = suite.add(the_places_are_found_on_any_gpu);
    test.on([Release::Rocm7]).may_wedge();
    on_simulator(suite.add(a_gfx90a_has_ids_if_its_runtime_asked));
    on_simulator(suite.add(the_waves_settle_which_kernel_runs));
    on_simulator(suite.add(a_queue_without_waves_runs_nothing));
    on_simulator(suite.add(ranks_are_grouped_also_when_saved_and_redacted));
    on_simulator(suite.add(a_program_that_is_gone_still_names_its_kernel));
    on_simulator(suite.add(watch_looks_only_when_asked));
    on_simulator(suite.add(record_stores_the_places));
}

pub fn on_simulator(test: &mut gpu_trace_e2e::Test) {
    test.on([Release::Rocm7]).simulator_only();
}

/// `words` are variables, and then a scenario. It has reached `kernel` when this returns.
pub fn start<'a>(env: &'a TestEnv, sim: &[&str], words: &str, kernel: &str) -> HungJob<'a> {
    let mut words: Vec<_> = words.split(' ').collect();
    let scenario = words.pop().unwrap();
    let command = HungJob::command(env, Setting { sim, ..COLD }).args(words);
    HungJob::of(env, command.arg(env.app("wave_hang")).arg(scenario), 1).reached(kernel, 1)
}

/// The actions that the simulated driver has logged of debuggers.
pub fn debug_actions(stage: &HungJob) -> Vec<String> {
    let truth = stage.job.truth().unwrap();
    let actions = truth.events("debug").map(|it| it["action"].as_str());
    actions.flatten().map(String::from).collect()
}

/// Gives `wave_hang.hip:LINE` for the line that has a comment.
fn line_of(comment: &str) -> String {
    let source = fs::read_to_string(places::checkout().join("tests/apps/waves/wave_hang.hip"));
    let position = source.unwrap().lines().position(|it| it.ends_with(comment));
    format!("wave_hang.hip:{}", position.unwrap() + 1)
}

/// How many waves are in a state, on the line that has a comment.
fn count(answer: &Answer, state: &str, comment: &str) -> u64 {
    let line = line_of(comment);
    let groups = answer.json["processes"][0]["waves"].as_array().unwrap();
    let is_there = |group: &&Value| {
        let source_line = group["source_line"].as_str().unwrap_or_default();
        group["state"] == state && source_line.ends_with(&line)
    };
    let there = groups.iter().filter(is_there);
    there.filter_map(|group| group["count"].as_u64()).sum()
}

fn a_spin(env: &TestEnv, arch: &str) {
    let stage = start(env, &["--arch", arch], "spin", "stragglers");
    let has_ids = arch == "gfx942";
    let answer = dump_and_compare(&stage, has_ids, &[]);
    let finding = answer.first("kernel_not_finishing");
    assert_eq!(finding["kernels"], json!(["stragglers"]), "{answer}");
    assert_eq!(finding["alternatives"], json!([]), "{answer}");
    let place = "2 of 304 workgroups remain; 8 waves loop at wait_for_peer+0x";
    answer.has(
        "/findings/0/summary",
        &[place, &line_of("of wait_for_peer")],
    );
    answer.has(CHAIN, &["stragglers (running)", "8 waves loop"]);
    let names_them = finding["chain"].to_string().contains("workgroups 17, 211");
    assert_eq!(names_them, has_ids, "{answer}");
    for group in answer.json["processes"][0]["waves"].as_array().unwrap() {
        assert_eq!(group["kernel"], "stragglers", "{answer}");
        assert!(
            group["instruction"]
                .as_str()
                .is_some_and(|it| it.contains('_'))
        );
    }
    assert!(!answer.json["not_seen"].to_string().contains("wave pos"));
    signal(stage.pids[0], Signal::SIGUSR1);
    stage.job.wait().success();
}

fn a_barrier(env: &TestEnv, arch: &str) {
    let stage = start(env, &["--arch", arch], "barrier", "split");
    let has_ids = arch == "gfx942";
    let answer = dump_and_compare(&stage, has_ids, &[]);
    assert_eq!(count(&answer, "barrier", "of split"), 3, "{answer}");
    let summary = ["all 12 workgroups remain; 1 wave loops at split+0x"];
    answer.has("/findings/0/summary", &summary);
    let odd = if has_ids { " (workgroup (2,1,0))" } else { "" };
    let barrier = format!("{}: s_barrier{odd}\"", line_of("of split"));
    let places = [
        "1 wave loops",
        odd,
        "44 waves loop",
        "3 waves wait for a barrier",
        &barrier,
    ];
    answer.has(CHAIN, &places);
}

fn a_trap(env: &TestEnv, arch: &str) {
    let words = "HIP_SKIP_ABORT_ON_GPU_ERROR=1 HSA_DISABLE_COREDUMP_ON_EXCEPTION=1 trap";
    let stage = start(env, &["--arch", arch], words, "queue_error");
    let answer = dump_and_compare(&stage, arch == "gfx942", &[]);
    assert_eq!(answer.first("kernel_trap")["certainty"], "proven");
    assert_eq!(count(&answer, "trapped", "the trap"), 1, "{answer}");
    answer.has(CHAIN, &["1 wave has trapped at trapping+0x", "s_trap 2"]);
}

/// The interpreter does not run these kernels, so the simulator makes their waves up.
fn the_areas(env: &TestEnv, arch: &str) {
    let sim = [
        "--arch",
        arch,
        "--skip-kernels",
        "--inject",
        "stuck-kernel=split",
    ];
    let stage = start(env, &sim, "barrier", "split");
    let answer = dump_and_compare(&stage, true, &[]);
    answer.has(CHAIN, &["split (running)", "all 12 workgroups remain"]);
}

fn the_places_are_found_on_any_gpu(env: &TestEnv) {
    let stage = start(env, &[], "barrier", "split");
    let answer = stage.dump(&["--waves"]);
    answer.has(
        CHAIN,
        &["all 12 workgroups remain", "wait for a barrier at split+0x"],
    );
    let page = stage.dump_command(&["--waves", "-v"]).run().exits_with(1);
    assert!(
        page.stdout.matches("wait for a barrier").count() == 2,
        "{page}"
    );
}

fn a_gfx90a_has_ids_if_its_runtime_asked(env: &TestEnv) {
    let stage = start(env, &[], "HSA_ENABLE_DEBUG=1 spin", "stragglers");
    stage.dump(&["--waves"]).has(CHAIN, &["workgroups 17, 211"]);
}

/// With this read index, the ring looks as it would if the kernel behind were stuck.
fn the_waves_settle_which_kernel_runs(env: &TestEnv) {
    let stage = start(env, &["--read-index", "launch"], "spin", "stragglers");
    let unaided = stage.dump(&[]);
    assert_eq!(unaided.json["findings"][0]["kernels"][0], "all_reduce");
    let offer = format!("`gpu-trace dump -p {} --waves`", stage.pids[0]);
    unaided.has("/findings/0/next_steps", &[&offer]);
    assert!(debug_actions(&stage).is_empty());

    let answer = stage.dump(&["--waves"]);
    let finding = answer.first("kernel_not_finishing");
    assert_eq!(finding["kernels"], json!(["stragglers"]), "{answer}");
    assert!(!finding["next_steps"].to_string().contains("--waves"));
}

/// The driver's count cannot show that on this GPU.
fn a_queue_without_waves_runs_nothing(env: &TestEnv) {
    let sim = ["--arch", "gfx942", "--inject", "freeze=stragglers"];
    let stage = start(env, &sim, "spin", "fault_start");
    stage.dump(&[]).first("kernel_not_finishing");
    let answer = stage.dump(&["--waves"]);
    let alternatives = answer.first("queue_not_fetching")["alternatives"].to_string();
    assert!(!alternatives.contains("kernel_not_finishing"), "{answer}");
}

fn ranks_are_grouped_also_when_saved_and_redacted(env: &TestEnv) {
    // The last rank's kernel is the same, and gets no further than its first instruction.
    let sim = &["--inject", "stuck-kernel=split,skip=2"];
    let stage = HungJob::new(env, Setting { sim, ..COLD }, &["wave_hang barrier"; 3]);
    let stage = stage.reached("split", 3);
    let answer = stage.dump(&["--waves", "-o", "node.json"]);
    let places = [
        "4 waves stand still at split+0x0",
        "are alike",
        "44 waves loop",
    ];
    answer.has(CHAIN, &places);
    let report = Answer::of(gpu_trace(env, &["report", "node.json"]));
    assert_eq!(report.json["findings"], answer.json["findings"]);
    assert_eq!(report.json["processes"], answer.json["processes"]);

    let export = "export node.json --format html --redact -o page.html";
    let words: Vec<_> = export.split(' ').collect();
    gpu_trace(env, &words).run().success();
    let page = fs::read_to_string(env.path("page.html")).unwrap();
    assert!(page.contains(&line_of("of split")) && !page.contains("tests/apps"));
}

fn a_program_that_is_gone_still_names_its_kernel(env: &TestEnv) {
    let copy = env.path("copy");
    fs::copy(env.app("wave_hang"), &copy).unwrap();
    let command = HungJob::command(env, COLD).arg(&copy).arg("barrier");
    let stage = HungJob::of(env, command, 1).reached("split", 1);
    fs::remove_file(copy).unwrap();
    let answer = stage.dump(&["--waves"]);
    answer.has(
        CHAIN,
        &["split (running)", "44 waves loop at split+0x", "s_barrier"],
    );
    assert_eq!(
        answer.json["processes"][0]["waves"][0]["source_line"],
        json!(null)
    );
}

fn watch_looks_only_when_asked(env: &TestEnv) {
    let stage = start(env, &[], "spin", "stragglers");
    let watcher = |options| Watcher::start(env, watch(env, stage.pids[0], options));
    let plain = watcher("--no-ebpf");
    assert!(plain.line(0).contains("has not finished"));
    plain.end(Signal::SIGINT, 1);
    assert!(debug_actions(&stage).is_empty());

    let asked = watcher("--no-ebpf --waves");
    let line = asked.line(0);
    assert!(line.contains("8 waves loop at wait_for_peer"), "{line}");
    signal(stage.pids[0], Signal::SIGUSR1);
    asked.line(1);
    let sessions = debug_actions(&stage)
        .into_iter()
        .filter(|it| it == "enable");
    assert_eq!(sessions.count(), 1);
}

fn record_stores_the_places(env: &TestEnv) {
    let mut job = record(env, &format!("--waves {STALL}"), "wave_hang spin").spawn();
    let pid = job.wait_ready();
    job.wait_for_output("8 waves loop at wait_for_peer");
    signal(pid, Signal::SIGUSR1);
    job.wait().success();
    let report = gpu_trace(env, &["report", FILE, "--json"]).run();
    let json: Value = serde_json::from_str(&report.stdout).unwrap();
    assert!(
        json["findings"][0]
            .to_string()
            .contains("2 of 304 workgroups remain")
    );
    assert_eq!(json["processes"].as_array().unwrap().len(), 1, "{report}");
}
