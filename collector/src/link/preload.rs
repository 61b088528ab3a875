//! Gets the agent into a command and all that it starts, and takes each agent's call.
//!
//! The library and the socket are files, named in variables, so they outlast `exec` and closed descriptors.

use std::{
    env,
    ffi::OsString,
    fs::{self, File, Permissions},
    io::{self, IoSliceMut},
    os::{
        fd::{AsRawFd, FromRawFd, RawFd},
        unix::fs::PermissionsExt,
    },
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use gpu_trace_common::link::{GREETING, SOCKET_VARIABLE};
use nix::sys::{
    socket::{ControlMessageOwned, MsgFlags, recvmsg},
    statvfs::{FsFlags, statvfs},
};
use procfs::process::Process;
use tempfile::TempDir;
use tokio::{
    io::Interest,
    net::{UnixListener, UnixStream},
    task::JoinSet,
    time::timeout,
};

const LIBRARY: &[u8] = include_bytes!(env!("AGENT_LIBRARY"));
const LIBRARY_NAME: &str = "libgpu-trace-agent.so";
const SOCKET_NAME: &str = "socket";
const TOOLS_VARIABLE: &str = "HSA_TOOLS_LIB";

pub struct Preload {
    listener: UnixListener,
    greetings: JoinSet<Option<Arrival>>,
    folder: TempDir,
    /// The user that the command starts as.
    user: u32,
}

/// An agent that has called. Its program waits until this is dropped.
pub struct Arrival {
    pub pid: u32,
    /// Or why the agent cannot trace its process.
    pub memory: Result<File, String>,
    _connection: UnixStream,
}

impl Preload {
    pub fn new(user: u32) -> Result<Self> {
        // The program may be in another folder, and the runtime splits its list of tools at spaces.
        let places = ["/tmp".into(), env::temp_dir(), "/dev/shm".into(), "/var/tmp".into()];
        let usable = |place: &&PathBuf| place.is_absolute() && !place.to_string_lossy().contains(' ');
        let mut tries = places.iter().filter(usable).map(|place| Self::in_folder(place, user));
        let first = tries.next().expect("/tmp is always tried");
        first
            .or_else(|error| tries.find(Result::is_ok).unwrap_or(Err(error)))
            .context("cannot put the agent in /tmp; set TMPDIR to a folder that programs can run from")
    }

    fn in_folder(place: &Path, user: u32) -> Result<Self> {
        ensure!(!statvfs(place)?.flags().contains(FsFlags::ST_NOEXEC), "it is mounted noexec");
        let folder = TempDir::with_prefix_in("gpu-trace-", place)?;
        let (library, socket) = (folder.path().join(LIBRARY_NAME), folder.path().join(SOCKET_NAME));
        fs::write(&library, LIBRARY)?;
        let listener = UnixListener::bind(&socket)?;
        // The command may change its user, so `accept` decides who is heard.
        for (path, mode) in [(&*library, 0o555), (&*socket, 0o666), (folder.path(), 0o711)] {
            fs::set_permissions(path, Permissions::from_mode(mode))?;
        }
        Ok(Self { listener, greetings: JoinSet::new(), folder, user })
    }

    pub fn variables(&self) -> [(&'static str, OsString); 3] {
        let others = env::var(TOOLS_VARIABLE).unwrap_or_default();
        // An outer gpu-trace's agent would call our socket too.
        let others = others.split(' ').filter(|tool| !tool.is_empty() && !tool.ends_with(LIBRARY_NAME));
        // Loaded first, the agent is nearest to the device, and sees what other tools do to a queue.
        let mut tools = self.folder.path().join(LIBRARY_NAME).into_os_string();
        others.flat_map(|tool| [" ", tool]).for_each(|text| tools.push(text));
        [
            (TOOLS_VARIABLE, tools),
            // Or the runtime ignores that list in a program that links AMD's profiler, as PyTorch does.
            ("HSA_TOOLS_ROCPROFILER_V1_TOOLS", "1".into()),
            (SOCKET_VARIABLE, self.folder.path().join(SOCKET_NAME).into()),
        ]
    }

    /// Loses nothing if cancelled.
    pub async fn accept(&mut self) -> Arrival {
        loop {
            tokio::select! {
                accepted = self.listener.accept() => match accepted {
                    Ok((connection, _)) => _ = self.greetings.spawn(greeting(connection, self.user)),
                    // Out of descriptors, most likely.
                    Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
                },
                Some(greeted) = self.greetings.join_next() => if let Ok(Some(arrival)) = greeted {
                    return arrival;
                },
            }
        }
    }
}

async fn greeting(connection: UnixStream, user: u32) -> Option<Arrival> {
    let peer = connection.peer_cred().ok()?;
    let pid = peer.pid().filter(|&pid| pid > 0 && (peer.uid() == user || is_our_descendant(pid)))?;
    let message = connection.async_io(Interest::READABLE, || receive(connection.as_raw_fd()));
    let (text, file) = timeout(Duration::from_secs(60), message).await.ok()?.ok()?;
    let memory = file.filter(|_| text == GREETING).ok_or_else(|| String::from_utf8_lossy(&text).into_owned());
    (!text.is_empty()).then_some(Arrival { pid: pid as u32, memory, _connection: connection })
}

fn is_our_descendant(pid: i32) -> bool {
    let parent = |&pid: &i32| Some(Process::new(pid).ok()?.status().ok()?.ppid);
    std::iter::successors(Some(pid), parent).take(1024).any(|ancestor| ancestor as u32 == std::process::id())
}

fn receive(socket: RawFd) -> io::Result<(Vec<u8>, Option<File>)> {
    // With room for all that one message can carry, no descriptor arrives unnoticed.
    let (mut text, mut control) = (vec![0; 512], nix::cmsg_space!([RawFd; 253]));
    let mut buffers = [IoSliceMut::new(&mut text)];
    let message = recvmsg::<()>(socket, &mut buffers, Some(&mut control), MsgFlags::MSG_CMSG_CLOEXEC)?;
    let mut files = Vec::new();
    for control in message.cmsgs()? {
        if let ControlMessageOwned::ScmRights(descriptors) = control {
            // SAFETY: the kernel has just made these for us.
            files.extend(descriptors.into_iter().map(|descriptor| unsafe { File::from_raw_fd(descriptor) }));
        }
    }
    let length = message.bytes;
    text.truncate(length);
    Ok((text, files.pop()))
}
