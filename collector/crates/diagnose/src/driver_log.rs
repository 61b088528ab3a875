//! The driver's warnings and errors that no finding shows, as they stand.

use std::collections::BTreeSet;

use gpu_trace_model::evidence::DriverEventKind;

use crate::{causes::Cause, phrases, process_view::ProcessView, step::Detail};

/// One remark for each text, with its latest time. They keep the order of the log.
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
    remarks.reverse();
    remarks
}
