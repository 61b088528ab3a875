//! The kernel driver: amdkfd, and the little of amdgpu that compute needs.

mod abi;
mod buffers;
mod dmabuf;
mod drm;
mod events;
mod kfd;
mod process;
mod queues;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result};
use nix::errno::Errno;

use self::buffers::Vram;
use self::dmabuf::Exports;
pub use self::events::Events;
use self::process::Process;
use crate::engine::Activity;
use crate::fuse::{Ioctl, Node, Request};
use crate::gpu::{Gpu, now_ns};
use crate::host::process::status_field;
use crate::inject::Injector;
use crate::memory::Store;
use crate::options::Options;
use crate::truth::Truth;

/// libhsakmt 5 takes the low 32 bits of a doorbell's offset for its place in the page.
const REGISTER_PAGE_ALIGNMENT: u64 = 1 << 32;
/// A forked child can keep the nodes open, so a death is not always announced.
const SWEEP_INTERVAL_NS: u64 = 100_000_000;

/// What all processes share.
pub struct Machine<'a> {
    options: &'a Options,
    gpus: &'a [Gpu],
    /// Doorbell and register pages, mapped through `/dev/kfd`.
    registers: Rc<Store>,
    /// Buffers, mapped through the render nodes.
    memory: Rc<Store>,
    vram: Vram,
    exports: Exports,
    injector: Injector,
    truth: Truth,
}

impl Machine<'_> {
    fn gpu(&self, id: u32) -> Result<Gpu, Errno> {
        self.gpus.iter().copied().find(|gpu| gpu.id() == id).ok_or(Errno::EINVAL)
    }
}

pub struct Reply {
    call: Ioctl,
    result: i32,
}

impl Reply {
    fn new(call: Ioctl, result: Result<(), Errno>) -> Self {
        Self { call, result: result.map_or_else(|error| -(error as i32), |()| 0) }
    }

    fn send(self, node: &Node) -> io::Result<()> {
        node.reply_ioctl(&self.call, self.result)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Interface {
    Kfd,
    Render,
}

pub struct Driver<'a> {
    processes: BTreeMap<u32, Process>,
    machine: Machine<'a>,
    next_sweep_ns: u64,
    // Last, as freeing memory can need them.
    kfd: Node,
    render: Node,
}

impl<'a> Driver<'a> {
    pub fn new(options: &'a Options, gpus: &'a [Gpu], truth: Truth, kfd: Node, render: Node) -> Result<Self> {
        let map = |node: &Node, alignment| {
            let store = node.shared_file().and_then(|file| Store::map(&file, alignment));
            store.context("cannot map the GPUs' memory; is address space limited (ulimit -v)?")
        };
        let machine = Machine {
            options,
            gpus,
            registers: map(&kfd, REGISTER_PAGE_ALIGNMENT)?,
            memory: map(&render, 4096)?,
            vram: Vram::default(),
            exports: Exports::default(),
            injector: Injector(options.inject.clone()),
            truth,
        };
        Ok(Self { processes: BTreeMap::new(), machine, next_sweep_ns: 0, kfd, render })
    }

    /// These become readable when [`Driver::serve`] has work.
    pub fn nodes(&self) -> [&Node; 2] {
        [&self.kfd, &self.render]
    }

    /// Handles one request from each of [`Driver::nodes`] that is `ready`.
    pub fn serve(&mut self, ready: [bool; 2]) -> Result<()> {
        for (interface, _) in [Interface::Kfd, Interface::Render].into_iter().zip(ready).filter(|&(_, ready)| ready) {
            match self.node(interface).receive().context("cannot read from FUSE")? {
                Some(Request::Open { unique, tid }) => self.node(interface).reply_open(unique, pid_of(tid).into())?,
                Some(Request::Ioctl(call)) => self.ioctl(interface, call)?,
                Some(Request::Interrupt { unique }) if interface == Interface::Kfd => {
                    self.processes.values_mut().for_each(|process| process.interrupt(unique));
                }
                Some(Request::Release) => self.sweep(),
                Some(Request::Interrupt { .. }) | None => {}
            }
        }
        self.wake()
    }

    fn node(&mut self, interface: Interface) -> &mut Node {
        if interface == Interface::Kfd { &mut self.kfd } else { &mut self.render }
    }

    fn ioctl(&mut self, interface: Interface, mut call: Ioctl) -> Result<()> {
        let pid = match self.admit(interface, &call) {
            Ok(pid) => pid,
            Err(error) => return Ok(Reply::new(call, Err(error)).send(self.node(interface))?),
        };
        let (process, machine) = (self.processes.get_mut(&pid).expect("it was admitted"), &mut self.machine);
        let result = match (interface, call.command as u8) {
            (Interface::Kfd, abi::WAIT_EVENTS) => {
                return Ok(process.wait_events(call).map_or(Ok(()), |refusal| refusal.send(&self.kfd))?);
            }
            (Interface::Kfd, abi::EXPORT_DMABUF) => return dmabuf::export(process, machine, &self.kfd, call),
            (Interface::Kfd, number) => kfd::ioctl(process, machine, number, &mut call.argument),
            (Interface::Render, number) => drm::ioctl(process, machine, number, &mut call.argument),
        };
        Ok(Reply::new(call, result).send(self.node(interface))?)
    }

    /// Finds or makes the caller's entry in `processes`.
    fn admit(&mut self, interface: Interface, call: &Ioctl) -> Result<u32, Errno> {
        if (call.command >> 8) as u8 != if interface == Interface::Kfd { b'K' } else { b'd' } {
            return Err(Errno::ENOTTY);
        }
        let opener = call.handle as u32;
        let pid = match interface {
            _ if Path::new(&format!("/proc/{opener}/task/{}", call.tid)).exists() => opener,
            // As with the real driver, a forked child must open `/dev/kfd` for itself.
            Interface::Kfd => return Err(Errno::EBADF),
            Interface::Render => pid_of(call.tid),
        };
        // The pid may have a new owner, or a new program.
        if self.processes.get(&pid).is_some_and(|process| process.space.host.is_gone()) {
            self.sweep();
        }
        if let Entry::Vacant(entry) = self.processes.entry(pid) {
            entry.insert(Process::open(pid, call.tid).map_err(|error| {
                if error.kind() == io::ErrorKind::PermissionDenied {
                    eprintln!("gpu-sim: cannot reach the memory of process {pid}: {error}; run gpu-sim as root");
                }
                Errno::EPERM
            })?);
        }
        Ok(pid)
    }

    /// Forgets the processes that have exited, or called exec.
    fn sweep(&mut self) {
        self.next_sweep_ns = now_ns() + SWEEP_INTERVAL_NS;
        let is_gone = |_: &u32, process: &mut Process| process.space.host.is_gone();
        self.processes.extract_if(.., is_gone).for_each(|(_, mut process)| process.destroy_queues(&self.machine.truth));
    }

    /// Gives every queue one step.
    pub fn run_queues(&mut self) -> Result<Activity> {
        if now_ns() >= self.next_sweep_ns {
            self.sweep();
        }
        let mut activity = Activity::Off;
        for process in self.processes.values_mut() {
            activity = activity.max(process.run_queues(&mut self.machine)?);
        }
        self.wake()?;
        self.machine.truth.check()?;
        Ok(activity)
    }

    fn wake(&mut self) -> Result<()> {
        let (now, mut replies) = (now_ns(), Vec::new());
        self.processes.values_mut().for_each(|process| process.wake(now, &mut replies));
        Ok(replies.into_iter().try_for_each(|reply| reply.send(&self.kfd))?)
    }

    /// When the first wait times out.
    pub fn next_deadline_ns(&self) -> Option<u64> {
        self.processes.values().filter_map(Process::next_deadline_ns).min()
    }
}

impl Drop for Driver<'_> {
    fn drop(&mut self) {
        self.processes.values_mut().for_each(|process| process.destroy_queues(&self.machine.truth));
    }
}

/// FUSE names the calling thread. 0 if that is gone, or in a pid namespace above ours.
fn pid_of(tid: u32) -> u32 {
    status_field(tid, "Tgid").unwrap_or(0) as u32
}
