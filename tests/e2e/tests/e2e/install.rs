//! Each way to install gives programs that need nothing from the checkout. `cargo install` takes only stable Rust.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use gpu_trace_e2e::{Release, Suite, TestEnv, places, skip};
use xtask::package::{self, GLIBC};

pub fn add(suite: &mut Suite) {
    suite
        .add(programs_from_a_git_url_trace)
        .on([Release::Rocm5]);
    suite.add(programs_from_the_deb_trace).on([Release::Rocm5]);
    suite
        .add(the_tarballs_programs_and_agent_run_on_an_old_glibc)
        .without_device();
    suite.add(files_of_format_1_still_open).without_device();
    suite
        .add(the_cluster_recipes_command_lines_are_accepted)
        .without_device();
}

fn programs_from_a_git_url_trace(env: &TestEnv) {
    // Skips the test, before it compiles anything, where nothing has been built.
    env.gpu_trace();
    env.app("inplace_update");
    assert_traces(env, &install(env, &commit_working_tree(env)));
}

fn assert_traces(env: &TestEnv, bin: &Path) {
    env.on_host("cp")
        .arg(env.app("inplace_update"))
        .arg("app")
        .run()
        .success();
    let record = env
        .on_device(bin.join("gpu-trace"))
        .simulated_by(bin.join("gpu-sim"));
    let recorded = record
        .args(["record", "-o", "x.db", "--", "./app", "7"])
        .run()
        .success();
    assert!(
        recorded.stdout.lines().any(|line| line == "OK"),
        "{recorded}"
    );

    let report = env
        .on_host(bin.join("gpu-trace"))
        .args(["report", "x.db"])
        .run()
        .success();
    let counts_seven = |line: &str| {
        line.contains("inplace_add_one") && line.split_whitespace().any(|word| word == "7")
    };
    assert!(report.stdout.lines().any(counts_seven), "{report}");
    let database = rusqlite::Connection::open(env.path("x.db")).unwrap();
    let timed = "select count(*) from kernels where name like 'inplace_add_one%' and duration > 0";
    assert_eq!(
        database.query_row(timed, [], |row| row.get(0)),
        Ok(7),
        "the embedded agent times each dispatch"
    );
}

fn built(package: PathBuf) -> PathBuf {
    if !package.exists() {
        skip(format!(
            "the package for glibc {GLIBC} is not built; run `cargo xtask dist`"
        ));
    }
    package
}

fn shell(env: &TestEnv, script: &str, argument: &Path) -> String {
    env.on_host("bash")
        .args(["-ec", script])
        .arg(argument)
        .run()
        .success()
        .stdout
}

/// dpkg gets a root of its own, and this machine's list of packages to check the dependencies against.
fn programs_from_the_deb_trace(env: &TestEnv) {
    let install = r#"mkdir -p root dpkg/{info,updates}; cp /var/lib/dpkg/status dpkg; cp /var/lib/dpkg/info/format dpkg/info
        dpkg --instdir=root --admindir=dpkg --log=dpkg/log --force-not-root,bad-path --install "$0""#;
    shell(env, install, &built(package::deb()));
    let usr = env.path("root/usr");
    assert_traces(env, &usr.join("bin"));

    let unit = fs::read_to_string(usr.join("lib/systemd/system/gpu-trace-watch.service")).unwrap();
    assert!(
        unit.contains("\nExecStart=/usr/bin/gpu-trace watch"),
        "{unit}"
    );
    let help = shell(env, r#""$0"/bin/gpu-trace --help"#, &usr);
    let listed = help
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .take_while(|line| !line.is_empty());
    let commands: Vec<_> = listed
        .filter_map(|line| line[2..].split(' ').next())
        .filter(|it| !it.is_empty())
        .collect();
    assert!(commands.contains(&"dump"), "{help}");
    let pages = commands
        .iter()
        .filter(|&&command| command != "help")
        .map(|command| format!("gpu-trace-{command}"));
    for page in pages.chain(["gpu-trace".into(), "gpu-sim".into()]) {
        assert!(
            shell(
                env,
                &format!(r#"zcat "$0"/share/man/man1/{page}.1.gz"#),
                &usr
            )
            .contains(".SH NAME"),
            "{page}"
        );
    }
    let complete = r#". "$0"/share/bash-completion/completions/gpu-trace; set +e
        COMP_WORDS=(gpu-trace record --max-si) COMP_CWORD=2
        $(complete -p gpu-trace | sed 's/.*-F \([^ ]*\).*/\1/') gpu-trace --max-si record; echo "${COMPREPLY[@]}""#;
    assert_eq!(shell(env, complete, &usr), "--max-size\n");
    for file in [
        "share/zsh/vendor-completions/_gpu-trace",
        "share/fish/vendor_completions.d/gpu-trace.fish",
    ] {
        assert!(
            fs::read_to_string(usr.join(file))
                .unwrap()
                .contains("max-size"),
            "{file}"
        );
    }
}

/// The old loader refuses a program that asks for a later version, and is made to resolve every symbol at once.
fn the_tarballs_programs_and_agent_run_on_an_old_glibc(env: &TestEnv) {
    shell(
        env,
        r#"tar --extract --strip-components=1 --file "$0""#,
        &built(package::tarball()),
    );
    let old = |program: &str| {
        let loader = env
            .on_host(package::sysroot().join("lib64/ld-linux-x86-64.so.2"))
            .env("LD_BIND_NOW", "1");
        let libraries = env::join_paths(package::library_folders()).unwrap();
        loader
            .args(["--inhibit-cache", "--library-path"])
            .arg(libraries)
            .arg(env.path(program))
    };
    old("bin/gpu-sim").arg("--help").run().success();
    let copy_agent = r#"cp "${HSA_TOOLS_LIB%% *}" agent.so"#;
    old("bin/gpu-trace")
        .args([
            "record",
            "--no-ebpf",
            "-o",
            "x.db",
            "--",
            "sh",
            "-c",
            copy_agent,
        ])
        .run()
        .success();

    let with_agent = old("bin/gpu-trace")
        .args(["report", "x.db"])
        .env("LD_PRELOAD", env.path("agent.so"));
    let run = with_agent.env("LD_DEBUG", "files").run().success();
    let starts = |library: PathBuf| {
        run.stderr
            .contains(&format!("calling init: {}", library.display()))
    };
    assert!(
        starts(env.path("agent.so")) && starts(package::sysroot().join("lib64/libc.so.6")),
        "{run}"
    );
}

/// Neither file may ever be made anew: they stand for those that users have kept.
fn files_of_format_1_still_open(env: &TestEnv) {
    shell(
        env,
        r#"zcat "$0"/tests/e2e/fixtures/format-1.db.gz >old.db"#,
        places::checkout(),
    );
    let report = |file: &Path| env.on_host(env.gpu_trace()).arg("report").arg(file).run();
    let recording = report(&env.path("old.db")).success();
    let has_line = |parts: [&str; 2]| {
        recording
            .stdout
            .lines()
            .any(|line| parts.iter().all(|part| line.contains(part)))
    };
    assert!(
        has_line(["3.89ms", "inplace_add_one"]) && has_line(["node7", "eBPF and the agent"]),
        "{recording}"
    );
    let dump =
        report(&places::checkout().join("collector/crates/diagnose/src/fixtures/format-1.json"))
            .exits_with(1);
    assert!(dump.stdout.contains("waits for signal"), "{dump}");
}

/// There is neither Kubernetes nor Slurm here. `--help` comes last, so the rest is parsed and nothing starts.
fn the_cluster_recipes_command_lines_are_accepted(env: &TestEnv) {
    let line_of = |file: &str, start: &str| {
        let text = fs::read_to_string(places::checkout().join("packaging").join(file)).unwrap();
        text.lines()
            .find_map(|line| line.trim().strip_prefix(start))
            .expect(start)
            .trim_end_matches('&')
            .to_owned()
    };
    let of_kubernetes: Vec<String> =
        serde_json::from_str(&line_of("daemonset.yaml", "args:")).unwrap();
    let of_slurm = line_of("watched.sbatch", "gpu-trace ")
        .split_whitespace()
        .map(String::from)
        .collect();
    for arguments in [of_kubernetes, of_slurm] {
        let run = env
            .on_host(env.gpu_trace())
            .args(arguments)
            .arg("--help")
            .run()
            .success();
        assert!(run.stdout.contains("gpu-trace watch"), "{run}");
    }
}

/// Makes a repository of the files as they are now, committed or not.
fn commit_working_tree(env: &TestEnv) -> PathBuf {
    // Always the same URL, so that cargo replaces what it built from it last time.
    let repository = places::target().join("install-test.git");
    fs::remove_dir_all(&repository).ok();
    let git = |arguments: &[&str]| {
        let git = env
            .on_host("git")
            .env("GIT_DIR", &repository)
            .env("GIT_WORK_TREE", places::checkout());
        let git = git.env("GIT_CONFIG_GLOBAL", "/dev/null").args([
            "-c",
            "user.name=test",
            "-c",
            "user.email=test",
        ]);
        git.arg("-C")
            .arg(places::checkout())
            .args(arguments)
            .run()
            .success();
    };
    git(&["init", "--quiet"]);
    git(&["add", "--all"]);
    git(&["commit", "--quiet", "--message", "Working tree"]);
    repository
}

/// Returns the folder of the installed programs.
fn install(env: &TestEnv, repository: &Path) -> PathBuf {
    // The real bpf-linker and rust-src may sit beside cargo, so they are shadowed instead of removed.
    let shadows = env.path("shadows");
    let nowhere = env.path("nowhere");
    fs::create_dir(&shadows).unwrap();
    symlink("/bin/false", shadows.join("bpf-linker")).unwrap();
    let path = env::join_paths(
        [shadows]
            .into_iter()
            .chain(env::split_paths(&env::var_os("PATH").unwrap())),
    )
    .unwrap();

    // Nicely, as compiling would starve the other tests.
    env.on_host("nice")
        .args(["-n", "19", env!("CARGO")])
        .args([
            "install",
            "--locked",
            "--git",
            &format!("file://{}", repository.display()),
            "gpu-trace",
            "gpu-sim",
        ])
        .args(["--root", "installed", "--target-dir", "target"])
        // The dependencies are those of the release build.
        .arg("--config")
        .arg(places::unoptimized())
        .env("CARGO_BUILD_BUILD_DIR", places::target())
        .env("PATH", path)
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", &nowhere)
        .env("GPU_TRACE_CACHE", &nowhere)
        .deadline(Duration::from_secs(1200))
        .run()
        .success();
    env.path("installed/bin")
}
