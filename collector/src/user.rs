//! The user who called `sudo`. Root's powers are for the tracing, and not for the command or the file.

use std::{
    env,
    ffi::{CString, OsString},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use nix::unistd::{Gid, Uid, User, geteuid, getgrouplist, setgid, setgroups, setuid};

use crate::output::Owner;

/// What follows one of these in sudo's command line is for a root shell to run.
const SHELLS: [&str; 10] = [
    "sh", "ash", "bash", "dash", "ksh", "zsh", "csh", "tcsh", "fish", "su",
];

pub struct SudoUser {
    uid: Uid,
    gid: Gid,
    /// Among them `render` or `video`, which give access to the GPU.
    groups: Vec<Gid>,
    account: Option<User>,
}

impl SudoUser {
    /// `None` in a root shell, or a script that runs as root, which has sudo's variables too.
    pub fn find() -> Result<Option<Self>> {
        if let Some(line) = env::var_os("SUDO_COMMAND") {
            let our_paths: Vec<_> = env::args_os()
                .take(1)
                .map(PathBuf::from)
                .chain(env::current_exe())
                .collect();
            let argument = env::args_os().nth(1).unwrap_or_default();
            if !starts_one_of(
                &line.to_string_lossy(),
                &our_paths,
                &argument.to_string_lossy(),
            ) {
                return Ok(None);
            }
        }
        let number = |name| {
            let value = env::var(name).ok().filter(|_| geteuid().is_root());
            value
                .map(|value| {
                    value
                        .parse()
                        .with_context(|| format!("{name} is {value:?}, and not a number"))
                })
                .transpose()
        };
        let Some(uid) = number("SUDO_UID")?
            .map(Uid::from_raw)
            .filter(|uid| !uid.is_root())
        else {
            return Ok(None);
        };
        let account = User::from_uid(uid).ok().flatten();
        let gid = number("SUDO_GID")?
            .map(Gid::from_raw)
            .or(account.as_ref().map(|account| account.gid));
        let gid = gid.with_context(|| format!("SUDO_GID is not set, and user {uid} is unknown"))?;
        let groups = match &account {
            Some(account) => getgrouplist(&CString::new(&*account.name)?, gid)?,
            None => vec![gid],
        };
        Ok(Some(Self {
            uid,
            gid,
            groups,
            account,
        }))
    }

    /// Whom a new file should belong to, if not to us.
    pub fn find_owner() -> Result<Option<Owner>> {
        Ok(Self::find()?.map(|user| user.owner()))
    }

    pub fn uid(&self) -> Uid {
        self.uid
    }

    pub fn owner(&self) -> Owner {
        Owner {
            uid: self.uid.as_raw(),
            gid: self.gid.as_raw(),
        }
    }

    pub fn announce(&self) {
        let name = self.account.as_ref().map_or_else(
            || format!("user {}", self.uid),
            |account| account.name.clone(),
        );
        log::info!("The command runs as {name}, who called sudo.");
    }

    /// `sudo` has set these to root's.
    pub fn variables(&self) -> Vec<(&'static str, OsString)> {
        let Some(User { name, dir, .. }) = &self.account else {
            return Vec::new();
        };
        vec![
            ("HOME", dir.into()),
            ("USER", name.into()),
            ("LOGNAME", name.into()),
        ]
    }

    /// Only makes system calls, so it is safe between `fork` and `exec`.
    pub fn assume(&self) -> nix::Result<()> {
        setgroups(&self.groups)?;
        setgid(self.gid)?;
        setuid(self.uid)
    }
}

/// Whether sudo's command `line` starts one of `programs`, directly or through wrappers such as `env` and `nice`.
///
/// Nothing in the line is quoted, and each wrapper has its own options. So further on in the line, a program is told
/// from a folder or a target of the same name by the `first_argument` that follows it.
fn starts_one_of(line: &str, programs: &[PathBuf], first_argument: &str) -> bool {
    let words: Vec<_> = line.split(' ').collect();
    for (index, word) in words.iter().enumerate() {
        let path = Path::new(word);
        let is_ours = programs
            .iter()
            .any(|program| program.file_name() == path.file_name());
        let next = words.get(index + 1).copied().unwrap_or_default();
        if is_ours && (index == 0 || Some(next) == first_argument.split(' ').next()) {
            return true;
        }
        if !word.contains('=') && SHELLS.iter().any(|shell| path.ends_with(shell)) {
            return false;
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_line_that_starts_us_counts() {
        let starts_us = |line| {
            starts_one_of(
                line,
                &["gpu-trace".into(), "/my tools/gpu-trace".into()],
                "record",
            )
        };
        for line in [
            "/usr/bin/gpu-trace",
            "./gpu-trace record -- sh -c true",
            "/my tools/gpu-trace record -- app",
            "/usr/bin/env -u FOO A=b c SHELL=/bin/bash gpu-trace record",
            "/usr/bin/nice -n 5 taskset -c 0-3 numactl -N 0 ./gpu-trace record -- bash",
            "/usr/bin/env -i PATH=/bin gpu-trace record -- app",
        ] {
            assert!(starts_us(line), "{line}");
        }
        for line in [
            "",
            "/bin/bash",
            "/usr/bin/su -",
            "/bin/sh -c gpu-trace record -- app",
            "/opt/gpu-trace/job.sh",
            "/usr/bin/env A=1 bash job.sh gpu-trace record",
            "/usr/bin/env -C /opt/gpu-trace ./job.sh",
            "/usr/bin/tmux new -s gpu-trace",
        ] {
            assert!(!starts_us(line), "{line}");
        }
    }
}
