//! Which dispatches the user wants measured.

use gpu_trace_common::{
    counters::{Settings, unpadded},
    names::WithSuffixes,
};
use regex_lite::Regex;
use rustc_hash::FxHashMap;

/// Those of RCCL and MSCCL. Repeating one would corrupt its peers' memory.
const COLLECTIVES: [&str; 5] = ["ncclDevKernel", "ncclKernel", "rcclGenericKernel", "mscclKernel", "mscclpp"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Choice {
    Yes,
    No,
    Collective,
}

pub struct Selector {
    include: Option<Regex>,
    exclude: Option<Regex>,
    ranges: Vec<[u64; 2]>,
    /// By symbol, each with how often it has been launched.
    kernels: FxHashMap<Vec<u8>, (Choice, u64)>,
}

impl Selector {
    pub fn new(settings: &Settings) -> Self {
        let pattern =
            |field: &[u8]| Some(unpadded(field)).filter(|text| !text.is_empty()).and_then(|text| Regex::new(text).ok());
        let (include, exclude) = (pattern(&settings.include), pattern(&settings.exclude));
        Self { include, exclude, ranges: settings.ranges().into(), kernels: FxHashMap::default() }
    }

    pub fn choose(&mut self, symbol: Vec<u8>) -> Choice {
        let Self { include, exclude, ranges, kernels } = self;
        let (choice, launches) = kernels.entry(symbol).or_insert_with_key(|symbol| {
            let name = demangled(&String::from_utf8_lossy(symbol));
            let is_match = |pattern: &Regex| pattern.is_match(&name);
            match include.as_ref().is_none_or(is_match) && !exclude.as_ref().is_some_and(is_match) {
                true if COLLECTIVES.iter().any(|collective| name.contains(collective)) => (Choice::Collective, 0),
                true => (Choice::Yes, 0),
                false => (Choice::No, 0),
            }
        });
        *launches += 1;
        let is_in_range = ranges.is_empty() || ranges.iter().any(|&[first, last]| (first..=last).contains(launches));
        if is_in_range { *choice } else { Choice::No }
    }
}

/// As the recording has it.
fn demangled(symbol: &str) -> String {
    let mangled = symbol.strip_suffix(".kd").unwrap_or(symbol);
    let parsed = mangled.starts_with("_Z").then(|| cpp_demangle::Symbol::new(mangled).ok()).flatten();
    parsed
        .and_then(|symbol| symbol.demangle().ok())
        .map_or_else(|| mangled.into(), |name| WithSuffixes(&name).to_string())
}

#[cfg(test)]
mod tests {
    use super::{Choice::*, *};
    use zerocopy::FromZeros;

    #[test]
    fn patterns_match_demangled_names_and_each_kernel_counts_its_own_launches() {
        let mut settings = Settings::new_box_zeroed().unwrap();
        settings.include[..11].copy_from_slice(br"\(int\)|ccl");
        settings.exclude[..2].copy_from_slice(b"^c");
        (settings.ranges[0], settings.range_count) = ([2, 3], 1);
        let mut selector = Selector::new(&settings);
        let mut round =
            || ["_Z1ai.kd", "_Z1bf.kd", "_Z1ci.kd", "ncclDevKernel_Generic.kd"].map(|it| selector.choose(it.into()));
        assert_eq!(
            [round(), round(), round(), round()],
            [[No; 4], [Yes, No, No, Collective], [Yes, No, No, Collective], [No; 4]]
        );
    }
}
