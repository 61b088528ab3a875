//! What the tests of PC sampling share.

use std::collections::BTreeMap;
use std::fs;

use serde_json::Value;

use crate::{Command, Recording, TestEnv, Truth, places};

pub const FILE: &str = "samples.db";

/// Records `program` with PC sampling. Both are words with spaces between them, of which `sampled` is that test program.
pub fn sample<'a>(env: &'a TestEnv, options: &str, program: &str) -> Command<'a> {
    let record = env.on_device(env.gpu_trace()).args([
        "record",
        "--pc-sampling",
        "--experimental",
        "--no-ebpf",
    ]);
    let word = |word: &str| {
        if word == "sampled" {
            env.app(word)
        } else {
            word.into()
        }
    };
    record
        .args(["-o", FILE])
        .args(options.split_whitespace())
        .arg("--")
        .args(program.split_whitespace().map(word))
}

/// Runs `sampled STEPS` twice at once, each time after one of `variables`.
pub fn two_ranks<'a>(
    record: Command<'a>,
    env: &TestEnv,
    variables: [&str; 2],
    steps: &str,
) -> Command<'a> {
    let [one, other] = variables.map(|variables| format!("{variables} \"$0\" {steps}"));
    record
        .args(["sh", "-c", &format!("{one} & {other} && wait $!")])
        .arg(env.app("sampled"))
}

pub fn annotate(env: &TestEnv, options: &str) -> Vec<Value> {
    let command = env
        .on_host(env.gpu_trace())
        .args(["annotate", FILE, "--json"])
        .args(options.split_whitespace());
    let mut json: Value = serde_json::from_str(&command.run().success().stdout).unwrap();
    serde_json::from_value(json["kernels"].take()).unwrap()
}

/// Fails unless at least 90% of the kernel's samples are on the line of its loop.
#[track_caller]
pub fn assert_on_its_loop(env: &TestEnv, kernel: &str) {
    let source = fs::read_to_string(
        places::checkout().join("tests/apps/sampling/kernels/sampled_kernels.hip"),
    )
    .unwrap();
    let line = 1 + source
        .lines()
        .position(|line| line.ends_with(&format!("the loop of {kernel}")))
        .unwrap();
    let kernels = annotate(env, &format!("-k {kernel} --rows 0"));
    assert!(!kernels.is_empty());
    for kernel in kernels {
        let rows = kernel["rows"].as_array().unwrap().iter();
        let in_loop =
            rows.filter(|row| row["source_line"] == format!("sampled_kernels.hip:{line}"));
        let (in_loop, all): (u64, _) = (
            in_loop.map(|row| row["count"].as_u64().unwrap()).sum(),
            &kernel["samples"],
        );
        assert!(
            in_loop >= 100 && 10 * in_loop >= 9 * all.as_u64().unwrap(),
            "{kernel:#}"
        );
    }
}

impl Recording {
    /// For each dispatch of a kernel in a process, in order: how many samples each of its passes has.
    pub fn samples_by_pass(&self, pid: u32, kernel: &str, passes: usize) -> Vec<Vec<u64>> {
        let mut dispatches: BTreeMap<u64, Vec<u64>> = BTreeMap::new();
        let of_kernel =
            format!("select dispatch_id from kernels where pid = {pid} and name = '{kernel}'");
        dispatches.extend(
            self.column(&of_kernel)
                .into_iter()
                .map(|id| (id, vec![0; passes])),
        );
        if self.count("sqlite_schema where name = 'pc_samples'") > 0 {
            let query = format!(
                "select dispatch_id, replay_pass, count(*) count from pc_samples where dispatch_id in ({of_kernel}) group by 1, 2"
            );
            for row in self.rows::<BTreeMap<String, u64>>(&query) {
                dispatches
                    .entry(row["dispatch_id"])
                    .and_modify(|all| all[row["replay_pass"] as usize] = row["count"]);
            }
        }
        dispatches.into_values().collect()
    }

    /// Every run of the kernel has exactly the samples that the device took from it. Returns how many that is for each.
    #[track_caller]
    pub fn assert_samples_match(&self, truth: &Truth, kernel: &str, passes: usize) -> Vec<u64> {
        let runs = truth.runs(kernel);
        let mut all = Vec::new();
        for pid in self.column::<u32>("select pid from processes") {
            let taken: Vec<_> = runs
                .iter()
                .filter(|run| run.pid == pid)
                .map(|run| run.samples)
                .collect();
            assert_eq!(
                self.samples_by_pass(pid, kernel, passes).concat(),
                taken,
                "{kernel} in process {pid}"
            );
            all.extend(taken);
        }
        assert_eq!(all.len(), runs.len());
        all
    }
}
