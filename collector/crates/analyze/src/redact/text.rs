//! The kinds of text that may stay.

use std::hash::BuildHasher;

use super::{REMOVED, Redactor};

/// The words that a marker may be made of. They say what phase a job is in, and nothing about whose job it is.
const MARKER_WORDS: &str = "all allgather allreduce attention backward barrier batch broadcast checkpoint compute copy
    data decode end epoch eval forward gather inference init inner iter iteration kernel launch layer load loop loss
    main mark optimizer outer pass phase prefill range reduce run save scatter setup start step sync test train
    training update validation wait warmup";
/// This many digits are enough to count a program's steps.
const MAX_MARKER_DIGITS: usize = 6;

impl Redactor {
    /// A name from compiled code or from a tool's own tables, such as a kernel's or an API call's. Such names stay,
    /// but a compiler can put a path into one, as in `k<(lambda at /src/k.hip:3:1)>`.
    pub(super) fn symbol(&self, name: &str) -> String {
        let is_symbol = name
            .bytes()
            .all(|byte| matches!(byte, b' '..=b'~') && byte != b'/' && byte != b'\\');
        if is_symbol {
            name.to_owned()
        } else {
            self.alias("name", name)
        }
    }

    pub(super) fn marker(&self, text: &str) -> String {
        if self.keeps_markers || is_plain_marker(text) {
            text.to_owned()
        } else {
            self.alias("marker", text)
        }
    }

    /// A frame of a stack: a function's name, or else a file's name and an offset.
    pub(super) fn frame(&self, frame: &str) -> String {
        match frame.rsplit_once("+0x") {
            Some((_, offset)) if is_hex(offset) => format!("{REMOVED}+0x{offset}"),
            _ => self.symbol(frame),
        }
    }

    /// Equal texts get equal aliases, so that their times still add up.
    fn alias(&self, kind: &str, text: &str) -> String {
        format!("{kind}-{:012x}", self.alias_key.hash_one(text) >> 16)
    }
}

/// Common words, and perhaps one small number after the first: `forward`, `Load batch`, `step_12`.
fn is_plain_marker(text: &str) -> bool {
    let mut has_number = false;
    for (position, part) in text.split_terminator([' ', '_', '-']).enumerate() {
        if position > 0 && !has_number && is_decimal(part) && part.len() <= MAX_MARKER_DIGITS {
            has_number = true;
        } else if !MARKER_WORDS
            .split_ascii_whitespace()
            .any(|word| word.eq_ignore_ascii_case(part))
        {
            return false;
        }
    }
    true
}

/// The first of our own phrases that the text starts with. What follows it, such as an error's message, is left out.
pub fn phrase(text: &str, phrases: &[&str]) -> String {
    phrases
        .iter()
        .find(|&phrase| text.starts_with(phrase))
        .unwrap_or(&REMOVED)
        .to_string()
}

pub fn kept_if(text: &str, may_stay: bool) -> String {
    if may_stay { text } else { REMOVED }.to_owned()
}

/// Whether the text is a number, such as `-12` or `0x7f00`.
pub fn is_number(text: &str) -> bool {
    is_decimal(text.strip_prefix('-').unwrap_or(text))
        || text.strip_prefix("0x").is_some_and(is_hex)
}

fn is_decimal(text: &str) -> bool {
    (1..=20).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_digit())
}

fn is_hex(text: &str) -> bool {
    (1..=16).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// `5.15.0` of `5.15.0-acme`. The rest says who built it.
pub fn version(text: &str) -> String {
    text.chars()
        .take_while(|&letter| letter.is_ascii_digit() || letter == '.')
        .collect()
}

/// `gemm.hip:12` of `/src/gemm.hip:12`.
pub fn source_line(text: &str) -> String {
    let place = text.rsplit(['/', '\\']).next().unwrap_or_default();
    kept_if(
        place,
        text.is_empty()
            || place
                .rsplit_once(':')
                .is_some_and(|(_, line)| is_decimal(line)),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_markers_of_common_words_stay() {
        let redactor = Redactor::default();
        for text in ["", "forward", "Load batch", "step_12"] {
            assert_eq!(redactor.marker(text), text);
        }
        for text in [
            "hunter",
            "load hunter",
            "1234",
            "step 12345678",
            "step 10 0 0 1",
            "save /data",
            "step\n",
        ] {
            let alias = redactor.marker(text);
            assert!(
                alias.starts_with("marker-") && alias == redactor.marker(text),
                "{alias}"
            );
            assert_ne!(alias, Redactor::default().marker(text));
            assert_eq!(Redactor::new(true).marker(text), text);
        }
    }

    #[test]
    fn names_from_code_stay_without_files() {
        let redactor = Redactor::default();
        let kernel = "void at::apply<4, f::{lambda(float)#1}>(int, char*) [clone .kd]";
        assert_eq!(redactor.frame(kernel), kernel);
        assert!(
            redactor
                .symbol("k<(lambda at my src/k.hip:3:1)>")
                .starts_with("name-")
        );
        assert_eq!(redactor.frame("my app+0x1f"), "[redacted]+0x1f");
        assert_eq!(
            ["/my src/k.hip:3", "/my src", ""].map(source_line),
            ["k.hip:3", REMOVED, ""]
        );
    }
}
