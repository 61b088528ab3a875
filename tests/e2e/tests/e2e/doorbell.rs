//! A doorbell that runs ahead is found in anyone's code, and nothing legal is taken for one.

use gpu_trace_e2e::recording::Finding;
use gpu_trace_e2e::{Command, Finished, Signal, Suite, TestEnv};
use nix::sys::signal::kill;
use nix::unistd::Pid;
use serde_json::json;

use crate::record::{FILE, WITH_AND_WITHOUT_AGENT, end, record, recording, report};

const OVER_ADVANCE: &str = "doorbell_over_advance";
const NOT_COVERED: &str = "is not covered by --watch-doorbells";
/// 32 threads on 64 slots, which ring out of order and past unwritten slots.
pub const RACE: &str = "soak_producers producers 32 40 4 1";

pub fn add(suite: &mut Suite) {
    suite
        .add(the_faulty_interposer_deadlocks_its_producers)
        .needs_root()
        .may_wedge();
    suite
        .add(the_faulty_interposer_leaves_a_signal_at_1)
        .needs_root()
        .may_wedge();
    suite
        .add(the_agent_keeps_the_interposers_fault_from_the_device)
        .may_wedge();
    for (name, options) in WITH_AND_WITHOUT_AGENT {
        let mut add = |title: &str, test: fn(&TestEnv, &str)| {
            suite
                .add_named(format!("{title} {name}"), move |env| test(env, options))
                .needs_root()
                .may_wedge();
        };
        add(
            "a correct interposer is not blamed",
            a_correct_interposer_is_not_blamed,
        );
        add(
            "intercept queues are not blamed",
            intercept_queues_are_not_blamed,
        );
        add(
            "racing producers are not blamed",
            racing_producers_are_not_blamed,
        );
        add(
            "a programs own over advance is found",
            a_programs_own_over_advance_is_found,
        );
        add(
            "direct writers are found on all threads",
            direct_writers_are_found_on_all_threads,
        );
        add(
            "correct direct writers are not blamed",
            correct_direct_writers_are_not_blamed,
        );
    }
    suite
        .add(a_late_collector_watches_the_same_queues)
        .needs_root()
        .may_wedge();
    let agent_alone = |env: &TestEnv| a_programs_own_over_advance_is_found(env, "--no-ebpf");
    suite
        .add_named(
            "a programs own over advance is found by the agent alone",
            agent_alone,
        )
        .may_wedge();
}

pub fn interposed<'a>(env: &TestEnv, command: Command<'a>, has_fault: bool) -> Command<'a> {
    command
        .env("HSA_TOOLS_LIB", env.app("libinterposer.so"))
        .env("INTERPOSER_FAULT", if has_fault { "1" } else { "0" })
}

/// A thread that announced itself with the line `ringer PID TID QUEUE`.
#[derive(Debug)]
pub struct Ringer {
    pid: u32,
    tid: u32,
    queue: u32,
}

impl Ringer {
    fn by_queue(stdout: &str) -> Vec<Self> {
        let mut ringers = Self::all(stdout);
        ringers.sort_by_key(|ringer| ringer.queue);
        ringers
    }

    fn all(stdout: &str) -> Vec<Self> {
        let lines = stdout
            .lines()
            .filter_map(|line| line.strip_prefix("ringer "));
        let numbers = lines.map(|line| {
            line.split(' ')
                .map(|word| word.parse().unwrap())
                .collect::<Vec<_>>()
        });
        numbers
            .map(|numbers| Self {
                pid: numbers[0],
                tid: numbers[1],
                queue: numbers[2],
            })
            .collect()
    }

    pub fn only(stdout: &str) -> Self {
        let [only] = Self::all(stdout).try_into().expect("one ringer");
        only
    }

    #[track_caller]
    pub fn assert_blamed(&self, finding: &Finding, doorbell: u64, write_index: u64) {
        let Finding {
            kind,
            pid,
            tid,
            extdata,
            ..
        } = finding;
        assert_eq!(
            json!([
                kind,
                pid,
                tid,
                extdata["queue"],
                extdata["doorbell"],
                extdata["write_index"],
                extdata["certainty"]
            ]),
            json!([
                OVER_ADVANCE,
                self.pid,
                self.tid,
                self.queue,
                doorbell,
                write_index,
                "proven"
            ]),
        );
        assert!(
            extdata["stack"].to_string().contains("ring_from_here"),
            "{finding:#?}"
        );
    }
}

#[track_caller]
pub fn only_finding(env: &TestEnv) -> Finding {
    let recording = recording(env);
    recording.assert_consistent();
    let [only] = recording
        .findings()
        .try_into()
        .unwrap_or_else(|all| panic!("expected one finding: {all:#?}"));
    only
}

/// Returns the finding, once the program has been stuck for twice the stall time.
fn hang_under_the_faulty_interposer(env: &TestEnv, mode: &str) -> (Finished, Finding) {
    let command = record(
        env,
        &format!("--no-agent {}", crate::stall::STALL),
        &format!("doorbell_faults {mode} 60000"),
    );
    let mut child = interposed(env, command, true).expects_violation().spawn();
    let pid = child.wait_ready();
    child.wait_for_output(OVER_ADVANCE);
    std::thread::sleep(std::time::Duration::from_secs(4));
    end(pid);
    let run = child.wait().exits_with(137);

    let finding = only_finding(env);
    assert!(
        finding.extdata["stack"].to_string().contains("Queue::ring"),
        "the interposer rang: {finding:#?}"
    );
    assert!(
        run.stderr.contains("ring_from_here") && report(env).contains("ring_from_here"),
        "{run}"
    );
    (run, finding)
}

fn the_faulty_interposer_deadlocks_its_producers(env: &TestEnv) {
    let (run, finding) = hang_under_the_faulty_interposer(env, "lapped");
    assert!(
        run.stdout.contains("read index 64, write index 0\n"),
        "{run}"
    );
    Ringer::only(&run.stdout).assert_blamed(&finding, 1, 0);
}

fn the_faulty_interposer_leaves_a_signal_at_1(env: &TestEnv) {
    let (run, finding) = hang_under_the_faulty_interposer(env, "fetched-early");
    assert!(
        run.stdout.contains("all ran, and the signal is 1\n"),
        "{run}"
    );
    Ringer::only(&run.stdout).assert_blamed(&finding, 2, 0);
}

fn the_agent_keeps_the_interposers_fault_from_the_device(env: &TestEnv) {
    for (mode, doorbell) in [("lapped", 1), ("fetched-early", 2)] {
        let run = interposed(
            env,
            record(env, "", &format!("doorbell_faults {mode}")),
            true,
        )
        .run()
        .success();
        Ringer::only(&run.stdout).assert_blamed(&only_finding(env), doorbell, 0);
    }
}

/// The interposer's signals can hide a kernel's times, so this asks only that each launch is there.
#[track_caller]
fn assert_blameless(env: &TestEnv, run: &Finished) {
    let recording = recording(env);
    assert!(
        recording.findings().is_empty() && !run.stderr.contains(OVER_ADVANCE),
        "{run}"
    );
    recording.assert_sound();
    if let Some(truth) = &run.truth {
        recording.assert_launches_match(truth);
        recording.assert_kernels_within(truth);
    }
}

fn a_correct_interposer_is_not_blamed(env: &TestEnv, options: &str) {
    for line in [
        "doorbell_faults lapped",
        "doorbell_faults fetched-early",
        RACE,
        "soak_streams transpose 16 40 4",
    ] {
        assert_blameless(
            env,
            &interposed(env, record(env, options, line), false)
                .run()
                .success(),
        );
    }
}

fn intercept_queues_are_not_blamed(env: &TestEnv, options: &str) {
    for line in [RACE, "soak_streams transpose 16 40 4"] {
        let command =
            record(env, options, line).env("HSA_TOOLS_LIB", env.app("libintercepting_tool.so"));
        // ROCr 5.2.3 aborts if an intercept queue fills up.
        let run = command.env("ROC_AQL_QUEUE_SIZE", "4096").run().success();
        assert!(run.stderr.contains("intercepting a queue"), "{run}");
        assert_blameless(env, &run);
    }
}

fn racing_producers_are_not_blamed(env: &TestEnv, options: &str) {
    for read_index in ["launch", "completion", "by8"] {
        let run = record(env, options, RACE)
            .sim(["--read-index", read_index])
            .run()
            .success();
        let recording = recording(env);
        assert!(recording.findings().is_empty(), "{run}");
        // On so small a ring, a packet can run and be overwritten between two doorbells. eBPF alone counts those.
        let lost: usize = recording.metadata("gpu_trace_lost").parse().unwrap();
        assert_eq!(
            recording.count("samples where name = 'count'") + lost,
            32 * 40,
            "{run}"
        );
        assert!(lost == 0 || !options.is_empty(), "{run}");
    }
}

fn a_programs_own_over_advance_is_found(env: &TestEnv, options: &str) {
    let run = record(env, options, "doorbell_faults over-advance")
        .expects_violation()
        .run()
        .success();
    let ringer = Ringer::only(&run.stdout);
    ringer.assert_blamed(&only_finding(env), 7, 4);
    let told = format!(
        "thread {} rang queue {} with 7, while its write index was 4",
        ringer.tid, ringer.queue
    );
    assert!(
        run.stderr.matches(&told).count() == 1 && report(env).contains(&told),
        "{run}"
    );
    if let Some(truth) = &run.truth {
        let reached_the_device = truth.events("violation").next().is_some();
        assert_eq!(reached_the_device, options == "--no-agent");
    }
}

/// Runs one thread for each queue, until the collector has said `last_words` and every thread has written often.
/// A `fault` is the queue that is rung too far, and the slot from which it is.
fn write_directly(
    env: &TestEnv,
    options: &str,
    queues: usize,
    fault: Option<(usize, u64)>,
    last_words: &str,
) -> (Vec<Ringer>, Finished) {
    let (faulty, onset) = fault.unwrap_or((queues, 0));
    let line = format!("doorbell_faults direct {queues} {faulty} {onset}");
    let mut child = record(env, &format!("--watch-doorbells {options}"), &line)
        .expects_violation()
        .spawn();
    let pid = child.wait_ready();
    child.wait_for_output(last_words);
    let busy_threads =
        "(select 1 from samples where name = 'count' group by tid having count(*) >= 20)";
    child.wait_until("launches on each watched queue", || {
        recording(env).count(busy_threads) >= queues.min(4)
    });
    child.wait_until("every thread", || {
        Ringer::all(&child.stdout()).len() == queues
    });
    child.wait_until("a remark on each other queue", || {
        child.stderr().matches(NOT_COVERED).count() >= queues.saturating_sub(4)
    });
    end(pid);
    let run = child.wait().exits_with(137);
    (Ringer::by_queue(&run.stdout), run)
}

fn direct_writers_are_found_on_all_threads(env: &TestEnv, options: &str) {
    // By slot 20, the agent has long handed the queue back.
    for (faulty, onset) in [(0, 0), (2, 0), (1, 20)] {
        let (ringers, _) = write_directly(env, options, 3, Some((faulty, onset)), OVER_ADVANCE);
        let finding = only_finding(env);
        let doorbell = finding.extdata["doorbell"].as_u64().unwrap();
        ringers[faulty].assert_blamed(&finding, doorbell, doorbell - 3);
    }
}

/// It is stopped until all six queues exist, so no probe has seen who made them.
fn a_late_collector_watches_the_same_queues(env: &TestEnv) {
    let command = env.on_device(env.gpu_trace()).args([
        "record",
        "--watch-doorbells",
        "--no-agent",
        "-o",
        FILE,
        "--",
    ]);
    let script = r#"echo "collector $PPID"; kill -STOP $PPID; exec "$0" direct 6"#;
    let mut child = command
        .args(["sh", "-c", script])
        .arg(env.app("doorbell_faults"))
        .expects_violation()
        .spawn();
    let pid = child.wait_ready();
    child.wait_until("every thread", || Ringer::all(&child.stdout()).len() == 6);
    let collector = child
        .stdout()
        .split_whitespace()
        .nth(1)
        .unwrap()
        .parse()
        .unwrap();
    kill(Pid::from_raw(collector), Signal::SIGCONT).unwrap();
    child.wait_until("two remarks", || {
        child.stderr().matches(NOT_COVERED).count() >= 2
    });
    end(pid);
    assert_last_two_are_not_covered(env, &child.wait().exits_with(137));
}

fn correct_direct_writers_are_not_blamed(env: &TestEnv, options: &str) {
    let (_, run) = write_directly(env, options, 6, None, NOT_COVERED);
    assert_last_two_are_not_covered(env, &run);
}

fn assert_last_two_are_not_covered(env: &TestEnv, run: &Finished) {
    let recording = recording(env);
    let ringers = Ringer::by_queue(&run.stdout);
    assert!(recording.findings().is_empty(), "{run}");
    assert_eq!(run.stderr.matches(NOT_COVERED).count(), 2, "{run}");

    let is_reported = |Ringer { pid, queue, .. }: &Ringer| {
        let remark = format!("Queue {queue} of process {pid} is not covered");
        run.stderr.contains(&remark) && recording.remarks().iter().any(|it| it.contains(&remark))
    };
    assert_eq!(
        ringers.iter().map(is_reported).collect::<Vec<_>>(),
        [false, false, false, false, true, true],
        "{run}"
    );
}
