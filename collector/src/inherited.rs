//! What gpu-trace was started with, for a command to start with too.
//!
//! Before `main`, Rust ignores SIGPIPE and opens `/dev/null` in place of a closed standard stream. So the state is read
//! earlier still, by a constructor.

use std::{
    fs::{self, File},
    io,
    os::fd::{AsRawFd, RawFd},
    ptr,
    sync::LazyLock,
};

use nix::sys::signal::{SigSet, Signal};

const LAST_SIGNAL: i32 = 64;

struct Inherited {
    blocked: SigSet,
    ignored: Vec<i32>,
    /// Those that a program gets through `exec`.
    descriptors: Vec<RawFd>,
    closed_streams: Vec<RawFd>,
}

static INHERITED: LazyLock<Inherited> = LazyLock::new(Inherited::read);

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = read_before_main;

extern "C" fn read_before_main() {
    LazyLock::force(&INHERITED);
}

impl Inherited {
    fn read() -> Self {
        let entries = fs::read_dir("/proc/self/fd")
            .into_iter()
            .flatten()
            .flatten();
        let open = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        Self {
            blocked: SigSet::thread_get_mask().unwrap_or(SigSet::empty()),
            ignored: (1..=LAST_SIGNAL)
                .filter(|&signal| swap_action(signal, None).handler == libc::SIG_IGN)
                .collect(),
            descriptors: open
                .filter(|&descriptor| survives_exec(descriptor))
                .collect(),
            closed_streams: (0..=libc::STDERR_FILENO)
                .filter(|&stream| !survives_exec(stream))
                .collect(),
        }
    }
}

pub fn was_ignored(signal: Signal) -> bool {
    INHERITED.ignored.contains(&(signal as i32))
}

/// Puts the signals back as they were. It only makes system calls, so it is safe between `fork` and `exec`.
pub fn restore_signals() -> io::Result<()> {
    for signal in 1..=LAST_SIGNAL {
        let handler = if INHERITED.ignored.contains(&signal) {
            libc::SIG_IGN
        } else {
            libc::SIG_DFL
        };
        // Setting an action can discard a signal that is pending.
        if swap_action(signal, None).handler != handler {
            swap_action(
                signal,
                Some(&Action {
                    handler,
                    ..Action::default()
                }),
            );
        }
    }
    Ok(INHERITED.blocked.thread_set_mask()?)
}

/// Has `exec` close the standard streams that were closed. It only makes system calls.
pub fn restore_streams() {
    for &stream in &INHERITED.closed_streams {
        // SAFETY: it takes no pointer, and the descriptor stays open in this program.
        unsafe { libc::fcntl(stream, libc::F_SETFD, libc::FD_CLOEXEC) };
    }
}

/// Lets go of the inherited descriptors, but for `kept`. A pipe then ends when the command closes it.
pub fn release_descriptors(kept: &[RawFd]) -> io::Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    for descriptor in INHERITED
        .descriptors
        .iter()
        .filter(|descriptor| !kept.contains(descriptor))
    {
        // SAFETY: it takes no pointer, and the number stays open for whatever may refer to it.
        unsafe { libc::dup2(null.as_raw_fd(), *descriptor) };
    }
    Ok(())
}

/// While SIGCHLD is ignored, the kernel throws a child's exit status away.
pub fn keep_exit_statuses() {
    swap_action(libc::SIGCHLD, Some(&Action::default()));
}

fn survives_exec(descriptor: RawFd) -> bool {
    // SAFETY: it takes no pointer, and changes nothing.
    unsafe { libc::fcntl(descriptor, libc::F_GETFD) == 0 }
}

/// The kernel's `struct sigaction`. The default is `SIG_DFL`.
#[derive(Default)]
#[repr(C)]
struct Action {
    handler: libc::sighandler_t,
    flags: u64,
    restorer: usize,
    mask: u64,
}

const _: () = assert!(size_of::<Action>() == 32);

/// The C library's `sigaction` refuses the two signals that it uses itself, and `posix_spawn` leaves those ignored.
fn swap_action(signal: i32, new: Option<&Action>) -> Action {
    let mut old = Action::default();
    let new = new.map_or(ptr::null(), ptr::from_ref);
    // SAFETY: both point to the kernel's layout, and no caller gives a function as the handler.
    unsafe {
        libc::syscall(
            libc::SYS_rt_sigaction,
            signal,
            new,
            &raw mut old,
            size_of::<u64>(),
        )
    };
    old
}
