//! What the programs in tests/apps/cases do, as expected.json states it.

use std::collections::BTreeMap;

use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
pub struct Run {
    /// The program and its arguments.
    #[serde(skip)]
    pub line: String,
    /// The options of gpu-sim that it needs.
    #[serde(default)]
    pub sim: Vec<String>,
    pub ends: Ending,
    /// The number of READY lines.
    #[serde(default)]
    pub ready: usize,
    /// The program's own kernels. Those of the runtime may appear as well.
    pub kernels: BTreeMap<String, Kernel>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
pub enum Ending {
    #[serde(rename = "hang")]
    Hang,
    /// As a shell shows it.
    #[serde(untagged)]
    Code(i32),
}

#[derive(Clone, Debug, Deserialize)]
pub struct Kernel {
    /// Dispatches that start.
    pub count: Count,
    pub grid: [u32; 3],
    pub workgroup: [u32; 3],
    pub waves: u32,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged)]
pub enum Count {
    Fixed(usize),
    /// The number that the program prints after this word.
    Printed(String),
}

pub fn runs() -> Vec<Run> {
    #[derive(Deserialize)]
    struct File {
        runs: BTreeMap<String, Run>,
    }
    let file: File = serde_json::from_str(include_str!("../../apps/cases/expected.json"))
        .expect("expected.json");
    file.runs
        .into_iter()
        .map(|(line, run)| Run { line, ..run })
        .collect()
}

/// The run with this command line.
pub fn run(line: &str) -> Run {
    runs()
        .into_iter()
        .find(|run| run.line == line)
        .unwrap_or_else(|| panic!("expected.json has no run {line:?}"))
}

impl Run {
    pub fn app(&self) -> &str {
        self.line.split(' ').next().unwrap_or_default()
    }

    pub fn args(&self) -> impl Iterator<Item = &str> {
        self.line.split(' ').skip(1)
    }
}

impl Count {
    /// The number, for a run that printed `stdout`.
    pub fn given(&self, stdout: &str) -> usize {
        match self {
            Self::Fixed(count) => *count,
            Self::Printed(label) => {
                let number = stdout
                    .split_whitespace()
                    .skip_while(|word| word != label)
                    .nth(1);
                number
                    .and_then(|number| number.parse().ok())
                    .unwrap_or_else(|| panic!("no {label} in {stdout:?}"))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_ending_and_count_is_read() {
        assert_eq!(run("killed_midway").ends, Ending::Code(137));
        assert_eq!(run("doorbell_short").ends, Ending::Hang);
        assert_eq!(
            run("graph_batch 255").kernels["graph_link"].count.given(""),
            255
        );
        assert_eq!(
            run("steady_server 1").kernels["serve_request"]
                .count
                .given("READY 5\nLAUNCHED 42\nOK\n"),
            42
        );
    }
}
