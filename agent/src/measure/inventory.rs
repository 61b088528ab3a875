//! All the memory that the process's kernels can change, and whatever makes it unsafe to undo their changes.

use crate::hsa::{Executable, Gpu, Hip, memory::Pool};
use gpu_trace_common::counters::Shortfall;
use rustc_hash::FxHashMap;
use std::{collections::BTreeMap, ops::Range};

#[derive(Default)]
pub struct Inventory {
    /// By address.
    regions: BTreeMap<usize, Region>,
    /// The physical memory that can be mapped, or why it is not the GPU's alone.
    handles: FxHashMap<u64, Result<Gpu, Shortfall>>,
    /// One that no call ends.
    hazard: Option<Shortfall>,
}

struct Region {
    bytes: usize,
    kind: Kind,
    hazard: Option<Shortfall>,
}

#[derive(Clone, Copy)]
enum Kind {
    Device(Gpu),
    /// The `__device__` variables of a code object.
    Variables(Gpu, Executable),
    Mapping {
        handle: u64,
        is_writable: bool,
    },
    Host(Pinning),
    Foreign,
}

#[derive(Clone, Copy)]
pub struct Pinning {
    /// How often the program has locked its own pages. 0 for the runtime's.
    pub locks: u32,
    pub by: Option<Hip>,
}

/// What one replay must look after.
#[derive(Default)]
pub struct Footprint {
    pub device: Vec<Range<usize>>,
    pub host: Vec<(Range<usize>, Pinning)>,
}

/// Memory that the CPU can write to while a kernel runs cannot be restored.
fn place_of(pool: Pool) -> Result<Option<Gpu>, Shortfall> {
    match pool.owner().ok_or(Shortfall::RuntimeFailed)? {
        owner if !owner.is_gpu() => Ok(None),
        owner if pool.has(Pool::COARSE_GRAINED) => Ok(Some(owner)),
        _ => Err(Shortfall::SharedWithCpu),
    }
}

fn sharing(owner: Gpu, user: Gpu) -> Option<Shortfall> {
    (user != owner).then(|| if user.is_gpu() { Shortfall::SharedWithGpu } else { Shortfall::SharedWithCpu })
}

impl Inventory {
    pub fn with_hazard(hazard: Option<Shortfall>) -> Self {
        Self { hazard, ..Self::default() }
    }

    pub fn allocated(&mut self, address: usize, bytes: usize, pool: Pool) {
        let (kind, hazard) = match place_of(pool) {
            Ok(Some(gpu)) => (Kind::Device(gpu), None),
            Ok(None) => (Kind::Host(Pinning { locks: 0, by: Hip::calling() }), None),
            Err(hazard) => (Kind::Foreign, Some(hazard)),
        };
        self.regions.insert(address, Region { bytes, kind, hazard });
    }

    pub fn locked(&mut self, address: usize, bytes: usize) {
        let by = Hip::calling();
        let new = Region { bytes, kind: Kind::Host(Pinning { locks: 0, by }), hazard: None };
        let region = self.regions.entry(address).or_insert(new);
        if let Kind::Host(pinning) = &mut region.kind {
            (region.bytes, pinning.locks, pinning.by) =
                (bytes.max(region.bytes), pinning.locks + 1, by.and(pinning.by));
        }
    }

    /// A signal's value, which kernels can now write to as they do to any host memory.
    pub fn exposed(&mut self, address: usize) {
        let kind = Kind::Host(Pinning { locks: 0, by: None });
        self.regions.insert(address, Region { bytes: size_of::<i64>(), kind, hazard: None });
    }

    pub fn attached(&mut self, address: usize) {
        self.regions
            .insert(address, Region { bytes: 1, kind: Kind::Foreign, hazard: Some(Shortfall::SharedWithProcess) });
    }

    pub fn released(&mut self, address: usize) {
        match self.regions.get_mut(&address) {
            Some(Region { kind: Kind::Host(Pinning { locks: locks @ 2.., .. }), .. }) => *locks -= 1,
            _ => _ = self.regions.remove(&address),
        }
    }

    pub fn opened(&mut self, address: usize, users: &[Gpu]) {
        if let Some(region) = self.at(address)
            && let Kind::Device(owner) = region.kind
        {
            region.hazard = region.hazard.or(users.iter().find_map(|&user| sharing(owner, user)));
        }
    }

    pub fn exported(&mut self, address: usize) {
        match self.at(address) {
            Some(region) => region.hazard = Some(Shortfall::SharedWithProcess),
            None => self.hazard = Some(Shortfall::SharedWithProcess),
        }
    }

    pub fn managed(&mut self) {
        self.hazard = Some(Shortfall::ManagedMemory);
    }

    pub fn uncontrolled(&mut self) {
        self.hazard = Some(Shortfall::UncontrolledQueue);
    }

    /// The CPU writes a launch's arguments at any time.
    pub fn holds_arguments(&mut self, address: usize) {
        if let Some(region) = self.at(address).filter(|region| !matches!(region.kind, Kind::Host(_))) {
            region.hazard = Some(Shortfall::SharedWithCpu);
        }
    }

    pub fn handle_created(&mut self, handle: u64, pool: Pool) {
        self.handles.insert(handle, place_of(pool).and_then(|gpu| gpu.ok_or(Shortfall::ManagedMemory)));
    }

    pub fn handle_shared(&mut self, handle: u64) {
        self.handles.insert(handle, Err(Shortfall::SharedWithProcess));
    }

    pub fn mapped(&mut self, address: usize, bytes: usize, handle: u64) {
        self.regions
            .insert(address, Region { bytes, kind: Kind::Mapping { handle, is_writable: false }, hazard: None });
    }

    pub fn unmapped(&mut self, addresses: Range<usize>) {
        self.regions.retain(|address, _| !addresses.contains(address));
    }

    pub fn access_set(&mut self, addresses: Range<usize>, user: Gpu, permissions: u32) {
        const WRITE: u32 = 2;
        for (_, region) in self.regions.range_mut(addresses) {
            if let Kind::Mapping { handle, is_writable } = &mut region.kind
                && let Some(&Ok(owner)) = self.handles.get(handle)
            {
                match sharing(owner, user) {
                    None => *is_writable = permissions & WRITE != 0,
                    hazard if permissions != 0 => region.hazard = hazard,
                    _ => {}
                }
            }
        }
    }

    pub fn loaded(&mut self, executable: Executable) {
        let Some(variables) = executable.variables() else { return self.hazard = Some(Shortfall::RuntimeFailed) };
        for (gpu, range) in variables {
            let region = Region { bytes: range.len(), kind: Kind::Variables(gpu, executable), hazard: None };
            self.regions.insert(range.start, region);
        }
    }

    pub fn unloading(&mut self, executable: Executable) {
        self.regions.retain(|_, region| !matches!(region.kind, Kind::Variables(_, its) if its == executable));
    }

    /// A hazard anywhere counts for every GPU.
    pub fn footprint(&self, gpu: Gpu) -> Result<Footprint, Shortfall> {
        self.hazard.map_or(Ok(()), Err)?;
        let mut footprint = Footprint::default();
        for (&address, &Region { bytes, kind, hazard }) in &self.regions {
            hazard.map_or(Ok(()), Err)?;
            let owner = match kind {
                Kind::Device(owner) | Kind::Variables(owner, _) => Some(owner),
                Kind::Mapping { handle, is_writable } => {
                    Some((*self.handles.get(&handle).ok_or(Shortfall::RuntimeFailed)?)?).filter(|_| is_writable)
                }
                Kind::Host(pinning) => {
                    footprint.host.push((address..address + bytes, pinning));
                    None
                }
                Kind::Foreign => None,
            };
            footprint.device.extend((owner == Some(gpu)).then_some(address..address + bytes));
        }
        Ok(footprint)
    }

    fn at(&mut self, address: usize) -> Option<&mut Region> {
        let (start, region) = self.regions.range_mut(..=address).next_back()?;
        (address - start < region.bytes).then_some(region)
    }
}
