//! The verdict on saved dumps, with each wait chain as a picture.

use std::fmt::{Result, Write};

use gpu_trace_diagnose::{Link, Page, Verdict};
use gpu_trace_text::{count, fit, printable, wrap};
use unicode_width::UnicodeWidthStr;

use super::markup::{Cell, Text, note, open_finding, section, table};

const MAX_FINDINGS: usize = 20;
const MAX_LINKS: usize = 100;
const MAX_DETAILS: usize = 12;
/// The width of the text in characters, which are all equally wide.
const COLUMNS: usize = 100;
const CHARACTER_WIDTH: usize = 8;
const LINE_HEIGHT: usize = 18;
const PADDING: usize = 9;
const INDENT: usize = 36;
const GAP: usize = 14;

pub fn write(page: &mut String, verdict: &Verdict) -> Result {
    if verdict.findings.is_empty() {
        let text = verdict.render(Page {
            width: usize::MAX,
            verbose: false,
        });
        let headline = Text(text.lines().next().unwrap_or_default());
        writeln!(
            page,
            r#"<section class="wide calm"><h2>{headline}</h2></section>"#
        )?;
    }
    for finding in verdict.findings.iter().take(MAX_FINDINGS) {
        let alternatives = finding
            .alternatives
            .iter()
            .map(|kind| format!("not ruled out: {}", kind.name()));
        let tags = [finding.kind.name().to_owned(), word(finding.certainty)]
            .into_iter()
            .chain(alternatives);
        open_finding(page, &finding.headline(), &tags.collect::<Vec<_>>())?;
        draw_chain(page, &finding.chain[..finding.chain.len().min(MAX_LINKS)])?;
        for step in &finding.next_steps {
            note(page, &format!("Next: {step}"))?;
        }
        page.push_str("</section>\n");
    }
    section(page, "Inspected processes", true, |page| {
        let rows = verdict.processes.iter().map(|process| {
            let pending: usize = process.queues.iter().map(|queue| queue.pending.len()).sum();
            let rank = process.rank.map_or("-".to_owned(), |rank| rank.to_string());
            let figures = [
                process.pid.to_string(),
                rank,
                word(process.state),
                count(process.queues.len() as u64),
            ];
            let figures = figures
                .into_iter()
                .chain([count(pending as u64)])
                .map(|text| Cell::figure(&text));
            [Cell::name(&process.command), Cell::name(&process.host)]
                .into_iter()
                .chain(figures)
                .collect()
        });
        table(
            page,
            &[
                "COMMAND",
                "HOST",
                "PID",
                "RANK",
                "STATE",
                "QUEUES",
                "PENDING PACKETS",
            ],
            rows,
        )?;
        for text in &verdict.notes {
            note(page, &format!("{text}."))?;
        }
        let not_seen = (!verdict.not_seen.is_empty())
            .then(|| format!(" Not seen: {}.", verdict.not_seen.join(", ")));
        note(
            page,
            &format!(
                "Watched for {:.1}s.{}",
                verdict.window_ms as f64 / 1e3,
                not_seen.unwrap_or_default()
            ),
        )
    })
}

fn word(variant: impl std::fmt::Debug) -> String {
    format!("{variant:?}").to_lowercase()
}

/// A box for each link, and an arrow to it from what waits for it. The end of each chain stands out.
fn draw_chain(page: &mut String, links: &[Link]) -> Result {
    let mut shapes = String::new();
    let mut top = 1;
    let mut width = 0;
    // The depth and the lower edge of each box that a later one may hang from.
    let mut ancestors: Vec<(usize, usize)> = Vec::new();
    for (position, link) in links.iter().enumerate() {
        let text = wrap(&fit(&printable(&link.text), 4 * COLUMNS), COLUMNS)
            .into_iter()
            .map(|line| ("", line));
        let details = link
            .details
            .iter()
            .take(MAX_DETAILS)
            .map(|detail| ("detail", format!("  {}", printable(detail))));
        let lines: Vec<_> = text
            .chain(details)
            .map(|(class, line)| (class, fit(&line, COLUMNS)))
            .collect();
        let widest = lines
            .iter()
            .map(|(_, line)| line.width())
            .max()
            .unwrap_or_default();
        let box_width = widest * CHARACTER_WIDTH + 2 * PADDING;
        let height = lines.len() * LINE_HEIGHT + 2 * PADDING - 4;
        let left = 1 + link.depth * INDENT;
        top += if link.depth == 0 && position > 0 {
            GAP
        } else {
            0
        };

        ancestors.retain(|&(depth, _)| depth < link.depth);
        if let Some(&(depth, bottom)) = ancestors.last() {
            let x = 1 + depth * INDENT + INDENT / 2 - 2;
            let y = top + PADDING + LINE_HEIGHT / 2 - 2;
            let tip = left - 1;
            write!(
                shapes,
                r#"<path class="edge" d="M{x} {bottom}V{y}H{tip}"/>"#
            )?;
            // A process has its threads, and does not wait for them.
            if depth > 0 {
                write!(shapes, r#"<path class="head" d="M{left} {y}l-8 -4.5v9z"/>"#)?;
            }
        }
        let is_end = links
            .get(position + 1)
            .is_none_or(|next| next.depth <= link.depth);
        let class = match link.depth {
            0 => "who",
            2.. if is_end => "cause",
            _ => "step",
        };
        write!(
            shapes,
            r#"<g class="{class}"><rect x="{left}" y="{top}" width="{box_width}" height="{height}" rx="6"/>"#
        )?;
        for (number, (class, line)) in lines.iter().enumerate() {
            let x = left + PADDING;
            let y = top + PADDING + 11 + number * LINE_HEIGHT;
            write!(
                shapes,
                r#"<text class="{class}" x="{x}" y="{y}">{}</text>"#,
                Text(line)
            )?;
        }
        shapes.push_str("</g>\n");
        ancestors.push((link.depth, top + height));
        top = top + height + GAP;
        width = width.max(left + box_width + 1);
    }
    let size = format!(
        r#"width="{width}" height="{}""#,
        top.saturating_sub(GAP - 2)
    );
    write!(
        page,
        r#"<div class="pan"><svg class="chain" {size} role="img" aria-label="What waits for what">{shapes}</svg></div>"#
    )
}
