//! Turns the line of a program into its arguments, with random kernels, streams and ways to wait.
//!
//! | Word | Becomes |
//! |---|---|
//! | `LOOPING`, `KERNEL` | An ordinary kernel with a loop, or any ordinary one. Nothing else in the job launches it. |
//! | `COLLECTIVE`, `OTHER` | The job's collective, and a different one |
//! | `BEFORE` | Kernels on other streams, which end, and then some on this stream |
//! | `BEHIND` | More kernels on this stream, and perhaps on one that waits for it |
//! | `WAIT` | A wait for the last of them |

use fastrand::Rng;

use crate::plan::pick;

/// The symbols of `job_kernels.hip`. None is a part of another, as the simulator's faults match parts of names.
const STRAIGHT: [&str; 4] = ["scale_rows", "broadcast_add", "reduce_pair", "rms_norm"];
const LOOPING: [&str; 7] = [
    "attention_forward",
    "small_reduce_kernel",
    "broadcast_bias",
    "scatter_reduce_rows",
    "overall_gather",
    "Cijk_Ailk_Bljk_HHS",
    TEMPLATES[0].0,
];
const COLLECTIVES: [&str; 8] = [
    "ncclDevKernel_Generic_4",
    "mscclKernel_Sum_half",
    "ring_all_reduce",
    "oneshotallreduce",
    "AllGatherKernel",
    "moe_all_to_all",
    "reduce_scatter_bf16",
    TEMPLATES[1].0,
];
/// Each mangled symbol, and its function.
const TEMPLATES: [(&str, &str); 2] = [
    (
        "_ZN2at6native14reduce_columnsILi512EEEvPVj",
        "reduce_columns",
    ),
    (
        "_ZN4vllm26cross_device_reduce_1stageILi8EEEvPVj",
        "cross_device_reduce_1stage",
    ),
];

/// Whether a name that the product shows is that of the kernel with this symbol.
pub fn is_named(symbol: &str, shown: &str) -> bool {
    let template = TEMPLATES.iter().find(|template| template.0 == symbol);
    let function = template.map_or(symbol, |template| template.1);
    shown
        .split([' ', ':', '<', '('])
        .any(|word| word == function)
}

/// Holds the kernels that all ranks of one job agree on.
pub struct Script {
    /// Each word that stands for a kernel, and its symbol.
    names: [(&'static str, &'static str); 4],
    /// The ordinary kernels that are left.
    bystanders: Vec<&'static str>,
    /// How often every rank has been through the collective before.
    rounds: usize,
}

impl Script {
    pub fn draw(dice: &mut Rng, may_have_rounds: bool) -> Self {
        let looping = pick(dice, LOOPING);
        let mut bystanders = [&STRAIGHT[..], &LOOPING].concat();
        let kernel = bystanders[dice.usize(..bystanders.len())];
        bystanders.retain(|&it| it != looping && it != kernel);
        let mut collectives = COLLECTIVES;
        dice.shuffle(&mut collectives);
        Self {
            names: [
                ("LOOPING", looping),
                ("KERNEL", kernel),
                ("COLLECTIVE", collectives[0]),
                ("OTHER", collectives[1]),
            ],
            bystanders,
            rounds: if may_have_rounds { dice.usize(..3) } else { 0 },
        }
    }

    /// Replaces the words that stand for kernels.
    pub fn with_names(&self, text: &str) -> String {
        let mut text = text.to_owned();
        for (word, symbol) in self.names {
            text = text.replace(word, symbol);
        }
        text
    }

    pub fn expand(&self, line: &str, dice: &mut Rng) -> String {
        let mut words = Vec::new();
        for word in line.split(' ') {
            match word {
                "BEFORE" => words.extend(self.before(dice)),
                "BEHIND" => words.extend(self.behind(dice)),
                "WAIT" => {
                    let how = pick(dice, ["stream", "device", "event", "sleep", "poll"]);
                    words.push(format!("wait={how}"));
                }
                _ => {
                    let (name, values) = word.split_at(word.find('=').map_or(0, |at| at + 1));
                    let values: Vec<_> = values.split('|').collect();
                    words.push(format!("{name}{}", values[dice.usize(..values.len())]));
                }
            }
        }
        self.with_names(&words.join(" "))
    }

    fn before(&self, dice: &mut Rng) -> Vec<String> {
        let mut steps = Vec::new();
        for stream in 1..=pick(dice, [0, 0, 1, 2, 4]) {
            steps.push(format!("stream={stream}"));
            steps.extend(self.launches(dice.usize(1..4), dice));
            steps.push("wait=stream".into());
        }
        steps.push("stream=0".into());
        for _ in 0..self.rounds {
            steps.extend(self.launches(dice.usize(..3), dice));
            steps.push("run=COLLECTIVE".into());
        }
        steps.extend(self.launches(pick(dice, [0, 1, 2, 7, 12]), dice));
        steps
    }

    fn behind(&self, dice: &mut Rng) -> Vec<String> {
        let mut steps = self.launches(pick(dice, [0, 0, 1, 3, 10]), dice);
        if dice.u8(..4) == 0 {
            steps.push(format!("follow={}", dice.u8(1..6)));
            steps.extend(self.launches(dice.usize(1..3), dice));
        }
        steps
    }

    fn launches(&self, count: usize, dice: &mut Rng) -> Vec<String> {
        let kernels = &self.bystanders;
        (0..count)
            .map(|_| format!("run={}", kernels[dice.usize(..kernels.len())]))
            .collect()
    }
}
