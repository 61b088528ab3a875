//! From a kernel that has called the host to the thread that should serve it.

use gpu_trace_model::{
    evidence::{Layer, Slot, Thread, Wait},
    waits::{HostService, Sink},
};
use gpu_trace_text::short_kernel;

use super::{Next, Node, Root, WaitChain};
use crate::{
    Kind, phrases,
    process_view::ProcessView,
    ring::Ring,
    stacks,
    step::ThreadLink,
    wait_step::{self, Absence, WaitStep},
};

/// Describes a kernel's call that a chain has passed through.
#[derive(Clone)]
pub struct Hostcall {
    kernel: String,
    service: HostService,
    server: u32,
}

/// The thread that HIP has started to serve calls, if it has slept in the middle of one. Between calls it waits for a
/// signal, and HIP's other threads wait for a condition or a semaphore.
fn blocked_server<'a>(view: &ProcessView<'a>) -> Option<&'a Thread> {
    let is_idle = |thread: &Thread| {
        stacks::system_frames(thread)
            .any(|name| name.contains("pthread_cond_") || name.contains("sem_"))
    };
    let threads = view.process.threads.iter().filter(|thread| {
        view.runtime_of(thread) == Some(Layer::Hip)
            && view.is_asleep(thread)
            && !matches!(thread.wait, Some(Wait::Signal { .. }))
    });
    threads.min_by_key(|thread| (thread.wait.is_none(), is_idle(thread)))
}

impl WaitChain<'_> {
    /// Goes on from the first of the packets that has called the host, if the host is not serving it.
    pub(super) fn past_hostcall(&mut self, ring: &Ring, packets: &[&Slot]) -> Option<Next> {
        let view = self.view;
        let (slot, calls) = packets.iter().find_map(|slot| {
            let mut all = view.process.waits.hostcalls.iter();
            let calls = all.find(|it| it.queue == ring.queue.address && it.index == slot.index)?;
            Some((slot, calls))
        })?;
        let server = blocked_server(view)?;
        let step = WaitStep::AwaitsHost {
            index: slot.index,
            name: view.name(slot),
            unanswered: calls.unanswered,
            service: calls.service,
        };
        let is_head = ring
            .pending
            .first()
            .is_some_and(|it| it.index == slot.index);
        self.tell(step, phrases::behind(view, ring, is_head.into()));
        self.hostcall.get_or_insert(Hostcall {
            kernel: view.full_name(slot).to_owned(),
            service: calls.service,
            server: server.tid,
        });
        Some(self.go_to_thread(ThreadLink::ServesHostcall, server.tid))
    }

    /// The root of a chain that has passed through a call, and has then come round or ended at a thread.
    pub(super) fn blocked_hostcall(&mut self, call: Hostcall, is_cycle: bool) -> Root {
        let view = self.view;
        let state = match view.thread(call.server) {
            _ if is_cycle => "needs a lock that is held across a wait for the GPU".into(),
            Some(server) => match stacks::system_frames(server).next() {
                Some(function) => format!("is blocked in {function}"),
                None => "is blocked".into(),
            },
            None => String::new(),
        };
        let what = format!(
            "{} waits for the host to serve a {}, and thread {}, which does that, {state}",
            short_kernel(&call.kernel),
            wait_step::service(call.service),
            call.server
        );
        let mut root = Root {
            is_proven: is_cycle && !self.is_uncertain,
            kernels: vec![call.kernel],
            ..Root::new(Kind::HostcallBlocked, what, self.subjects())
        };
        let last = match self.nodes.last() {
            Some(&Node::Thread(tid)) => view.thread(tid),
            _ => None,
        };
        match last.and_then(|thread| thread.wait) {
            _ if is_cycle => root.next_steps.push(
                "Release that lock, which is usually stdout's, before waiting for the GPU.".into(),
            ),
            Some(Wait::Write { descriptor, sink }) => {
                if let Some(Sink::Pipe { reader: Some(pid) }) = sink
                    && let Some(reader) = self.neighbour(pid, None)
                    && let Some(by) = reader.view.process.stopped.clone()
                {
                    root.suspects = Some(vec![pid]);
                    root.next_steps = Absence::Stopped { pid, by }.next_steps(view.process.pid);
                }
                root.next_steps.push(format!(
                    "Have what descriptor {descriptor} leads to take the output, or send it to a file: \
                     `ls -l /proc/{}/fd/{descriptor}` shows what that is.",
                    view.process.pid
                ));
            }
            _ => {}
        }
        // Every chain through this call then ends in one place, wherever it entered a cycle.
        self.nodes.push(Node::Thread(call.server));
        root
    }
}
