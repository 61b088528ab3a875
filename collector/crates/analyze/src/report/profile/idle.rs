//! Divides a gap between two kernels by what the second one waited for.
//!
//! Until it is launched, a kernel waits for its thread, so that part goes to what the thread was doing. From then on it
//! waits for the device, whatever the host does: for a copy, another GPU, a callback, or a replay of ours. A recording holds
//! no dependencies, so a copy or a kernel counts as one only if the wait ends right after it.

use super::{
    host::{Host, Kind, Process, Span, Thread},
    model::Reason,
};
use crate::{spill::Text, timeline::Run};

/// A host that launches as fast as it can leaves gaps below this, and an idle GPU starts a kernel sooner.
const LAUNCH_NS: u64 = 200_000;
/// What a thread does later than this after a sync is work of its own.
const AFTER_SYNC_NS: u64 = 1_000_000;
/// A thread that waits for longer than this, after its GPU has run dry, waits for something else.
const WAKE_UP_NS: u64 = 20_000_000;
/// A shorter wait is the usual delay, even if something happens to end in it.
const NOTICEABLE_NS: u64 = 20_000;
/// A wait for a kernel can seem to end this much before it, as the GPU has a clock of its own.
const CLOCK_ERROR_NS: u64 = 2000;

/// Describes a time in which a GPU ran no kernel.
pub struct Gap<'a> {
    pub start: u64,
    /// The gap ends when this starts.
    pub next: &'a Run,
    /// The next kernel is the first from its code object.
    pub needs_new_code: bool,
    /// The kernel before the gap was run for counters.
    pub follows_replay: bool,
}

/// Describes a part of a gap that has one reason.
#[derive(Clone, Copy)]
pub struct Piece {
    pub from: u64,
    pub to: u64,
    pub reason: Reason,
    /// The call, range or copy, if one is known.
    pub label: Text,
    /// The number of the sync's site, if the reason is a sync. 0 is none.
    pub site: u64,
}

/// Makes the pieces of one gap, from its start on.
struct Divider<'a> {
    gap: &'a Gap<'a>,
    thread: &'a Thread,
    process: &'a Process,
    pieces: &'a mut Vec<Piece>,
    /// The end of the last piece.
    time: u64,
    /// The site of the thread's last wait so far.
    sync_site: u64,
}

/// Replaces `pieces` with some that cover the gap exactly.
pub fn divide(gap: &Gap, host: &Host, pieces: &mut Vec<Piece>) {
    pieces.clear();
    let mut divider = Divider {
        gap,
        thread: &host.threads[gap.next.thread as usize],
        process: &host.processes[gap.next.process as usize],
        pieces,
        time: gap.start,
        sync_site: 0,
    };
    match gap.next.launched() {
        Some(launched) => {
            divider.before_launch(launched);
            divider.after_launch(launched);
        }
        None => divider.without_launch(),
    }
}

impl Divider<'_> {
    /// Gives the time up to `to` a reason, as far as it has none yet.
    fn put(&mut self, to: u64, reason: Reason, label: Text) {
        let to = to.min(self.gap.next.start);
        if to <= self.time {
            return;
        }
        let site = match reason {
            Reason::AfterSync => self.sync_site,
            _ => 0,
        };
        match self.pieces.last_mut() {
            Some(last)
                if (last.reason, last.label.hash, last.site) == (reason, label.hash, site) =>
            {
                last.to = to
            }
            _ => self.pieces.push(Piece {
                from: self.time,
                to,
                reason,
                label,
                site,
            }),
        }
        self.time = to;
    }

    fn before_launch(&mut self, launched: u64) {
        if launched <= self.time {
            return;
        }
        let loading = self.loading_since(launched);
        let until = loading.unwrap_or(launched);
        let mut last_wait = None;
        for wait in &self.thread.waits {
            if wait.overlap(self.time, until) > 0 {
                self.working(wait.start, last_wait);
                self.sync_site = wait.site;
                last_wait = self.waiting(wait, wait.end.min(until));
            } else if last_wait.is_none()
                && wait.overlap(self.time.saturating_sub(CLOCK_ERROR_NS), until) > 0
            {
                self.sync_site = wait.site;
                last_wait = Some(label_of(self.thread.call_during(wait.start, wait.end)));
            }
        }
        self.working(until, last_wait);
        self.put(launched, Reason::CodeLoading, Text::default());
    }

    /// Code is loaded at its first launch, and often compiled just before. Calls and ranges can show that the time went
    /// to something else.
    fn loading_since(&self, launched: u64) -> Option<u64> {
        if !self.gap.needs_new_code || launched - self.time <= LAUNCH_NS {
            return None;
        }
        let range = self.thread.range_during(self.time, launched);
        if let Some(range) = range.filter(|range| range.end < launched) {
            return Some(range.end);
        }
        let has_loaded = self.process.last_load_end > self.time;
        match self.thread.call_during(launched - 1, launched) {
            Some(launch) if !has_loaded => Some(launch.start),
            _ => Some(self.last_wait_for_kernel(launched)),
        }
    }

    /// The end of the wait in which the thread saw the GPU run dry, or else the gap's start.
    fn last_wait_for_kernel(&self, launched: u64) -> u64 {
        let mut waits = self.thread.waits.iter();
        let wait = waits.find(|wait| wait.start <= self.time && wait.end > self.time);
        wait.map_or(self.time, |wait| wait.end.min(launched))
    }

    /// The thread runs until `to`. `last_wait` has the label of the wait that it has just left.
    fn working(&mut self, to: u64, last_wait: Option<Text>) {
        if to <= self.time {
            return;
        }
        match last_wait {
            Some(label) => self.put(to.min(self.time + AFTER_SYNC_NS), Reason::AfterSync, label),
            None if to - self.time <= LAUNCH_NS => {
                self.put(to, Reason::LaunchBound, Text::default())
            }
            None => {}
        }
        if to > self.time {
            let doing = self.doing(to);
            let is_loading = doing.is_some_and(|span| span.kind() == Kind::LoadCall);
            let reason = if is_loading {
                Reason::CodeLoading
            } else {
                Reason::Host
            };
            self.put(to, reason, label_of(doing));
        }
    }

    /// The thread waits until `to`. Returns the label of the call that it waits in, if that is a sync.
    fn waiting(&mut self, wait: &Span, to: u64) -> Option<Text> {
        let began_idle = wait.start > self.gap.start;
        let call = self.thread.call_during(self.time, to);
        let label = label_of(call.or_else(|| self.thread.range_during(self.time, to)));
        if self.gap.follows_replay && !began_idle {
            self.put(to, Reason::Tracer, Text::default());
        } else if let Some((end, reason, label)) = self.dependency(to, false) {
            self.put(end, reason, label);
        } else if let Some(callback) = self.callback(wait.start, to) {
            self.put(to, Reason::Callback, callback);
        } else if wait.kind() == Kind::CopyCall && to - self.time > LAUNCH_NS && began_idle {
            self.put(to, Reason::Copy, label);
        } else if began_idle
            && call.is_some_and(|call| matches!(call.kind(), Kind::Call | Kind::LoadCall))
        {
            // The runtime waits for work of its own, as when it allocates.
            self.working(to, None);
            return None;
        }
        self.put(to.min(self.time + WAKE_UP_NS), Reason::AfterSync, label);
        self.put(to, Reason::UnexplainedWait, label);
        Some(label)
    }

    fn after_launch(&mut self, launched: u64) {
        let start = self.gap.next.start;
        let none = Text::default();
        if self.gap.next.passes > 0 || self.gap.follows_replay {
            self.put(start, Reason::Tracer, none);
        } else if let Some((_, reason, label)) = self.dependency(start, true) {
            self.put(start, reason, label);
        } else if let Some(callback) = self.callback(launched, start) {
            self.put(start, Reason::Callback, callback);
        } else if let Some(&last) = self.pieces.last() {
            // rocprofv3 knows only when the call began, and the kernel is published towards its end.
            if start - self.time > LAUNCH_NS
                && let Some(call) = self.thread.call_during(self.time, start)
                && call.start == self.time
            {
                let is_loading = self.gap.needs_new_code;
                let reason = if is_loading {
                    Reason::CodeLoading
                } else {
                    Reason::Host
                };
                self.put(call.end, reason, call.label);
            }
            match last.reason {
                Reason::AfterSync => self.put(self.time + LAUNCH_NS, last.reason, last.label),
                _ => self.put(self.time + LAUNCH_NS, Reason::LaunchBound, none),
            }
        } else if start - self.time <= LAUNCH_NS {
            self.put(start, Reason::Queued, none);
        }
        self.put(start, Reason::Held, none);
    }

    /// Without the time of the launch, a copy explains only its own time, and the host nothing.
    fn without_launch(&mut self) {
        let start = self.gap.next.start;
        if let Some(&copy) = self
            .last_copy(start, true)
            .filter(|it| self.is_just_before(it.end, start))
        {
            self.put(copy.start, Reason::NoLaunchTime, Text::default());
            self.put(start, Reason::Copy, copy.label);
        } else if self.gap.needs_new_code && start - self.time > AFTER_SYNC_NS {
            self.put(start, Reason::CodeLoading, Text::default());
        }
        self.put(start, Reason::NoLaunchTime, Text::default());
    }

    fn doing(&self, to: u64) -> Option<Span> {
        let call = self.thread.call_during(self.time, to);
        call.or_else(|| self.thread.range_during(self.time, to))
    }

    /// The copy or the other GPU's kernel that ended last before `to`, if a wait until then was for it.
    fn dependency(&self, to: u64, counts_small_copies: bool) -> Option<(u64, Reason, Text)> {
        if to - self.time <= NOTICEABLE_NS {
            return None;
        }
        let copy = self.last_copy(to, counts_small_copies);
        let copy = copy.map(|copy| (copy.end, Reason::Copy, copy.label));
        let others = self.process.kernel_ends.iter();
        let ends = others
            .filter(|(gpu, _)| *gpu != self.gap.next.gpu)
            .flat_map(|(_, ends)| ends);
        let kernel = ends
            .filter(|&&end| end > self.time + NOTICEABLE_NS && end <= to)
            .max();
        let kernel = kernel.map(|&end| (end, Reason::OtherGpu, Text::default()));
        let last = copy.into_iter().chain(kernel).max_by_key(|&(end, ..)| end);
        last.filter(|&(end, ..)| self.is_just_before(end, to))
    }

    /// The label of a callback that was queued before a launch or a wait, if that is held up until `to`.
    fn callback(&self, queued: u64, to: u64) -> Option<Text> {
        if to - self.time <= LAUNCH_NS {
            return None;
        }
        Some(self.thread.callback_before(queued, self.time)?.label)
    }

    /// A copy engine has a clock of its own, so its end may seem a little late.
    fn last_copy(&self, to: u64, counts_small_copies: bool) -> Option<&Span> {
        let copies = self.process.copies.iter().filter(|copy| {
            (counts_small_copies || copy.kind() == Kind::Copy)
                && copy.end > self.time
                && copy.end <= to + NOTICEABLE_NS
        });
        copies.max_by_key(|copy| copy.end)
    }

    fn is_just_before(&self, end: u64, to: u64) -> bool {
        to.saturating_sub(end) <= LAUNCH_NS.max((to - self.time) / 4)
    }
}

fn label_of(span: Option<Span>) -> Text {
    span.map(|span| span.label).unwrap_or_default()
}
