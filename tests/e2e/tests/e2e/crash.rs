//! `record`, with default flags, says which kernel faulted and on what, or which allocation a process did not survive.

use std::fs;

use gpu_trace_e2e::attach::collector;
use gpu_trace_e2e::recording::Finding;
use gpu_trace_e2e::{Command, Finished, Release, Suite, TestEnv};
use serde_json::json;

use crate::doorbell::only_finding;
use crate::record::{FILE, record, recording, report};

const SMALL_GPU: [&str; 2] = ["--memory", "128M"];

pub fn add(suite: &mut Suite) {
    // ROCm 5 can miss the fault and wait for ever, with no tracer too. On 6.3.3 the runtime aborts.
    suite
        .add(a_store_to_freed_memory_names_its_launch_and_its_block)
        .on([Release::Rocm7, Release::Rocm6])
        .may_wedge();
    suite
        .add(a_trap_names_only_the_kernel_of_its_queue)
        .may_wedge();
    suite
        .add(a_fault_beside_another_kernel_names_both)
        .on([Release::Rocm7])
        .simulator_only();
    suite
        .add(a_stray_address_is_placed)
        .on([Release::Rocm7])
        .simulator_only();
    suite
        .add(a_fault_in_a_replay_names_its_kernel)
        .on([Release::Rocm7])
        .simulator_only();
    suite
        .add(a_queue_without_a_callback_still_aborts)
        .on([Release::Rocm7])
        .simulator_only();
    suite
        .add(unpinned_memory_is_a_freed_block)
        .on([Release::Rocm7])
        .simulator_only();
    suite
        .add(a_reset_is_a_finding)
        .on([Release::Rocm7])
        .simulator_only();
    suite
        .add(a_fault_without_the_agent_has_its_page)
        .on([Release::Rocm7])
        .needs_root()
        .simulator_only();
    suite
        .add(a_reset_without_the_agent_is_a_finding)
        .on([Release::Rocm7])
        .needs_root()
        .simulator_only();
    suite
        .add(a_block_from_before_an_attach_is_known_once_freed)
        .on([Release::Rocm7])
        .needs_root()
        .simulator_only();
    suite
        .add(a_trap_on_a_queue_from_before_an_attach_is_a_finding)
        .on([Release::Rocm7, Release::Rocm6])
        .needs_root()
        .simulator_only();
    suite
        .add(a_full_gpu_is_a_finding_if_the_process_fails)
        .on([Release::Rocm7])
        .simulator_only();
    suite
        .add(a_full_gpu_is_a_remark_if_the_process_survives)
        .on([Release::Rocm7])
        .simulator_only();
    suite
        .add(a_request_beyond_the_gpu_is_a_finding)
        .on([Release::Rocm7, Release::Rocm6, Release::AmdBuild])
        .simulator_only();
    suite
        .add(a_first_call_beyond_the_gpu_is_a_finding)
        .on([Release::Rocm7])
        .simulator_only();
    suite
        .add(a_refused_first_call_keeps_its_error_and_counts_once)
        .on([Release::Rocm7, Release::Rocm6]);
}

/// Runs a command that must fail, and returns its finding, which must have been announced and lead the report.
#[track_caller]
pub fn crash(env: &TestEnv, command: Command, kind: &str) -> (Finished, Finding, String) {
    let run = command.run();
    assert_ne!(run.code, 0, "{run}");
    let finding = only_finding(env);
    assert_eq!(finding.kind, kind, "{run}");
    let summary = finding.extdata["summary"].as_str().unwrap().to_owned();
    assert_eq!(run.stderr.matches(&summary).count(), 1, "{run}");
    let report = report(env);
    let first_line = report.lines().next().unwrap();
    assert!(
        first_line.starts_with(kind) && first_line.ends_with(&summary),
        "{report}"
    );
    assert_ne!(finding.extdata["next_steps"], json!([]));
    (run, finding, summary)
}

fn a_store_to_freed_memory_names_its_launch_and_its_block(env: &TestEnv) {
    let command = record(env, "", "crash freed").unprivileged();
    let (run, finding, summary) = crash(env, command, "memory_fault");
    let address = run.stdout.lines().next().unwrap();
    let expected = format!(
        "a memory fault on GPU 0 in launch 3 of store, at {address}, in a block of 16.0 MiB that was freed "
    );
    assert!(summary.starts_with(&expected), "{run}");
    assert_eq!(finding.extdata["kernels"], json!(["store"]));
    let recording = recording(env);
    assert_eq!(recording.count("kernels where name = 'store'"), 2);
    if let Some(truth) = &run.truth {
        recording.assert_kernels_match(truth);
    }

    let export = [
        "export",
        "--redact",
        "--format",
        "rocpd",
        "-o",
        "redacted.db",
        FILE,
    ];
    env.on_host(env.gpu_trace()).args(export).run().success();
    let redacted = env
        .on_host(env.gpu_trace())
        .args(["report", "redacted.db"])
        .run()
        .success();
    assert!(redacted.stdout.starts_with("memory_fault"), "{redacted}");
}

fn a_trap_names_only_the_kernel_of_its_queue(env: &TestEnv) {
    let (run, finding, summary) = crash(env, record(env, "", "crash trap"), "kernel_trap");
    assert!(summary.ends_with("on GPU 0 in launch 3 of check."), "{run}");
    assert_eq!(finding.extdata["kernels"], json!(["check"]));
    assert_eq!(recording(env).count("kernels where name = 'check'"), 2);
}

fn a_fault_beside_another_kernel_names_both(env: &TestEnv) {
    let command = record(env, "", "crash rival 1").sim(["--gpus", "2", "--read-index", "launch"]);
    let (run, finding, summary) = crash(env, command, "memory_fault");
    let mut kernels: Vec<String> =
        serde_json::from_value(finding.extdata["kernels"].clone()).unwrap();
    kernels.sort();
    assert_eq!(kernels, ["gate", "store"], "{run}");
    assert!(
        summary.contains("on GPU 1 in ") && summary.contains(" or "),
        "{run}"
    );
}

fn a_stray_address_is_placed(env: &TestEnv) {
    for (line, place) in [
        (
            "crash far",
            "GiB before the start of the nearest block, of ",
        ),
        ("crash null", "at 0x0, as from a null pointer."),
    ] {
        let command = record(env, "", line).sim(["--read-index", "by8"]);
        let (run, _, summary) = crash(env, command, "memory_fault");
        assert!(
            summary.contains("in launch 3 of store, ") && summary.contains(place),
            "{run}"
        );
    }
}

fn a_fault_in_a_replay_names_its_kernel(env: &TestEnv) {
    for (fault, kind) in [
        ("memory-fault=store", "memory_fault"),
        ("wave-trap=store", "kernel_trap"),
    ] {
        let options = "--pmc SQ_WAVES --pmc SQ_INSTS_VALU";
        let command = record(env, options, "crash healthy").sim(["--inject", fault]);
        let (run, finding, _) = crash(env, command, kind);
        assert_eq!(finding.extdata["kernels"], json!(["store"]), "{run}");
    }
}

fn a_queue_without_a_callback_still_aborts(env: &TestEnv) {
    let command =
        record(env, "", "doorbell_faults steps").sim(["--inject", "wave-trap=count,skip=4"]);
    let (run, _, summary) = crash(env, command, "kernel_trap");
    assert!(summary.ends_with("in launch 5 of count."), "{run}");
    assert!(
        run.stderr
            .contains("inactivated due to async error:\n\tHSA_STATUS_ERROR_EXCEPTION"),
        "{run}"
    );
}

fn a_reset_is_a_finding(env: &TestEnv) {
    let command = record(env, "", "crash healthy").sim(["--inject", "gpu-reset=store"]);
    let (run, finding, _) = crash(env, command, "gpu_reset");
    assert_eq!(finding.extdata["kernels"], json!(["store"]), "{run}");
}

fn a_fault_without_the_agent_has_its_page(env: &TestEnv) {
    let (run, _, summary) = crash(
        env,
        record(env, "--no-agent", "crash freed"),
        "memory_fault",
    );
    let address = run.stdout.lines().next().unwrap();
    let end = format!("at {address}, and the process has ended.");
    assert!(summary.ends_with(&end), "{run}");
}

fn a_reset_without_the_agent_is_a_finding(env: &TestEnv) {
    let command = record(env, "--no-agent", "crash healthy").sim(["--inject", "gpu-reset=store"]);
    let (run, _, summary) = crash(env, command, "gpu_reset");
    assert!(summary.starts_with("its GPU was reset"), "{run}");
}

/// Attaches to a program that then crashes, and returns the collector's run and its finding's summary.
fn crash_after_an_attach(env: &TestEnv, mode: &str) -> (Finished, String) {
    let mut program = env.on_device(env.app("crash")).arg(mode).spawn();
    let pid = program.wait_ready();
    let collector = collector(env, FILE, &format!("-p {pid} --exact")).spawn();
    collector.wait_for_output("Ctrl-C ends it");
    fs::write(env.path("go"), "").unwrap();
    let run = collector.wait();
    let summary = only_finding(env).extdata["summary"].to_string();
    (run, summary)
}

fn a_trap_on_a_queue_from_before_an_attach_is_a_finding(env: &TestEnv) {
    let (run, summary) = crash_after_an_attach(env, "trap_on_request");
    assert!(
        summary.contains("a trap on GPU 0 in ") && summary.contains("check"),
        "{run}"
    );
}

fn a_block_from_before_an_attach_is_known_once_freed(env: &TestEnv) {
    let (run, summary) = crash_after_an_attach(env, "freed_on_request");
    assert!(
        summary.contains("in a block of 16.0 MiB that was freed"),
        "{run}"
    );
}

/// Without root, there is no eBPF to tell how a shell's child ended.
fn under_a_shell<'a>(env: &'a TestEnv, mode: &str) -> Command<'a> {
    env.on_device(env.gpu_trace())
        .args([
            "record",
            "--force",
            "-o",
            FILE,
            "--",
            "sh",
            "-c",
            "\"$0\" \"$1\"; exit",
        ])
        .arg(env.app("crash"))
        .arg(mode)
        .sim(SMALL_GPU)
        .unprivileged()
}

fn a_full_gpu_is_a_finding_if_the_process_fails(env: &TestEnv) {
    for command in [under_a_shell(env, "full"), under_a_shell(env, "full_abort")] {
        let (run, _, summary) = crash(env, command, "out_of_memory");
        let blocks: f64 = run.stdout.split(' ').next().unwrap().parse().unwrap();
        let start =
            "an allocation of 8.0 MiB on GPU 0 failed, and the process then failed; it held ";
        let rest = summary
            .strip_prefix(start)
            .unwrap_or_else(|| panic!("{run}"));
        let (held, _) = rest
            .split_once(" MiB of 128.0 MiB")
            .unwrap_or_else(|| panic!("{run}"));
        let held: f64 = held.parse().unwrap();
        assert!((16.0 + 8.0 * blocks..=128.0).contains(&held), "{run}");
    }
}

fn a_full_gpu_is_a_remark_if_the_process_survives(env: &TestEnv) {
    for mode in ["full_survived", "full_left"] {
        let run = under_a_shell(env, mode).run().success();
        let recording = recording(env);
        assert!(recording.findings().is_empty(), "{run}");
        let remark = "had 1 failed allocation for lack of GPU memory, the last of 8.0 MiB.";
        assert!(
            recording.remarks().iter().any(|it| it.ends_with(remark)),
            "{run}"
        );
    }
}

fn a_request_beyond_the_gpu_is_a_finding(env: &TestEnv) {
    for mode in ["oversized", "pitched", "managed", "first plain"] {
        assert_lacks_a_tebibyte(env, record(env, "", &format!("crash {mode}")));
    }
}

#[track_caller]
fn assert_lacks_a_tebibyte(env: &TestEnv, command: Command) {
    let (run, _, summary) = crash(env, command, "out_of_memory");
    assert!(
        summary.starts_with("an allocation of 1.0 TiB on GPU 0 failed"),
        "{run}"
    );
}

fn a_first_call_beyond_the_gpu_is_a_finding(env: &TestEnv) {
    for function in ["plain", "managed", "async", "flags", "pitched", "volume"] {
        let line = format!("crash first {function}");
        assert_lacks_a_tebibyte(env, record(env, "", &line).unprivileged());
    }
}

/// With `--hip-trace`, the call comes through the dispatch table too.
fn a_refused_first_call_keeps_its_error_and_counts_once(env: &TestEnv) {
    for options in ["", "--hip-trace"] {
        let run = record(env, options, "crash first_survived").run().success();
        let recording = recording(env);
        assert!(recording.findings().is_empty(), "{run}");
        let remark = "had 1 failed allocation for lack of GPU memory, the last of 1.0 TiB.";
        assert!(
            recording.remarks().iter().any(|it| it.ends_with(remark)),
            "{run}"
        );
    }
}

fn unpinned_memory_is_a_freed_block(env: &TestEnv) {
    let (run, _, summary) = crash(env, record(env, "", "crash unpinned"), "memory_fault");
    assert!(
        summary.contains("in a block of 3.0 MiB that was freed"),
        "{run}"
    );
}
