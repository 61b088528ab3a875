//! The end-to-end tests, a module per subject. `cargo xtask test` builds what they run.

mod harness;
mod install;
mod isa;
mod sim;
mod sim_faults;
mod sim_protocol;
mod sim_runtime;

fn main() -> std::process::ExitCode {
    let mut suite = gpu_trace_e2e::Suite::default();
    harness::add(&mut suite);
    install::add(&mut suite);
    isa::add(&mut suite);
    sim::add(&mut suite);
    sim_faults::add(&mut suite);
    sim_protocol::add(&mut suite);
    sim_runtime::add(&mut suite);
    suite.run()
}
