//! Whatever a process writes into its ring, through the merge and into the live table.
#![no_main]

use std::sync::{Arc, LazyLock};

use gpu_trace_analyze::report::Summary;
use gpu_trace_capture::{
    event::{Event, Events, Source},
    merge::Merge,
};
use gpu_trace_common::record::Kind;
use gpu_trace_counters::{Group, Library, Name, Plan, Request};
use gpu_trace_model::row::{Ending, ProcessInfo};
use gpu_trace_text::Layout;

const PID: u32 = 7;

static PLAN: LazyLock<Arc<Plan>> = LazyLock::new(|| {
    let group = Group {
        names: Name::all_in("SQ_WAVES L2CacheHit FETCH_SIZE WRITE_SIZE", "--pmc"),
        ..Group::default()
    };
    Plan::new(
        &Request {
            groups: vec![group],
        },
        &Library::default(),
        &["gfx90a".into()],
    )
    .unwrap()
    .into()
});

// Each record is a kind, a length in units of 4 bytes, and its bytes. An unknown kind is the passing of a second.
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut events = Events::default();
    let mut rest = bytes;
    let mut time = 0;
    events.push(Event::Counting(PLAN.clone()));
    events.push(Event::TracingHip);
    events.push(Event::Started {
        info: ProcessInfo {
            pid: PID,
            ..Default::default()
        },
        gpus: Vec::new(),
    });
    events.push(Event::Linked { pid: PID });
    while let [kind, length, tail @ ..] = rest {
        let body;
        (body, rest) = tail.split_at(tail.len().min(4 * usize::from(length % 64)));
        if let Some(kind) = Kind::from_byte(kind % 64) {
            events.record_bytes(Source::Agent, PID, kind, body);
        } else {
            time += 1_000_000_000;
            events.push(Event::Tick(time));
        }
    }
    events.push(Event::Ended {
        pid: PID,
        time,
        ending: Ending::Gone,
    });

    let mut merge = Merge::new(true, 0);
    let mut summary = Summary::default();
    for event in events.take() {
        for row in merge.add(event) {
            summary.add(&row);
        }
    }
    summary.render(Layout {
        width: 80,
        max_rows: None,
    });
});
