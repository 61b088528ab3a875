//! The folder of saved dumps. It may hold other files too, and other hosts' dumps.

use std::{
    fs::{self, File},
    io::{BufWriter, Read, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use gpu_trace_model::evidence::Dump;
use regex::Regex;
use tempfile::NamedTempFile;

use crate::output::{Owner, create_folders, draft_file};

const SIGNATURE: &[u8] = b"{\"gpu_trace_dump\":";

/// The archive saves each incident's dump in a folder, and keeps this host's dumps there within a size limit.
pub struct Archive {
    pub folder: PathBuf,
    limit: u64,
    owner: Option<Owner>,
    /// How the names of this host's files begin.
    prefix: String,
    own_name: Regex,
}

impl Archive {
    pub fn new(folder: &Path, limit: u64, host: &str, owner: Option<Owner>) -> Result<Self> {
        let prefix = format!(
            "gpu-trace-incident-{}-",
            host.replace(|c: char| !c.is_ascii_graphic() || c == '/', "_")
        );
        let own_name = Regex::new(&format!(
            "^{}[0-9]{{8}}T[0-9]{{6}}Z-[0-9]+-[0-9]+\\.json$",
            regex::escape(&prefix)
        ))?;
        let folder = std::path::absolute(folder)
            .with_context(|| format!("cannot find {}", folder.display()))?;
        Ok(Self {
            folder,
            limit,
            owner,
            prefix,
            own_name,
        })
    }

    /// Makes the folder, and finds out now whether it can be written to.
    pub fn check(&self) -> Result<()> {
        self.new_file()
            .map(drop)
            .with_context(|| self.cannot_write())
    }

    /// The file appears whole or not at all. Only its owner may read it, as it has stacks and command lines.
    pub fn save(&self, incident: u64, dump: &Dump) -> Result<PathBuf> {
        let time = dump.time.replace(['-', ':'], "");
        let path = self.folder.join(format!(
            "{}{time}-{}-{incident}.json",
            self.prefix,
            std::process::id()
        ));
        let write = || {
            let mut writer = BufWriter::new(self.new_file()?);
            serde_json::to_writer(&mut writer, dump)?;
            writer.write_all(b"\n")?;
            anyhow::Ok(writer.into_inner()?.persist_noclobber(&path)?)
        };
        write().with_context(|| self.cannot_write())?;
        if let Err(error) = self.trim(&path) {
            log::warn!(
                "Cannot remove old dumps from {}: {error:#}.",
                self.folder.display()
            );
        }
        Ok(path)
    }

    fn cannot_write(&self) -> String {
        format!(
            "cannot save dumps in {} (--dir names another folder)",
            self.folder.display()
        )
    }

    /// The folder may have been removed since the last incident.
    fn new_file(&self) -> Result<NamedTempFile> {
        create_folders(&self.folder, self.owner)?;
        Ok(draft_file(&self.folder, self.owner)?)
    }

    /// Removes the oldest of our files until the rest fit. The newest stays even if it alone is too large.
    fn trim(&self, newest: &Path) -> Result<()> {
        let own = fs::read_dir(&self.folder)?.flatten().filter_map(|entry| {
            let metadata = entry
                .metadata()
                .ok()
                .filter(|metadata| metadata.is_file())?;
            let is_own =
                self.own_name.is_match(entry.file_name().to_str()?) && is_dump(&entry.path());
            is_own.then_some((metadata.modified().ok()?, entry.path(), metadata.len()))
        });
        let mut own: Vec<_> = own.collect();
        own.sort_unstable();
        let mut total: u64 = own.iter().map(|(.., bytes)| bytes).sum();
        for (_, path, bytes) in own.into_iter().filter(|(_, path, _)| path != newest) {
            if total > self.limit {
                fs::remove_file(path)?;
                total -= bytes;
            }
        }
        Ok(())
    }
}

fn is_dump(path: &Path) -> bool {
    let mut start = [0; SIGNATURE.len()];
    File::open(path)
        .and_then(|mut file| file.read_exact(&mut start))
        .is_ok()
        && start == SIGNATURE
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use super::*;

    fn save(archive: &Archive, incident: u64) -> PathBuf {
        let path = archive
            .save(
                incident,
                &Dump {
                    time: "2026-01-02T03:04:05Z".into(),
                    ..Dump::default()
                },
            )
            .unwrap();
        File::open(&path)
            .unwrap()
            .set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(incident))
            .unwrap();
        path
    }

    #[test]
    fn only_our_own_files_are_removed_and_the_oldest_first() {
        let scratch = tempfile::tempdir().unwrap();
        let archive =
            |host, limit| Archive::new(&scratch.path().join("a/b"), limit, host, None).unwrap();
        let other_hosts = save(&archive("node-2", 0), 1);
        let overwritten = save(&archive("node", 0), 2);
        let renamed = overwritten.with_extension("keep.json");
        let bytes = fs::metadata(&overwritten).unwrap().len();
        fs::copy(&overwritten, &renamed).unwrap();
        fs::write(&overwritten, "someone's notes, under one of our names").unwrap();

        let own = [8, 9, 10, 11].map(|incident| save(&archive("node", 2 * bytes), incident));
        assert_eq!(
            own.each_ref().map(|path| path.exists()),
            [false, false, true, true]
        );
        let newest = save(&archive("node", 1), 12);
        assert!(
            [newest, other_hosts, overwritten, renamed]
                .iter()
                .all(|path| path.exists())
        );
        assert_eq!(fs::read_dir(scratch.path().join("a/b")).unwrap().count(), 4);
    }
}
