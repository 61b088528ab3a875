//! The rows that come at a high rate: launches, dispatches and calls. Findings are stored like calls.
//! Each has a row in `rocpd_event` too.

use std::{collections::HashMap, ops::Range};

use anyhow::Result;
use serde::Serialize;

use super::{
    batch::Batch,
    catalog::Catalog,
    category,
    counters::Counters,
    extdata,
    schema::{DEFAULT_STREAM_ID, NODE_ID},
    sql::{Tables, bits, span, time},
};
use crate::row::{Call, Category, Dispatch, Finding, FindingState, Launch, LaunchOutcome, ProcessId, StackId, Value};

pub struct Timeline {
    events: Batch,
    samples: Batch,
    regions: Batch,
    arguments: Batch,
    dispatches: Batch,
    counters: Counters,
    launch_category: i64,
    dispatch_category: i64,
    unfinished: HashMap<(ProcessId, StackId), Unfinished>,
}

/// The ids of rows that a later row may replace.
enum Unfinished {
    Launch { event: i64, sample: i64 },
    Call { event: i64, region: i64, arguments: Range<i64> },
}

impl Timeline {
    pub fn create(tables: Tables, catalog: &mut Catalog) -> Result<Self> {
        // AMD's `kernels` view drops a dispatch that names no marker, so each names the empty one.
        let no_marker = catalog.string(tables, "")?;
        Ok(Self {
            events: Batch::new("rocpd_event", "category_id stack_id parent_stack_id extdata", &[("correlation_id", 0)]),
            samples: Batch::new("rocpd_sample", "track_id timestamp event_id", &[]),
            regions: Batch::new("rocpd_region", "pid tid start end name_id event_id", &[("nid", NODE_ID)]),
            arguments: Batch::new("rocpd_arg", "event_id position name type value", &[]),
            dispatches: Batch::new(
                "rocpd_kernel_dispatch",
                "dispatch_id event_id pid tid start end agent_id kernel_id queue_id
                 private_segment_size group_segment_size grid_size_x grid_size_y grid_size_z
                 workgroup_size_x workgroup_size_y workgroup_size_z",
                &[("nid", NODE_ID), ("stream_id", DEFAULT_STREAM_ID), ("region_name_id", no_marker)],
            ),
            counters: Counters::default(),
            launch_category: catalog.string(tables, category::LAUNCH)?,
            dispatch_category: catalog.string(tables, category::DISPATCH)?,
            unfinished: HashMap::new(),
        })
    }

    pub fn add_launch(&mut self, tables: Tables, catalog: &mut Catalog, launch: &Launch) -> Result<()> {
        let key = (launch.thread.process, launch.stack_id);
        self.remove_unfinished(tables, key)?;
        if launch.outcome == LaunchOutcome::Withdrawn {
            return Ok(());
        }
        let track = catalog.track(tables, launch.thread, &launch.kernel_name)?;
        let extdata = extdata::Launch::from(launch);
        let event = self.add_event(tables, self.launch_category, launch.stack_id, None, &extdata)?;
        let sample = self.samples.integers([track, time(launch.time), event]).end_row(tables)?;
        if extdata.unfinished {
            self.unfinished.insert(key, Unfinished::Launch { event, sample });
        }
        Ok(())
    }

    pub fn add_dispatch(&mut self, tables: Tables, catalog: &mut Catalog, dispatch: &Dispatch) -> Result<()> {
        let Dispatch { stack_id, shape, .. } = *dispatch;
        let owner = catalog.owner(tables, dispatch.thread)?;
        let passes = dispatch.measurement.as_deref().map(Into::into);
        let extdata =
            extdata::Dispatch { packet_index: dispatch.packet_index, launched: time(dispatch.launched), passes };
        // In rocpd, a dispatch is its own parent.
        let event = self.add_event(tables, self.dispatch_category, stack_id, Some(stack_id), &extdata)?;
        if let Some(measurement) = &dispatch.measurement {
            self.counters.add(tables, event, owner.process, dispatch.gpu, measurement)?;
        }
        let (start, end) = span(dispatch.start, dispatch.end);
        self.dispatches
            .integers([bits(dispatch.id.0), event, owner.process, owner.thread, start, end])
            .integers([dispatch.gpu.0, dispatch.kernel.0, dispatch.queue.0].map(bits))
            .integers([shape.scratch_bytes, shape.lds_bytes].map(i64::from))
            .integers(shape.grid.map(i64::from))
            .integers(shape.workgroup.map(i64::from))
            .end_row(tables)?;
        Ok(())
    }

    pub fn add_call(&mut self, tables: Tables, catalog: &mut Catalog, call: &Call) -> Result<()> {
        let key = (call.thread.process, call.stack_id);
        self.remove_unfinished(tables, key)?;
        let owner = catalog.owner(tables, call.thread)?;
        let name = catalog.string(tables, call.name)?;
        let category = match call.category {
            Category::HsaCore => category::HSA_CORE,
            Category::HsaAmdExt => category::HSA_AMD_EXT,
            Category::KfdIoctl => category::KFD_IOCTL,
        };
        let category = catalog.string(tables, category)?;
        let event = self.add_event(tables, category, call.stack_id, call.parent, &extdata::Call::from(call))?;
        let (start, end) = span(call.start, call.end);
        let region = self.regions.integers([owner.process, owner.thread, start, end, name, event]).end_row(tables)?;

        let first_argument = self.arguments.next_id();
        for (position, (name, value)) in (0..).zip(&call.arguments) {
            let row = self.arguments.integers([event, position]).text(name);
            match value {
                Value::Signed(value) => row.text("int64_t").text(value),
                Value::Unsigned(value) => row.text("uint64_t").text(value),
                Value::Hex(value) => row.text("uint64_t").text(format_args!("{value:#x}")),
                Value::Text(value) => row.text("const char*").text(value),
            }
            .end_row(tables)?;
        }
        if call.unfinished {
            let arguments = first_argument..self.arguments.next_id();
            self.unfinished.insert(key, Unfinished::Call { event, region, arguments });
        }
        Ok(())
    }

    pub fn add_finding(&mut self, tables: Tables, catalog: &mut Catalog, finding: &Finding) -> Result<()> {
        let key = (finding.thread.process, finding.stack_id);
        self.remove_unfinished(tables, key)?;
        let owner = catalog.owner(tables, finding.thread)?;
        let (name, category) =
            (catalog.string(tables, &finding.diagnosis.kind)?, catalog.string(tables, category::FINDING)?);
        let event = self.add_event(tables, category, finding.stack_id, None, &extdata::Finding::from(finding))?;
        let (start, end) = span(finding.start, finding.end);
        let region = self.regions.integers([owner.process, owner.thread, start, end, name, event]).end_row(tables)?;
        if finding.state == FindingState::Open {
            self.unfinished.insert(key, Unfinished::Call { event, region, arguments: 0..0 });
        }
        Ok(())
    }

    pub fn add_event(
        &mut self,
        tables: Tables,
        category: i64,
        stack_id: StackId,
        parent: Option<StackId>,
        extdata: &impl Serialize,
    ) -> Result<i64> {
        let parent = parent.map_or(0, |parent| bits(parent.0));
        Ok(self.events.integers([category, bits(stack_id.0), parent]).json(extdata).end_row(tables)?)
    }

    fn remove_unfinished(&mut self, tables: Tables, key: (ProcessId, StackId)) -> Result<()> {
        let event = match self.unfinished.remove(&key) {
            None => return Ok(()),
            Some(Unfinished::Launch { event, sample }) => {
                self.samples.delete(tables, sample..sample + 1)?;
                event
            }
            Some(Unfinished::Call { event, region, arguments }) => {
                self.regions.delete(tables, region..region + 1)?;
                self.arguments.delete(tables, arguments)?;
                event
            }
        };
        Ok(self.events.delete(tables, event..event + 1)?)
    }

    /// What the process left unfinished stays so.
    pub fn forget(&mut self, ended: ProcessId) {
        self.unfinished.retain(|&(process, _), _| process != ended);
    }

    pub fn flush(&mut self, tables: Tables) -> Result<()> {
        self.counters.flush(tables)?;
        [&mut self.events, &mut self.samples, &mut self.regions, &mut self.arguments, &mut self.dispatches]
            .into_iter()
            .try_for_each(|batch| Ok(batch.flush(tables)?))
    }
}
