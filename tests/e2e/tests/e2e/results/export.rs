//! The CSV and rocpd exports, and the manners of all.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use gpu_trace_e2e::{Recording, Suite, TestEnv};
use serde_json::json;

use super::{Foreign, assert_fails, files_in, hostile_name, json, run};

pub fn add(suite: &mut Suite) {
    suite
        .add(csv_has_rocprofv3s_files_and_columns)
        .without_device();
    suite
        .add(rocpd_has_one_averaged_row_for_each_counter)
        .without_device();
    suite
        .add(each_older_schema_lacks_what_came_later)
        .without_device();
    suite.add(names_stay_text_in_csv_and_sql).without_device();
    suite
        .add(csv_keeps_the_ids_of_inputs_apart)
        .without_device();
    suite
        .add(an_export_is_as_private_as_its_input)
        .without_device();
    suite.add(nothing_is_overwritten_unasked).without_device();
    suite.add(a_failed_export_leaves_nothing).without_device();
}

fn lines(env: &TestEnv, file: &str) -> Vec<String> {
    fs::read_to_string(env.path(file))
        .unwrap()
        .lines()
        .map(str::to_owned)
        .collect()
}

fn csv_has_rocprofv3s_files_and_columns(env: &TestEnv) {
    Foreign::new(env, "a.db", "alpha", 0);
    let written = json(&run(env, "export a.db --format csv -o out --json").success());
    let expected = [
        (
            "agent_info",
            2,
            r#"2,1,"GPU","","","","","","","","","","",304,"#,
        ),
        (
            "counter_collection",
            2,
            r#"1,1,"Agent 1",1,700,700,12288,1,"gemm",128,512,32,8,4,16,"SQ_WAVES",18.500000,1000,3000"#,
        ),
        (
            "domain_stats",
            5,
            r#""KERNEL_DISPATCH",4,8000,2000.000000,"#,
        ),
        (
            "hip_api_stats",
            3,
            r#""hipLaunchKernel",3,300,100.000000,3.108808,100,100,0.000000"#,
        ),
        (
            "hip_api_trace",
            5,
            r#""HIP_RUNTIME_API_EXT","hipMalloc",700,700,3,4000,13000"#,
        ),
        (
            "kernel_stats",
            3,
            r#""gemm",2,5000,2500.000000,62.500000,2000,3000,707.106781"#,
        ),
        (
            "kernel_trace",
            4,
            r#""KERNEL_DISPATCH","Agent 1",2,0,700,3,1,"gemm",4,14000,17000,512,32,8,4,16,64,2,1,1024,4,3"#,
        ),
        ("marker_api_stats", 3, r#""step",1,13400,"#),
        (
            "marker_api_trace",
            3,
            r#""MARKER_CORE_RANGE_API","mark",700,700,8,950,950"#,
        ),
        (
            "memory_allocation_stats",
            1,
            r#""MEMORY_ALLOCATION_ALLOCATE",1,7000,"#,
        ),
        (
            "memory_allocation_trace",
            1,
            r#""MEMORY_ALLOCATION","MEMORY_ALLOCATION_ALLOCATE","Agent 1",2048,"0x0000000000010000",3,"#,
        ),
        (
            "memory_copy_stats",
            1,
            r#""MEMORY_COPY_HOST_TO_DEVICE",1,200,"#,
        ),
        (
            "memory_copy_trace",
            1,
            r#""MEMORY_COPY","MEMORY_COPY_HOST_TO_DEVICE",0,"Agent 0","Agent 1",5,200,400"#,
        ),
    ];
    assert_eq!(
        files_in(env, "out"),
        expected.map(|(name, ..)| format!("{name}.csv"))
    );
    assert_eq!(
        written["files"],
        json!(expected.map(|(name, ..)| format!("out/{name}.csv")))
    );
    for (name, rows, row) in expected {
        let lines = lines(env, &format!("out/{name}.csv"));
        assert!(
            lines.len() == rows + 1 && lines.iter().any(|line| line.starts_with(row)),
            "{name}: {lines:#?}"
        );
        assert!(
            lines
                .iter()
                .all(|line| line.split(',').count() == lines[0].split(',').count()),
            "{name}"
        );
    }
    assert!(
        lines(env, "out/kernel_trace.csv")[0]
            .starts_with(r#""Kind","Agent_Id","Queue_Id","Stream_Id","Thread_Id","#)
    );
}

fn rocpd_has_one_averaged_row_for_each_counter(env: &TestEnv) {
    Foreign::new(env, "a.db", "alpha", 0)
        .edit("CREATE TABLE rocpd_gpu_pc_sample{set} AS SELECT 1 AS id");
    // The same guid on another node, and a streamed counter.
    Foreign::new(env, "b.db", "beta", 0).edit(
        "ALTER TABLE rocpd_pmc_event{set} ADD sample_id;
         INSERT INTO rocpd_pmc_event{set} (event_id, value, sample_id, extdata) VALUES (1, 999, 1, '{}')",
    );
    let export = run(env, "export a.db b.db --format rocpd -o out.db").success();
    assert!(
        export.stderr.contains("no place for PC samples"),
        "{export}"
    );
    let out = Recording::open(env.path("out.db"));
    assert_eq!(out.count("pragma_foreign_key_check"), 0);
    let values =
        |from: &str| out.column::<f64>(&format!("select value from {from} order by value"));
    assert_eq!(
        values("rocpd_pmc_event where extdata = '{}'"),
        [7.0, 7.0, 18.5, 18.5, 999.0]
    );
    assert_eq!(values("counters_collection"), [7.0, 7.0, 18.5, 18.5]);
    assert_eq!(
        ["kernels", "memory_copies", "regions_and_samples"].map(|view| out.count(view)),
        [8, 2, 16]
    );
    assert_eq!(
        out.count("sqlite_schema where type = 'table' and name glob 'rocpd_*'"),
        2 * 22
    );
    let [of_inputs, of_export] = ["a.db b.db", "out.db"].map(|files| {
        let mut report = json(&run(env, &format!("report --json {files}")));
        report["recordings"].take();
        report
    });
    assert_eq!(of_export, of_inputs);
}

fn each_older_schema_lacks_what_came_later(env: &TestEnv) {
    Foreign::new(env, "a.db", "alpha", 0);
    // Tables; columns of dispatches, of counter values and of counters; tables that allow a NIC.
    let shapes = [
        [20, 23, 6, 20, 0],
        [20, 23, 6, 20, 2],
        [21, 25, 6, 20, 2],
        [21, 25, 10, 21, 2],
        [22, 25, 10, 21, 2],
    ];
    for (patch, expected) in shapes.into_iter().enumerate() {
        let version = format!("3.0.{patch}");
        run(
            env,
            &format!("export a.db --format rocpd --schema {version} -o {version}"),
        )
        .success();
        let out = Recording::open(env.path(&version));
        assert_eq!(out.count("pragma_foreign_key_check"), 0);
        let tables = "sqlite_schema where type = 'table' and name glob 'rocpd_*'";
        let columns = |table| format!("pragma_table_info('rocpd_{table}')");
        let allow_nic = format!("{tables} and sql like '%''NIC''%'");
        let found = [
            tables.into(),
            columns("kernel_dispatch"),
            columns("pmc_event"),
            columns("info_pmc"),
            allow_nic,
        ];
        assert_eq!(
            (
                found.map(|from| out.count(&from)),
                out.metadata("schema_version")
            ),
            (expected, version.clone())
        );
        // A view that names a missing column fails here.
        let views = out.column::<String>("select name from sqlite_schema where type = 'view'");
        let filled: Vec<_> = views.iter().filter(|view| out.count(view) > 0).collect();
        assert!(
            ["kernels", "memory_copies", "counters_collection"]
                .iter()
                .all(|view| filled.iter().any(|it| it == view))
        );
        assert_eq!(
            json(&run(env, &format!("report --json {version}")))["totals"]["gpu_time_ns"],
            8000
        );
    }
    assert_fails(
        run(env, "export a.db --format rocpd --schema 2.0 -o x"),
        "from 3.0.0 to 3.0.4",
    );
    assert_fails(
        run(env, "export a.db --format csv --schema 3.0.0 -o x"),
        "only for --format rocpd",
    );
}

fn names_stay_text_in_csv_and_sql(env: &TestEnv) {
    Foreign::new(env, "a.db", "", 0).name_all(&hostile_name());
    let name = String::from_utf8_lossy(&hostile_name()).into_owned();
    run(env, "export a.db --format rocpd -o out.db").success();
    assert!(
        Recording::open(env.path("out.db")).column::<String>("select name from top_kernels")[0]
            == name
    );
    run(env, "export a.db --format rocpd --redact -o redacted.db").success();

    run(env, "export a.db --format csv -o out").success();
    let cell = format!(
        "\"'{}\"",
        name.replace('"', "\"\"").replace(['\x1b', '\r', '\n'], " ")
    );
    let cells = |file: &String| {
        let text = fs::read_to_string(env.path("out").join(file)).unwrap();
        assert!(!text.replace(&cell, "").contains("=1+1"), "{file}");
        text.matches(&cell).count()
    };
    assert_eq!(files_in(env, "out").iter().map(cells).sum::<usize>(), 12);
}

fn csv_keeps_the_ids_of_inputs_apart(env: &TestEnv) {
    Foreign::new(env, "a.db", "alpha", 0);
    Foreign::new(env, "b.db", "beta", 0);
    run(env, "export a.db b.db --format csv -o out").success();
    let has = |file: &str, start: &str| {
        lines(env, &format!("out/{file}.csv"))
            .iter()
            .any(|it| it.starts_with(start))
    };
    assert!(has(
        "kernel_trace",
        r#""KERNEL_DISPATCH","Agent 1",1,0,700,1,1,"gemm",1,1000,"#
    ));
    let one = 1_000_000_000_001_i64;
    assert!(has(
        "kernel_trace",
        &format!(r#""KERNEL_DISPATCH","Agent 1001",{one},0,10000700,{one},{one},"gemm",{one},"#)
    ));
    assert!(has(
        "counter_collection",
        &format!(r#"{one},{one},"Agent 1001",{one},10000700,10000700,12288,{one},"#)
    ));
    assert!(has(
        "hip_api_trace",
        &format!(r#""HIP_RUNTIME_API_EXT","hipLaunchKernel",10000700,10000700,{one},"#)
    ));
    assert!(has("agent_info", r#"1002,1001,"GPU","#));
}

fn an_export_is_as_private_as_its_input(env: &TestEnv) {
    Foreign::new(env, "a.db", "alpha", 0);
    fs::set_permissions(env.path("a.db"), fs::Permissions::from_mode(0o600)).unwrap();
    for (flag, mode) in [("", 0o600), ("--redact", 0o644)] {
        let line = format!(r#"umask 022; "$0" export a.db --format html --force -o out {flag}"#);
        env.on_host("sh")
            .args(["-c", &line])
            .arg(env.gpu_trace())
            .run()
            .success();
        assert_eq!(
            fs::metadata(env.path("out")).unwrap().permissions().mode() & 0o777,
            mode
        );
    }
}

fn nothing_is_overwritten_unasked(env: &TestEnv) {
    Foreign::new(env, "a.db", "alpha", 0);
    let input = fs::read(env.path("a.db")).unwrap();
    symlink("a.db", env.path("link")).unwrap();
    for out in ["a.db", "./a.db", "link"] {
        assert_fails(
            run(env, &format!("export a.db --format rocpd --force -o {out}")),
            "is an input",
        );
    }
    assert!(fs::read(env.path("a.db")).unwrap() == input);

    fs::write(env.path("old"), "old").unwrap();
    assert_fails(run(env, "export a.db --format html -o old"), "--force");
    assert_fails(
        run(env, "export a.db --format csv -o old --force"),
        "not a folder",
    );
    assert_eq!(lines(env, "old"), ["old"]);
    run(env, "export a.db --format html -o old --force").success();
    assert_eq!(lines(env, "old")[0], "<!DOCTYPE html>");

    fs::create_dir(env.path("out")).unwrap();
    fs::write(env.path("out/mine.csv"), "mine").unwrap();
    assert_fails(
        run(env, "export a.db --format html -o out --force"),
        "not a file",
    );
    run(env, "export a.db --format csv -o out").success();
    assert_fails(run(env, "export a.db --format csv -o out"), "--force");
    Foreign::new(env, "b.db", "alpha", 0).edit("DELETE FROM rocpd_pmc_event{set}");
    run(env, "export b.db --format csv -o out --force").success();
    let has = |name: &str| env.path("out").join(name).exists();
    assert_eq!(
        ["mine.csv", "kernel_trace.csv", "counter_collection.csv"].map(has),
        [true, true, false]
    );
}

fn a_failed_export_leaves_nothing(env: &TestEnv) {
    Foreign::new(env, "a.db", "", 0).name_all(&hostile_name());
    Foreign::new(env, "damaged.db", "beta", 1).edit("DROP TABLE rocpd_string{set}");
    fs::write(env.path("old"), "old").unwrap();
    for (format, out) in [
        ("perfetto", "old"),
        ("html", "old"),
        ("rocpd", "old"),
        ("csv", "new"),
    ] {
        let line = format!("export --format {format} --force -o {out} a.db");
        assert_fails(
            run(env, &format!("{line} damaged.db")),
            "cannot read damaged.db: it is damaged",
        );
        // As if the disk were full.
        let limited = env
            .on_host("prlimit")
            .arg("--fsize=4096")
            .arg(env.gpu_trace())
            .args(line.split(' '))
            .run();
        assert!(!limited.stderr.contains("cannot read"), "{limited}");
        assert_fails(limited, &format!("{out} was not written"));
        assert_eq!(files_in(env, ""), ["a.db", "damaged.db", "old"]);
        assert_eq!(lines(env, "old"), ["old"]);
    }
    assert_fails(
        run(env, "export a.db --format html -o missing/out"),
        "cannot create missing/out",
    );
}
