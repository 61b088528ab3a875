//! Copies, allocations, HIP calls and markers: what the collector asks for, and what the agent reports.

use crate::layouts;

layouts! {
    pub struct Settings: 8 {
        /// A bit for each kind of record that is wanted.
        pub wanted: u64,
    }
}
