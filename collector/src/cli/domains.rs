//! What `record` traces beside kernels, and where it writes, in rocprofv3's words.

use std::{
    env, fs,
    os::unix::fs::{MetadataExt, lchown},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use gpu_trace_common::timeline::{
    ALLOCATIONS, COPIES, EVICTIONS, HIP_CALLS, MARKERS, MIGRATIONS, PAGE_FAULTS, Settings,
};
use nix::unistd::geteuid;
use regex::{Captures, Regex};

use crate::{export::Format, record::SudoUser};

const FROM_THE_DRIVER: u64 = PAGE_FAULTS | MIGRATIONS | EVICTIONS;

/// Declares the options, in which each switch takes an optional true or false.
macro_rules! options {
    ($($(#[$meta:meta])* $switch:ident,)* ; $($rest:tt)*) => {
        #[derive(clap::Args)]
        #[group(skip)]
        #[command(next_help_heading = "What to trace, as in rocprofv3")]
        pub struct Domains {
            $(
                $(#[$meta])*
                #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
                #[arg(value_parser = boolean)]
                $switch: Option<bool>,
            )*
            $($rest)*
        }
    };
}

options! {
    /// Kernels, which are always traced
    kernel_trace,
    /// Copies between host and devices [default: true]
    memory_copy_trace,
    /// Allocations and frees
    memory_allocation_trace,
    /// HIP calls, and the stream and graph of each kernel and copy
    hip_trace,
    #[arg(hide = true)]
    hip_runtime_trace,
    #[arg(hide = true)]
    hip_graph_trace,
    /// roctx ranges and marks
    marker_trace,
    /// The driver's page faults, migrations and evictions; needs root
    kfd_trace,
    /// Only its page faults and unmappings
    kfd_page_mapping_trace,
    /// Only its migrations
    kfd_page_migration_trace,
    /// Only its evictions
    kfd_queue_trace,
    /// All of the above
    #[arg(short = 'r')]
    runtime_trace,
    /// The same
    #[arg(short = 's')]
    sys_trace,
    /// Print the report at the end
    stats,
    #[arg(short = 'S', hide = true)]
    summary,
    #[arg(short = 'D', hide = true)]
    summary_per_domain,
    ;
    /// Write NAME_results.db; %hostname%, %pid% and %env{VARIABLE}% are filled in
    #[arg(long, value_name = "NAME", conflicts_with = "output")]
    output_file: Option<PathBuf>,
    /// Write into this folder, which is made if need be; -o then gives a NAME
    #[arg(short = 'd', long, value_name = "FOLDER")]
    output_directory: Option<PathBuf>,
    /// At the end, also write csv, pftrace or html beside the database
    #[arg(short = 'f', long, value_name = "FORMAT", num_args = 1.., value_delimiter = ',', value_parser = format)]
    output_format: Vec<Format>,
}

pub fn boolean(text: &str) -> Result<bool, String> {
    match text.to_lowercase().as_str() {
        "true" | "t" | "yes" | "y" | "on" | "1" => Ok(true),
        "false" | "f" | "no" | "n" | "off" | "0" => Ok(false),
        _ => Err("give true or false, or put -- before the command".into()),
    }
}

fn format(text: &str) -> Result<Format, &'static str> {
    match text.to_lowercase().as_str() {
        "pftrace" => Ok(Format::Perfetto),
        "json" => Err("gpu-trace writes no JSON trace; afterwards, run `gpu-trace report FILE --json`"),
        "otf2" => Err("gpu-trace writes no OTF2; the nearest is pftrace"),
        other => clap::ValueEnum::from_str(other, false)
            .map_err(|_| "give rocpd, csv, pftrace or html, or put -- before the command"),
    }
}

impl Domains {
    pub fn settings(&self, use_agent: bool) -> Result<Settings> {
        let all = self.runtime_trace == Some(true) || self.sys_trace == Some(true);
        let kfd = self.kfd_trace.unwrap_or(all);
        let hip = self.hip_runtime_trace.or(self.hip_trace).or(self.hip_graph_trace.filter(|&is_on| is_on));
        let switches = [
            (COPIES, self.memory_copy_trace.unwrap_or(use_agent)),
            (ALLOCATIONS, self.memory_allocation_trace.unwrap_or(all)),
            (HIP_CALLS, hip.unwrap_or(all)),
            (MARKERS, self.marker_trace.unwrap_or(all)),
            (PAGE_FAULTS, self.kfd_page_mapping_trace.unwrap_or(kfd)),
            (MIGRATIONS, self.kfd_page_migration_trace.unwrap_or(kfd)),
            (EVICTIONS, self.kfd_queue_trace.unwrap_or(kfd)),
        ];
        let wanted = switches.into_iter().filter(|&(_, is_on)| is_on).map(|(bit, _)| bit).sum::<u64>();
        ensure!(
            use_agent || wanted & !FROM_THE_DRIVER == 0,
            "only the agent sees HIP calls, markers, copies and allocations; drop --no-agent"
        );
        if self.kernel_trace == Some(false) {
            log::warn!("Kernels are always recorded, whatever --kernel-trace says.");
        }
        Ok(Settings { wanted })
    }

    pub fn wants_summary(&self) -> bool {
        [self.stats, self.summary, self.summary_per_domain].contains(&Some(true))
    }

    /// Those to write beside the recording, which is rocpd already.
    pub fn further_formats(&self) -> impl Iterator<Item = Format> {
        [Format::Csv, Format::Perfetto, Format::Html].into_iter().filter(|format| self.output_format.contains(format))
    }

    /// The file to write, given `-o`. If it is named as rocprofv3 would, its folder is made too.
    pub fn file(&self, output: Option<PathBuf>) -> Result<Option<PathBuf>> {
        if self.output_file.is_none() && self.output_directory.is_none() {
            return Ok(output);
        }
        let name = self.output_file.as_deref().or(output.as_deref()).unwrap_or(Path::new("%hostname%/%pid%"));
        let path = self.output_directory.clone().unwrap_or_default().join(name);
        let path = fill_in(path.to_str().with_context(|| format!("{} is not UTF-8; use -o alone", path.display()))?)?;
        let path = PathBuf::from(if path.ends_with(".db") { path } else { path + "_results.db" });
        make_folders_of(&path)?;
        Ok(Some(path))
    }
}

fn fill_in(path: &str) -> Result<String> {
    let mut unknown = None;
    let placeholder = Regex::new(r"%(?:env|ENV|q)\{(\w+)\}%?|%([a-z_]+)%")?;
    let filled = placeholder.replace_all(path, |found: &Captures| {
        let value = match (found.get(1), &found[0]) {
            (Some(variable), _) => env::var(variable.as_str()).ok(),
            (_, "%hostname%") => nix::unistd::gethostname().ok().map(|name| name.to_string_lossy().into_owned()),
            (_, "%pid%") => Some(std::process::id().to_string()),
            _ => None,
        };
        value.unwrap_or_else(|| unknown.insert(found[0].to_owned()).clone())
    });
    match unknown {
        Some(it) => {
            bail!("cannot fill in {it} in {path}; use %hostname%, %pid%, or %env{{NAME}}% of a variable that is set")
        }
        None => Ok(filled.into_owned()),
    }
}

fn make_folders_of(file: &Path) -> Result<()> {
    let is_missing = |folder: &&Path| !folder.as_os_str().is_empty() && !folder.exists();
    let (missing, user): (Vec<_>, Option<SudoUser>) =
        (file.ancestors().skip(1).filter(is_missing).collect(), SudoUser::find()?);
    // The host's name, and so its folder's, is easy to guess.
    let trusted = [0, user.as_ref().map_or_else(geteuid, SudoUser::uid).as_raw()];
    let is_planted = |link: fs::Metadata| link.is_symlink() && !trusted.contains(&link.uid());
    if let Some(folder) = file.ancestors().skip(1).find(|folder| folder.symlink_metadata().is_ok_and(is_planted)) {
        ensure!(!geteuid().is_root(), "{} is another user's link; choose another folder", folder.display());
    }
    for folder in missing.into_iter().rev() {
        // Another rank may be making it too.
        fs::create_dir_all(folder).with_context(|| format!("cannot make the folder {}", folder.display()))?;
        if let Some(user) = &user {
            // As with the file, it may have to stay root's.
            let _ = lchown(folder, Some(user.uid().into()), Some(user.gid().into()));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::cli::record::Options;

    fn parse(line: &str) -> Result<Domains, String> {
        let options = Options::try_parse_from(["record"].into_iter().chain(line.split_whitespace()));
        options.map(|options| options.domains).map_err(|error| error.to_string())
    }

    #[test]
    fn switches_add_up_and_the_narrower_one_wins() {
        let wanted = |line| parse(line).unwrap().settings(true).unwrap().wanted;
        assert_eq!(wanted("--kernel-trace --stats -f rocpd -- app --hip-trace"), COPIES);
        assert_eq!(wanted("--hip-runtime-trace True --memory-copy-trace=0 -- app"), HIP_CALLS);
        assert_eq!(wanted("-s --kfd-trace off --hip-trace no -p 1"), COPIES | ALLOCATIONS | MARKERS);
        assert_eq!(wanted("--kfd-trace --kfd-queue-trace false --hsa-trace false"), COPIES | PAGE_FAULTS | MIGRATIONS);
        assert_eq!(parse("--kfd-queue-trace").unwrap().settings(false).unwrap().wanted, EVICTIONS);
        assert!(parse("--marker-trace").unwrap().settings(false).is_err());
    }

    #[test]
    fn what_we_lack_is_named_with_the_nearest_thing() {
        for (line, parts) in [
            ("--rccl-trace -- app", ["--rccl-trace", "--hip-trace"]),
            ("-P 1:2:3 4:5:6 -- app", ["--collection-period", "--duration"]),
            ("--output-format csv json -- app", ["--output-format", "report FILE --json"]),
            ("--hip-trace ./app", ["--hip-trace", "put -- before"]),
        ] {
            let error = parse(line).err().unwrap();
            assert!(parts.iter().all(|part| error.contains(part)), "{error}");
        }
    }

    #[test]
    fn files_are_named_as_rocprofv3_names_them() {
        let folder = tempfile::tempdir().unwrap();
        let file = |line: &str, output: Option<&str>| {
            parse(&format!("-d {}/new {line}", folder.path().display())).unwrap().file(output.map(PathBuf::from))
        };
        let expected = folder.path().join(format!("new/run-{}_results.db", std::process::id()));
        assert_eq!(file("--output-file run-%pid%", None).unwrap(), Some(expected));
        assert_eq!(file("", Some("t.db")).unwrap(), Some(folder.path().join("new/t.db")));
        assert!(file("", None).unwrap().unwrap().parent().unwrap().is_dir());
        assert!(file("", Some("%env{NOT_SET_ANYWHERE}%")).unwrap_err().to_string().contains("NOT_SET_ANYWHERE"));
    }
}
