//! Shared memory without passthrough, which needs `CAP_SYS_ADMIN` and Linux 6.9.
//!
//! The simulator then maps its own node, and so shares the page cache with its clients. It cannot serve its own page
//! faults, nor the write-back that its exit waits for. So a process that maps nothing holds `/dev/fuse`, serves the
//! file's contents, and passes the driver's requests on through a socket.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, IoSlice, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use anyhow::Result;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};
use zerocopy::IntoBytes;

use super::wire::*;
use super::{Channel, MAX_MESSAGE, parse};
use crate::host::process::fork;

/// Hands `kernel` to a new process, and returns the channel that takes its place.
pub fn start(kernel: Channel, contents: &File) -> Result<Channel> {
    let (near, far) = socketpair(
        AddressFamily::Unix,
        SockType::SeqPacket,
        None,
        SockFlag::SOCK_CLOEXEC,
    )?;
    let near = Channel(near.into());
    let far = Channel(far.into());
    let simulator_pid = std::process::id();
    if fork("sim-relay")?.is_some() {
        return Ok(near);
    }
    drop(near);
    // It ends with an error when the simulator has gone. Its own exit then fails all that is still waiting.
    let _ = Relay {
        kernel,
        simulator: far,
        simulator_pid,
        contents,
        backlog: VecDeque::new(),
    }
    .run();
    std::process::exit(0)
}

struct Relay<'a> {
    kernel: Channel,
    simulator: Channel,
    simulator_pid: u32,
    contents: &'a File,
    /// Requests that the socket had no room for. Waiting for room could deadlock with the simulator's page fault.
    backlog: VecDeque<Vec<u8>>,
}

impl Relay<'_> {
    fn run(&mut self) -> io::Result<()> {
        self.kernel.stop_blocking()?;
        self.simulator.stop_blocking()?;
        let mut buffer = vec![0; MAX_MESSAGE];
        loop {
            let room = if self.backlog.is_empty() {
                PollFlags::empty()
            } else {
                PollFlags::POLLOUT
            };
            let kernel = PollFd::new(self.kernel.0.as_fd(), PollFlags::POLLIN);
            poll(
                &mut [
                    kernel,
                    PollFd::new(self.simulator.0.as_fd(), PollFlags::POLLIN | room),
                ],
                PollTimeout::NONE,
            )?;

            match unless_blocked((&self.simulator.0).read(&mut buffer))? {
                Some(0) => return Ok(()),
                Some(length) => self.kernel.send(&[IoSlice::new(&buffer[..length])])?,
                None => {}
            }
            if let Some((header, body)) = self.kernel.receive(&mut buffer)? {
                self.serve(&header, body)?;
            }
            while let Some(request) = self.backlog.front()
                && unless_blocked((&self.simulator.0).write(request))?.is_some()
            {
                self.backlog.pop_front();
            }
        }
    }

    fn serve(&mut self, header: &InHeader, body: &[u8]) -> io::Result<()> {
        match header.opcode {
            OPEN if header.tid == self.simulator_pid => {
                self.kernel.reply_open(header.unique, 0, None)
            }
            OPEN | IOCTL | INTERRUPT | RELEASE => {
                self.backlog.push_back([header.as_bytes(), body].concat());
                Ok(())
            }
            READ => {
                let (read, _) = parse::<TransferIn>(body)?;
                let mut data = vec![0; read.size as usize];
                let length = self.contents.read_at(&mut data, read.offset)?;
                self.kernel.reply(header.unique, &[], &data[..length])
            }
            WRITE => {
                let (write, data) = parse::<TransferIn>(body)?;
                self.contents.write_all_at(data, write.offset)?;
                self.kernel
                    .reply(header.unique, [write.size, 0].as_bytes(), &[])
            }
            FALLOCATE => {
                let (hole, _) = parse::<FallocateIn>(body)?;
                let mode = FallocateFlags::from_bits_truncate(hole.mode);
                match fallocate(self.contents, mode, hole.offset as i64, hole.length as i64) {
                    Ok(()) => self.kernel.reply(header.unique, &[], &[]),
                    Err(error) => self.kernel.refuse(header.unique, error),
                }
            }
            _ => self.kernel.answer_as_plain_file(header),
        }
    }
}

fn unless_blocked(result: io::Result<usize>) -> io::Result<Option<usize>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some),
    }
}
