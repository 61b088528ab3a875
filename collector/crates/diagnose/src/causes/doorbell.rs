//! Finds a doorbell that went past the last packet of its queue.

use gpu_trace_model::evidence::{OverAdvance, Subject};

use super::Cause;
use crate::{
    Kind, phrases,
    process_view::ProcessView,
    step::{Detail, Overshoot, Step, StepKind},
    wait_chain::Root,
};

/// A doorbell that went too far. One that only our agent knows of has done no harm, unless something is stuck.
pub fn over_advance(view: &ProcessView, has_stall: bool) -> Option<Cause> {
    let kept_back = || {
        let queue = view
            .process
            .queues
            .iter()
            .find(|it| it.published.is_some() && it.announced > Some(it.write_index))?;
        let doorbell = queue.announced? - 1;
        let write_index = queue.write_index;
        Some(OverAdvance {
            queue: queue.address,
            doorbell,
            write_index,
            ..OverAdvance::default()
        })
        .filter(|_| has_stall)
    };
    let Some(seen) = view.process.over_advance.clone().or_else(kept_back) else {
        let ring = view
            .rings
            .iter()
            .find(|ring| ring.is_overrun() && view.is_whole_window(ring.queue.still_ms))?;
        let what = format!(
            "the device has gone past the last packet of {}",
            phrases::queue(ring)
        );
        let root = Root::new(
            Kind::DoorbellOverAdvance,
            what,
            [Subject::Queue(ring.queue.address)],
        );
        let steps = vec![StepKind::ReadPastWrite(phrases::queue(ring)).into()];
        return Some(Cause::new(
            Root {
                is_proven: true,
                ..root
            },
            steps,
        ));
    };
    let ring = view
        .rings
        .iter()
        .find(|ring| ring.queue.address == seen.queue);
    let overshoot = Overshoot {
        tid: seen.tid,
        queue_id: ring.map(|ring| ring.queue.id),
        queue_address: seen.queue,
        doorbell: seen.doorbell,
        write_index: seen.write_index,
    };
    let what = overshoot.to_string();
    let frames = seen.frames.into_iter().map(Detail::Frame).collect();
    let mut steps = vec![Step::new(StepKind::RangTooFar(overshoot), frames)];
    if let Some(ring) = ring {
        steps.push(StepKind::QueueNow(phrases::queue(ring)).into());
    }
    Some(Cause::new(
        Root {
            is_proven: true,
            ..Root::new(
                Kind::DoorbellOverAdvance,
                what,
                [Subject::Queue(seen.queue)],
            )
        },
        steps,
    ))
}
