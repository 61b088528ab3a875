//! Spells a demangled name as AMD's tools and `c++filt` do, so that their names and ours match.

use core::fmt;

const SUFFIXES: [(&str, &str); 5] = [
    ("(unsigned int)", "u"),
    ("(long)", "l"),
    ("(unsigned long)", "ul"),
    ("(long long)", "ll"),
    ("(unsigned long long)", "ull"),
];

/// This wrapper shows a name with the template argument `(unsigned int)5` as `5u`.
pub struct WithSuffixes<'a>(pub &'a str);

impl fmt::Display for WithSuffixes<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut rest = self.0;
        while let Some(at) = rest.find('(') {
            let ((number, suffix), after) =
                literal(&rest[at..]).unwrap_or((("(", ""), &rest[at + 1..]));
            write!(formatter, "{}{number}{suffix}", &rest[..at])?;
            rest = after;
        }
        formatter.write_str(rest)
    }
}

/// The number and suffix that `text` starts with, and what follows.
fn literal(text: &str) -> Option<((&str, &str), &str)> {
    let (text, suffix) = SUFFIXES
        .iter()
        .find_map(|&(cast, suffix)| Some((text.strip_prefix(cast)?, suffix)))?;
    let after = text
        .trim_start_matches('-')
        .trim_start_matches(|it: char| it.is_ascii_digit());
    let number = &text[..text.len() - after.len()];
    number
        .ends_with(|it: char| it.is_ascii_digit())
        .then_some(((number, suffix), after))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_get_suffixes_and_parameters_stay() {
        let name =
            "void f<(unsigned int)5, (long)-2, (short)1, g<(unsigned long)64> >(unsigned int)";
        assert_eq!(
            WithSuffixes(name).to_string(),
            "void f<5u, -2l, (short)1, g<64ul> >(unsigned int)"
        );
    }
}
