//! From a program that polls, and so never blocks in the runtime, to the work whose completion does not arrive.

use gpu_trace_model::{
    evidence::{Layer, Queue, Thread, Wait},
    waits::{Query, UnsetSignal},
};

use super::{Next, Node, WaitChain, event::stalled_events, signal::may_be_set_by_thread};
use crate::{process_view::ProcessView, step::StepKind, wait_step::WaitStep};

/// A signal of work that has left its queue, which has been unset for the whole window.
///
/// That alone proves nothing, as a signal is used again: by the program, or by the runtime once it has been destroyed.
/// So it counts only if HIP waits for it, or a thread polls.
pub fn lost_signal<'a>(view: &ProcessView<'a>) -> Option<&'a UnsetSignal> {
    let is_doorbell_of_hostcalls = |wanted: u64| {
        view.process.threads.iter().any(|thread| {
            matches!(thread.wait, Some(Wait::Signal { handle, .. }) if handle == wanted)
                && view.runtime_of(thread) == Some(Layer::Hip)
        })
    };
    // While a queue moves, our agent lends its signals again and again, and what it says of their kernels lags.
    let is_on_loan = |signal: &UnsetSignal| {
        let lends =
            |queue: &&Queue| queue.published.is_some() && !view.is_whole_window(queue.still_ms);
        let mut slots = view
            .process
            .queues
            .iter()
            .filter(lends)
            .flat_map(|it| &it.slots);
        !signal.is_awaited_by_hip && slots.any(|slot| slot.signal == Some(signal.handle))
    };
    let signals = view.process.waits.unset_signals.iter().filter(|signal| {
        (view.is_whole_window(signal.still_ms) || signal.is_abandoned)
            && !is_doorbell_of_hostcalls(signal.handle)
            && !is_on_loan(signal)
            && (signal.is_awaited_by_hip || signal.is_polled != Some(false) || !view.is_moving())
            && !view.rings.iter().any(|it| it.may_have_reset(signal.handle))
    });
    signals.min_by_key(|signal| {
        (
            !signal.is_awaited_by_hip,
            signal.is_polled != Some(true),
            !is_surely_wanted(view, signal),
        )
    })
}

/// Whether a thread that polls is asking about this signal. One in a process that moves has other work to ask about.
fn is_surely_wanted(view: &ProcessView, signal: &UnsetSignal) -> bool {
    let has_no_other_work = !view.is_moving() && !signal.is_abandoned;
    signal.is_awaited_by_hip || signal.is_polled.unwrap_or(has_no_other_work)
}

impl WaitChain<'_> {
    pub(super) fn past_poll(&mut self, thread: &Thread, query: Query) -> Next {
        let view = self.view;
        let may_be_set = query == Query::Signal && may_be_set_by_thread(view, thread);
        self.is_uncertain = true;
        self.say(WaitStep::Polls(query));
        if query == Query::Event
            && let Some(event) = stalled_events(view).first()
        {
            return self.go_to_event(event.address);
        }
        if let Some(next) = self.go_to_stalled_queue() {
            return next;
        }
        match lost_signal(view) {
            Some(signal) if !is_surely_wanted(view, signal) => {
                self.say(WaitStep::MayPollSignal(signal.handle));
                self.at_host(thread)
            }
            Some(&UnsetSignal { handle, .. }) if !may_be_set => {
                let value = self.value(handle);
                self.say(StepKind::AwaitsSignal { handle, value });
                Next::Node(Node::Signal(handle, None))
            }
            _ => self.at_host(thread),
        }
    }
}
