//! A root of Debian sid in a folder, which needs nothing of the host's release.
//!
//! mmdebstrap makes it. On Debian that is the host's own. Other systems lack the program or have an old one, so there it
//! runs in a passing root of Debian 12, which any debootstrap can make.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::fetch::{Fetch, Unavailable};
use super::host::{self, Tool};
use super::{apt, cache};
use crate::shell::{Run, as_root, is_root};

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
const MMDEBSTRAP: &str = "--include=mmdebstrap,ca-certificates";

/// Creates a root of Debian sid, with `packages` from experimental where it has them.
pub fn bootstrap_experimental(root: &Path, packages: &[&str]) -> Result<()> {
    let Some(mirror) = apt::debian_mirror() else {
        let helper = root.with_added_extension("helper");
        let created = bootstrap_through(&helper, root, packages);
        return created.and(cache::remove(&helper));
    };
    // The keyring is upgraded even if it is there, as sid moves on to newer keys.
    let tools = [
        apt::missing(&["mmdebstrap"]),
        vec!["debian-archive-keyring"],
    ];
    apt::install(&tools.concat())?;
    let options = root.with_added_extension("apt.conf");
    write_options(&options)?;
    let created = with_proxies("unshare")
        .arg("--mount")
        .args(mmdebstrap(root, &options, &mirror, packages))
        .fetch();
    fs::remove_file(options)?;
    created
}

fn bootstrap_through(helper: &Path, root: &Path, packages: &[&str]) -> Result<()> {
    let keyring = Tool {
        file: KEYRING,
        apt: "debian-archive-keyring",
        dnf: "debian-keyring",
    };
    host::install(&[Tool::named("debootstrap"), keyring])?;
    if let Err(error) = debootstrap("bookworm", helper, KEYRING.as_ref(), MMDEBSTRAP) {
        if !error.is::<Unavailable>() || !apt::is_present() {
            return Err(error);
        }
        eprintln!("Trying again with newer keys");
        let keys = helper.with_added_extension("keys");
        let created = newer_keyring(&keys)
            .and_then(|keyring| debootstrap("bookworm", helper, &keyring, MMDEBSTRAP));
        created.and(cache::remove(&keys))?;
    }
    write_options(&helper.join("apt.conf"))?;

    // debootstrap has written `deb MIRROR bookworm main`.
    let sources = fs::read_to_string(helper.join("etc/apt/sources.list"))?;
    let mirror = sources.split_whitespace().nth(1).unwrap_or_default();
    let enter = r#"mount --bind "$0" "$0" && cp /etc/hosts "$0/etc" &&
        for folder in dev proc sys; do mount --rbind /$folder "$0/$folder" || exit; done &&
        exec chroot "$0" env PATH=/usr/bin:/usr/sbin TMPDIR=/tmp "$@""#;
    let words = mmdebstrap("/sid".as_ref(), "/apt.conf".as_ref(), mirror, packages);
    with_proxies("unshare")
        .args(["--mount", "sh", "-c", enter])
        .arg(helper)
        .args(words)
        .fetch()?;
    as_root("mv").arg(helper.join("sid")).arg(root).run()
}

fn debootstrap(suite: &str, folder: &Path, keyring: &Path, option: &str) -> Result<()> {
    cache::remove(folder)?;
    // It is made first, so that it is the user's to write in.
    fs::create_dir(folder)?;
    with_proxies("unshare")
        .args(["--mount", "debootstrap", "--variant=minbase", option])
        .arg(format!("--keyring={}", keyring.display()))
        .arg(suite)
        .arg(folder)
        .fetch()
}

/// Ubuntu 22.04's keys verify only Debian 11, whose own keyring has those of Debian 12.
fn newer_keyring(folder: &Path) -> Result<PathBuf> {
    debootstrap("bullseye", folder, KEYRING.as_ref(), "--download-only")?;
    let extract = r#"dpkg-deb --extract "$0"/var/cache/apt/archives/debian-archive-keyring_*.deb "$0/keyring""#;
    Command::new("sh").args(["-c", extract]).arg(folder).run()?;
    Ok(folder.join("keyring").join(&KEYRING[1..]))
}

/// The lines of a sources.list for sid and experimental.
pub fn sources(mirror: &str) -> [String; 2] {
    ["sid", "experimental"].map(|suite| format!("deb [signed-by={KEYRING}] {mirror} {suite} main"))
}

/// The command line that creates `root`. `options` is a file of apt's settings.
fn mmdebstrap(root: &Path, options: &Path, mirror: &str, packages: &[&str]) -> Vec<String> {
    let [sid, experimental] = sources(mirror);
    // The apt outside does the fetching, as it has the certificates and transports that the mirror needs.
    let add_packages = format!(
        r#"APT_CONFIG="$MMDEBSTRAP_APT_CONFIG" apt-get install --yes --no-install-recommends -t experimental \
           -o DPkg::Chroot-Directory="$1" {}"#,
        packages.join(" ")
    );
    vec![
        "mmdebstrap".into(),
        "--mode=root".into(),
        "--variant=apt".into(),
        format!("--aptopt={}", options.display()),
        format!("--customize-hook={add_packages}"),
        r#"--customize-hook=rm "$1/etc/apt/apt.conf.d/99mmdebstrap""#.into(),
        "sid".into(),
        root.display().to_string(),
        sid,
        experimental,
    ]
}

/// Writes how the host's apt reaches a mirror. The file is private, as a proxy's address may hold a password.
fn write_options(path: &Path) -> Result<()> {
    let mut file = File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(path)?;
    Ok(file.write_all(apt::acquire_options()?.as_bytes())?)
}

/// A command that runs as root, and keeps the proxies that sudo would drop.
fn with_proxies(program: &str) -> Command {
    if is_root() {
        return Command::new(program);
    }
    let mut sudo = Command::new("sudo");
    sudo.args(["--preserve-env=http_proxy,https_proxy,no_proxy", program]);
    sudo
}
