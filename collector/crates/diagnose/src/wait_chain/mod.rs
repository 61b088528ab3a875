//! Follows a wait from thread to lock, signal, packet and queue, until it ends or comes round.

mod queue;
mod signal;

use gpu_trace_model::evidence::{Layer, Subject, Thread, Wait};

use crate::{
    Kind, phrases,
    process_view::ProcessView,
    ring::Ring,
    stacks,
    step::{Detail, SignalValue, Step, StepKind, ThreadLink},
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

impl<'a> WaitChain<'a> {
    pub fn follow(view: &'a ProcessView<'a>, start: Node) -> (Self, End) {
        let mut chain = Self {
            view,
            nodes: vec![],
            steps: vec![],
            is_uncertain: false,
            callback: None,
            lock: None,
        };
        match start {
            Node::Thread(tid) => chain.steps.extend(view.thread(tid).map(Step::thread)),
            Node::Queue(position) => {
                chain.say(StepKind::Queue(phrases::queue(&view.rings[position])))
            }
            Node::Copy(position) => {
                let queue = &view.process.copy_queues[position];
                chain.say(StepKind::CopyQueue(phrases::copy_queue(position, queue)));
            }
            Node::Signal(..) => {}
        }
        let mut node = start;
        loop {
            if let Some(position) = chain.nodes.iter().position(|&earlier| earlier == node) {
                if let Some(last) = chain.steps.last_mut() {
                    last.closes_cycle = true;
                    last.details.clear();
                }
                return (chain, End::Cycle(position));
            }
            chain.nodes.push(node);
            let next = match node {
                Node::Thread(tid) => view
                    .thread(tid)
                    .map_or(FINE, |thread| chain.past_thread(thread)),
                Node::Queue(position) => chain.past_queue(&view.rings[position]),
                Node::Copy(position) => chain.past_copy(position),
                Node::Signal(handle, waiter) => {
                    chain.past_signal(handle, waiter.and_then(|tid| view.thread(tid)))
                }
            };
            match next {
                Next::Node(next) => node = next,
                Next::End(end) => return (chain, end),
            }
        }
    }

    fn say(&mut self, kind: StepKind) {
        self.steps.push(kind.into());
    }

    fn tell(&mut self, kind: StepKind, details: impl IntoIterator<Item = Detail>) {
        self.steps
            .push(Step::new(kind, details.into_iter().collect()));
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

    fn past_thread(&mut self, thread: &Thread) -> Next {
        let view = self.view;
        let is_asleep = view.is_asleep(thread);
        match thread.wait {
            Some(Wait::Lock {
                address,
                owner: Some(owner),
                timed,
            }) if is_asleep => {
                self.is_uncertain |= timed;
                self.lock = self.lock.or(Some((thread.tid, owner)));
                self.go_to_thread(ThreadLink::Lock { address }, owner)
            }
            Some(Wait::Gil { owner }) => {
                self.lock = self.lock.or(Some((thread.tid, owner)));
                self.go_to_thread(ThreadLink::Gil, owner)
            }
            Some(Wait::Join { tid, timed }) if is_asleep => {
                self.is_uncertain |= timed;
                self.go_to_thread(ThreadLink::Join, tid)
            }
            Some(Wait::Signal { handle, .. }) => {
                let value = self.value(handle);
                self.say(StepKind::AwaitsSignal { handle, value });
                Next::Node(Node::Signal(handle, Some(thread.tid)))
            }
            None if stacks::is_synchronizing(thread) && view.is_held(thread) => {
                // Only a wait for the whole device is sure to include the stream of the callback.
                self.is_uncertain |= stacks::call(thread) != Some("hipDeviceSynchronize");
                let is_stalled = |ring: &Ring| {
                    !ring.pending.is_empty() && view.is_whole_window(ring.queue.still_ms)
                };
                let Some(position) = view.rings.iter().position(is_stalled) else {
                    return self
                        .go_to_callback(ThreadLink::AwaitsCallback)
                        .unwrap_or(Next::End(End::Host));
                };
                let queue = phrases::queue(&view.rings[position]);
                self.say(StepKind::PresumablyAwaitsQueue(queue));
                Next::Node(Node::Queue(position))
            }
            // Older releases of HIP have locks of their own, which do not show their owner.
            None if is_asleep
                && stacks::is_in(thread, Layer::Hip)
                && !stacks::is_in(thread, Layer::Hsa) =>
            {
                let waits_in_hip = |other: &&&Thread| {
                    matches!(other.wait, Some(Wait::Signal { .. }))
                        && stacks::is_in(other, Layer::Hip)
                };
                let threads = view.program_threads();
                let is_programs = threads.iter().any(|other| other.tid == thread.tid);
                let Some(owner) = threads.iter().find(waits_in_hip).filter(|_| is_programs) else {
                    return Next::End(End::Host);
                };
                self.is_uncertain = true;
                self.lock = self.lock.or(Some((thread.tid, owner.tid)));
                self.go_to_thread(ThreadLink::RuntimeLock, owner.tid)
            }
            _ => Next::End(End::Host),
        }
    }
}
