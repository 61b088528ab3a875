//! The symbols of a GPU code object, and their demangling.
#![no_main]

use anyhow::Context;
use gpu_trace_model::symbols::{Layout, Symbols, kernel_name};

libfuzzer_sys::fuzz_target!(|image: &[u8]| {
    let read = |at: u64, bytes: &mut [u8]| {
        let found = image
            .get(at as usize..)
            .and_then(|rest| rest.get(..bytes.len()));
        found
            .map(|found| bytes.copy_from_slice(found))
            .context("cut short")
    };
    for symbols in [Layout::File, Layout::Loaded]
        .into_iter()
        .filter_map(|layout| Symbols::read(layout, read).ok())
    {
        for symbol in symbols.kernels.values() {
            let _ = kernel_name(symbol);
        }
    }
});
