//! The sparse file behind a device node, as the simulator maps it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::ptr::{self, NonNull};
use std::rc::Rc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, fence};

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap, munmap};

use crate::gpu::Gpu;

pub const STORE_BYTES: u64 = 1 << 43;
const PAGE: u64 = 4096;

pub struct Store {
    base: NonNull<u8>,
    alignment: u64,
    /// The start and end of each live extent.
    used: RefCell<BTreeMap<u64, u64>>,
    /// Where the search for room starts. It moves on, so that a stale mapping in a client meets no new buffer soon.
    cursor: Cell<u64>,
}

impl Store {
    pub fn sparse_file(name: &str) -> io::Result<File> {
        let file = File::from(memfd_create(name, MFdFlags::MFD_CLOEXEC)?);
        file.set_len(STORE_BYTES)?;
        Ok(file)
    }

    /// Maps `file`, which has [`STORE_BYTES`]. Extents start at multiples of `alignment`, and never at 0.
    pub fn map(file: &File, alignment: u64) -> io::Result<Rc<Self>> {
        const LENGTH: NonZeroUsize = NonZeroUsize::new(STORE_BYTES as usize).unwrap();
        let protection = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        let flags = MapFlags::MAP_SHARED;
        // SAFETY: a new mapping at an address of the kernel's choice aliases nothing.
        let base = unsafe {
            mmap(
                None,
                LENGTH,
                protection,
                flags | MapFlags::MAP_NORESERVE,
                file,
                0,
            )
        }?;
        // SAFETY: this is the mapping just made, and the advice changes no contents.
        unsafe { madvise(base, LENGTH.get(), MmapAdvise::MADV_DONTDUMP) }?;
        Ok(Rc::new(Self {
            base: base.cast(),
            alignment,
            used: RefCell::default(),
            cursor: Cell::new(alignment),
        }))
    }

    /// Zeroed room for `size` bytes.
    pub fn allocate(self: &Rc<Self>, size: u64) -> Option<Rc<Extent>> {
        let size = size
            .checked_next_multiple_of(PAGE)
            .filter(|size| (1..STORE_BYTES).contains(size))?;
        let start = self
            .gap(self.cursor.get(), size)
            .or_else(|| self.gap(self.alignment, size))?;
        self.used.borrow_mut().insert(start, start + size);
        self.cursor
            .set((start + size).next_multiple_of(self.alignment));
        Some(Rc::new(Extent {
            store: Rc::clone(self),
            start,
            size,
            device: Cell::default(),
            metadata: RefCell::default(),
        }))
    }

    /// The first gap from `start` on, which must not lie inside an extent.
    fn gap(&self, mut start: u64, size: u64) -> Option<u64> {
        for (&next, &end) in self.used.borrow().range(start..) {
            if start + size <= next {
                break;
            }
            start = end.next_multiple_of(self.alignment);
        }
        (start + size <= STORE_BYTES).then_some(start)
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        // SAFETY: every extent holds the store, so none is left to use the mapping.
        let _ = unsafe { munmap(self.base.cast(), STORE_BYTES as usize) };
    }
}

/// Part of a store. Clients use it at the same time, so no reference to its bytes is ever made, and an aligned word
/// moves in one piece. Loads acquire and stores release: their partners are the runtime's own
/// stores and loads of packet headers, queue indices, doorbells and signals.
pub struct Extent {
    store: Rc<Store>,
    start: u64,
    size: u64,
    /// The GPU whose memory it is, unless it is the host's.
    pub device: Cell<Option<Gpu>>,
    /// What those who share it have noted on it.
    pub metadata: RefCell<Vec<u8>>,
}

impl Extent {
    /// The offset at which a client maps it.
    pub fn file_offset(&self) -> u64 {
        self.start
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    fn pointer(&self, offset: u64, length: usize) -> *mut u8 {
        assert!(
            offset <= self.size && length as u64 <= self.size - offset,
            "access beyond an extent"
        );
        self.store
            .base
            .as_ptr()
            .wrapping_add((self.start + offset) as usize)
    }

    pub fn read(&self, offset: u64, bytes: &mut [u8]) {
        let from = self.pointer(offset, bytes.len());
        // SAFETY: `pointer` checked the range, and the match the alignment.
        unsafe {
            match (bytes.len(), from.addr() % 8) {
                (8, 0) => bytes
                    .copy_from_slice(&AtomicU64::from_ptr(from.cast()).load(Acquire).to_ne_bytes()),
                (4, 0 | 4) => bytes
                    .copy_from_slice(&AtomicU32::from_ptr(from.cast()).load(Acquire).to_ne_bytes()),
                (2, 0) => bytes
                    .copy_from_slice(&AtomicU16::from_ptr(from.cast()).load(Acquire).to_ne_bytes()),
                (length, _) => ptr::copy_nonoverlapping(from, bytes.as_mut_ptr(), length),
            }
        }
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) {
        let to = self.pointer(offset, bytes.len());
        // SAFETY: `pointer` checked the range, and the match the alignment.
        unsafe {
            match (bytes.as_array(), bytes.as_array(), to.addr() % 8) {
                (Some(&word), _, 0) => {
                    AtomicU64::from_ptr(to.cast()).store(u64::from_ne_bytes(word), Release)
                }
                (_, Some(&word), 0 | 4) => {
                    AtomicU32::from_ptr(to.cast()).store(u32::from_ne_bytes(word), Release)
                }
                _ => {
                    fence(Release);
                    ptr::copy_nonoverlapping(bytes.as_ptr(), to, bytes.len());
                }
            }
        }
    }

    /// Changes a word atomically and returns its old value, or `None` if it is not an aligned 4 or 8 bytes.
    pub fn update(&self, offset: u64, size: usize, change: &dyn Fn(u64) -> u64) -> Option<u64> {
        let at = self.pointer(offset, size);
        // SAFETY: `pointer` checked the range, and the match the alignment.
        unsafe {
            match (size, at.addr() % 8) {
                (8, 0) => Some(AtomicU64::from_ptr(at.cast()).update(AcqRel, Acquire, change)),
                (4, 0 | 4) => {
                    let change = |old: u32| change(old.into()) as u32;
                    Some(
                        AtomicU32::from_ptr(at.cast())
                            .update(AcqRel, Acquire, change)
                            .into(),
                    )
                }
                _ => None,
            }
        }
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        let start = NonNull::new(self.pointer(0, 0)).expect("a mapping is not at 0");
        // SAFETY: the pages are this extent's alone, and nothing refers to them.
        let zeroed = unsafe { madvise(start.cast(), self.size as usize, MmapAdvise::MADV_REMOVE) };
        if zeroed.is_ok() {
            self.store.used.borrow_mut().remove(&self.start);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freed_room_comes_back_zeroed_once_the_rest_is_used() {
        let quarter = STORE_BYTES / 4;
        let store = Store::map(&Store::sparse_file("test").unwrap(), quarter).unwrap();
        let [first, second, third] = [(); 3].map(|()| store.allocate(1).unwrap());
        assert_eq!(
            [&first, &second, &third].map(|extent| extent.file_offset() / quarter),
            [1, 2, 3]
        );
        assert!(store.allocate(1).is_none());

        second.write(8, &[7; 8]);
        drop(second);
        let again = store.allocate(PAGE).unwrap();
        let mut bytes = [1; 8];
        again.read(8, &mut bytes);
        assert_eq!((again.file_offset() / quarter, bytes), (2, [0; 8]));
    }
}
