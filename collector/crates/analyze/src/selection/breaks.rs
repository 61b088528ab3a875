//! Remembers what a selection hides, as far as the idle time of the rest depends on it.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use gpu_trace_rocpd::trace::{Event, Part, Successor};
use rustc_hash::FxHashMap;

use crate::timeline::RUNTIME_KERNELS;

/// A process, a GPU and the start of a stretch.
type StretchKey = (i64, i64, u64);

/// Sees every kernel of one table set, in the order of its rows, which is about that of time.
#[derive(Default)]
pub struct Breaks {
    /// Each GPU that has run a kernel, with the last end of a hidden one.
    hidden_until: FxHashMap<i64, u64>,
    /// When the first kernel of each stretch started, and from when the GPU was free for it.
    first_kernels: FxHashMap<StretchKey, (u64, Option<u64>)>,
    /// The time from the last kernel of each stretch to its end, or to a hidden kernel before that.
    rests: FxHashMap<StretchKey, Range<u64>>,
    /// The stretch of each GPU's last selected kernel.
    last_stretches: FxHashMap<i64, StretchKey>,
    /// By code object: when its first kernel started, and whether that is hidden.
    first_uses: FxHashMap<i64, (u64, bool)>,
    /// By GPU: the first kernel after the selected time.
    successors: FxHashMap<i64, Successor>,
    /// By GPU: the last end of a selected kernel.
    last_ends: FxHashMap<i64, u64>,
}

impl Breaks {
    /// Takes a kernel that starts after the selected time, once [`Self::add_kernel`] has seen it.
    pub fn add_later_kernel(&mut self, part: &Part, event: &Event) {
        let kernel = &part.catalog.kernels[event.kernel];
        let start = event.span.start;
        if (self.successors.get(&event.agent)).is_none_or(|first| start < first.start) {
            let is_first_of_code = self.first_uses[&kernel.code_object].0 == start;
            let successor = Successor {
                launched: event.launched,
                start,
                needs_new_code: is_first_of_code && !kernel.name.starts_with(RUNTIME_KERNELS),
            };
            self.successors.insert(event.agent, successor);
        }
    }

    /// `stretch` is the unbroken part of the selection that holds the kernel, or `None` if it is hidden.
    pub fn add_kernel(&mut self, part: &Part, event: &Event, stretch: Option<Range<u64>>) {
        let span = event.span;
        let code_object = part.catalog.kernels[event.kernel].code_object;
        let this_use = (span.start, stretch.is_none());
        let first_use = self.first_uses.entry(code_object).or_insert(this_use);
        *first_use = this_use.min(*first_use);

        // The time before a GPU's very first kernel is start-up, and is not idle in the whole trace either.
        let has_run = self.hidden_until.contains_key(&event.agent);
        let hidden_until = self.hidden_until.entry(event.agent).or_default();
        let Some(stretch) = stretch else {
            *hidden_until = span.end.max(*hidden_until);
            if let Some(key) = self.last_stretches.get(&event.agent)
                && let Some(rest) = self.rests.get_mut(key)
                && span.end > rest.start
            {
                rest.end = rest.end.min(span.start);
            }
            return;
        };
        let kernel = (
            span.start,
            has_run.then_some(stretch.start.max(*hidden_until)),
        );
        let key = (span.process, event.agent, stretch.start);
        let first = self.first_kernels.entry(key).or_insert(kernel);
        *first = kernel.min(*first);

        let rest = self.rests.entry(key).or_default();
        rest.start = rest.start.max(span.end);
        rest.end = if *hidden_until > rest.start {
            rest.start
        } else {
            stretch.end
        };
        self.last_stretches.insert(event.agent, key);
        let last_end = self.last_ends.entry(event.agent).or_default();
        *last_end = span.end.max(*last_end);
    }

    /// Nothing is selected before `since`.
    pub fn resumptions(&self, since: u64) -> BTreeMap<u64, u64> {
        let firsts = self.first_kernels.values();
        firsts
            .filter_map(|&(start, free)| Some((start, free?.max(since).min(start))))
            .collect()
    }

    /// Nothing is selected from `until` on.
    pub fn rests(&self, until: u64) -> BTreeMap<u64, u64> {
        let rests = self.rests.values().map(|it| (it.start, it.end.min(until)));
        rests.filter(|(start, end)| start < end).collect()
    }

    pub fn successors(&self) -> BTreeMap<u64, Successor> {
        (self.last_ends.iter())
            .filter_map(|(gpu, &end)| Some((end, *self.successors.get(gpu)?)))
            .collect()
    }

    pub fn loaded_before(&self) -> BTreeSet<i64> {
        let hidden = (self.first_uses.iter()).filter(|(_, (_, is_hidden))| *is_hidden);
        hidden.map(|(&code_object, _)| code_object).collect()
    }
}
