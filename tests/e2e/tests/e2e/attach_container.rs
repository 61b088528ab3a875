//! Attaching from the host to a process in a container.

use std::fs;

use gpu_trace_e2e::{Cgroup, Release, Suite, TestEnv};

use crate::attach::{finish, ready, record};

pub fn add(suite: &mut Suite) {
    suite
        .add(a_container_is_recorded_in_the_hosts_terms)
        .on([Release::Rocm7])
        .needs_root()
        .simulator_only();
}

fn a_container_is_recorded_in_the_hosts_terms(env: &TestEnv) {
    let cgroup = Cgroup::of_container();
    let id = &cgroup.id;
    let script = include_str!("../../../apps/attach/container.sh");
    fs::write(env.path("container.sh"), script).unwrap();
    let command = env
        .on_device("sh")
        .arg("container.sh")
        .arg(env.release().root())
        .arg(&cgroup.folder);
    let (program, inner_pid) = ready(command.arg(env.app("attach_target")).args(["threads", "2"]));
    assert_eq!(inner_pid, 1);

    let by_id = record(env, "1.db", &format!("--container {} --exact", &id[..12]));
    let by_cgroup = record(
        env,
        "2.db",
        &format!("--cgroup {} --no-ebpf", cgroup.folder.display()),
    );
    let pid: u32 = by_id.value("select pid from processes");
    for recording in [&by_id, &by_cgroup] {
        for kernel in recording.kernels() {
            assert!(
                kernel.tid != pid
                    && fs::exists(format!("/proc/{pid}/task/{}", kernel.tid)).unwrap(),
                "{kernel:?}"
            );
        }
        let place =
            format!("extdata ->> 'namespace_pid' = 1 and extdata ->> '$.container.id' = '{id}'");
        assert_eq!(
            recording.count(&format!("rocpd_info_process where {place}")),
            1
        );
        // The container's clock is a day ahead.
        let last_wait: u64 = recording.value("select max(start) from regions");
        assert!(last_wait.abs_diff(recording.kernels().last().unwrap().end) < 3_600_000_000_000);
    }
    finish(env, &program, &[&by_id, &by_cgroup]);
    let report = env
        .on_host(env.gpu_trace())
        .args(["report", "1.db"])
        .run()
        .success();
    assert!(
        report.stdout.contains(&format!("[pid 1 in {}]", &id[..12])),
        "{report}"
    );
}
