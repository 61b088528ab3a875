//! The definitions that serve when a ROCm has none.

use gpu_trace_common::gfx::Architecture;

use crate::definitions::{Definition, Meaning};

/// The architectures, in the order of the columns of `events.txt`.
pub const TARGETS: [&str; 3] = ["gfx90a", "gfx942", "gfx950"];

/// Each event of these blocks also has a metric `NAME_sum`, as has `SQ_WAVES`.
const SUMMED_BLOCKS: [&str; 5] = ["TA", "TD", "TCP", "TCA", "TCC"];

pub fn definitions(target: &str) -> Vec<Definition> {
    let Some(column) = TARGETS.iter().position(|&known| known == target) else {
        return Vec::new();
    };
    let spell = |text: &str| {
        if Architecture::of(target).has_numbered_tcc_ea {
            text.replace("TCC_EA_", "TCC_EA0_")
        } else {
            text.into()
        }
    };
    let mut all = Vec::new();
    let mut define = |name: &str, meaning, description: &str| {
        all.push(Definition {
            name: spell(name),
            meaning,
            description: spell(description),
            place: "built in".into(),
        })
    };

    for line in lines(include_str!("events.txt")) {
        let words: Vec<_> = line.split_whitespace().collect();
        let name = words[0];
        let description = words[1 + TARGETS.len()..].join(" ");
        let Ok(number) = words[1 + column].parse() else {
            continue;
        };
        let block = name
            .split('_')
            .next()
            .unwrap_or_default()
            .replace("SQC", "SQ");
        if SUMMED_BLOCKS.contains(&&*block) || name == "SQ_WAVES" {
            let sum = Meaning::Expression(spell(&format!("reduce({name}, sum)")));
            define(
                &format!("{name}_sum"),
                sum,
                &format!("{name}, summed over its instances"),
            );
        }
        define(name, Meaning::Event { block, number }, &description);
    }

    let mut metrics = lines(include_str!("metrics.txt"));
    let mut applies = true;
    while let Some(line) = metrics.next() {
        match line.split_once(" = ") {
            None => applies = line.contains(target),
            Some((name, expression)) => {
                let description = metrics.next().unwrap_or_default().trim();
                if applies {
                    define(name, Meaning::Expression(spell(expression)), description);
                }
            }
        }
    }
    all
}

fn lines(table: &str) -> impl Iterator<Item = &str> {
    table
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
}
