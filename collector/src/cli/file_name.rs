//! The placeholders in the name of a recording, and the folders that it needs.

use std::{
    env,
    ffi::OsString,
    fs,
    os::unix::{
        ffi::{OsStrExt, OsStringExt},
        fs::MetadataExt,
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::{geteuid, gethostname};
use regex::bytes::{Captures, Regex};

use crate::{
    output::{create_folders, folder_of},
    record::own_rank,
    user::SudoUser,
};

pub fn fill_in(path: &Path) -> Result<PathBuf> {
    let mut unknown = None;
    let placeholder = Regex::new(r"%(?:env|ENV|q)\{([^}]*)\}%?|%[A-Za-z_]\w*(?:\{[^}]*\})?%")?;
    let filled = placeholder.replace_all(path.as_os_str().as_bytes(), |found: &Captures| {
        let value = match (found.get(1), &found[0]) {
            (Some(variable), _) => env::var_os(&*String::from_utf8_lossy(variable.as_bytes())),
            (_, b"%hostname%") => gethostname().ok(),
            (_, b"%pid%") => Some(std::process::id().to_string().into()),
            // A program that no launcher has started is its job's only rank.
            (_, b"%rank%") => Some(own_rank().unwrap_or(0).to_string().into()),
            _ => None,
        };
        if value.is_none() {
            unknown = Some(String::from_utf8_lossy(&found[0]).into_owned());
        }
        value.unwrap_or_default().into_vec()
    });
    if let Some(unknown) = unknown {
        bail!(
            "cannot fill in {unknown} in {}; use %hostname%, %pid%, %rank%, or %env{{NAME}}% of a variable that is set",
            path.display()
        );
    }
    Ok(OsString::from_vec(filled.into_owned()).into())
}

pub fn make_folders_of(file: &Path) -> Result<()> {
    let owner = SudoUser::find_owner()?;
    // The host's name, and so its folder's, is easy to guess.
    let trusted = [0, owner.map_or(geteuid().as_raw(), |owner| owner.uid)];
    let is_planted = |link: fs::Metadata| link.is_symlink() && !trusted.contains(&link.uid());
    if let Some(folder) = file
        .ancestors()
        .skip(1)
        .find(|folder| folder.symlink_metadata().is_ok_and(is_planted))
    {
        ensure!(
            !geteuid().is_root(),
            "{} is another user's link; choose another folder",
            folder.display()
        );
    }
    let folder = folder_of(file);
    create_folders(folder, owner)
        .with_context(|| format!("cannot make the folder {}", folder.display()))?;
    Ok(())
}
