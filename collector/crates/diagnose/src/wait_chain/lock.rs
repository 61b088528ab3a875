//! From a lock to its owner, who may be in another process, stopped, or gone.

use gpu_trace_model::{evidence::Thread, waits::Owner};

use super::{HOST, Next, Node, Root, WaitChain};
use crate::{
    Kind, stacks,
    step::ThreadLink,
    wait_step::{Absence, WaitStep},
};

impl WaitChain<'_> {
    pub(super) fn past_lock(&mut self, waiter: &Thread, address: u64, owner: Option<u32>) -> Next {
        let pid = self.view.process.pid;
        let Some(tid) = owner else {
            // A thread that is exiting gets a finding of its own.
            if stacks::is_exiting(waiter) {
                return HOST;
            }
            let ended = Absence::Ended {
                id: None,
                pid: None,
                may_be_hidden: false,
            };
            let mut root = self.owner_gone(waiter, address, ended);
            root.suspects = None;
            root.next_steps = vec![if self.view.process.forked {
                "A fork keeps every lock and only one thread. Start the child with exec, or with Python's `spawn`.".into()
            } else {
                "Find the thread that ended, or the fork that was made, while the lock was held."
                    .into()
            }];
            return root.into();
        };
        if let Some(owner) = self.view.thread(tid)
            && is_stopped(owner)
            && self.view.is_asleep(owner)
        {
            let by = "a debugger".into();
            let stopped = Absence::Stopped { pid, by };
            return self.owner_gone(waiter, address, stopped).into();
        }
        self.lock = self.lock.or(Some((waiter.tid, tid)));
        self.go_to_thread(ThreadLink::Lock { address }, tid)
    }

    pub(super) fn past_shared_lock(&mut self, waiter: &Thread, address: u64, owner: Owner) -> Next {
        let living = match owner {
            Owner::Thread { pid, tid } => self
                .neighbour(pid, Some(tid))
                .and_then(|other| Some((other.view.thread(tid)?, other))),
            Owner::Ended { .. } => {
                let mut root = self.owner_gone(waiter, address, Absence::of(owner));
                root.next_steps.push(
                    "Restart all that use the lock, and remove its file if one is left in `/dev/shm`. A robust mutex would \
                     survive this."
                        .into(),
                );
                return root.into();
            }
            Owner::Unknown { .. } => None,
        };
        let Some((thread, other)) = living else {
            let owner = Absence::of(owner);
            self.say(WaitStep::LockOfAbsent { address, owner });
            return HOST;
        };
        let pid = other.view.process.pid;
        let stopped = other.view.process.stopped.clone();
        if let Some(by) = stopped.or_else(|| is_stopped(thread).then(|| "a debugger".into())) {
            let root = self.owner_gone(waiter, address, Absence::Stopped { pid, by });
            if let Some(step) = self.steps.last_mut() {
                step.details = stacks::brief(thread);
            }
            return root.into();
        }
        self.lock = self.lock.or(Some((waiter.tid, thread.tid)));
        let step = WaitStep::LockOfProcess {
            address,
            pid,
            owner: stacks::headline(thread),
        };
        self.tell(step, stacks::brief(thread));
        let next = self.go_to_process(&other, Node::Thread(thread.tid), &format!("in pid {pid}, "));
        self.nodes.push(Node::Lock(address));
        next
    }

    fn owner_gone(&mut self, waiter: &Thread, address: u64, owner: Absence) -> Root {
        let what = format!("thread {} waits for a lock whose owner{owner}", waiter.tid);
        let root = Root {
            is_proven: owner.has_surely_ended() && !self.is_uncertain,
            suspects: Some(Vec::from_iter(owner.pid())),
            next_steps: owner.next_steps(self.view.process.pid),
            ..Root::new(Kind::LockOwnerGone, what, self.subjects())
        };
        self.say(WaitStep::LockOfAbsent { address, owner });
        self.nodes.push(Node::Lock(address));
        root
    }
}

fn is_stopped(thread: &Thread) -> bool {
    matches!(thread.state, 'T' | 't')
}
