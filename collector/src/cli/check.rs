//! `gpu-trace check`: what works on this host, what does not, and what would fix it.

use std::{fs, io::ErrorKind, os::unix::fs::MetadataExt, process::ExitCode, time::Duration};

use anyhow::Result;
use gpu_trace_capture::{ebpf, link::Preload};
use gpu_trace_process::{outside::topology, smi_relay, yama::Scope};
use gpu_trace_text::counted;
use nix::unistd::{Gid, Group, geteuid};
use procfs::process::Process;
use serde::Serialize;

use crate::{gpu_check, terminal};

/// The demo is mentioned only on a host where it can run.
pub fn no_gpu() -> &'static str {
    let exists = |path| std::path::Path::new(path).exists();
    if exists("/dev/fuse") && (exists("/usr/bin/apt-get") || exists("/usr/bin/dnf")) {
        "This host has no AMD GPU. To try gpu-trace without one, run `cargo xtask demo` in its source folder."
    } else {
        "This host has no AMD GPU."
    }
}

#[derive(clap::Args)]
#[command(
    after_help = "Exit status with --gpu: 0 all that was tried holds, 1 something does not, 2 error, 3 too little could be tried. Without it, 0."
)]
pub struct Options {
    /// Try gpu-trace on this machine's GPU and ROCm, with a small kernel of its own
    #[arg(long)]
    gpu: bool,
    /// The longest that --gpu may take
    #[arg(long, default_value = "50s", value_parser = super::duration, value_name = "TIME", requires = "gpu")]
    timeout: Duration,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Checks {
    schema: u32,
    checks: Vec<Check>,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    ok: bool,
    detail: String,
    fix: Option<String>,
}

/// What was found and, if that is a problem, its fix.
type Finding = (String, Option<String>);

/// For the host alone, having reported is success, whatever the report says.
pub fn run(options: &Options) -> Result<ExitCode> {
    if options.gpu {
        return gpu_check::run(options.timeout, options.json);
    }
    let loaded = ebpf::try_loading();
    let mut findings = vec![
        ("gpu", gpus()),
        ("driver", driver()),
        ("runtime", runtimes()),
        ("agent", agent()?),
    ];
    findings.push(("ebpf", ebpf(&loaded)));
    findings.extend(loaded.ok().map(|are_quick| ("probes", probes(are_quick))));
    findings.push(("ptrace", ptrace()));
    let check = |(name, (detail, fix)): (_, Finding)| Check {
        name,
        ok: fix.is_none(),
        detail,
        fix,
    };
    let checks: Vec<_> = findings.into_iter().map(check).collect();
    if options.json {
        terminal::print_json(&Checks { schema: 1, checks })?;
    } else {
        terminal::print(&checks.iter().map(Check::lines).collect::<String>())?;
    }
    Ok(ExitCode::SUCCESS)
}

impl Check {
    fn lines(&self) -> String {
        let fix = self
            .fix
            .as_ref()
            .map_or(String::new(), |fix| format!("{:13}Fix: {fix}\n", ""));
        format!(
            "{:4} {:7} {}\n{fix}",
            if self.ok { "ok" } else { "NO" },
            self.name,
            self.detail
        )
    }
}

fn gpus() -> Finding {
    let mut targets: Vec<_> = topology::of_this_host()
        .into_iter()
        .map(|gpu| gpu.info.target)
        .collect();
    if targets.is_empty() {
        return (
            no_gpu().into(),
            Some("if it does have one, load its driver: sudo modprobe amdgpu".into()),
        );
    }
    let gpus = counted(targets.len() as u64, "AMD GPU");
    targets.dedup();
    (format!("{gpus}: {}", targets.join(", ")), None)
}

fn driver() -> Finding {
    const KFD: &str = "/dev/kfd";
    let Err(error) = smi_relay::try_opening() else {
        return (format!("programs can open {KFD}"), None);
    };
    let fix = match (error.kind(), fs::metadata(KFD)) {
        (ErrorKind::PermissionDenied, Ok(node)) if node.gid() != 0 => {
            let group = Group::from_gid(Gid::from_raw(node.gid())).ok().flatten();
            format!(
                "sudo usermod -aG {} $USER, then log in again",
                group.map_or("render".into(), |group| group.name)
            )
        }
        (ErrorKind::TimedOut, _) => "it waits for a GPU process that is dying; `sudo gpu-trace dump` or the kernel log may say why".into(),
        _ => format!("sudo modprobe amdgpu; a container needs --device {KFD} --device /dev/dri"),
    };
    (format!("programs cannot open {KFD}: {error}"), Some(fix))
}

fn agent() -> Result<Finding> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .build()?;
    let _context = runtime.enter();
    Ok(match Preload::new(geteuid().as_raw()) {
        Ok(_) => (
            "`record -- COMMAND` can load the agent, for GPU times".into(),
            None,
        ),
        Err(error) => split_advice("there are no GPU times", &error),
    })
}

fn ebpf(loaded: &Result<bool>) -> Finding {
    match loaded {
        Ok(_) => ("`record -a` can trace the whole node".into(), None),
        Err(error) => split_advice("`record -a` can only poll, and only as root", error),
    }
}

fn probes(are_quick: bool) -> Finding {
    match are_quick {
        true => (
            "the kernel has uprobe_multi, so recordings end at once".into(),
            None,
        ),
        false => (
            "the kernel has no uprobe_multi, so recordings take seconds to end".into(),
            Some("use a kernel that has it, such as Linux 6.6 or RHEL 9.5's".into()),
        ),
    }
}

/// The versions of a runtime's tables show only in a process, where `record` reports them.
fn runtimes() -> Finding {
    let installed = ebpf::installed_runtimes();
    match installed.iter().find(|&(_, is_known)| !is_known) {
        Some((path, _)) => (
            format!(
                "{} is an unknown HSA runtime, whose launches eBPF cannot see",
                path.display()
            ),
            Some("use a newer gpu-trace; until then, the agent may still give GPU times".into()),
        ),
        None if installed.is_empty() => (
            "no HSA runtime is installed; a job may bring its own".into(),
            None,
        ),
        None => {
            let paths: Vec<_> = installed
                .keys()
                .map(|path| path.to_string_lossy())
                .collect();
            (format!("gpu-trace knows {}", paths.join(", ")), None)
        }
    }
}

fn ptrace() -> Finding {
    const SYS_PTRACE: u64 = 1 << 19;
    let scope = Scope::of_this_host();
    let is_root = geteuid().is_root();
    let held = Process::myself()
        .and_then(|process| process.status())
        .map_or(0, |status| status.capeff);
    let problem = match (scope, held & SYS_PTRACE != 0) {
        (Scope::Nobody, _) => "no process may read another",
        (_, true) => return ("gpu-trace can read every process".into(), None),
        _ if is_root => "without CAP_SYS_PTRACE, gpu-trace cannot read other users' processes",
        (Scope::Descendants | Scope::RootOnly, _) => "gpu-trace cannot read running processes",
        (Scope::Own, _) => return ("gpu-trace can read your own processes".into(), None),
    };
    (problem.into(), Some(scope.advice(is_root).into()))
}

/// Our errors give their advice after a semicolon.
fn split_advice(consequence: &str, error: &anyhow::Error) -> Finding {
    match error.to_string().split_once("; ") {
        Some((problem, advice)) => (format!("{consequence}: {problem}"), Some(advice.into())),
        None => (
            format!("{consequence}: {error:#}"),
            Some("report this, with the output of `uname -a`".into()),
        ),
    }
}
