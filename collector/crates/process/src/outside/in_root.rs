//! Resolves a path as a process in another root folder would, so that neither a link nor `..` leads out of that.

use std::{
    ffi::OsString,
    fs::File,
    io,
    os::fd::{AsFd, BorrowedFd},
    path::{Component, Path},
};

use nix::{
    errno::Errno,
    fcntl::{OFlag, OpenHow, ResolveFlag, openat, openat2, readlinkat},
    sys::stat::Mode,
};

const MAX_TRIES: usize = 1000;
/// The kernel's own limit.
const MAX_LINKS: usize = 40;

/// Returns a handle that names the file, and has not opened it.
pub fn resolve(root: BorrowedFd, path: &Path) -> io::Result<File> {
    let how = OpenHow::new()
        .flags(OFlag::O_PATH | OFlag::O_CLOEXEC)
        .resolve(ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS);
    for _ in 0..MAX_TRIES {
        match openat2(root, path, how) {
            // The kernel gives up on a path with `..` in it, as sysfs's links have, if anything anywhere is renamed or
            // mounted meanwhile.
            Err(Errno::EAGAIN) => {}
            // An old kernel lacks the call, and an old container's filter forbids it.
            Err(Errno::ENOSYS | Errno::EPERM) => break,
            handle => return Ok(handle?.into()),
        }
    }
    walk(root, path)
}

/// Takes one name at a time. The kernel follows no link, and `..` goes back to a folder that is still held open, so
/// nothing that is renamed meanwhile can lead upwards.
fn walk(root: BorrowedFd, path: &Path) -> io::Result<File> {
    let mut reached: Vec<File> = Vec::new();
    let mut names = names_backwards(path);
    let mut links = 0;
    while let Some(name) = names.pop() {
        if name == ".." {
            reached.pop();
            continue;
        }
        let folder = reached.last().map_or(root, AsFd::as_fd);
        let flags = OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        let next = File::from(openat(folder, &*name, flags, Mode::empty())?);
        if !next.metadata()?.is_symlink() {
            reached.push(next);
            continue;
        }
        links += 1;
        if links > MAX_LINKS {
            return Err(Errno::ELOOP.into());
        }
        let target = readlinkat(&next, "")?;
        let target = Path::new(&target);
        if target.is_absolute() {
            reached.clear();
        }
        names.extend(names_backwards(target));
    }
    match reached.pop() {
        Some(file) => Ok(file),
        None => Ok(root.try_clone_to_owned()?.into()),
    }
}

fn names_backwards(path: &Path) -> Vec<OsString> {
    path.components()
        .rev()
        .filter(|part| matches!(part, Component::Normal(_) | Component::ParentDir))
        .map(|part| part.as_os_str().to_owned())
        .collect()
}

#[cfg(test)]
mod tests {
    use std::{
        fs,
        os::unix::fs::{MetadataExt, symlink},
    };

    use super::*;

    #[test]
    fn the_walk_stays_in_the_root() {
        let outside = tempfile::tempdir().unwrap();
        let folder = outside.path().join("root");
        fs::create_dir_all(folder.join("a/b")).unwrap();
        fs::write(outside.path().join("secret"), "").unwrap();
        fs::write(folder.join("a/file"), "").unwrap();
        for (link, target) in [
            ("absolute", Path::new("/a/file")),
            ("a/b/relative", "../file".as_ref()),
            ("deep", "a/b".as_ref()),
            ("up", "../../..".as_ref()),
            ("loop", "loop".as_ref()),
            ("out", &outside.path().join("secret")),
        ] {
            symlink(target, folder.join(link)).unwrap();
        }
        let root = File::open(&folder).unwrap();
        let inode = |path: &str| match walk(root.as_fd(), path.as_ref()) {
            Ok(file) => Ok(file.metadata().unwrap().ino()),
            Err(error) => Err(error.raw_os_error().unwrap()),
        };
        let file = Ok(folder.join("a/file").metadata().unwrap().ino());
        for path in [
            "/a/./file",
            "/absolute",
            "/a/b/relative",
            "/deep/../file",
            "/up/a/file",
            "/../a/file",
        ] {
            assert_eq!(inode(path), file, "{path}");
        }
        for path in ["/../secret", "/up/secret", "/out"] {
            assert_eq!(inode(path), Err(libc::ENOENT), "{path}");
        }
        assert_eq!(inode("/loop"), Err(libc::ELOOP));
    }
}
