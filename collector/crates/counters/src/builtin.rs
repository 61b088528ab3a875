//! The definitions that lie beneath a ROCm's, and serve alone where it has none.

use gpu_trace_common::gfx::{Architecture, KNOWN};

use crate::definitions::{Definition, Meaning};

/// Each event of these blocks also has a metric `NAME_sum`, as has `SQ_WAVES`.
const SUMMED_BLOCKS: [&str; 6] = ["TA", "TD", "TCP", "TCA", "TCC", "GL2C"];

/// The architectures that have built-in counters.
pub fn targets() -> Vec<&'static str> {
    let covered = KNOWN.iter().filter(|(_, it)| it.counters_of.is_some());
    covered.map(|&(name, _)| name).collect()
}

pub fn definitions(target: &str) -> Vec<Definition> {
    let architecture = Architecture::of(target);
    let Some(target) = architecture.counters_of else {
        return Vec::new();
    };
    let spell = |text: &str| {
        if architecture.has_numbered_tcc_ea {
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

    let mut columns = Vec::new();
    for line in lines(include_str!("events.txt")) {
        if let Some(targets) = heading(line) {
            columns = targets;
            continue;
        }
        let Some(column) = columns.iter().position(|&known| known == target) else {
            continue;
        };
        let words: Vec<_> = line.split_whitespace().collect();
        let name = words[0];
        let description = words[1 + columns.len()..].join(" ");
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
            None => applies = heading(line).is_some_and(|targets| targets.contains(&target)),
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

/// The architectures in a line such as `[gfx942 gfx950]`.
fn heading(line: &str) -> Option<Vec<&str>> {
    Some(
        line.strip_prefix('[')?
            .strip_suffix(']')?
            .split(' ')
            .collect(),
    )
}

fn lines(table: &str) -> impl Iterator<Item = &str> {
    table
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
}
