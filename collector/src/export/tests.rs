//! What takes rows that only our own writer makes. The end-to-end tests have the rest.

use std::{fs, path::PathBuf};

use clap::ValueEnum;

use super::*;
use crate::{report::Summary, rocpd::fixture::*};

fn export(recording: &Recording, format: Format, redact: bool) -> PathBuf {
    let files = std::slice::from_ref(&recording.path);
    let path = recording.folder.path().join(format!("{format:?}-{redact}"));
    let output = Output::claim(&path, format.files(), files, false).unwrap();
    super::write(&Request { files, format, schema: None, redact }, &output).unwrap();
    output.publish().unwrap().remove(0)
}

#[test]
fn any_recording_goes_into_every_format() {
    for rows in [Vec::new(), mixed(), replacements(), hostile()] {
        let recording = Recording::of(&rows);
        for redact in [false, true] {
            let files: Vec<_> = Format::value_variants().iter().map(|&it| export(&recording, it, redact)).collect();
            assert!(files.iter().all(|file| fs::metadata(file).unwrap().len() > 0));
            let [before, after] = [&recording.path, &files[3]].map(|file| Summary::load([file]).unwrap().totals());
            assert_eq!(before, after);
        }
    }
}

#[test]
fn names_that_become_the_same_keep_their_rows() {
    let mut rows = TRAINER.start("app");
    let unknown = crate::row::LaunchOutcome::Unknown;
    rows.extend([(1, "k /a/b"), (2, "k /c/d")].map(|(id, name)| TRAINER.launch(id, name, 1, unknown)));
    let recording = Recording::of(&rows);
    let redacted = Recording { path: export(&recording, Format::Rocpd, true), ..recording };
    redacted.assert_sound();
    assert_eq!(redacted.query("SELECT substr(name, 1, 14) FROM samples"), ["k [redacted]", "k [redacted] #"]);
}
