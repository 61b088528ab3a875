//! From a thread to what it waits for.

use gpu_trace_model::evidence::{Layer, Thread, Wait};

use super::{End, FINE, HOST, Next, Node, WaitChain};
use crate::{
    phrases, stacks,
    step::{StepKind, ThreadLink},
    wait_step::WaitStep,
};

impl WaitChain<'_> {
    pub(super) fn past_thread(&mut self, thread: &Thread) -> Next {
        let view = self.view;
        let is_asleep = self.is_glimpse || view.is_asleep(thread);
        // A thread can sleep on while its lock changes hands, and it can keep waking while that does not.
        let has_waited = self.is_glimpse
            || thread.waited_ms.unwrap_or(thread.still_ms) > view.dump.window_ms / 2;
        match thread.wait {
            Some(Wait::Lock {
                address,
                owner,
                timed,
            }) if has_waited => {
                self.is_uncertain |= timed;
                self.past_lock(thread, address, owner)
            }
            Some(Wait::SharedLock {
                address,
                owner,
                timed,
            }) if has_waited => {
                self.is_uncertain |= timed;
                self.past_shared_lock(thread, address, owner)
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
            Some(Wait::Event { address }) => self.go_to_event(address),
            Some(Wait::Poll { query }) => self.past_poll(thread, query),
            Some(Wait::Write {
                descriptor,
                sink: Some(sink),
            }) if is_asleep => {
                self.say(WaitStep::Writes { descriptor, sink });
                HOST
            }
            None if stacks::is_synchronizing(thread) && view.is_held(thread) => {
                // Only a wait for the whole device is sure to include the stream of the callback.
                self.is_uncertain |= stacks::call(thread) != Some("hipDeviceSynchronize");
                self.go_to_stalled_queue()
                    .or_else(|| self.go_to_callback(ThreadLink::AwaitsCallback))
                    .unwrap_or_else(|| self.at_host(thread))
            }
            None if is_asleep
                && stacks::is_in(thread, Layer::Hip)
                && !stacks::is_in(thread, Layer::Hsa) =>
            {
                self.past_runtime_lock(thread)
            }
            _ => self.at_host(thread),
        }
    }

    /// Ends the chain at a thread that waits for nothing we know. One that holds a lock while it keeps its GPU busy
    /// is at work, and so explains the waits for that lock.
    pub(super) fn at_host(&self, thread: &Thread) -> Next {
        let holds_lock = self.lock.is_some() || !self.trail.is_empty();
        let is_at_work = self.view.is_moving() && !self.view.is_asleep(thread);
        if holds_lock && is_at_work && self.callback.is_none() {
            FINE
        } else {
            Next::End(End::Host)
        }
    }

    pub(super) fn go_to_stalled_queue(&mut self) -> Option<Next> {
        let position = self.view.stalled_ring()?;
        let queue = phrases::queue(&self.view.rings[position]);
        self.say(StepKind::PresumablyAwaitsQueue(queue));
        Some(Next::Node(Node::Queue(position)))
    }

    /// Older releases of HIP have locks of their own, which do not show their owner.
    fn past_runtime_lock(&mut self, thread: &Thread) -> Next {
        let waits_in_hip = |other: &&&Thread| {
            matches!(other.wait, Some(Wait::Signal { .. })) && stacks::is_in(other, Layer::Hip)
        };
        let threads = self.view.program_threads();
        let is_programs = threads.iter().any(|other| other.tid == thread.tid);
        let Some(owner) = threads.iter().find(waits_in_hip).filter(|_| is_programs) else {
            return HOST;
        };
        self.is_uncertain = true;
        self.lock = self.lock.or(Some((thread.tid, owner.tid)));
        self.go_to_thread(ThreadLink::RuntimeLock, owner.tid)
    }
}
