//! A client's own memory.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

/// Bound to one program image: after an exec or an exit it reaches nothing, whoever has the pid then.
pub struct HostMemory(File);

impl HostMemory {
    pub fn open(pid: u32) -> io::Result<Self> {
        File::options()
            .read(true)
            .write(true)
            .open(format!("/proc/{pid}/mem"))
            .map(Self)
    }

    pub fn read(&self, address: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.0.read_exact_at(bytes, address)
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all_at(bytes, address)
    }

    /// An unmapped address is an error while the image lives, and the end of the file afterwards.
    pub fn is_gone(&self) -> bool {
        matches!(self.0.read_at(&mut [0], 0), Ok(0))
    }
}
