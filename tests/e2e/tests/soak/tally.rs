//! The totals that a campaign ends with.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Mutex;

/// The campaign, what was counted, and how many; in the order of their first mention.
static TOTALS: Mutex<Vec<(&str, &str, usize)>> = Mutex::new(Vec::new());

/// The totals of the campaign with this name.
#[derive(Clone, Copy)]
pub struct Tally(pub &'static str);

impl Tally {
    pub fn add(self, what: &'static str, count: usize) {
        let mut totals = TOTALS.lock().unwrap();
        match totals
            .iter_mut()
            .find(|total| (total.0, total.1) == (self.0, what))
        {
            Some(total) => total.2 += count,
            None => totals.push((self.0, what, count)),
        }
    }

    /// Runs `check`. If it fails, so does the run, which counts as one of `failures`.
    pub fn check<T>(self, failures: &'static str, check: impl FnOnce() -> T) -> T {
        let outcome = panic::catch_unwind(AssertUnwindSafe(check));
        self.add(failures, outcome.is_err().into());
        outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))
    }
}

pub fn print(seed: u64) {
    let mut totals = TOTALS.lock().unwrap();
    totals.sort_by_key(|total| total.0);
    for campaign in totals.chunk_by(|a, b| a.0 == b.0) {
        println!("The {} campaign, with seed {seed}", campaign[0].0);
        for (_, what, count) in campaign.iter() {
            println!("{count:>12}  {what}");
        }
    }
}
