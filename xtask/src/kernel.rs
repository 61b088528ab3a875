//! Loads the BPF object in another kernel, under emulation. Each release's verifier refuses different things.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use xtask::places;

use crate::setup;
use crate::shell::{Run, cargo};

const LOADED: &str = "Every program was loaded.";

pub fn run(image: &Path) -> Result<()> {
    ensure!(
        image.is_file(),
        "{} is not a file; give a kernel image, such as Debian's vmlinuz",
        image.display()
    );
    setup::for_emulation()?;
    cargo().args(["build", "--release"]).run()?;
    let folder = places::target().join("kernel");
    fs::remove_dir_all(&folder).ok();
    fill(&folder.join("root"))?;
    Command::new("sh")
        .args(["-c", "find . | busybox cpio -o -H newc > ../initrd"])
        .current_dir(folder.join("root"))
        .run()?;

    let mut qemu = Command::new("timeout");
    qemu.args(
        "300 qemu-system-x86_64 -accel tcg -cpu max -m 1G -nic none -nographic -no-reboot"
            .split(' '),
    );
    qemu.arg("-kernel")
        .arg(image)
        .arg("-initrd")
        .arg(folder.join("initrd"));
    let console = qemu
        .args(["-append", "console=ttyS0 quiet panic=1"])
        .stdin(Stdio::null())
        .read()?;
    // What comes before is the firmware's, and would clear the screen.
    println!(
        "{}",
        console
            .rfind("Linux ")
            .map_or(&*console, |start| &console[start..])
    );
    ensure!(console.contains(LOADED), "that kernel refuses gpu-trace");
    Ok(())
}

fn fill(root: &Path) -> Result<()> {
    let program = places::program("gpu-trace");
    let libraries = Command::new("ldd").arg(&program).read()?;
    for file in libraries
        .split_whitespace()
        .filter_map(|word| word.strip_prefix('/'))
        .chain(["bin/busybox"])
    {
        fs::create_dir_all(root.join(file).parent().unwrap_or(root))?;
        fs::copy(Path::new("/").join(file), root.join(file))?;
    }
    fs::copy(program, root.join("bin/gpu-trace"))?;
    let script = format!(
        "#!/bin/busybox sh
         /bin/busybox --install -s /bin; mkdir /proc /sys; mount -t proc none /proc; mount -t sysfs none /sys
         uname -sr; export GPU_TRACE_VERIFIER_LOG=1
         gpu-trace record --no-agent --watch-doorbells -- true && echo {LOADED}
         poweroff -f\n"
    );
    fs::write(root.join("init"), script)?;
    Ok(fs::set_permissions(
        root.join("init"),
        fs::Permissions::from_mode(0o755),
    )?)
}
