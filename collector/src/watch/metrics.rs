//! The numbers that `watch` serves. Every series exists from the start, and no label comes from a process.

use std::{
    collections::BTreeMap,
    time::{SystemTime, UNIX_EPOCH},
};

use gpu_trace_diagnose::Kind;
use strum::VariantArray;

use super::notice::Outcome;
use crate::{metrics::Page, monitor::ProcessCounts};

/// The metrics are what `watch` has counted so far.
#[derive(Clone, Default)]
pub struct Metrics {
    pub has_ebpf: bool,
    pub process_counts: ProcessCounts,
    pub last_poll: Option<SystemTime>,
    pub incidents: BTreeMap<Kind, u64>,
    pub open_incidents: BTreeMap<Kind, u64>,
    /// The counts of closed incidents, in the order of [`Outcome::ALL`].
    pub outcomes: [u64; 2],
    pub unknown_waits: u64,
    pub open_unknown_waits: u64,
    pub unsaved_dumps: u64,
    pub hook_failures: u64,
    pub lost_records: u64,
}

impl Metrics {
    pub fn page(&self) -> Page {
        let mut page = Page::new();
        let by_kind = |counts: &BTreeMap<Kind, u64>| {
            let count = |kind: &Kind| (kind.name(), counts.get(kind).copied().unwrap_or(0));
            Vec::from_iter(Kind::VARIANTS.iter().map(count))
        };
        page.labelled(
            "open_incidents",
            "Incidents that go on, by their first finding.",
            "kind",
            by_kind(&self.open_incidents),
        );
        page.labelled(
            "incidents_total",
            "Incidents that have begun, by their first finding.",
            "kind",
            by_kind(&self.incidents),
        );
        page.labelled(
            "incidents_closed_total",
            "Incidents that are over, by how they ended.",
            "outcome",
            Outcome::ALL.map(|it| (it.name(), self.outcomes[it as usize])),
        );

        let ProcessCounts {
            processes,
            unreadable,
            queues,
        } = self.process_counts;
        let last_poll = self
            .last_poll
            .and_then(|time| time.duration_since(UNIX_EPOCH).ok())
            .unwrap_or_default();
        let plain = [
            (
                "open_unknown_waits",
                "Waits that go on, and cannot be explained.",
                self.open_unknown_waits,
            ),
            (
                "unknown_waits_total",
                "Waits that have lasted, and could not be explained.",
                self.unknown_waits,
            ),
            ("processes", "Watched processes.", processes as u64),
            (
                "unreadable_processes",
                "Watched processes whose memory cannot be read.",
                unreadable as u64,
            ),
            ("queues", "Watched compute and copy queues.", queues as u64),
            (
                "last_poll_timestamp_seconds",
                "When the queues were last polled.",
                last_poll.as_secs(),
            ),
            (
                "ebpf",
                "1 if eBPF finds the processes, 0 if polling does.",
                self.has_ebpf.into(),
            ),
            (
                "unsaved_dumps_total",
                "Dumps that could not be saved.",
                self.unsaved_dumps,
            ),
            (
                "hook_failures_total",
                "Runs of --on-stall that failed or ran out of time.",
                self.hook_failures,
            ),
        ];
        for (name, help, value) in plain {
            page.plain(name, help, value);
        }
        page.lost_records(self.lost_records);
        page
    }
}
