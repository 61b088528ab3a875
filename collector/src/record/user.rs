//! The user who called `sudo`. Root's powers are for the tracing, and not for the command or the file.

use std::{env, ffi::CString, ffi::OsString};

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
    pub fn find() -> Result<Option<Self>> {
        let number = |name| {
            let value = env::var(name).ok().filter(|_| geteuid().is_root());
            value
                .map(|value| value.parse().with_context(|| format!("{name} is {value:?}, and not a number")))
                .transpose()
        };
        let Some(uid) = number("SUDO_UID")?.map(Uid::from_raw).filter(|uid| !uid.is_root()) else { return Ok(None) };
        let account = User::from_uid(uid).ok().flatten();
        let gid = number("SUDO_GID")?.map(Gid::from_raw).or(account.as_ref().map(|account| account.gid));
        let gid = gid.with_context(|| format!("SUDO_GID is not set, and user {uid} is unknown"))?;
        let groups = match &account {
            Some(account) => getgrouplist(&CString::new(&*account.name)?, gid)?,
            None => vec![gid],
        };
        Ok(Some(Self { uid, gid, groups, account }))
    }

    pub fn uid(&self) -> Uid {
        self.uid
    }

    pub fn gid(&self) -> Gid {
        self.gid
    }

    /// `sudo` has set these to root's.
    pub fn variables(&self) -> Vec<(&'static str, OsString)> {
        let Some(User { name, dir, .. }) = &self.account else { return Vec::new() };
        vec![("HOME", dir.into()), ("USER", name.into()), ("LOGNAME", name.into())]
    }

    /// Only makes system calls, so it is safe between `fork` and `exec`.
    pub fn assume(&self) -> nix::Result<()> {
        setgroups(&self.groups)?;
        setgid(self.gid)?;
        setuid(self.uid)
    }
}
