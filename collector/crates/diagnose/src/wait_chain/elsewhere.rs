//! Takes a chain on into another process.
//!
//! There it is followed as a chain of its own, whose steps are then added to ours. What it ends at becomes our root
//! too, with the other process as the suspect. A trail of all that has been passed shows a cycle through several.

use std::collections::BTreeSet;

use gpu_trace_model::evidence::Process;

use super::{End, FINE, HOST, Next, Node, Root, WaitChain};
use crate::{Kind, phrases, process_view::ProcessView};

/// No chain is followed through more nodes of other processes.
const MAX_TRAIL: usize = 256;

/// A neighbour is another process of the same dump.
pub struct Neighbour<'a> {
    pub view: ProcessView<'a>,
    /// It was not inspected. One look was taken at the threads that are waited for, and none at its queues.
    pub is_glimpse: bool,
}

impl<'a> WaitChain<'a> {
    /// The evidence of a process, which must have the thread if one is named.
    pub(super) fn neighbour(&self, pid: u32, tid: Option<u32>) -> Option<Neighbour<'a>> {
        let is_it = |process: &&Process| {
            let has_thread = |tid| process.threads.iter().any(|thread| thread.tid == tid);
            process.pid == pid && tid.is_none_or(has_thread)
        };
        let view = self.view;
        let processes = &view.dump.processes;
        let inspected = processes
            .iter()
            .filter(is_it)
            .find(|process| process.unreadable.is_none());
        let mut outsiders = processes.iter().flat_map(|process| &process.outsiders);
        let process = inspected.or_else(|| outsiders.find(is_it))?;
        Some(Neighbour {
            view: ProcessView::new(view.dump, process, view.rules, view.needs_host),
            is_glimpse: inspected.is_none(),
        })
    }

    /// `lead` goes before the words of a root that is found there.
    pub(super) fn go_to_process(&mut self, other: &Neighbour, start: Node, lead: &str) -> Next {
        if self.trail.len() > MAX_TRAIL {
            return HOST;
        }
        let own = self.view.process.pid;
        let pid = other.view.process.pid;
        let mut there = WaitChain::new(&other.view);
        there.is_glimpse = other.is_glimpse;
        there.is_uncertain = self.is_uncertain;
        there.trail = self.trail.clone();
        there.trail.extend(self.nodes.iter().map(|&it| (own, it)));
        let end = there.run(start);
        self.is_uncertain = there.is_uncertain;
        self.is_in_wide_cycle = there.is_in_wide_cycle;
        if there.steps.is_empty() && there.is_in_wide_cycle {
            self.close_cycle();
        }
        self.steps.append(&mut there.steps);
        let mut root = match end {
            End::Fine => return FINE,
            End::Host if there.callback.is_none() => return HOST,
            End::Root(root) => root,
            End::Host | End::Cycle(_) if there.callback.is_some() => {
                let what = "a queue waits for a host callback".into();
                Root::new(Kind::CallbackBlocked, what, [])
            }
            End::Cycle(position) if there.nodes[position..].iter().all(Node::is_thread) => {
                let what = "threads wait for one another".into();
                Root::new(Kind::HostDeadlock, what, [])
            }
            End::Host | End::Cycle(_) => {
                let what = "a barrier waits for work that is behind it".into();
                Root::new(Kind::BarrierUnsatisfied, what, [])
            }
        };
        if !self.is_in_wide_cycle {
            root.what.insert_str(0, lead);
        }
        root.suspects.get_or_insert_with(|| vec![pid]);
        root.subjects = self.subjects();
        root.into()
    }

    /// The root of a cycle through several processes, if the chain has been at this node before it last left this one.
    pub(super) fn wide_cycle(&mut self, node: Node) -> Option<Root> {
        let here = (self.view.process.pid, node);
        let position = self.trail.iter().position(|&passed| passed == here)?;
        let cycle = &self.trail[position..];
        let pids: BTreeSet<_> = cycle.iter().map(|&(pid, _)| pid).collect();
        let who = phrases::ranges(pids.iter().copied());
        let mut root = if cycle.iter().all(|(_, node)| node.is_thread()) {
            let what = format!("pids {who} wait for one another's locks, GPU not involved");
            Root {
                is_proven: !self.is_uncertain,
                ..Root::new(Kind::HostDeadlock, what, [])
            }
        } else {
            let what = format!("pids {who} wait for one another's streams");
            let step = "Have one of them queue its record or its write before its wait.";
            Root {
                next_steps: vec![step.into()],
                ..Root::new(Kind::StreamWaitUnsatisfied, what, [])
            }
        };
        root.suspects = Some(pids.into_iter().collect());
        self.is_in_wide_cycle = true;
        self.close_cycle();
        Some(root)
    }
}
