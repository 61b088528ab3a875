//! Finds where a descriptor leads, and who could read from there.

use std::{
    fs,
    os::unix::fs::{FileTypeExt, MetadataExt},
};

use gpu_trace_model::waits::Sink;
use procfs::process::{FDPermissions, FDTarget, Process, all_processes};

use crate::outside::ProcessHandle;

pub fn sink(target: &ProcessHandle, descriptor: u32) -> Sink {
    let writer = target.pid();
    let Ok(file) = fs::metadata(format!("/proc/{writer}/fd/{descriptor}")) else {
        return Sink::File;
    };
    let kind = file.file_type();
    if kind.is_fifo() {
        let all = all_processes().into_iter().flatten().flatten();
        let readers = all.filter(|process| reads_pipe(process, file.ino()));
        let pids = readers.map(|process| process.pid.cast_unsigned());
        Sink::Pipe {
            reader: pids.min_by_key(|&pid| pid == writer),
        }
    } else if kind.is_socket() {
        Sink::Socket
    } else if kind.is_char_device() {
        Sink::Terminal
    } else {
        Sink::File
    }
}

fn reads_pipe(process: &Process, inode: u64) -> bool {
    let mut descriptors = process.fd().into_iter().flatten().flatten();
    descriptors
        .any(|it| it.target == FDTarget::Pipe(inode) && it.mode().contains(FDPermissions::READ))
}
