//! YAML and JSON as a tree that remembers its lines.

use std::{collections::HashMap, fmt::Display, fs::File, io::Read, path::Path, rc::Rc, str::Chars};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use yaml_rust2::{
    parser::{Event, Parser},
    scanner::TScalarStyle,
};

const MAX_BYTES: u64 = 16 << 20;
const MAX_DEPTH: usize = 32;
/// Aliases multiply what a file holds.
const MAX_NODES: usize = 1 << 20;

/// Reads a file with `\n` at the end of each line, however it was saved.
pub fn read_text(file: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    (File::open(file).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes)))
        .with_context(|| format!("cannot read {}", file.display()))?;
    ensure!(
        bytes.len() as u64 <= MAX_BYTES,
        "{} is too large to be about counters",
        file.display()
    );
    // A byte order mark makes it read UTF-16 too.
    let (text, _, _) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(
        !text.contains('\0'),
        "{} is not text; save it as UTF-8",
        file.display()
    );
    Ok(text
        .replace(['\u{feff}', '\u{1a}'], "")
        .replace("\r\n", "\n")
        .replace('\r', "\n")
        .replace('\u{a0}', " "))
}

/// Holds one value of a YAML or JSON document, with the file and line that it is on.
#[derive(Clone)]
pub struct Node<'a> {
    file: &'a Path,
    line: usize,
    /// How many nodes and how many levels this subtree has.
    extent: (usize, usize),
    pub content: Rc<Content<'a>>,
}

/// Holds the text or the children of a [`Node`].
pub enum Content<'a> {
    Nothing,
    Text(String),
    List(Vec<Node<'a>>),
    Map(Vec<(Node<'a>, Node<'a>)>),
}

impl<'a> Node<'a> {
    pub fn parse(file: &'a Path, text: &str) -> Result<Self> {
        let mut reader = Reader {
            file,
            parser: Parser::new_from_str(text),
            anchors: HashMap::new(),
        };
        let root = reader
            .node(0)?
            .with_context(|| format!("{} is empty", file.display()))?;
        while let Some(next) = reader.node(0)? {
            ensure!(
                next.is_nothing(),
                next.error("a second document begins here; a file holds only one")
            );
        }
        Ok(root)
    }

    pub fn place(&self) -> String {
        format!("{}:{}", self.file.display(), self.line)
    }

    pub fn error(&self, what: impl Display) -> Error {
        anyhow!("{}: {what}", self.place())
    }

    pub fn is_nothing(&self) -> bool {
        matches!(*self.content, Content::Nothing)
    }

    pub fn text(&self) -> Result<&str> {
        match &*self.content {
            Content::Nothing => Ok(""),
            Content::Text(text) => Ok(text),
            _ => {
                Err(self.error("a single value belongs here; put it in quotes if it has brackets"))
            }
        }
    }

    /// Anything but a list stands for a list of itself.
    pub fn items(&self) -> &[Self] {
        match &*self.content {
            Content::Nothing => &[],
            Content::List(items) => items,
            _ => std::slice::from_ref(self),
        }
    }

    pub fn entries(&self) -> Result<&[(Self, Self)]> {
        match &*self.content {
            Content::Map(entries) => Ok(entries),
            _ => Err(self.error("keys and values belong here, as in `key: value`")),
        }
    }

    pub fn get(&self, key: &str) -> Result<Option<&Self>> {
        let mut found = self.entries()?.iter().filter(|(name, _)| name.key() == key);
        match (found.next(), found.next()) {
            (_, Some((again, _))) => {
                Err(again.error(format_args!("`{key}` is given twice; keep one")))
            }
            (first, None) => Ok(first.map(|(_, value)| value)),
        }
    }

    pub fn require(&self, key: &str) -> Result<&Self> {
        self.get(key)?
            .ok_or_else(|| self.error(format_args!("`{key}` is missing")))
    }

    /// The node's text as a key: in lower case, with `_` for `-`.
    pub fn key(&self) -> String {
        self.text()
            .unwrap_or_default()
            .trim()
            .to_lowercase()
            .replace('-', "_")
    }
}

struct Reader<'a, 't> {
    file: &'a Path,
    parser: Parser<Chars<'t>>,
    anchors: HashMap<usize, Node<'a>>,
}

impl<'a> Reader<'a, '_> {
    /// `None` at the end of a list, a map or the file.
    fn node(&mut self, depth: usize) -> Result<Option<Node<'a>>> {
        let file = self.file;
        let (event, line) = loop {
            match self.parser.next_token() {
                Ok((Event::StreamStart | Event::DocumentStart | Event::DocumentEnd, _)) => {}
                Ok((event, marker)) => break (event, marker.line()),
                Err(error) => {
                    let line = error.marker().line();
                    let what = error.info();
                    let advice = if what.contains("tab") {
                        "indent with spaces"
                    } else {
                        "check the indentation, quotes and brackets"
                    };
                    bail!("{}:{line}: {what}; {advice}", file.display())
                }
            }
        };
        let excess = || format!("{}:{line}: this nests or repeats too much", file.display());
        ensure!(depth < MAX_DEPTH, excess());
        let mut extent = (1, 1);
        let mut children = || -> Result<Vec<_>> {
            let children: Vec<_> =
                std::iter::from_fn(|| self.node(depth + 1).transpose()).collect::<Result<_>>()?;
            for it in children.iter() {
                extent = (extent.0 + it.extent.0, extent.1.max(it.extent.1 + 1));
            }
            Ok(children)
        };
        let (content, anchor) = match event {
            Event::Alias(anchor) => {
                return self
                    .anchors
                    .get(&anchor)
                    .cloned()
                    .with_context(excess)
                    .map(Some);
            }
            Event::Scalar(text, TScalarStyle::Plain, anchor, _)
                if ["", "~", "null"].contains(&&*text) =>
            {
                (Content::Nothing, anchor)
            }
            Event::Scalar(text, _, anchor, _) => (Content::Text(text), anchor),
            Event::SequenceStart(anchor, _) => (Content::List(children()?), anchor),
            Event::MappingStart(anchor, _) => (Content::Map(pairs(&children()?)?), anchor),
            _ => return Ok(None),
        };
        ensure!(extent.0 <= MAX_NODES && extent.1 <= MAX_DEPTH, excess());
        let node = Node {
            file,
            line,
            extent,
            content: content.into(),
        };
        if anchor != 0 {
            self.anchors.insert(anchor, node.clone());
        }
        Ok(Some(node))
    }
}

/// The key `<<` brings in the entries of other maps, unless they are given anew.
fn pairs<'a>(nodes: &[Node<'a>]) -> Result<Vec<(Node<'a>, Node<'a>)>> {
    let (merged, mut pairs): (Vec<_>, Vec<_>) = nodes
        .as_chunks()
        .0
        .iter()
        .map(|[key, value]| (key.clone(), value.clone()))
        .partition(|it| it.0.key() == "<<");
    for map in merged.iter().flat_map(|(_, maps)| maps.items()) {
        let known: std::collections::HashSet<_> = pairs.iter().map(|(key, _)| key.key()).collect();
        pairs.extend(
            map.entries()?
                .iter()
                .filter(|(key, _)| !known.contains(&key.key()))
                .cloned(),
        );
    }
    Ok(pairs)
}
