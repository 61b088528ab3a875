//! Numbers a process's executable graphs, and counts the work of each launch of one.

use std::collections::BTreeMap;

use gpu_trace_model::row::{Activity, Call, GraphLaunch, Row, StackId, Thread};
use rustc_hash::FxHashMap;

use crate::merge::{HOLD_NS, launch::LaunchSite, output::MergeOutput};

const MAX_REMEMBERED: usize = 1 << 16;

/// Tracks the executable graphs of one process, and their launches.
#[derive(Default)]
pub struct Graphs {
    /// The id of each graph, by its handle.
    ids: FxHashMap<u64, u64>,
    /// The launches, by their call. A launch's work may be reported before its call is, or after.
    launches: BTreeMap<StackId, Launch>,
    /// When some work was last reported for a call that had returned. Until that stops, no count is final.
    straggled: u64,
}

struct Launch {
    graph: u64,
    nodes: u64,
    kernels: u64,
    first: Option<LaunchSite>,
    /// The call's thread and times, and the tick at which it was reported.
    call: Option<(Thread, [u64; 2], u64)>,
}

impl Graphs {
    /// The graph's id, and the position of a kernel at `place`, or of a copy.
    pub fn next_node(
        &mut self,
        call: StackId,
        handle: u64,
        place: Option<LaunchSite>,
        output: &mut MergeOutput,
    ) -> (u64, u64) {
        let launch = self.launch(call, handle, output);
        let node = (launch.graph, launch.nodes);
        let is_late = launch.call.is_some();
        launch.nodes += 1;
        launch.kernels += u64::from(place.is_some());
        launch.first = launch.first.or(place);
        if is_late {
            self.straggled = output.now;
        }
        node
    }

    pub fn launched(&mut self, call: &Call, handle: u64, output: &mut MergeOutput) {
        self.launch(call.stack_id, handle, output).call =
            Some((call.thread, [call.start, call.end], output.now));
    }

    /// The next graph may get its handle.
    pub fn destroyed(&mut self, handle: u64) {
        self.ids.remove(&handle);
    }

    fn launch(&mut self, call: StackId, handle: u64, output: &mut MergeOutput) -> &mut Launch {
        if self.ids.len() > MAX_REMEMBERED {
            self.ids.clear();
        }
        if self.launches.len() > MAX_REMEMBERED
            && let Some(oldest) = self.launches.pop_first()
        {
            write(oldest, output);
        }
        self.launches.entry(call).or_insert_with(|| {
            let graph = *self
                .ids
                .entry(handle)
                .or_insert_with(|| output.ids.graph.take());
            Launch {
                graph,
                nodes: 0,
                kernels: 0,
                first: None,
                call: None,
            }
        })
    }

    pub fn tick(&mut self, output: &mut MergeOutput) {
        let now = output.now;
        let straggled = self.straggled;
        let is_over = |launch: &Launch| {
            launch
                .call
                .is_some_and(|(.., since)| since.max(straggled) + HOLD_NS <= now)
        };
        for launch in self.launches.extract_if(.., |_, launch| is_over(launch)) {
            write(launch, output);
        }
    }

    pub fn end(self, output: &mut MergeOutput) {
        for launch in self.launches {
            write(launch, output);
        }
    }
}

fn write(
    (
        stack_id,
        Launch {
            graph,
            kernels,
            first,
            call,
            ..
        },
    ): (StackId, Launch),
    output: &mut MergeOutput,
) {
    let Some((thread, [start, end], _)) = call else {
        return;
    };
    let gpu = first.and_then(|place| place.gpu);
    let queue = first.map(|place| place.queue);
    let row = GraphLaunch {
        stack_id,
        thread,
        graph,
        gpu,
        queue,
        kernels,
        start,
        end,
    };
    output.push(Row::Activity(Activity::GraphLaunch(row)));
}
