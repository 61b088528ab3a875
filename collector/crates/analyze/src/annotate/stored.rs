//! The sample tables of a table set, which most do not have.

use std::collections::BTreeMap;

use anyhow::Result;
use gpu_trace_model::samples::{Instruction, Snapshot};
use gpu_trace_rocpd::{TableSet, text};
use rusqlite::Row;
use rustc_hash::FxHashMap;

/// Kernels start at multiples of this.
const KERNEL_ALIGNMENT: u64 = 256;
const MAX_INSTRUCTION_BYTES: u64 = 20;

/// Holds one PC sample as it is stored. Each id is that of a row, or 0.
pub struct Sample {
    pub time: u64,
    pub process: i64,
    pub event: i64,
    pub dispatch: i64,
    pub correlation: i64,
    pub code: i64,
    pub offset: u64,
    pub exec_mask: u64,
    pub snapshot: Option<Snapshot>,
}

/// Holds each code object's instructions, by offset.
#[derive(Default)]
pub struct Listings(FxHashMap<i64, BTreeMap<u64, Instruction>>);

fn number(row: &Row, column: usize) -> i64 {
    row.get(column).unwrap_or_default()
}

pub fn samples(set: &TableSet, mut visit: impl FnMut(Sample) -> Result<()>) -> Result<()> {
    let sql = "SELECT timestamp, pid, event_id, dispatch_id, correlation_id, code_object_id, code_object_offset,
        exec_mask, wave_issued, inst_type, stall_reason, wave_count FROM rocpd_gpu_pc_sample{set}";
    if !set.has_column("gpu_pc_sample", "id")? {
        return Ok(());
    }
    set.for_each(sql, |row| {
        let [time, process, event, dispatch, correlation, code, offset] =
            std::array::from_fn(|at| number(row, at));
        let [instruction_type, stall_reason, waves] =
            [9, 10, 11].map(|at| row.get(at).unwrap_or_default());
        let snapshot = row.get(8).ok().map(|is_issued| Snapshot {
            is_issued,
            instruction_type,
            stall_reason,
            waves,
        });
        let time = time as u64;
        let offset = offset as u64;
        let exec_mask = text(row, 7)?.parse().unwrap_or(0);
        visit(Sample {
            time,
            process,
            event,
            dispatch,
            correlation,
            code,
            offset,
            exec_mask,
            snapshot,
        })
    })
}

impl Listings {
    pub fn read(set: &TableSet) -> Result<Self> {
        let sql = "SELECT code_object_id, code_object_offset, instruction, comment FROM rocpd_disassembly_data{set}";
        let mut listings = Self::default();
        if set.has_column("disassembly_data", "id")? {
            set.for_each(sql, |row| {
                let offset = number(row, 1) as u64;
                let source = text(row, 3)?.into_owned();
                let instruction = Instruction {
                    offset,
                    text: text(row, 2)?.into_owned(),
                    source,
                };
                listings
                    .0
                    .entry(number(row, 0))
                    .or_default()
                    .insert(offset, instruction);
                Ok(())
            })?;
        }
        Ok(listings)
    }

    pub fn at(&self, code: i64, offset: u64) -> Option<&Instruction> {
        self.0.get(&code)?.get(&offset)
    }

    /// The function that has `offset`. rocpd does not say where one ends, so that is told from the instructions.
    pub(super) fn function_at(&self, code: i64, offset: u64) -> Vec<&Instruction> {
        let (Some(listing), Some(middle)) = (self.0.get(&code), self.at(code, offset)) else {
            return Vec::new();
        };
        let follows = |one: &Instruction, next: &Instruction| {
            let may_be_last = ["s_endpgm", "s_setpc"]
                .iter()
                .any(|name| one.text.starts_with(name));
            next.offset - one.offset <= MAX_INSTRUCTION_BYTES
                && !(may_be_last && next.offset.is_multiple_of(KERNEL_ALIGNMENT))
        };
        let before = listing
            .range(..offset)
            .rev()
            .scan(middle, |next, (_, one)| {
                follows(one, std::mem::replace(next, one)).then_some(one)
            });
        let after = listing
            .range(offset..)
            .skip(1)
            .scan(middle, |one, (_, next)| {
                follows(std::mem::replace(one, next), next).then_some(next)
            });
        before.chain([middle]).chain(after).collect()
    }
}
