mod jobs;
mod language;
mod plans;

use std::{fs, path::Path};

use anyhow::Result;

use super::*;

/// Gives `read` a file, and takes its folder out of any message.
fn with_file<T>(
    name: &str,
    content: impl AsRef<[u8]>,
    read: impl FnOnce(&Path) -> Result<T>,
) -> Result<T, String> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(name), content).unwrap();
    let prefix = format!("{}/", folder.path().display());
    read(&folder.path().join(name)).map_err(|error| format!("{error:#}").replace(&prefix, ""))
}

/// `|` separates groups.
fn request(groups: &str) -> Request {
    let group = |names| Group {
        names: Name::all_in(names, "--pmc"),
        filter: Filter::default(),
    };
    Request {
        groups: groups.split('|').map(group).collect(),
    }
}

fn plan(groups: &str, targets: &[&str]) -> Result<Plan> {
    Plan::new(
        &request(groups),
        &Library::default(),
        &targets.iter().map(|&it| it.into()).collect::<Vec<_>>(),
    )
}

#[track_caller]
fn assert_says<T>(result: Result<T, String>, expected: &str) {
    let Err(message) = result else {
        panic!("no error, in place of: {expected}")
    };
    assert!(message.contains(expected), "{message}\nlacks: {expected}");
}
