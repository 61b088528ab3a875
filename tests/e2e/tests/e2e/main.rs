//! The end-to-end tests, a module per subject. `cargo xtask test` builds what they run.

mod attach;
mod attach_container;
mod counters;
mod doorbell;
mod doorbell_safety;
mod dump;
mod dump_cases;
mod dump_stage;
mod faults_hosts;
mod faults_storage;
mod faults_trust;
mod harness;
mod install;
mod isa;
mod life;
mod node;
mod record;
mod record_calls;
mod record_manners;
mod replay;
mod results;
mod sampling;
mod sampling_replay;
mod sim;
mod sim_faults;
mod sim_profile;
mod sim_protocol;
mod sim_runtime;
mod stall;
mod timeline;
mod watch;
mod watch_metrics;

fn main() -> std::process::ExitCode {
    let mut suite = gpu_trace_e2e::Suite::default();
    attach::add(&mut suite);
    attach_container::add(&mut suite);
    counters::add(&mut suite);
    doorbell::add(&mut suite);
    doorbell_safety::add(&mut suite);
    dump::add(&mut suite);
    dump_cases::add(&mut suite);
    faults_hosts::add(&mut suite);
    faults_storage::add(&mut suite);
    faults_trust::add(&mut suite);
    harness::add(&mut suite);
    install::add(&mut suite);
    isa::add(&mut suite);
    life::add(&mut suite);
    node::add(&mut suite);
    record::add(&mut suite);
    record_calls::add(&mut suite);
    record_manners::add(&mut suite);
    results::add(&mut suite);
<<<<<<< HEAD
    sampling::add(&mut suite);
    sampling_replay::add(&mut suite);
=======
    replay::add(&mut suite);
>>>>>>> e1c77d1 (Test replay, and leave kernels on CU-masked queues alone)
    sim::add(&mut suite);
    sim_faults::add(&mut suite);
    sim_profile::add(&mut suite);
    sim_protocol::add(&mut suite);
    sim_runtime::add(&mut suite);
    stall::add(&mut suite);
    timeline::add(&mut suite);
    watch::add(&mut suite);
    watch_metrics::add(&mut suite);
    suite.run()
}
