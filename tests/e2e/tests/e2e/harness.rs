//! The harness keeps the promises that the other tests rely on.

use std::fs;

use gpu_trace_e2e::{Signal, Suite, TestEnv, places};

pub fn add(suite: &mut Suite) {
    suite.add(output_and_status_are_captured).without_device();
    suite.add(ready_lines_come_one_by_one).without_device();
    suite
        .add(dropping_a_child_kills_its_children)
        .without_device();
    suite
        .add(an_unprivileged_command_can_write_to_the_scratch_folder)
        .without_device();
}

/// Adds the test that is about all others, and so must come after them.
pub fn add_last(suite: &mut Suite) {
    let names = suite.names_on_hardware();
    let test = move |_: &TestEnv| each_filter_selects_a_test(&names);
    suite
        .add_named("the manuals filters select tests on hardware", test)
        .without_device();
}

/// The filter is the last of the four cells in an assumption's row.
fn each_filter_selects_a_test(names: &[String]) {
    let manual = fs::read_to_string(places::checkout().join("docs/hardware.md")).unwrap();
    let mut filters = Vec::new();
    for line in manual.lines() {
        let cell = line.split('|').nth(4).unwrap_or_default().trim();
        filters.extend(cell.strip_prefix('`').and_then(|it| it.strip_suffix('`')));
    }
    assert!(!filters.is_empty());
    for filter in filters {
        let is_selected = |name: &String| name.contains(filter);
        assert!(names.iter().any(is_selected), "{filter} selects nothing");
    }
}

fn output_and_status_are_captured(env: &TestEnv) {
    let script = "echo $WORD; echo err >&2; exit 3";
    let run = env
        .on_host("sh")
        .args(["-c", script])
        .env("WORD", "out")
        .run();
    assert_eq!(
        (run.code, run.stdout.as_str(), run.stderr.as_str()),
        (3, "out\n", "err\n")
    );
}

fn ready_lines_come_one_by_one(env: &TestEnv) {
    let mut child = env
        .on_host("sh")
        .args([
            "-c",
            "echo READY 1; printf other; echo READY 2; exec sleep 600",
        ])
        .spawn();
    assert_eq!([child.wait_ready(), child.wait_ready()], [1, 2]);
    child.signal(Signal::SIGTERM);
    assert_eq!(child.wait().exits_with(143).signal, Some(Signal::SIGTERM));
}

fn dropping_a_child_kills_its_children(env: &TestEnv) {
    let mut child = env
        .on_host("sh")
        .args(["-c", "sleep 600 & echo READY $!; wait"])
        .spawn();
    let status = format!("/proc/{}/status", child.wait_ready());
    let is_alive = || fs::read_to_string(&status).is_ok_and(|status| !status.contains("zombie"));
    assert!(is_alive());
    drop(child);
    let timer = env.on_host("sleep").arg("60").spawn();
    timer.wait_until("the end of the grandchild", || !is_alive());
}

fn an_unprivileged_command_can_write_to_the_scratch_folder(env: &TestEnv) {
    let script = "grep CapEff /proc/self/status >capabilities; id -u";
    let run = env
        .on_host("sh")
        .args(["-c", script])
        .unprivileged()
        .run()
        .success();
    assert_ne!(run.stdout, "0\n");
    assert_eq!(
        fs::read_to_string(env.path("capabilities")).unwrap(),
        "CapEff:\t0000000000000000\n"
    );
}
