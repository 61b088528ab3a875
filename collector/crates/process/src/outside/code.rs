//! The GPU code objects that a process has loaded, and where their ELF images are.

use std::{
    collections::HashSet,
    ffi::OsStr,
    os::unix::{ffi::OsStrExt, fs::FileExt},
    path::{Path, PathBuf},
    sync::{Arc, LazyLock},
};

use anyhow::{Context, Result, bail};
use gpu_trace_common::hsa::{DebugHead, LinkMap};
use gpu_trace_model::symbols::{Layout, Symbols};
use percent_encoding::percent_decode_str;

use super::{Memory, ProcessHandle, Runtime};
use crate::file_cache::{FileCache, FileKey};

const MAX_CODE_OBJECTS: usize = 1 << 16;
const MAX_URI_BYTES: usize = 16 << 10;
const MAX_BYTES_OF_ALL_URIS: usize = 32 << 20;

/// This is one entry in the runtime's list of code objects.
#[derive(Clone, Debug, PartialEq)]
pub struct Loaded {
    pub load_delta: u64,
    pub uri: String,
}

/// A source is the file or the memory from which a code object was loaded.
#[derive(Debug, PartialEq)]
pub enum CodeSource {
    File { path: PathBuf, offset: u64 },
    Memory { address: u64 },
}

impl Runtime {
    /// Lists the code objects, oldest first. A list that changes meanwhile may be cut short, and
    /// one that runs in a circle ends there.
    pub fn code_objects(&self, memory: &Memory) -> Vec<Loaded> {
        let mut next = memory
            .get::<DebugHead>(self.debug_head)
            .map_or(0, |head| head.first);
        let mut seen = HashSet::new();
        let mut room = MAX_BYTES_OF_ALL_URIS;
        let entries = std::iter::from_fn(|| {
            let link: LinkMap = seen.insert(next).then(|| memory.get(next).ok())??;
            next = link.next;
            let uri = memory.string(link.uri, MAX_URI_BYTES).unwrap_or_default();
            room = room.checked_sub(uri.len())?;
            Some(Loaded {
                load_delta: link.load_delta,
                uri: String::from_utf8_lossy(&uri).into_owned(),
            })
        });
        entries.take(MAX_CODE_OBJECTS).collect()
    }
}

impl ProcessHandle {
    /// The kernels in a code object. One that came from a file can be read even after the process has ended.
    pub fn symbols(&self, code: &Loaded) -> Result<Arc<Symbols>> {
        let in_memory = |address: u64, layout| {
            let memory = self.memory()?;
            Symbols::read(layout, |at, bytes| {
                memory.read_into(address.wrapping_add(at), bytes)
            })
            .map(Arc::new)
        };
        let from_source = match CodeSource::parse(&code.uri) {
            Ok(CodeSource::File { path, offset }) => self.symbols_in_file(&path, offset),
            // Its owner is free to reuse this memory, perhaps for another image, so the loaded copy is better.
            Ok(CodeSource::Memory { address }) => {
                return in_memory(code.load_delta, Layout::Loaded)
                    .or_else(|_| in_memory(address, Layout::File));
            }
            Err(error) => Err(error),
        };
        from_source.or_else(|error| in_memory(code.load_delta, Layout::Loaded).map_err(|_| error))
    }

    fn symbols_in_file(&self, path: &Path, offset: u64) -> Result<Arc<Symbols>> {
        /// The ranks of a job load the same libraries, with a hundred thousand kernels in them.
        static CACHE: LazyLock<FileCache<Symbols>> = LazyLock::new(FileCache::default);

        let file = self
            .open_file(path)
            .with_context(|| format!("cannot open {}", path.display()))?;
        let key = FileKey::new(&file, offset)?;
        let read =
            |at: u64, bytes: &mut [u8]| Ok(file.read_exact_at(bytes, offset.wrapping_add(at))?);
        CACHE.get_or_read(key, || Symbols::read(Layout::File, read))
    }
}

impl CodeSource {
    /// `file://PATH#offset=N&size=N`, or `memory://PID#offset=ADDRESS&size=N`.
    pub fn parse(uri: &str) -> Result<Self> {
        let (location, parameters) = uri.split_once(['#', '?']).unwrap_or((uri, ""));
        let offset = parameters
            .split('&')
            .find_map(|parameter| parameter.strip_prefix("offset="))
            .unwrap_or("0");
        let offset = offset
            .strip_prefix("0x")
            .map_or_else(|| offset.parse(), |hex| u64::from_str_radix(hex, 16))?;
        match location.split_once("://") {
            Some(("file", path)) => {
                let path: Vec<u8> = percent_decode_str(path).collect();
                Ok(Self::File {
                    path: OsStr::from_bytes(&path).into(),
                    offset,
                })
            }
            Some(("memory", _)) => Ok(Self::Memory { address: offset }),
            _ => bail!("{uri:?} is neither a file nor memory"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_kinds_of_uri_are_understood() {
        let file = |path: &str, offset| CodeSource::File {
            path: path.into(),
            offset,
        };
        assert_eq!(
            CodeSource::parse("file:///a%20b/c%23#offset=8192&size=4").unwrap(),
            file("/a b/c#", 8192)
        );
        assert_eq!(
            CodeSource::parse("file:///kernels.co").unwrap(),
            file("/kernels.co", 0)
        );
        assert_eq!(
            CodeSource::parse("memory://7#offset=0x7f00&size=4").unwrap(),
            CodeSource::Memory { address: 0x7f00 }
        );
        assert!(CodeSource::parse("").is_err() && CodeSource::parse("file:///a#offset=x").is_err());
    }
}
