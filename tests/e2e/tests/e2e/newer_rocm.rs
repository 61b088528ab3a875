//! What ROCm has gained since 7.2 is recorded, and is safe under replay. `libnewer_runtime.so` stands in for it.

use std::fs;
use std::path::PathBuf;

use gpu_trace_e2e::{Command, Recording, Release, Suite, TestEnv, Truth};
use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSection, ObjectSymbol, elf::Sym64};

use crate::attach::touch;
use crate::doorbell::only_finding;
use crate::record::{end, exact, record, recording};
use crate::replay::{assert_remarks_on, steps};

/// Two passes with counters, and so one without.
const REPLAY: &str =
    "--no-ebpf --pmc SQ_WAVES --pmc SQ_WAVES SQ_INSTS_VALU --kernel-include-regex step|count";
const ONE_PASS: &str = "--no-ebpf --pmc SQ_WAVES";

pub fn add(suite: &mut Suite) {
    let simulated = |test: &mut gpu_trace_e2e::Test| _ = test.on([Release::Rocm7]).simulator_only();
    simulated(suite.add(each_copy_of_a_batch_is_on_the_timeline));
    simulated(suite.add(batch_copies_wait_for_replays));
    simulated(suite.add(file_transfers_wait_for_replays));
    simulated(suite.add(a_fault_is_placed_in_a_graphics_buffer));
    simulated(suite.add(newer_hip_functions_have_their_names_and_streams));
    simulated(suite.add(ebpf_sees_the_new_way_to_make_queues).needs_root());
    simulated(suite.add(an_unknown_entry_ends_replay));
    simulated(suite.add(copies_that_go_around_the_table_end_replay));
    simulated(suite.add(copies_that_go_around_the_table_are_missed_aloud));
    simulated(suite.add(memory_that_newer_entries_expose_ends_replay));
    simulated(suite.add(a_mask_given_at_creation_is_seen));
    simulated(suite.add(a_mask_that_goes_around_the_table_is_allowed_for));
    simulated(suite.add(counted_queues_are_timed));
    simulated(suite.add(dump_does_not_read_an_sdma_queue_as_aql));
    simulated(suite.add(a_direct_doorbell_never_passes_the_write_index));
    simulated(suite.add(hip_is_asked_to_ring_through_the_runtime));
    simulated(suite.add(an_extended_dispatch_is_measured_after_its_dependency));
    simulated(suite.add(an_extended_dispatch_that_still_waits_is_no_suspect));
    simulated(suite.add(a_graph_that_is_longer_than_the_ring_is_timed));
    simulated(suite.add(streams_that_change_their_queue_keep_their_kernels));
    simulated(
        suite
            .add(kernels_that_ran_before_the_first_doorbell_are_seen)
            .needs_root(),
    );
    simulated(suite.add(kernels_that_a_copy_sets_off_before_the_first_doorbell_are_timed));
    simulated(suite.add(linux_has_a_profiler_lock_too).needs_root());
    suite
        .add(streamed_packets_in_device_memory_are_timed)
        .on([Release::Rocm7]);
}

/// Adds the words that run a program with the stand-in, which is loaded before any other tool.
fn with_stand_in<'a>(
    env: &'a TestEnv,
    command: Command<'a>,
    ways: &str,
    line: &str,
) -> Command<'a> {
    let script = r#"LD_PRELOAD="$0 ${LD_PRELOAD-}" HSA_TOOLS_LIB="$0 ${HSA_TOOLS_LIB-}" exec "$@""#;
    let mut words = line.split(' ');
    command
        .args(["sh", "-c", script])
        .arg(env.app("libnewer_runtime.so"))
        .arg(env.app(words.next().unwrap()))
        .args(words)
        .env("NEWER", ways)
}

fn record_newer<'a>(env: &'a TestEnv, options: &str, ways: &str, line: &str) -> Command<'a> {
    let command = env
        .on_device(env.gpu_trace())
        .args(["record", "--force", "-o", crate::record::FILE])
        .args(options.split_whitespace())
        .arg("--");
    with_stand_in(env, command, ways, line)
}

/// The programs check their own results.
fn outcome(env: &TestEnv, command: Command) -> (Recording, Truth) {
    let truth = command.run().success().truth.unwrap();
    (recording(env), truth)
}

fn each_copy_of_a_batch_is_on_the_timeline(env: &TestEnv) {
    for options in ["--no-ebpf", REPLAY] {
        let options = format!("{options} --memory-copy-trace");
        let (recording, _) = outcome(env, record_newer(env, &options, "", "newer_uses batches"));
        recording.assert_sound();
        let pages = |direction: &str| -> Vec<u64> {
            recording.column(&format!(
                "select size / 4096 from memory_copies where name like '%{direction}' and end > start order by size"
            ))
        };
        assert_eq!(pages("HOST_TO_DEVICE"), [1, 2, 3, 4, 4]);
        assert_eq!(pages("DEVICE_TO_HOST"), [6, 8]);
    }
}

fn batch_copies_wait_for_replays(env: &TestEnv) {
    for scenario in ["uploads", "dependents"] {
        let command = record_newer(env, REPLAY, "batch queues", &format!("replay {scenario}"));
        let (recording, truth) = outcome(env, command);
        assert_eq!(steps(&truth).len(), 3 * 3, "{:?}", recording.remarks());
        assert_eq!(recording.count("counters_collection"), 3 * 2);
    }
}

fn file_transfers_wait_for_replays(env: &TestEnv) {
    let (recording, truth) = outcome(env, record_newer(env, REPLAY, "file", "replay uploads"));
    assert_eq!(steps(&truth).len(), 3 * 3, "{:?}", recording.remarks());
}

fn a_fault_is_placed_in_a_graphics_buffer(env: &TestEnv) {
    for (mode, size) in [("graphics", "1.0 MiB"), ("graphics sized", "2.0 MiB")] {
        let run = record_newer(env, "--no-ebpf", "", &format!("newer_uses {mode}"))
            .sim(["--inject", "memory-fault=count"])
            .run();
        let finding = only_finding(env);
        let summary = finding.extdata["summary"].as_str().unwrap();
        assert!(
            summary.contains(&format!("in a live block of {size}")),
            "{run}"
        );
    }
}

fn streamed_packets_in_device_memory_are_timed(env: &TestEnv) {
    let run = record(env, "--no-ebpf", "newer_uses streaming")
        .env("HSA_ALLOCATE_QUEUE_DEV_MEM", "1")
        .sim(["--strict-doorbell"])
        .run()
        .success();
    assert_eq!(exact(env, &run).count("kernels"), 200);
}

fn newer_hip_functions_have_their_names_and_streams(env: &TestEnv) {
    let (recording, _) = outcome(env, record(env, "--no-ebpf --hip-trace", "newer_uses hip"));
    let calls: Vec<(String, Option<u64>)> = recording.column(
        "select json_array(r.name, stream_id) from regions r left join stream_args using (event_id)
         where category = 'HIP_RUNTIME_API_EXT' order by start",
    );
    let expected = [
        ("hipMemPrefetchBatchAsync", Some(1)),
        ("hipMemDiscardBatchAsync", Some(2)),
        ("hipMemGetDefaultMemPool", None),
        ("hipStreamSynchronize", Some(2)),
        ("hipStreamSynchronize", Some(1)),
    ];
    assert_eq!(calls, expected.map(|(name, stream)| (name.into(), stream)));
}

/// Probes go into the runtime's own file, so the stand-in will not do. This copy of that file exports `hsa_queue_create`
/// under the new name too, in place of a function that is not used. A queue's type then stands for the number of queues.
fn runtime_with_the_new_export(env: &TestEnv) -> PathBuf {
    const NAME: &str = "libhsa-runtime64.so.1";
    const NEW: &[u8] = b"hsa_amd_queue_create\0";
    let original = fs::read(Release::Rocm7.libraries().join(NAME)).unwrap();
    let elf = ElfFile64::<LittleEndian>::parse(&original[..]).unwrap();
    let symbol = |name| {
        let mut symbols = elf.dynamic_symbols();
        symbols.find(|it| it.name() == Ok(name)).unwrap()
    };
    let start_of = |name| elf.section_by_name(name).unwrap().file_range().unwrap().0 as usize;
    let unused = symbol("hsa_soft_queue_create");
    let name_offset = unused.elf_symbol().st_name;
    let replacement = Sym64 {
        st_name: name_offset,
        ..*symbol("hsa_queue_create").elf_symbol()
    };

    let mut bytes = original.clone();
    let entry = object::bytes_of(&replacement);
    bytes[start_of(".dynsym") + unused.index().0 * entry.len()..][..entry.len()]
        .copy_from_slice(entry);
    bytes[start_of(".dynstr") + name_offset.get(LittleEndian) as usize..][..NEW.len()]
        .copy_from_slice(NEW);
    fs::write(env.path(NAME), bytes).unwrap();
    env.path(NAME)
}

/// Only a watchpoint, which the call's return asks for, leads to a queue that is rung directly.
fn ebpf_sees_the_new_way_to_make_queues(env: &TestEnv) {
    let preload = format!("LD_PRELOAD={}", runtime_with_the_new_export(env).display());
    let options = [
        "record",
        "--no-agent",
        "--watch-doorbells",
        "-o",
        crate::record::FILE,
    ];
    let mut child = (env.on_device(env.gpu_trace()).args(options))
        .args(["--", "env", &preload])
        .arg(env.app("newer_uses"))
        .arg("fresh-queues")
        .spawn();
    let calls = "regions r join region_args a using (id)
         where r.name = 'hsa_amd_queue_create' and a.name = 'num_descs' and a.value = '1' and duration > 0";
    let later_launches =
        format!("samples where name = 'count' and timestamp > (select min(end) from {calls})");
    child.wait_ready();
    child.wait_until("launches on the new queues", || {
        recording(env).count(&later_launches) >= 3
    });
    touch(env, "stop");
    child.wait().success();
}

/// Each of the three launches has one pass, with the group whose turn it is.
fn assert_rotates(env: &TestEnv, ways: &str, reason: &str) {
    for scenario in ["uploads", "dependents"] {
        let (recording, truth) = outcome(
            env,
            record_newer(env, REPLAY, ways, &format!("replay {scenario}")),
        );
        assert_remarks_on(&recording, reason);
        assert!(steps(&truth).len() < 3 * 3);
        assert_eq!(
            recording.count("counters_collection where counter_name = 'SQ_WAVES'"),
            3
        );
    }
}

fn an_unknown_entry_ends_replay(env: &TestEnv) {
    assert_rotates(env, "future", "newer than gpu-trace");
}

fn copies_that_go_around_the_table_end_replay(env: &TestEnv) {
    assert_rotates(
        env,
        "hidden-copies",
        "copies that the agent cannot hold back",
    );
}

fn copies_that_go_around_the_table_are_missed_aloud(env: &TestEnv) {
    for (ways, is_missed) in [("hidden-copies", true), ("batch", false)] {
        let command = record_newer(env, "--no-ebpf --memory-copy-trace", ways, "replay uploads");
        let remarks = outcome(env, command).0.remarks();
        let is_about_it = |remark: &String| remark.contains("makes copies behind the agent's back");
        assert_eq!(remarks.iter().any(is_about_it), is_missed, "{remarks:?}");
    }
}

fn memory_that_newer_entries_expose_ends_replay(env: &TestEnv) {
    for (mode, reason) in [
        ("fabric", "shares GPU memory with another"),
        ("graphics sized", "shares GPU memory with another"),
        ("discard", "managed"),
        ("discard-and-prefetch", "managed"),
        ("sdma-queue", "copies that the agent cannot hold back"),
    ] {
        let (recording, _) = outcome(
            env,
            record_newer(env, REPLAY, "", &format!("newer_uses {mode}")),
        );
        assert_remarks_on(&recording, reason);
    }
}

fn a_mask_given_at_creation_is_seen(env: &TestEnv) {
    let (recording, _) = outcome(
        env,
        record_newer(env, ONE_PASS, "", "newer_uses mixed-queues"),
    );
    assert_remarks_on(&recording, "has a CU mask");
    assert_eq!(recording.count("kernels"), 2);
    let counted: u64 = recording.value("select dispatch_id from counters_collection");
    assert_eq!(
        counted,
        recording.value::<u64>("select dispatch_id from kernels order by start limit 1")
    );
}

fn a_mask_that_goes_around_the_table_is_allowed_for(env: &TestEnv) {
    let (recording, truth) = outcome(
        env,
        record_newer(env, REPLAY, "hidden-masks", "replay masked"),
    );
    assert_remarks_on(&recording, "has a CU mask");
    assert_eq!(steps(&truth).len(), 3);
}

fn counted_queues_are_timed(env: &TestEnv) {
    let run = record_newer(env, "--no-ebpf", "", "newer_uses counted-queues")
        .run()
        .success();
    assert_eq!(exact(env, &run).count("kernels"), 200);
}

fn dump_does_not_read_an_sdma_queue_as_aql(env: &TestEnv) {
    let mut job =
        with_stand_in(env, env.on_device("env"), "", "newer_uses sdma-queue idle").spawn();
    let pid = job.wait_ready();
    let dump = env
        .on_host(env.gpu_trace())
        .args([
            "dump",
            "--window",
            "100ms",
            "--json",
            "-p",
            &pid.to_string(),
        ])
        .run();
    end(pid);
    // That is the ring's size. An address or an id can have the same digits among its own.
    let mut words = dump.stdout.split(|it: char| !it.is_alphanumeric());
    assert!(!words.any(|word| word == "65536"), "{dump}");
    dump.success();
}

/// The harness fails a run in which the device is rung past its write index.
fn a_direct_doorbell_never_passes_the_write_index(env: &TestEnv) {
    for options in ["--no-ebpf", REPLAY] {
        let run = record_newer(env, options, "doorbell", "replay plain").run();
        assert!(
            run.stdout.contains("OK") && run.stderr.contains("without calling the runtime"),
            "{run}"
        );
        assert_eq!(steps(run.truth.as_ref().unwrap()).len(), 3);
    }
}

fn hip_is_asked_to_ring_through_the_runtime(env: &TestEnv) {
    let run = env
        .on_device(env.gpu_trace())
        .args([
            "record",
            "--no-ebpf",
            "--",
            "printenv",
            "DEBUG_CLR_DIRECT_DOORBELL",
            "DEBUG_CLR_AQL_DEV_QUEUE",
        ])
        .env("DEBUG_CLR_DIRECT_DOORBELL", "1")
        .run()
        .success();
    assert_eq!(run.stdout, "0\n0\n");
}

fn an_extended_dispatch_is_measured_after_its_dependency(env: &TestEnv) {
    let (recording, _) = outcome(env, record(env, ONE_PASS, "newer_uses dependency"));
    let waves: Vec<f64> = recording.column("select value from counters_collection");
    assert_eq!(waves, [1.0; 2], "{:?}", recording.remarks());
}

fn an_extended_dispatch_that_still_waits_is_no_suspect(env: &TestEnv) {
    let run = record(env, "--no-ebpf", "newer_uses dependency")
        .sim(["--inject", "memory-fault=count"])
        .run();
    let finding = only_finding(env);
    let summary = finding.extdata["summary"].as_str().unwrap();
    assert!(summary.contains(" in launch 2 of count, at "), "{run}");
}

fn a_graph_that_is_longer_than_the_ring_is_timed(env: &TestEnv) {
    let run = record(env, "--no-ebpf", "newer_uses long-graph")
        .run()
        .success();
    assert_eq!(exact(env, &run).count("kernels"), 500);
}

fn streams_that_change_their_queue_keep_their_kernels(env: &TestEnv) {
    let run = record(env, &format!("{REPLAY} --hip-trace"), "replay streams")
        .env("DEBUG_HIP_DYNAMIC_QUEUES", "1")
        .env("GPU_MAX_HW_QUEUES", "2")
        .run()
        .success();
    assert_eq!(steps(run.truth.as_ref().unwrap()).len(), 3 * 3);
    let streams: Vec<u64> = recording(env).column(
        "select count(distinct stream_id) from kernels where name in ('step_slowly', 'bystander') group by name",
    );
    assert_eq!(streams, [1, 1]);
}

fn kernels_that_ran_before_the_first_doorbell_are_seen(env: &TestEnv) {
    let run = record(env, "--no-agent", "newer_uses unrung")
        .run()
        .success();
    assert_eq!(exact(env, &run).launches().len(), 3);
}

fn kernels_that_a_copy_sets_off_before_the_first_doorbell_are_timed(env: &TestEnv) {
    let run = record(env, "--no-ebpf", "newer_uses unrung copy")
        .sim(["--strict-doorbell"])
        .run()
        .success();
    assert_eq!(exact(env, &run).count("kernels"), 3);
}

fn linux_has_a_profiler_lock_too(env: &TestEnv) {
    let command =
        record(env, ONE_PASS, "newer_uses dependency").sim(["--inject", "linux-profiler"]);
    let (_, truth) = outcome(env, command);
    let lock = truth
        .events("profiler_lock")
        .next()
        .expect("the lock is taken");
    assert!(
        lock["lock"] == true && lock["all_queues"] == true && lock["error"].is_null(),
        "{lock}"
    );
}
