//! A finding in the form that a recording stores.

use gpu_trace_model::{evidence::Dump, row::Diagnosis};

use crate::{Certainty, Finding};

impl Finding {
    /// `pid` is the process that the finding is stored under.
    pub fn for_recording(&self, pid: u32, evidence: Option<&Dump>) -> Diagnosis {
        let lines = self.chain.iter().flat_map(|link| {
            let indent = "  ".repeat(link.depth);
            let details = link
                .details
                .iter()
                .map(|detail| format!("{indent}    {detail}"))
                .collect::<Vec<_>>();
            std::iter::once(format!("{indent}{}", link.text)).chain(details)
        });
        Diagnosis {
            kind: self.kind.name().into(),
            certainty: if self.certainty == Certainty::Proven {
                "proven"
            } else {
                "suspected"
            }
            .into(),
            alternatives: self
                .alternatives
                .iter()
                .map(|kind| kind.name().into())
                .collect(),
            pids: self.pids.clone(),
            kernels: self.kernels.clone(),
            // Whoever shows it names the process.
            summary: self
                .summary
                .trim_start_matches(&format!("pid {pid}: "))
                .into(),
            chain: lines.collect(),
            next_steps: self.next_steps.clone(),
            evidence: evidence.cloned().map(Into::into),
            over_advance: None,
        }
    }
}
