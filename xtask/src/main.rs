//! Development tasks, run as `cargo xtask TASK`. See docs/testing.md.

mod apps;
mod bench;
mod demo;
mod dist;
mod ebpf;
mod elf;
mod kernel;
mod lint;
mod setup;
mod shell;
mod soak;
mod test;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Parser;
use xtask::release::Release;

/// Development tasks of gpu-trace. Each installs what it lacks, and says so first.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Trace a HIP program on the simulated GPU, and print the report
    Demo,
    /// Run the unit and end-to-end tests
    Test(test::Options),
    /// Trace many racing programs, and count hangs and wrong recordings
    Soak(soak::Options),
    /// Measure the figures that the docs state
    Bench {
        /// All by default
        benchmarks: Vec<bench::Benchmark>,
        #[command(flatten)]
        size: bench::Size,
    },
    /// Build the tarball and the Debian package
    Dist,
    /// Run rustfmt and clippy on every crate
    Lint,
    /// Rebuild the committed BPF object
    Ebpf {
        /// Change nothing, and fail if the object is stale
        #[arg(long)]
        check: bool,
    },
    /// Check that another kernel accepts the BPF object, under emulation
    Kernel {
        /// A kernel with BTF, such as Debian's vmlinuz
        image: std::path::PathBuf,
    },
    /// Build the programs in tests/apps for each ROCm release
    Apps {
        /// Programs, or folders of them; by default all but `bench`
        names: Vec<String>,
    },
    /// Install what the tests need
    Setup {
        /// Also what `test --applications` needs
        #[arg(long)]
        applications: bool,
        /// Also what `test --ci` needs
        #[arg(long)]
        ci: bool,
    },
}

fn main() -> ExitCode {
    let is_wrapper = std::env::var_os(ebpf::WRAPPER_VARIABLE).is_some();
    let Err(error) = (if is_wrapper {
        Err(ebpf::wrap_rustc())
    } else {
        run(Task::parse())
    }) else {
        return ExitCode::SUCCESS;
    };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn run(task: Task) -> Result<()> {
    match task {
        Task::Demo => demo::run(),
        Task::Test(options) => test::run(&options),
        Task::Soak(options) => soak::run(&options),
        Task::Bench { benchmarks, size } => bench::run(&benchmarks, size),
        Task::Dist => dist::run(),
        Task::Lint => lint::run(),
        Task::Ebpf { check: true } => ebpf::check(),
        Task::Ebpf { check: false } => ebpf::rebuild(),
        Task::Kernel { image } => kernel::run(&image),
        Task::Apps { names } => apps::build(&set_up()?, &names),
        Task::Setup { applications, ci } => {
            for release in set_up()? {
                eprintln!("ROCm {release} is ready");
            }
            for missing in
                setup::applications::install(test::offered_applications(applications, ci))?
            {
                eprintln!("{missing}");
            }
            Ok(())
        }
    }
}

/// Returns the releases that could be had.
fn set_up() -> Result<Vec<Release>> {
    let setup = setup::for_tests(&Release::ALL)?;
    for missing in setup.missing.iter() {
        eprintln!("{missing}");
    }
    ensure!(
        !setup.ready.is_empty(),
        "no ROCm release could be installed"
    );
    Ok(setup.ready)
}
