//! Starts programs that hang, and asks `gpu-trace dump` about them.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::{fmt, fs};

use serde_json::Value;

use crate::{Child, Command, Finished, Release, TestEnv};

pub const CHAIN: &str = "/findings/0/chain";
/// Enough for what does not move at all.
const WINDOW: &str = "300ms";
/// For what must be seen to move, even on a busy machine.
pub const LONG_WINDOW: &str = "2s";

/// Processes on one simulated device, each of which has printed READY.
pub struct HungJob<'a> {
    pub env: &'a TestEnv,
    pub job: Child,
    /// In the order of the commands.
    pub pids: Vec<u32>,
}

/// What `--json` printed. It displays as all of that.
pub struct Answer {
    pub run: Finished,
    pub json: Value,
}

#[derive(Clone, Copy, Default)]
pub struct Setting<'a> {
    pub sim: &'a [&'a str],
    pub agent: bool,
}

pub const COLD: Setting = Setting {
    sim: &[],
    agent: false,
};

pub fn gpu_trace<'a>(env: &'a TestEnv, arguments: &[&str]) -> Command<'a> {
    env.on_host(env.gpu_trace()).args(arguments)
}

/// The arguments with which `env` starts a Python that can load the release's libraries.
pub fn python_words(env: &TestEnv) -> Vec<String> {
    let release = env.release();
    if release != Release::Rocm7 {
        return vec!["/usr/bin/python3".into()];
    }
    let interpreter = env.path("python3");
    env.on_host("patchelf")
        .arg(release.root().join("usr/bin/python3"))
        .arg("--set-interpreter")
        .arg(release.libraries().join("ld-linux-x86-64.so.2"))
        .arg("--output")
        .arg(&interpreter)
        .run()
        .success();
    let libraries = [release.libraries(), xtask::addon::RCCL.libraries()];
    let [own, of_rccl] = libraries.map(|folder| folder.display().to_string());
    vec![
        format!("PYTHONHOME={}", release.root().join("usr").display()),
        format!("LD_LIBRARY_PATH={own}:{of_rccl}"),
        interpreter.display().to_string(),
    ]
}

pub fn wait_for_state(stage: &HungJob, pid: u32, state: &str) {
    let is_reached = |task: fs::DirEntry| {
        fs::read_to_string(task.path().join("status")).is_ok_and(|it| it.contains(state))
    };
    stage.job.wait_until(state, || {
        fs::read_dir(format!("/proc/{pid}/task"))
            .unwrap()
            .flatten()
            .all(is_reached)
    });
}

pub fn has_thread_in_write(pid: u32) -> bool {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    tasks.flatten().any(|task| {
        fs::read_to_string(task.path().join("syscall")).is_ok_and(|call| call.starts_with("1 "))
    })
}

impl<'a> HungJob<'a> {
    /// Each line is a test program and its arguments. Several lines are the ranks of one job.
    pub fn new(env: &'a TestEnv, setting: Setting, lines: &[&str]) -> Self {
        let start = |(rank, line): (usize, &&str)| {
            let (app, arguments) = line.split_once(' ').unwrap_or((line, ""));
            let variables = if lines.len() > 1 {
                format!("RANK={rank} WORLD_SIZE={}", lines.len())
            } else {
                "".into()
            };
            format!(
                "{variables} {} {arguments} & echo STARTED $!",
                env.app(app).display()
            )
        };
        let script = lines
            .iter()
            .enumerate()
            .map(start)
            .collect::<Vec<_>>()
            .join("\n")
            + "\nwait";
        let mut stage = Self::of(
            env,
            Self::command(env, setting).args(["sh", "-c", &script]),
            lines.len(),
        );
        let started =
            || Some(stage.job.printed_pids("STARTED")).filter(|pids| pids.len() == lines.len());
        stage.pids = stage.job.wait_for("the pids", started);
        stage
    }

    /// A command that lacks its program.
    pub fn command(env: &'a TestEnv, setting: Setting) -> Command<'a> {
        let command = match setting.agent {
            true => env.on_device(env.gpu_trace()).args([
                "record",
                "--no-ebpf",
                "-o",
                "trace.db",
                "--force",
                "--",
            ]),
            false => env.on_device("env"),
        };
        command.sim(setting.sim)
    }

    pub fn of(env: &'a TestEnv, command: Command, processes: usize) -> Self {
        let mut job = command.spawn();
        let pids: Vec<_> = (0..processes).map(|_| job.wait_ready()).collect();
        for &pid in pids.iter() {
            settle(&job, pid);
        }
        Self { env, job, pids }
    }

    /// Waits until the device has started a kernel, or logged another event, so many times.
    pub fn reached(self, kernel_or_event: &str, times: usize) -> Self {
        self.job.wait_until(kernel_or_event, || {
            self.job.truth().is_none_or(|truth| {
                let started = truth
                    .started
                    .iter()
                    .filter(|dispatch| dispatch.is(kernel_or_event))
                    .count();
                started + truth.events(kernel_or_event).count() >= times
            })
        });
        self
    }

    /// `gpu-trace dump` for the whole job, from outside its namespace.
    pub fn dump_command(&self, options: &[&str]) -> Command<'a> {
        let window = if options.contains(&"--window") {
            &[][..]
        } else {
            &["--window", WINDOW]
        };
        let target = ["dump", "-p", &self.job.pid().to_string()].map(String::from);
        self.env
            .on_host(self.env.gpu_trace())
            .args(target)
            .args(window)
            .args(options)
    }

    pub fn dump(&self, options: &[&str]) -> Answer {
        Answer::of(self.dump_command(options))
    }
}

/// Waits until each thread of a process is asleep, or has spun for long enough to have reached its wait.
pub fn settle(job: &Child, pid: u32) {
    const SPIN_TICKS: u64 = 5;
    let threads = || -> HashMap<_, _> {
        let tasks = fs::read_dir(format!("/proc/{pid}/task"))
            .into_iter()
            .flatten()
            .flatten();
        let read = |task: fs::DirEntry| {
            let stat = fs::read_to_string(task.path().join("stat")).ok()?;
            let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
            let ticks = fields[11].parse::<u64>().ok()? + fields[12].parse::<u64>().ok()?;
            Some((task.file_name(), (fields[0] == "R", ticks)))
        };
        tasks.filter_map(read).collect()
    };
    let first = OnceCell::new();
    job.wait_until("its threads to settle", || {
        let now = threads();
        let first = first.get_or_init(threads);
        now.iter().all(|(tid, &(runs, ticks))| {
            !runs || ticks >= first.get(tid).map_or(0, |it| it.1) + SPIN_TICKS
        })
    });
}

impl Answer {
    /// Also checks that the exit status and the JSON agree.
    pub fn of(command: Command) -> Self {
        let run = command.arg("--json").run();
        let json: Value =
            serde_json::from_str(&run.stdout).unwrap_or_else(|error| panic!("{error} in {run}"));
        let code = [("ok", 0), ("stuck", 1), ("unknown", 3)]
            .into_iter()
            .find(|(status, _)| json["status"] == *status);
        let answer = Self { run, json };
        assert_eq!(
            (code.map(|it| it.1), &answer.json["schema"]),
            (Some(answer.run.code), &1.into()),
            "{answer}"
        );
        assert_eq!(
            answer.run.code == 1,
            answer.json["findings"][0].is_object(),
            "{answer}"
        );
        answer
    }

    /// The first finding, which must be of this kind.
    #[track_caller]
    pub fn first(&self, kind: &str) -> &Value {
        assert_eq!(self.json["findings"][0]["kind"], kind, "{self}");
        &self.json["findings"][0]
    }

    /// There must be no finding, and the processes must be in these states.
    #[track_caller]
    pub fn is_ok(&self, states: &[&str]) -> &Self {
        let found: Vec<_> = self.json["processes"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| &it["state"])
            .collect();
        assert!(
            self.run.code == 0 && found == states,
            "expected {states:?}, got {self}"
        );
        self
    }

    pub fn process(&self, pid: u32) -> &Value {
        let mut processes = self.json["processes"].as_array().unwrap().iter();
        processes
            .find(|process| process["pid"] == pid)
            .unwrap_or_else(|| panic!("no process {pid} in {self}"))
    }

    /// The frames of a process's main thread must have these texts, in this order. Ids wrap around, so that thread
    /// need not have the lowest.
    #[track_caller]
    pub fn main_thread_has(&self, pid: u32, texts: &[&str]) -> &Self {
        let position = |list: &Value, key: &str| {
            let found = list
                .as_array()
                .unwrap()
                .iter()
                .position(|it| it[key] == pid);
            found.unwrap_or_else(|| panic!("no {key} {pid} in {self}"))
        };
        let process = position(&self.json["processes"], "pid");
        let thread = position(&self.process(pid)["threads"], "tid");
        self.has(
            &format!("/processes/{process}/threads/{thread}/frames"),
            texts,
        )
    }

    /// The part of the JSON at `pointer` must have these texts, in this order.
    #[track_caller]
    pub fn has(&self, pointer: &str, texts: &[&str]) -> &Self {
        let in_reading_order = |link: &Value| format!("{} {}", link["text"], link["details"]);
        let mut rest = match self.json.pointer(pointer) {
            Some(Value::Array(links)) if pointer == CHAIN => {
                links.iter().map(in_reading_order).collect()
            }
            part => part.map(Value::to_string).unwrap_or_default(),
        };
        for text in texts {
            let at = rest
                .find(text)
                .unwrap_or_else(|| panic!("{pointer} lacks {text:?} of {texts:?}: {self}"));
            rest.drain(..at + text.len());
        }
        self
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { json, run } = self;
        write!(
            formatter,
            "{:#}\n{}\n{}\n{}",
            json["findings"], json["notes"], json["processes"], run.stderr
        )
    }
}
