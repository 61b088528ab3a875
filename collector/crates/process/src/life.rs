//! Whether a process still runs the program that it ran before.

use procfs::process::Process;

/// This tells one program from the next under the same pid.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Life {
    /// It runs, with its stack at this address, which `exec` moves. The address is 0 if it is
    /// hidden from us.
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
