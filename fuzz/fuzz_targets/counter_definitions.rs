//! A file of extra counters, and the formulas in it.
#![no_main]

use gpu_trace_counters::Library;

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    let mut library = Library::default();
    if library
        .add_extra(gpu_trace_fuzz::file_of(text).path())
        .is_ok()
    {
        // A target without built-in counters has only the file's.
        let definitions = library.definitions("gfx1");
        for counter in definitions
            .names()
            .filter_map(|name| definitions.find(name).ok()?)
        {
            let _ = counter.evaluate(|_| None, &Default::default());
        }
    }
});
