//! Each process's folder under `/sys/class/kfd/kfd/proc` (`kfd_process.c`), as plain files that are kept up to date.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::process::Process;
use crate::gpu::Gpu;
use crate::host::namespace::{KFD_DEVICE, KFD_PROCESSES};

const WAVES_PER_COMPUTE_UNIT: u64 = 32;

/// The text of each file, by its path.
type Files = BTreeMap<String, String>;

/// What has been written.
#[derive(Default)]
pub struct Sysfs(Files);

impl Sysfs {
    pub fn show<'a>(
        &mut self,
        processes: impl Iterator<Item = &'a Process>,
        gpus: &[Gpu],
    ) -> io::Result<()> {
        let files: Files = processes
            .flat_map(|process| files_of(process, gpus))
            .collect();
        // A file goes only with its whole folder: a process's, or a queue's.
        for (gone, _) in self
            .0
            .keys()
            .filter(|path| !files.contains_key(*path))
            .filter_map(|path| path.rsplit_once('/'))
        {
            let _ = fs::remove_dir_all(Path::new(KFD_PROCESSES).join(gone));
        }
        for (name, text) in &files {
            let path = Path::new(KFD_PROCESSES).join(name);
            match self.0.get(name) {
                None => create(&path, text)?,
                Some(old) if old != text => rewrite(&path, text)?,
                Some(_) => {}
            }
        }
        self.0 = files;
        Ok(())
    }
}

fn files_of(process: &Process, gpus: &[Gpu]) -> Files {
    let mut files = Files::new();
    let mut add =
        |name: String, text: String| files.insert(format!("{}/{name}", process.pid), text);
    add("pasid".into(), format!("{}\n", process.pasid()));
    for &gpu in gpus {
        let queues = process
            .queues
            .values()
            .filter(|queue| queue.gpu == gpu && !process.is_evicted());
        let waves = queues.fold(0, |sum: u64, queue| sum.saturating_add(queue.waves()));
        let occupancy = waves
            .div_ceil(WAVES_PER_COMPUTE_UNIT)
            .min(gpu.model().compute_units);
        // The driver can count waves only on gfx9.
        if gpu.model().target_version < 100_000 {
            add(
                format!("stats_{}/cu_occupancy", gpu.id()),
                format!("{occupancy}\n"),
            );
        }
        add(
            format!("stats_{}/evicted_ms", gpu.id()),
            format!("{}\n", process.faults.evicted_ns / 1_000_000),
        );
    }
    // These have no newline.
    for (id, queue) in &process.queues {
        add(format!("queues/{id}/gpuid"), queue.gpu.id().to_string());
        add(format!("queues/{id}/size"), queue.ring.bytes.to_string());
        add(format!("queues/{id}/type"), queue.sysfs_type.to_string());
    }
    files
}

/// No reader finds it empty.
fn create(path: &Path, text: &str) -> io::Result<()> {
    let folder = path.parent().expect("it is in a folder");
    fs::create_dir_all(folder)?;
    if path.ends_with("pasid") {
        fs::create_dir_all(folder.join("queues"))?;
    }
    let draft = PathBuf::from(KFD_DEVICE).join(".draft");
    fs::write(&draft, text)?;
    fs::rename(draft, path)
}

/// In place, for the readers that keep it open.
fn rewrite(path: &Path, text: &str) -> io::Result<()> {
    let file = File::options().write(true).open(path)?;
    file.write_all_at(text.as_bytes(), 0)?;
    file.set_len(text.len() as u64)
}
