//! Kernels from both compilers give the right results on both architectures.

use gpu_trace_e2e::{Finished, Release, Suite, TestEnv};

/// Runs one of the programs in tests/apps/isa.
type Run<'a> = &'a dyn Fn(&str, &[&str]) -> Finished;
type Check = fn(Run);

pub fn add(suite: &mut Suite) {
    let checks: [(&str, Check); 9] = [
        ("optimized code", |run| passes(run("isa_optimized", &[]))),
        ("unoptimized code", |run| {
            passes(run("isa_unoptimized", &[]))
        }),
        ("workgroups that wait", |run| {
            passes(run("isa_runtime", &["wait"]))
        }),
        ("gpus that wait", |run| {
            passes(run("isa_runtime", &["peers"]))
        }),
        ("grid sync", |run| {
            passes(run("isa_runtime", &["grid-sync"]))
        }),
        ("printf", printf_reaches_the_host),
        ("failed assert", a_failed_assert_is_a_queue_error),
        ("mfma", |run| passes(run("isa_runtime", &["mfma"]))),
        ("unsupported code", an_unsupported_instruction_is_fatal),
    ];
    for (name, check) in checks {
        for (arch, releases) in [
            ("gfx90a", &Release::BOTH[..]),
            ("gfx942", &[Release::Rocm7]),
        ] {
            let test = move |env: &TestEnv| {
                check(&|program, arguments| {
                    let mut command = env.on_device(env.app(program));
                    if matches!(arguments, ["printf" | "assert"]) {
                        command = command.with_host_atomics();
                    }
                    command
                        .args(arguments)
                        .sim(["--arch", arch, "--gpus", "2"])
                        .run()
                })
            };
            suite
                .add_named(format!("{name} on {arch}"), test)
                .on(releases.iter().copied())
                .simulator_only();
        }
    }
    suite
        .add(only_unsupported_kernels_are_skipped)
        .on([Release::Rocm7])
        .simulator_only();
    suite
        .add(rocrand_and_rocsparse_give_right_answers)
        .on([Release::Rocm5])
        .simulator_only();
}

fn passes(run: Finished) {
    assert_eq!(run.success().stdout, "OK\n");
}

fn printf_reaches_the_host(run: Run) {
    assert_eq!(
        run("isa_runtime", &["printf"]).success().stdout,
        "thread 65 says hello and 2.50\nOK\n"
    );
}

fn a_failed_assert_is_a_queue_error(run: Run) {
    let Finished { code, stderr, .. } = run("isa_runtime", &["assert"]);
    assert_ne!(code, 0);
    assert!(
        stderr.contains("`value == 1' failed") && stderr.contains("HSA_STATUS_ERROR_EXCEPTION"),
        "{stderr}"
    );
}

fn an_unsupported_instruction_is_fatal(run: Run) {
    let stderr = run("isa_runtime", &["unsupported"]).exits_with(125).stderr;
    assert!(
        stderr.contains("VOP3P opcode 0x42") && stderr.contains("multiply_matrices"),
        "{stderr}"
    );
}

fn only_unsupported_kernels_are_skipped(env: &TestEnv) {
    let command = env.on_device(env.app("isa_runtime")).arg("unsupported");
    let run = command.sim(["--skip-unsupported"]).run();
    assert_eq!(run.stderr.matches("VOP3P opcode 0x42").count(), 1, "{run}");
    let truth = run.truth.as_ref().unwrap();
    let skipped: Vec<_> = truth
        .events("kernel_skipped")
        .map(|event| event["index"].as_u64().unwrap())
        .collect();
    let unsupported = truth.runs("_Z17multiply_matricesPf");
    assert_eq!(skipped, [unsupported[0].index, unsupported[1].index]);
    passes(run);
}

fn rocrand_and_rocsparse_give_right_answers(env: &TestEnv) {
    passes(env.on_device(env.app("isa_libraries")).run());
}
