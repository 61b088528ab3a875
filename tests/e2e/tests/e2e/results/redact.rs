//! `--redact`, on inputs with a secret in every place that takes text from the host.

use std::fs;

use gpu_trace_e2e::{Recording, Release, Suite, TestEnv, places};
use rusqlite::Connection;
use serde_json::{Value, json};

use super::{Foreign, assert_fails, json, run};
use crate::record::{FILE, end};

const FORMATS: [&str; 4] = ["perfetto", "html", "rocpd", "csv"];
const HIVE_ID: i64 = 7_332_996_360_099_338_395;
const GPU_UUID: i64 = 6_141_592_653_589_793_238;
const NODE_ID: i64 = 2_718_281_828_459_045_235;

pub fn add(suite: &mut Suite) {
    suite
        .add(rocprofv3s_databases_lose_every_secret)
        .without_device();
    suite.add(markers_are_kept_on_request).without_device();
    suite
        .add(a_recording_with_a_finding_loses_every_secret)
        .on([Release::Rocm7])
        .needs_root()
        .simulator_only();
    suite.add(a_dump_loses_every_secret).without_device();
}

/// All that was written into `out.FORMAT`, as text.
fn export(env: &TestEnv, arguments: &str, format: &str) -> String {
    let written = json(
        &run(
            env,
            &format!("export {arguments} -f {format} -o out.{format} --force --json"),
        )
        .success(),
    );
    let mut bytes = Vec::new();
    for file in written["files"].as_array().unwrap() {
        bytes.extend(fs::read(env.path(file.as_str().unwrap())).unwrap());
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

#[track_caller]
fn assert_lacks(output: &str, secret: &str, format: &str) {
    if let Some(at) = output.find(secret) {
        let around = &output
            [output.floor_char_boundary(at.saturating_sub(80))..output.ceil_char_boundary(at + 80)];
        panic!("{format} has {around:?}");
    }
}

fn rocprofv3s_databases_lose_every_secret(env: &TestEnv) {
    Foreign::new(env, "secret-0.db", "secret-host.lab", 0);
    let planted = r#"
        INSERT INTO rocpd_metadata{set} (tag, value) VALUES ('secret tag', 'secret value');
        INSERT INTO rocpd_string{set} VALUES (20, 'unused secret'), (21, 'secret range'), (22, 'secret name');
        UPDATE rocpd_kernel_dispatch{set} SET region_name_id = 21, nid = NODE_ID;
        UPDATE rocpd_region{set} SET name_id = 22 WHERE event_id = 17;
        UPDATE rocpd_event{set} SET extdata = '{"message": "key secret", "secret": 1}' WHERE id = 18;
        ALTER TABLE rocpd_event{set} ADD call_stack DEFAULT '{"file": "secret.py"}';
        ALTER TABLE rocpd_event{set} ADD line_info DEFAULT x'736563726574';
        ALTER TABLE rocpd_info_node{set} ADD release DEFAULT '6.8.0-secret';
        ALTER TABLE rocpd_info_node{set} ADD version DEFAULT 'built by secret';
        ALTER TABLE rocpd_info_node{set} ADD domain_name DEFAULT 'secret';
        UPDATE rocpd_info_node{set} SET id = NODE_ID, hash = NODE_ID;
        UPDATE rocpd_info_thread{set} SET name = 'secret';
        UPDATE rocpd_info_queue{set} SET name = 'Queue secret';
        UPDATE rocpd_info_stream{set} SET name = 'secret';
        UPDATE rocpd_info_agent{set} SET uuid = GPU_UUID, extdata = json_set(extdata, '$.hive_id', HIVE_ID,
          '$.uuid', json('{"bytes": {"value0": GPU_UUID}}'), '$.serial', 'secret', '$.num_xcc', 'secret');
        INSERT INTO rocpd_info_agent{set} VALUES (3, 1, 701, 'NIC', 3, 3, 0, 0, 'secret', '', '', '', '{}');
        ALTER TABLE rocpd_info_code_object{set} ADD extdata DEFAULT '{"uri": "secret"}';
        UPDATE rocpd_info_kernel_symbol{set} SET display_name = 'k<(lambda at my secret/k:3:1)>' WHERE id = 2;
        ALTER TABLE rocpd_info_pmc{set} ADD description DEFAULT 'secret';
        CREATE TABLE rocpd_arg{set} (id INTEGER PRIMARY KEY, event_id DEFAULT 11, position DEFAULT 0, type, name, value);
        INSERT INTO rocpd_arg{set} (type, name, value) VALUES ('const char*', 'fname', 'secret'),
          ('hipUUID*', 'uuid', '{bytes=secret}'), ('char*', 'name', 'GPU_UUID'), ('size_t', 'size', '2048')"#;
    let ids = [
        ("NODE_ID", NODE_ID),
        ("GPU_UUID", GPU_UUID),
        ("HIVE_ID", HIVE_ID),
    ];
    let planted = ids.iter().fold(planted.to_owned(), |sql, (name, id)| {
        sql.replace(name, &id.to_string())
    });
    Foreign::new(env, "secret-1.db", "other-secret", 1).edit(&planted);

    for format in FORMATS {
        assert!(
            export(env, "secret-0.db secret-1.db", format).contains("secret"),
            "{format}"
        );
        let output = export(env, "secret-0.db secret-1.db --redact", format);
        assert_lacks(&output, "secret", format);
        let bytes = if format == "rocpd" {
            fs::read(env.path("out.rocpd")).unwrap()
        } else {
            Vec::new()
        };
        for (name, id) in ids {
            assert_lacks(&output, &id.to_string(), format);
            assert!(
                !bytes.windows(8).any(|stored| stored == id.to_be_bytes()),
                "{name}"
            );
        }
        assert!(
            ["gemm", "hipLaunchKernel", "step"]
                .iter()
                .all(|name| output.contains(name)),
            "{format}"
        );
    }
    let report = json(&run(env, "report --json out.rocpd"));
    assert_eq!(
        json!([report["ranks"][1]["host"], report["totals"]["gpu_time_ns"]]),
        json!(["host-2", 16_000])
    );
    let out = Recording::open(env.path("out.rocpd"));
    assert_eq!(out.count("pragma_foreign_key_check"), 0);
    assert_eq!(
        out.count("rocpd_info_agent where extdata ->> 'cu_count' = 304"),
        2
    );
    assert_eq!(out.count("rocpd_arg where value = '2048'"), 1);
}

fn markers_are_kept_on_request(env: &TestEnv) {
    Foreign::new(env, "a.db", "alpha", 0);
    for format in FORMATS {
        let output = export(env, "a.db --redact --keep-markers", format);
        assert!(output.contains("model.pt on alpha"), "{format}");
        assert_lacks(&output, "--token", format);
    }
    assert_fails(
        run(env, "export a.db -f html -o page --keep-markers"),
        "--redact",
    );
}

fn a_recording_with_a_finding_loses_every_secret(env: &TestEnv) {
    let record = format!(
        r#"echo secret-host >/proc/sys/kernel/hostname; echo secret-domain >/proc/sys/kernel/domainname
           mkdir 'my secret'; cp "$1" 'my secret'/secret-app
           exec "$0" record --stall 2s -o {FILE} -- './my secret/secret-app' --token=secret"#
    );
    let command = env
        .on_device("unshare")
        .args(["--uts", "sh", "-c", &record]);
    let mut child = command
        .arg(env.gpu_trace())
        .arg(env.app("spin_kernel"))
        .spawn();
    let pid = child.wait_ready();
    child.wait_for_output(&format!(" in process {pid} ("));
    end(pid);
    child.wait().exits_with(137);
    let set = Recording::open(env.path(FILE)).metadata("uuid");
    let edit = |sql: &str| {
        Connection::open(env.path(FILE))
            .unwrap()
            .execute_batch(&sql.replace("{set}", &set))
    };
    edit(
        r#"INSERT INTO rocpd_metadata{set} (tag, value) VALUES ('gpu_trace_remark', 'Process 1 says secret.');
           UPDATE rocpd_info_process{set} SET environment = '{"ROCR_VISIBLE_DEVICES": "GPU-secret"}',
             extdata = json_set(extdata, '$.container', json('{"id": "secret", "name": "secret"}'))"#,
    )
    .unwrap();

    let assert_redacted = |kept: &str| {
        for format in FORMATS {
            let output = export(env, &format!("{FILE} --redact"), format);
            assert_lacks(&output, "secret", format);
            assert!(
                output.contains("kernel_not_finishing")
                    && (format == "csv" || output.contains(kept)),
                "{format}"
            );
        }
    };
    assert!(export(env, FILE, "html").contains("--token=secret"));
    assert_redacted(&format!("thread {pid} in "));
    // The first release stored no evidence.
    edit("UPDATE rocpd_event{set} SET extdata = json_remove(extdata, '$.evidence')").unwrap();
    assert_redacted("kernel spin_on_flag");
}

fn a_dump_loses_every_secret(env: &TestEnv) {
    let saved =
        fs::read(places::checkout().join("collector/crates/diagnose/src/fixtures/format-1.json"))
            .unwrap();
    let mut dump: Value = serde_json::from_slice(&saved).unwrap();
    dump["host"] = json!("secret-host");
    dump["blind"] = json!("secret");
    dump["not_seen"] = json!(["secret"]);
    let job = json!({"rank": 7, "world_size": 2});
    dump["departed"] = json!([{"pid": 9, "command": "secret", "job": job, "launches": ["packet 1 of queue 1: step"]}]);
    let processes = dump["processes"].as_array_mut().unwrap();
    for process in processes.iter_mut() {
        process["command"] = json!("./app --token=secret");
        process["container"] = json!({"id": "secret", "name": "secret"});
        process["not_seen"] = json!(["Python frames (secret)"]);
        for thread in process["threads"].as_array_mut().unwrap() {
            thread["name"] = json!("secret");
            thread["python"] = json!([{"function": "train", "file": "/home/secret.py", "line": 3}]);
            for frame in thread["frames"].as_array_mut().unwrap() {
                frame["module"] = json!("secret");
            }
        }
    }
    let fault = json!({"kind": "memory_fault", "ago_ms": 5, "names_process": true, "text": "for process secret"});
    processes.extend([
        json!({"pid": 1, "unreadable": "secret"}),
        json!({"pid": 2, "stopped": "secret"}),
        json!({"pid": 3, "driver": {"events": [fault]}}),
        json!({"pid": 4, "over_advance": {"frames": ["secret+0x10"]}}),
    ]);
    fs::write(env.path("dump.json"), dump.to_string()).unwrap();

    let plain = export(env, "dump.json", "html");
    assert!(
        ["secret.py", "for process secret", "secret+0x10"]
            .iter()
            .all(|secret| plain.contains(secret))
    );
    let output = export(env, "dump.json --redact", "html");
    assert_lacks(&output, "secret", "html");
    assert!(
        ["hipStreamSynchronize", "all_reduce", "a VM fault"]
            .iter()
            .all(|kept| output.contains(kept))
    );
}
