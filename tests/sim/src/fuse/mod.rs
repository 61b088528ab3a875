//! A device node as a FUSE filesystem whose root is one regular file. Its ioctls are real system calls, which a
//! tracer sees, and mapping it shares memory with the simulator.

mod relay;
mod wire;

use std::fs::File;
use std::io::{self, IoSlice, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::unistd::{getegid, geteuid};
use zerocopy::{FromBytes, IntoBytes};

use self::wire::*;
use crate::memory::{STORE_BYTES, Store};

const MAX_TRANSFER: usize = 64 << 10;
const MAX_MESSAGE: usize = MAX_TRANSFER + 4096;

nix::ioctl_write_ptr!(open_backing, 229, 1, BackingMap);

/// What the driver must hear of. Everything else is answered here.
pub enum Request {
    Open {
        unique: u64,
        tid: u32,
    },
    Ioctl(Ioctl),
    /// The thread that waits for the reply to `unique` has a signal.
    Interrupt {
        unique: u64,
    },
    /// The last user of an open file has gone.
    Release,
}

pub struct Ioctl {
    pub unique: u64,
    pub tid: u32,
    /// What [`Node::reply_open`] gave this open file.
    pub handle: u64,
    pub command: u32,
    /// The argument structure, which goes back to the caller with the reply.
    pub argument: Vec<u8>,
    pub argument_address: u64,
    out_size: usize,
}

pub struct Node {
    path: PathBuf,
    channel: Channel,
    contents: File,
    /// The kernel's name for `contents`, if clients map that directly ("passthrough").
    backing_id: Option<u32>,
    buffer: Vec<u8>,
}

impl Node {
    /// Mounts a node on the file at `path`. Without passthrough this forks, so there must be no other thread.
    pub fn mount(path: &Path) -> Result<Self> {
        let device = File::options().read(true).write(true).open("/dev/fuse").context(
            "cannot open /dev/fuse; run as root, or give this user access to it (in a container: --device /dev/fuse)",
        )?;
        let fd = device.as_raw_fd();
        let uid = geteuid();
        let gid = getegid();
        let options = format!("fd={fd},rootmode=100000,user_id={uid},group_id={gid},allow_other");
        mount(
            Some("gpu-sim"),
            path,
            Some("fuse"),
            MsFlags::MS_NOSUID | MsFlags::MS_NODEV,
            Some(options.as_str()),
        )
        .with_context(|| format!("cannot mount FUSE on {}; try as root", path.display()))?;

        let mut channel = Channel(device);
        let mut buffer = vec![0; MAX_MESSAGE];
        channel.handshake(&mut buffer)?;
        let contents = Store::sparse_file("gpu-sim")?;
        // SAFETY: the kernel only reads the structure, which outlives the call.
        let backing_id = unsafe {
            open_backing(
                fd,
                &BackingMap {
                    fd: contents.as_raw_fd(),
                    ..Default::default()
                },
            )
        };
        let backing_id = backing_id.ok().map(|id| id as u32);
        if backing_id.is_none() {
            channel = relay::start(channel, &contents)?;
        }
        channel.stop_blocking()?;
        Ok(Self {
            path: path.into(),
            channel,
            contents,
            backing_id,
            buffer,
        })
    }

    /// The file to map in order to share memory with the clients that map this node.
    pub fn shared_file(&self) -> io::Result<File> {
        if self.backing_id.is_some() {
            return self.contents.try_clone();
        }
        // Until the kernel has asked, it takes the file for empty, and for root's, whom a user namespace does not know.
        self.path.metadata()?;
        File::options().read(true).write(true).open(&self.path)
    }

    /// The next request, if one is waiting.
    pub fn receive(&mut self) -> io::Result<Option<Request>> {
        while let Some((header, body)) = self.channel.receive(&mut self.buffer)? {
            let unique = header.unique;
            let tid = header.tid;
            return Ok(Some(match header.opcode {
                OPEN => Request::Open { unique, tid },
                INTERRUPT => Request::Interrupt {
                    unique: parse(body)?.0,
                },
                IOCTL => {
                    let (call, input) = parse::<IoctlIn>(body)?;
                    let mut argument = input.to_vec();
                    let out_size = call.out_size as usize;
                    argument.resize(input.len().max(out_size), 0);
                    let IoctlIn {
                        handle,
                        command,
                        argument: argument_address,
                        ..
                    } = call;
                    Request::Ioctl(Ioctl {
                        unique,
                        tid,
                        handle,
                        command,
                        argument,
                        argument_address,
                        out_size,
                    })
                }
                RELEASE => {
                    self.channel.reply(unique, &[], &[])?;
                    Request::Release
                }
                _ => {
                    self.channel.answer_as_plain_file(&header)?;
                    continue;
                }
            }));
        }
        Ok(None)
    }

    pub fn reply_open(&self, unique: u64, handle: u64) -> io::Result<()> {
        self.channel.reply_open(unique, handle, self.backing_id)
    }

    /// `result` is what the system call returns: 0, or a negated error number.
    pub fn reply_ioctl(&self, call: &Ioctl, result: i32) -> io::Result<()> {
        let out = IoctlOut {
            result,
            ..Default::default()
        };
        self.channel
            .reply(call.unique, out.as_bytes(), &call.argument[..call.out_size])
    }
}

impl AsFd for Node {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.0.as_fd()
    }
}

fn parse<T: FromBytes>(bytes: &[u8]) -> io::Result<(T, &[u8])> {
    T::read_from_prefix(bytes).map_err(|_| io::Error::other("a FUSE message is too short"))
}

/// Carries whole FUSE messages: `/dev/fuse`, or a socket to the relay.
struct Channel(File);

impl Channel {
    fn handshake(&self, buffer: &mut [u8]) -> Result<()> {
        let (header, _) = self.receive(buffer)?.context("FUSE sent no greeting")?;
        ensure!(
            header.opcode == INIT,
            "FUSE began with request {}, not INIT",
            header.opcode
        );
        let init = InitOut {
            major: 7,
            minor: 40,
            flags: INIT_EXT | INIT_BIG_WRITES,
            flags2: INIT2_PASSTHROUGH,
            max_write: MAX_TRANSFER as u32,
            max_stack_depth: 1,
            ..Default::default()
        };
        Ok(self.reply(header.unique, init.as_bytes(), &[])?)
    }

    /// A request that `poll` announced is withdrawn if its thread is killed, so a read must not wait.
    fn stop_blocking(&self) -> io::Result<()> {
        Ok(rustix::io::ioctl_fionbio(&self.0, true)?)
    }

    fn receive<'a>(&self, buffer: &'a mut [u8]) -> io::Result<Option<(InHeader, &'a [u8])>> {
        match (&self.0).read(buffer) {
            Ok(length) => parse(&buffer[..length]).map(Some),
            Err(error)
                if matches!(
                    error.raw_os_error(),
                    Some(libc::EAGAIN | libc::EINTR | libc::ENOENT)
                ) =>
            {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    fn send(&self, parts: &[IoSlice]) -> io::Result<()> {
        loop {
            match (&self.0).write_vectored(parts) {
                // The request was withdrawn.
                Err(error) if error.raw_os_error() == Some(libc::ENOENT) => return Ok(()),
                // Only the socket to the relay can fill up, and the relay never stops reading it.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => std::thread::yield_now(),
                result => return result.map(drop),
            }
        }
    }

    fn reply(&self, unique: u64, fixed: &[u8], data: &[u8]) -> io::Result<()> {
        let length = (size_of::<OutHeader>() + fixed.len() + data.len()) as u32;
        self.send(
            &[
                OutHeader {
                    length,
                    error: 0,
                    unique,
                }
                .as_bytes(),
                fixed,
                data,
            ]
            .map(IoSlice::new),
        )
    }

    fn refuse(&self, unique: u64, error: Errno) -> io::Result<()> {
        let header = OutHeader {
            length: size_of::<OutHeader>() as u32,
            error: -(error as i32),
            unique,
        };
        self.send(&[IoSlice::new(header.as_bytes())])
    }

    fn reply_open(&self, unique: u64, handle: u64, backing_id: Option<u32>) -> io::Result<()> {
        let flags = OPEN_NO_FLUSH
            | if backing_id.is_some() {
                OPEN_PASSTHROUGH
            } else {
                OPEN_KEEP_CACHE
            };
        self.reply(
            unique,
            OpenOut {
                handle,
                flags,
                backing_id: backing_id.unwrap_or(0),
            }
            .as_bytes(),
            &[],
        )
    }

    fn answer_as_plain_file(&self, request: &InHeader) -> io::Result<()> {
        match request.opcode {
            GETATTR | SETATTR => {
                let attributes = AttrOut {
                    valid_seconds: u32::MAX.into(),
                    inode: 1,
                    size: STORE_BYTES,
                    mode: libc::S_IFREG | 0o666,
                    links: 1,
                    uid: geteuid().as_raw(),
                    gid: getegid().as_raw(),
                    ..Default::default()
                };
                self.reply(request.unique, attributes.as_bytes(), &[])
            }
            STATFS => self.reply(request.unique, &[0; 80], &[]),
            FORGET | BATCH_FORGET => Ok(()),
            _ => self.refuse(request.unique, Errno::ENOSYS),
        }
    }
}
