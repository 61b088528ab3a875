//! Whether a process still runs the program that it ran before.

use procfs::process::Process;

/// What tells one program from the next under the same pid.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Life {
    /// With the address of its stack, which `exec` moves. 0 if that is hidden from us.
    Running(u64),
    Over,
}

/// It cannot block. A process lives on after its main thread, for as long as it has others.
pub fn life_of(process: &Process) -> Life {
    let stat = process
        .stat()
        .ok()
        .filter(|stat| !matches!(stat.state, 'Z' | 'X') || stat.num_threads > 1);
    stat.map_or(Life::Over, |stat| Life::Running(stat.startstack))
}
