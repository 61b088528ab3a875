//! What a person sees.

use gpu_trace_text::{count, counted, fit, fit_kernel, printable};
use unicode_width::UnicodeWidthStr;

use super::{Annotation, Kernel, Line, Stalls};

/// This limits every column but the last.
const MAX_CELL_WIDTH: usize = 100;

impl Annotation {
    pub fn render_kernels(&self, width: usize) -> String {
        let total = self.kernels.iter().map(|kernel| kernel.samples).sum();
        let row = |Kernel {
                       name,
                       pid,
                       samples,
                       dispatches,
                       ..
                   }: &Kernel| {
            vec![
                share(*samples, total),
                count(*samples),
                count(*dispatches),
                pid.to_string(),
                name.clone(),
            ]
        };
        table(
            &["SHARE", "SAMPLES", "DISPATCHES", "PID", "<KERNEL"],
            self.kernels.iter().map(row),
            width,
        )
    }

    pub fn render_rows(&self, width: usize) -> String {
        self.kernels
            .iter()
            .map(|kernel| kernel.render(width))
            .collect::<Vec<_>>()
            .join("\n")
    }
}

impl Kernel {
    fn render(&self, width: usize) -> String {
        let stalls: &[_] = if self.is_stochastic() {
            &["ISSUED", "STALLED", "<STALL"]
        } else {
            &[]
        };
        let header = [
            &["SHARE", "COUNT"],
            stalls,
            &["OFFSET", "<INSTRUCTION", "<SOURCE"],
        ]
        .concat();
        let row = |line: &Line| {
            let figures = [share(line.count, self.samples), count(line.count)];
            let place = [
                format!("{:#06x}", line.offset),
                line.instruction.clone(),
                line.source_line.clone(),
            ];
            figures
                .into_iter()
                .chain(line.stalls.iter().flat_map(Stalls::cells))
                .chain(place)
                .collect()
        };
        let samples = counted(self.samples, "sample");
        let dispatches = counted(self.dispatches, "dispatch");
        let title = fit_kernel(&printable(&self.name), width);
        // A source line is never cut short.
        let table = table(&header, self.rows.iter().map(row), usize::MAX);
        format!(
            "{title}\npid {}: {samples} ({}) in {dispatches}\n\n{table}",
            self.pid, self.method
        )
    }
}

impl Stalls {
    fn cells(&self) -> [String; 3] {
        let reasons = match &self.stall_reasons[..] {
            [(only, _)] => (*only).to_owned(),
            all => all
                .iter()
                .map(|(reason, times)| format!("{reason}:{times}"))
                .collect::<Vec<_>>()
                .join(","),
        };
        [count(self.count_issued), count(self.count_stalled), reasons]
    }
}

fn share(part: u64, whole: u64) -> String {
    format!("{:.1}%", 100.0 * part as f64 / whole.max(1) as f64)
}

/// A column whose header starts with `<` is aligned to the left. The last takes the width that is left.
fn table(header: &[&str], rows: impl Iterator<Item = Vec<String>>, width: usize) -> String {
    let titles = header
        .iter()
        .map(|title| title.trim_start_matches('<').to_owned())
        .collect();
    let clean = |cell: String| {
        if cell.is_empty() {
            "-".into()
        } else {
            printable(&cell)
        }
    };
    let rows: Vec<Vec<_>> = [titles]
        .into_iter()
        .chain(rows.map(|row| row.into_iter().map(clean).collect()))
        .collect();
    let widest = |column: usize| {
        rows.iter()
            .map(|row| row[column].width())
            .max()
            .unwrap_or(0)
            .min(MAX_CELL_WIDTH)
    };
    let widths: Vec<_> = (0..header.len() - 1).map(widest).collect();
    let line = |row: &Vec<String>| {
        let mut line = " ".to_owned();
        for ((cell, &width), title) in row.iter().zip(&widths).zip(header) {
            let cell = fit(cell, width);
            line += &if title.starts_with('<') {
                format!("{cell:<width$}  ")
            } else {
                format!("{cell:>width$}  ")
            };
        }
        let room = width.saturating_sub(line.width()).max(12);
        line + &fit_kernel(&row[widths.len()], room) + "\n"
    };
    rows.iter().map(line).collect()
}
