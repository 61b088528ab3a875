//! The kernel log: a plain file of records in the form that `/dev/kmsg` gives them.

use std::fs::File;
use std::io::{self, Write};

use crate::gpu::Gpu;
use crate::host::namespace::KERNEL_LOG;
use crate::host::scheduler_clock;

pub const ERROR: u8 = 3;
pub const WARNING: u8 = 4;
pub const INFO: u8 = 6;

pub struct KernelLog {
    file: File,
    records: u64,
}

impl KernelLog {
    pub fn create() -> io::Result<Self> {
        Ok(Self {
            file: File::options()
                .append(true)
                .create_new(true)
                .open(KERNEL_LOG)?,
            records: 0,
        })
    }

    pub fn print(&mut self, level: u8, text: &str) -> io::Result<()> {
        let sequence = self.records;
        let time = scheduler_clock::now()?;
        self.records += 1;
        self.file
            .write_all(format!("{level},{sequence},{},-;{text}\n", time.as_micros()).as_bytes())
    }

    /// A message about a device names it, in the text and again in continuation lines.
    pub fn print_for(&mut self, gpu: Gpu, level: u8, text: &str) -> io::Result<()> {
        let device = format!("0000:{:02x}:00.0", gpu.pci_bus());
        self.print(
            level,
            &format!("amdgpu {device}: amdgpu: {text}\n SUBSYSTEM=pci\n DEVICE=+pci:{device}"),
        )
    }
}
