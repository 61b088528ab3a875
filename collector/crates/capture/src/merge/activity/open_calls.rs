//! Calls and ranges that have begun. One that goes on is written as unfinished, so that a hang is on disk.

use std::collections::BTreeMap;

use gpu_trace_model::row::{Call, LossCause, Row, StackId};

use crate::merge::{HOLD_NS, calls::REFRESH_NS, output::MergeOutput};

const MAX_BYTES: usize = 32 << 20;

/// Holds the calls and ranges of one process that have begun and not yet ended.
#[derive(Default)]
pub struct OpenCalls {
    /// Each with the time at which to write it.
    open: BTreeMap<StackId, (Call, u64)>,
    bytes: usize,
}

fn bytes(call: &Call) -> usize {
    4 * size_of::<Call>() + call.message.as_deref().map_or(0, str::len)
}

impl OpenCalls {
    /// Returns false, and counts it as lost, if there is no room.
    pub fn begin(&mut self, call: Call, output: &mut MergeOutput) -> bool {
        self.take(call.stack_id);
        let has_room = self.bytes < MAX_BYTES;
        if has_room {
            self.bytes += bytes(&call);
            self.open
                .insert(call.stack_id, (call, output.now + HOLD_NS));
        } else {
            output.push(Row::Lost {
                cause: LossCause::TooManyOpenRanges,
                count: 1,
            });
        }
        has_room
    }

    pub fn take(&mut self, stack_id: StackId) -> Option<Call> {
        let (call, _) = self.open.remove(&stack_id)?;
        self.bytes -= bytes(&call);
        Some(call)
    }

    pub fn tick(&mut self, output: &mut MergeOutput) {
        let now = output.now;
        for (call, due) in self.open.values_mut().filter(|(_, due)| *due <= now) {
            *due = now + REFRESH_NS;
            output.push(Row::Call(Call {
                end: now,
                unfinished: true,
                ..call.clone()
            }));
        }
    }

    pub fn end(self, end: u64, output: &mut MergeOutput) {
        for (call, _) in self.open.into_values() {
            output.push(Row::Call(Call {
                end,
                unfinished: true,
                ..call
            }));
        }
    }
}
