//! `cargo install` takes nothing but stable Rust, and the installed programs need nothing from the checkout.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use gpu_trace_e2e::{Bench, Release, Suite, places};

pub fn add(suite: &mut Suite) {
    // Alone, as compiling would starve the other tests.
    suite.add(installed_programs_trace_outside_the_checkout).on([Release::Rocm5]).alone();
}

fn installed_programs_trace_outside_the_checkout(bench: &Bench) {
    // Skips the test, before it compiles anything, where nothing has been built.
    bench.gpu_trace();
    bench.on_host("cp").arg(bench.app("inplace_update")).arg("app").run().success();
    let bin = install(bench, &commit_working_tree(bench));

    let record = bench.on_device(bin.join("gpu-trace")).simulated_by(bin.join("gpu-sim"));
    let recorded = record.args(["record", "-o", "x.db", "--", "./app", "7"]).run().success();
    assert!(recorded.stdout.lines().any(|line| line == "OK"), "{recorded}");

    let report = bench.on_host(bin.join("gpu-trace")).args(["report", "x.db"]).run().success();
    let counts_seven = |line: &str| line.contains("inplace_add_one") && line.split_whitespace().any(|word| word == "7");
    assert!(report.stdout.lines().any(counts_seven), "{report}");
    let database = rusqlite::Connection::open(bench.path("x.db")).unwrap();
    let timed = "select count(*) from kernels where name like 'inplace_add_one%' and duration > 0";
    assert_eq!(database.query_row(timed, [], |row| row.get(0)), Ok(7), "the embedded agent times each dispatch");
}

/// Makes a repository of the files as they are now, committed or not.
fn commit_working_tree(bench: &Bench) -> PathBuf {
    // Always the same URL, so that cargo replaces what it built from it last time.
    let repository = places::target().join("install-test.git");
    fs::remove_dir_all(&repository).ok();
    let git = |arguments: &[&str]| {
        let git = bench.on_host("git").env("GIT_DIR", &repository).env("GIT_WORK_TREE", places::checkout());
        let git = git.env("GIT_CONFIG_GLOBAL", "/dev/null").args(["-c", "user.name=test", "-c", "user.email=test"]);
        git.arg("-C").arg(places::checkout()).args(arguments).run().success();
    };
    git(&["init", "--quiet"]);
    git(&["add", "--all"]);
    git(&["commit", "--quiet", "--message", "Working tree"]);
    repository
}

/// Returns the folder of the installed programs.
fn install(bench: &Bench, repository: &Path) -> PathBuf {
    // The real bpf-linker and rust-src may sit beside cargo, so they are shadowed instead of removed.
    let (shadows, nowhere) = (bench.path("shadows"), bench.path("nowhere"));
    fs::create_dir(&shadows).unwrap();
    symlink("/bin/false", shadows.join("bpf-linker")).unwrap();
    let path = env::join_paths([shadows].into_iter().chain(env::split_paths(&env::var_os("PATH").unwrap()))).unwrap();

    bench
        .on_host(env!("CARGO"))
        .args(["install", "--locked", "--git", &format!("file://{}", repository.display()), "gpu-trace", "gpu-sim"])
        .args(["--root", "installed", "--target-dir", "target"])
        // Optimizing would take minutes. The rest is kept for the next time.
        .arg("--debug")
        .env("CARGO_PROFILE_DEV_DEBUG", "false")
        .env("CARGO_BUILD_BUILD_DIR", places::target())
        .env("PATH", path)
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", &nowhere)
        .env("GPU_TRACE_CACHE", &nowhere)
        .deadline(Duration::from_secs(1200))
        .run()
        .success();
    bench.path("installed/bin")
}
