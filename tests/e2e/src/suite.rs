//! Turns test functions into trials, one per release, and skips those that this machine cannot run.

use std::any::type_name;
use std::env;
use std::fs::File;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::process::ExitCode;
use std::sync::{Arc, PoisonError, RwLock};

use libtest_mimic::{Arguments, Completion, Failed, Trial};
use nix::unistd::Uid;
use xtask::release::{Release, require_gpu};
use xtask::test_run::{self, Skip};

use crate::test_env::{Skipped, TestEnv, skip};

#[derive(Default)]
pub struct Suite {
    tests: Vec<Test>,
}

/// A test function and what it needs. By default it runs on the device, once for each of [`Release::BOTH`].
pub struct Test {
    name: String,
    body: Box<dyn Fn(&TestEnv) + Send + Sync>,
    releases: Vec<Release>,
    root: bool,
    simulator_only: bool,
    may_wedge: bool,
    alone: bool,
    quick: bool,
}

impl Suite {
    /// Adds a function, as the test `MODULE::FUNCTION`.
    pub fn add<F: Fn(&TestEnv) + Send + Sync + 'static>(&mut self, body: F) -> &mut Test {
        self.push(path_in_crate::<F>().to_owned(), Box::new(body))
    }

    /// Adds a closure, as the test `MODULE::NAME`.
    pub fn add_named<F: Fn(&TestEnv) + Send + Sync + 'static>(
        &mut self,
        name: impl AsRef<str>,
        body: F,
    ) -> &mut Test {
        let module = path_in_crate::<F>().split("::").next().unwrap_or_default();
        self.push(
            format!("{module}::{}", name.as_ref().replace(' ', "_")),
            Box::new(body),
        )
    }

    fn push(&mut self, name: String, body: Box<dyn Fn(&TestEnv) + Send + Sync>) -> &mut Test {
        let releases = Release::BOTH.to_vec();
        let test = Test {
            name,
            body,
            releases,
            root: false,
            simulator_only: false,
            may_wedge: false,
            alone: false,
            quick: false,
        };
        self.tests.push_mut(test)
    }

    /// Names the main paths. They are all that a quick run has, and those that run on ROCm 5 run on AMD's build too.
    pub fn mark_main_paths(&mut self, names: &[&str]) {
        for name in names {
            let test = self.tests.iter_mut().find(|test| test.name == *name);
            let test = test.unwrap_or_else(|| panic!("no test is called {name}"));
            test.quick = true;
            if test.releases.contains(&Release::Rocm5)
                && !test.releases.contains(&Release::AmdBuild)
            {
                test.releases.push(Release::AmdBuild);
            }
        }
    }

    /// The names of the tests so far that would run on hardware, with `--rebootable`.
    pub fn names_on_hardware(&self) -> Vec<String> {
        let device = Device::Hardware { rebootable: true };
        let tests = self.tests.iter();
        let fit = tests.filter(|test| !test.runs_on(device).is_empty());
        fit.map(|test| test.name.clone()).collect()
    }

    /// Runs the tests that the command line selects.
    pub fn run(mut self) -> ExitCode {
        let is_set = |variable| env::var_os(variable).is_some();
        let device = match is_set(test_run::HARDWARE) {
            true => Device::Hardware {
                rebootable: is_set(test_run::REBOOTABLE),
            },
            false => Device::Simulator,
        };
        if let (Device::Hardware { .. }, Err(reason)) = (device, require_gpu()) {
            eprintln!("{reason}");
            return ExitCode::FAILURE;
        }
        if is_set(test_run::QUICK) {
            self.tests.retain(|test| test.quick);
            for test in &mut self.tests {
                test.releases.retain(|&release| release == Release::Rocm7);
            }
        }
        if is_set(test_run::ONLY_APPLICATIONS) {
            self.tests
                .retain(|test| test.name.starts_with("applications::"));
        }
        let mut trials = Vec::new();
        for test in self.tests.into_iter().map(Arc::new) {
            for release in test.runs_on(device) {
                let (test, name) = (Arc::clone(&test), test.trial_name(release));
                trials.push(Trial::ignorable_test(name, move || test.run(release)));
            }
        }
        let mut arguments = Arguments::from_args();
        // Many tests spend their time waiting for a stall.
        arguments
            .test_threads
            .get_or_insert(2 * std::thread::available_parallelism().map_or(1, usize::from) + 1);
        libtest_mimic::run(&arguments, trials).exit_code()
    }
}

#[derive(Clone, Copy)]
enum Device {
    Simulator,
    Hardware { rebootable: bool },
}

fn path_in_crate<F>() -> &'static str {
    type_name::<F>()
        .split_once("::")
        .map_or("", |(_, path)| path)
}

impl Test {
    /// Runs on these releases. On hardware it runs once, on the machine's own.
    pub fn on(&mut self, releases: impl IntoIterator<Item = Release>) -> &mut Self {
        self.releases = releases.into_iter().collect();
        self
    }

    /// Runs once, and needs neither a device nor ROCm.
    pub fn without_device(&mut self) -> &mut Self {
        self.on([])
    }

    pub fn needs_root(&mut self) -> &mut Self {
        self.root = true;
        self
    }

    /// Is left out on hardware.
    pub fn simulator_only(&mut self) -> &mut Self {
        self.simulator_only = true;
        self
    }

    /// Could leave a real GPU hung, so on hardware it is left out without `--rebootable`.
    pub fn may_wedge(&mut self) -> &mut Self {
        self.may_wedge = true;
        self
    }

    /// Runs while no other test does, for instance because it watches the whole node.
    pub fn alone(&mut self) -> &mut Self {
        self.alone = true;
        self
    }

    /// The release of each trial; `None` stands for a trial without a device.
    fn runs_on(&self, device: Device) -> Vec<Option<Release>> {
        match device {
            Device::Hardware { rebootable }
                if self.simulator_only || (self.may_wedge && !rebootable) =>
            {
                vec![]
            }
            _ if self.releases.is_empty() => vec![None],
            Device::Hardware { .. } => vec![Some(Release::Hardware)],
            Device::Simulator => self.releases.iter().copied().map(Some).collect(),
        }
    }

    fn trial_name(&self, release: Option<Release>) -> String {
        release.map_or_else(
            || self.name.clone(),
            |release| format!("{}::{release}", self.name),
        )
    }

    fn run(&self, release: Option<Release>) -> Result<Completion, Failed> {
        static MACHINE: RwLock<()> = RwLock::new(());
        let _alone = self
            .alone
            .then(|| MACHINE.write().unwrap_or_else(PoisonError::into_inner));
        let _shared = (!self.alone).then(|| MACHINE.read().unwrap_or_else(PoisonError::into_inner));

        let env = TestEnv::new(release);
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
            self.skip_unless_able(release);
            (self.body)(&env);
        }));
        let Err(payload) = outcome else {
            return Ok(Completion::Completed);
        };
        if let Some(Skipped(reason)) = payload.downcast_ref() {
            if let Some(log) = env::var_os(test_run::SKIP_LOG) {
                Skip {
                    test: self.trial_name(release),
                    reason: reason.clone(),
                }
                .append_to(Path::new(&log))?;
            }
            return Ok(Completion::ignored_with(reason));
        }
        let message = payload
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(payload.downcast_ref::<&str>().copied());
        Err(format!(
            "{}\nIts files are kept in {}",
            message.unwrap_or("panicked"),
            env.keep().display()
        )
        .into())
    }

    fn skip_unless_able(&self, release: Option<Release>) {
        if let Some(release) = release.filter(|release| !release.is_installed()) {
            skip(test_run::not_installed(release));
        }
        if self.root && !Uid::effective().is_root() {
            skip("needs root");
        }
        if let Some(release) = release {
            let node = if release == Release::Hardware {
                "/dev/kfd"
            } else {
                "/dev/fuse"
            };
            if let Err(error) = File::options().read(true).write(true).open(node) {
                skip(format!("cannot open {node}: {error}"));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(_: &TestEnv) {}

    const HARDWARE: Device = Device::Hardware { rebootable: false };
    const REBOOTABLE: Device = Device::Hardware { rebootable: true };

    #[test]
    fn a_trial_is_named_after_module_function_and_release() {
        let mut suite = Suite::default();
        assert_eq!(
            suite.add(passes).trial_name(Some(Release::Rocm7)),
            "suite::tests::passes::7.2"
        );
        assert_eq!(
            suite.add_named("graph 255", |_| {}).trial_name(None),
            "suite::graph_255"
        );
    }

    #[test]
    fn hardware_runs_a_test_once_unless_it_is_unfit() {
        let mut suite = Suite::default();
        assert_eq!(
            suite.add(passes).runs_on(Device::Simulator),
            Release::BOTH.map(Some)
        );
        assert_eq!(
            suite.add(passes).runs_on(HARDWARE),
            [Some(Release::Hardware)]
        );
        assert_eq!(suite.add(passes).without_device().runs_on(HARDWARE), [None]);
        assert_eq!(suite.add(passes).simulator_only().runs_on(REBOOTABLE), []);
        assert_eq!(suite.add(passes).may_wedge().runs_on(HARDWARE), []);
        assert_eq!(
            suite.add(passes).may_wedge().runs_on(REBOOTABLE),
            [Some(Release::Hardware)]
        );
    }
}
