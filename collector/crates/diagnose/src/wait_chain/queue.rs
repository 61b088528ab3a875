//! From a queue that stands still to the packet that holds it up.

use gpu_trace_model::evidence::{Comparison, CopyCommand, Dependency, Slot, Subject};
use gpu_trace_text::counted;

use super::{FINE, Next, Node, Root, WaitChain};
use crate::{
    Kind, phrases,
    process_view::pending_copies,
    ring::{Ring, may_loop, shut_dependencies},
};

impl<'a> WaitChain<'a> {
    pub(super) fn past_copy(&mut self, position: usize) -> Next {
        let queue = &self.view.process.copy_queues[position];
        if queue.read_index >= queue.write_index || !self.view.is_whole_window(queue.still_ms) {
            return FINE;
        }
        let transfer = phrases::next_transfer(queue);
        if let Some(CopyCommand::Await { signal }) = pending_copies(queue).next()
            && self
                .view
                .process
                .signals
                .get(&signal)
                .is_some_and(|&value| value != 0)
        {
            self.say(format!(
                "{transfer} waits for signal {signal:#x} ({})",
                self.value(signal)
            ));
            return Next::Node(Node::Signal(signal, None));
        }
        self.say(format!(
            "held up by {transfer}, which is running or is stuck"
        ));
        let what = format!(
            "{transfer} has not completed in {}",
            phrases::seconds(queue.still_ms)
        );
        Root::new(Kind::CopyStuck, what, [Subject::Queue(queue.address)]).into()
    }

    pub(super) fn past_queue(&mut self, ring: &'a Ring<'a>) -> Next {
        let view = self.view;
        let queue = ring.queue;
        if !view.is_whole_window(queue.still_ms) || ring.is_overrun() {
            return FINE;
        }
        let subject = Subject::Queue(queue.address);
        let Some(head) = ring.pending.first() else {
            return self.running_kernel(ring);
        };
        let index = head.index;
        let behind = phrases::behind(view, ring, 1);
        if !head.valid {
            self.tell(
                format!("held up by slot {index}, which was reserved and never published"),
                [behind],
            );
            let packets = counted(ring.pending_count().saturating_sub(1), "packet");
            let what = format!(
                "slot {index} of queue {} was reserved and never published; {packets} behind it",
                queue.id
            );
            let root = Root::new(Kind::SlotNeverPublished, what, [subject])
                .or(Kind::QueueNotFetching, ring.is_ambiguous);
            return root
                .or(
                    Kind::KernelNotFinishing,
                    ring.is_ambiguous && !view.has_no_waves(),
                )
                .into();
        }
        // Had the device gone further than the last doorbell, something else would be telling it of packets.
        if queue.announced == Some(index) {
            let packets = counted(ring.pending_count(), "packet");
            self.tell(
                format!(
                    "held up at packet {index}, {}, for which no doorbell was rung",
                    view.name(head)
                ),
                [behind],
            );
            let what = format!("{packets} written to queue {} but not announced", queue.id);
            let kernels = head
                .kernel_object()
                .map(|_| view.name(head))
                .into_iter()
                .collect();
            return Root {
                is_proven: true,
                kernels,
                ..Root::new(Kind::DoorbellShort, what, [subject])
            }
            .into();
        }
        if queue.request != 0 && view.callback_thread().is_some() {
            self.tell(
                format!(
                    "held up by packet {index}, {}, which needs the runtime",
                    view.name(head)
                ),
                [behind],
            );
            return self
                .go_to_callback("whose event thread is in")
                .unwrap_or(FINE);
        }
        let shut = shut_dependencies(view.process, head);
        let produced =
            |dependency: &Dependency| self.producer(dependency.signal).map(|(node, _)| node);
        // One that nothing will set is surer to be the cause than one whose producer is on its way.
        let Some(&dependency) = shut
            .iter()
            .min_by_key(|dependency| produced(dependency).is_some())
        else {
            return self.running_kernel(ring);
        };
        let awaits_own_kernel = ring
            .launched
            .iter()
            .any(|slot| slot.signal == Some(dependency.signal));
        let is_behind_kernel = match produced(dependency) {
            Some(_) => awaits_own_kernel,
            None => {
                self.owns_the_waves(ring)
                    && ring
                        .launched
                        .iter()
                        .any(|slot| may_loop(view.process, slot))
            }
        };
        if is_behind_kernel {
            return self.running_kernel(ring);
        }
        let Dependency {
            signal,
            comparison,
            value: wanted,
            ..
        } = *dependency;
        let relation = match comparison {
            Comparison::Equal => "",
            Comparison::NotEqual => "other than ",
            Comparison::Less => "less than ",
            Comparison::AtLeast => "at least ",
        };
        let needs = format!(
            "{signal:#x} ({}, needs {relation}{wanted})",
            self.value(signal)
        );
        self.tell(
            format!("held up by packet {index}, a barrier on signal {needs}"),
            [behind],
        );
        Next::Node(Node::Signal(signal, None))
    }

    /// The occupancy count is for the whole process, so it speaks of one queue only if no other can be running.
    fn owns_the_waves(&self, ring: &Ring) -> bool {
        let view = self.view;
        let may_run = |other: &Ring<'a>| {
            let is_busy = other
                .pending
                .first()
                .is_some_and(|head| shut_dependencies(view.process, head).is_empty());
            is_busy || !view.is_whole_window(other.queue.still_ms)
        };
        view.has_waves()
            && view
                .rings
                .iter()
                .all(|other| other.queue.address == ring.queue.address || !may_run(other))
    }

    /// Nothing in the ring explains why it stands still, so a kernel is running, or the device does not fetch.
    fn running_kernel(&mut self, ring: &'a Ring<'a>) -> Next {
        let view = self.view;
        let queue = ring.queue;
        let candidates = view.candidates(ring);
        let head = ring.pending.first();
        let Some(likeliest) = candidates.first().copied().or(head) else {
            return FINE;
        };
        let is_running = !view.has_no_waves() && !candidates.is_empty();
        if is_running
            && candidates
                .iter()
                .any(|slot| view.is_persistent(slot) && may_loop(view.process, slot))
        {
            return FINE;
        }
        let shown = if is_running {
            likeliest
        } else {
            head.unwrap_or(likeliest)
        };
        let name = view.name(shown);
        let time = phrases::seconds(queue.still_ms);
        let is_rival = |slot: &&&Slot| {
            slot.index != shown.index
                && (may_loop(view.process, slot) || !may_loop(view.process, shown))
        };
        let rivals = candidates.iter().filter(is_rival).filter(|_| is_running);
        let rivals =
            rivals.map(|slot| Some(format!("or packet {}: {}", slot.index, view.name(slot))));
        let is_overwritten = is_running && ring.consumed.is_empty() && queue.read_index > 0;
        let rivals = rivals
            .chain([is_overwritten
                .then(|| "or the packet before, whose slot has been used again".into())]);
        let skipped = usize::from(head.is_some_and(|head| head.index == shown.index));
        let details: Vec<_> = rivals
            .chain([
                phrases::behind(view, ring, skipped),
                phrases::before(view, ring, shown.index),
            ])
            .collect();
        let (kind, state, what) = if is_running {
            (
                Kind::KernelNotFinishing,
                "probably running",
                format!("{name} has not finished in {time}"),
            )
        } else {
            let packets = counted(ring.pending_count(), "packet");
            let what = format!(
                "queue {} has {packets} pending and nothing running, cause unknown",
                queue.id
            );
            (Kind::QueueNotFetching, "not being fetched", what)
        };
        self.tell(
            format!("held up by packet {}: {name} ({state})", shown.index),
            details,
        );

        let is_sure_to_run = is_running && self.owns_the_waves(ring);
        let mut root = Root::new(kind, what, [Subject::Queue(queue.address)])
            .or(
                Kind::QueueNotFetching,
                is_running && head.is_some() && !is_sure_to_run,
            )
            .or(
                Kind::DoorbellShort,
                head.is_some() && !is_sure_to_run && queue.announced.is_none(),
            )
            .or(Kind::QueueEvicted, !is_running && !view.is_moving())
            .or(Kind::SlotNeverPublished, ring.is_ambiguous)
            .or(Kind::SignalStuck, head.is_none() && !is_sure_to_run);
        for slot in std::iter::once(shown)
            .chain(candidates)
            .filter(|slot| slot.kernel_object().is_some())
        {
            root.kernels
                .extend(Some(view.name(slot)).filter(|name| !root.kernels.contains(name)));
        }
        if head.is_none() {
            // Its end moves no index.
            root.subjects.extend(
                shown
                    .signal
                    .map(Subject::Signal)
                    .into_iter()
                    .chain(view.has_waves().then_some(Subject::Waves)),
            );
        }
        root.into()
    }
}
