//! Percentiles of any number of durations, in bounded memory.

use std::collections::BTreeMap;

use super::model::GpuTime;

/// Durations share a bucket if they agree in this many leading bits: they then differ by under 0.8%.
const SIGNIFICANT_BITS: u32 = 8;

/// Counts durations in buckets, from which it gives percentiles.
#[derive(Clone, Default)]
pub struct Histogram {
    /// The buckets, by the lowest duration that each can hold.
    buckets: BTreeMap<u64, Bucket>,
    min: u64,
    max: u64,
}

/// It answers with its mean, which is exact while durations are few or equal.
#[derive(Clone, Copy, Default)]
struct Bucket {
    count: u64,
    sum: u64,
}

impl Histogram {
    pub fn add(&mut self, duration: u64) {
        self.min = if self.buckets.is_empty() {
            duration
        } else {
            self.min.min(duration)
        };
        self.max = self.max.max(duration);
        let dropped_bits = (u64::BITS - duration.leading_zeros()).saturating_sub(SIGNIFICANT_BITS);
        let bucket = self
            .buckets
            .entry(duration >> dropped_bits << dropped_bits)
            .or_default();
        bucket.count += 1;
        bucket.sum = bucket.sum.saturating_add(duration);
    }

    pub fn merge(&mut self, other: &Self) {
        if self.buckets.is_empty() {
            return self.clone_from(other);
        }
        self.min = [&*self, other]
            .iter()
            .filter(|it| !it.buckets.is_empty())
            .map(|it| it.min)
            .min()
            .unwrap_or(0);
        self.max = self.max.max(other.max);
        for (&lowest, more) in &other.buckets {
            let bucket = self.buckets.entry(lowest).or_default();
            bucket.count += more.count;
            bucket.sum = bucket.sum.saturating_add(more.sum);
        }
    }

    pub fn count(&self) -> u64 {
        self.buckets.values().map(|bucket| bucket.count).sum()
    }

    /// The durations in rising order, each with how often it occurred.
    pub fn durations(&self) -> Vec<(f64, u64)> {
        let mean = |lowest: u64, bucket: &Bucket| {
            (bucket.sum as f64 / bucket.count as f64).max(lowest as f64)
        };
        self.buckets
            .iter()
            .map(|(&lowest, bucket)| (mean(lowest, bucket), bucket.count))
            .collect()
    }

    pub fn gpu_time(&self) -> Option<GpuTime> {
        Some(GpuTime {
            total_ns: self
                .buckets
                .values()
                .map(|bucket| bucket.sum)
                .fold(0, u64::saturating_add),
            min_ns: self.min,
            p50_ns: self.percentile(50)?,
            p99_ns: self.percentile(99)?,
            max_ns: self.max,
        })
    }

    /// The lowest duration that `percent` of all do not exceed.
    fn percentile(&self, percent: u64) -> Option<u64> {
        let rank = (self.count() * percent).div_ceil(100);
        let mut seen = 0;
        self.buckets.iter().find_map(|(&lowest, bucket)| {
            seen += bucket.count;
            (seen >= rank).then(|| lowest.max(bucket.sum / bucket.count))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(durations: impl IntoIterator<Item = u64>) -> Histogram {
        let mut histogram = Histogram::default();
        for duration in durations {
            histogram.add(duration);
        }
        histogram
    }

    #[test]
    fn few_durations_are_exact() {
        assert_eq!(of([]).gpu_time(), None);
        let expected = GpuTime {
            total_ns: 1_275_568,
            min_ns: 0,
            p50_ns: 41_001,
            p99_ns: 1_234_567,
            max_ns: 1_234_567,
        };
        assert_eq!(of([1_234_567, 0, 41_001]).gpu_time(), Some(expected));
    }

    #[test]
    fn many_durations_are_close_and_take_little_room() {
        let histogram = of((1..=100_000).map(|n| n * n));
        let time = histogram.gpu_time().unwrap();
        assert_eq!(time.total_ns, 333_338_333_350_000);
        for (found, exact) in [
            (time.p50_ns, 50_000 * 50_000),
            (time.p99_ns, 99_000 * 99_000),
        ] {
            assert!(found.abs_diff(exact) < exact / 128, "{found} for {exact}");
        }
        assert!(histogram.buckets.len() < 3000);
    }
}
