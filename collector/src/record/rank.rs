//! The rank that a launcher has given to gpu-trace itself.

use std::{collections::HashMap, env, path::Path};

use anyhow::Result;
use gpu_trace_model::row::RANK_VARIABLES;
use gpu_trace_rocpd::Reader;

#[derive(Clone, Copy)]
pub struct Rank {
    variable: &'static str,
    pub number: u32,
}

/// Whose a finished recording is, as a rank sees it.
#[derive(Clone, Copy, PartialEq)]
pub enum Author {
    AnotherRank,
    /// It has no process to tell by.
    Unknown,
    /// This rank, or no rank. So it is from an earlier run, or no recording at all.
    EarlierRun,
}

impl Rank {
    pub fn find() -> Option<Self> {
        let read = |variable| {
            Some(Self {
                variable,
                number: env::var(variable).ok()?.parse().ok()?,
            })
        };
        RANK_VARIABLES.into_iter().find_map(read)
    }

    pub fn author_of(self, recording: &Path) -> Author {
        let Ok(ranks) = self.ranks_in(recording) else {
            return Author::EarlierRun;
        };
        if ranks.is_empty() {
            Author::Unknown
        } else if ranks
            .iter()
            .all(|rank| rank.is_some_and(|number| number != self.number))
        {
            Author::AnotherRank
        } else {
            Author::EarlierRun
        }
    }

    /// The value of our variable in each process.
    fn ranks_in(self, recording: &Path) -> Result<Vec<Option<u32>>> {
        let mut ranks = Vec::new();
        for set in Reader::open(recording)?.sets() {
            set.for_each("SELECT environment FROM rocpd_info_process{set}", |row| {
                let variables: HashMap<String, String> =
                    serde_json::from_str(&row.get::<_, String>(0)?)?;
                ranks.push(
                    variables
                        .get(self.variable)
                        .and_then(|value| value.parse().ok()),
                );
                Ok(())
            })?;
        }
        Ok(ranks)
    }
}
