//! The driver's stream of events (`kfd_smi_events.c`). Each listener has a socket, where the real driver has a file of
//! its own kind: it takes a mask, can be polled, and fails with `EAGAIN` while it is empty.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;

use anyhow::Result;
use nix::errno::Errno;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::abi::{SmiEvents, with};
use super::process::Process;
use super::{Machine, Reply};
use crate::fuse::{Ioctl, Node};
use crate::gpu::{Gpu, now_ns};
use crate::host::caller::Caller;
use crate::host::process::is_administrator;
use crate::inject::Paging;

pub const VM_FAULT: u8 = 1;
pub const PRE_RESET: u8 = 3;
pub const POST_RESET: u8 = 4;
const MIGRATION_START: u8 = 5;
const MIGRATION_END: u8 = 6;
const PAGE_FAULT_START: u8 = 7;
const PAGE_FAULT_END: u8 = 8;
pub const EVICTION: u8 = 9;
pub const RESTORE: u8 = 10;
const UNMAPPING: u8 = 11;
const ALL_PROCESSES: u8 = 64;

/// The range that injected paging names, in pages.
const FIRST_PAGE: u64 = 0x7_f000_0000;
const PAGES: u64 = 0x200;

#[derive(Default)]
pub struct Listeners(Vec<Listener>);

struct Listener {
    socket: UnixStream,
    gpu: Gpu,
    pid: u32,
    is_administrator: bool,
    mask: u64,
}

impl Listeners {
    /// Tells of a write to a range in host memory that the GPU had not mapped, or of that range's unmapping.
    pub fn send_paging(&mut self, gpu: Gpu, pid: u32, paging: Paging) {
        let id = gpu.id();
        let fault = |event, letter| (event, format!("({id:x}) {letter}"));
        let events = match paging {
            Paging::Fault => vec![fault(PAGE_FAULT_START, 'W'), fault(PAGE_FAULT_END, 'U')],
            Paging::Migration => vec![
                fault(PAGE_FAULT_START, 'W'),
                (MIGRATION_START, format!("({PAGES:x}) 0->{id:x} 0:{id:x} 1")),
                (MIGRATION_END, format!("({PAGES:x}) 0->{id:x} 1 0")),
                fault(PAGE_FAULT_END, 'M'),
            ],
            Paging::Unmapping => vec![(UNMAPPING, format!("({PAGES:x}) {id:x} 0"))],
        };
        for (event, rest) in events {
            self.send(
                gpu,
                Some(pid),
                event,
                &format!("{} -{pid} @{FIRST_PAGE:x}{rest}", now_ns()),
            );
        }
    }

    /// An event `about` one process is for that process, and for administrators who asked for all.
    pub fn send(&mut self, gpu: Gpu, about: Option<u32>, event: u8, details: &str) {
        self.0.retain_mut(Listener::read_mask);
        for listener in self.0.iter().filter(|listener| listener.gpu == gpu) {
            let wants = |event: u8| listener.mask >> (event - 1) & 1 != 0;
            let hears_all = listener.is_administrator && wants(ALL_PROCESSES);
            if wants(event) && (hears_all || about.is_none_or(|pid| pid == listener.pid)) {
                // The driver, too, drops what there is no room for.
                let _ = (&listener.socket).write(format!("{event:x} {details}\n").as_bytes());
            }
        }
    }
}

impl Listener {
    /// Takes the last mask that was written. Returns false if the listener has gone.
    fn read_mask(&mut self) -> bool {
        let mut mask = [0; 8];
        loop {
            match self.socket.read_exact(&mut mask) {
                Ok(()) => self.mask = u64::from_ne_bytes(mask),
                Err(error) => return error.kind() == ErrorKind::WouldBlock,
            }
        }
    }
}

/// Handles SMI_EVENTS, reply included. The caller is made to create a pair of sockets, and to give one up.
pub fn listen(process: &Process, machine: &mut Machine, kfd: &Node, mut call: Ioctl) -> Result<()> {
    let tid = call.tid;
    let address = call.argument_address;
    let prepared = with(&mut call.argument, |args: &mut SmiEvents| {
        Ok((machine.gpu(args.gpu_id)?, Caller::seize(tid)?))
    });
    Reply::new(call, prepared.as_ref().map(drop).map_err(|&error| error)).send(kfd)?;
    let Ok((gpu, caller)) = prepared else {
        return Ok(());
    };
    caller.finish(|thread| {
        // The argument has just the room for two descriptors.
        let kind = libc::SOCK_STREAM | libc::SOCK_NONBLOCK;
        thread.call(
            libc::SYS_socketpair,
            [libc::AF_UNIX as u64, kind as u64, 0, address],
        )?;
        let ours = process.copy_in::<i32>(address, 1)?[0];
        let owner = Pid::from_raw(process.pid as i32).ok_or(Errno::ESRCH)?;
        let socket = pidfd_open(owner, PidfdFlags::empty())
            .and_then(|fd| pidfd_getfd(fd, ours, PidfdGetfdFlags::empty()));
        thread.call(libc::SYS_close, [ours as u64, 0, 0, 0])?;
        let socket = socket
            .map_err(|error| Errno::from_raw(error.raw_os_error()))?
            .into();
        machine.smi.0.retain_mut(Listener::read_mask);
        machine.smi.0.push(Listener {
            socket,
            gpu,
            pid: process.inner_pid,
            is_administrator: is_administrator(tid),
            mask: 0,
        });
        process.copy_out(address, &[gpu.id()])
    });
    Ok(())
}
