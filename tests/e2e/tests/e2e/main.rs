//! The end-to-end tests, a module per subject. `cargo xtask test` builds what they run.

mod harness;

fn main() -> std::process::ExitCode {
    let mut suite = gpu_trace_e2e::Suite::default();
    harness::add(&mut suite);
    suite.run()
}
