//! Asks HIP whether the program was ever given some memory. Its own staging buffers and pools of kernel arguments
//! change all the time, and no kernel of the program's has a way to them.

use crate::os;
use std::{
    cell::Cell,
    ffi::{CStr, c_void},
};

type AddressRange = unsafe extern "C" fn(*mut usize, *mut usize, usize) -> u32;

thread_local!(static IS_ASKING: Cell<bool> = const { Cell::new(false) });

/// This holds the function through which HIP is asked about an address.
#[derive(Clone, Copy)]
pub struct Hip(AddressRange);

impl Hip {
    /// Finds HIP, if it is HIP that has called the runtime on this thread.
    pub fn calling() -> Option<Self> {
        let own = os::library_of(Self::calling as *const () as usize)?.dli_fbase;
        let mut frames = [std::ptr::null_mut(); 24];
        // SAFETY: it is told how much room there is.
        let count = unsafe { libc::backtrace(frames.as_mut_ptr(), frames.len() as i32) } as usize;
        let mut libraries = frames[..count]
            .iter()
            .map(|&frame| os::library_of(frame as usize));
        let caller =
            libraries.find(|library| library.is_none_or(|library| library.dli_fbase != own))??;
        // SAFETY: the loader's own name for a library that is running, and so stays loaded. Nothing is loaded.
        unsafe {
            CStr::from_ptr(caller.dli_fname)
                .to_string_lossy()
                .contains("libamdhip64")
                .then_some(())?;
            let library = libc::dlopen(caller.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            let function = if library.is_null() {
                library
            } else {
                libc::dlsym(library, c"hipMemGetAddressRange".as_ptr())
            };
            std::mem::transmute::<*mut c_void, Option<AddressRange>>(function).map(Self)
        }
    }

    pub fn keeps_to_itself(self, address: usize) -> bool {
        const NOT_FOUND: u32 = 500;
        let mut base = 0;
        let mut bytes = 0;
        IS_ASKING.set(true);
        // SAFETY: the pointers are to locals, and the address is only looked up.
        let status = unsafe { self.0(&mut base, &mut bytes, address) };
        IS_ASKING.set(false);
        // For what only the runtime knows, it may answer with an object that spans all addresses.
        status == NOT_FOUND || status == 0 && bytes == usize::MAX
    }

    /// Whether this thread is inside [`Self::keeps_to_itself`].
    pub fn is_answering_us() -> bool {
        IS_ASKING.get()
    }
}
