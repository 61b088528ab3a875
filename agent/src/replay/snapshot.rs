//! Two copies, on the host, of the process's memory on one GPU: as it was before a replay, and as it was last read.

use super::{changes::Runs, gpu_gate::GpuGate};
use crate::hsa::{
    Gpu, Signal,
    memory::{self, End, Pool},
};
use gpu_trace_common::counters::Shortfall;
use std::{fs, ops::Range, slice};

/// Copies are quickest between addresses that are aligned alike.
const ALIGNMENT: usize = 256;
const WORD: usize = size_of::<u32>();
/// The job may yet need the host's free memory, so the copies take no more than this part of it. The outcomes of the
/// passes may take twice as much again.
const HOST_PART: usize = 8;

/// The pinned memory that snapshots are kept in. It serves one after another.
pub struct Store {
    end: End,
    bytes: usize,
}

/// Names one of a snapshot's two copies.
#[derive(Clone, Copy)]
pub enum Image {
    Saved,
    Latest,
}

/// Holds the regions of one GPU, and copies them to and from the host.
pub struct Snapshot<'a> {
    gpu_gate: &'a GpuGate,
    /// The addresses of each region on the device, and its offset in an image.
    regions: Vec<(Range<usize>, usize)>,
    image_bytes: usize,
    store: &'a mut Store,
    /// Counts the copies under way.
    copying: Signal,
}

impl Store {
    fn new(gpu: Gpu, bytes: usize) -> Option<Self> {
        if bytes > free_host_memory() / HOST_PART {
            return None;
        }
        let owner = gpu.nearest_cpu();
        let pool = Pool::find(owner, Pool::COARSE_GRAINED)
            .or_else(|| Pool::find(owner, Pool::FINE_GRAINED))?;
        Some(Self {
            end: End {
                address: pool.allocate(bytes, 0, gpu)?,
                owner,
            },
            bytes,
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
    let machine = fs::read_to_string("/proc/meminfo");
    let groups = fs::read_to_string("/proc/self/cgroup");
    let available = machine
        .ok()
        .and_then(|text| number(text.split_once("MemAvailable:")?.1))
        .unwrap_or(0)
        * 1024;
    let groups = groups.unwrap_or_default();
    let group = std::path::Path::new(
        groups
            .lines()
            .find_map(|line| line.strip_prefix("0::"))
            .unwrap_or("/"),
    );
    let left = group.ancestors().filter_map(|group| {
        let read = |name| {
            number(&fs::read_to_string(format!("/sys/fs/cgroup{}/{name}", group.display())).ok()?)
        };
        Some(read("memory.max")?.saturating_sub(read("memory.current")?))
    });
    left.fold(available, usize::min)
}

impl<'a> Snapshot<'a> {
    /// Saves the regions. They must stay allocated, and the GPU closed, for as long as the result lives.
    pub fn take(
        gpu_gate: &'a GpuGate,
        addresses: &[Range<usize>],
        store: &'a mut Option<Store>,
        copying: Signal,
    ) -> Result<Self, Shortfall> {
        let mut regions = Vec::new();
        let mut image_bytes = 0;
        for region in addresses {
            regions.push((region.clone(), image_bytes));
            image_bytes += region.len().next_multiple_of(ALIGNMENT);
        }
        let bytes = (2 * image_bytes).max(ALIGNMENT);
        if store.as_ref().is_none_or(|store| store.bytes < bytes) {
            // The old one goes first, to make room.
            *store = None;
            *store = Store::new(gpu_gate.gpu, bytes);
        }
        let store = store.as_mut().ok_or(Shortfall::NoRoom)?;
        let mut snapshot = Self {
            gpu_gate,
            regions,
            image_bytes,
            store,
            copying,
        };
        for region in snapshot.all() {
            // A region may end within a word, whose other bytes must be the same in both images.
            let (saved, latest) = snapshot.images(region);
            if let Some(word) = saved.last_mut() {
                *word = 0;
            }
            if let Some(word) = latest.last_mut() {
                *word = 0;
            }
        }
        snapshot.read(Image::Saved, &snapshot.all())?;
        Ok(snapshot)
    }

    pub fn all(&self) -> Vec<usize> {
        (0..self.regions.len()).collect()
    }

    pub fn bytes(&self) -> u64 {
        self.regions
            .iter()
            .map(|(addresses, _)| addresses.len() as u64)
            .sum()
    }

    /// Where a region's copy is, and how many words it has.
    fn place(&self, image: Image, region: usize) -> (usize, usize) {
        let (addresses, offset) = &self.regions[region];
        (
            self.store.end.address + image as usize * self.image_bytes + offset,
            addresses.len().div_ceil(WORD),
        )
    }

    pub fn words(&self, image: Image, region: usize) -> &[u32] {
        let (address, words) = self.place(image, region);
        // SAFETY: the store has room for both images, and copies into it run only while `self` is borrowed mutably.
        unsafe { slice::from_raw_parts(address as *const u32, words) }
    }

    /// The saved words of a region, and the latest.
    pub fn images(&mut self, region: usize) -> (&mut [u32], &mut [u32]) {
        let [saved, latest] = [Image::Saved, Image::Latest].map(|image| {
            let (address, words) = self.place(image, region);
            // SAFETY: as in `words`, and the two images do not overlap.
            unsafe { slice::from_raw_parts_mut(address as *mut u32, words) }
        });
        (saved, latest)
    }

    /// Copies whole regions from the device.
    pub fn read(&mut self, image: Image, regions: &[usize]) -> Result<(), Shortfall> {
        let mut copies = Vec::new();
        for &region in regions {
            let (device, host, bytes) = self.ends(image, region, 0..self.place(image, region).1);
            copies.push((host, device, bytes));
        }
        self.copy(&copies)
    }

    /// Copies some words of each of some regions to the device.
    pub fn write(&mut self, image: Image, parts: &[(usize, Runs)]) -> Result<(), Shortfall> {
        let mut copies = Vec::new();
        for (region, runs) in parts {
            copies.extend(
                runs.ranges
                    .iter()
                    .map(|words| self.ends(image, *region, words.clone())),
            );
        }
        self.copy(&copies)
    }

    /// Where these words are on the device and on the host, and how many bytes of the region they hold.
    fn ends(&self, image: Image, region: usize, words: Range<usize>) -> (End, End, usize) {
        let addresses = &self.regions[region].0;
        let offset = WORD * words.start;
        let device = End {
            address: addresses.start + offset,
            owner: self.gpu_gate.gpu,
        };
        let host = End {
            address: self.place(image, region).0 + offset,
            ..self.store.end
        };
        (device, host, addresses.len().min(WORD * words.end) - offset)
    }

    /// Each has its destination, its source and its length.
    fn copy(&mut self, copies: &[(End, End, usize)]) -> Result<(), Shortfall> {
        self.copying.set(copies.len() as i64);
        let mut is_whole = true;
        for &(to, from, bytes) in copies {
            // SAFETY: both ends lie within a region and its image, and see `take`.
            if !unsafe { memory::start_copy(to, from, bytes, self.copying) } {
                self.copying.decrement();
                is_whole = false;
            }
        }
        let left = self
            .gpu_gate
            .wait_for(|| Some(self.copying.value()).filter(|&left| left <= 0));
        match left {
            None => Err(Shortfall::Stopped),
            Some(0) if is_whole => Ok(()),
            Some(_) => Err(Shortfall::RuntimeFailed),
        }
    }
}
