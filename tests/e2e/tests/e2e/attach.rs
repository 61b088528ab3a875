//! Attaching to a process that is already running, and leaving it again.

use std::fs;

use gpu_trace_e2e::attach::{assert_free, assert_unbroken, collector, wait_for_rows};
use gpu_trace_e2e::{Child, Command, Recording, Release, Signal, Suite, TestEnv, Truth};
use nix::libc;
use nix::sys::signal::kill;
use nix::unistd::Pid;

pub fn add(suite: &mut Suite) {
    suite
        .add(an_unprepared_process_is_timed_again_and_again)
        .on(Release::ALL)
        .needs_root();
    suite
        .add(each_old_queue_is_on_its_gpu)
        .needs_root()
        .simulator_only();
    suite
        .add(the_borrowed_thread_keeps_its_registers_and_its_wait)
        .needs_root();
    suite.add(bystanders_notice_nothing).needs_root();
    suite
        .add(a_killed_collector_gives_way_to_the_next)
        .needs_root();
    suite
        .add(the_collector_can_die_at_each_step_of_an_injection)
        .needs_root();
    suite.add(a_dormant_agent_needs_no_ptrace).needs_root();
    suite
        .add(the_whole_node_wakes_only_dormant_agents)
        .on([Release::Rocm5])
        .needs_root()
        .alone();
    suite
        .add(a_process_that_starts_to_use_the_gpu_later_is_picked_up)
        .needs_root();
    suite
        .add(the_runtime_can_close_and_open_under_an_injected_agent)
        .needs_root();
    suite
        .add(a_harmless_seccomp_filter_is_no_obstacle)
        .on([Release::Rocm5])
        .needs_root();
    suite
        .add(a_refusal_says_why_and_leaves_ebpf)
        .on([Release::Rocm5])
        .needs_root();
    suite
        .add(a_stopped_process_stays_stopped)
        .on([Release::Rocm5])
        .needs_root();
    suite
        .add(another_users_process_is_out_of_reach)
        .on([Release::Rocm5])
        .needs_root();
    for (tool, library) in [
        ("an interposer", "libinterposer.so"),
        ("a profiler", "libprofiling_tool.so"),
    ] {
        suite
            .add_named(format!("it works beside {tool}"), move |env| {
                it_works_beside(env, library)
            })
            .needs_root();
    }
}

pub fn target<'a>(env: &'a TestEnv, line: &str) -> Command<'a> {
    env.on_device(env.app("attach_target"))
        .args(line.split_whitespace())
}

fn dormant<'a>(env: &'a TestEnv, before: &[&str]) -> Command<'a> {
    env.on_device(env.gpu_trace())
        .args(["run", "--"])
        .args(before)
        .arg(env.app("attach_target"))
}

pub fn ready(command: Command) -> (Child, u32) {
    let mut program = command.spawn();
    let pid = program.wait_ready();
    (program, pid)
}

pub fn touch(env: &TestEnv, file: &str) {
    fs::write(env.path(file), "").unwrap();
}

/// Records until there is something in `from_where`, and ends as Ctrl-C does.
pub fn record_until(env: &TestEnv, file: &str, options: &str, from_where: &str) -> Recording {
    let collector = collector(env, file, options).spawn();
    wait_for_rows(env, &collector, file, from_where);
    collector.signal(Signal::SIGINT);
    collector.wait().success();
    Recording::open(env.path(file))
}

pub fn record(env: &TestEnv, file: &str, options: &str) -> Recording {
    record_until(env, file, options, "kernels")
}

/// Ends the program, which must have been right throughout, and checks the recordings.
pub fn finish(env: &TestEnv, program: &Child, recordings: &[&Recording]) -> Option<Truth> {
    touch(env, "stop");
    let truth = program.wait().success().truth;
    for recording in recordings {
        recording.assert_sound();
        for truth in truth.iter() {
            assert_unbroken(recording, truth);
        }
    }
    truth
}

fn has_agent(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/maps"))
        .unwrap()
        .contains("gpu-trace")
}

/// Once the agent has given the ring's pages back, it has long since handed back the queues.
fn wait_until_dormant(program: &Child, pid: u32) {
    let sleeps_for_ever = |thread: fs::DirEntry| {
        let read = |name| fs::read_to_string(thread.path().join(name)).unwrap_or_default();
        let call = read("syscall");
        let call: Vec<_> = call.split(' ').collect();
        read("comm") == "gpu-trace\n" && matches!(call[..], ["202", _, "0x0", _, "0x0", ..])
    };
    program.wait_until("a dormant agent", || {
        fs::read_dir(format!("/proc/{pid}/task"))
            .unwrap()
            .flatten()
            .any(sleeps_for_ever)
    });
}

fn an_unprepared_process_is_timed_again_and_again(env: &TestEnv) {
    let (program, pid) = ready(target(env, "threads 16"));
    let first = record(env, "1.db", &format!("-p {pid} --exact"));
    wait_until_dormant(&program, pid);
    let second = record(env, "2.db", &format!("-p {pid} --no-ebpf --no-inject"));
    let threads: Vec<u32> = fs::read_dir(format!("/proc/{pid}/task"))
        .unwrap()
        .flatten()
        .map(|it| it.file_name().to_str().unwrap().parse().unwrap())
        .collect();
    finish(env, &program, &[&first, &second]);

    assert!(first.count("regions where category = 'KFD_IOCTL'") > 0);
    assert!(second.count("regions where extdata ->> 'signal_wait'") > 0);
    for kernels in [first.kernels(), second.kernels()] {
        assert!(
            kernels
                .iter()
                .all(|it| it.name == "add_request" && it.tid != pid && threads.contains(&it.tid))
        );
    }
    assert!(first.kernels().last().unwrap().end < second.kernels()[0].start);
}

fn each_old_queue_is_on_its_gpu(env: &TestEnv) {
    let (program, pid) = ready(target(env, "threads 3").sim(["--gpus", "3", "--strict-doorbell"]));
    let all_three = "(select count(distinct agent_type_index) as gpus from kernels) where gpus = 3";
    finish(
        env,
        &program,
        &[&record_until(
            env,
            "1.db",
            &format!("-p {pid} --no-ebpf"),
            all_three,
        )],
    );
}

/// Without interrupts, no thread of the runtime's waits in the driver.
fn the_borrowed_thread_keeps_its_registers_and_its_wait(env: &TestEnv) {
    let (program, pid) = ready(target(env, "registers").env("HSA_ENABLE_INTERRUPT", "0"));
    let has_nice_thread = |part: &str| {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
        let mut stats =
            threads.filter_map(|thread| fs::read_to_string(thread.path().join("stat")).ok());
        stats.any(|stat| stat.contains(part) && stat.split(' ').nth(18) == Some("19"))
    };
    program.wait_until("the thread's wait", || has_nice_thread(") S "));
    let recording = record(env, "1.db", &format!("-p {pid} --no-ebpf"));
    assert!(
        has_nice_thread("(gpu-trace)"),
        "another thread was borrowed"
    );
    finish(env, &program, &[&recording]);
}

fn bystanders_notice_nothing(env: &TestEnv) {
    let (program, pid) = ready(target(env, "bystanders"));
    let collector = collector(env, "1.db", &format!("-p {pid}")).spawn();
    collector.wait_until("its start", || {
        kill(Pid::from_raw(pid as i32), Signal::SIGWINCH).unwrap();
        collector.stderr().contains("Ctrl-C ends it")
    });
    wait_for_rows(env, &collector, "1.db", "kernels");
    // The recording ends with its target.
    let truth = finish(env, &program, &[]);
    collector.wait().success();
    let recording = Recording::open(env.path("1.db"));
    recording.assert_sound();
    for truth in truth.iter() {
        assert_unbroken(&recording, truth);
    }
    assert_eq!(
        recording.count("rocpd_info_process where extdata ->> 'exit_code' = 0"),
        1
    );
}

fn a_killed_collector_gives_way_to_the_next(env: &TestEnv) {
    let (program, pid) = ready(target(env, "threads 4").sim(["--strict-doorbell"]));
    let options = format!("-p {pid} --no-ebpf");
    let first = collector(env, "1.db", &options).spawn();
    wait_for_rows(env, &first, "1.db", "kernels");
    let second = collector(env, "2.db", &options).run().exits_with(2);
    assert!(
        second
            .stderr
            .contains(&format!("another gpu-trace (pid {})", first.pid())),
        "{second}"
    );
    assert!(!env.path("2.db").exists());

    first.signal(Signal::SIGKILL);
    wait_until_dormant(&program, pid);
    assert_free(&program, pid);
    finish(env, &program, &[&record(env, "3.db", &options)]);
}

fn the_collector_can_die_at_each_step_of_an_injection(env: &TestEnv) {
    let (program, pid) = ready(target(env, "bystanders"));
    let in_ptrace = [
        libc::PTRACE_INTERRUPT,
        libc::PTRACE_GETREGS,
        libc::PTRACE_SETREGS,
        libc::PTRACE_DETACH,
    ];
    let in_ptrace = in_ptrace.map(|request| [libc::SYS_ptrace, 0, request.into()]);
    let in_fcntl =
        [libc::F_ADD_SEALS, libc::F_OFD_SETLK].map(|command| [libc::SYS_fcntl, 1, command.into()]);
    for step in in_ptrace.into_iter().chain(in_fcntl) {
        let doomed = env
            .on_host(env.app("die_at"))
            .args(step.map(|number| number.to_string()));
        let run = doomed
            .arg(env.gpu_trace())
            .args(["record", "--no-ebpf", "-p", &pid.to_string()])
            .run();
        assert_eq!(run.signal, Some(Signal::SIGSYS), "{run}");
        assert_free(&program, pid);
    }
    finish(
        env,
        &program,
        &[&record(env, "1.db", &format!("-p {pid} --no-ebpf"))],
    );
}

/// The command closes its descriptors and execs, and then has a tracer, which keeps any other away.
fn a_dormant_agent_needs_no_ptrace(env: &TestEnv) {
    let (program, pid) = ready(dormant(
        env,
        &["sh", "-c", r#"exec 3>&- 4>&- 5>&-; exec "$0""#],
    ));
    wait_until_dormant(&program, pid);
    // A thread of its own is the debugger, as only its end lets the program be reaped.
    let under_a_debugger = || {
        for thread in fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten() {
            let tid = Pid::from_raw(thread.file_name().to_str().unwrap().parse().unwrap());
            assert_eq!(
                // SAFETY: the request takes no pointer.
                unsafe { libc::ptrace(libc::PTRACE_SEIZE, tid.as_raw(), 0usize, 0usize) },
                0
            );
        }
        record(env, "1.db", &format!("-p {pid} --exact"))
    };
    let recording = std::thread::scope(|scope| scope.spawn(under_a_debugger).join().unwrap());
    recording.assert_sound();
    for truth in program.truth().iter() {
        assert_unbroken(&recording, truth);
    }
}

fn the_whole_node_wakes_only_dormant_agents(env: &TestEnv) {
    let (early, early_pid) = ready(dormant(env, &[]));
    let (bare, bare_pid) = ready(target(env, ""));
    let collector = collector(env, "1.db", "-a").spawn();
    wait_for_rows(
        env,
        &collector,
        "1.db",
        &format!("kernels where pid = {early_pid}"),
    );
    let (late, late_pid) = ready(dormant(env, &[]));
    wait_for_rows(
        env,
        &collector,
        "1.db",
        &format!("kernels where pid = {late_pid}"),
    );
    wait_for_rows(
        env,
        &collector,
        "1.db",
        &format!("samples where pid = {bare_pid}"),
    );
    assert!(!has_agent(bare_pid));
    assert_eq!(
        Recording::open(env.path("1.db")).metadata("gpu_trace_sources"),
        "ebpf,agent"
    );
    for program in [early, bare, late] {
        finish(env, &program, &[]);
    }
}

fn a_process_that_starts_to_use_the_gpu_later_is_picked_up(env: &TestEnv) {
    let script = r#""$0" late & until [ -e go ]; do sleep 0.01; done; "$0"; wait"#;
    for (file, source) in [("1.db", ""), ("2.db", "--no-ebpf")] {
        let (program, _) = ready(
            env.on_device("sh")
                .args(["-c", script])
                .arg(env.app("attach_target")),
        );
        let collector =
            collector(env, file, &format!("-p {} --exact {source}", program.pid())).spawn();
        collector.wait_for_output("Ctrl-C ends it");
        touch(env, "go");
        wait_for_rows(
            env,
            &collector,
            file,
            "(select count(distinct pid) as pids from kernels) where pids = 2",
        );
        let truth = finish(env, &program, &[]);
        collector.wait().success();
        for truth in truth.iter() {
            assert_unbroken(&Recording::open(env.path(file)), truth);
        }
        for file in ["go", "stop"].iter() {
            fs::remove_file(env.path(file)).unwrap();
        }
    }
}

/// Its first queue has run without profiling, and the device looks at that only once.
fn the_runtime_can_close_and_open_under_an_injected_agent(env: &TestEnv) {
    let (mut program, pid) = ready(env.on_device(env.app("reopening")));
    let collector = collector(env, "1.db", &format!("-p {pid} --no-ebpf")).spawn();
    wait_for_rows(
        env,
        &collector,
        "1.db",
        "(select stack_id from samples union select stack_id from kernels)",
    );
    touch(env, "go");
    program.wait_ready();
    wait_for_rows(
        env,
        &collector,
        "1.db",
        "(select count(*) as kernels from kernels) where kernels > 200",
    );
    finish(env, &program, &[]);
    collector.wait().success();
}

fn a_harmless_seccomp_filter_is_no_obstacle(env: &TestEnv) {
    let (program, pid) = ready(target(env, "seccomp mount"));
    finish(
        env,
        &program,
        &[&record(env, "1.db", &format!("-p {pid} --no-ebpf"))],
    );
}

fn a_refusal_says_why_and_leaves_ebpf(env: &TestEnv) {
    let (program, pid) = ready(target(env, "seccomp memfd_create"));
    for (options, why) in [
        ("", "seccomp filter forbids memfd_create"),
        ("--no-inject", "none is to be injected"),
    ] {
        let exact = collector(env, "exact.db", &format!("-p {pid} --exact {options}"))
            .run()
            .exits_with(2);
        assert!(
            exact.stderr.contains(why) && exact.stderr.contains("gpu-trace run"),
            "{exact}"
        );
        assert!(!env.path("exact.db").exists());
    }
    let recording = record_until(
        env,
        "1.db",
        &format!("-p {pid}"),
        "samples where name = 'add_request'",
    );
    assert!(
        recording
            .remarks()
            .concat()
            .contains("seccomp filter forbids memfd_create")
    );
    assert_eq!((recording.count("kernels"), has_agent(pid)), (0, false));
    finish(env, &program, &[&recording]);
}

fn a_stopped_process_stays_stopped(env: &TestEnv) {
    let (program, pid) = ready(target(env, ""));
    let send = |signal| kill(Pid::from_raw(pid as i32), signal).unwrap();
    let is_stopped = || {
        fs::read_to_string(format!("/proc/{pid}/status"))
            .unwrap()
            .contains("State:\tT")
    };
    send(Signal::SIGSTOP);
    program.wait_until("its stop", is_stopped);
    let refused = collector(env, "1.db", &format!("-p {pid} --no-ebpf"))
        .run()
        .exits_with(2);
    assert!(
        refused.stderr.contains("it is stopped") && is_stopped(),
        "{refused}"
    );
    send(Signal::SIGCONT);
    finish(env, &program, &[]);
}

fn another_users_process_is_out_of_reach(env: &TestEnv) {
    let (program, pid) = ready(dormant(env, &[]));
    let refused = collector(env, "1.db", &format!("-p {pid}"))
        .unprivileged()
        .run()
        .exits_with(2);
    assert!(refused.stderr.contains("use sudo"), "{refused}");
    finish(env, &program, &[]);
}

/// The agent lies above the tool if it comes later, and beneath it if it starts the program.
fn it_works_beside(env: &TestEnv, library: &str) {
    fn with_tool<'a>(command: Command<'a>, tool: &std::path::Path) -> Command<'a> {
        command
            .env("HSA_TOOLS_LIB", tool)
            .env("INTERPOSER_FAULT", "0")
            .sim(["--strict-doorbell"])
    }
    let tool = env.app(library);
    for (name, command) in [("injected", target(env, "")), ("woken", dormant(env, &[]))] {
        let (program, pid) = ready(with_tool(command.args(["threads", "8"]), &tool));
        let first = record(env, &format!("{name}.db"), &format!("-p {pid} --exact"));
        let second = record(
            env,
            &format!("{name}-again.db"),
            &format!("-p {pid} --exact --no-ebpf"),
        );
        finish(env, &program, &[&first, &second]);
        assert!(first.findings().is_empty());
        fs::remove_file(env.path("stop")).unwrap();
    }
    let started =
        env.on_device(env.gpu_trace())
            .args(["record", "--exact", "-o", "started.db", "--"]);
    let run = with_tool(
        started.arg(env.app("attach_target")).args(["brief", "500"]),
        &tool,
    )
    .run()
    .success();
    let recording = Recording::open(env.path("started.db"));
    recording.assert_each_kernel_has_its_launch();
    for truth in run.truth.iter() {
        recording.assert_kernels_match(truth);
    }
}
