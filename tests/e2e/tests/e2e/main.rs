//! The end-to-end tests, a module per subject. `cargo xtask test` builds what they run.

mod always_on;
mod application_sites;
mod applications;
mod attach;
mod attach_container;
mod copies;
mod counters;
mod crash;
mod doorbell;
mod doorbell_safety;
mod driver;
mod dump;
mod dump_cases;
mod dump_chains;
mod dump_driver;
mod dump_jobs;
mod dump_targets;
mod faults_hosts;
mod faults_measuring;
mod faults_storage;
mod faults_trust;
mod gpu_check;
mod gpus;
mod harness;
mod install;
mod isa;
mod life;
mod newer_rocm;
mod node;
mod occupancy;
mod omissions;
mod other_hosts;
mod other_tools;
mod pauses;
mod probes;
mod rccl;
mod rccl_trace;
mod record;
mod record_calls;
mod record_files;
mod record_manners;
mod record_metrics;
mod record_signals;
mod replay;
mod replay_safety;
mod results;
mod rocprofv3;
mod roofline;
mod rotation;
mod sampling;
mod sampling_replay;
mod shared_gpu;
mod sim;
mod sim_faults;
mod sim_profile;
mod sim_protocol;
mod sim_runtime;
mod stacks;
mod stall;
mod suspects;
mod thread_trace;
mod timeline;
mod undisturbed;
mod waits;
mod watch;
mod watch_metrics;
mod waves;
mod waves_safety;

/// What `cargo xtask test --quick` runs end to end, and what runs on AMD's own build.
const MAIN_PATHS: &[&str] = &[
    "attach::an_unprepared_process_is_timed_again_and_again",
    "counters::three_groups_gfx942",
    "crash::a_store_to_freed_memory_names_its_launch_and_its_block",
    "doorbell::the_agent_keeps_the_interposers_fault_from_the_device",
    "doorbell_safety::each_of_32_producers_keeps_its_packets",
    "dump::the_page_leads_with_the_answer_and_a_saved_dump_gives_the_same",
    "life::nothing_is_lost_at_SIGKILL",
    "node::a_program_that_already_runs_is_recorded",
    "record::graph_batch_255",
    "record::threads_launch_8_500",
    "record_files::placeholders_are_filled_in",
    "record_signals::a_signal_to_the_group_arrives_once_in_the_same-group",
    "replay::graph_are_replayed",
    "replay_safety::mailbox_memory_runs_once",
    "results::diff::a_change_is_told_from_noise",
    "results::export::csv_has_rocprofv3s_files_and_columns",
    "sampling::host_traps_find_the_loop",
    "shared_gpu::ranks_with_a_collector_each_take_turns",
    "stacks::each_site_is_counted_exactly",
    "stall::kernel_not_finishing_with_agent",
    "timeline::work_is_tied_to_its_call_and_stream",
    "watch::each_incident_is_told_once_by_default",
];

fn main() -> std::process::ExitCode {
    let mut suite = gpu_trace_e2e::Suite::default();
    // These are the longest, so they start first.
    applications::add(&mut suite);
    rccl::add(&mut suite);
    always_on::add(&mut suite);
    attach::add(&mut suite);
    attach_container::add(&mut suite);
    counters::add(&mut suite);
    crash::add(&mut suite);
    doorbell::add(&mut suite);
    doorbell_safety::add(&mut suite);
    driver::add(&mut suite);
    dump::add(&mut suite);
    dump_cases::add(&mut suite);
    dump_targets::add(&mut suite);
    dump_jobs::add(&mut suite);
    dump_driver::add(&mut suite);
    dump_chains::add(&mut suite);
    faults_hosts::add(&mut suite);
    faults_measuring::add(&mut suite);
    faults_storage::add(&mut suite);
    faults_trust::add(&mut suite);
    gpu_check::add(&mut suite);
    gpus::add(&mut suite);
    harness::add(&mut suite);
    install::add(&mut suite);
    isa::add(&mut suite);
    life::add(&mut suite);
    newer_rocm::add(&mut suite);
    node::add(&mut suite);
    omissions::add(&mut suite);
    other_tools::add(&mut suite);
    other_hosts::add(&mut suite);
    probes::add(&mut suite);
    rccl_trace::add(&mut suite);
    record::add(&mut suite);
    record_calls::add(&mut suite);
    record_files::add(&mut suite);
    record_manners::add(&mut suite);
    record_metrics::add(&mut suite);
    record_signals::add(&mut suite);
    replay::add(&mut suite);
    replay_safety::add(&mut suite);
    rocprofv3::add(&mut suite);
    occupancy::add(&mut suite);
    roofline::add(&mut suite);
    rotation::add(&mut suite);
    thread_trace::add(&mut suite);
    results::add(&mut suite);
    sampling::add(&mut suite);
    sampling_replay::add(&mut suite);
    shared_gpu::add(&mut suite);
    sim::add(&mut suite);
    sim_faults::add(&mut suite);
    sim_profile::add(&mut suite);
    sim_protocol::add(&mut suite);
    sim_runtime::add(&mut suite);
    stacks::add(&mut suite);
    stall::add(&mut suite);
    suspects::add(&mut suite);
    timeline::add(&mut suite);
    copies::add(&mut suite);
    pauses::add(&mut suite);
    undisturbed::add(&mut suite);
    waits::add(&mut suite);
    watch::add(&mut suite);
    watch_metrics::add(&mut suite);
    waves::add(&mut suite);
    waves_safety::add(&mut suite);
    harness::add_last(&mut suite);
    suite.mark_main_paths(MAIN_PATHS);
    suite.run()
}
