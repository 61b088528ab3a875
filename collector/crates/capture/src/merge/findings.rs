//! A process's findings. Each is one row, which is written at once and again when it ends.

use std::collections::HashMap;

use gpu_trace_model::row::{Diagnosis, Finding, FindingState, Row, StackId, Thread};

use super::output::MergeOutput;
use crate::event::Cause;

/// Holds the findings of one process that are still open, by their cause.
#[derive(Default)]
pub struct Findings(HashMap<Cause, Finding>);

impl Findings {
    /// A cause that is still open is the same incident.
    pub fn found(
        &mut self,
        cause: Cause,
        thread: Thread,
        start: u64,
        diagnosis: Box<Diagnosis>,
        output: &mut MergeOutput,
    ) {
        self.0.entry(cause).or_insert_with(|| {
            let stack_id = StackId(output.ids.stack.take());
            let end = output.now.max(start);
            let finding = Finding {
                stack_id,
                thread,
                start,
                end,
                state: FindingState::Open,
                diagnosis,
            };
            output.push(Row::Finding(finding.clone()));
            finding
        });
    }

    pub fn recovered(&mut self, cause: Cause, end: u64, output: &mut MergeOutput) {
        if let Some(finding) = self.0.remove(&cause) {
            output.push(Row::Finding(Finding {
                end,
                state: FindingState::Recovered,
                ..finding
            }));
        }
    }

    /// A program can recover and exit between two polls of the monitor. `finished_at` is when it got the last of
    /// all that it was waiting for, if it did.
    pub fn end(self, time: u64, finished_at: Option<u64>, output: &mut MergeOutput) {
        for finding in self.0.into_values() {
            let (end, state) = match finished_at.filter(|&finished| finished > finding.start) {
                Some(finished) => (finished, FindingState::Recovered),
                None => (time, FindingState::Unresolved),
            };
            output.push(Row::Finding(Finding {
                end,
                state,
                ..finding
            }));
        }
    }
}
