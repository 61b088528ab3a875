//! Sorts any number of records in bounded memory: full runs go to a temporary file, and are merged from there.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    fs::File,
    io::{Result, Write},
    ops::Range,
    os::unix::fs::FileExt,
};

use zerocopy::IntoBytes;

/// Holds the four numbers that are sorted together, the most significant first.
pub type Record = [u64; 4];

/// This many records take 16 MiB.
const RUN: usize = 1 << 19;
/// How many records of each run are in memory while merging.
const CHUNK: usize = 512;

/// Takes records in any order, and gives them back sorted.
pub struct Sorter {
    run: Vec<Record>,
    run_length: usize,
    file: Option<File>,
    /// The positions of each run's records in the file.
    spilled: Vec<Range<usize>>,
}

impl Default for Sorter {
    fn default() -> Self {
        Self {
            run: Vec::new(),
            run_length: RUN,
            file: None,
            spilled: Vec::new(),
        }
    }
}

impl Sorter {
    pub fn add(&mut self, record: Record) -> Result<()> {
        self.run.push(record);
        if self.run.len() < self.run_length {
            return Ok(());
        }
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(tempfile::tempfile()?),
        };
        self.run.sort_unstable();
        file.write_all(self.run.as_bytes())?;
        let start = self.spilled.last().map_or(0, |run| run.end);
        self.spilled.push(start..start + self.run.len());
        self.run.clear();
        Ok(())
    }

    pub fn drain(mut self, mut visit: impl FnMut(Record)) -> Result<()> {
        self.run.sort_unstable();
        let mut runs: Vec<_> = self
            .spilled
            .into_iter()
            .map(|unread| (Vec::new().into_iter(), unread))
            .collect();
        runs.push((self.run.into_iter(), 0..0));
        let count = runs.len();
        let mut next = |run: usize| -> Result<_> {
            let (chunk, unread) = &mut runs[run];
            if let (0, Some(file)) = (chunk.len(), &self.file) {
                let mut records = vec![Record::default(); unread.len().min(CHUNK)];
                file.read_exact_at(
                    records.as_mut_bytes(),
                    (unread.start * size_of::<Record>()) as u64,
                )?;
                unread.start += records.len();
                *chunk = records.into_iter();
            }
            Ok(chunk.next().map(|record| Reverse((record, run))))
        };
        let mut heads = (0..count)
            .filter_map(|run| next(run).transpose())
            .collect::<Result<BinaryHeap<_>>>()?;
        while let Some(Reverse((record, run))) = heads.pop() {
            visit(record);
            heads.extend(next(run)?);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_runs_comes_out_in_order() {
        for count in [0, 1, 699, 700, 701, 5000] {
            let mut records: Vec<Record> =
                (0..count).map(|n| [n % 3, n * 7919 % 1000, n, 0]).collect();
            let mut sorter = Sorter {
                run_length: 700,
                ..Sorter::default()
            };
            let mut sorted = Vec::new();
            for &record in records.iter() {
                sorter.add(record).unwrap();
            }
            assert_eq!(sorter.spilled.len() as u64, count / 700);
            sorter.drain(|record| sorted.push(record)).unwrap();
            records.sort_unstable();
            assert_eq!(sorted, records);
        }
    }
}
