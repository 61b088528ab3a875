//! PC sampling: what the collector asks for, and what the agent reports.

use crate::layouts;

layouts! {
    pub struct Settings: 8 {
        /// 0 if no samples are wanted.
        pub interval: u64,
    }
}
