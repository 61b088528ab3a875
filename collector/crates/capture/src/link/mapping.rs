//! Maps an agent's memory, in such a way that its process cannot make us fault.

use std::{fs::File, num::NonZeroUsize, ptr::NonNull, sync::atomic::AtomicU64};

use anyhow::{Result, ensure};
use gpu_trace_common::link::{Link, WORDS};
use nix::{
    fcntl::{FcntlArg, SealFlag, fcntl},
    sys::{
        mman::{MapFlags, ProtFlags, mmap, munmap},
        statfs::{TMPFS_MAGIC, fstatfs},
    },
};

type Words = [AtomicU64; WORDS];
const BYTES: NonZeroUsize = NonZeroUsize::new(size_of::<Words>()).unwrap();

/// A mapping holds an agent's shared memory in our address space, until it is dropped.
pub struct Mapping(NonNull<Words>);

// SAFETY: it owns its mapping, which holds only atomics.
unsafe impl Send for Mapping {}

impl Mapping {
    pub fn new(file: &File) -> Result<Self> {
        let seals = SealFlag::from_bits_retain(fcntl(file, FcntlArg::F_GET_SEALS).unwrap_or(0));
        // Huge pages can be sealed too, and can run out.
        let is_safe = seals.contains(SealFlag::F_SEAL_SHRINK)
            && fstatfs(file)?.filesystem_type() == TMPFS_MAGIC;
        ensure!(
            is_safe && file.metadata()?.len() == BYTES.get() as u64,
            super::OTHER_VERSION
        );
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: a new mapping, at an address of the kernel's choice.
        Ok(Self(
            unsafe { mmap(None, BYTES, access, MapFlags::MAP_SHARED, file, 0) }?.cast(),
        ))
    }

    pub fn link(&self) -> Link<'_> {
        // SAFETY: the file cannot shrink, and whatever another process writes there is a valid atomic.
        Link::new(unsafe { self.0.as_ref() })
    }

    pub fn wake_agent(&self) {
        // SAFETY: the kernel uses the address only to find who sleeps on it.
        unsafe {
            libc::syscall(
                libc::SYS_futex,
                self.link().request.as_ptr(),
                libc::FUTEX_WAKE,
                1,
            )
        };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: every reference into it has borrowed `self`.
        let _ = unsafe { munmap(self.0.cast(), BYTES.get()) };
    }
}
