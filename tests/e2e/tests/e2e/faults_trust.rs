//! A process that misbehaves harms only its own records, and one user gets nothing of another's.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::Path;

use gpu_trace_e2e::attach::collector;
use gpu_trace_e2e::{Command, Release, Suite, TestEnv};
use serde_json::Value;

use crate::attach::{ready, record_until, touch};
use crate::faults_storage::script;
use crate::record::{FILE, recording, report};

pub fn add(suite: &mut Suite) {
    for (mode, remark) in [
        ("scribble", "it overwrote its agent's records"),
        ("records", ""),
        ("queue-records", "more than 65,536 queues"),
        ("truncate", ""),
    ] {
        let test = move |env: &TestEnv| a_neighbour_is_unharmed(env, mode, remark);
        suite
            .add_named(format!("a neighbour is unharmed by {mode}"), test)
            .on([Release::Rocm5]);
    }
    suite
        .add(only_code_that_the_process_may_read_is_read)
        .on([Release::Rocm5])
        .needs_root();
    suite
        .add(forged_queues_do_not_upset_a_dump)
        .on([Release::Rocm5]);
    suite
        .add(two_users_are_kept_apart)
        .on([Release::Rocm5])
        .needs_root();
    suite
        .add(root_follows_no_planted_link)
        .without_device()
        .needs_root();
    suite
        .add(the_agents_folder_is_not_given_up_while_in_use)
        .without_device();
}

fn a_neighbour_is_unharmed(env: &TestEnv, mode: &str, remark: &str) {
    touch(env, "go");
    let both = format!(
        r#"exec "$0" record --no-ebpf -o {FILE} -- sh -c '"$0" {mode} >&2 & echo READY $$; exec "$0" kernels 300' "$1""#
    );
    let (child, neighbour) = ready(script(env, &both));
    child.wait_until("both", || {
        child.stdout().contains("DONE") && child.stderr().contains("DONE")
    });
    child.wait_for_output(remark);
    touch(env, "stop");
    let run = child.wait().success();

    let recording = recording(env);
    recording.assert_consistent();
    assert_eq!(recording.metadata("gpu_trace_complete"), "1");
    assert_eq!(
        recording.count(&format!(
            "kernels where name = 'count' and pid = {neighbour}"
        )),
        302,
        "{run}"
    );
    assert!(report(env).contains("count"));
}

/// Each file claims the place of the program's own code, and the last that can be read names its kernel.
fn only_code_that_the_process_may_read_is_read(env: &TestEnv) {
    let code = fs::read(env.app("doorbell_kernels.co")).unwrap();
    let secret = env.path("secret.co");
    let mut renamed = code.clone();
    for at in (0..code.len()).filter(|&at| code[at..].starts_with(b"count.kd")) {
        renamed[at..][..5].copy_from_slice(b"psst_");
    }
    fs::write(&secret, renamed).unwrap();
    env.on_host("mkfifo").arg("fifo").run().success();
    fs::write(env.path("huge"), &code[..64]).unwrap();
    File::options()
        .write(true)
        .open(env.path("huge"))
        .unwrap()
        .set_len(1 << 40)
        .unwrap();

    let paths = ["fifo", "huge", "/dev/zero", "secret.co"].map(|name| env.path(name));
    let (program, pid) = ready(
        env.on_device(env.app("unruly"))
            .arg("code")
            .args(paths)
            .unprivileged(),
    );
    for (mode, name) in [(0o640, "count"), (0o644, "psst_")] {
        fs::set_permissions(&secret, Permissions::from_mode(mode)).unwrap();
        let recording = record_until(
            env,
            FILE,
            &format!("-p {pid} --no-agent --force"),
            "samples",
        );
        assert_eq!(
            recording.column::<String>("select distinct name from samples"),
            [name]
        );
    }
    let dump = env
        .on_host(env.gpu_trace())
        .args(["dump", "--window=200ms", &format!("--pid={pid}")])
        .run();
    assert!(dump.code < 2, "{dump}");
    for file in ["go", "stop"].iter() {
        touch(env, file);
    }
    program.wait().success();
}

fn forged_queues_do_not_upset_a_dump(env: &TestEnv) {
    let (_program, pid) = ready(env.on_device(env.app("unruly")).arg("queues"));
    let dump = env
        .on_host(env.gpu_trace())
        .args(["dump", "--json", "--window=200ms", &format!("--pid={pid}")])
        .run();
    let verdict: Value = serde_json::from_str(&dump.stdout).unwrap_or_else(|_| panic!("{dump}"));
    assert!(
        verdict["processes"][0]["queues"].as_array().unwrap().len() > 16,
        "{dump}"
    );
}

/// The stranger has the very variables that the owner's command got.
fn two_users_are_kept_apart(env: &TestEnv) {
    const STRANGER: [&str; 4] = [
        "--reuid=65533",
        "--regid=65533",
        "--clear-groups",
        "--pdeathsig=keep",
    ];
    env.on_host("cp")
        .args([env.gpu_trace(), env.app("unruly")])
        .arg(".")
        .run()
        .success();
    let command = [
        "./gpu-trace",
        "record",
        "-o",
        FILE,
        "--",
        "sh",
        "-c",
        "export -p >variables; exec ./unruly",
    ];
    let (owner, pid) = ready(env.on_device(command[0]).args(&command[1..]).unprivileged());

    let steer = env.on_host("setpriv").args(STRANGER).args([
        "./gpu-trace",
        "record",
        "-o",
        "theirs.db",
        "-p",
    ]);
    let refused = steer.arg(pid.to_string()).run().exits_with(2);
    assert!(
        refused.stderr.contains("use sudo") && !env.path("theirs.db").exists(),
        "{refused}"
    );
    let join = "grep TRACE_SOCKET variables >&2 && eval \"$(grep -E 'HSA_TOOLS|GPU_TRACE' variables)\" && exec ./unruly";
    let (stranger, _) = ready(
        env.on_device("setpriv")
            .args(STRANGER)
            .args(["sh", "-c", join]),
    );

    for file in ["go", "stop"].iter() {
        touch(env, file);
    }
    stranger.wait().success();
    owner.wait().success();
    assert_eq!(
        recording(env).column::<u32>("select distinct pid from processes"),
        [pid]
    );
}

/// The folder is not sticky, so the kernel's own protection does not apply.
fn root_follows_no_planted_link(env: &TestEnv) {
    fs::write(env.path("precious"), "precious").unwrap();
    fs::write(env.path("empty"), "").unwrap();
    let gpu_trace = |line: &str| env.on_host(env.gpu_trace()).args(line.split(' ')).run();
    for victim in ["precious", "empty", "absent"] {
        for name in [
            "a.db",
            "a.db-wal",
            "a.db-shm",
            "a.db-journal",
            "b.db-wal",
            "b.db-shm",
            "b.db-journal",
            "a.json",
        ] {
            symlink(victim, env.path(name)).unwrap();
            lchown(env.path(name), Some(Command::NOBODY), None).unwrap();
        }
        let dump = format!("dump --window=1ms -p {} -o a.json", std::process::id());
        gpu_trace("record --no-ebpf -o a.db -- true").exits_with(2);
        gpu_trace(&dump).exits_with(2);
        gpu_trace("record --no-ebpf --force -o a.db -- true").success();
        gpu_trace("record --no-ebpf -o b.db -- true").success();
        assert_ne!(gpu_trace(&format!("{dump} --force --no-pause")).code, 2);
        for name in ["a.db", "b.db", "a.json"] {
            assert!(
                env.path(name).symlink_metadata().unwrap().is_file(),
                "{name}"
            );
            fs::remove_file(env.path(name)).unwrap();
        }
    }
    fs::create_dir(env.path("folder")).unwrap();
    symlink("folder", env.path("out")).unwrap();
    lchown(env.path("out"), Some(Command::NOBODY), None).unwrap();
    assert!(
        gpu_trace("record --no-ebpf -d out -- true")
            .exits_with(2)
            .stderr
            .contains("another user's link")
    );
    let contents =
        ["precious", "empty", "absent"].map(|name| fs::read_to_string(env.path(name)).ok());
    assert_eq!(
        contents,
        [Some("precious".into()), Some(String::new()), None]
    );
}

/// Otherwise another user could make it anew, and the command's next HSA program would load their library.
fn the_agents_folder_is_not_given_up_while_in_use(env: &TestEnv) {
    let folder_of = |file, rest: &str| {
        let script = format!(r#"dirname "$GPU_TRACE_SOCKET"; {rest}"#);
        let child = collector(env, file, "--no-ebpf -- sh -c")
            .arg(script)
            .spawn();
        child.wait().success().stdout.trim().to_owned()
    };
    let done = folder_of("1.db", "");
    let outlived = folder_of("2.db", "(sleep 600; true) &");
    assert!(done != outlived && !Path::new(&done).exists());
    fs::remove_file(Path::new(&outlived).join("libgpu-trace-agent.so"))
        .expect("the library is there");
    fs::remove_dir(outlived).expect("nothing else is");
}
