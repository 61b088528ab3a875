//! Follows a wait from thread to lock, signal, packet and queue, until it ends or comes round.

mod completion;
mod elsewhere;
mod event;
mod hostcall;
mod lock;
mod queue;
mod signal;
#[cfg(test)]
mod tests;
mod thread;
mod value;
mod waves;

use gpu_trace_model::evidence::{Subject, Wait};

use self::hostcall::Hostcall;
pub use self::{
    completion::lost_signal,
    signal::{is_abandoned, unset_ms},
};
use crate::{
    Kind, phrases,
    process_view::ProcessView,
    stacks,
    step::{Detail, SignalValue, Step, StepKind, ThreadLink},
    wait_step::{AwaitedWord, WaitStep},
};

/// Names something that can wait or be waited for.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Node {
    Thread(u32),
    /// A compute queue, by its position in the view. A copy queue is named in the same way.
    Queue(usize),
    Copy(usize),
    /// A signal's handle, with the thread that waits for it unless a packet does.
    Signal(u64, Option<u32>),
    /// An interprocess event, by its address.
    Event(u64),
    /// A lock whose owner is no thread of the process. It only ever ends a chain.
    Lock(u64),
}

/// Describes the first thing that is stuck, for which the rest of a chain waits.
#[derive(Clone)]
pub struct Root {
    pub kind: Kind,
    pub is_proven: bool,
    pub alternatives: Vec<Kind>,
    pub kernels: Vec<String>,
    pub what: String,
    pub subjects: Vec<Subject>,
    /// The processes to look at, if the one in which the chain starts merely waits. None of them may be known.
    pub suspects: Option<Vec<u32>>,
    /// What to do about it, where that is more than its kind says.
    pub next_steps: Vec<String>,
}

/// Says how a chain ends.
pub enum End {
    Root(Root),
    /// The nodes from this position on wait for one another.
    Cycle(usize),
    /// A thread that waits for nothing we know.
    Host,
    /// Something that moves, or need not.
    Fine,
}

enum Next {
    Node(Node),
    End(End),
}

/// Records the way from one waiting thing to what holds it up.
pub struct WaitChain<'a> {
    view: &'a ProcessView<'a>,
    pub nodes: Vec<Node>,
    pub steps: Vec<Step>,
    /// Some link is inferred, or is a wait that will time out.
    pub is_uncertain: bool,
    /// The thread of a callback that the GPU's work waits for.
    pub callback: Option<u32>,
    /// The first thread that waits for a lock, and that lock's owner.
    pub lock: Option<(u32, u32)>,
    hostcall: Option<Hostcall>,
    awaited_word: Option<AwaitedWord>,
    /// What the chain has passed before it came into this process, each with its pid.
    trail: Vec<(u32, Node)>,
    /// The process was seen only once, so how long its threads have waited is not known.
    is_glimpse: bool,
    /// The chain has come round through several processes.
    is_in_wide_cycle: bool,
}

impl Node {
    fn is_thread(&self) -> bool {
        matches!(self, Self::Thread(_))
    }
}

impl Root {
    pub fn new(kind: Kind, what: String, subjects: impl Into<Vec<Subject>>) -> Self {
        Self {
            kind,
            is_proven: false,
            alternatives: Vec::new(),
            kernels: Vec::new(),
            what,
            subjects: subjects.into(),
            suspects: None,
            next_steps: Vec::new(),
        }
    }

    fn or(mut self, kind: Kind, is_possible: bool) -> Self {
        if is_possible {
            self.alternatives.push(kind);
        }
        self
    }
}

impl From<Root> for Next {
    fn from(root: Root) -> Self {
        Self::End(End::Root(root))
    }
}

const FINE: Next = Next::End(End::Fine);
const HOST: Next = Next::End(End::Host);

impl<'a> WaitChain<'a> {
    fn new(view: &'a ProcessView<'a>) -> Self {
        Self {
            view,
            nodes: vec![],
            steps: vec![],
            is_uncertain: false,
            callback: None,
            lock: None,
            hostcall: None,
            awaited_word: None,
            trail: vec![],
            is_glimpse: false,
            is_in_wide_cycle: false,
        }
    }

    pub fn follow(view: &'a ProcessView<'a>, start: Node) -> (Self, End) {
        let mut chain = Self::new(view);
        match start {
            Node::Thread(tid) => chain.steps.extend(view.thread(tid).map(Step::thread)),
            Node::Queue(position) => {
                chain.say(StepKind::Queue(phrases::queue(&view.rings[position])))
            }
            Node::Copy(position) => {
                let queue = &view.process.copy_queues[position];
                chain.say(StepKind::CopyQueue(phrases::copy_queue(position, queue)));
            }
            Node::Signal(handle, _) => chain.say(WaitStep::HipAwaitsSignal { handle }),
            Node::Event(_) | Node::Lock(_) => {}
        }
        let end = chain.run(start);
        (chain, end)
    }

    fn run(&mut self, start: Node) -> End {
        let end = self.walk(start);
        match (end, self.hostcall.take(), self.awaited_word) {
            (End::Host, Some(call), _) => End::Root(self.blocked_hostcall(call, false)),
            (End::Cycle(_), Some(call), _) => End::Root(self.blocked_hostcall(call, true)),
            (End::Cycle(position), _, Some(word))
                if !self.nodes[position..].iter().any(Node::is_thread) =>
            {
                End::Root(self.write_behind_wait(word, position))
            }
            (end, ..) => end,
        }
    }

    fn walk(&mut self, start: Node) -> End {
        let view = self.view;
        let mut node = start;
        loop {
            if let Some(position) = self.nodes.iter().position(|&earlier| earlier == node) {
                self.close_cycle();
                return End::Cycle(position);
            }
            if let Some(root) = self.wide_cycle(node) {
                return End::Root(root);
            }
            self.nodes.push(node);
            let next = match node {
                Node::Thread(tid) => view
                    .thread(tid)
                    .map_or(FINE, |thread| self.past_thread(thread)),
                Node::Queue(position) => self.past_queue(&view.rings[position]),
                Node::Copy(position) => self.past_copy(position),
                Node::Signal(handle, waiter) => {
                    self.past_signal(handle, waiter.and_then(|tid| view.thread(tid)))
                }
                Node::Event(address) => self.past_event(address),
                Node::Lock(_) => HOST,
            };
            match next {
                Next::Node(next) => node = next,
                Next::End(end) => return end,
            }
        }
    }

    fn close_cycle(&mut self) {
        if let Some(last) = self.steps.last_mut() {
            last.closes_cycle = true;
            last.details.clear();
        }
    }

    /// The things on the chain whose moving would end it.
    pub fn subjects(&self) -> Vec<Subject> {
        self.subjects_among(&self.nodes)
    }

    pub fn subjects_among(&self, nodes: &[Node]) -> Vec<Subject> {
        let view = self.view;
        // Any signal wakes a thread for a moment, so it counts only where there is nothing better.
        let has_queue = nodes.iter().any(|node| matches!(node, Node::Queue(_)));
        let subject = |node: &Node| match *node {
            Node::Queue(position) => Some(Subject::Queue(view.rings[position].queue.address)),
            Node::Copy(position) => {
                Some(Subject::Queue(view.process.copy_queues[position].address))
            }
            Node::Signal(handle, _) => Some(Subject::Signal(handle)),
            Node::Event(address) => Some(Subject::Event(address)),
            Node::Lock(_) => None,
            Node::Thread(tid) => {
                let thread = view.thread(tid).filter(|_| !has_queue)?;
                match thread.wait {
                    Some(Wait::Lock { .. } | Wait::SharedLock { .. }) => Some(Subject::Wait(tid)),
                    Some(Wait::Poll { .. }) => None,
                    _ => view.is_asleep(thread).then_some(Subject::Thread(tid)),
                }
            }
        };
        nodes.iter().filter_map(subject).collect()
    }

    fn say(&mut self, kind: impl Into<StepKind>) {
        self.tell(kind, []);
    }

    fn tell(&mut self, kind: impl Into<StepKind>, details: impl IntoIterator<Item = Detail>) {
        self.steps
            .push(Step::new(kind.into(), details.into_iter().collect()));
    }

    fn go_to_thread(&mut self, link: ThreadLink, tid: u32) -> Next {
        let Some(thread) = self.view.thread(tid) else {
            return FINE;
        };
        self.tell(
            StepKind::ToThread(link, stacks::headline(thread)),
            stacks::brief(thread),
        );
        Next::Node(Node::Thread(tid))
    }

    fn go_to_callback(&mut self, link: ThreadLink) -> Option<Next> {
        let tid = self.view.callback_thread()?.tid;
        // A callback that itself waits for the GPU is not what it waits for.
        let is_own_wait = matches!(self.nodes[..], [.., Node::Thread(last)] | [.., Node::Signal(_, Some(last))] if last == tid);
        if is_own_wait {
            return None;
        }
        self.callback = Some(tid);
        Some(self.go_to_thread(link, tid))
    }

    fn value(&self, handle: u64) -> SignalValue {
        SignalValue(self.view.process.signals.get(&handle).copied())
    }
}
