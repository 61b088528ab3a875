//! Pairs the driver's events into page faults, migrations and evictions, with rocprofv3's names.

use gpu_trace_common::timeline::{DriverEvent, SmiEventKind};
use gpu_trace_model::row::{Call, Category, Row, StackId, Thread, Value};
use gpu_trace_process::outside::topology::Gpu;
use rustc_hash::FxHashMap;
use zerocopy::try_transmute;

use super::open_calls::OpenCalls;
use crate::merge::output::MergeOutput;

macro_rules! names {
    ($prefix:literal: $($name:literal)*) => { &[$(concat!("ROCPROFILER_KFD_", $prefix, $name)),*] };
}

// In the order of the driver's triggers, with one more for those that are new.
const MIGRATIONS: &[&str] =
    names!("PAGE_MIGRATE_": "PREFETCH" "PAGEFAULT_GPU" "PAGEFAULT_CPU" "TTM_EVICTION" "NONE");
const EVICTIONS: &[&str] = names!("QUEUE_":
    "EVICT_SVM" "EVICT_USERPTR" "EVICT_TTM" "EVICT_SUSPEND" "EVICT_CRIU_CHECKPOINT" "EVICT_CRIU_RESTORE" "NONE");
const UNMAPS: &[&str] =
    names!("EVENT_UNMAP_FROM_GPU_": "MMU_NOTIFY" "MMU_NOTIFY_MIGRATE" "UNMAP_FROM_CPU" "NONE");
/// For a read and for a write: until it is known how it was resolved, if by a migration, and if not.
const FAULTS: [&[&str]; 2] = [
    names!("PAGE_FAULT_READ_FAULT": "" "_MIGRATED" "_UPDATED"),
    names!("PAGE_FAULT_WRITE_FAULT": "" "_MIGRATED" "_UPDATED"),
];

/// Holds the driver's operations that have begun, by category, address and GPUs. Evictions can overlap.
#[derive(Default)]
pub struct Driver(FxHashMap<(Category, u64, [u32; 2]), Vec<StackId>>);

impl Driver {
    /// The driver does not say which thread, so all go to the main one.
    pub fn add(
        &mut self,
        event @ &DriverEvent {
            time,
            address,
            gpu_ids,
            detail,
            ..
        }: &DriverEvent,
        thread: Thread,
        gpus: &[Gpu],
        open_calls: &mut OpenCalls,
        output: &mut MergeOutput,
    ) -> Option<()> {
        let trigger = |names: &[&'static str]| names[usize::from(detail).min(names.len() - 1)];
        let is = |letter: u8| detail == u16::from(letter);
        let (category, beginning) = match try_transmute!(event.kind).ok()? {
            SmiEventKind::MigrationStart => (Category::PageMigration, Some(trigger(MIGRATIONS))),
            SmiEventKind::MigrationEnd => (Category::PageMigration, None),
            SmiEventKind::FaultStart => {
                (Category::PageFault, Some(FAULTS[usize::from(is(b'W'))][0]))
            }
            SmiEventKind::FaultEnd => (Category::PageFault, None),
            SmiEventKind::Eviction => (Category::Eviction, Some(trigger(EVICTIONS))),
            SmiEventKind::Restore if is(b'R') => (
                Category::RestorePutOff,
                Some("ROCPROFILER_KFD_EVENT_QUEUE_RESTORE_RESCHEDULED"),
            ),
            SmiEventKind::Restore => (Category::Eviction, None),
            SmiEventKind::Unmap => (Category::Unmap, Some(trigger(UNMAPS))),
        };
        let key = (category, address, gpu_ids);
        let Some(name) = beginning else {
            // One restore ends every eviction.
            for mut call in self
                .0
                .remove(&key)?
                .into_iter()
                .filter_map(|begun| open_calls.take(begun))
            {
                let resolved = FAULTS.iter().find(|names| names[0] == call.name);
                call.name = resolved.map_or(call.name, |names| names[if is(b'M') { 1 } else { 2 }]);
                if event.error != 0 {
                    call.arguments
                        .push(("result", Value::Signed(event.error.into())));
                }
                output.push(Row::Call(Call { end: time, ..call }));
            }
            return Some(());
        };
        let stack_id = StackId(output.ids.stack.take());
        let call = Call {
            arguments: arguments(category, event, gpus),
            ..Call::new(stack_id, thread, category, name, time)
        };
        if matches!(category, Category::RestorePutOff | Category::Unmap) {
            output.push(Row::Call(call));
        } else if open_calls.begin(call, output) {
            self.0.entry(key).or_default().push(stack_id);
        }
        Some(())
    }
}

fn arguments(category: Category, event: &DriverEvent, gpus: &[Gpu]) -> Vec<(&'static str, Value)> {
    let [first, second] =
        event.gpu_ids.map(
            |gpu_id| match gpus.iter().find(|gpu| gpu.gpu_id == gpu_id) {
                Some(gpu) => Value::Unsigned(gpu.info.index.into()),
                None => Value::Text(if gpu_id == 0 { "host" } else { "unknown" }),
            },
        );
    let address = ("address", Value::Hex(event.address));
    let size = ("size", Value::Unsigned(event.bytes));
    match category {
        Category::PageMigration => vec![address, size, ("from_gpu", first), ("to_gpu", second)],
        Category::Unmap => vec![address, size, ("gpu", first)],
        Category::PageFault => vec![address, ("gpu", first)],
        _ => vec![("gpu", first)],
    }
}
