//! The ways in which a traced process lives and dies.

use gpu_trace_e2e::attach::{assert_unbroken, collector, wait_for_rows};
use gpu_trace_e2e::{Command, Finished, Recording, Release, Suite, TestEnv};
use serde_json::{Value, json};

use crate::attach::{finish, ready, target, touch};

const FILE: &str = "life.db";

pub fn add(suite: &mut Suite) {
    let killed = |signal: i32| (128 + signal, json!({"ending": "killed", "signal": signal}));
    for (how, ending) in [
        ("SIGKILL", killed(9)),
        ("SIGTERM", killed(15)),
        ("abort", killed(6)),
        ("handler", killed(6)),
        ("_exit", (7, json!({"ending": "exited", "exit_code": 7}))),
        ("exec", (9, json!({"ending": "exec"}))),
    ] {
        suite
            .add_named(format!("nothing is lost at {how}"), move |env| {
                it_ends(env, how, &ending)
            })
            .needs_root()
            .may_wedge();
    }
    suite
        .add(an_injected_agent_loses_nothing_at_sigkill)
        .needs_root()
        .may_wedge();
    suite
        .add(forked_workers_leave_their_parent_alone)
        .needs_root();
    suite.add(all_ranks_land_in_one_database).needs_root();
    suite
        .add(reused_pids_stay_distinct)
        .on([Release::Rocm5])
        .needs_root();
    suite
        .add(a_child_may_outlive_the_command)
        .on([Release::Rocm5]);
    suite
        .add(a_time_namespace_moves_no_time)
        .on([Release::Rocm5])
        .needs_root();
    suite
        .add(run_becomes_its_command_as_the_sudo_user)
        .without_device()
        .needs_root();
}

fn record<'a>(env: &'a TestEnv, options: &str) -> Command<'a> {
    env.on_device(env.gpu_trace())
        .args(["record", "-o", FILE])
        .args(options.split_whitespace())
        .arg("--")
}

/// `$0` in the script is the test program.
fn record_script<'a>(env: &'a TestEnv, options: &str, script: &str) -> Command<'a> {
    record(env, options)
        .args(["sh", "-c", script])
        .arg(env.app("attach_target"))
}

fn exact_recording(env: &TestEnv, run: &Finished) -> Recording {
    let recording = Recording::open(env.path(FILE));
    recording.assert_sound();
    for truth in run.truth.iter() {
        recording.assert_kernels_match(truth);
    }
    recording
}

fn unfinished(recording: &Recording) -> Vec<String> {
    recording
        .launches()
        .into_iter()
        .filter(|it| it.unfinished == Some(true))
        .map(|it| it.name)
        .collect()
}

fn it_ends(env: &TestEnv, how: &str, (code, ending): &(i32, Value)) {
    touch(env, "go");
    let run = record_script(env, "", &format!(r#"ulimit -c 0; exec "$0" end {how}"#))
        .run()
        .exits_with(*code);
    let recording = exact_recording(env, &run);
    assert_eq!(recording.count("kernels where name = 'add_request'"), 1001);
    assert_eq!(unfinished(&recording), ["closed_gate"]);
    assert_eq!(
        recording.value::<Value>("select extdata from rocpd_info_process"),
        *ending
    );
}

fn an_injected_agent_loses_nothing_at_sigkill(env: &TestEnv) {
    let (program, pid) = ready(target(env, "end SIGKILL"));
    let collector = collector(env, FILE, &format!("-p {pid} --no-ebpf")).spawn();
    wait_for_rows(env, &collector, FILE, "kernels");
    touch(env, "go");
    let run = program.wait().exits_with(137);
    collector.wait().success();
    let recording = Recording::open(env.path(FILE));
    assert_eq!(unfinished(&recording), ["closed_gate"]);
    if let Some(truth) = &run.truth {
        assert_unbroken(&recording, truth);
        assert_eq!(
            recording.kernels().last().unwrap().index,
            truth.finished.last().unwrap().index
        );
    }
}

fn forked_workers_leave_their_parent_alone(env: &TestEnv) {
    let run = record(env, "")
        .arg(env.app("attach_target"))
        .arg("fork")
        .run()
        .success();
    assert_eq!(exact_recording(env, &run).count("processes"), 1);
}

/// The launcher uses no GPU. One rank is late, and one launches a single kernel.
fn all_ranks_land_in_one_database(env: &TestEnv) {
    let script =
        r#"for rank in 1 2 3; do RANK=$rank "$0" brief $rank & done; wait; RANK=4 "$0" brief 4"#;
    for options in ["", "--no-ebpf --force"] {
        let recording = exact_recording(env, &record_script(env, options, script).run().success());
        let kernels = "select count(*) from kernels k join rocpd_info_process p on p.pid = k.pid
                       where k.name = 'add_request' group by p.id order by p.environment ->> 'RANK'";
        assert_eq!(recording.column::<u32>(kernels), [1, 2, 3, 4]);
    }
}

/// The collector shares the pid namespace, whose next pid can be chosen.
fn reused_pids_stay_distinct(env: &TestEnv) {
    let script = r#"for n in 2 3; do echo 999 >/proc/sys/kernel/ns_last_pid; "$0" brief $n; done"#;
    for options in ["--force", "--no-ebpf"] {
        let nested = env
            .on_device("unshare")
            .args(["--pid", "--fork", "--mount-proc"])
            .arg(env.gpu_trace());
        let file = format!("{options}.db");
        let command = nested.args([
            "record",
            options,
            &format!("--output={file}"),
            "--",
            "sh",
            "-c",
            script,
        ]);
        command.arg(env.app("attach_target")).run().success();
        let recording = Recording::open(env.path(file));
        assert_eq!(
            recording.column::<u32>("select pid from processes"),
            [1000, 1000]
        );
        let kernels =
            "select count(*) from rocpd_kernel_dispatch d join rocpd_info_kernel_symbol s on s.id = d.kernel_id
                       where s.display_name = 'add_request' group by d.pid order by d.pid";
        assert_eq!(recording.column::<u32>(kernels), [2, 3]);
    }
}

fn a_child_may_outlive_the_command(env: &TestEnv) {
    let inner = r#""$0" & until [ -e go ]; do sleep 0.01; done"#;
    let outer = format!(
        r#""$0" record -o {FILE} -- sh -c '{inner}' "$1"; echo RECORDED $?; until [ -e end ]; do sleep 0.01; done"#
    );
    let (program, _) = ready(
        env.on_device("sh")
            .args(["-c", &outer])
            .arg(env.gpu_trace())
            .arg(env.app("attach_target")),
    );
    touch(env, "go");
    program.wait_for_output("RECORDED 0");
    touch(env, "stop");
    program.wait_for_output("OK\n");
    touch(env, "end");
    let recording = Recording::open(env.path(FILE));
    finish(env, &program, &[&recording]);
    assert_eq!(
        recording.count("rocpd_info_process where extdata ->> 'ending' = 'still_running'"),
        1
    );
}

/// First the program's clock is a day ahead of the host's, and then the collector's too.
fn a_time_namespace_moves_no_time(env: &TestEnv) {
    let ahead = ["unshare", "--time", "--boottime", "86400", "--fork"];
    let gpu_trace = env.gpu_trace().display().to_string();
    let record = [
        &gpu_trace,
        "record",
        "--no-ebpf",
        "--force",
        "-o",
        FILE,
        "--",
    ];
    for words in [
        [&record[..], &ahead].concat(),
        [&ahead[..], &record].concat(),
    ] {
        let run = env
            .on_device(words[0])
            .args(&words[1..])
            .arg(env.app("attach_target"))
            .args(["brief", "200"])
            .run();
        let recording = exact_recording(env, &run.success());
        let times = "select start as time from kernels union select start from regions
                     union select start from rocpd_info_process union select end from rocpd_info_process";
        assert!(
            recording.value::<u64>(&format!("select max(time) - min(time) from ({times})"))
                < 3_600_000_000_000
        );
    }
}

fn run_becomes_its_command_as_the_sudo_user(env: &TestEnv) {
    let user = Command::NOBODY.to_string();
    let run = || {
        let script = r#"echo $$ $(id -u) $(stat -c %u "$HSA_TOOLS_LIB") $HSA_TOOLS_LIB; exit 5"#;
        let command = env
            .on_host(env.gpu_trace())
            .args(["run", "--", "sh", "-c", script]);
        let run = command
            .env("SUDO_UID", &user)
            .env("SUDO_GID", &user)
            .run()
            .exits_with(5);
        let library = run
            .stdout
            .strip_prefix(&format!("{} {user} {user} ", run.pid))
            .unwrap_or_else(|| panic!("{run}"));
        std::path::PathBuf::from(library.trim())
    };
    let library = run();
    assert_eq!(run(), library);
    std::fs::remove_dir_all(library.parent().unwrap()).unwrap();
    let missing = env
        .on_host(env.gpu_trace())
        .args(["run", "--", "no-such-program"])
        .run()
        .exits_with(2);
    assert!(
        missing.stderr.contains("cannot run no-such-program"),
        "{missing}"
    );
}
