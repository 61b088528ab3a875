//! Numbers a process's streams, in the order of their first use.

use gpu_trace_common::timeline::PER_THREAD_STREAM;
use gpu_trace_model::row::{Activity, Row, StreamId, Thread};
use rustc_hash::FxHashMap;

use crate::merge::output::MergeOutput;

/// Past this many, all get new numbers.
const MAX_STREAMS: usize = 1 << 16;

/// Maps a stream's handle to its id. For a per-thread stream, the key also has the thread's id.
#[derive(Default)]
pub struct Streams(FxHashMap<(u64, u32), StreamId>);

impl Streams {
    pub fn id(
        &mut self,
        handle: u64,
        Thread { process, tid }: Thread,
        output: &mut MergeOutput,
    ) -> StreamId {
        if handle < PER_THREAD_STREAM {
            return StreamId::default();
        }
        if self.0.len() > MAX_STREAMS {
            self.0.clear();
        }
        *self
            .0
            .entry((handle, if handle == PER_THREAD_STREAM { tid } else { 0 }))
            .or_insert_with(|| {
                let id = StreamId(output.ids.stream.take());
                output.push(Row::Activity(Activity::Stream { id, process }));
                id
            })
    }

    /// The next stream may get its handle.
    pub fn destroyed(&mut self, handle: u64) {
        self.0.remove(&(handle, 0));
    }
}
