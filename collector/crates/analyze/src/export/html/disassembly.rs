//! The most sampled kernels, instruction by instruction.

use std::{
    cmp::Reverse,
    fmt::{Result, Write},
};

use gpu_trace_text::{count, counted, fit_kernel};

use super::markup::{Cell, Text, note, section, table};
use crate::annotate::{Annotation, Kernel, Line};

const MAX_KERNELS: usize = 20;
/// A longer kernel shows only its most sampled instructions, each with its neighbours.
const MAX_INSTRUCTIONS: usize = 500;
const NEIGHBOURS: usize = 2;
const NAME_WIDTH: usize = 80;

pub fn write(page: &mut String, Annotation { kernels, .. }: &Annotation) -> Result {
    if kernels.is_empty() {
        return Ok(());
    }
    section(page, "PC samples", true, |page| {
        for (place, it) in kernels.iter().take(MAX_KERNELS).enumerate() {
            kernel(page, it, place == 0)?;
        }
        match kernels.len().saturating_sub(MAX_KERNELS) as u64 {
            0 => Ok(()),
            more => note(
                page,
                &format!(
                    "`gpu-trace annotate` lists {}.",
                    counted(more, "more kernel")
                ),
            ),
        }
    })
}

fn kernel(page: &mut String, kernel: &Kernel, is_open: bool) -> Result {
    let name = fit_kernel(&kernel.name, NAME_WIDTH);
    let samples = counted(kernel.samples, "sample");
    let open = if is_open { " open" } else { "" };
    let pid = kernel.pid;
    let method = kernel.method;
    write!(
        page,
        "<details{open}><summary>{} <span>pid {pid}, {samples} ({method})</span></summary>",
        Text(&name)
    )?;
    let shown = telling(&kernel.rows);
    let rows = shown.iter().map(|line| {
        let samples = if line.count == 0 {
            String::new()
        } else {
            count(line.count)
        };
        let place = [
            Cell::exact(&format!("{:#06x}", line.offset), line.offset),
            Cell::name(&line.instruction),
        ];
        let figures = [
            Cell::share(line.count, kernel.samples, 1),
            Cell::exact(&samples, line.count),
        ];
        let stall = line
            .stalls
            .as_ref()
            .map(|_| Cell::figure(line.main_stall().unwrap_or_default()));
        place
            .into_iter()
            .chain(figures)
            .chain([Cell::figure(&line.source_line)])
            .chain(stall)
            .collect()
    });
    let header = [
        "OFFSET",
        "INSTRUCTION",
        "SHARE",
        "SAMPLES",
        "SOURCE",
        "STALL",
    ];
    table(page, &header, rows)?;
    if shown.len() < kernel.rows.len() {
        note(
            page,
            "Only the most sampled parts are shown; the CSV export has every instruction.",
        )?;
    }
    for text in &kernel.notes() {
        note(page, text)?;
    }
    writeln!(page, "</details>")
}

fn telling(lines: &[Line]) -> Vec<&Line> {
    let mut is_shown = vec![lines.len() <= MAX_INSTRUCTIONS; lines.len()];
    let mut sampled: Vec<_> = (0..lines.len()).filter(|&at| lines[at].count > 0).collect();
    sampled.sort_by_key(|&at| Reverse(lines[at].count));
    for at in sampled
        .into_iter()
        .take(MAX_INSTRUCTIONS / (2 * NEIGHBOURS + 1))
    {
        is_shown[at.saturating_sub(NEIGHBOURS)..lines.len().min(at + NEIGHBOURS + 1)].fill(true);
    }
    lines
        .iter()
        .zip(is_shown)
        .filter_map(|(line, is_shown)| is_shown.then_some(line))
        .collect()
}
