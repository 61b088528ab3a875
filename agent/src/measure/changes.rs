//! Compares what the passes of one dispatch changed in a region, to tell the kernel's writes from anyone else's.
//!
//! Every pass starts from the same bytes, so a kernel changes the same words in each. A word that only some passes
//! changed was written by the CPU or, less often, by a kernel whose threads race.

use std::{collections::BTreeMap, ops::Range};

const PAGE_WORDS: usize = 1024;
/// Each run of words costs a copy.
const MAX_RUNS: usize = 256;

/// What the passes so far have written to a region.
#[derive(Default)]
pub struct History {
    /// Only those that some pass has changed, by their first word.
    pages: BTreeMap<usize, Page>,
    is_started: bool,
}

struct Page {
    /// The last value that differed from the saved one, or else that.
    written: Vec<u32>,
    /// Whether two passes have left different values.
    varies: Vec<bool>,
}

/// How one pass compares with those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Difference {
    /// It changed a word that none of them did.
    pub has_new: bool,
    /// It left a word alone that one of them changed.
    pub has_missing: bool,
    /// It changed a word on which the passes do not all agree.
    pub has_disputed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    /// It wrote to the same words, if not always the same values.
    Same,
    /// It wrote to more, so nothing has been lost so far, and nothing more may be undone.
    More,
    /// It wrote just what all passes did. That is the kernel's effect, and the rest was someone else's.
    Less,
    /// Another pass may tell.
    Unclear,
}

/// Ranges of words, in order. If there are too many, the closest are joined.
#[derive(Debug, Default)]
pub struct Runs {
    pub ranges: Vec<Range<usize>>,
    /// The longest gap that is bridged.
    gap: usize,
}

impl History {
    /// Takes in the region as a pass has left it. Returns the words that differ from `saved`.
    pub fn add(&mut self, saved: &[u32], now: &[u32], difference: &mut Difference) -> Runs {
        let is_first = !std::mem::replace(&mut self.is_started, true);
        let mut changed = Runs::default();
        for (number, (saved, now)) in saved.chunks(PAGE_WORDS).zip(now.chunks(PAGE_WORDS)).enumerate() {
            let start = number * PAGE_WORDS;
            if saved == now && !self.pages.contains_key(&start) {
                continue;
            }
            let untouched = || Page { written: saved.into(), varies: vec![false; saved.len()] };
            let page = self.pages.entry(start).or_insert_with(untouched);
            for word in 0..saved.len() {
                let is_changed = now[word] != saved[word];
                if !is_first {
                    let was_changed = page.written[word] != saved[word];
                    page.varies[word] |= now[word] != page.written[word];
                    difference.has_new |= is_changed && !was_changed;
                    difference.has_missing |= was_changed && !is_changed;
                    difference.has_disputed |= is_changed && page.varies[word];
                }
                if is_changed {
                    page.written[word] = now[word];
                    changed.push(start + word);
                }
            }
        }
        changed
    }

    /// Gives each word of `now` that has its saved value what an earlier pass left there. Returns those words.
    pub fn put_back_missing(&self, saved: &[u32], now: &mut [u32]) -> Runs {
        self.put_back(saved, now, |saved, now| saved == now)
    }

    /// Gives each word of `now` that an earlier pass changed what that pass left there. Returns those words.
    pub fn put_back_all(&self, saved: &[u32], now: &mut [u32]) -> Runs {
        self.put_back(saved, now, |_, _| true)
    }

    fn put_back(&self, saved: &[u32], now: &mut [u32], is_wanted: impl Fn(u32, u32) -> bool) -> Runs {
        let mut mended = Runs::default();
        for (&start, page) in &self.pages {
            for (word, &written) in (start..).zip(&page.written) {
                if written != saved[word] && is_wanted(saved[word], now[word]) {
                    now[word] = written;
                    mended.push(word);
                }
            }
        }
        mended
    }
}

impl Difference {
    pub fn verdict(self) -> Verdict {
        match self {
            Self { has_missing: false, has_new: false, .. } => Verdict::Same,
            Self { has_missing: false, has_new: true, .. } => Verdict::More,
            Self { has_missing: true, has_disputed: false, .. } => Verdict::Less,
            Self { has_missing: true, has_disputed: true, .. } => Verdict::Unclear,
        }
    }
}

impl Runs {
    fn push(&mut self, word: usize) {
        match self.ranges.last_mut() {
            Some(last) if word - last.end <= self.gap => last.end = word + 1,
            _ => self.ranges.push(word..word + 1),
        }
        while self.ranges.len() > MAX_RUNS {
            self.gap = 2 * self.gap + 1;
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
    use super::{Verdict::*, *};

    const SAVED: [u32; 4] = [0; 4];

    fn after(passes: &[[u32; 4]]) -> (History, Vec<Verdict>) {
        let mut history = History::default();
        let mut verdicts = Vec::new();
        for now in passes {
            let mut difference = Difference::default();
            history.add(&SAVED, now, &mut difference);
            verdicts.push(difference.verdict());
        }
        (history, verdicts)
    }

    #[test]
    fn sums_that_differ_in_their_last_bits_are_the_kernels_own() {
        assert_eq!(after(&[[100, 7, 0, 0], [101, 7, 0, 0], [99, 7, 0, 0]]).1, [Same; 3]);
    }

    #[test]
    fn a_store_during_a_later_pass_is_not_to_be_undone() {
        assert_eq!(after(&[[1, 0, 0, 0], [1, 0, 5, 0]]).1, [Same, More]);
    }

    #[test]
    fn stores_that_were_undone_are_put_back_once_a_pass_has_none() {
        let (history, verdicts) = after(&[[1, 5, 8, 0], [1, 0, 9, 6], [1, 0, 0, 0]]);
        assert_eq!(verdicts, [Same, Unclear, Less]);
        let mut now = [1, 0, 0, 0];
        let mended = history.put_back_missing(&SAVED, &mut now).ranges;
        assert_eq!((now, &mended[..]), ([1, 5, 9, 6], &[Range { start: 1, end: 4 }][..]));
    }

    #[test]
    fn threads_that_race_for_places_are_never_taken_for_the_cpu() {
        assert_eq!(
            after(&[[1, 3, 0, 0], [1, 0, 3, 0], [1, 3, 0, 0], [1, 0, 3, 0]]).1,
            [Same, Unclear, Unclear, Unclear]
        );
    }

    #[test]
    fn a_pass_that_was_cut_off_gives_way_to_the_one_before() {
        let mut now = [40, 0, 0, 2];
        after(&[[9, 1, 0, 0]]).0.put_back_all(&SAVED, &mut now);
        assert_eq!(now, [9, 1, 0, 2]);
    }

    #[test]
    fn many_changes_take_few_runs_that_spare_the_wide_gaps() {
        let saved = vec![0; 50_000];
        let is_changed = |word: usize| word.is_multiple_of(3) && !(20_000..20_100).contains(&word);
        let now = Vec::from_iter((0..saved.len()).map(|word| u32::from(is_changed(word))));
        let runs = History::default().add(&saved, &now, &mut Difference::default());
        assert_eq!(runs.ranges, [0..19_999, 20_100..49_999]);
    }
}
