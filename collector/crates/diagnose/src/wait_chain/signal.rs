//! From a signal to whatever should set it.

use gpu_trace_model::evidence::{CopyCommand, Layer, Packet, Slot, Subject, Thread, Wait};

use super::{FINE, HOST, Next, Node, Root, WaitChain};
use crate::{
    Kind, phrases,
    process_view::{ProcessView, pending_copies},
    ring::Ring,
    ring::may_loop,
    stacks,
    step::{StepKind, ThreadLink, Work},
};

/// For how long a signal has been unset, if it was timed.
pub fn unset_ms(view: &ProcessView, handle: u64) -> Option<u64> {
    let mut signals = view.process.waits.unset_signals.iter();
    Some(signals.find(|it| it.handle == handle)?.still_ms)
}

/// Whether nothing is left to set a signal, although the process's other work goes on.
pub fn is_abandoned(view: &ProcessView, handle: u64) -> bool {
    let mut signals = view.process.waits.unset_signals.iter();
    signals.any(|it| it.handle == handle && it.is_abandoned)
}

/// Whether another thread may yet set the signal that `waiter` waits for. Threads also use signals among themselves,
/// and one that has been set and armed again looks like one that was never set. A program cannot set those of HIP.
pub(super) fn may_be_set_by_thread(view: &ProcessView, waiter: &Thread) -> bool {
    let is_blocked = |thread: &Thread| {
        let waits = matches!(
            thread.wait,
            Some(Wait::Signal { .. } | Wait::Lock { .. } | Wait::Join { .. })
        );
        waits && view.is_asleep(thread)
    };
    let mut threads = view.program_threads().into_iter();
    !stacks::is_in(waiter, Layer::Hip) && threads.any(|it| it.tid != waiter.tid && !is_blocked(it))
}

/// Whether a packet's signal has since been given to the thread that waits for it. The runtime destroys the signals of
/// its own command buffers, so the program's next one has the same address.
fn is_earlier_use(view: &ProcessView, ring: &Ring, slot: &Slot, waiter: &Thread) -> bool {
    // The entry point for a wait may only jump on, and so leave no frame.
    let is_own_wait = !stacks::is_in(waiter, Layer::Hip)
        && stacks::call(waiter).is_none_or(|call| call.starts_with("hsa_signal_wait"));
    let is_runtimes_queue = ring.consumed.iter().all(|it| view.kernel(it).is_none());
    is_own_wait && is_runtimes_queue && slot.packet == Packet::Other
}

impl WaitChain<'_> {
    /// Whether our agent, which would have seen a kernel's signal fire, still waits for that.
    fn is_unended(&self, work: &Work, address: u64) -> bool {
        let &Work::Packet { index, .. } = work else {
            return false;
        };
        let mut queues = self.view.process.queues.iter();
        queues.any(|it| it.address == address && it.ended.is_some_and(|ended| ended <= index))
    }

    /// The queue whose outstanding work will set a signal.
    pub(super) fn producer(&self, handle: u64) -> Option<(Node, StepKind)> {
        let view = self.view;
        let in_ring = view.rings.iter().enumerate().find_map(|(position, ring)| {
            let running = ring.launched.iter().copied().filter(|it| {
                let may_run =
                    (may_loop(view.process, it) || view.has_waves()) && !view.has_no_waves();
                ring.has_waves().unwrap_or(may_run)
            });
            let slot = running
                .chain(ring.pending)
                .find(|slot| slot.signal == Some(handle))?;
            Some((
                Node::Queue(position),
                StepKind::SetByPacket {
                    index: slot.index,
                    queue: phrases::queue(ring),
                },
            ))
        });
        let mut copies = view.process.copy_queues.iter().enumerate();
        in_ring.or_else(|| {
            let sets_it = |command| command == CopyCommand::Complete { signal: handle };
            let (position, queue) = copies.find(|(_, queue)| pending_copies(queue).any(sets_it))?;
            Some((
                Node::Copy(position),
                StepKind::SetByCopyQueue(phrases::copy_queue(position, queue)),
            ))
        })
    }

    /// The last work that should have set a signal: what it was, its kernel, its queue, and for how long that is still.
    fn retired(
        &self,
        handle: u64,
        waiter: Option<&Thread>,
    ) -> Option<(Work, Option<String>, u64, u64)> {
        let view = self.view;
        let in_rings = view.rings.iter().filter_map(|ring| {
            let slot = ring
                .consumed
                .iter()
                .rfind(|slot| slot.signal == Some(handle))?;
            if waiter.is_some_and(|it| is_earlier_use(view, ring, slot, it)) {
                return None;
            }
            let work = Work::Packet {
                index: slot.index,
                queue_id: ring.queue.id,
                name: view.name(slot),
            };
            Some((
                work,
                slot.kernel_object()
                    .map(|_| view.full_name(slot).to_owned()),
                ring.queue.address,
                ring.queue.still_ms,
            ))
        });
        let in_copies =
            view.process
                .copy_queues
                .iter()
                .enumerate()
                .filter_map(|(position, queue)| {
                    let done: Vec<_> = queue
                        .commands
                        .iter()
                        .filter(|(index, _)| *index < queue.read_index)
                        .map(|it| it.1)
                        .collect();
                    let end = done.iter().rposition(|&command| {
                        command == CopyCommand::Complete { signal: handle }
                    })?;
                    let before = done[..end]
                        .rsplit(|command| matches!(command, CopyCommand::Complete { .. }))
                        .find(|it| !it.is_empty());
                    let transfer = phrases::transfer(before.unwrap_or_default().iter().copied());
                    let work = Work::Copy { transfer, position };
                    Some((work, None, queue.address, queue.still_ms))
                });
        in_rings
            .chain(in_copies)
            .min_by_key(|&(.., still_ms)| still_ms)
    }

    pub(super) fn past_signal(&mut self, handle: u64, waiter: Option<&Thread>) -> Next {
        let view = self.view;
        let value = self.value(handle);
        let has_fired = waiter.is_some()
            && view
                .process
                .signals
                .get(&handle)
                .is_none_or(|&value| value <= 0);
        if !has_fired && let Some((node, step)) = self.producer(handle) {
            self.say(step);
            return Next::Node(node);
        }
        if !has_fired && let Some(next) = self.go_to_callback(ThreadLink::SetAfterCallback) {
            return next;
        }
        // Something keeps setting the signal, and its waiter sets it back.
        let keeps_waking = waiter.is_some_and(|it| {
            it.has_no_timeout && !view.is_held(it)
                || unset_ms(view, handle).is_some_and(|ms| ms < view.dump.window_ms / 2)
        });
        // The work that will set it may be kept back, or have been moved to the agent's own queue.
        let is_abandoned = is_abandoned(view, handle);
        if keeps_waking && !is_abandoned || view.is_measured() {
            return FINE;
        }
        let Some((work, kernel, queue, still_ms)) = self.retired(handle, waiter) else {
            return if has_fired && waiter.is_some_and(|it| view.is_whole_window(it.still_ms)) {
                HOST
            } else if has_fired {
                FINE
            } else {
                self.without_producer(handle, waiter)
            };
        };
        let (kind, what, sleeper) = match waiter.filter(|_| has_fired) {
            _ if !view.is_whole_window(still_ms) && waiter.is_some() && !is_abandoned => {
                return FINE;
            }
            Some(thread) if !view.is_asleep(thread) => return FINE,
            Some(thread) => {
                self.say(StepKind::SetWithoutWakeup(work.clone()));
                let what = format!(
                    "thread {} sleeps on although {work} has completed",
                    thread.tid
                );
                (Kind::WakeupLost, what, Some(Subject::Thread(thread.tid)))
            }
            None if waiter.is_some_and(|it| may_be_set_by_thread(view, it))
                && !(kernel.is_some() && self.is_unended(&work, queue)) =>
            {
                return self.without_producer(handle, waiter);
            }
            None => {
                self.say(StepKind::RetiredWithoutSetting(work.clone()));
                (
                    Kind::SignalStuck,
                    format!("{work} has retired, but its signal still has {value}"),
                    None,
                )
            }
        };
        let is_for_packet = matches!(self.nodes[..], [.., Node::Queue(_) | Node::Copy(_), _]);
        let is_empty = |ring: &Ring| ring.queue.address == queue && ring.has_waves() == Some(false);
        let may_have_waves =
            view.process.driver.occupancy.is_none() && !view.rings.iter().any(is_empty);
        let may_run = kernel.is_some() && may_have_waves && !has_fired && !is_abandoned;
        let mut root =
            Root::new(kind, what, [Subject::Signal(handle)]).or(Kind::KernelNotFinishing, may_run);
        if !is_abandoned {
            root.subjects.push(Subject::Queue(queue));
        }
        root.subjects.extend(sleeper);
        Root {
            kernels: kernel.into_iter().collect(),
            ..root
        }
        .or(Kind::BarrierUnsatisfied, is_for_packet)
        .into()
    }

    fn without_producer(&mut self, handle: u64, waiter: Option<&Thread>) -> Next {
        let view = self.view;
        let value = self.value(handle);
        self.say(StepKind::NoProducer);
        let Some(thread) = waiter else {
            let what = format!(
                "a barrier waits for signal {handle:#x} ({value}), which no packet will set"
            );
            let mut root = Root::new(Kind::BarrierUnsatisfied, what, [Subject::Signal(handle)]);
            if let [.., Node::Queue(position), _] = self.nodes[..] {
                let ring = &view.rings[position];
                root.subjects.push(Subject::Queue(ring.queue.address));
                let may_run = ring
                    .launched
                    .iter()
                    .any(|slot| may_loop(view.process, slot))
                    && !view.has_no_waves();
                root = root.or(Kind::KernelNotFinishing, may_run);
            }
            return root.into();
        };
        // An idle worker may sleep on a signal for ever.
        let expects_gpu = stacks::is_in(thread, Layer::Hip)
            || thread.tid == view.process.pid && !may_be_set_by_thread(view, thread);
        if view.runtime_of(thread).is_some() {
            return FINE;
        }
        if !expects_gpu || view.is_moving() {
            return self.at_host(thread);
        }
        let what = format!(
            "thread {} waits for signal {handle:#x} ({value}), which no packet will set",
            thread.tid
        );
        let mut root = Root::new(Kind::SignalStuck, what, [Subject::Signal(handle)]);
        // No packet names the signal, so a watcher can time only the thread's sleep.
        if view.is_asleep(thread) {
            root.subjects.push(Subject::Thread(thread.tid));
        }
        root.into()
    }
}
