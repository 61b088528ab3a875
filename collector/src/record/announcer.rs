//! Tells the user of remarks and findings as they are recorded.

use std::collections::HashMap;

use gpu_trace_model::row::{Finding, FindingState, ProcessId, Row};
use gpu_trace_text::duration;

/// The file keeps more.
const MAX_REMARKS: usize = 20;

#[derive(Default)]
pub struct Announcer {
    pids: HashMap<ProcessId, u32>,
    remarks: usize,
}

impl Announcer {
    pub fn add(&mut self, row: &Row) {
        match row {
            Row::Process(process) => _ = self.pids.insert(process.id, process.info.pid),
            Row::ProcessEnd(end) => _ = self.pids.remove(&end.id),
            Row::Remark(remark) => {
                self.remarks += 1;
                if self.remarks <= MAX_REMARKS {
                    log::warn!("{remark}");
                } else if self.remarks == MAX_REMARKS + 1 {
                    log::warn!("`gpu-trace report` will have further remarks.");
                }
            }
            Row::Finding(finding) => self.finding(finding),
            _ => {}
        }
    }

    fn finding(
        &self,
        Finding {
            thread,
            start,
            end,
            state,
            diagnosis,
            ..
        }: &Finding,
    ) {
        let kind = &diagnosis.kind;
        let pid = self.pids.get(&thread.process).unwrap_or(&0);
        match state {
            FindingState::Open => {
                let chain: String = diagnosis
                    .chain
                    .iter()
                    .cloned()
                    .chain(diagnosis.next_lines())
                    .map(|line| format!("\n  {line}"))
                    .collect();
                log::warn!(
                    "{kind} in process {pid} ({}): {}{chain}",
                    diagnosis.certainty,
                    diagnosis.summary
                );
            }
            FindingState::Recovered => {
                log::warn!(
                    "Process {pid} has recovered, after {}.",
                    duration(end.saturating_sub(*start))
                );
            }
            FindingState::Unresolved => {}
        }
    }
}
