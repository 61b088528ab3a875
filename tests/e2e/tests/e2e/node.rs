//! `gpu-trace record -a`, from outside the simulator, as a host traces containers.
//!
//! It sees the processes of other tests too, so these look only at their own, and set a stall time that none reaches.

use std::fs;

use gpu_trace_e2e::{Child, Recording, Release, Signal, Suite, TestEnv};

use crate::doorbell::{Ringer, interposed};
use crate::record::{FILE, end, recording};

pub fn add(suite: &mut Suite) {
    // Alone, as a program that starts on a starved machine can launch before the probes have reached its runtime.
    // All alone, as `record -a` wakes the agents in other tests' programs.
    suite
        .add(later_programs_on_two_releases_are_recorded)
        .on([Release::Rocm7])
        .needs_root()
        .alone();
    suite
        .add(a_program_that_already_runs_is_recorded)
        .needs_root()
        .may_wedge()
        .alone();
    suite
        .add(an_interposers_over_advance_is_found)
        .needs_root()
        .may_wedge()
        .alone();
    suite
        .add(it_waits_without_a_gpu_until_its_time_is_up)
        .without_device()
        .needs_root()
        .simulator_only()
        .alone();
    suite
        .add(the_bare_command_shows_a_live_table)
        .on([Release::Rocm5])
        .needs_root()
        .alone();
}

fn start(env: &TestEnv) -> Child {
    let collector = env
        .on_host(env.gpu_trace())
        .args(["record", "-a", "--stall", "1h", "-o", FILE])
        .spawn();
    collector.wait_for_output("Recording the whole node");
    collector
}

fn stop(env: &TestEnv, collector: &Child) -> Recording {
    collector.signal_group(Signal::SIGINT);
    collector.wait().success();
    let recording = recording(env);
    recording.assert_consistent();
    assert_eq!(recording.metadata("gpu_trace_complete"), "1");
    recording
}

fn later_programs_on_two_releases_are_recorded(env: &TestEnv) {
    let collector = start(env);
    let programs = [
        env.on_device(env.app_for(Release::Rocm7, "threads_launch"))
            .args(["4", "250"])
            .spawn(),
        env.on_device(env.app_for(Release::Rocm5, "graph_batch"))
            .arg("300")
            .spawn(),
    ];
    let runs = programs.map(|program| program.wait().success());
    let recording = stop(env, &collector);
    assert!(
        collector.stdout().contains("thread_tick") && collector.stdout().contains("For GPU times"),
        "{collector}"
    );

    for truth in runs.iter().flat_map(|run| &run.truth) {
        recording.assert_launches_match(truth);
    }
    for (program, kernel, launches) in [
        ("threads_launch 4 250", "thread_tick", 1000),
        ("graph_batch 300", "graph_link", 300),
    ] {
        let pid: u32 = recording.value(&format!(
            "select pid from processes where command like '%/{program}'"
        ));
        let launched = format!(
            "samples where pid = {pid} and name = '{kernel}' and extdata ->> 'seen_by' = 'ebpf'"
        );
        assert_eq!(recording.count(&launched), launches);
        assert_eq!(
            recording.count(&format!(
                "rocpd_info_process where pid = {pid} and extdata ->> 'exit_code' = 0"
            )),
            1
        );
        assert_eq!(recording.count(&format!("kernels where pid = {pid}")), 0);
        for call in [
            "name = 'AMDKFD_IOC_CREATE_QUEUE'",
            "name = 'hsa_queue_create'",
            "extdata ->> 'signal_wait'",
        ] {
            assert!(
                recording.count(&format!("regions where pid = {pid} and {call}")) > 0,
                "{call} of {program}"
            );
        }
    }
}

fn a_program_that_already_runs_is_recorded(env: &TestEnv) {
    let mut program = env
        .on_device(env.app("doorbell_faults"))
        .arg("gated")
        .spawn();
    let pid = program.wait_ready();
    let collector = start(env);
    fs::write(env.path("open"), "").unwrap();
    program.wait_ready();
    let recording = stop(env, &collector);

    // Its second round, of which the gate still runs. A launch behind the gate may follow.
    let launches = recording
        .launches()
        .into_iter()
        .filter(|launch| launch.pid == pid && launch.index >= 7);
    let second_round: Vec<_> = launches
        .take(6)
        .map(|launch| (launch.name, launch.tid))
        .collect();
    assert_eq!(
        second_round,
        ["count", "count", "count", "count", "count", "gate"].map(|name| (name.into(), pid))
    );
    let ending = format!("select extdata ->> 'ending' from rocpd_info_process where pid = {pid}");
    assert_eq!(recording.value::<String>(&ending), "still_running");
    fs::write(env.path("open-again"), "").unwrap();
    program.wait().success();
}

fn an_interposers_over_advance_is_found(env: &TestEnv) {
    let collector = start(env);
    let program = env
        .on_device(env.app("doorbell_faults"))
        .args(["lapped", "60000"]);
    let mut program = interposed(env, program, true).expects_violation().spawn();
    let pid = program.wait_ready();
    collector.wait_for_output(&format!("doorbell_over_advance in process {pid}"));
    end(pid);

    let findings: Vec<_> = stop(env, &collector)
        .findings()
        .into_iter()
        .filter(|found| found.pid == pid)
        .collect();
    assert_eq!(findings.len(), 1, "{findings:?}");
    Ringer::only(&program.stdout()).assert_blamed(&findings[0], 1, 0);
}

fn it_waits_without_a_gpu_until_its_time_is_up(env: &TestEnv) {
    let run = env
        .on_host(env.gpu_trace())
        .args(["record", "-a", "--duration", "300ms", "-o", FILE])
        .run()
        .success();
    assert!(
        run.stderr.contains("cargo xtask demo") && run.stderr.contains("Waiting all the same"),
        "{run}"
    );
    let time = |tag| recording(env).metadata(tag).parse::<u64>().unwrap();
    assert!(time("gpu_trace_end") - time("gpu_trace_start") >= 300_000_000);
}

fn the_bare_command_shows_a_live_table(env: &TestEnv) {
    let inside = r#"stty rows 50 cols 120; echo $$ >pid; exec "$GPU_TRACE""#;
    let terminal = env.on_host("script").args([
        "--quiet",
        "--return",
        "--flush",
        "--command",
        inside,
        "/dev/null",
    ]);
    let terminal = terminal
        .env("GPU_TRACE", env.gpu_trace())
        .env("TERM", "xterm")
        .env("SHELL", "/bin/sh")
        .spawn();
    terminal.wait_for_output("Recording the whole node");
    let program = env
        .on_device(env.app("doorbell_corners"))
        .args(["slow", "7", "1"])
        .spawn();
    for part in [
        "7  gate",
        "doorbell_corners slow 7 1",
        "MAX DEPTH",
        "WAIT TIME",
        "For GPU times",
    ] {
        terminal.wait_for_output(part);
    }
    terminal.wait_until("a redraw", || terminal.stdout().contains("\x1b["));
    assert!(program.is_running(), "{program}");

    env.on_host("sh")
        .args(["-c", "kill -INT $(cat pid)"])
        .run()
        .success();
    let run = terminal.wait().success();
    assert!(
        run.stdout
            .lines()
            .last()
            .is_some_and(|line| line.contains("Wrote gpu-trace-")),
        "{run}"
    );
}
