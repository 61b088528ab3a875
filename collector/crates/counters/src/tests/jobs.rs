use super::{job::Jobs, *};

fn read(name: &str, content: impl AsRef<[u8]>) -> Result<Jobs, String> {
    with_file(name, content, |file| job::read(file, &Filter::default()))
}

fn groups(jobs: &Jobs) -> String {
    let names = |group: &Group| {
        group
            .names
            .iter()
            .map(|name| &*name.text)
            .collect::<Vec<_>>()
            .join(" ")
    };
    jobs.groups
        .iter()
        .map(names)
        .collect::<Vec<_>>()
        .join(" | ")
}

#[test]
fn every_form_gives_the_same_groups_however_it_was_saved() {
    for (name, text) in [
        ("a.txt", "pmc: A B\npmc: C"),
        (
            "a.TXT",
            "# pmc: X\n\n  PMC : A,\tB,  # first\nrange:\ngpu:\n\nPmc:C\u{a0}\n\n",
        ),
        ("counters", "pmc: [\"A\", \"B\"]\npmc: C;\n"),
        (
            "a.yaml",
            "# two runs\njobs:\n  - pmc: [A, B]\n\n  - PMC:\n      - 'C' # last\n",
        ),
        (
            "a.yml",
            "---\nJobs:\n- pmc: A, B\n- pmc: C\n  kernel_exclude_regex: \"\"\n...\n",
        ),
        ("a.yaml", "jobs:\n- pmc_groups: [[A, B], [C]]\n"),
        (
            "a.yaml",
            "jobs:\n- &first {pmc: [A, B], kernel_trace: true}\n- {<<: *first, pmc: [C]}\n",
        ),
        (
            "a.json",
            "{\"jobs\":[{\"pmc\":[\"A\",\"B\"]},{\"pmc\":[\"C\"]}]}",
        ),
        (
            "a.json",
            "// two\n{\n\t\"jobs\":\t[\n\t\t{\"pmc\": [[\"A\", \"B\",], [\"C\"]]}, // all\n\t]\n}\n",
        ),
    ] {
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for content in [
            text.into(),
            text.replace('\n', "\r").into_bytes(),
            windows.into_bytes(),
            utf16,
        ] {
            let jobs = read(name, content).unwrap_or_else(|error| panic!("{text}: {error}"));
            assert_eq!(
                (&*groups(&jobs), &jobs.remarks[..]),
                ("A B | C", &[][..]),
                "{text}"
            );
        }
    }
}

#[test]
fn each_job_has_its_own_filter() {
    let text = "jobs:\n- pmc: [A]\n- pmc: [B]\n  kernel_include_regex: .*_kernel\n  kernel_exclude_regex: multiply\n  \
                kernel_iteration_range: [1, [3-4]]";
    let jobs = read("a.yaml", text).unwrap();
    let launches = [
        ("add_kernel", 1),
        ("add_kernel", 2),
        ("add_kernel", 4),
        ("multiply_kernel", 1),
        ("add", 1),
    ];
    let selected = |group: usize| {
        launches.map(|(name, iteration)| jobs.groups[group].filter.selects(name, iteration))
    };
    assert_eq!(
        [selected(0), selected(1)],
        [[true; 5], [true, false, true, false, false]]
    );

    let given = Filter {
        include: pattern("other").ok(),
        ..Filter::default()
    };
    assert_says(
        with_file("a.yaml", text, |file| job::read(file, &given)),
        "a.yaml:4: `kernel_include_regex` differs",
    );
}

#[test]
fn other_keys_become_flags_or_remarks() {
    let jobs = read(
        "a.yaml",
        "jobs:\n- hip_trace: True\n  marker_trace: false\n  replay_passes: 3\n  att: true",
    )
    .unwrap();
    let flags: Vec<_> = jobs
        .flags
        .iter()
        .map(|flag| (&*flag.name, flag.value.as_deref()))
        .collect();
    assert_eq!(flags, [("hip-trace", None), ("replay-passes", Some("3"))]);
    assert!(
        matches!(&jobs.remarks[..], [only] if only.ends_with("a.yaml:5: `att` is ignored.")),
        "{jobs:?}"
    );
    assert!(
        read("a.txt", "pmc: A\nkernel: add").unwrap().remarks[0]
            .contains("a.txt:2: `kernel` is ignored")
    );
}

#[test]
fn what_is_ambiguous_is_refused_with_its_line() {
    let aliases = (0..30)
        .map(|level| format!("- &a{} [*a{level}, *a{level}]\n", level + 1))
        .collect::<String>();
    for (name, text, complaint) in [
        (
            "a.txt",
            "pmc: A\r\n  B C\r\n",
            "a.txt:2: `B C` does not begin with `pmc:`",
        ),
        ("a.txt", "# nothing\n", "a.txt names no counter"),
        ("a.json", "", "a.json names no counter"),
        ("a.txt", "pmc: A\0", "a.txt is not text"),
        (
            "a.yaml",
            "jobs:\n- pmc: [A]\n  PMC: [B]",
            "a.yaml:3: `pmc` is given twice",
        ),
        (
            "a.yaml",
            "jobs:\n- pmc: [A]\n  kernel_include_regx: a",
            "a.yaml:3: `kernel_include_regx` is not a key",
        ),
        (
            "a.yaml",
            "jobs:\n- pmc: [A]\nkernel_include_regex: a",
            "a.yaml:3: `kernel_include_regex` is outside",
        ),
        (
            "a.yaml",
            "jobs:\n- pmc: [A]\n  kernel_include_regex: (",
            "a.yaml:3: `kernel_include_regex`: it is not",
        ),
        (
            "a.yaml",
            "jobs:\n- pmc: [A]\n  kernel_iteration_range: 4-2",
            "a.yaml:3: the range 4-2 runs backwards",
        ),
        (
            "a.yaml",
            "jobs:\n- pmc_groups: [A, B]",
            "a.yaml:2: give each group its own brackets",
        ),
        (
            "a.yaml",
            "jobs:\n- replay_passes: 2\n- replay_passes: 3",
            "a.yaml:3: `replay_passes` differs",
        ),
        (
            "a.yaml",
            "jobs:\n- pmc: [A]\n---\njobs: []",
            "a.yaml:4: a second document",
        ),
        (
            "a.yaml",
            "jobs:\n- pmc: [A]\n- kernel_include_regex: a",
            "a.yaml:3: this job has a filter and no counters",
        ),
        (
            "a.json",
            "{\"jobs\": [\n{\"pmc\": [\"A\"}\n]}",
            "a.json:2: ",
        ),
        (
            "a.json",
            &"[".repeat(100),
            "a.json:1: this nests or repeats too much",
        ),
        (
            "a.yaml",
            &format!("- &a0 [x]\n{aliases}"),
            "this nests or repeats too much",
        ),
    ] {
        assert_says(read(name, text), complaint);
    }
}
