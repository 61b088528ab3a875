//! Kernels that are replayed for their counters, while threads, other streams and other processes get in their way.

use std::time::Duration;

use fastrand::Rng;
use gpu_trace_e2e::{Recording, Release, Suite, TestEnv};

use crate::plan::{Plan, pick};
use crate::tally::Tally;

const TALLY: Tally = Tally("replay");
const INTERFERENCE: [&str; 6] = [
    "mailbox",
    "stores-elsewhere",
    "stores-beside",
    "bystanders",
    "copies",
    "allocations",
];
/// Of the program's own kernels, each of one wave.
const LAUNCHES: usize = 8;

pub fn add(suite: &mut Suite, plan: &Plan) {
    for (number, mut dice) in plan.runs(10) {
        let run = Run::draw(&mut dice);
        let name = format!(
            "run {number:04} {} ranks{} {}",
            run.arch,
            run.ranks,
            run.interference.join(" ")
        );
        suite
            .add_named(name.trim_end(), move |env| run.check(env))
            .on([Release::Rocm7])
            .simulator_only();
    }
}

struct Run {
    arch: &'static str,
    /// They share the GPU.
    ranks: usize,
    interference: Vec<&'static str>,
    /// For the program's kernels and pauses.
    seed: u32,
}

impl Run {
    fn draw(dice: &mut Rng) -> Self {
        Self {
            arch: pick(dice, ["gfx90a", "gfx942"]),
            ranks: pick(dice, [1, 1, 1, 2]),
            interference: INTERFERENCE
                .into_iter()
                .filter(|_| dice.u8(..3) == 0)
                .collect(),
            seed: dice.u32(..1 << 31),
        }
    }

    fn check(&self, env: &TestEnv) {
        let script = if self.ranks == 1 {
            r#"exec "$0" "$@""#
        } else {
            r#""$0" "$@" & "$0" "$@" && wait $!"#
        };
        let child = env
            .on_device(env.gpu_trace())
            .with_host_atomics()
            .args([
                "record",
                "--no-ebpf",
                "-o",
                "soak.db",
                "--kernel-include-regex",
                "step",
            ])
            .args([
                "--pmc",
                "SQ_WAVES",
                "FETCH_SIZE",
                "WRITE_SIZE",
                "L2CacheHit",
                "--",
                "sh",
                "-c",
                script,
            ])
            .arg(env.app("soak_replay"))
            .arg(self.seed.to_string())
            .args(&self.interference)
            .sim(["--arch", self.arch])
            .deadline(Duration::from_secs(60))
            .spawn();
        TALLY.add("runs", 1);
        let run = TALLY.check("hangs", || child.wait());
        TALLY.check("runs with protocol violations", || drop(child));
        TALLY.check("wrong results", || run.success());

        let recording = Recording::open(env.path("soak.db"));
        TALLY.check("runs with a wrong count or recording", || {
            recording.assert_sound();
            assert_eq!(
                recording.count("kernels where name like 'step%'"),
                self.ranks * LAUNCHES
            );
            assert_eq!(
                recording
                    .count("counters_collection where counter_name = 'SQ_WAVES' and value != 1"),
                0
            );
        });
        let with_passes = |test| {
            recording.count(&format!(
                "rocpd_event where json_extract(extdata, '$.passes') {test}"
            ))
        };
        TALLY.add("launches replayed", with_passes("> 1"));
        TALLY.add("launches run once", with_passes("= 1"));
    }
}
