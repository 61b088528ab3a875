//! The lease of one physical GPU: either one claim may count, or all may sample. See [`gpu_trace_common::lease`].

use std::time::{Duration, Instant};

use gpu_trace_common::lease::{
    COUNTING, Claim, MAY_COUNT, MAY_SAMPLE, SAMPLING, WANTS_COUNTERS, WANTS_SAMPLES,
};

/// How long a holder may begin measurements while others wait. A hand-over takes two ticks.
const SLICE: Duration = Duration::from_millis(50);

/// A claimant is a pid, and the position of one of that process's claims.
pub type Claimant = (u32, usize);

/// An arbiter decides whose turn it is on one GPU.
#[derive(Default)]
pub struct Arbiter {
    /// Who has the right to count, or is waiting for the others to let go, or had it last.
    chosen: Option<Claimant>,
    granted: Option<Instant>,
}

impl Arbiter {
    /// `claims` are in order, and those of every process that could still be sampling or counting.
    pub fn decide(&mut self, claims: &[(Claimant, Claim)], now: Instant) {
        let Some((chosen, claim)) = self.choose(claims, now) else {
            self.granted = None;
            for (_, claim) in claims.iter() {
                claim.clear(MAY_COUNT);
            }
            if !claims.iter().any(|(_, claim)| claim.has(COUNTING)) {
                for (_, claim) in claims.iter() {
                    claim.set(MAY_SAMPLE);
                }
            }
            return;
        };
        if self.chosen.replace(chosen) != Some(chosen) {
            self.granted = None;
        }
        let mut others = claims
            .iter()
            .filter(|(claimant, _)| *claimant != chosen)
            .map(|(_, claim)| claim);
        for claim in others.clone() {
            claim.clear(MAY_COUNT | MAY_SAMPLE);
        }
        if !others.any(|claim| claim.has(COUNTING | SAMPLING)) {
            claim.set(MAY_COUNT | MAY_SAMPLE);
            self.granted.get_or_insert(now);
        }
    }

    pub fn withhold(&mut self, claims: &[(Claimant, Claim)]) {
        self.granted = None;
        for (_, claim) in claims.iter() {
            claim.clear(MAY_COUNT | MAY_SAMPLE);
        }
    }

    /// Counters hold a program up, and samples do not, so those who want counters take turns first.
    fn choose<'a>(
        &self,
        claims: &[(Claimant, Claim<'a>)],
        now: Instant,
    ) -> Option<(Claimant, Claim<'a>)> {
        let (last, others): (Vec<_>, Vec<_>) = claims
            .iter()
            .partition(|(claimant, _)| Some(*claimant) == self.chosen);
        let is_contested = others
            .iter()
            .any(|(_, claim)| claim.has(WANTS_COUNTERS | WANTS_SAMPLES));
        let keeps = |&(_, claim): &(Claimant, Claim)| match self.granted {
            Some(granted) => !is_contested || now < granted + SLICE,
            None => claim.has(WANTS_COUNTERS),
        };
        let (before, after) =
            claims.split_at(claims.partition_point(|(claimant, _)| Some(*claimant) <= self.chosen));
        let next = || {
            after
                .iter()
                .chain(before)
                .copied()
                .find(|(_, claim)| claim.has(WANTS_COUNTERS))
        };
        last.into_iter().find(keeps).or_else(next)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU64;

    use gpu_trace_common::{lease::Leases, link::LEASE_WORDS, record::GpuAddress};
    use proptest::prelude::*;

    use super::*;

    fn with_claims(count: usize, test: impl FnOnce(&[(Claimant, Claim)])) {
        let words: Vec<_> = (0..LEASE_WORDS).map(|_| AtomicU64::new(0)).collect();
        let address = GpuAddress {
            node: 1,
            pci_domain: 0,
            pci_location: 0,
        };
        test(
            &(0..count)
                .map(|index| ((7, index), Leases(&words).claim(address).unwrap()))
                .collect::<Vec<_>>(),
        );
    }

    #[test]
    fn a_lone_process_keeps_its_grant() {
        with_claims(1, |claims| {
            let mut arbiter = Arbiter::default();
            let start = Instant::now();
            let claim = claims[0].1;
            claim.set(WANTS_COUNTERS);
            arbiter.decide(claims, start);
            claim.clear(WANTS_COUNTERS);
            arbiter.decide(claims, start + 100 * SLICE);
            assert!(claim.begin(COUNTING, MAY_COUNT) && claim.begin(SAMPLING, MAY_SAMPLE));
        });
    }

    #[test]
    fn counters_go_round_and_then_all_sample() {
        with_claims(3, |claims| {
            let mut arbiter = Arbiter::default();
            let start = Instant::now();
            let mut holders = |step, right| {
                arbiter.decide(claims, start + step * SLICE);
                claims
                    .iter()
                    .filter(|(_, claim)| claim.has(right))
                    .map(|((_, index), _)| *index)
                    .collect::<Vec<_>>()
            };
            for (_, claim) in claims.iter() {
                claim.set(WANTS_COUNTERS | WANTS_SAMPLES);
            }
            assert_eq!(
                [0, 1, 2, 3].map(|step| holders(step, MAY_COUNT)),
                [[0], [1], [2], [0]]
            );
            for (_, claim) in claims.iter() {
                claim.clear(WANTS_COUNTERS);
            }
            assert_eq!(holders(4, MAY_SAMPLE), [0, 1, 2]);
        });
    }

    proptest! {
            #![proptest_config(gpu_trace_seeded::seeded(256))]

            #[test]
            fn nobody_else_is_at_work_while_one_counts(steps in prop::collection::vec((0..3usize, 0..8u8), 0..200)) {
                with_claims(3, |claims| {
    let mut arbiter = Arbiter::default();
    let mut now = Instant::now();
                    for (index, step) in steps {
                        let claim = claims[index].1;
                        match step {
                            0 => claim.set(WANTS_COUNTERS | WANTS_SAMPLES),
                            1 => _ = claim.begin(COUNTING, MAY_COUNT),
                            2 => _ = claim.begin(SAMPLING, MAY_SAMPLE | COUNTING),
                            3 => claim.clear(COUNTING | WANTS_COUNTERS),
                            4 => claim.clear(SAMPLING),
                            5 => now += SLICE,
                            _ => arbiter.decide(claims, now),
                        }
                        let count = |bits| claims.iter().filter(|(_, claim)| claim.has(bits)).count();
                        assert!(count(COUNTING) == 0 || count(COUNTING | SAMPLING) == 1);
                    }
                });
            }
        }
}
