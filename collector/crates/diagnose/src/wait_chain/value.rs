//! From a stream that waits for a value in memory to what would write it.

use gpu_trace_model::{
    evidence::Slot,
    waits::{ValueAccess, ValueAction, ValueCondition, ValueWait},
};

use super::{FINE, Next, Node, Root, WaitChain, event::event_of};
use crate::{
    Kind, phrases,
    process_view::ProcessView,
    ring::{Ring, may_loop},
    step::Detail,
    wait_step::{AwaitedWord, LastWrite, WaitStep},
};

fn is_met_by(wait: &ValueWait, word: u64) -> bool {
    let masked = word & wait.mask;
    match wait.condition {
        ValueCondition::AtLeast => masked >= wait.value,
        ValueCondition::Equal => masked == wait.value,
        ValueCondition::NotEqual => masked != wait.value,
        ValueCondition::And => masked & wait.value != 0,
        ValueCondition::Nor => !(word | wait.value) & wait.mask != 0,
    }
}

/// Whether the word has come nearer to what is needed, if it has changed in the window.
fn is_approaching(view: &ProcessView, wait: &ValueWait) -> Option<bool> {
    let change = wait
        .last_change
        .filter(|change| !view.is_whole_window(change.ago_ms))?;
    let distance = |word: u64| (word & wait.mask).abs_diff(wait.value);
    Some(match wait.condition {
        ValueCondition::AtLeast | ValueCondition::Equal => {
            distance(wait.holds?) < distance(change.from)
        }
        _ => true,
    })
}

/// The accesses of a process to the word of `awaited`, which is a wait of `waiter`.
fn accesses_to<'a>(
    view: &ProcessView<'a>,
    waiter: &ProcessView,
    awaited: &'a ValueAccess,
) -> impl Iterator<Item = &'a ValueAccess> + use<'a> {
    let is_own = view.process.pid == waiter.process.pid;
    let accesses = view.process.waits.value_accesses.iter();
    accesses.filter(move |access| match is_own {
        true => access.address == awaited.address,
        false => access.place.is_some() && access.place == awaited.place,
    })
}

impl<'a> WaitChain<'a> {
    /// Goes on from the first of the packets that is an unsatisfied wait, if there is one. Any of them may be running.
    pub(super) fn past_value_wait(&mut self, ring: &Ring, packets: &[&Slot]) -> Option<Next> {
        let view = self.view;
        let (slot, access, wait) = packets.iter().find_map(|slot| {
            let mut accesses = view.process.waits.value_accesses.iter();
            accesses.find_map(|access| match access.action {
                ValueAction::Wait(wait)
                    if access.queue == ring.queue.address
                        && access.index == slot.index
                        && wait.holds.is_none_or(|word| !is_met_by(&wait, word)) =>
                {
                    Some((slot, access, wait))
                }
                _ => None,
            })
        })?;
        let rivals: Vec<_> = packets
            .iter()
            .filter(|other| other.index != slot.index && may_loop(view.process, other))
            .collect();
        if wait.value == 0
            && let Some(event) = event_of(view, access)
        {
            return Some(self.go_to_event(event.address));
        }
        // Nothing says that a word which cannot be read is what holds the queue up.
        if wait.holds.is_none() && !rivals.is_empty() && packets[0].index != slot.index {
            return None;
        }
        if is_approaching(view, &wait) == Some(true) {
            return Some(FINE);
        }
        let word = AwaitedWord {
            address: access.address,
            wait,
        };
        let mut details = Vec::new();
        for rival in &rivals {
            details.push(Detail::OtherCandidate {
                index: rival.index,
                name: view.name(rival),
            });
        }
        let is_head = ring
            .pending
            .first()
            .is_some_and(|it| it.index == slot.index);
        details.extend(phrases::behind(view, ring, is_head.into()));
        let index = slot.index;
        self.tell(WaitStep::AwaitsValue { index, word }, details);
        self.awaited_word = Some(word);

        if let Some(next) = self.go_to_queued_write(access, word) {
            return Some(next);
        }
        let mut root = self.unsatisfied(word);
        if let Some((position, given)) = self.kernel_given(access) {
            let other = &view.rings[position];
            self.is_uncertain = true;
            self.say(WaitStep::GivenTo {
                index: given.index,
                name: view.name(given),
                queue: phrases::queue(other),
            });
            let is_busy = !other.pending.is_empty() || !view.is_whole_window(other.queue.still_ms);
            if is_busy && is_approaching(view, &wait).is_none() {
                return Some(Next::Node(Node::Queue(position)));
            }
            root.kernels.push(view.full_name(given).to_owned());
        } else {
            self.say(WaitStep::NoWriter(self.last_write(access)));
        }
        root.kernels
            .extend(rivals.iter().map(|rival| view.full_name(rival).to_owned()));
        let may_be_kernel = !root.kernels.is_empty();
        Some(root.or(Kind::KernelNotFinishing, may_be_kernel).into())
    }

    /// The root of a chain whose queues, from a position on, wait for one another through a word.
    pub(super) fn write_behind_wait(&mut self, word: AwaitedWord, position: usize) -> Root {
        let mut root = self.unsatisfied(word);
        root.what.push_str("; its write is queued behind a wait");
        root.next_steps = vec![
            "Queue the write before the wait. Streams share hardware queues, of which `GPU_MAX_HW_QUEUES` gives more."
                .into(),
        ];
        // Every chain into the cycle then ends in one place, wherever it entered.
        let least = self.nodes[position..].iter().min().copied();
        self.nodes.extend(least);
        root
    }

    fn unsatisfied(&self, word: AwaitedWord) -> Root {
        let AwaitedWord { address, wait } = word;
        let has_passed = wait.condition == ValueCondition::Equal
            && wait.holds.is_some_and(|it| it & wait.mask > wait.value);
        let step = if has_passed {
            "The word has gone past the value. Wait with `hipStreamWaitValueGte`, or write the next value only after the \
             wait has ended."
                .into()
        } else {
            format!(
                "Find the thread, kernel or process that should write the word at {address:#x}."
            )
        };
        let what = format!("a stream waits for {word}");
        Root {
            next_steps: vec![step],
            ..Root::new(Kind::StreamWaitUnsatisfied, what, self.subjects())
        }
    }

    /// Goes to a write that would satisfy the wait, in this process or in one that shares the word.
    fn go_to_queued_write(&mut self, awaited: &'a ValueAccess, word: AwaitedWord) -> Option<Next> {
        let own = self.view.process.pid;
        let sharers = self.view.dump.processes.iter().map(|process| process.pid);
        let sharers = sharers.filter(|&pid| pid != own && awaited.place.is_some());
        for pid in std::iter::once(own).chain(sharers) {
            let Some(other) = self.neighbour(pid, None) else {
                continue;
            };
            let mut writes = accesses_to(&other.view, self.view, awaited).filter(|access| {
                matches!(access.action, ValueAction::Write { value } if is_met_by(&word.wait, value))
            });
            let Some((position, index)) =
                writes.find_map(|write| Some((other.view.ring_awaiting(write)?, write.index)))
            else {
                continue;
            };
            self.say(WaitStep::WrittenBy {
                index,
                queue: phrases::queue(&other.view.rings[position]),
                pid: (pid != own).then_some(pid),
            });
            if pid == own {
                return Some(Next::Node(Node::Queue(position)));
            }
            let lead = format!("a stream waits for a value from pid {pid}, where ");
            return Some(self.go_to_process(&other, Node::Queue(position), &lead));
        }
        None
    }

    /// A kernel of another queue that is given the word's address, and is not known to have ended.
    fn kernel_given(&self, awaited: &'a ValueAccess) -> Option<(usize, &'a Slot)> {
        let view = self.view;
        let mut given = accesses_to(view, view, awaited).filter(|access| {
            access.action == ValueAction::Argument && access.queue != awaited.queue
        });
        given.find_map(|access| {
            let mut rings = view.rings.iter().enumerate();
            let (position, ring) = rings.find(|(_, ring)| ring.queue.address == access.queue)?;
            let mut slots = ring.launched.iter().copied().chain(ring.pending);
            Some((position, slots.find(|slot| slot.index == access.index)?))
        })
    }

    /// Of the writes that have been made, that whose value the word holds, or else the last of a queue.
    fn last_write(&self, awaited: &'a ValueAccess) -> Option<LastWrite> {
        let view = self.view;
        let made = accesses_to(view, view, awaited).filter(|it| view.ring_awaiting(it).is_none());
        let writes = made.filter_map(|access| {
            let ValueAction::Write { value } = access.action else {
                return None;
            };
            let mut queues = view.process.queues.iter();
            Some(LastWrite {
                index: access.index,
                queue_id: queues.find(|queue| queue.address == access.queue)?.id,
                value,
            })
        });
        let holds =
            |value| matches!(awaited.action, ValueAction::Wait(it) if it.holds == Some(value));
        writes.max_by_key(|write| holds(write.value))
    }
}
