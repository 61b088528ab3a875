//! Removes host names, command lines and paths.
//!
//! A field that is known to hold one is replaced whole. All other text is searched, as a remark, a marker or a
//! kernel's name can quote any of them.

use std::{borrow::Cow, cmp::Reverse, collections::BTreeSet};

use anyhow::Result;
use regex::{Captures, Regex, RegexBuilder};
use serde_json::{Value, json};

use crate::{
    inspect::evidence::Dump,
    trace::{Trace, rank},
};

const REMOVED: &str = "[redacted]";
/// A command line is searched for by this much of its start.
const MAX_SECRET_BYTES: usize = 256;
/// What starts at a root, a home or a dot, or as a URI; or has folders and an extension. Group 1 is what precedes it.
const PATH: &str = r#"(?x) (^ | [\s"'`=(\[<{,;:|@])
    (?: (?: [a-z]+:// | (?: ~[\w-]* | \.\.? )? / ) [\w./~%@+-] [^\s"'`()<>,;:\]]*
      | (?: [\w.@+-]+ / )+ [\w.@+-]* \. [A-Za-z] \w* )"#;

pub struct Redactor {
    /// The host names and command lines that the inputs give.
    secrets: Option<Regex>,
    paths: Regex,
    /// The trace's nodes, then those of the dumps. Each one's position gives its alias.
    hosts: Vec<String>,
}

impl Redactor {
    pub fn of(trace: &Trace, dumps: &[Dump]) -> Result<Self> {
        let mut commands = BTreeSet::new();
        trace.for_each(|part| {
            commands.extend(part.catalog.processes.values().map(|process| process.command.clone()));
            Ok(())
        })?;
        let mut hosts: Vec<_> = trace.nodes.iter().map(|node| node.host.clone().unwrap_or_default()).collect();
        for dump in dumps {
            commands.extend(dump.processes.iter().map(|process| process.command.clone()));
            commands.extend(dump.departed.iter().map(|process| process.command.clone()));
            hosts.extend((!hosts.contains(&dump.host)).then(|| dump.host.clone()));
        }
        Self::new(hosts, &commands)
    }

    fn new(hosts: Vec<String>, commands: &BTreeSet<String>) -> Result<Self> {
        let names = hosts.iter().flat_map(|host| [host, host.split('.').next().unwrap_or(host)]);
        // A single word is only a program's name, which a kernel may well share.
        let mut secrets: Vec<_> =
            names.chain(commands.iter().map(|it| &**it).filter(|command| command.contains(' '))).collect();
        secrets.retain(|secret| secret.contains(char::is_alphanumeric) && secret.parse::<u64>().is_err());
        secrets.sort_by_key(|&secret| (Reverse(secret.len()), secret));
        secrets.dedup();
        let pattern = |secret: &&str| {
            // A short or plain name can be a part of any word.
            let is_distinct = secret.len() >= if secret.contains(|c: char| !c.is_alphabetic()) { 5 } else { 8 };
            let edge = |end: Option<char>| {
                if !is_distinct && end.is_some_and(|c| c.is_ascii_alphanumeric()) { r"(?-u:\b)" } else { "" }
            };
            let start = &secret[..secret.floor_char_boundary(MAX_SECRET_BYTES)];
            let rest = if start.len() < secret.len() { "(?s:.*)" } else { edge(secret.chars().next_back()) };
            format!("{}{}{rest}", edge(secret.chars().next()), regex::escape(start))
        };
        let pattern = secrets.iter().map(pattern).collect::<Vec<_>>().join("|");
        let secrets = (!secrets.is_empty()).then(|| RegexBuilder::new(&pattern).size_limit(1 << 30).build());
        Ok(Self { secrets: secrets.transpose()?, paths: Regex::new(PATH)?, hosts })
    }

    /// What a cell of a rocpd table becomes, if it changes.
    pub fn cell(&self, node: usize, table: &str, column: &str, text: &str) -> Option<String> {
        Some(match (table, column) {
            ("info_node", "hostname" | "machine_id") => alias(node),
            ("info_node", "hash") => node.to_string(),
            // The kernel's version says where it was built.
            ("info_node", "domain_name" | "version") | ("info_thread", "name") => String::new(),
            ("info_process", "command") | ("info_code_object", "uri") => REMOVED.to_owned(),
            ("info_process", "environment") => {
                rank(text).map_or(json!({}), |rank| json!({"RANK": rank.to_string()})).to_string()
            }
            // rocprofv3 keeps its settings there.
            ("info_process", "extdata") => {
                let mut kept: serde_json::Map<_, _> = serde_json::from_str(text).unwrap_or_default();
                kept.retain(|key, _| ["ending", "exit_code", "signal"].contains(&&**key));
                Value::from(kept).to_string()
            }
            ("disassembly_data", "comment") if text.contains(':') => self.text(file_name(text)).into_owned(),
            ("metadata", "tag") | ("info_pmc", "expression") => return None,
            _ if !text.contains(['/', '\\']) && !self.secrets.as_ref().is_some_and(|it| it.is_match(text)) => {
                return None;
            }
            _ => match serde_json::from_str(text) {
                Ok(mut json @ (Value::Object(_) | Value::Array(_))) => {
                    self.json(&mut json);
                    json.to_string()
                }
                _ => changed(self.text(text))?,
            },
        })
    }

    pub fn dump(&self, dump: &Dump) -> Result<Dump> {
        let node = self.hosts.iter().position(|host| *host == dump.host).unwrap_or_default();
        let mut dump = dump.clone();
        dump.departed.iter_mut().for_each(|process| process.command = REMOVED.to_owned());
        for process in &mut dump.processes {
            (process.command, process.container) = (REMOVED.to_owned(), None);
            for thread in &mut process.threads {
                thread.name.clear();
                thread.python.iter_mut().for_each(|frame| frame.file = file_name(&frame.file).to_owned());
            }
        }
        let mut json = serde_json::to_value(dump)?;
        self.json(&mut json);
        Ok(Dump { host: alias(node), ..serde_json::from_value(json)? })
    }

    fn json(&self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.text(text).into_owned(),
            Value::Array(items) => items.iter_mut().for_each(|item| self.json(item)),
            Value::Object(fields) => fields.values_mut().for_each(|field| self.json(field)),
            _ => {}
        }
    }

    fn text<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let text = self.secrets.as_ref().map_or(text.into(), |secrets| secrets.replace_all(text, REMOVED));
        changed(self.paths.replace_all(&text, |path: &Captures| format!("{}{REMOVED}", &path[1])))
            .map_or(text, Cow::Owned)
    }
}

fn alias(node: usize) -> String {
    format!("host-{}", node + 1)
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn changed(text: Cow<str>) -> Option<String> {
    if let Cow::Owned(text) = text { Some(text) } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_and_paths_go_and_the_rest_stays() {
        let redactor =
            Redactor::new(vec!["gpu7.lab.example".into()], &["train --key=k1".into(), "relu".into()].into()).unwrap();
        for (text, expected) in [
            ("on gpu7, to_gpu7.lab.example and gpu77", "on #, to_# and gpu77"),
            ("`train --key=k1` ran relu", "`#` ran relu"),
            ("/home/me/a.so: no such file", "#: no such file"),
            ("k<(lambda at ../src/k.hip:3:1)>", "k<(lambda at #:3:1)>"),
            ("load(file:///a/b#offset=1) out=~/x, data/set/a.bin", "load(#) out=#, #"),
            ("operator/(a, b) layer/3 a / b N/A", "operator/(a, b) layer/3 a / b N/A"),
        ] {
            assert_eq!(redactor.text(text), expected.replace('#', REMOVED));
        }
    }
}
