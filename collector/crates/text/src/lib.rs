//! Numbers, names and tables as gpu-trace prints them.

#![forbid(unsafe_code)]

mod format;
mod names;
mod page;

pub use format::{bytes, count, counted, duration, percent};
pub use names::{fit, fit_kernel, printable, short_kernel};
pub use page::{Block, Layout, render, wrap};
