//! Finds live processes and reads them from outside, without putting anything into them.

pub mod clock;
pub mod elf;
pub mod exit_status;
mod file_cache;
pub mod inspect;
pub mod kfd;
pub mod life;
pub mod outside;
pub mod perf_event;
pub mod rocm_paths;
pub mod select;
pub mod smi_relay;
pub mod yama;
