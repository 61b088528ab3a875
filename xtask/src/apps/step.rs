//! One command that makes one file, run only when it or its inputs have changed.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;
use std::thread;

use anyhow::{Context, Result, ensure};
use xtask::places;

pub struct Step {
    /// Lacks only its last argument, the file to write.
    pub command: Command,
    pub inputs: Vec<PathBuf>,
    pub output: PathBuf,
    /// Whether the build may succeed without it.
    pub optional: bool,
}

/// Runs the steps, one per core, and returns the outputs that are needed and could not be made.
pub fn run_all(steps: Vec<Step>) -> Vec<PathBuf> {
    let pending = Mutex::new(steps.into_iter());
    let failed = Mutex::new(Vec::new());
    let next = || pending.lock().unwrap().next();
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(2, usize::from) {
            scope.spawn(|| {
                while let Some(mut step) = next() {
                    if let Err(error) = step.run() {
                        eprintln!("Cannot build {}: {error:#}", step.label());
                        // No test may run an older build in its place.
                        fs::remove_file(&step.output).ok();
                        failed
                            .lock()
                            .unwrap()
                            .extend((!step.optional).then_some(step.output));
                    }
                }
            });
        }
    });
    failed.into_inner().unwrap()
}

impl Step {
    fn run(&mut self) -> Result<()> {
        let fingerprint = self.fingerprint()?;
        let stamp = self.hidden_file("stamp");
        if self.output.exists() && fs::read_to_string(&stamp).is_ok_and(|old| old == fingerprint) {
            return Ok(());
        }
        eprintln!("    Building {}", self.label());
        // Renamed into place, as a test may be running the old file.
        let partial = self.hidden_file("partial");
        let result = self
            .command
            .arg(&partial)
            .output()
            .with_context(|| format!("cannot start {:?}", self.command))?;
        eprint!("{}", String::from_utf8_lossy(&result.stderr));
        ensure!(result.status.success(), "{:?} failed", self.command);
        fs::remove_file(&stamp).ok();
        fs::rename(partial, &self.output)?;
        Ok(fs::write(stamp, fingerprint)?)
    }

    fn fingerprint(&self) -> Result<String> {
        let mut hasher = DefaultHasher::new();
        format!("{:?}", self.command).hash(&mut hasher);
        for input in &self.inputs {
            fs::read(input)
                .with_context(|| format!("cannot read {}", input.display()))?
                .hash(&mut hasher);
        }
        Ok(hasher.finish().to_string())
    }

    fn hidden_file(&self, suffix: &str) -> PathBuf {
        self.output.with_file_name(format!(
            ".{}.{suffix}",
            self.output.file_name().unwrap_or_default().display()
        ))
    }

    fn label(&self) -> String {
        self.output
            .strip_prefix(places::target())
            .unwrap_or(&self.output)
            .display()
            .to_string()
    }
}
