//! The container that a process runs in.

use std::fmt;

use serde::{Deserialize, Serialize};

const SHORT_ID: usize = 12;

/// Identifies a container as its engine does.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Container {
    pub id: String,
    pub name: Option<String>,
}

impl fmt::Display for Container {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let short = if is_hash(&self.id) {
            &self.id[..SHORT_ID]
        } else {
            &self.id
        };
        formatter.write_str(self.name.as_deref().unwrap_or(short))
    }
}

/// Whether this is an id of the kind that engines make up.
pub fn is_hash(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
