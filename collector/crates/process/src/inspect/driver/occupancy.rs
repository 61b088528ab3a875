//! What the driver's count of a process's waves proves.
//!
//! Each reading is of one instant, and only of the queues that are mapped just then. On a GPU with several XCCs it is
//! also of the first alone, so a few stuck workgroups on the others read as 0 for ever.

use std::collections::{BTreeMap, BTreeSet};

use crate::outside::topology::Gpu;

const READINGS: u32 = 8;

/// This is what several readings say of a process.
pub struct Occupancy {
    /// The compute units that it occupies, where 0 means that it has no wave.
    pub units: Option<u64>,
    /// These are the GPUs' places in the node.
    pub gpus_with_waves: Vec<u32>,
}

/// A reading is the count of one GPU, if it has one.
pub struct Reading {
    pub units: Option<u64>,
    /// A wave anywhere on the GPU would have been counted.
    pub is_whole: bool,
}

impl Reading {
    pub fn has_waves(&self) -> bool {
        self.units > Some(0)
    }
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

/// Reads each GPU several times, but only until it shows waves: such a reading takes the scheduler's lock.
pub fn read_until_waves(
    gpu_ids: &BTreeSet<u32>,
    mut read: impl FnMut(u32) -> Reading,
    pause: impl Fn(),
) -> BTreeMap<u32, Reading> {
    let mut readings: BTreeMap<_, _> = gpu_ids.iter().map(|&id| (id, read(id))).collect();
    for _ in 1..READINGS {
        if readings.values().all(Reading::has_waves) {
            break;
        }
        pause();
        for (&gpu_id, reading) in readings.iter_mut().filter(|(_, it)| !it.has_waves()) {
            *reading = read(gpu_id);
        }
    }
    readings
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
        let mut reads = BTreeMap::new();
        let read = |gpu_id| {
            let count = reads.entry(gpu_id).or_insert(0);
            *count += 1;
            Reading {
                units: Some(if (gpu_id, *count) == (1, 3) { 5 } else { 0 }),
                is_whole: true,
            }
        };
        let readings = read_until_waves(&BTreeSet::from([1, 2]), read, || {});
        assert_eq!(total(readings.into_values()), Some(5));
        assert_eq!(reads, BTreeMap::from([(1, 3), (2, READINGS)]));
    }
}
