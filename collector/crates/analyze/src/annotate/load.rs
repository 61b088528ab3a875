//! Adds up the samples of each instruction.

use std::{cmp::Reverse, collections::BTreeMap};

use anyhow::Result;
use gpu_trace_common::gfx::Architecture;
use gpu_trace_model::{
    row::LossCause,
    samples::{Instruction, STALL_REASONS},
};
use gpu_trace_rocpd::{
    TableSet, text,
    trace::{Part, Trace},
};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Annotation, Kernel, Line, Listings, NO_SOURCE, Sample, Stalls, samples};

const NO_DISPATCH: &str = "(no dispatch)";

/// A dispatch that has no times has no row, so our own events name the kernel too.
const KERNELS_BY_EVENT: &str =
    "SELECT id, json_extract(extdata, '$.kernel_id') FROM rocpd_event{set}
    WHERE id IN (SELECT event_id FROM rocpd_gpu_pc_sample{set}) AND json_valid(extdata)";
const KERNELS_BY_DISPATCH: &str = "SELECT dispatch_id, kernel_id FROM rocpd_kernel_dispatch{set}
    WHERE dispatch_id IN (SELECT dispatch_id FROM rocpd_gpu_pc_sample{set})";
const CODE_OBJECTS: &str =
    "SELECT code.id, code.uri, gpu.name FROM rocpd_info_code_object{set} code
    LEFT JOIN rocpd_info_agent{set} gpu ON gpu.id = code.agent_id";

#[derive(Default)]
struct Group {
    /// The lanes of the kernel's waves.
    wave_size: u32,
    dispatches: FxHashSet<i64>,
    /// The counts of each instruction, by its offset.
    counts: BTreeMap<u64, Counts>,
}

#[derive(Clone, Copy, Default)]
struct Counts {
    /// A code object that has the instruction.
    code: i64,
    all: u64,
    lanes: u64,
    issued: u64,
    stalled: [u64; STALL_REASONS.len()],
}

impl Annotation {
    pub fn load(trace: &Trace) -> Result<Self> {
        let mut annotation = Self::default();
        trace.for_each(|part| annotation.add(part))?;
        annotation
            .kernels
            .sort_by_key(|kernel| Reverse(kernel.samples));
        Ok(annotation)
    }

    fn add(&mut self, Part { set, catalog, .. }: &Part) -> Result<()> {
        self.lost_samples = self.lost_samples.saturating_add(
            set.metadata
                .lost
                .get(LossCause::SamplesTooFast.text())
                .copied()
                .unwrap_or(0),
        );
        if !set.has_column("gpu_pc_sample", "id")? {
            return Ok(());
        }
        let by_event = pairs(set, KERNELS_BY_EVENT)?;
        let by_dispatch = pairs(set, KERNELS_BY_DISPATCH)?;
        let mut uris = FxHashMap::default();
        let mut wave_sizes = FxHashMap::default();
        set.for_each(CODE_OBJECTS, |row| {
            let id: i64 = row.get(0)?;
            uris.insert(id, text(row, 1)?.into_owned());
            wave_sizes.insert(id, Architecture::of(&text(row, 2)?).wave_size);
            Ok(())
        })?;
        // A process loads the same code once for each of its GPUs.
        let mut groups: BTreeMap<(i64, &str, Option<&String>), Group> = BTreeMap::new();
        samples(set, |sample| {
            let kernel = by_event
                .get(&sample.event)
                .or_else(|| by_dispatch.get(&sample.dispatch));
            match (
                kernel.map(|&id| &*catalog.kernels[id].name),
                uris.get(&sample.code),
            ) {
                (None, None) => self.unattributed_samples += 1,
                (name, uri) => groups
                    .entry((sample.process, name.unwrap_or(NO_DISPATCH), uri))
                    .or_default()
                    .add(&sample, wave_sizes.get(&sample.code).copied()),
            }
            Ok(())
        })?;
        let listings = Listings::read(set)?;
        let kernel = |((process, name, _), group): (_, Group)| {
            group.kernel(name, catalog.processes[process].pid, &listings)
        };
        self.kernels.extend(groups.into_iter().map(kernel));
        Ok(())
    }
}

fn pairs(set: &TableSet, sql: &str) -> Result<FxHashMap<i64, i64>> {
    let mut pairs = FxHashMap::default();
    set.for_each(sql, |row| {
        pairs.extend(row.get::<_, i64>(0).ok().zip(row.get::<_, i64>(1).ok()));
        Ok(())
    })?;
    Ok(pairs)
}

impl Group {
    fn add(&mut self, sample: &Sample, usual_wave_size: Option<u32>) {
        // A Radeon's kernel may have been compiled for 64 lanes, which shows only in its masks.
        let fits_32 = u32::try_from(sample.exec_mask).is_ok();
        let wave_size = usual_wave_size.filter(|_| fits_32).unwrap_or(64);
        self.wave_size = self.wave_size.max(wave_size);
        if sample.dispatch != 0 {
            self.dispatches.insert(sample.dispatch);
        }
        let counts = self.counts.entry(sample.offset).or_insert(Counts {
            code: sample.code,
            ..Counts::default()
        });
        counts.all += 1;
        counts.lanes += u64::from(sample.exec_mask.count_ones());
        // The reason that comes with an issued instruction means nothing.
        match sample
            .snapshot
            .map(|snapshot| (snapshot.is_issued, usize::from(snapshot.stall_reason)))
        {
            Some((true, _)) => counts.issued += 1,
            Some((false, reason)) => {
                counts.stalled[if reason < STALL_REASONS.len() {
                    reason
                } else {
                    0
                }] += 1
            }
            None => {}
        }
    }

    fn kernel(self, name: &str, pid: i64, listings: &Listings) -> Kernel {
        let mut instructions = BTreeMap::new();
        for (&offset, counts) in &self.counts {
            if let std::collections::btree_map::Entry::Vacant(unlisted) = instructions.entry(offset)
            {
                unlisted.insert(None);
                instructions.extend(
                    listings
                        .function_at(counts.code, offset)
                        .into_iter()
                        .map(|it| (it.offset, Some(it))),
                );
            }
        }
        let is_stochastic = self
            .counts
            .values()
            .any(|counts| counts.issued > 0 || counts.stalled != [0; _]);
        let line = |(offset, instruction)| {
            self.counts.get(&offset).copied().unwrap_or_default().line(
                offset,
                instruction,
                is_stochastic,
                self.wave_size,
            )
        };
        Kernel {
            name: name.to_owned(),
            pid,
            samples: self.counts.values().map(|counts| counts.all).sum(),
            dispatches: self.dispatches.len() as u64,
            method: if is_stochastic {
                "stochastic"
            } else {
                "host_trap"
            },
            rows: instructions.into_iter().map(line).collect(),
        }
    }
}

impl Counts {
    fn line(
        self,
        offset: u64,
        instruction: Option<&Instruction>,
        is_stochastic: bool,
        wave_size: u32,
    ) -> Line {
        let source_path = instruction
            .map(|it| it.source.clone())
            .filter(|source| !source.is_empty());
        let mut stall_reasons: Vec<_> = STALL_REASONS
            .into_iter()
            .zip(self.stalled)
            .filter(|&(_, count)| count > 0)
            .collect();
        stall_reasons.sort_by_key(|&(_, count)| Reverse(count));
        let stalls = Stalls {
            count_issued: self.issued,
            count_stalled: self.stalled.iter().sum(),
            stall_reasons,
        };
        Line {
            offset,
            instruction: instruction.map(|it| it.text.clone()).unwrap_or_default(),
            source_line: source_path
                .as_ref()
                .and_then(|path| path.rsplit('/').next())
                .unwrap_or(NO_SOURCE)
                .into(),
            source_path,
            count: self.all,
            active_thread_percent: (self.all > 0)
                .then(|| 100.0 * self.lanes as f64 / (f64::from(wave_size) * self.all as f64)),
            stalls: is_stochastic.then_some(stalls),
        }
    }
}
