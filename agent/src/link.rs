//! The agent's end of the link: see [`gpu_trace_common::link`].

use gpu_trace_common::{
    link::{GREETING, Link as Memory, RECORD, RECORD_WAITS, SOCKET_VARIABLE, TracedQueue, WORDS},
    record::Record,
};
use nix::{
    fcntl::{FcntlArg, SealFlag, fcntl},
    sys::{
        memfd::{MFdFlags, memfd_create},
        mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap},
        socket::{ControlMessage, MsgFlags, sendmsg},
    },
};
use std::{
    env,
    fs::File,
    io::{self, ErrorKind, IoSlice, Read},
    num::NonZeroUsize,
    os::{
        fd::{AsRawFd, RawFd},
        unix::{fs::MetadataExt, net::UnixStream},
    },
    sync::atomic::{
        AtomicU64,
        Ordering::{Acquire, Relaxed},
    },
    time::Duration,
};

/// How long start-up waits for the collector to put its probes in place.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Link {
    memory: Memory<'static>,
    file: File,
    inode: u64,
}

impl Link {
    pub fn connect() -> io::Result<Self> {
        const BYTES: NonZeroUsize = NonZeroUsize::new(size_of::<[AtomicU64; WORDS]>()).unwrap();
        let file = File::from(memfd_create(c"gpu-trace", MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?);
        file.set_len(BYTES.get() as u64)?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL))?;
        let mut socket = send(GREETING, &[file.as_raw_fd()])?;

        // SAFETY: a new mapping of a file that cannot shrink. It is never unmapped, and any bytes are atomics.
        let memory = unsafe {
            let address =
                mmap(None, BYTES, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE, MapFlags::MAP_SHARED, &file, 0)?;
            madvise(address, BYTES.get(), MmapAdvise::MADV_DONTFORK)?;
            address.cast().as_ref()
        };
        let link = Self { memory: Memory::new(memory), inode: file.metadata()?.ino(), file };

        // A collector that is merely slow will still find the memory, even if this process is gone by then.
        let slow = socket.read_to_end(&mut Vec::new()).is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        if slow || link.wishes(RECORD) { Ok(link) } else { Err(ErrorKind::ConnectionRefused.into()) }
    }

    /// Returns false if the ring is full.
    pub fn send(&self, record: &impl Record, tail: &[u8]) -> bool {
        self.memory.ring.push(record, tail)
    }

    /// Fills in an entry of the table of queues. Its reader copes with one that is half written.
    pub fn list_queue(&self, entry: usize, TracedQueue { address, indices }: TracedQueue) {
        self.memory.queues[entry][1].store(indices, Relaxed);
        self.memory.queues[entry][0].store(address, Relaxed);
    }

    pub fn wants_waits(&self) -> bool {
        self.wishes(RECORD_WAITS)
    }

    fn wishes(&self, wish: u64) -> bool {
        // Acquire: pairs with the collector's store, which follows its taking of the lock.
        self.memory.wishes.load(Acquire) & wish != 0
    }

    /// Whether the collector has been here, and has stopped or died.
    pub fn is_abandoned(&self) -> bool {
        let mut lock = libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
        self.wishes(RECORD)
            && fcntl(&self.file, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok()
            && lock.l_type == libc::F_UNLCK as _
            // The program may have closed the descriptor, and opened something else in its place.
            && self.file.metadata().is_ok_and(|metadata| metadata.ino() == self.inode)
    }
}

/// Tells the collector why this process goes without an agent.
pub fn decline(reason: &str) -> io::Result<()> {
    send(reason.as_bytes(), &[]).map(drop)
}

fn send(message: &[u8], files: &[RawFd]) -> io::Result<UnixStream> {
    let socket = UnixStream::connect(env::var_os(SOCKET_VARIABLE).ok_or(ErrorKind::NotFound)?)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    let rights = [ControlMessage::ScmRights(files)];
    sendmsg::<()>(socket.as_raw_fd(), &[IoSlice::new(message)], &rights, MsgFlags::MSG_NOSIGNAL, None)?;
    Ok(socket)
}
