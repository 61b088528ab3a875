//! Describes a command to run, on the device or beside it.

use std::ffi::{OsStr, OsString};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;
use std::{fs, process};

use nix::unistd::Uid;
use xtask::places;

use crate::test_env::HOST_MEMORY_VARIABLE;
use crate::{Child, Finished, TestEnv};

/// Only ends a hang, so it is far more than any command needs on a busy machine.
const DEADLINE: Duration = Duration::from_secs(180);

#[must_use]
pub struct Command<'a> {
    env: &'a TestEnv,
    words: Vec<OsString>,
    variables: Vec<(OsString, OsString)>,
    simulator: Option<PathBuf>,
    simulator_options: Vec<OsString>,
    unprivileged: bool,
    expects_violation: bool,
    deadline: Duration,
    stdin: Stdio,
}

impl<'a> Command<'a> {
    /// The user and group that [`Self::unprivileged`] gives, when the tests run as root.
    pub const NOBODY: u32 = 65534;

    pub(crate) fn new(env: &'a TestEnv, program: &OsStr, simulator: Option<PathBuf>) -> Self {
        let words = vec![program.into()];
        let variables = Vec::new();
        let simulator_options = Vec::new();
        let unprivileged = false;
        let expects_violation = false;
        let deadline = DEADLINE;
        Self {
            env,
            words,
            variables,
            simulator,
            simulator_options,
            unprivileged,
            expects_violation,
            deadline,
            stdin: Stdio::null(),
        }
    }

    pub fn arg(self, argument: impl AsRef<OsStr>) -> Self {
        self.args([argument])
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.words.extend(
            arguments
                .into_iter()
                .map(|argument| argument.as_ref().into()),
        );
        self
    }

    /// Sets a variable. On the device, gpu-sim has it too.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.variables
            .push((name.as_ref().into(), value.as_ref().into()));
        self
    }

    /// Is for a kernel whose atomics race with the host's, as those of `printf` do. The simulator can do them only in the
    /// driver's memory, so the runtime is told to use that for the host too.
    pub fn with_host_atomics(self) -> Self {
        if self.simulator.is_none() {
            return self;
        }
        self.env(HOST_MEMORY_VARIABLE, "0")
    }

    /// Gives it something to read. By default there is nothing.
    pub fn stdin(mut self, stdin: impl Into<Stdio>) -> Self {
        self.stdin = stdin.into();
        self
    }

    /// Adds options of gpu-sim, such as `["--arch", "gfx942"]`. Hardware ignores them.
    pub fn sim(mut self, options: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.simulator_options
            .extend(options.into_iter().map(|option| option.as_ref().into()));
        self
    }

    /// Uses this gpu-sim instead of the checkout's.
    pub fn simulated_by(mut self, gpu_sim: impl Into<PathBuf>) -> Self {
        self.simulator = self.simulator.map(|_| gpu_sim.into());
        self
    }

    /// Runs the program, though not gpu-sim, as an ordinary user.
    pub fn unprivileged(mut self) -> Self {
        self.unprivileged = true;
        self
    }

    /// Lets it break the queue protocol, which otherwise fails the test.
    pub fn expects_violation(mut self) -> Self {
        self.expects_violation = true;
        self
    }

    /// How long after its start a wait for it fails the test.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = deadline;
        self
    }

    /// Runs it to its end, whatever its exit status.
    #[track_caller]
    pub fn run(self) -> Finished {
        self.spawn().wait()
    }

    #[track_caller]
    pub fn spawn(self) -> Child {
        let log = self.env.next_log();
        let truth = self
            .simulator
            .is_some()
            .then(|| log.with_extension("truth"));
        let mut words: Vec<OsString> = Vec::new();
        if let (Some(simulator), Some(truth)) = (&self.simulator, &truth) {
            words.extend([simulator.into(), "--truth".into(), truth.into()]);
            words.extend(self.simulator_options.iter().cloned().chain(["--".into()]));
        }
        if self.unprivileged && Uid::effective().is_root() {
            self.env.share();
            words.extend(self.drop_privileges());
            words.extend(self.words.iter().map(|word| self.within_reach(word, &log)));
        } else {
            words.extend(self.words.iter().cloned());
        }

        let mut command = process::Command::new(&words[0]);
        command.args(&words[1..]).current_dir(self.env.path(""));
        // With these, gpu-trace would run its command as whoever started the tests through sudo.
        command
            .env_remove("SUDO_UID")
            .env_remove("SUDO_GID")
            .env_remove("SUDO_USER")
            .env_remove("SUDO_COMMAND");
        command.envs(self.variables).stdin(self.stdin);
        let mut child = Child::spawn(command, &log, truth, self.deadline);
        child.expects_violation = self.expects_violation;
        child
    }

    fn drop_privileges(&self) -> Vec<OsString> {
        let gpu_group = fs::metadata("/dev/kfd")
            .ok()
            .filter(|_| self.env.on_hardware())
            .map(|node| node.gid());
        let groups = gpu_group.map_or("--clear-groups".into(), |group| format!("--groups={group}"));
        let line = format!(
            "setpriv --reuid={0} --regid={0} {groups} --pdeathsig=keep --",
            Self::NOBODY
        );
        line.split(' ').map(OsString::from).collect()
    }

    /// Replaces the path of a built file with that of a copy, as the checkout may be closed to other users.
    fn within_reach(&self, word: &OsStr, log: &Path) -> OsString {
        let path = Path::new(word);
        let Some(name) = path
            .file_name()
            .filter(|_| path.starts_with(places::target()) && path.is_file())
        else {
            return word.into();
        };
        let folder = log.with_extension("bin");
        fs::create_dir_all(&folder).expect("a folder for copies");
        // Not `fs::copy`: a process that another thread forks would inherit the open file, and make it "busy".
        let copied = process::Command::new("cp").arg(path).arg(&folder).status();
        assert!(
            copied.is_ok_and(|status| status.success()),
            "cannot copy {}",
            path.display()
        );
        folder.join(name).into()
    }
}
