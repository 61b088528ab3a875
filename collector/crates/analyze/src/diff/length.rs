//! Tells a longer run from one that does more in each step, where both make more calls of every kernel.

use anyhow::Result;
use strum::VariantArray;

use super::{
    load::Loaded,
    matching::{Matching, SAME_LENGTH},
    work::Run,
};
use crate::steps::Divider;

/// A second run with under this share of the first's rounds may merely wait less often. A few rounds are always lost
/// to set-up and to waits that left no record.
const MIN_SHARE_OF_ROUNDS: f64 = 0.75;

/// Gives the work of both runs, with steps that mean the same in both as far as the recordings show.
pub fn like_steps(runs: [&Loaded; 2], notes: &mut Vec<String>) -> Result<[Run; 2]> {
    let [before, after] = runs;
    let work = [before.work()?, after.work()?];
    let matching = Matching::of(&work[0].all, &work[1].all);
    let length = matching.length;
    if length.ln() <= SAME_LENGTH || matching.has_steps && matching.has_named_steps() {
        return Ok(work);
    }
    let mut fuller = None;
    let mut is_longer = false;
    for &divider in Divider::VARIANTS {
        let old_rounds = before.rounds(divider)?;
        let Some(old) = old_rounds.usual() else {
            continue;
        };
        let new_rounds = after.rounds(divider)?;
        let Some(new) = new_rounds.usual() else {
            continue;
        };
        let rounds = new.count as f64 / old.count as f64;
        if new.kernels <= old.kernels || (length / rounds).ln() <= SAME_LENGTH {
            is_longer = true;
            continue;
        }
        // The two halves of a step can be alike in length, and the second run may lack the sync between them.
        let is_part_of_step = matching.has_steps && old.count >= 2 * work[0].all.step_count();
        if rounds >= MIN_SHARE_OF_ROUNDS && !is_part_of_step {
            let note = format!(
                "A step is what lies between two {}, as its launches have grown from {} to {}. If that is several \
                 steps, put a roctx range around each.",
                divider.text(),
                old.kernels,
                new.kernels
            );
            fuller.get_or_insert((old_rounds, new_rounds, note));
        }
    }
    let reason = match (fuller, is_longer) {
        (Some((old, new, note)), false) => {
            notes.push(note);
            return Ok([
                before.work_in(&old.steps()?)?,
                after.work_in(&new.steps()?)?,
            ]);
        }
        (None, true) => return Ok(work),
        (Some(_), true) => "its syncs, copies and graph launches disagree",
        (None, false) => "no ranges, syncs, copies or graph launches divide both runs alike",
    };
    notes.push(format!(
        "Whether the second run is longer or does more in each step is unknown, as {reason}. It is taken to be longer."
    ));
    Ok(work)
}
