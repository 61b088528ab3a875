//! The driver's warnings and errors that no finding shows, as they stand.

use std::collections::BTreeSet;

use gpu_trace_model::evidence::DriverEventKind;

use crate::{causes::Cause, phrases, process_view::ProcessView, step::Detail};

const LAUNCHES_SHOWN: usize = 4;

/// One remark for each text, with its latest time, in the order of the log. A process that has ended has no queues to
/// show, so its last launches come first.
pub fn remarks(view: &ProcessView, causes: &[Cause]) -> Vec<String> {
    let mut shown = BTreeSet::new();
    for step in causes.iter().flat_map(|cause| &cause.steps) {
        for detail in &step.details {
            if let Detail::DriverLine(text) = detail {
                shown.insert(text);
            }
        }
    }
    let mut remarks = Vec::new();
    for event in view.process.driver.events.iter().rev() {
        let is_routine = matches!(
            event.kind,
            DriverEventKind::Eviction | DriverEventKind::Restore
        );
        if !is_routine && shown.insert(&event.text) {
            let ago = phrases::seconds(event.ago_ms);
            remarks.push(format!("the driver reported {ago} ago: \"{}\"", event.text));
        }
    }
    if let Some(ended) = &view.process.ended
        && !ended.launches.is_empty()
    {
        let launches = &ended.launches[ended.launches.len().saturating_sub(LAUNCHES_SHOWN)..];
        remarks.push(format!(
            "the last launches seen, which need not include the cause, were {}",
            launches.join("; ")
        ));
    }
    remarks.reverse();
    remarks
}
