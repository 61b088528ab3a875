//! `dump`, `watch` and `report` on jobs that hang in the real RCCL. The scenarios are those of `rccl_job`.

mod cases;
mod stage;

use std::{env, fs};

use gpu_trace_e2e::dump_stage::{Answer, CHAIN, HungJob, gpu_trace, python_words};
use gpu_trace_e2e::rccl::Ranks;
use gpu_trace_e2e::waves::dump_and_compare;
use gpu_trace_e2e::{Signal, Suite, TestEnv, places};
use serde_json::{Value, json};
use xtask::test_run;

use self::stage::{WINDOW, assert_suspects, command, once_stuck, staged, start, watcher};
use crate::watch::signal;

const TWO_NODES: Ranks = Ranks {
    nodes: 2,
    per_node: 2,
};
pub fn add(suite: &mut Suite) {
    cases::add_main(suite);
    suite
        .add(a_wrong_size_is_named_saved_and_redacted)
        .with_rccl();
    suite
        .add(a_hang_in_set_up_is_found_and_is_an_incident)
        .with_rccl();
    suite.add(a_long_collective_is_running).with_rccl();
    suite.add(merged_dumps_name_the_dead_links).with_rccl();
    suite.add(a_disturbed_layout_is_not_guessed).with_rccl();
    let on_gfx90a = |env: &TestEnv| the_waves_of_a_hang_are_found(env, "gfx90a");
    let on_gfx942 = |env: &TestEnv| the_waves_of_a_hang_are_found(env, "gfx942");
    suite.add_named("waves_on_gfx942", on_gfx942).with_rccl();
    if env::var_os(test_run::ALL_OF_RCCL).is_none() {
        return;
    }
    cases::add_others(suite);
    suite.add_named("waves_on_gfx90a", on_gfx90a).with_rccl();
    suite.add(merged_dumps_name_an_absent_rank).with_rccl();
    suite.add(a_rank_at_work_is_only_noted).with_rccl();
    suite.add(a_slow_set_up_is_no_incident).with_rccl();
    suite.add(a_killed_rank_is_named).with_rccl();
    suite.add(two_stalls_are_two_incidents).with_rccl();
    suite.add(threads_can_be_the_ranks).with_rccl();
    suite.add(the_read_index_does_not_matter).with_rccl();
    suite.add(a_python_rank_holds_the_gil).with_rccl();
    suite.add(a_renamed_library_is_found).with_rccl();
}

fn the_waves_of_a_hang_are_found(env: &TestEnv, arch: &str) {
    let ranks = Ranks::on_one_node(2);
    let stage = staged(
        env,
        ranks,
        command(env, ranks, "order").sim(["--arch", arch]),
    );
    once_stuck(&stage);
    let answer = dump_and_compare(&stage, arch == "gfx942", &WINDOW);
    answer.first("collective_order");
    answer.has(CHAIN, &["on communicator", "workgroup", " loop"]);
    for &pid in &stage.pids {
        let kernel = answer.process(pid)["waves"][0]["kernel"].as_str();
        assert!(
            kernel.is_some_and(|it| it.contains("cclDevKernel")),
            "{answer}"
        );
    }
}

fn a_wrong_size_is_named_saved_and_redacted(env: &TestEnv) {
    let stage = start(env, 2, "size");
    let answer = once_stuck(&stage);
    let finding = answer.first("collective_mismatch");
    let summary = "rank 0 is in AllReduce #3 of 256 x f32; rank 1 gave 8192 x f32.";
    assert_eq!(
        [&finding["summary"], &finding["certainty"]],
        [summary, "proven"]
    );
    let [first, second] = [0, 1].map(|rank| &answer.process(stage.pids[rank])["communicators"]);
    let operation = json!({
        "number": 3, "collective": "AllReduce", "count": 8192, "datatype": "f32", "reduction": "sum",
        "root": null, "peer": null,
    });
    let expected = json!([{
        "hash": first[0]["hash"].as_str().unwrap(), "rank": 1, "size": 2, "launched": 4,
        "operation": operation, "queued": [], "more_launches": 0,
    }]);
    assert_eq!(*second, expected);

    stage.dump(&["-o", "saved.json"]);
    drop(stage);
    let saved = Answer::of(gpu_trace(env, &["report", "saved.json"]));
    assert_eq!(saved.first("collective_mismatch")["summary"], summary);
    let export = [
        "export",
        "saved.json",
        "--redact",
        "--format=html",
        "-o",
        "page.html",
    ];
    gpu_trace(env, &export).run().success();
    assert!(
        fs::read_to_string(env.path("page.html"))
            .unwrap()
            .contains(summary)
    );
}

fn a_hang_in_set_up_is_found_and_is_an_incident(env: &TestEnv) {
    let stage = start(env, 2, "init");
    let answer = once_stuck(&stage);
    let notice = watcher(&stage, "2s").json(0);
    for finding in [&notice["findings"][0], answer.first("peer_absent")] {
        assert_eq!(
            finding["summary"],
            "rank 0 waits in ncclCommInitRank for rank 1."
        );
        assert_suspects(&stage, finding, &[1]);
    }
    answer.has(CHAIN, &["next_batch", "in ncclCommInitRank", "join"]);
}

fn a_long_collective_is_running(env: &TestEnv) {
    let stage = start(env, 2, "long");
    let watcher = watcher(&stage, "3s");
    let answer = stage.dump(&["--window", "7s"]);
    answer.is_ok(&["running"; 2]);
    let operation = &answer.process(stage.pids[0])["communicators"][0]["operation"];
    assert_eq!(operation["count"], 256 << 20, "{answer}");
    watcher.wait_for_polls();
    watcher.end(Signal::SIGTERM, 0);
}

/// Dumps each node under a name of its own, and reports on those that are chosen.
fn merged(stage: &HungJob, nodes: &[usize]) -> Answer {
    let env = stage.env;
    let mut report = gpu_trace(env, &["report"]);
    for &node in nodes {
        let file = format!("node{node}.json");
        let pids = stage.pids[2 * node..][..2].iter();
        let mut dump = env
            .on_host("unshare")
            .args(["--uts", "sh", "-c", r#"hostname "$0" && exec "$@""#])
            .arg(format!("node{node}"))
            .arg(env.gpu_trace())
            .args(["dump", "--force", "-o", &file])
            .args(WINDOW);
        for pid in pids {
            dump = dump.args(["-p", &pid.to_string()]);
        }
        dump.run();
        report = report.arg(file);
    }
    Answer::of(report)
}

fn merged_dumps_name_the_dead_links(env: &TestEnv) {
    let words = "NCCL_PROTO=Simple NCCL_ALGO=Ring network";
    let stage = staged(env, TWO_NODES, command(env, TWO_NODES, words));
    let network = format!("--net=/proc/{}/ns/net", stage.pids[0]);
    let unplug = env.on_host("nsenter").arg(network);
    unplug
        .args(["ip", "link", "set", "lo", "down"])
        .run()
        .success();
    for &pid in &stage.pids {
        signal(pid, Signal::SIGUSR1);
    }
    let is_in_collective = |process: &Value| process["communicators"][0]["operation"].is_object();
    stage
        .job
        .wait_until("all four to stand still in the collective", || {
            let answer = once_stuck(&stage);
            let mut processes = answer.json["processes"].as_array().unwrap().iter();
            processes.all(|it| is_in_collective(it) && it["state"] == "stuck")
        });
    let answer = merged(&stage, &[0, 1]);
    answer.first("collective_link_stalled");
    let links = "data from rank 1 on node0 to rank 2 on node1, from rank 3 on node1 to rank 0 on node0 does not arrive";
    answer.has("/findings/0/summary", &[links]);

    let alone = Answer::of(gpu_trace(env, &["report", "node0.json"]));
    alone.has("/findings/0/summary", &["ranks 2-3 have no dump"]);
    assert_suspects(&stage, &alone.json["findings"][0], &[]);
}

fn merged_dumps_name_an_absent_rank(env: &TestEnv) {
    let stage = staged(env, TWO_NODES, command(env, TWO_NODES, "ODD=3 loader"));
    once_stuck(&stage);
    let answer = merged(&stage, &[0, 1]);
    assert_suspects(&stage, answer.first("peer_absent"), &[3]);
    answer.has(CHAIN, &["rank 3  node1", "next_batch"]);
}

fn a_disturbed_layout_is_not_guessed(env: &TestEnv) {
    let stage = start(env, 2, "CROWDED=1 disturbed");
    let answer = once_stuck(&stage);
    assert_suspects(&stage, answer.first("peer_absent"), &[1]);
    answer.has(
        "/findings/0/summary",
        &["rank 0 waits in ncclDevKernel_Generic"],
    );
    answer.has("/not_seen", &["RCCL's communicators (unknown layout)"]);
    assert_eq!(answer.process(stage.pids[0])["communicators"], json!([]));
}

fn a_rank_at_work_is_only_noted(env: &TestEnv) {
    let stage = start(env, 2, "busy");
    let watcher = watcher(&stage, "3s");
    let note = "rank 0 waits in AllReduce #3 of 256 x f32, presumably for rank 1, still at work";
    stage
        .dump(&["--window", "7s"])
        .is_ok(&["running"; 2])
        .has("/notes", &[note]);
    watcher.wait_for_polls();
    watcher.end(Signal::SIGTERM, 0);
}

fn a_slow_set_up_is_no_incident(env: &TestEnv) {
    let stage = start(env, 2, "slow_init");
    once_stuck(&stage).has("/findings/0/summary", &["rank 1 is late: busy on the host"]);
    let watcher = watcher(&stage, "4s");
    stage.dump(&["--window", "9s"]);
    watcher.wait_for_polls();
    watcher.end(Signal::SIGTERM, 0);
    signal(stage.pids[1], Signal::SIGUSR1);
    stage.job.wait().success();
}

fn a_killed_rank_is_named(env: &TestEnv) {
    let stage = start(env, 3, "network");
    let watcher = watcher(&stage, "2s");
    watcher.metric("gpu_trace_processes 3");
    watcher.wait_for_polls();
    signal(stage.pids[1], Signal::SIGKILL);
    watcher.metric("gpu_trace_processes 2");
    for rank in [0, 2] {
        signal(stage.pids[rank], Signal::SIGUSR1);
    }
    let finding = &watcher.json(0)["findings"][0];
    let summary = finding["summary"].as_str().unwrap();
    let death = format!(
        "rank 1, pid {}, has died (killed by SIGKILL)",
        stage.pids[1]
    );
    assert!(
        summary.contains("AllReduce #3") && summary.contains(&death),
        "{summary}"
    );
    assert_suspects(&stage, finding, &[1]);
    once_stuck(&stage).has("/findings/0/summary", &["rank 1 cannot be found"]);
}

fn two_stalls_are_two_incidents(env: &TestEnv) {
    let stage = start(env, 2, "twice");
    let watcher = watcher(&stage, "2s");
    let first = watcher.json(0);
    signal(stage.pids[1], Signal::SIGUSR1);
    assert_eq!(watcher.json(1)["event"], "recovered");
    for (notice, number) in [(first, "#3"), (watcher.json(2), "#4")] {
        let finding = &notice["findings"][0];
        assert!(
            finding["summary"]
                .as_str()
                .unwrap()
                .contains(&format!("AllReduce {number}")),
            "{finding}"
        );
        assert_suspects(&stage, finding, &[1]);
    }
}

fn threads_can_be_the_ranks(env: &TestEnv) {
    // One process of the launcher's three takes all their GPUs, and has none of its variables.
    let script = r#"[ $RANK != 0 ] || exec env -u RANK -u WORLD_SIZE THREADS=3 "$0" order"#;
    let launcher = Ranks::on_one_node(3).launcher(env, &[]);
    let command = launcher.args(["sh", "-c", script]).arg(env.app("rccl_job"));
    let answer = once_stuck(&HungJob::of(env, command, 3));
    answer.first("collective_order");
    answer.has(
        "/findings/0/summary",
        &["ranks 0,2 are in AllReduce #3 of 256 x f32; rank 1 is in AllGather"],
    );
    answer.has(
        CHAIN,
        &[
            "rank 1 of communicator",
            "read_loss",
            "ranks 0,2 are alike",
            "read_loss",
        ],
    );
}

fn the_read_index_does_not_matter(env: &TestEnv) {
    let ranks = Ranks::on_one_node(2);
    for (mode, arch) in [("launch", "gfx942"), ("by8", "gfx90a")] {
        let command = command(env, ranks, "ahead").sim(["--read-index", mode, "--arch", arch]);
        let answer = once_stuck(&staged(env, ranks, command));
        answer.has(
            "/findings/0/summary",
            &["rank 0 waits in AllReduce #4 of 256 x f32; rank 1"],
        );
    }
}

fn python<'a>(env: &'a TestEnv, library: &std::path::Path, scenario: &str) -> HungJob<'a> {
    let ranks = Ranks::on_one_node(2);
    let command = ranks
        .launcher(env, &[])
        .arg("env")
        .args(python_words(env))
        .arg(places::checkout().join("tests/apps/rccl/rank.py"))
        .arg(env.release().libraries().join("libamdhip64.so"))
        .arg(library)
        .arg(scenario);
    staged(env, ranks, command)
}

fn a_python_rank_holds_the_gil(env: &TestEnv) {
    let stage = python(
        env,
        &xtask::addon::RCCL.libraries().join("librccl.so"),
        "gil",
    );
    let answer = once_stuck(&stage);
    assert_suspects(&stage, answer.first("peer_absent"), &[1]);
    answer.has(
        CHAIN,
        &[
            "the GIL is held by",
            "decode_image (rank.py",
            "train_step (rank.py",
            "AllReduce #3",
        ],
    );
}

/// It is also called through a pointer, so no import names the call.
fn a_renamed_library_is_found(env: &TestEnv) {
    let library = env.path("libcollectives-3f2a.so");
    let original = xtask::addon::RCCL.libraries().join("librccl.so");
    if original.exists() {
        fs::copy(original, &library).unwrap();
    }
    let answer = once_stuck(&python(env, &library, "init"));
    answer.has(
        "/findings/0/summary",
        &["rank 0 waits in ncclCommInitRank for rank 1."],
    );
}
