//! How much of a file system a recording may take. The job's own files matter more than its trace.
//!
//! A recording leaves a margin free, and also as much as it takes itself. The latter scales with the disk, and lets a
//! small recording go on where a fixed share of a huge, nearly full file system would stop it.

use std::path::{Path, PathBuf};

use nix::sys::statvfs::statvfs;

use crate::output::folder_of;

/// Where less than four times this is free at the start, the margin is a quarter of that.
const MARGIN_BYTES: u64 = 1_000_000_000;
/// The free space is measured again whenever this part of the margin may have been written.
const STEPS_IN_MARGIN: u64 = 16;

pub struct Room {
    folder: PathBuf,
    margin: u64,
}

impl Room {
    pub fn beside(file: &Path) -> Self {
        Self {
            folder: folder_of(file).to_owned(),
            margin: margin(free_bytes(folder_of(file))),
        }
    }

    /// How much may be written between two measurements.
    pub fn step(&self) -> u64 {
        self.margin / STEPS_IN_MARGIN
    }

    pub fn free_bytes(&self) -> u64 {
        free_bytes(&self.folder)
    }

    /// What must stay free beside a file of this size.
    pub fn spared_bytes(&self, file_bytes: u64) -> u64 {
        self.margin.max(file_bytes)
    }
}

fn margin(free_bytes: u64) -> u64 {
    MARGIN_BYTES.min(free_bytes / 4)
}

/// A file system that gives no size, as ramfs does, sets no limit.
fn free_bytes(folder: &Path) -> u64 {
    match statvfs(folder) {
        Ok(disk) if disk.blocks() > 0 => {
            disk.blocks_available().saturating_mul(disk.fragment_size())
        }
        _ => u64::MAX,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_spared_follows_the_disk_and_the_recording() {
        const GB: u64 = 1_000_000_000;
        for (free, file, spared) in [
            (GB, 0, GB / 4),
            (500 * GB, 0, GB),
            (500 * GB, 40 * GB, 40 * GB),
        ] {
            assert_eq!(
                Room {
                    folder: PathBuf::new(),
                    margin: margin(free)
                }
                .spared_bytes(file),
                spared
            );
        }
    }

    #[test]
    fn a_file_system_without_a_size_sets_no_limit() {
        assert_eq!(
            Room::beside(Path::new("/proc/trace.db")).free_bytes(),
            u64::MAX
        );
    }
}
