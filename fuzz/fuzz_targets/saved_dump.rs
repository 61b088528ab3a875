//! A saved dump, through the diagnosis to its page and its JSON.
#![no_main]

use gpu_trace_diagnose::{Page, Rules, diagnose};
use gpu_trace_model::evidence::Dump;

libfuzzer_sys::fuzz_target!(|json: &[u8]| {
    if let Ok(dump) = Dump::parse(json) {
        let verdict = diagnose(&[dump], &Rules::default());
        verdict.render(Page {
            width: 80,
            verbose: true,
        });
        serde_json::to_vec(&verdict).unwrap();
    }
});
