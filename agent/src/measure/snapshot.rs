//! Saves a GPU's memory and puts it back.

use crate::hsa::{
    Gpu, Signal,
    memory::{self, End, Pool},
};
use gpu_trace_common::counters::Shortfall;
use std::{fs, ops::Range};

/// Copies are quickest between addresses that are aligned alike.
const ALIGNMENT: usize = 256;
/// The runtime allocates scratch memory by itself, so this part of a GPU's memory is left free.
const SPARE_PART: usize = 16;

/// Where snapshots are kept. It serves one after another.
pub struct Store {
    end: End,
    bytes: usize,
}

pub struct Snapshot<'a> {
    gpu: Gpu,
    regions: Vec<Range<usize>>,
    store: &'a Store,
}

impl Store {
    fn new(gpu: Gpu, bytes: usize) -> Option<Self> {
        let allocate =
            |owner, pool: Pool| Some(Self { end: End { address: pool.allocate(bytes, 0, gpu)?, owner }, bytes });
        let has_room = |pool: &Pool| gpu.free_memory().is_none_or(|free| bytes + pool.bytes() / SPARE_PART <= free);
        let on_device = Pool::find(gpu, Pool::COARSE_GRAINED).filter(has_room).and_then(|pool| allocate(gpu, pool));
        on_device.or_else(|| {
            let cpu = Some(gpu.nearest_cpu()).filter(|_| bytes <= free_host_memory() / 2)?;
            allocate(cpu, Pool::find(cpu, Pool::COARSE_GRAINED).or_else(|| Pool::find(cpu, Pool::FINE_GRAINED))?)
        })
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        // SAFETY: a snapshot borrows it for as long as its copies run.
        unsafe { memory::free(self.end.address) };
    }
}

/// Asking for more would not fail, but bring the out-of-memory killer.
fn free_host_memory() -> usize {
    let number = |text: &str| text.split_whitespace().next()?.parse::<usize>().ok();
    let (machine, groups) = (fs::read_to_string("/proc/meminfo"), fs::read_to_string("/proc/self/cgroup"));
    let available = machine.ok().and_then(|text| number(text.split_once("MemAvailable:")?.1)).unwrap_or(0) * 1024;
    let groups = groups.unwrap_or_default();
    let group = std::path::Path::new(groups.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or("/"));
    let left = group.ancestors().filter_map(|group| {
        let read = |name| number(&fs::read_to_string(format!("/sys/fs/cgroup{}/{name}", group.display())).ok()?);
        Some(read("memory.max")?.saturating_sub(read("memory.current")?))
    });
    left.fold(available, usize::min)
}

impl<'a> Snapshot<'a> {
    /// Finds room for one. The regions must stay allocated, and the GPU closed, for as long as it lives.
    pub fn prepare(gpu: Gpu, regions: Vec<Range<usize>>, store: &'a mut Option<Store>) -> Result<Self, Shortfall> {
        let bytes = regions.iter().map(room_for).sum::<usize>().max(ALIGNMENT);
        if store.as_ref().is_none_or(|store| store.bytes < bytes) {
            *store = None;
            *store = Store::new(gpu, bytes);
        }
        Ok(Self { gpu, regions, store: store.as_ref().ok_or(Shortfall::NoRoom)? })
    }

    /// How many bytes it has on the device, and on the host.
    pub fn size(&self) -> [u64; 2] {
        let bytes = self.regions.iter().map(|region| region.len() as u64).sum();
        if self.store.end.owner == self.gpu { [bytes, 0] } else { [0, bytes] }
    }

    /// `done` reaches 0 when the copies that were started have ended. Returns whether all were.
    pub fn save(&self, done: Signal) -> bool {
        self.copy(done, |live, saved| (saved, live))
    }

    pub fn restore(&self, done: Signal) -> bool {
        self.copy(done, |live, saved| (live, saved))
    }

    fn copy(&self, done: Signal, to_and_from: impl Fn(End, End) -> (End, End)) -> bool {
        done.set(self.regions.len() as i64);
        let (mut saved, mut is_whole) = (self.store.end, true);
        for region in &self.regions {
            let (to, from) = to_and_from(End { address: region.start, owner: self.gpu }, saved);
            // SAFETY: the store has room for every region, and see `prepare`.
            if !unsafe { memory::start_copy(to, from, region.len(), done) } {
                done.decrement();
                is_whole = false;
            }
            saved.address += room_for(region);
        }
        is_whole
    }
}

fn room_for(region: &Range<usize>) -> usize {
    region.len().next_multiple_of(ALIGNMENT)
}
