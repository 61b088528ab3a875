//! A cgroup that stands in for a container's.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;
use std::{fs, process, thread};

use crate::skip;

/// A cgroup below the test's own, named as Docker would. Dropping it kills its processes, and removes it.
pub struct Cgroup {
    /// The container's id. No other test's has the same first twelve digits.
    pub id: String,
    pub folder: PathBuf,
}

impl Cgroup {
    /// Skips the test if none can be made.
    pub fn of_container() -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        // Relaxed: the number only has to be unique.
        let number = MADE.fetch_add(1, Ordering::Relaxed);
        let id = format!("{number:04x}{:08x}0000", process::id()).repeat(4);
        let own = fs::read_to_string("/proc/self/cgroup").unwrap();
        let own = own.lines().find_map(|line| line.strip_prefix("0::"));
        let mut roots = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"].into_iter();
        let root = roots.find(|root| Path::new(root).join("cgroup.controllers").exists());
        let (Some(root), Some(own)) = (root, own) else {
            skip("needs cgroup v2");
        };
        let folder = Path::new(&format!("{root}{own}")).join(format!("docker-{id}.scope"));
        if let Err(error) = fs::create_dir(&folder) {
            skip(format!("cannot make a cgroup: {error}"));
        }
        Self { id, folder }
    }

    /// Its processes, by their pids outside the container.
    pub fn pids(&self) -> Vec<u32> {
        let list = fs::read_to_string(self.folder.join("cgroup.procs")).unwrap();
        list.lines().map(|pid| pid.parse().unwrap()).collect()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::write(self.folder.join("cgroup.kill"), "1");
        // It cannot be removed until its processes have gone.
        for _ in 0..1000 {
            if fs::remove_dir(&self.folder).is_ok() {
                return;
            }
            thread::sleep(Duration::from_millis(10));
        }
    }
}
