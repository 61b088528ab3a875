//! The recording: an SQLite file in AMD's rocpd schema. `docs/database.md` says what is where.

mod batch;
mod catalog;
mod counters;
pub mod extdata;
#[cfg(test)]
pub(crate) mod fixture;
mod header;
mod means;
mod metadata;
mod reader;
mod samples;
pub(crate) mod schema;
mod sql;
#[cfg(test)]
mod tests;
mod timeline;
mod writer;

pub use header::{Header, Node, Sources};
pub use means::Mean;
pub use metadata::{MAX_REMARKS, Metadata, note_failure};
pub use reader::{Reader, TableSet};
pub use sql::{span, text};
pub use writer::Writer;

/// The `category` of each kind of event. AMD's `rocpd summary` needs an underscore in each.
pub mod category {
    pub const DISPATCH: &str = "KERNEL_DISPATCH";
    pub const LAUNCH: &str = "GPU_TRACE_LAUNCH";
    pub const FINDING: &str = "GPU_TRACE_FINDING";
    pub const PC_SAMPLES: &str = "GPU_TRACE_PC_SAMPLES";
    pub const HSA_CORE: &str = "HSA_CORE_API";
    pub const HSA_AMD_EXT: &str = "HSA_AMD_EXT_API";
    pub const KFD_IOCTL: &str = "KFD_IOCTL";
}
