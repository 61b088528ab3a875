//! Compares what the passes of one dispatch changed, to tell the kernel's writes from anyone else's.
//!
//! Every pass starts from the same bytes, so most kernels have the same effect in each. If one pass differs from the others,
//! the CPU may have stored something during it, or the kernel's threads race. Either way, that pass's whole outcome is a
//! right one. Outcomes are never mixed without proof that there is another writer.

use std::{collections::BTreeMap, ops::Range};

const PAGE_WORDS: usize = 1024;
/// Each takes as much memory as its pass wrote.
const MAX_OUTCOMES: usize = 3;
/// Each run of words costs a copy. Above this many, runs are joined across gaps that are shorter than a cache line.
const MAX_EXACT_RUNS: usize = 2048;
const LINE_WORDS: usize = 32;

/// The words that one pass changed.
#[derive(Default, PartialEq)]
pub struct Outcome {
    /// By region and first word. Each word is the exclusive or of its saved value and its new one.
    pages: BTreeMap<(usize, usize), Vec<u32>>,
}

/// The outcomes of the passes so far.
#[derive(Default)]
pub struct History {
    /// The first few that differ, in order, each with how many passes had it.
    outcomes: Vec<(Outcome, usize)>,
    passes: usize,
    /// How many passes changed just the words that the first did.
    like_first: usize,
}

/// How a pass compares with those before it, by which words it changed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Places {
    Same,
    /// Those that all others did, and more. So nothing has been lost so far, and nothing more should be undone.
    More,
    Different,
}

/// Whose outcome is to stay.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Vote {
    /// The passes agree, or differ only as sums of floats in any order do.
    Any,
    /// Two passes differ, and a third would tell which is the odd one.
    Undecided,
    /// This outcome alone has other values.
    OddValues(usize),
    /// This outcome alone changed other words.
    OddPlaces(usize),
    /// They write to different words, and none stands out.
    Irregular,
}

/// Ranges of words, in order.
#[derive(Debug, Default)]
pub struct Runs {
    pub ranges: Vec<Range<usize>>,
    /// The longest gap that is bridged.
    gap: usize,
}

impl Outcome {
    /// Takes in a region as the pass has left it. Returns the words that differ from `saved`.
    pub fn add(&mut self, region: usize, saved: &[u32], now: &[u32]) -> Runs {
        let mut changed = Runs::default();
        for (number, (saved, now)) in saved
            .chunks(PAGE_WORDS)
            .zip(now.chunks(PAGE_WORDS))
            .enumerate()
        {
            if saved != now {
                let start = number * PAGE_WORDS;
                let page: Vec<_> = saved
                    .iter()
                    .zip(now)
                    .map(|(saved, now)| saved ^ now)
                    .collect();
                for (word, _) in (start..).zip(&page).filter(|&(_, &change)| change != 0) {
                    changed.push(word);
                }
                self.pages.insert((region, start), page);
            }
        }
        changed
    }

    /// Makes `now` what this pass left. Returns the words that it had to change.
    pub fn impose(&self, region: usize, saved: &[u32], now: &mut [u32]) -> Runs {
        edit(now, |word, _| saved[word] ^ self.change_at(region, word))
    }

    fn change_at(&self, region: usize, word: usize) -> u32 {
        let within = word % PAGE_WORDS;
        self.pages
            .get(&(region, word - within))
            .map_or(0, |page| page[within])
    }

    /// Whether it changed every word that `other` did.
    fn covers(&self, other: &Self) -> bool {
        other.pages.iter().all(|(place, theirs)| {
            let Some(ours) = self.pages.get(place) else {
                return false;
            };
            ours.iter()
                .zip(theirs)
                .all(|(&ours, &theirs)| ours != 0 || theirs == 0)
        })
    }

    fn has_places_of(&self, other: &Self) -> bool {
        self.covers(other) && other.covers(self)
    }
}

/// Gives each word the value that `wanted` returns for its position and its present value.
fn edit(now: &mut [u32], wanted: impl Fn(usize, u32) -> u32) -> Runs {
    let mut edited = Runs::default();
    for (word, value) in now.iter_mut().enumerate() {
        let new = wanted(word, *value);
        if new != *value {
            *value = new;
            edited.push(word);
        }
    }
    edited
}

impl History {
    pub fn add(&mut self, outcome: Outcome) -> Places {
        let first = self.outcomes.first().map_or(&outcome, |(first, _)| first);
        let is_like_first = outcome.has_places_of(first);
        let places = if self.like_first < self.passes {
            Places::Different
        } else if is_like_first {
            Places::Same
        } else if outcome.covers(first) {
            Places::More
        } else {
            Places::Different
        };
        self.passes += 1;
        self.like_first += usize::from(is_like_first);
        if let Some((_, passes)) = self
            .outcomes
            .iter_mut()
            .find(|(known, _)| *known == outcome)
        {
            *passes += 1;
        } else if self.outcomes.len() < MAX_OUTCOMES {
            self.outcomes.push((outcome, 1));
        }
        places
    }

    pub fn vote(&self) -> Vote {
        let is_alone = |&(_, passes): &(Outcome, usize)| passes == 1;
        let others = self.passes.saturating_sub(1);
        if self.outcomes.len() <= 1 {
            return Vote::Any;
        }
        if self.passes == 2 {
            return Vote::Undecided;
        }
        if self.like_first == self.passes {
            let do_others_agree = self.outcomes.iter().any(|&(_, passes)| passes == others);
            let odd = self
                .outcomes
                .iter()
                .position(is_alone)
                .filter(|_| do_others_agree);
            return odd.map_or(Vote::Any, Vote::OddValues);
        }
        let passes_like = |one: &Outcome| -> usize {
            self.outcomes
                .iter()
                .filter(|(other, _)| other.has_places_of(one))
                .map(|(_, passes)| passes)
                .sum()
        };
        let counts: Vec<_> = self
            .outcomes
            .iter()
            .map(|(outcome, _)| passes_like(outcome))
            .collect();
        let do_others_agree = counts.iter().filter(|&&count| count == 1).count() == 1;
        let odd = counts
            .iter()
            .position(|&count| count == 1)
            .filter(|_| do_others_agree);
        odd.map_or(Vote::Irregular, Vote::OddPlaces)
    }

    pub fn outcome(&self, position: usize) -> &Outcome {
        &self.outcomes[position].0
    }

    /// Once another writer has been seen at work: gives each word that has its saved value the last that any pass left
    /// there. Returns those words.
    pub fn put_back_missing(&self, region: usize, saved: &[u32], now: &mut [u32]) -> Runs {
        edit(now, |word, value| {
            if value != saved[word] {
                return value;
            }
            let mut changes = self
                .outcomes
                .iter()
                .rev()
                .map(|(outcome, _)| outcome.change_at(region, word));
            value ^ changes.find(|&change| change != 0).unwrap_or(0)
        })
    }
}

impl Runs {
    fn push(&mut self, word: usize) {
        match self.ranges.last_mut() {
            Some(last) if word - last.end <= self.gap => last.end = word + 1,
            _ => self.ranges.push(word..word + 1),
        }
        if self.gap == 0 && self.ranges.len() > MAX_EXACT_RUNS {
            self.gap = LINE_WORDS - 1;
            self.ranges.dedup_by(|next, last| {
                let is_close = next.start - last.end <= self.gap;
                if is_close {
                    last.end = next.end;
                }
                is_close
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Places::*, Vote::*, *};

    const SAVED: [u32; 4] = [0, 0, 0, 3];

    fn after(passes: &[[u32; 4]]) -> (History, Vec<Places>) {
        let mut history = History::default();
        let mut places = Vec::new();
        for now in passes {
            let mut outcome = Outcome::default();
            outcome.add(0, &SAVED, now);
            places.push(history.add(outcome));
        }
        (history, places)
    }

    fn vote(passes: &[[u32; 4]]) -> Vote {
        after(passes).0.vote()
    }

    #[test]
    fn sums_that_differ_in_their_last_bits_are_the_kernels_own() {
        let (history, places) =
            after(&[[100, 7, 0, 3], [101, 7, 0, 3], [99, 7, 0, 3], [98, 7, 0, 3]]);
        assert_eq!((places, history.vote()), (vec![Same; 4], Any));
    }

    #[test]
    fn a_store_during_a_later_pass_is_not_to_be_undone() {
        assert_eq!(
            after(&[[1, 0, 0, 3], [2, 0, 0, 3], [3, 0, 5, 3]]).1,
            [Same, Same, More]
        );
    }

    #[test]
    fn the_pass_that_saw_a_store_is_the_odd_one() {
        assert_eq!(vote(&[[1, 5, 0, 3], [1, 0, 0, 3]]), Undecided);
        assert_eq!(
            vote(&[[1, 5, 0, 3], [1, 0, 0, 3], [1, 0, 0, 3]]),
            OddPlaces(0)
        );
        // The kernel also writes the time.
        assert_eq!(
            vote(&[[1, 5, 0, 3], [2, 0, 0, 3], [4, 0, 0, 3]]),
            OddPlaces(0)
        );
        // The kernel has added the store to a total, and cleared it.
        assert_eq!(
            vote(&[[10, 0, 0, 3], [17, 0, 0, 3], [10, 0, 0, 3]]),
            OddValues(1)
        );
    }

    #[test]
    fn threads_that_race_for_places_have_no_odd_pass() {
        assert_eq!(vote(&[[1, 0, 0, 3], [0, 1, 0, 3], [0, 0, 0, 3]]), Irregular);
    }

    #[test]
    fn an_outcome_is_imposed_whole() {
        let mut now = [40, 0, 6, 3];
        let edited = after(&[[9, 1, 0, 3]])
            .0
            .outcome(0)
            .impose(0, &SAVED, &mut now);
        assert_eq!((now, edited.ranges.len()), ([9, 1, 0, 3], 1));
    }

    #[test]
    fn the_stores_of_a_known_writer_are_put_back() {
        let mut now = [1, 0, 0, 8];
        after(&[[1, 5, 8, 3], [1, 0, 9, 3]])
            .0
            .put_back_missing(0, &SAVED, &mut now);
        assert_eq!(now, [1, 5, 9, 8]);
    }

    #[test]
    fn runs_are_joined_only_if_they_are_many_and_within_a_cache_line() {
        let runs = |words: usize, stride: usize| {
            let now = Vec::from_iter((0..words).map(|word| u32::from(word.is_multiple_of(stride))));
            Outcome::default()
                .add(0, &vec![0; words], &now)
                .ranges
                .len()
        };
        assert_eq!(
            [runs(6000, 3), runs(9000, 3), runs(3000 * 33, 33)],
            [2000, 1, 3000]
        );
    }
}
