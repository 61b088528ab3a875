//! Any number of rocpd files, read as one trace. `report`, `export` and `diff` all read through here.
//!
//! What a table set names (`catalog`) is held in memory, and what happened in it (`events`) is streamed. A `subset` hides
//! the events that are not selected.

mod call_stacks;
mod catalog;
mod collectives;
mod events;
mod subset;

use std::{
    collections::HashMap,
    ops::Range,
    path::{Path, PathBuf},
    rc::Rc,
};

use anyhow::{Context, Result};
use rusqlite::ErrorCode;

pub use catalog::{Agent, Catalog, Kernel, rank};
pub use collectives::CollectivePiece;
pub use events::{Allocation, Call, CounterValue, Dispatch, MemoryCopy, Scan, Span};
pub use subset::{EVENT_TABLES, Event, EventKind, Subset, Successor};

use crate::{Reader, TableSet, text, where_the_rest_is};

pub const NO_ROOM: &str =
    "cannot use a temporary file for sorting; set TMPDIR to a folder with more room";
const NEWEST_SCHEMA: [u32; 3] = [3, 0, 6];

type FileAndTime = (PathBuf, Range<u64>);

/// Reads several files as one. Only one is open at a time, so there can be thousands.
#[derive(Default)]
pub struct Trace {
    files: Vec<File>,
    /// What is selected of each table set. It is empty if all is.
    subsets: Vec<Subset>,
    pub nodes: Vec<Node>,
    /// The files of each recording, by node and guid. `--last` leaves copies of several times.
    seen: HashMap<(usize, String), Vec<FileAndTime>>,
    /// A sentence for each file that lacks its log, and for each table set that was given before and is left out.
    pub notes: Vec<String>,
}

#[derive(Clone)]
struct File {
    path: PathBuf,
    /// The database that it was converted into, if it is of another format. Other files may be in there too.
    imported: Option<Rc<Reader>>,
    /// The node of each table set, or `None` for a repeat or that of another file.
    nodes: Vec<Option<usize>>,
}

/// Describes one machine of a trace. Each has a clock of its own.
#[derive(Clone, Default)]
pub struct Node {
    pub host: Option<String>,
    pub machine_id: String,
    /// When its first recording began, if that is known.
    pub start: Option<u64>,
}

/// Holds one table set of a trace, while its file is open.
pub struct Part<'a> {
    /// The position of this table set among those of the trace.
    pub number: usize,
    /// A position in [`Trace::nodes`].
    pub node: usize,
    pub file: &'a Path,
    pub set: TableSet<'a>,
    pub catalog: Catalog,
    /// What is selected of it, unless all is.
    pub subset: Option<&'a Subset>,
}

impl Trace {
    pub fn open(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        let mut trace = Self::default();
        for path in paths {
            trace.add_file(path.as_ref())?;
        }
        Ok(trace)
    }

    pub fn add_file(&mut self, path: &Path) -> Result<()> {
        self.add(path).with_context(|| cannot_read(path))
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        let reader = Reader::open(path)?;
        if let Some(version) = reader
            .sets()
            .map(|set| &set.metadata.schema_version)
            .find(|it| is_newer(it))
        {
            let known = NEWEST_SCHEMA.map(|part| part.to_string()).join(".");
            let path = path.display();
            log::warn!(
                "warning: {path} has rocpd schema {version}, which is newer than {known}; parts may be missed"
            );
        }
        if reader.lacks_log() {
            self.notes.push(format!(
                "{} was cut short: {}.",
                path.display(),
                where_the_rest_is(path)
            ));
        }
        if reader.sets().any(|set| set.metadata.incomplete) && crate::spill_of(path).exists() {
            self.notes.push(format!(
                "{0} has more rows in {0}-spill. If its gpu-trace was killed, `gpu-trace finish` adds them.",
                path.display()
            ));
        }
        self.add_sets(path, &reader, 0..usize::MAX, None)
    }

    /// Adds a file that has been converted into these table sets of `reader`.
    pub fn add_imported(
        &mut self,
        path: &Path,
        reader: &Rc<Reader>,
        sets: Range<usize>,
    ) -> Result<()> {
        self.add_sets(path, reader, sets, Some(reader.clone()))
    }

    fn add_sets(
        &mut self,
        path: &Path,
        reader: &Reader,
        sets: Range<usize>,
        imported: Option<Rc<Reader>>,
    ) -> Result<()> {
        let mut nodes = vec![None; sets.start];
        for set in reader.sets().take(sets.end).skip(sets.start) {
            let node = self.add_node(&set).with_context(|| damaged(&set))?;
            let metadata = set.metadata;
            let time = metadata.start.unwrap_or(0)..metadata.end.unwrap_or(u64::MAX);
            let seen = self.seen.entry((node, metadata.guid.clone())).or_default();
            let twin = seen.iter().find(|(_, held)| {
                *held == time || (held.start < time.end && time.start < held.end)
            });
            if let Some((twin, held)) = twin.filter(|_| !metadata.guid.is_empty()) {
                let path = path.display();
                let twin = twin.display();
                self.notes.push(if *held == time {
                    format!("{path} repeats a recording in {twin}, which counts once.")
                } else {
                    format!("{path} is left out, as it shares some of its time with {twin}, a copy of the same recording.")
                });
                nodes.push(None);
            } else {
                seen.push((path.to_owned(), time));
                nodes.push(Some(node));
            }
        }
        self.notes.dedup();
        self.files.push(File {
            path: path.to_owned(),
            imported,
            nodes,
        });
        Ok(())
    }

    fn add_node(&mut self, set: &TableSet) -> Result<usize> {
        let mut node = Node {
            start: set.metadata.start,
            ..Node::default()
        };
        let sql = "SELECT hostname, machine_id, (SELECT min(start) FROM rocpd_info_process{set} WHERE start > 0)
            FROM rocpd_info_node{set} LIMIT 1";
        set.for_each(sql, |row| {
            node.host = Some(text(row, 0)?.into_owned()).filter(|host| !host.is_empty());
            node.machine_id = text(row, 1)?.into_owned();
            node.start = node
                .start
                .or(row.get::<_, i64>(2).ok().map(i64::cast_unsigned));
            Ok(())
        })?;
        let is_same =
            |known: &Node| (&known.host, &known.machine_id) == (&node.host, &node.machine_id);
        let Some(position) = self.nodes.iter().position(is_same) else {
            self.nodes.push(node);
            return Ok(self.nodes.len() - 1);
        };
        let known = &mut self.nodes[position];
        known.start = known.start.into_iter().chain(node.start).min();
        Ok(position)
    }

    /// Hides all other events from now on. There must be one subset for each table set.
    pub fn select(&mut self, subsets: Vec<Subset>) {
        self.subsets = subsets;
    }

    pub fn subsets(&self) -> &[Subset] {
        &self.subsets
    }

    /// The same files, with nothing hidden.
    pub fn whole(&self) -> Self {
        Self {
            files: self.files.clone(),
            nodes: self.nodes.clone(),
            ..Self::default()
        }
    }

    /// An error from SQLite is put down to the file that was being read.
    pub fn for_each(&self, mut visit: impl FnMut(&Part) -> Result<()>) -> Result<()> {
        let mut number = 0;
        for File {
            path,
            imported,
            nodes,
        } in &self.files
        {
            let reader = match imported {
                Some(reader) => reader.clone(),
                None => Rc::new(Reader::open(path).with_context(|| cannot_read(path))?),
            };
            for (set, node) in reader.sets().zip(nodes) {
                let Some(node) = *node else { continue };
                let reason = if reader.lacks_log() {
                    where_the_rest_is(path)
                } else {
                    damaged(&set)
                };
                let subset = self.subsets.get(number);
                let read = || {
                    let catalog = Catalog::read(&set)?;
                    if let Some(subset) = subset {
                        subset.apply(&set)?;
                    }
                    visit(&Part {
                        number,
                        node,
                        file: path,
                        set,
                        catalog,
                        subset,
                    })
                };
                match imported {
                    Some(_) => reader.temporarily(read),
                    None => read(),
                }
                .map_err(|error| blame(error, path, reason))?;
                number += 1;
            }
        }
        Ok(())
    }
}

impl Part<'_> {
    pub fn is_ours(&self) -> bool {
        self.set.metadata.gpu_trace_version.is_some()
    }
}

fn is_newer(version: &str) -> bool {
    let parts: Vec<u32> = version
        .split('.')
        .map_while(|part| part.trim().parse().ok())
        .take(3)
        .collect();
    parts[..] > NEWEST_SCHEMA[..]
}

fn blame(error: anyhow::Error, path: &Path, damaged: String) -> anyhow::Error {
    match error.downcast_ref().map(rusqlite::Error::sqlite_error_code) {
        // An input is open already, and is never written.
        Some(Some(ErrorCode::DiskFull | ErrorCode::CannotOpen)) => error.context(NO_ROOM),
        None if !error.is::<serde_json::Error>() => error,
        _ => error.context(damaged).context(cannot_read(path)),
    }
}

pub fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}

fn damaged(set: &TableSet) -> String {
    let version = set.metadata.schema_version.escape_debug();
    format!("it is damaged, or its rocpd schema ({version}) is one that gpu-trace does not know")
}

/// Selects a table's `extdata` as `column`, or an empty object if another tool has left that out.
fn extdata_column(set: &TableSet, table: &str, column: &'static str) -> Result<&'static str> {
    let is_there = set.has_column(table, "extdata")?;
    Ok(if is_there { column } else { "'{}'" })
}

/// A number in a file that anything may have written. What is none counts as 0.
fn integer(row: &rusqlite::Row, column: usize) -> i64 {
    match row.get_ref_unwrap(column) {
        rusqlite::types::ValueRef::Integer(value) => value,
        // SQLite keeps the fraction of a time that a script has scaled, even in a column of integers.
        rusqlite::types::ValueRef::Real(value) => value as i64,
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn versions_compare_by_number() {
        assert_eq!(["3", "3.0.6", "", "x"].map(super::is_newer), [false; 4]);
        assert_eq!(
            ["3.0.10", "3.1.0", "4", "10.0.0"].map(super::is_newer),
            [true; 4]
        );
    }
}
