//! roctx's ranges and marks, and which range each thread is in.

use std::{collections::VecDeque, sync::Arc};

use gpu_trace_common::timeline::{Marker, Marking};
use gpu_trace_model::row::{Call, Category, Row, StackId, Thread};
use rustc_hash::FxHashMap;
use zerocopy::try_transmute;

use super::open_calls::OpenCalls;
use crate::merge::output::MergeOutput;

/// How much is remembered of ranges that threads have left. A launch may be reported long after its call.
const HISTORY_BYTES: usize = 16 << 20;
/// Above what [`OpenCalls`] admits. Only forged numbers, which replace each other there, reach it.
const MAX_OPEN_BYTES: usize = 32 << 20;
const BYTES_PER_ENTRY: usize = 128;

/// Tracks the roctx ranges of one process, so that a launch can be given the range that it was made in.
#[derive(Default)]
pub struct Markers {
    /// The open ranges of each thread that has any.
    threads: FxHashMap<u32, Ranges>,
    /// The thread of each range that was started, by its id. Any thread may stop it.
    starters: FxHashMap<i64, u32>,
    /// The innermost range after each marker, by its number.
    regions: FxHashMap<u32, Arc<str>>,
    /// The keys of `regions`, oldest first, each with the bytes that its entry takes.
    history: VecDeque<(u32, usize)>,
    history_bytes: usize,
    open_bytes: usize,
}

struct Ranges {
    latest: u32,
    /// Outermost first.
    open: Vec<Range>,
}

struct Range {
    is_pushed: bool,
    /// The depth of a pushed range, or the id of a started one.
    key: i64,
    stack_id: StackId,
    text: Arc<str>,
}

impl Markers {
    pub fn add(
        &mut self,
        &Marker {
            time,
            range: key,
            marking,
            number,
            tid,
        }: &Marker,
        text: &[u8],
        stack_id: StackId,
        thread: Thread,
        open_calls: &mut OpenCalls,
        output: &mut MergeOutput,
    ) -> Option<()> {
        let marking: Marking = try_transmute!(marking).ok()?;
        let text: Arc<str> = String::from_utf8_lossy(text).into();
        let is_pushed = matches!(marking, Marking::Push | Marking::Pop);
        let ended = match marking {
            Marking::Mark => Vec::new(),
            // Any that is deeper has lost its pop.
            Marking::Push | Marking::Pop => {
                self.leave(tid, |range| range.is_pushed && range.key >= key)
            }
            Marking::Start | Marking::Stop => {
                let starter = self.starters.remove(&key);
                starter.map_or(Vec::new(), |tid| {
                    self.leave(tid, |range| !range.is_pushed && range.key == key)
                })
            }
        };
        self.open_bytes -= ended
            .iter()
            .map(|range| BYTES_PER_ENTRY + range.text.len())
            .sum::<usize>();
        for call in ended
            .into_iter()
            .filter_map(|range| open_calls.take(range.stack_id))
        {
            output.push(Row::Call(Call { end: time, ..call }));
        }

        let parent = self.innermost(tid);
        let message = Some(text.clone());
        let call = |name| Call {
            parent,
            message,
            ..Call::new(stack_id, thread, Category::Marker, name, time)
        };
        match marking {
            Marking::Mark => {
                output.push(Row::Call(call("roctxMarkA")));
                return Some(());
            }
            Marking::Pop | Marking::Stop => {}
            Marking::Push | Marking::Start => {
                if open_calls.begin(
                    call(if is_pushed {
                        "roctxThreadRangeA"
                    } else {
                        "roctxProcessRangeA"
                    }),
                    output,
                ) && self.open_bytes < MAX_OPEN_BYTES
                {
                    self.open_bytes += BYTES_PER_ENTRY + text.len();
                    if !is_pushed {
                        self.starters.insert(key, tid);
                    }
                    let ranges = self.threads.entry(tid).or_insert(Ranges {
                        latest: number,
                        open: Vec::new(),
                    });
                    ranges.open.push(Range {
                        is_pushed,
                        key,
                        stack_id,
                        text,
                    });
                }
            }
        }
        self.remember(tid, number);
        Some(())
    }

    fn leave(&mut self, tid: u32, has_ended: impl Fn(&Range) -> bool) -> Vec<Range> {
        let ranges = self.threads.get_mut(&tid);
        ranges.map_or(Vec::new(), |ranges| {
            ranges
                .open
                .extract_if(.., |range| has_ended(range))
                .collect()
        })
    }

    fn remember(&mut self, tid: u32, number: u32) {
        let Some(ranges) = self.threads.get_mut(&tid) else {
            return;
        };
        let Some(Range { text, .. }) = ranges.open.last() else {
            return drop(self.threads.remove(&tid));
        };
        ranges.latest = number;
        self.regions.insert(number, text.clone());
        self.history
            .push_back((number, BYTES_PER_ENTRY + text.len()));
        self.history_bytes += BYTES_PER_ENTRY + text.len();
        while let Some((oldest, bytes)) = self
            .history
            .pop_front_if(|_| self.history_bytes > HISTORY_BYTES)
        {
            self.regions.remove(&oldest);
            self.history_bytes -= bytes;
        }
    }

    pub fn innermost(&self, tid: u32) -> Option<StackId> {
        Some(self.threads.get(&tid)?.open.last()?.stack_id)
    }

    /// The text of the range that a thread was in while its latest marker was `marker`.
    pub fn region(&self, tid: u32, marker: u32) -> Option<Arc<str>> {
        match self
            .threads
            .get(&tid)
            .filter(|ranges| ranges.latest == marker)
        {
            Some(ranges) => ranges.open.last().map(|range| range.text.clone()),
            None => self.regions.get(&marker).cloned(),
        }
    }
}
