//! Deals events into the fewest passes.
//!
//! Blocks count independently, so the block that is asked for most sets the number of passes. Within that number,
//! the events of one metric stay together where they can, even if one of them must then be counted twice.

use std::{cmp::Reverse, collections::BTreeSet};

use super::hardware::{BLOCKS, Block, Event};

pub type Events = BTreeSet<Event>;

pub fn slots<'a>(events: impl IntoIterator<Item = &'a Event>, block: Block) -> usize {
    events.into_iter().filter(|event| event.block == block).map(|event| event.slots()).sum()
}

pub fn passes_needed(events: &Events) -> usize {
    BLOCKS.iter().map(|&block| slots(events, block).div_ceil(block.slots)).fold(1, usize::max)
}

/// `bundles` has the events of each counter.
pub fn pack(bundles: &[&Events]) -> Vec<Events> {
    let mut left: Events = bundles.iter().copied().flatten().copied().collect();
    let mut passes = vec![Events::new(); passes_needed(&left)];
    let mut metrics: Vec<_> = bundles.iter().filter(|bundle| bundle.len() > 1).collect();
    metrics.sort_by_key(|bundle| Reverse(bundle.len()));
    for bundle in metrics {
        let rest = &left - bundle;
        let mut order: Vec<_> = (0..passes.len()).collect();
        order.sort_by_key(|&pass| bundle.difference(&passes[pass]).count());
        for pass in order {
            let joined = &passes[pass] | bundle;
            let before = std::mem::replace(&mut passes[pass], joined);
            if bundle.iter().all(|event| has_room(&passes, &rest, event.block)) {
                left = rest;
                break;
            }
            passes[pass] = before;
        }
    }

    // In the order asked for, so that a kernel that runs only once has the first counters. Pairs of slots go first.
    let mut singles: Vec<_> = bundles.iter().copied().flatten().filter(|event| left.remove(event)).collect();
    singles.sort_by_key(|event| Reverse(event.slots()));
    for &event in singles {
        let pass = passes.iter_mut().find(|pass| slots(&**pass, event.block) + event.slots() <= event.block.slots);
        pass.expect("room was kept for every event").insert(event);
    }
    passes
}

/// Whether `passes` are within the block's limit, and can still take its events among `left`.
fn has_room(passes: &[Events], left: &Events, block: Block) -> bool {
    let free: Option<Vec<_>> = passes.iter().map(|pass| block.slots.checked_sub(slots(pass, block))).collect();
    let pairs = left.iter().filter(|event| event.block == block && event.slots() == 2).count();
    free.is_some_and(|free| {
        slots(left, block) <= free.iter().sum() && pairs <= free.iter().map(|slots| slots / 2).sum()
    })
}

#[cfg(test)]
mod tests {
    use proptest::{collection, prelude::*};

    use super::{
        super::hardware::{Accumulation, GRBM, SQ},
        *,
    };

    fn event() -> impl Strategy<Value = Event> {
        let level = |number| Event { accumulation: Accumulation::HighResolution, ..Event::new(SQ, number) };
        prop_oneof![
            (0..20_u32).prop_map(|number| Event::new(SQ, number)),
            (0..6_u32).prop_map(level),
            (0..5_u32).prop_map(|number| Event::new(GRBM, number)),
            (0..10_u32).prop_map(|number| Event::new(Block::named("TCC").unwrap(), number)),
        ]
    }

    proptest! {
        #[test]
        fn every_event_is_counted_within_the_limits_and_no_pass_could_be_saved(
            bundles in collection::vec(collection::btree_set(event(), 0..6), 0..14)
        ) {
            let passes = pack(&bundles.iter().collect::<Vec<_>>());
            let all: Events = bundles.iter().flatten().copied().collect();
            prop_assert_eq!(&passes.iter().flatten().copied().collect::<Events>(), &all);
            for block in BLOCKS {
                prop_assert!(passes.iter().all(|pass| slots(pass, block) <= block.slots));
            }
            let fewer = passes.len() - 1;
            prop_assert!(fewer == 0 || BLOCKS.iter().any(|&block| slots(&all, block) > fewer * block.slots));
        }
    }

    #[test]
    fn an_event_is_counted_twice_to_keep_two_metrics_whole_but_not_at_the_cost_of_a_pass() {
        let of = |numbers: &[u32]| numbers.iter().map(|&number| Event::new(GRBM, number)).collect::<Events>();
        assert_eq!(pack(&[&of(&[0, 1]), &of(&[0, 2])]), [of(&[0, 1]), of(&[0, 2])]);
        assert_eq!(pack(&[&of(&[0, 1]), &of(&[0, 2]), &of(&[3])]), [of(&[0, 1]), of(&[2, 3])]);
    }
}
