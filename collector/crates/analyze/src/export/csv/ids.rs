//! Keeps the ids of different inputs apart, as the files have no column that says where a row is from.
//!
//! Those of the first input stay as they are. The steps are decimal, so that the original id can still be read.

use gpu_trace_rocpd::trace::Part;

const ROW_STEP: i64 = 1_000_000_000_000;
const OS_STEP: i64 = 10_000_000;
const AGENT_STEP: i64 = 1000;

/// Of a dispatch, kernel, queue, stream or correlation. 0 means none, or the default, in every table set.
pub fn row(part: &Part, id: i64) -> i64 {
    if id == 0 {
        0
    } else {
        raise(id, part.number, ROW_STEP)
    }
}

pub fn process(part: &Part, process: i64) -> i64 {
    raise(part.catalog.processes[process].pid, part.node, OS_STEP)
}

pub fn thread(part: &Part, thread: i64) -> i64 {
    raise(part.catalog.threads[thread].tid, part.node, OS_STEP)
}

/// Makes a device's place in its node into an id that is unique among all nodes.
pub fn agent(part: &Part, index: i64) -> i64 {
    raise(index, part.node, AGENT_STEP)
}

fn raise(id: i64, steps: usize, step: i64) -> i64 {
    id.wrapping_add(steps as i64 * step)
}
