//! Says where a thread is.

use std::fmt::{self, Display, Formatter};

use gpu_trace_model::evidence::{Frame, Layer, PythonFrame, Thread};

use crate::phrases::differ_only_in_numbers;

const BRIEF_FRAMES: usize = 5;
const EXITS: [&str; 5] = [
    "exit",
    "quick_exit",
    "__run_exit_handlers",
    "Py_FinalizeEx",
    "Py_Finalize",
];

fn python(frame: &PythonFrame) -> String {
    format!(
        "{} ({}:{})",
        frame.function,
        frame.file.rsplit('/').next().unwrap_or_default(),
        frame.line
    )
}

/// Every frame, innermost first. Python's come where the interpreter's own begin.
pub fn all(thread: &Thread) -> Vec<String> {
    let (inner, outer) = thread.frames.split_at(
        thread
            .frames
            .iter()
            .take_while(|it| it.layer != Layer::Python)
            .count(),
    );
    inner
        .iter()
        .map(Frame::name)
        .chain(thread.python.iter().map(python))
        .chain(outer.iter().map(Frame::name))
        .collect()
}

/// The few frames that are the program's own.
pub fn brief(thread: &Thread) -> Vec<String> {
    let inner = thread
        .frames
        .iter()
        .take_while(|frame| thread.python.is_empty() || frame.layer != Layer::Python);
    let is_telling = |frame: &&Frame| match &frame.function {
        Some(name) => {
            frame.layer == Layer::Program && name != "_start" && !name.starts_with("ffi_")
                || EXITS.contains(&&**name)
        }
        None => {
            frame.layer == Layer::Program
                && thread
                    .frames
                    .iter()
                    .all(|frame| frame.layer != Layer::Python)
        }
    };
    let frames = inner
        .filter(is_telling)
        .map(Frame::name)
        .take(if thread.python.is_empty() {
            BRIEF_FRAMES
        } else {
            2
        });
    frames
        .chain(thread.python.iter().map(python))
        .take(BRIEF_FRAMES)
        .collect()
}

/// The function of the program in which a thread began, or that the runtime has called on it.
pub fn entry_point(thread: &Thread) -> Option<String> {
    let outermost = || {
        thread
            .frames
            .iter()
            .rfind(|frame| frame.layer == Layer::Program)?
            .function
            .clone()
    };
    thread.python.last().map(python).or_else(outermost)
}

/// The frames inside the last call that the program made, outermost first.
fn last_call(thread: &Thread) -> impl Iterator<Item = &Frame> {
    let count = thread
        .frames
        .iter()
        .take_while(|frame| !matches!(frame.layer, Layer::Program | Layer::Python))
        .count();
    thread.frames[..count].iter().rev()
}

pub fn is_in(thread: &Thread, layer: Layer) -> bool {
    last_call(thread).any(|frame| frame.layer == layer)
}

/// The runtime's function that it is in, or else the C library's.
pub fn call(thread: &Thread) -> Option<&str> {
    let in_runtime = last_call(thread)
        .filter(|frame| frame.layer.is_runtime())
        .find_map(|it| it.function.as_deref());
    let system = thread
        .frames
        .iter()
        .take_while(|frame| frame.layer == Layer::System);
    in_runtime.or_else(|| system.filter_map(|frame| frame.function.as_deref()).last())
}

/// Whether it is in a call that waits for the GPU by its nature.
pub fn is_synchronizing(thread: &Thread) -> bool {
    let waits = |name: &str| {
        ["Synchronize", "hipMemcpy", "hipFree", "signal_wait"]
            .iter()
            .any(|it| name.contains(it))
    };
    call(thread).is_some_and(|name| waits(name) && !name.contains("Async"))
}

pub fn is_exiting(thread: &Thread) -> bool {
    thread.frames.iter().any(|frame| {
        frame
            .function
            .as_deref()
            .is_some_and(|name| EXITS.contains(&name))
    })
}

/// Says what a thread is doing, as in `thread 7 in hipStreamSynchronize`.
#[derive(Clone, Debug)]
pub struct Headline {
    tid: u32,
    activity: Activity,
}

#[derive(Clone, Debug, PartialEq)]
enum Activity {
    InCall(String),
    Running,
    InKernel,
    Stopped,
    Sleeping,
}

pub fn headline(thread: &Thread) -> Headline {
    let activity = match (call(thread), thread.state) {
        (Some(call), _) => Activity::InCall(call.to_owned()),
        (None, 'R') => Activity::Running,
        (None, 'D') => Activity::InKernel,
        (None, 'T' | 't') => Activity::Stopped,
        (None, _) => Activity::Sleeping,
    };
    Headline {
        tid: thread.tid,
        activity,
    }
}

impl Headline {
    /// Whether two threads are doing the same.
    pub fn is_like(&self, other: &Self) -> bool {
        match (&self.activity, &other.activity) {
            (Activity::InCall(a), Activity::InCall(b)) => differ_only_in_numbers(a, b),
            (a, b) => a == b,
        }
    }
}

impl Display for Headline {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "thread {} ", self.tid)?;
        match &self.activity {
            Activity::InCall(call) => write!(f, "in {call}"),
            Activity::Running => write!(f, "running"),
            Activity::InKernel => write!(f, "in the kernel"),
            Activity::Stopped => write!(f, "stopped"),
            Activity::Sleeping => write!(f, "sleeping"),
        }
    }
}
