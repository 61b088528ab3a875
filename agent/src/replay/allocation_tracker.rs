//! All the memory that the process's kernels can use, and whatever makes it unsafe to undo their changes.

use super::reach::{AddressMap, Target};
use crate::hsa::{ArgumentLayout, Executable, Gpu, Hip, Signal, memory::Pool};
use gpu_trace_common::{counters::Shortfall, hsa::Signal as SignalLayout};
use rustc_hash::FxHashMap;
use std::{collections::BTreeMap, ops::Range};

/// Follows every allocation, mapping, signal and code object of the process.
#[derive(Default)]
pub struct AllocationTracker {
    /// By address.
    regions: BTreeMap<usize, Region>,
    /// The physical memory that can be mapped, or why it is not the GPU's alone.
    handles: FxHashMap<u64, Result<Gpu, Shortfall>>,
    /// By the symbol of each kernel.
    argument_layouts: FxHashMap<Executable, FxHashMap<Vec<u8>, ArgumentLayout>>,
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
    /// A code object's `__device__` variables, or else its constants and the descriptors of its kernels.
    Data {
        gpu: Gpu,
        executable: Executable,
        is_writable: bool,
    },
    Mapping {
        handle: u64,
        is_accessible: bool,
    },
    Host {
        /// Where the GPU sees it.
        alias: usize,
        locks: u32,
        pinned_by: Option<Hip>,
    },
    /// With the address of its value, once the program has asked for that.
    Signal(Option<usize>),
    Foreign,
}

/// Pinned memory on the host.
#[derive(Clone)]
pub struct HostRegion {
    pub addresses: Range<usize>,
    alias: usize,
    /// How often the program has locked its own pages. 0 for the runtime's.
    pub locks: u32,
    pub pinned_by: Option<Hip>,
}

/// What the replay of one kernel must look after.
#[derive(Default)]
pub struct Footprint {
    pub device: Vec<Range<usize>>,
    /// The positions in `device` of the data that the kernel's code names by itself.
    pub kernels_own: Vec<usize>,
    pub host: Vec<HostRegion>,
    pub signals: Vec<Range<usize>>,
}

impl Footprint {
    pub fn address_map(&self) -> AddressMap {
        let mut regions = Vec::new();
        for (position, addresses) in self.device.iter().enumerate() {
            regions.push((addresses.clone(), Target::Device(position)));
        }
        for (position, region) in self.host.iter().enumerate() {
            regions.push((
                region.alias..region.alias + region.addresses.len(),
                Target::Host(position),
            ));
        }
        regions.extend(
            self.signals
                .iter()
                .map(|addresses| (addresses.clone(), Target::Signal)),
        );
        AddressMap::new(regions)
    }

    pub fn device_bytes(&self) -> usize {
        self.device.iter().map(Range::len).sum()
    }

    pub fn host_bytes(&self) -> usize {
        self.host.iter().map(|region| region.addresses.len()).sum()
    }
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
    (user != owner).then(|| {
        if user.is_gpu() {
            Shortfall::SharedWithGpu
        } else {
            Shortfall::SharedWithCpu
        }
    })
}

impl AllocationTracker {
    pub fn with_hazard(hazard: Option<Shortfall>) -> Self {
        Self {
            hazard,
            ..Self::default()
        }
    }

    pub fn allocated(&mut self, address: usize, bytes: usize, pool: Pool) {
        let (kind, hazard) = match place_of(pool) {
            Ok(Some(gpu)) => (Kind::Device(gpu), None),
            Ok(None) => (
                Kind::Host {
                    alias: address,
                    locks: 0,
                    pinned_by: Hip::calling(),
                },
                None,
            ),
            Err(hazard) => (Kind::Foreign, Some(hazard)),
        };
        self.regions.insert(
            address,
            Region {
                bytes,
                kind,
                hazard,
            },
        );
    }

    pub fn locked(&mut self, address: usize, bytes: usize, alias: usize) {
        let caller = Hip::calling();
        let new = Region {
            bytes,
            kind: Kind::Host {
                alias,
                locks: 0,
                pinned_by: caller,
            },
            hazard: None,
        };
        let region = self.regions.entry(address).or_insert(new);
        if let Kind::Host {
            locks, pinned_by, ..
        } = &mut region.kind
        {
            region.bytes = region.bytes.max(bytes);
            *locks += 1;
            *pinned_by = caller.and(*pinned_by);
        }
    }

    pub fn signal_created(&mut self, signal: Signal) {
        self.add_signal(signal, None);
    }

    /// The program means to use the signal's value as it would any host memory.
    pub fn signal_exposed(&mut self, signal: Signal, value_address: usize) {
        self.add_signal(signal, Some(value_address));
    }

    fn add_signal(&mut self, signal: Signal, value_address: Option<usize>) {
        let region = Region {
            bytes: size_of::<SignalLayout>(),
            kind: Kind::Signal(value_address),
            hazard: None,
        };
        self.regions.insert(signal.handle() as usize, region);
    }

    pub fn attached(&mut self, address: usize) {
        self.regions.insert(
            address,
            Region {
                bytes: 1,
                kind: Kind::Foreign,
                hazard: Some(Shortfall::SharedWithProcess),
            },
        );
    }

    pub fn released(&mut self, address: usize) {
        match self.regions.get_mut(&address) {
            Some(Region {
                kind: Kind::Host {
                    locks: locks @ 2.., ..
                },
                ..
            }) => *locks -= 1,
            _ => _ = self.regions.remove(&address),
        }
    }

    pub fn opened(&mut self, address: usize, users: &[Gpu]) {
        if let Some(region) = self.at(address)
            && let Kind::Device(owner) = region.kind
        {
            region.hazard = region
                .hazard
                .or(users.iter().find_map(|&user| sharing(owner, user)));
        }
    }

    pub fn exported(&mut self, address: usize) {
        match self.at(address) {
            Some(region) => region.hazard = Some(Shortfall::SharedWithProcess),
            None => self.hazard = Some(Shortfall::SharedWithProcess),
        }
    }

    /// No kernel of the process is replayed from now on.
    pub fn endangered(&mut self, hazard: Shortfall) {
        self.hazard = Some(hazard);
    }

    pub fn managed(&mut self) {
        self.hazard = Some(Shortfall::ManagedMemory);
    }

    /// Someone other than its kernels may be writing to a GPU's memory, and may do so again.
    pub fn written_by_others(&mut self) {
        self.hazard = Some(Shortfall::UnexplainedWrites);
    }

    /// The CPU writes a launch's arguments at any time.
    pub fn holds_arguments(&mut self, address: usize) {
        if let Some(region) = self
            .at(address)
            .filter(|region| !matches!(region.kind, Kind::Host { .. }))
        {
            region.hazard = Some(Shortfall::SharedWithCpu);
        }
    }

    pub fn handle_created(&mut self, handle: u64, pool: Pool) {
        self.handles.insert(
            handle,
            place_of(pool).and_then(|gpu| gpu.ok_or(Shortfall::ManagedMemory)),
        );
    }

    pub fn handle_shared(&mut self, handle: u64) {
        self.handles
            .insert(handle, Err(Shortfall::SharedWithProcess));
    }

    pub fn mapped(&mut self, address: usize, bytes: usize, handle: u64) {
        self.regions.insert(
            address,
            Region {
                bytes,
                kind: Kind::Mapping {
                    handle,
                    is_accessible: false,
                },
                hazard: None,
            },
        );
    }

    pub fn unmapped(&mut self, addresses: Range<usize>) {
        self.regions
            .retain(|address, _| !addresses.contains(address));
    }

    pub fn access_set(&mut self, addresses: Range<usize>, user: Gpu, permissions: u32) {
        for (_, region) in self.regions.range_mut(addresses) {
            if let Kind::Mapping {
                handle,
                is_accessible,
            } = &mut region.kind
                && let Some(&Ok(owner)) = self.handles.get(handle)
            {
                match sharing(owner, user) {
                    None => *is_accessible = permissions != 0,
                    hazard if permissions != 0 => region.hazard = hazard,
                    _ => {}
                }
            }
        }
    }

    pub fn loaded(&mut self, executable: Executable) {
        let Some(data) = executable.data() else {
            return self.hazard = Some(Shortfall::RuntimeFailed);
        };
        self.argument_layouts
            .insert(executable, data.argument_layouts);
        for (gpu, segment) in data.segments {
            let kind = Kind::Data {
                gpu,
                executable,
                is_writable: segment.is_writable,
            };
            self.regions.insert(
                segment.addresses.start,
                Region {
                    bytes: segment.addresses.len(),
                    kind,
                    hazard: None,
                },
            );
        }
    }

    pub fn unloading(&mut self, unloaded: Executable) {
        self.argument_layouts.remove(&unloaded);
        self.regions
            .retain(|_, region| !matches!(region.kind, Kind::Data { executable, .. } if executable == unloaded));
    }

    /// A hazard anywhere counts for every GPU.
    pub fn footprint(&mut self, on: Gpu, kernel_object: u64) -> Result<Footprint, Shortfall> {
        self.hazard.map_or(Ok(()), Err)?;
        let own = self
            .executable_of(kernel_object)
            .ok_or(Shortfall::RuntimeFailed)?;
        let mut footprint = Footprint::default();
        for (
            &address,
            &Region {
                bytes,
                kind,
                hazard,
            },
        ) in &self.regions
        {
            hazard.map_or(Ok(()), Err)?;
            let addresses = address..address + bytes;
            match kind {
                Kind::Device(gpu) if gpu == on => footprint.device.push(addresses),
                Kind::Data {
                    gpu, executable, ..
                } if gpu == on && executable == own => {
                    footprint.kernels_own.push(footprint.device.len());
                    footprint.device.push(addresses);
                }
                Kind::Data {
                    gpu,
                    is_writable: true,
                    ..
                } if gpu == on => footprint.device.push(addresses),
                Kind::Mapping {
                    handle,
                    is_accessible,
                } => {
                    let gpu = (*self.handles.get(&handle).ok_or(Shortfall::RuntimeFailed)?)?;
                    if gpu == on && is_accessible {
                        footprint.device.push(addresses);
                    }
                }
                Kind::Host {
                    alias,
                    locks,
                    pinned_by,
                } => {
                    footprint.host.push(HostRegion {
                        addresses,
                        alias,
                        locks,
                        pinned_by,
                    });
                }
                Kind::Signal(value_address) => {
                    footprint.signals.push(addresses);
                    if let Some(alias) = value_address {
                        let addresses = alias..alias + size_of::<i64>();
                        footprint.host.push(HostRegion {
                            addresses,
                            alias,
                            locks: 0,
                            pinned_by: None,
                        });
                    }
                }
                Kind::Device(_) | Kind::Data { .. } | Kind::Foreign => {}
            }
        }
        Ok(footprint)
    }

    pub fn argument_layout(
        &mut self,
        kernel_object: u64,
        symbol: &[u8],
    ) -> Option<&ArgumentLayout> {
        let executable = self.executable_of(kernel_object)?;
        self.argument_layouts.get(&executable)?.get(symbol)
    }

    fn executable_of(&mut self, kernel_object: u64) -> Option<Executable> {
        let Kind::Data { executable, .. } = self.at(kernel_object as usize)?.kind else {
            return None;
        };
        Some(executable)
    }

    fn at(&mut self, address: usize) -> Option<&mut Region> {
        let (start, region) = self.regions.range_mut(..=address).next_back()?;
        (address - start < region.bytes).then_some(region)
    }
}
