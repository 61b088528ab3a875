//! The libraries of the process, and what can be found in one without knowing how it was compiled.

use crate::os;
use std::{
    ffi::{CStr, CString, c_void},
    mem::transmute_copy,
    ops::{Range, RangeInclusive},
    ptr, slice,
    sync::atomic::{
        AtomicBool, AtomicUsize,
        Ordering::{Relaxed, Release},
    },
};
use zerocopy::FromBytes;

const MAX_LIBRARIES: usize = 1 << 14;

/// The start of the loader's `link_map`.
#[repr(C)]
#[derive(FromBytes, Clone, Copy, PartialEq)]
struct Entry {
    bias: usize,
    path: usize,
    dynamic: usize,
    next: usize,
}

const _: () = assert!(size_of::<Entry>() == 32);

/// This watches the loader's list without its lock, which a child that was forked just then would inherit.
#[derive(Default)]
pub struct Loader {
    last: Option<(usize, Entry)>,
}

impl Loader {
    /// The path of every library, or of none if the list ends as it did the last time.
    pub fn paths_if_changed(&mut self) -> Vec<CString> {
        let read = |address| {
            Some((
                address,
                Entry::read_from_bytes(&os::peek(address, size_of::<Entry>())).ok()?,
            ))
        };
        if self
            .last
            .is_some_and(|(address, _)| read(address) == self.last)
        {
            return Vec::new();
        }
        // SAFETY: nothing is loaded. The program's handle is its entry, the first.
        let first = unsafe { libc::dlopen(ptr::null(), libc::RTLD_LAZY) } as usize;
        let entries: Vec<_> = std::iter::successors(read(first), |(_, it)| read(it.next))
            .take(MAX_LIBRARIES)
            .collect();
        self.last = entries.last().copied();
        let path = |address| {
            Some(
                CStr::from_bytes_until_nul(&os::peek(address, 4096))
                    .ok()?
                    .to_owned(),
            )
        };
        entries
            .into_iter()
            .filter_map(|(_, entry)| path(entry.path))
            .collect()
    }
}

/// This is a library that is ready for use, and will never be unloaded.
pub struct Library(*mut c_void);

impl Library {
    /// Waits for any thread that is loading something.
    pub fn pin(path: &CStr) -> Option<Self> {
        // SAFETY: nothing is loaded.
        let handle = unsafe {
            libc::dlopen(
                path.as_ptr(),
                libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE,
            )
        };
        (!handle.is_null()).then_some(Self(handle))
    }

    pub fn address(&self, name: &CStr) -> Option<usize> {
        // SAFETY: the handle is never closed.
        Some(unsafe { super::interpose::real_dlsym()(self.0, name.as_ptr()) } as usize)
            .filter(|&address| address != 0)
    }

    /// Whether the function is its own, and not that of a library which it needs.
    pub fn defines(&self, name: &CStr) -> bool {
        self.address(name)
            .is_some_and(|address| self.code().any(|code| code.contains(&address)))
    }

    /// # Safety
    ///
    /// `F` is the function's type.
    pub unsafe fn function<F>(&self, name: &CStr) -> Option<F> {
        // SAFETY: the caller's promise.
        self.address(name)
            .map(|address| unsafe { transmute_copy(&address) })
    }

    /// Its segments, with the addresses that they have now.
    fn segments(&self) -> impl Iterator<Item = (&libc::Elf64_Phdr, Range<usize>)> {
        // SAFETY: a handle is an entry, and a library's first segment starts with its ELF header.
        let (bias, headers) = unsafe {
            let Entry { bias, dynamic, .. } = self.0.cast::<Entry>().read();
            let file = os::library_of(dynamic)
                .and_then(|it| it.dli_fbase.cast::<libc::Elf64_Ehdr>().as_ref());
            let headers = file.map(|file| {
                let first = ptr::from_ref(file)
                    .byte_add(file.e_phoff as usize)
                    .cast::<libc::Elf64_Phdr>();
                slice::from_raw_parts(first, file.e_phnum.into())
            });
            (bias, headers.unwrap_or_default())
        };
        headers.iter().map(move |header| {
            let start = bias + header.p_vaddr as usize;
            (header, start..start + header.p_memsz as usize)
        })
    }

    fn code(&self) -> impl Iterator<Item = Range<usize>> {
        self.segments()
            .filter(|(header, _)| header.p_flags & libc::PF_X != 0)
            .map(|(_, addresses)| addresses)
    }

    /// The words that stay writable.
    fn variables(&self) -> &'static [AtomicUsize] {
        // The variables end in zeros that are not in the file. `patchelf` adds writable segments behind them, as in
        // PyTorch's wheels.
        let has_variables = |header: &libc::Elf64_Phdr| {
            header.p_type == libc::PT_LOAD
                && header.p_flags & libc::PF_W != 0
                && header.p_memsz > header.p_filesz
        };
        let Some((_, data)) = self
            .segments()
            .filter(|(header, _)| has_variables(header))
            .last()
        else {
            return &[];
        };
        let start = self
            .segments()
            .find(|(header, _)| header.p_type == libc::PT_GNU_RELRO)
            .map_or(0, |(_, sealed)| sealed.end)
            .max(data.start)
            .next_multiple_of(8);
        // SAFETY: the segment stays mapped, and any bytes are atomics.
        unsafe {
            slice::from_raw_parts(
                start as *const AtomicUsize,
                data.end.saturating_sub(start) / 8,
            )
        }
    }

    /// Its variables from the one that an instruction near the start of `function` names. `opcode` is the bytes that
    /// come before the instruction's displacement, which ends it.
    pub fn variables_named_by(
        &self,
        function: &CStr,
        opcode: fn([u8; 3]) -> bool,
    ) -> Option<&'static [AtomicUsize]> {
        let start = self.address(function)?;
        let variables = self.variables();
        os::peek(start, 64)
            .array_windows::<7>()
            .zip(start + 7..)
            .find_map(|(&[a, b, c, ref displacement @ ..], end)| {
                let address = end.wrapping_add_signed(i32::from_le_bytes(*displacement) as isize);
                let offset = address
                    .checked_sub(variables.as_ptr() as usize)
                    .filter(|offset| offset % 8 == 0)?;
                variables
                    .get(offset / 8..)
                    .filter(|rest| opcode([a, b, c]) && !rest.is_empty())
            })
    }

    /// The entries of its dispatch table of such a `length`: a size in bytes, and then that many functions. HIP leaves
    /// a few of them null.
    pub fn dispatch_table(&self, length: RangeInclusive<usize>) -> Option<&'static [AtomicUsize]> {
        let code: Vec<_> = self.code().collect();
        // The slower test is for the hooks of another tool.
        let is_function = |slot: &AtomicUsize| {
            let address = slot.load(Relaxed);
            code.iter().any(|code| code.contains(&address)) || os::library_of(address).is_some()
        };
        let variables = self.variables();
        let is_table = |table: &&[AtomicUsize]| {
            table
                .iter()
                .filter(|slot| !is_function(slot))
                .nth(table.len() / 16)
                .is_none()
        };
        // The search starts at the end, as a table is filled in at run time, and megabytes of device code may come
        // before it.
        variables.iter().enumerate().rev().find_map(|(at, size)| {
            let size = size.load(Relaxed);
            let entries = (size / 8)
                .checked_sub(1)
                .filter(|entries| size % 8 == 0 && length.contains(entries))?;
            variables[at + 1..].get(..entries).filter(is_table)
        })
    }

    /// The entries of the dispatch table that lies directly behind `table`, if it has at least `length`.
    pub fn table_behind(
        &self,
        table: &[AtomicUsize],
        length: usize,
    ) -> Option<&'static [AtomicUsize]> {
        const MAX_BYTES: usize = 1024;
        let variables = self.variables();
        let offset = table.as_ptr_range().end.addr() - variables.as_ptr().addr();
        let (size, entries) = variables.get(offset / 8..)?.split_first()?;
        let is_size = (8 * (length + 1)..MAX_BYTES).contains(&size.load(Relaxed));
        let is_function = |slot: &AtomicUsize| os::library_of(slot.load(Relaxed)).is_some();
        entries
            .get(..length)
            .filter(|entries| is_size && entries.iter().all(is_function))
    }
}

/// An original is what one entry of a dispatch table held before the agent came.
pub struct Original {
    function: AtomicUsize,
    /// Another tool may have covered our hook, and call it. To hook that tool's function would make a loop.
    is_in_chain: AtomicBool,
}

impl Original {
    pub const fn new() -> Self {
        Self {
            function: AtomicUsize::new(0),
            is_in_chain: AtomicBool::new(false),
        }
    }

    pub fn get(&self) -> usize {
        self.function.load(Relaxed)
    }

    pub fn hook(&self, slot: &AtomicUsize, hook: usize) {
        let is_hooked =
            |function| function == hook || self.is_in_chain.load(Relaxed) && function != self.get();
        // Release: the library reads the slot plainly, which on x86 is enough for the hook to find the original.
        let _ = slot.fetch_update(Release, Relaxed, |function| {
            if function == 0 || is_hooked(function) {
                return None;
            }
            self.function.store(function, Relaxed);
            Some(hook)
        });
        self.is_in_chain.store(true, Relaxed);
    }

    pub fn unhook(&self, slot: &AtomicUsize, hook: usize) {
        self.is_in_chain.store(
            slot.compare_exchange(hook, self.get(), Relaxed, Relaxed)
                .is_err(),
            Relaxed,
        );
    }
}
