//! rocprofv3's job files: text with `pmc:` lines, or a list of `jobs` in YAML or JSON.
//!
//! rocprofv3 runs the program once for each job. Here the jobs become the groups of one run.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use regex_lite::Regex;

use crate::{
    Filter, Group, Iterations, Name,
    document::{Content, Node, read_text},
    pattern, suggestion,
};

const COUNTER_KEYS: &str =
    "pmc pmc_groups kernel_include_regex kernel_exclude_regex kernel_iteration_range";
/// They stand for the flags of the same name, as does every other `*_trace`.
const FLAG_KEYS: &str = "hip_trace marker_trace extra_counters replay_mode replay_passes replay_patience \
    kernel_replay_beta_enabled pc_sampling_beta_enabled pc_sampling_method pc_sampling_unit pc_sampling_interval";
/// What gpu-trace does in any case.
const NEEDLESS_KEYS: &str = "kernel_trace";
/// The keys of rocprofv3 that mean nothing here.
const IGNORED_KEYS: &str = "output_file output_directory output_format output_config log_level stats summary \
    summary_per_domain summary_groups summary_output_file summary_units truncate_kernels mangled_kernels kernel_rename \
    pmc_group_interval collection_period collection_period_unit selected_regions agent_index group_by_queue preload \
    list_avail list_metrics minimum_output_data disable_signal_handlers process_sync rocm_root sub_directory name";
const IGNORED_FAMILIES: [&str; 3] = ["att", "perfetto_", "spm"];
/// The first rocprof's. rocprofv3 passes over them too.
const OLD_KEYS: [(&str, &str); 3] = [
    ("range", "--kernel-iteration-range"),
    ("kernel", "--kernel-include-regex"),
    ("gpu", "ROCR_VISIBLE_DEVICES"),
];

/// Holds all that a job file asks for.
#[derive(Debug, Default)]
pub struct Jobs {
    pub groups: Vec<Group>,
    /// The filter of a lone job without counters. It applies to the counters on the command line.
    pub filter: Filter,
    pub flags: Vec<Flag>,
    pub remarks: Vec<String>,
}

/// Holds a setting of a job file that stands for a flag of the command line.
#[derive(Debug, PartialEq)]
pub struct Flag {
    /// The flag's name, without its dashes.
    pub name: String,
    /// A switch has no value.
    pub value: Option<String>,
    pub place: String,
}

/// `given` is the filter on the command line, which holds for every job.
pub fn read(file: &Path, given: &Filter) -> Result<Jobs> {
    let text = read_text(file)?;
    let mut jobs = Jobs {
        filter: given.clone(),
        ..Jobs::default()
    };
    let mut lines = text
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty() && !line.starts_with(['#', '/']));
    let first = lines.next().unwrap_or_default().to_lowercase();
    let extension = file.extension().unwrap_or_default().to_ascii_lowercase();
    if first.starts_with(['{', '[']) {
        jobs.add_document(&Node::parse(file, &as_yaml(&text))?, given)?;
    } else if ["jobs", "-"].iter().any(|start| first.starts_with(start))
        || extension == "yaml"
        || extension == "yml"
    {
        jobs.add_document(&Node::parse(file, &text)?, given)?;
    } else {
        jobs.add_text(file, &text, given)?;
        ensure!(
            !jobs.groups.is_empty(),
            "{} names no counter; write a line such as `pmc: SQ_WAVES`",
            file.display()
        );
    }
    Ok(jobs)
}

/// JSON is YAML, but for its tabs and the comments that people add.
fn as_yaml(json: &str) -> String {
    let string_or_comment =
        Regex::new(r#"("(?:[^"\\\n]|\\.)*")|//.*"#).expect("it is a valid pattern");
    string_or_comment.replace_all(json, "$1").replace('\t', " ")
}

fn is_among(keys: &str, key: &str) -> bool {
    keys.split(' ').any(|known| known == key)
}

impl Jobs {
    fn add_text(&mut self, file: &Path, text: &str, filter: &Filter) -> Result<()> {
        for (number, line) in (1..).zip(text.lines()) {
            let place = format!("{}:{number}", file.display());
            let line = line
                .split('#')
                .next()
                .and_then(|line| line.split("//").next())
                .unwrap_or_default()
                .trim();
            let (key, value) = line.split_once(':').unwrap_or((line, ""));
            let key = key.trim().to_lowercase();
            if key == "pmc" && line.contains(':') {
                let names = Name::all_in(
                    value.trim().trim_start_matches('[').trim_end_matches(']'),
                    &place,
                );
                self.add_group(names, filter, &place);
            } else if let Some((_, instead)) = OLD_KEYS.iter().find(|(old, _)| *old == key) {
                let remark =
                    format!("{place}: `{key}` is ignored, as it is by rocprofv3; use {instead}.");
                self.remarks
                    .extend(Some(remark).filter(|_| !value.trim().is_empty()));
            } else if !line.is_empty() {
                bail!(
                    "{place}: `{line:.40}` does not begin with `pmc:`. Give each group one such line, and each comment a `#`"
                );
            }
        }
        Ok(())
    }

    fn add_group(&mut self, names: Vec<Name>, filter: &Filter, place: &str) {
        if names.is_empty() {
            self.remarks.push(format!(
                "{place}: this group names no counter, and is ignored."
            ));
        } else {
            self.groups.push(Group {
                names,
                filter: filter.clone(),
            });
        }
    }

    fn add_document(&mut self, root: &Node, given: &Filter) -> Result<()> {
        let jobs = if let Content::Map(_) = *root.content {
            root.get("jobs")?
        } else {
            None
        };
        if jobs.is_some()
            && let Some((key, _)) = root
                .entries()?
                .iter()
                .find(|(key, _)| is_among(COUNTER_KEYS, &key.key()))
        {
            return Err(key.error(format_args!(
                "`{}` is outside every job; indent it under one",
                key.key()
            )));
        }
        let jobs = jobs.unwrap_or(root);
        ensure!(
            !jobs.items().is_empty(),
            jobs.error("there is no job; write one such as `- pmc: [SQ_WAVES]`")
        );
        for job in jobs.items() {
            self.add_job(job, given, jobs.items().len() == 1)?;
        }
        Ok(())
    }

    fn add_job(&mut self, job: &Node, given: &Filter, is_alone: bool) -> Result<()> {
        for (key, value) in job.entries()? {
            job.get(&key.key())?;
            self.add_setting(key, value)?;
        }
        let filter = filter(job, given)?;
        let before = self.groups.len();
        for key in ["pmc", "pmc_groups"] {
            let Some(value) = job.get(key)? else { continue };
            let is_list = |node: &Node| matches!(*node.content, Content::List(_));
            let has_groups = key == "pmc_groups" || value.items().iter().any(is_list);
            if has_groups && value.items().len() > 1 && !value.items().iter().all(is_list) {
                return Err(value
                    .error("give each group its own brackets, as in [[SQ_WAVES], [GRBM_COUNT]]"));
            }
            for group in if has_groups {
                value.items()
            } else {
                std::slice::from_ref(value)
            } {
                let names = group
                    .items()
                    .iter()
                    .map(|item| Ok(Name::all_in(item.text()?, &item.place())));
                self.add_group(
                    names.collect::<Result<Vec<_>>>()?.concat(),
                    &filter,
                    &group.place(),
                );
            }
        }
        if self.groups.len() == before && filter != *given {
            ensure!(
                is_alone,
                job.error("this job has a filter and no counters; is its `-` one too many?")
            );
            self.filter = filter;
        }
        Ok(())
    }

    fn add_setting(&mut self, key: &Node, value: &Node) -> Result<()> {
        let name = key.key();
        let place = key.place();
        let is_off = value.is_nothing() || ["false", "no", "off"].contains(&&*value.key());
        if is_among(FLAG_KEYS, &name) || name.ends_with("_trace") && !is_among(NEEDLESS_KEYS, &name)
        {
            let is_on = ["true", "yes", "on"].contains(&&*value.key());
            let flag = Flag {
                name: name.replace('_', "-"),
                value: (!is_on).then_some(value.text()?.into()),
                place,
            };
            match self.flags.iter().find(|known| known.name == flag.name) {
                _ if is_off => {}
                None => self.flags.push(flag),
                Some(known) if known.value == flag.value => {}
                Some(known) => {
                    bail!(
                        "{}: `{name}` differs from that at {}; all jobs share one run",
                        flag.place,
                        known.place
                    )
                }
            }
        } else if is_among(IGNORED_KEYS, &name)
            || IGNORED_FAMILIES
                .iter()
                .any(|family| name.starts_with(family))
        {
            let instead = match &*name {
                "output_file" | "output_directory" => "; -o names the recording",
                "output_format" => "; `gpu-trace export` converts the recording",
                "pmc_group_interval" => "; each kernel is replayed for all groups",
                _ => "",
            };
            if !is_off {
                self.remarks
                    .push(format!("{place}: `{name}` is ignored{instead}."));
            }
        } else if !is_among(COUNTER_KEYS, &name) && !is_among(NEEDLESS_KEYS, &name) {
            let known = [COUNTER_KEYS, FLAG_KEYS, NEEDLESS_KEYS, IGNORED_KEYS, "jobs"];
            let hint = suggestion(&name, known.into_iter().flat_map(|keys| keys.split(' ')));
            bail!(
                "{place}: `{name}` is not a key of a job{}",
                hint.unwrap_or("; remove it".into())
            );
        }
        Ok(())
    }
}

fn filter(job: &Node, given: &Filter) -> Result<Filter> {
    let mut filter = given.clone();
    let conflict = |node: &Node, key: &str| {
        node.error(format_args!(
            "`{key}` differs from --{} on the command line; keep one",
            key.replace('_', "-")
        ))
    };
    for (key, field) in [
        ("kernel_include_regex", &mut filter.include),
        ("kernel_exclude_regex", &mut filter.exclude),
    ] {
        let Some(node) = job.get(key)? else { continue };
        let text = node.text()?;
        match field {
            _ if text.is_empty() => {}
            Some(given) if given.as_str() != text => return Err(conflict(node, key)),
            _ => {
                *field = Some(
                    pattern(text).map_err(|error| node.error(format_args!("`{key}`: {error}")))?,
                )
            }
        }
    }
    if let Some(node) = job.get("kernel_iteration_range")?
        && let Some(iterations) = iterations(node)?
    {
        ensure!(
            given.iterations.as_ref().is_none_or(|it| *it == iterations),
            conflict(node, "kernel_iteration_range")
        );
        filter.iterations = Some(iterations);
    }
    Ok(filter)
}

fn iterations(node: &Node) -> Result<Option<Iterations>> {
    Ok(match &*node.content {
        Content::List(items) => Iterations::all_of(
            items
                .iter()
                .map(iterations)
                .collect::<Result<Vec<_>>>()?
                .into_iter()
                .flatten(),
        ),
        _ => Iterations::all_of([node.text()?.parse().map_err(|error| node.error(error))?]),
    })
}
