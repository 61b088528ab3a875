//! The user who called `sudo`. Root's powers are for the tracing, and not for the command or the file.

use std::{
    env,
    ffi::{CString, OsString},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use nix::unistd::{Gid, Uid, User, geteuid, getgrouplist, setgid, setgroups, setuid};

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
            if !starts_one_of(&line.to_string_lossy(), &our_paths) {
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

    pub fn uid(&self) -> Uid {
        self.uid
    }

    pub fn gid(&self) -> Gid {
        self.gid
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

/// Whether sudo's command `line` starts one of `programs`, directly or through `env`. Nothing in it is quoted.
fn starts_one_of(line: &str, programs: &[PathBuf]) -> bool {
    let mut words = line.split(' ').map(Path::new);
    let is_ours = |word: &Path| {
        programs
            .iter()
            .any(|program| program.file_name() == word.file_name())
    };
    match words.next() {
        Some(first) if first.ends_with("env") => {
            let is_argument_of_env = |word: &str| word.starts_with('-') || word.contains('=');
            words
                .find(|word| !is_argument_of_env(&word.to_string_lossy()))
                .is_some_and(is_ours)
        }
        Some(first) if is_ours(first) => true,
        // The path may have a space in it.
        _ => programs
            .iter()
            .any(|program| format!("{line} ").starts_with(&format!("{} ", program.display()))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_line_that_starts_us_counts() {
        let starts_us =
            |line| starts_one_of(line, &["gpu-trace".into(), "/my tools/gpu-trace".into()]);
        for line in [
            "/usr/bin/gpu-trace",
            "./gpu-trace record -- sh -c true",
            "/my tools/gpu-trace run -- app",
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
            "/usr/bin/env A=1 bash job.sh gpu-trace",
        ] {
            assert!(!starts_us(line), "{line}");
        }
    }
}
