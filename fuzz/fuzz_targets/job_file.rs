//! The file of `record -i`, as text, YAML or JSON.
#![no_main]

use gpu_trace_counters::{Filter, job};

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    let _ = job::read(gpu_trace_fuzz::file_of(text).path(), &Filter::default());
});
