use std::{
    fs,
    os::{fd::AsRawFd, unix::net::UnixStream},
};

use nix::{
    sys::{
        signal::{Signal, kill},
        wait::{Id, WaitPidFlag, WaitStatus, waitid, waitpid},
    },
    unistd::{ForkResult, fork},
};

use super::*;

const LONG: Duration = Duration::from_secs(600);

/// A child that makes one system call, and exits with its `errno`. It has a handler for SIGUSR1.
struct Sleeper {
    pid: Pid,
    call: i64,
}

impl Sleeper {
    /// The pointers among the arguments must be valid for the call.
    fn new(call: i64, [a, b, c, d]: [usize; 4]) -> Self {
        extern "C" fn handler(_: i32) {}
        // SAFETY: the child makes only system calls.
        let ForkResult::Parent { child: pid } = unsafe { fork() }.unwrap() else {
            // SAFETY: the handler does nothing, and the call can harm only this child.
            unsafe {
                libc::signal(libc::SIGUSR1, handler as *const () as usize);
                libc::syscall(call, a, b, c, d, 0usize, 0usize);
                libc::_exit(Errno::last_raw())
            }
        };
        let sleeper = Self { pid, call };
        sleeper.wait_until_asleep();
        sleeper
    }

    fn in_sigtimedwait() -> Self {
        let no_signals = 0u64;
        let timeout = [LONG.as_secs(), 0];
        Self::new(
            libc::SYS_rt_sigtimedwait,
            [
                &raw const no_signals as usize,
                0,
                timeout.as_ptr() as usize,
                8,
            ],
        )
    }

    fn stop(&self, limit: Duration) -> Result<Stopped, StopError> {
        Stopped::new(self.pid.as_raw().cast_unsigned(), limit)
    }

    fn wait_for_state(&self, wanted: char) {
        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            let state = Process::new(self.pid.as_raw())
                .unwrap()
                .stat()
                .unwrap()
                .state;
            if state == wanted {
                return;
            }
            assert!(
                state != 'Z' && Instant::now() < deadline,
                "call {} left it in state {state}",
                self.call
            );
            thread::yield_now();
        }
    }

    fn wait_until_asleep(&self) {
        let start = format!("{} ", self.call);
        self.wait_for_state('S');
        while !fs::read_to_string(format!("/proc/{}/syscall", self.pid))
            .unwrap()
            .starts_with(&start)
        {
            self.wait_for_state('S');
        }
    }
}

impl Drop for Sleeper {
    fn drop(&mut self) {
        let _ = kill(self.pid, Signal::SIGKILL);
        let _ = waitpid(self.pid, None);
    }
}

#[test]
fn calls_that_a_stop_would_fail_go_on() {
    let (socket, _peer) = UnixStream::pair().unwrap();
    socket.set_read_timeout(Some(LONG)).unwrap();
    let socket = socket.as_raw_fd() as usize;
    // SAFETY: it takes no pointer.
    let epoll = unsafe { libc::epoll_create1(libc::EPOLL_CLOEXEC) } as usize;
    let room = [0u64; 8];
    let buffer = room.as_ptr() as usize;
    let vector = [buffer, 8];
    let sleepers = [
        Sleeper::in_sigtimedwait(),
        Sleeper::new(
            libc::SYS_epoll_wait,
            [epoll, buffer, 1, LONG.as_millis() as usize],
        ),
        Sleeper::new(libc::SYS_recvfrom, [socket, buffer, 8, 0]),
        Sleeper::new(libc::SYS_readv, [socket, vector.as_ptr() as usize, 1, 0]),
    ];
    for sleeper in sleepers {
        drop(sleeper.stop(LONG).unwrap());
        sleeper.wait_until_asleep();
    }
}

#[test]
fn a_signal_that_comes_meanwhile_still_interrupts_the_call() {
    let sleeper = Sleeper::in_sigtimedwait();
    let stopped = sleeper.stop(LONG).unwrap();
    kill(sleeper.pid, Signal::SIGUSR1).unwrap();
    drop(stopped);
    sleeper.wait_for_state('Z');
    let status = waitid(
        Id::Pid(sleeper.pid),
        WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT,
    );
    assert_eq!(status, Ok(WaitStatus::Exited(sleeper.pid, libc::EINTR)));
}

#[test]
fn a_stopped_process_stays_stopped() {
    let sleeper = Sleeper::in_sigtimedwait();
    kill(sleeper.pid, Signal::SIGSTOP).unwrap();
    sleeper.wait_for_state('T');
    assert_eq!(sleeper.stop(LONG).err(), Some(StopError::AlreadyStopped));
    sleeper.wait_for_state('T');
}

#[test]
fn a_caller_that_blocks_does_not_keep_the_thread_stopped() {
    let sleeper = Sleeper::in_sigtimedwait();
    let stopped = sleeper.stop(Duration::from_millis(1)).unwrap();
    sleeper.wait_until_asleep();
    assert_eq!(
        stopped.set_registers(stopped.registers),
        Err(StopError::Resumed)
    );
}
