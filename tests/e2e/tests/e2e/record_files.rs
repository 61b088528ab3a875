//! No recording is lost to another, and no rank is kept from starting by another's file.

use std::fs;

use gpu_trace_e2e::{Child, Command, Recording, Release, Suite, TestEnv};

use crate::attach::{ready, touch};

/// It stays until the test lets it go.
const WAITING: [&str; 4] = [
    "--",
    "sh",
    "-c",
    "echo READY $$; until [ -e go ]; do sleep 0.01; done",
];

pub fn add(suite: &mut Suite) {
    suite
        .add(ranks_that_start_together_each_get_a_file)
        .without_device();
    suite
        .add(a_late_rank_spares_a_finished_one)
        .on([Release::Rocm5]);
    suite
        .add(a_files_rank_is_that_of_its_gpu_trace)
        .on([Release::Rocm5]);
    suite
        .add(an_export_that_spares_the_disk_is_no_failure)
        .without_device()
        .needs_root();
    suite.add(placeholders_are_filled_in).without_device();
    suite
        .add(no_command_replaces_a_growing_recording)
        .without_device();
    suite
        .add(the_last_line_says_where_the_file_has_gone)
        .without_device();
}

fn gpu_trace<'a>(env: &'a TestEnv, line: &str) -> Command<'a> {
    env.on_host(env.gpu_trace()).args(line.split_whitespace())
}

fn files_in(env: &TestEnv, folder: &str) -> Vec<String> {
    let entries = fs::read_dir(env.path(folder)).unwrap();
    let mut names: Vec<_> = entries
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

fn ranks_that_start_together_each_get_a_file(env: &TestEnv) {
    for (folder, force) in [("new", ""), ("old", "--force")] {
        fs::create_dir(env.path(folder)).unwrap();
        if !force.is_empty() {
            fs::write(env.path("old/t.db"), "an earlier run").unwrap();
        }
        let line = format!("record --no-ebpf {force} -o {folder}/t.db");
        let mut ranks: Vec<Child> = (0..4)
            .map(|_| gpu_trace(env, &line).args(WAITING).spawn())
            .collect();
        for rank in &mut ranks {
            rank.wait_ready();
        }
        touch(env, "go");
        for rank in ranks {
            rank.wait().success();
        }
        fs::remove_file(env.path("go")).unwrap();
        assert_eq!(
            files_in(env, folder),
            ["t-2.db", "t-3.db", "t-4.db", "t.db"]
        );
        for file in files_in(env, folder) {
            Recording::open(env.path(folder).join(file)).assert_sound();
        }
    }
}

/// A second run of the job needs `--force`, and then each rank replaces its own file.
fn a_late_rank_spares_a_finished_one(env: &TestEnv) {
    let rank = |rank: &str, force: &str, kernels: &str| {
        let line = format!("record --no-ebpf {force} -d out -o run --");
        let command = env
            .on_device(env.gpu_trace())
            .args(line.split_whitespace())
            .env("SLURM_PROCID", rank);
        command
            .arg(env.app("attach_target"))
            .args(["brief", kernels])
            .run()
    };
    let kernels = || {
        let count = |file| {
            Recording::open(env.path("out").join(file)).count("kernels where name = 'add_request'")
        };
        files_in(env, "out")
            .into_iter()
            .map(count)
            .collect::<Vec<_>>()
    };
    rank("0", "", "1").success();
    rank("1", "", "2").success();
    assert_eq!(
        files_in(env, "out"),
        ["run-rank1_results.db", "run_results.db"]
    );
    assert!(
        rank("0", "", "9")
            .exits_with(2)
            .stderr
            .contains("run_results.db exists")
    );
    assert!(
        rank("1", "", "9")
            .exits_with(2)
            .stderr
            .contains("run-rank1_results.db exists")
    );
    assert_eq!(kernels(), [2, 1]);
    rank("0", "--force", "3").success();
    rank("1", "--force", "4").success();
    assert_eq!(kernels(), [4, 3]);
}

/// A launcher inside the command gives its processes other ranks, and a helper may have none.
fn a_files_rank_is_that_of_its_gpu_trace(env: &TestEnv) {
    for (rank, change, kernels) in [
        ("0", "RANK=1", "1"),
        ("1", "-uRANK", "2"),
        ("2", "RANK=2", "3"),
        ("1", "RANK=0", "4"),
    ] {
        env.on_device(env.gpu_trace())
            .args([
                "record",
                "--no-ebpf",
                "--force",
                "-o",
                "t.db",
                "--",
                "env",
                change,
            ])
            .arg(env.app("attach_target"))
            .args(["brief", kernels])
            .env("RANK", rank)
            .run()
            .success();
    }
    for (file, rank, kernels) in [
        ("t.db", "0", 1),
        ("t-rank1.db", "1", 4),
        ("t-rank2.db", "2", 3),
    ] {
        let recording = Recording::open(env.path(file));
        assert_eq!(recording.metadata("gpu_trace_rank"), rank);
        assert_eq!(
            recording.count("kernels where name = 'add_request'"),
            kernels
        );
    }
}

fn an_export_that_spares_the_disk_is_no_failure(env: &TestEnv) {
    let script = r#"mkdir disk && mount -t tmpfs -o size=1200k none disk &&
        "$0" record --no-ebpf -f csv pftrace -o disk/t.db -- true"#;
    let run = env
        .on_host("unshare")
        .args(["--mount", "sh", "-c", script])
        .arg(env.gpu_trace())
        .run()
        .success();
    for export in ["t_*.csv", "t.pftrace"] {
        assert!(
            run.stderr.contains(&format!("{export} was not written")),
            "{run}"
        );
    }
}

fn placeholders_are_filled_in(env: &TestEnv) {
    let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    let record = |options: &str| {
        gpu_trace(env, &format!("record --no-ebpf {options} -- true"))
            .env("PMI_RANK", "3")
            .env("STEP", "warm")
            .run()
    };
    let run = record("-o %hostname%/%env{STEP}%-%rank%-%pid%.db").success();
    assert_eq!(
        files_in(env, host.trim()),
        [format!("warm-3-{}.db", run.pid)]
    );
    record("-d out/%rank% -o run_%rank%").success();
    assert_eq!(files_in(env, "out/3"), ["run_3_results.db"]);
    record("-o 50%-a%20b%20.db").success();
    assert!(env.path("50%-a%20b%20.db").exists());
    for unknown in [
        "%rnak%",
        "%RANK%",
        "%gpu0%",
        "%Env{STEP}%",
        "%env{NO-SUCH}%",
    ] {
        let run = record(&format!("-o a{unknown}.db")).exits_with(2);
        assert!(
            run.stderr.contains(&format!("cannot fill in {unknown}")),
            "{run}"
        );
    }
}

fn no_command_replaces_a_growing_recording(env: &TestEnv) {
    gpu_trace(env, "record --no-ebpf -o done.db -- true")
        .run()
        .success();
    let (growing, pid) = ready(gpu_trace(env, "record --no-ebpf -o t.db").args(WAITING));
    std::os::unix::fs::symlink("t.db", env.path("link")).unwrap();
    let dump = format!("dump --window=1ms --no-pause -p {pid}");
    for (line, file) in [
        (&*dump, "t.db"),
        (&*dump, "t.db-wal"),
        (&*dump, "link"),
        ("export done.db -f rocpd", "t.db"),
        ("export done.db -f html", "t.db-wal"),
    ] {
        let refused = gpu_trace(env, &format!("{line} --force -o {file}"))
            .run()
            .exits_with(2);
        assert!(refused.stderr.contains("is being recorded"), "{refused}");
    }
    let second = gpu_trace(env, "record --no-ebpf --force -o t.db -- true")
        .run()
        .success();
    assert!(second.stderr.contains("Wrote t-2.db"), "{second}");
    touch(env, "go");
    growing.wait().success();
    Recording::open(env.path("t.db")).assert_sound();
}

fn the_last_line_says_where_the_file_has_gone(env: &TestEnv) {
    let run = gpu_trace(env, "record --no-ebpf -o t.db -- rm t.db")
        .run()
        .exits_with(2);
    assert!(
        run.stderr.contains("t.db was removed") && !run.stderr.contains("Wrote"),
        "{run}"
    );

    let run = gpu_trace(env, "record --no-ebpf -d out -o t.db -- mv out kept")
        .run()
        .success();
    assert!(run.stderr.contains("/kept/t.db: 0 processes"), "{run}");
    Recording::open(env.path("kept/t.db")).assert_sound();
}
