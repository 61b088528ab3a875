//! What the driver's count of a process's waves proves.
//!
//! Each reading is of one instant, and only of the queues that are mapped just then. On a GPU with several XCCs it is
//! also of the first alone, so a few stuck workgroups on the others read as 0 for ever.

use crate::outside::topology::Gpu;

/// A reading is the count of one GPU, if it has one.
pub struct Reading {
    pub units: Option<u64>,
    /// A wave anywhere on the GPU would have been counted.
    pub is_whole: bool,
}

/// Whether the driver counts the waves of all of a GPU. Drivers that do not give `num_xcc` know no GPU with several.
pub fn is_whole(gpu: &Gpu) -> bool {
    gpu.properties.get("num_xcc").is_none_or(|&xccs| xccs <= 1)
}

/// The compute units that the process occupies, from a reading of each of its GPUs. 0 means that it has no wave.
pub fn total(readings: impl IntoIterator<Item = Reading>) -> Option<u64> {
    let readings = Vec::from_iter(readings);
    let units = readings
        .iter()
        .filter_map(|it| it.units)
        .reduce(u64::saturating_add)?;
    let is_sure = readings.iter().all(|it| it.is_whole && it.units.is_some());
    (units > 0 || is_sure).then_some(units)
}

/// The highest of several totals, or rather the first above 0: a reading that finds waves takes the scheduler's lock.
pub fn highest(totals: impl IntoIterator<Item = Option<u64>>) -> Option<u64> {
    let mut last = None;
    for total in totals {
        if total > Some(0) {
            return total;
        }
        last = total;
    }
    last
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waves_anywhere_count_and_none_must_be_seen_everywhere() {
        let total = |gpus: &[_]| {
            total(
                gpus.iter()
                    .map(|&(units, is_whole)| Reading { units, is_whole }),
            )
        };
        assert_eq!(total(&[(Some(0), true), (Some(0), true)]), Some(0));
        assert_eq!(total(&[(Some(0), true), (Some(0), false)]), None);
        assert_eq!(total(&[(Some(0), true), (None, true)]), None);
        assert_eq!(total(&[(Some(8), false), (None, true)]), Some(8));
        assert_eq!(total(&[]), None);
    }

    #[test]
    fn a_process_that_is_mapped_now_and_then_has_waves() {
        let mut totals = [Some(0), Some(0), Some(3), Some(0)].into_iter();
        assert_eq!(highest(&mut totals), Some(3));
        assert_eq!(totals.len(), 1);
        assert_eq!(highest([Some(0); 3]), Some(0));
    }
}
