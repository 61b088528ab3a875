//! Follows a wait from thread to lock, signal, packet and queue, until it ends or comes round.

use super::{
    Kind, Subject,
    ring::{Ring, may_loop, shut_dependencies},
    scene::{Scene, pending_copies},
    stacks, words,
};
use crate::{
    inspect::evidence::{Comparison, CopyCommand, Dependency, Layer, Slot, Thread, Wait},
    report::counted,
};

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Node {
    Thread(u32),
    /// By its position in the scene, like the next.
    Queue(usize),
    Copy(usize),
    /// With the thread that waits for it, unless a packet does.
    Signal(u64, Option<u32>),
}

/// A line of the chain that is shown, and the lines under it.
#[derive(Clone, Debug)]
pub struct Step {
    pub text: String,
    pub details: Vec<String>,
}

/// The first thing that is stuck.
#[derive(Clone)]
pub struct Root {
    pub kind: Kind,
    pub is_proven: bool,
    pub alternatives: Vec<Kind>,
    pub kernels: Vec<String>,
    /// The kernels that wait behind it.
    pub blocked: Vec<String>,
    pub what: String,
    pub subjects: Vec<Subject>,
}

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

pub struct Trail<'a> {
    scene: &'a Scene<'a>,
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
        let (alternatives, kernels, blocked) = Default::default();
        Self { kind, is_proven: false, alternatives, kernels, blocked, what, subjects: subjects.into() }
    }

    fn or(mut self, kind: Kind, is_possible: bool) -> Self {
        self.alternatives.extend(is_possible.then_some(kind));
        self
    }
}

impl From<Root> for Next {
    fn from(root: Root) -> Self {
        Self::End(End::Root(root))
    }
}

impl Step {
    pub fn thread(thread: &Thread) -> Self {
        Self { text: stacks::headline(thread), details: stacks::brief(thread) }
    }
}

const FINE: Next = Next::End(End::Fine);

impl<'a> Trail<'a> {
    pub fn follow(scene: &'a Scene<'a>, start: Node) -> (Self, End) {
        let mut trail = Self { scene, nodes: vec![], steps: vec![], is_uncertain: false, callback: None, lock: None };
        match start {
            Node::Thread(tid) => trail.steps.extend(scene.thread(tid).map(Step::thread)),
            Node::Queue(position) => trail.say(words::queue(&scene.rings[position])),
            Node::Copy(position) => trail.say(words::copy_queue(position, &scene.process.copy_queues[position])),
            Node::Signal(..) => {}
        }
        let mut node = start;
        loop {
            if let Some(position) = trail.nodes.iter().position(|&earlier| earlier == node) {
                if let Some(last) = trail.steps.last_mut() {
                    *last = Step { text: format!("{}, which closes the cycle", last.text), details: Vec::new() };
                }
                return (trail, End::Cycle(position));
            }
            trail.nodes.push(node);
            let next = match node {
                Node::Thread(tid) => scene.thread(tid).map_or(FINE, |thread| trail.past_thread(thread)),
                Node::Queue(position) => trail.past_queue(&scene.rings[position]),
                Node::Copy(position) => trail.past_copy(position),
                Node::Signal(handle, waiter) => trail.past_signal(handle, waiter.and_then(|tid| scene.thread(tid))),
            };
            match next {
                Next::Node(next) => node = next,
                Next::End(end) => return (trail, end),
            }
        }
    }

    fn say(&mut self, text: String) {
        self.tell(text, []);
    }

    fn tell(&mut self, text: String, details: impl IntoIterator<Item = Option<String>>) {
        self.steps.push(Step { text, details: details.into_iter().flatten().collect() });
    }

    fn go_to_thread(&mut self, lead: String, tid: u32) -> Next {
        let Some(Step { text, details }) = self.scene.thread(tid).map(Step::thread) else { return FINE };
        self.steps.push(Step { text: format!("{lead} {text}"), details });
        Next::Node(Node::Thread(tid))
    }

    fn go_to_callback(&mut self, lead: &str) -> Option<Next> {
        let tid = self.scene.callback_thread()?.tid;
        // A callback that itself waits for the GPU is not what it waits for.
        let is_own_wait =
            matches!(self.nodes[..], [.., Node::Thread(last)] | [.., Node::Signal(_, Some(last))] if last == tid);
        (!is_own_wait).then(|| {
            self.callback = Some(tid);
            self.go_to_thread(format!("{lead} a host callback, on"), tid)
        })
    }

    fn value(&self, handle: u64) -> String {
        self.scene.process.signals.get(&handle).map_or("unreadable".into(), |value| format!("value {value}"))
    }

    fn past_thread(&mut self, thread: &Thread) -> Next {
        let scene = self.scene;
        let is_asleep = scene.is_asleep(thread);
        match thread.wait {
            Some(Wait::Lock { address, owner: Some(owner), timed }) if is_asleep => {
                self.is_uncertain |= timed;
                self.lock = self.lock.or(Some((thread.tid, owner)));
                self.go_to_thread(format!("waits for lock {address:#x}, held by"), owner)
            }
            Some(Wait::Gil { owner }) => {
                self.lock = self.lock.or(Some((thread.tid, owner)));
                self.go_to_thread("waits for the GIL, held by".into(), owner)
            }
            Some(Wait::Join { tid, timed }) if is_asleep => {
                self.is_uncertain |= timed;
                self.go_to_thread("waits for the end of".into(), tid)
            }
            Some(Wait::Signal { handle, .. }) => {
                self.say(format!("waits for signal {handle:#x} ({})", self.value(handle)));
                Next::Node(Node::Signal(handle, Some(thread.tid)))
            }
            None if stacks::is_synchronizing(thread) && (is_asleep || scene.is_spinning(thread)) => {
                // Only the whole device is sure to include the stream of the callback.
                self.is_uncertain |= stacks::call(thread) != Some("hipDeviceSynchronize");
                let is_stalled = |ring: &Ring| !ring.pending.is_empty() && scene.is_whole_window(ring.queue.still_ms);
                let Some(position) = scene.rings.iter().position(is_stalled) else {
                    return self.go_to_callback("waits for").unwrap_or(Next::End(End::Host));
                };
                self.say(format!("presumably waits for {}", words::queue(&scene.rings[position])));
                Next::Node(Node::Queue(position))
            }
            _ => Next::End(End::Host),
        }
    }

    /// The queue whose outstanding work will set a signal.
    fn producer(&self, handle: u64) -> Option<(Node, String)> {
        let scene = self.scene;
        let in_ring = scene.rings.iter().enumerate().find_map(|(position, ring)| {
            let running =
                ring.launched.iter().copied().filter(|it| may_loop(scene.process, it) && !scene.has_no_waves());
            let slot = running.chain(ring.pending).find(|slot| slot.signal == Some(handle))?;
            Some((Node::Queue(position), format!("set by packet {} of {}", slot.index, words::queue(ring))))
        });
        let mut copies = scene.process.copy_queues.iter().enumerate();
        in_ring.or_else(|| {
            let sets_it = |command| command == CopyCommand::Complete { signal: handle };
            let (position, queue) = copies.find(|(_, queue)| pending_copies(queue).any(sets_it))?;
            Some((Node::Copy(position), format!("set by {}", words::copy_queue(position, queue))))
        })
    }

    /// The last work that should have set a signal: what it was, its kernel, its queue, and for how long that is still.
    fn retired(&self, handle: u64) -> Option<(String, Option<String>, u64, u64)> {
        let scene = self.scene;
        let in_rings = scene.rings.iter().filter_map(|ring| {
            let slot = ring.consumed.iter().rfind(|slot| slot.signal == Some(handle))?;
            let work = format!("packet {} of queue {}, {}", slot.index, ring.queue.id, scene.name(slot));
            Some((work, slot.kernel_object().map(|_| scene.name(slot)), ring.queue.address, ring.queue.still_ms))
        });
        let in_copies = scene.process.copy_queues.iter().enumerate().filter_map(|(position, queue)| {
            let done: Vec<_> =
                queue.commands.iter().filter(|(index, _)| *index < queue.read_index).map(|it| it.1).collect();
            let end = done.iter().rposition(|&command| command == CopyCommand::Complete { signal: handle })?;
            let before =
                done[..end].rsplit(|command| matches!(command, CopyCommand::Complete { .. })).find(|it| !it.is_empty());
            let work =
                format!("{} on copy queue {position}", words::transfer(before.unwrap_or_default().iter().copied()));
            Some((work, None, queue.address, queue.still_ms))
        });
        in_rings.chain(in_copies).min_by_key(|&(.., still_ms)| still_ms)
    }

    fn past_signal(&mut self, handle: u64, waiter: Option<&Thread>) -> Next {
        let (scene, value) = (self.scene, self.value(handle));
        let has_fired = waiter.is_some() && scene.process.signals.get(&handle).is_none_or(|&value| value <= 0);
        if !has_fired && let Some((node, text)) = self.producer(handle) {
            self.say(text);
            return Next::Node(node);
        }
        if !has_fired && let Some(next) = self.go_to_callback("set after") {
            return next;
        }
        let Some((work, kernel, queue, still_ms)) = self.retired(handle) else {
            return if has_fired { FINE } else { self.without_producer(handle, waiter) };
        };
        let (kind, what, subject) = match waiter.filter(|_| has_fired) {
            _ if !scene.is_whole_window(still_ms) && waiter.is_some() => return FINE,
            Some(thread) if !scene.is_asleep(thread) => return FINE,
            Some(thread) => {
                self.say(format!("which has been set by {work}, yet the thread has not woken"));
                let what = format!("thread {} sleeps on although {work} has completed", thread.tid);
                (Kind::WakeupLost, what, Subject::Thread(thread.tid))
            }
            None => {
                self.say(format!("which {work} should have set; that has retired"));
                (
                    Kind::SignalStuck,
                    format!("{work} has retired, but its signal still has {value}"),
                    Subject::Signal(handle),
                )
            }
        };
        let may_run = kernel.is_some() && scene.process.driver.occupancy.is_none() && !has_fired;
        let mut root = Root::new(kind, what, [subject]).or(Kind::KernelNotFinishing, may_run);
        root.subjects.push(Subject::Queue(queue));
        Root { kernels: kernel.into_iter().collect(), ..root }.or(Kind::BarrierUnsatisfied, waiter.is_none()).into()
    }

    fn without_producer(&mut self, handle: u64, waiter: Option<&Thread>) -> Next {
        let (scene, value) = (self.scene, self.value(handle));
        self.say("which no packet in any ring will set".into());
        let Some(thread) = waiter else {
            let what = format!("a barrier waits for signal {handle:#x} ({value}), which no packet will set");
            let mut root = Root::new(Kind::BarrierUnsatisfied, what, [Subject::Signal(handle)]);
            if let [.., Node::Queue(position), _] = self.nodes[..] {
                let ring = &scene.rings[position];
                root.subjects.push(Subject::Queue(ring.queue.address));
                let may_run = ring.launched.iter().any(|slot| may_loop(scene.process, slot)) && !scene.has_no_waves();
                root = root.or(Kind::KernelNotFinishing, may_run);
            }
            return root.into();
        };
        // Threads also use signals among themselves, and an idle worker may sleep on one for ever.
        let is_alone = scene.program_threads().iter().all(|other| other.tid == thread.tid || scene.is_asleep(other));
        let expects_gpu = stacks::is_in(thread, Layer::Hip) || thread.tid == scene.process.pid && is_alone;
        if !expects_gpu || scene.is_moving() || scene.runtime_of(thread).is_some() {
            return FINE;
        }
        let what = format!("thread {} waits for signal {handle:#x} ({value}), which no packet will set", thread.tid);
        Root::new(Kind::SignalStuck, what, [Subject::Signal(handle)]).into()
    }

    fn past_copy(&mut self, position: usize) -> Next {
        let queue = &self.scene.process.copy_queues[position];
        if queue.read_index >= queue.write_index || !self.scene.is_whole_window(queue.still_ms) {
            return FINE;
        }
        let transfer = words::next_transfer(queue);
        if let Some(CopyCommand::Await { signal }) = pending_copies(queue).next()
            && self.scene.process.signals.get(&signal).is_some_and(|&value| value != 0)
        {
            self.say(format!("{transfer} waits for signal {signal:#x} ({})", self.value(signal)));
            return Next::Node(Node::Signal(signal, None));
        }
        self.say(format!("held up by {transfer}, which is running or is stuck"));
        let what = format!("{transfer} has not completed in {}", words::seconds(queue.still_ms));
        Root::new(Kind::CopyStuck, what, [Subject::Queue(queue.address)]).into()
    }

    fn past_queue(&mut self, ring: &'a Ring<'a>) -> Next {
        let (scene, queue) = (self.scene, ring.queue);
        if !scene.is_whole_window(queue.still_ms) || ring.is_overrun() {
            return FINE;
        }
        let subject = Subject::Queue(queue.address);
        let Some(head) = ring.pending.first() else { return self.running_kernel(ring) };
        let (index, behind) = (head.index, words::behind(scene, ring, 1));
        if !head.valid {
            self.tell(format!("held up by slot {index}, which was reserved and never published"), [behind]);
            let packets = counted(ring.pending_count().saturating_sub(1), "packet");
            let what =
                format!("slot {index} of queue {} was reserved and never published; {packets} behind it", queue.id);
            let root =
                Root::new(Kind::SlotNeverPublished, what, [subject]).or(Kind::QueueNotFetching, ring.is_ambiguous);
            return root.or(Kind::KernelNotFinishing, ring.is_ambiguous && !scene.has_no_waves()).into();
        }
        // Had the device gone further than the last doorbell, something else would be telling it of packets.
        if queue.announced == Some(index) {
            let packets = counted(ring.pending_count(), "packet");
            self.tell(
                format!("held up at packet {index}, {}, for which no doorbell was rung", scene.name(head)),
                [behind],
            );
            let what = format!("{packets} written to queue {} but not announced", queue.id);
            let kernels = head.kernel_object().map(|_| scene.name(head)).into_iter().collect();
            return Root { is_proven: true, kernels, ..Root::new(Kind::DoorbellShort, what, [subject]) }.into();
        }
        if queue.request != 0 && scene.callback_thread().is_some() {
            self.tell(format!("held up by packet {index}, {}, which needs the runtime", scene.name(head)), [behind]);
            return self.go_to_callback("whose event thread is in").unwrap_or(FINE);
        }
        let shut = shut_dependencies(scene.process, head);
        let produced = |dependency: &Dependency| self.producer(dependency.signal).map(|(node, _)| node);
        // One that nothing will set is surer to be the cause than one whose producer is on its way.
        let Some(&dependency) = shut.iter().min_by_key(|dependency| produced(dependency).is_some()) else {
            return self.running_kernel(ring);
        };
        let awaits_own_kernel = ring.launched.iter().any(|slot| slot.signal == Some(dependency.signal));
        let is_behind_kernel = match produced(dependency) {
            Some(_) => awaits_own_kernel,
            None => self.owns_the_waves(ring) && ring.launched.iter().any(|slot| may_loop(scene.process, slot)),
        };
        if is_behind_kernel {
            return self.running_kernel(ring);
        }
        let Dependency { signal, comparison, value: wanted, .. } = *dependency;
        let relation = match comparison {
            Comparison::Equal => "",
            Comparison::NotEqual => "other than ",
            Comparison::Less => "less than ",
            Comparison::AtLeast => "at least ",
        };
        let needs = format!("{signal:#x} ({}, needs {relation}{wanted})", self.value(signal));
        self.tell(format!("held up by packet {index}, a barrier on signal {needs}"), [behind]);
        Next::Node(Node::Signal(signal, None))
    }

    /// The occupancy count is for the whole process, so it speaks of one queue only if no other can be running.
    fn owns_the_waves(&self, ring: &Ring) -> bool {
        let scene = self.scene;
        let may_run = |other: &Ring<'a>| {
            let is_busy = other.pending.first().is_some_and(|head| shut_dependencies(scene.process, head).is_empty());
            is_busy || !scene.is_whole_window(other.queue.still_ms)
        };
        scene.has_waves()
            && scene.rings.iter().all(|other| other.queue.address == ring.queue.address || !may_run(other))
    }

    /// Nothing in the ring explains why it stands still, so a kernel is running, or the device does not fetch.
    fn running_kernel(&mut self, ring: &'a Ring<'a>) -> Next {
        let (scene, queue) = (self.scene, ring.queue);
        let (candidates, head) = (scene.candidates(ring), ring.pending.first());
        let Some(likeliest) = candidates.first().copied().or(head) else { return FINE };
        let is_running = !scene.has_no_waves() && !candidates.is_empty();
        if is_running && candidates.iter().any(|slot| scene.is_persistent(slot) && may_loop(scene.process, slot)) {
            return FINE;
        }
        let shown = if is_running { likeliest } else { head.unwrap_or(likeliest) };
        let (name, time) = (scene.name(shown), words::seconds(queue.still_ms));
        let is_rival = |slot: &&&Slot| {
            slot.index != shown.index && (may_loop(scene.process, slot) || !may_loop(scene.process, shown))
        };
        let rivals = candidates.iter().filter(is_rival).filter(|_| is_running);
        let rivals = rivals.map(|slot| Some(format!("or packet {}: {}", slot.index, scene.name(slot))));
        let skipped = usize::from(head.is_some_and(|head| head.index == shown.index));
        let details: Vec<_> =
            rivals.chain([words::behind(scene, ring, skipped), words::before(scene, ring, shown.index)]).collect();
        let (kind, state, what) = if is_running {
            (Kind::KernelNotFinishing, "probably running", format!("{name} has not finished in {time}"))
        } else {
            let packets = counted(ring.pending_count(), "packet");
            let what = format!("queue {} has {packets} pending and nothing running, cause unknown", queue.id);
            (Kind::QueueNotFetching, "not being fetched", what)
        };
        self.tell(format!("held up by packet {}: {name} ({state})", shown.index), details);

        let is_sure_to_run = is_running && self.owns_the_waves(ring);
        let mut root = Root::new(kind, what, [Subject::Queue(queue.address)])
            .or(Kind::QueueNotFetching, is_running && head.is_some() && !is_sure_to_run)
            .or(Kind::DoorbellShort, head.is_some() && !is_sure_to_run && queue.announced.is_none())
            .or(Kind::SlotNeverPublished, ring.is_ambiguous)
            .or(Kind::SignalStuck, head.is_none() && !is_sure_to_run);
        for slot in std::iter::once(shown).chain(candidates).filter(|slot| slot.kernel_object().is_some()) {
            root.kernels.extend(Some(scene.name(slot)).filter(|name| !root.kernels.contains(name)));
        }
        root.blocked = ring.pending.iter().skip(skipped).map(|slot| scene.name(slot)).collect();
        if head.is_none() {
            // Its end moves no index.
            root.subjects.extend(
                shown.signal.map(Subject::Signal).into_iter().chain(scene.has_waves().then_some(Subject::Waves)),
            );
        }
        root.into()
    }
}
