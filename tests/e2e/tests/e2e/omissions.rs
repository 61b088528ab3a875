//! What a recording was asked for and lacks gets a remark with the cause, and fails `--exact`.

use gpu_trace_e2e::{Command, Release, Suite, TestEnv};

use crate::record::{FILE, record, recording};
use crate::replay::assert_remarks_on;

/// Each script runs its arguments without the agent, and comes with the cause that is to be given.
const WAYS: [(&str, &str, &str); 4] = [
    (
        "a changed variable",
        r#"LD_PRELOAD=$0 "$@""#,
        "may have changed HSA_TOOLS_LIB after it started",
    ),
    (
        "a clean environment",
        r#"env -i "$@""#,
        "as in a clean environment",
    ),
    (
        "a private folder",
        r#"unshare -m sh -c 'mount -t tmpfs none "${HSA_TOOLS_LIB%/*}" && exec "$@"' - "$@""#,
        "as under a private /tmp",
    ),
    (
        // It is privileged because its effective group is not its real one. Only runtimes after 7.2 then ignore the
        // agent, so it is also kept from calling.
        "a privileged program",
        r#"setpriv --egid=1 --keep-groups env GPU_TRACE_SOCKET=none "$@""#,
        "it is set-uid or has file capabilities",
    ),
];

pub fn add(suite: &mut Suite) {
    for (name, script, cause) in WAYS {
        suite
            .add_named(format!("{name} is named"), move |env| {
                the_cause_is_named(env, script, cause)
            })
            .on([Release::Rocm7])
            .needs_root();
    }
    suite.add(a_user_is_told_too).on([Release::Rocm7]);
    suite.add(counting_nothing_fails_exact).on([Release::Rocm7]);
}

fn behind<'a>(env: &'a TestEnv, options: &str, script: &str) -> Command<'a> {
    env.on_device(env.gpu_trace())
        .args(["record", "--force", "-o", FILE])
        .args(options.split_whitespace())
        .args(["--", "sh", "-c", script])
        .arg(env.app("libno_tools.so"))
        .arg(env.app("steady_server"))
        .arg("1")
}

fn the_cause_is_named(env: &TestEnv, script: &str, cause: &str) {
    for options in ["--exact", "--exact --no-ebpf"] {
        let run = behind(env, options, script).run().exits_with(2);
        let remarks = recording(env).remarks();
        let causes: Vec<_> = remarks
            .iter()
            .filter(|it| it.contains("gets no GPU times"))
            .collect();
        assert!(
            matches!(causes[..], [only] if only.contains(cause)),
            "{run}"
        );
    }
}

fn a_user_is_told_too(env: &TestEnv) {
    let (_, script, cause) = WAYS[0];
    let run = behind(env, "", script).unprivileged().run().success();
    assert!(run.stderr.contains(cause), "{run}");
}

fn counting_nothing_fails_exact(env: &TestEnv) {
    for (filter, scenario, cause) in [
        ("no_such_kernel", "plain", "the filters selected none"),
        (
            "step",
            "masked",
            "none of those that were selected could be measured",
        ),
    ] {
        let options = format!("--exact --no-ebpf --pmc SQ_WAVES --kernel-include-regex {filter}");
        record(env, &options, &format!("replay {scenario}"))
            .run()
            .exits_with(2);
        assert_remarks_on(&recording(env), &format!("No kernel was counted: {cause}"));
    }
}
