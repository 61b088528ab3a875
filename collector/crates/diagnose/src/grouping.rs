//! Makes one finding of what several processes have in common, and shows those that are alike once.

use std::collections::BTreeSet;

use gpu_trace_model::evidence::Subject;

use crate::{
    Certainty, Finding, Kind, Link,
    causes::Cause,
    groups, phrases,
    process_view::{ProcessView, is_collective},
    ring::Ring,
    step::{Detail, Step, StepKind},
};

const MAX_THREADS_SHOWN: usize = 3;

/// Holds one process's part in a finding: those of its causes that the finding is about.
pub struct Share<'a> {
    pub view: &'a ProcessView<'a>,
    pub causes: Vec<&'a Cause>,
}

impl Share<'_> {
    pub fn kernels(&self) -> impl Iterator<Item = &str> {
        self.causes
            .iter()
            .filter_map(|cause| cause.root.kernels.first())
            .map(String::as_str)
    }

    pub fn is_in_collective(&self) -> bool {
        self.kernels().any(is_collective)
    }

    /// Whether it waits in a kernel that the other can reach only after one in which that waits, and the other way round.
    pub fn is_out_of_order_with(&self, other: &Self) -> bool {
        let cannot_reach = |share: &Self, kernel: &str, first: &Cause| {
            let view = share.view;
            let is_elsewhere = |ring: &&Ring| {
                !first
                    .root
                    .subjects
                    .contains(&Subject::Queue(ring.queue.address))
            };
            // A kernel that is the last packet of its queue may be running, and yet be the cause of nothing.
            let elsewhere = view.rings.iter().filter(is_elsewhere);
            let mut outstanding =
                elsewhere.flat_map(|ring| ring.launched.iter().copied().chain(ring.pending));
            first
                .root
                .kernels
                .first()
                .is_some_and(|name| name != kernel)
                && outstanding.all(|slot| view.name(slot) != kernel)
        };
        let mut pairs = self
            .causes
            .iter()
            .flat_map(|mine| other.causes.iter().map(move |theirs| (mine, theirs)));
        pairs.any(|(mine, theirs)| {
            let (Some(a), Some(b)) = (mine.root.kernels.first(), theirs.root.kernels.first())
            else {
                return false;
            };
            cannot_reach(other, a, theirs) && cannot_reach(self, b, mine)
        })
    }

    fn steps(&self) -> impl Iterator<Item = &Step> {
        self.causes.iter().flat_map(|cause| &cause.steps)
    }

    fn callers(&self) -> impl Iterator<Item = &Detail> {
        self.causes.iter().flat_map(|cause| cause.callers())
    }

    /// The chain of each cause. If none names a thread, the main thread is added, to show where the program is.
    fn chains(&self) -> impl Iterator<Item = Vec<Step>> {
        let has_thread = self.steps().any(Step::is_about_thread);
        let main = self
            .view
            .thread(self.view.process.pid)
            .filter(|_| !has_thread)
            .map(|main| vec![Step::thread(main)]);
        self.causes
            .iter()
            .map(|cause| cause.steps.clone())
            .chain(main)
    }

    /// Whether the chains of two processes say the same but for the numbers, so that one can be shown for both.
    fn is_like(&self, other: &Self) -> bool {
        self.steps().count() == other.steps().count()
            && self.steps().zip(other.steps()).all(|(a, b)| a.is_like(b))
            && self.callers().eq(other.callers())
    }
}

/// What a process is doing that waits for no GPU work.
pub fn host_side(view: &ProcessView) -> Vec<Vec<Step>> {
    let threads = view.program_threads().into_iter().enumerate();
    let telling = threads.filter(|(position, thread)| {
        *position == 0 || thread.state != 'S' || !thread.python.is_empty()
    });
    let threads = telling
        .take(MAX_THREADS_SHOWN)
        .map(|(_, thread)| vec![Step::thread(thread)]);
    let queues = Step::from(StepKind::AllQueues(phrases::queues(view)));
    std::iter::once(vec![queues]).chain(threads).collect()
}

/// One finding for all that have a kind of cause, the odd ones first.
pub fn merge(shares: &[Share]) -> Finding {
    let mut alike = groups(shares, Share::is_like);
    alike.sort_by_key(Vec::len);
    let in_order = || alike.iter().flatten();
    let roots = || {
        in_order()
            .flat_map(|share| &share.causes)
            .map(|cause| &cause.root)
    };
    let first = &alike[0][0].causes[0].root;
    let likeliest = roots().filter_map(|root| root.kernels.first());
    let pids: Vec<_> = in_order().map(|share| share.view.process.pid).collect();
    let summary = match distinct(likeliest.clone()).len() {
        2.. if first.kind == Kind::KernelNotFinishing => {
            format!(
                "{}: {} have not finished.",
                who(shares),
                kernel_names(shares)
            )
        }
        _ if first.kind == Kind::KernelNotFinishing || alike.len() == 1 => {
            format!("{}: {}.", who(shares), first.what)
        }
        _ => format!(
            "{}: {}; see also {}.",
            who(alike[0].iter().copied()),
            first.what,
            who(alike[1..].iter().flatten().copied())
        ),
    };
    let chain = alike.iter().flat_map(|group| {
        let views: Vec<_> = group.iter().map(|share| share.view).collect();
        links(&views, group[0].chains())
    });
    let subjects = in_order().flat_map(|share| {
        share
            .causes
            .iter()
            .flat_map(|cause| &cause.root.subjects)
            .map(|&subject| (share.view.process.pid, subject))
    });
    Finding {
        kind: first.kind,
        certainty: if first.is_proven {
            Certainty::Proven
        } else {
            Certainty::Suspected
        },
        alternatives: distinct(roots().flat_map(|root| &root.alternatives).copied()),
        suspect_pids: pids.clone(),
        pids,
        kernels: distinct(
            likeliest
                .chain(roots().flat_map(|root| &root.kernels))
                .cloned(),
        ),
        summary,
        chain: chain.collect(),
        next_steps: Vec::new(),
        subjects: subjects.collect(),
        is_consequence: false,
    }
}

/// The heading of some processes that are alike, and the chains of the first.
pub fn links(alike: &[&ProcessView], chains: impl IntoIterator<Item = Vec<Step>>) -> Vec<Link> {
    let pid = alike[0].process.pid;
    let identity = phrases::identity(alike[0]);
    let text = if alike.len() == 1 {
        identity
    } else {
        format!("{} are alike; shown is {identity}", phrases::who(alike))
    };
    let steps = chains
        .into_iter()
        .flat_map(|chain| chain.into_iter().zip(1..));
    let steps = steps.map(|(step, depth)| Link {
        pid,
        depth,
        text: step.to_string(),
        details: step.details.iter().map(ToString::to_string).collect(),
        step: Some(step.kind),
    });
    std::iter::once(Link {
        pid,
        depth: 0,
        text,
        details: Vec::new(),
        step: None,
    })
    .chain(steps)
    .collect()
}

pub fn who<'a>(shares: impl IntoIterator<Item = &'a Share<'a>>) -> String {
    phrases::who(
        &shares
            .into_iter()
            .map(|share| share.view)
            .collect::<Vec<_>>(),
    )
}

pub fn kernel_names<'a>(shares: impl IntoIterator<Item = &'a Share<'a>>) -> String {
    distinct(shares.into_iter().flat_map(|share| share.kernels())).join(" and ")
}

pub fn distinct<T: Clone + Ord>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut seen = BTreeSet::new();
    items.filter(|item| seen.insert(item.clone())).collect()
}
