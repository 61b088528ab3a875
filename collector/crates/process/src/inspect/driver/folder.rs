//! The folder that the driver keeps in sysfs for each process.
//!
//! A container may have a view of sysfs of its own, or none. So each read goes through a `viewer`, and falls back to ours.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::MetadataExt,
    path::Path,
};

use gpu_trace_common::sysfs::DRIVER_PROCESSES;
use procfs::process::MemoryMap;

use crate::outside::{Memory, ProcessHandle, is_driver};

const MAX_ENTRIES: usize = 4096;
/// `KFD_QUEUE_TYPE_COMPUTE`, as a queue's `type` gives it.
const COMPUTE: u64 = 0;
/// Linux's `PROC_PID_INIT_INO`.
const HOST_PID_NAMESPACE: u64 = 0xefff_fffc;

/// A folder is what the driver says of one process.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Folder {
    /// The pid by which the driver and the kernel log know the process.
    pub host_pid: u32,
}

/// An outline is what both a process and its folder show, and so ties the two together.
#[derive(Clone, Default)]
struct Outline {
    /// The bytes of each compute queue's ring, in ascending order.
    rings: Vec<u64>,
    /// The GPUs on which it has had queues. A process may show none.
    gpu_ids: BTreeSet<u32>,
}

impl Folder {
    pub fn all(viewer: &ProcessHandle) -> impl Iterator<Item = Self> {
        numbered(viewer, DRIVER_PROCESSES).map(|host_pid| Self { host_pid })
    }

    /// Finds the folder of a process whose compute queues have rings of these sizes in bytes. Inside a container that
    /// takes a search, as nothing there tells a process's pid on the host.
    pub fn of(target: &ProcessHandle, memory: &Memory, mut rings: Vec<u64>) -> Option<Self> {
        let namesake = Self {
            host_pid: target.pid(),
        };
        if fs::metadata("/proc/self/ns/pid").is_ok_and(|it| it.ino() == HOST_PID_NAMESPACE) {
            return Some(namesake);
        }
        rings.sort_unstable();
        let gpu_ids = memory.maps().iter().filter_map(doorbell_gpu_id).collect();
        let listed = Self::all(target).map(|folder| (folder, folder.outline(target)));
        Outline { rings, gpu_ids }.pick(namesake, listed)
    }

    /// The GPUs on which the process has queues.
    pub fn gpu_ids(self, viewer: &ProcessHandle) -> BTreeSet<u32> {
        self.queue_ids(viewer)
            .filter_map(|id| self.number(viewer, &format!("queues/{id}/gpuid")))
            .filter_map(|gpu_id| gpu_id.try_into().ok())
            .collect()
    }

    /// One of the process's numbers for a GPU. It has some for each GPU that it may use, even if we may not.
    pub fn statistic(self, viewer: &ProcessHandle, gpu_id: u32, name: &str) -> Option<u64> {
        self.number(viewer, &format!("stats_{gpu_id}/{name}"))
    }

    fn outline(self, viewer: &ProcessHandle) -> Outline {
        let number = |id, name| self.number(viewer, &format!("queues/{id}/{name}"));
        let mut rings: Vec<_> = self
            .queue_ids(viewer)
            .filter(|&id| number(id, "type") == Some(COMPUTE))
            .filter_map(|id| number(id, "size"))
            .collect();
        rings.sort_unstable();
        Outline {
            rings,
            gpu_ids: self.gpu_ids(viewer),
        }
    }

    fn queue_ids(self, viewer: &ProcessHandle) -> impl Iterator<Item = u32> {
        numbered(
            viewer,
            &format!("{DRIVER_PROCESSES}/{}/queues", self.host_pid),
        )
    }

    pub(super) fn number(self, viewer: &ProcessHandle, name: &str) -> Option<u64> {
        let path = format!("{DRIVER_PROCESSES}/{}/{name}", self.host_pid);
        let file = viewer
            .open_system_file(Path::new(&path))
            .or_else(|_| File::open(&path))
            .ok()?;
        io::read_to_string(file.take(64)).ok()?.trim().parse().ok()
    }
}

impl Outline {
    /// Picks the folder with the process's own pid, unless that is on other GPUs, or else the only one that is alike.
    fn pick(
        &self,
        namesake: Folder,
        listed: impl Iterator<Item = (Folder, Self)>,
    ) -> Option<Folder> {
        let mut alike = Vec::new();
        for (folder, outline) in listed {
            if !self.gpu_ids.is_empty() && !outline.gpu_ids.is_subset(&self.gpu_ids) {
                continue;
            }
            if folder == namesake && outline.rings.is_empty() == self.rings.is_empty() {
                return Some(folder);
            }
            if !self.rings.is_empty() && outline.rings == self.rings {
                alike.push(folder);
            }
        }
        match alike[..] {
            [only] => Some(only),
            _ => None,
        }
    }
}

/// The offset of a mapping of the driver has its type in the top two bits, and a `gpu_id` in the next 16 (`kfd_priv.h`).
fn doorbell_gpu_id(map: &MemoryMap) -> Option<u32> {
    const DOORBELLS: u64 = 3;
    (is_driver(map) && map.offset >> 62 == DOORBELLS).then_some((map.offset >> 46) as u32 & 0xffff)
}

/// The entries of a folder whose names are numbers.
fn numbered(viewer: &ProcessHandle, path: &str) -> impl Iterator<Item = u32> + use<> {
    let entries =
        fs::read_dir(format!("/proc/{}/root{path}", viewer.pid())).or_else(|_| fs::read_dir(path));
    let entries = entries.into_iter().flatten().flatten().take(MAX_ENTRIES);
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

#[cfg(test)]
mod tests {
    use procfs::{FromBufRead, process::MemoryMaps};

    use super::*;

    fn outline(rings: &[u64], gpu_ids: &[u32]) -> Outline {
        Outline {
            rings: rings.into(),
            gpu_ids: gpu_ids.iter().copied().collect(),
        }
    }

    #[test]
    fn a_folder_is_picked_only_if_no_other_is_alike() {
        let listed = [
            (7, outline(&[4096], &[1])),
            (500, outline(&[4096], &[2])),
            (501, outline(&[4096, 8192], &[2])),
            (502, outline(&[], &[])),
        ];
        let pick = |pid, own: Outline| {
            let listed = listed
                .clone()
                .map(|(host_pid, it)| (Folder { host_pid }, it));
            let folder = own.pick(Folder { host_pid: pid }, listed.into_iter())?;
            Some(folder.host_pid)
        };
        assert_eq!(pick(1, outline(&[4096, 8192], &[])), Some(501));
        assert_eq!(pick(1, outline(&[4096], &[])), None);
        assert_eq!(pick(1, outline(&[], &[])), None);
        assert_eq!(pick(7, outline(&[4096], &[1])), Some(7));
        // A stranger on the host has the pid that the process has in its container.
        assert_eq!(pick(7, outline(&[4096], &[2])), Some(500));
    }

    #[test]
    fn a_doorbell_page_names_its_gpu() {
        let maps = "1000-3000 rw-s c424800000000000 00:05 2 /dev/kfd
3000-4000 rw-s 053a400000000000 00:05 2 /dev/kfd\n";
        let maps = MemoryMaps::from_buf_read(maps.as_bytes()).unwrap().0;
        assert_eq!(
            Vec::from_iter(maps.iter().filter_map(doorbell_gpu_id)),
            [4242]
        );
    }
}
