//! Numbers the processes, threads, GPUs and kernels of all table sets of a trace.

use std::{hash::Hash, rc::Rc, sync::Arc};

use gpu_trace_common::collective::is_collective;
use gpu_trace_model::device::Description;
use gpu_trace_rocpd::trace::{Dispatch, Part, Span};
use rustc_hash::FxHashMap;

/// The runtime loads the kernels with this prefix before the program launches any.
pub const RUNTIME_KERNELS: &str = "__amd_rocclr_";

/// Holds what the numbers in a timeline's records stand for.
#[derive(Default)]
pub struct Names {
    pub processes: Vec<Process>,
    /// The operating system's id of each thread.
    pub tids: Vec<i64>,
    pub gpus: Vec<Gpu>,
    pub kernels: Vec<Kernel>,
    /// These two go by table set and row ids.
    process_numbers: FxHashMap<(usize, i64), u32>,
    thread_numbers: FxHashMap<(usize, i64, i64), (u32, u32)>,
    /// By node and absolute index.
    gpu_numbers: FxHashMap<(usize, i64), u32>,
    /// By their code, and by how many copies of like code their GPU had run before in their process.
    kernel_numbers: FxHashMap<(Code, usize), u32>,
    /// The table set that the last two fields are about.
    part: usize,
    kernels_by_id: FxHashMap<i64, u32>,
    /// Where like code has been loaded, by the row ids of a process and a GPU.
    addresses: FxHashMap<(i64, i64, Code), FxHashMap<i64, usize>>,
}

/// Describes a process of a timeline.
pub struct Process {
    /// The number of its table set, and its row id there.
    pub part: usize,
    pub id: i64,
    pub node: usize,
    pub pid: i64,
    pub rank: Option<u32>,
    pub work: Vec<Work>,
}

/// Sums up the kernels of one process on one GPU.
#[derive(Clone, Copy, Default)]
pub struct Work {
    pub gpu: u32,
    pub kernels: u64,
    pub gpu_time_ns: u64,
    pub first_start: u64,
    pub last_end: u64,
}

/// Describes a GPU, which several processes may share.
pub struct Gpu {
    pub node: usize,
    pub absolute_index: i64,
    pub index: Option<u32>,
    /// Its instruction set, such as `gfx942`.
    pub target: String,
    pub product: String,
    pub description: Option<Arc<Description>>,
}

/// Describes one kernel's code. Compilers that run with the program give many kernels the same name.
#[derive(Default)]
pub struct Kernel {
    pub name: Rc<str>,
    pub is_collective: bool,
    pub launches: u64,
    pub gpu_time_ns: u64,
}

/// Holds what is the same about a kernel in every process that loads it.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Code {
    name: Rc<str>,
    /// Where the file has a hash of the machine code, the size of the code object is left out.
    hash: Option<u64>,
    code_object_bytes: Option<i64>,
    registers: [i64; 3],
}

impl Names {
    pub fn process_and_thread(&mut self, part: &Part, span: Span) -> (u32, u32) {
        let key = (part.number, span.process, span.thread);
        *self.thread_numbers.entry(key).or_insert_with(|| {
            let stored = &part.catalog.processes[span.process];
            let new = || Process {
                part: part.number,
                id: span.process,
                node: part.node,
                pid: stored.pid,
                rank: stored.rank,
                work: Vec::new(),
            };
            let key = (part.number, span.process);
            let process = number(&mut self.process_numbers, key, &mut self.processes, new);
            self.tids.push(part.catalog.threads[span.thread].tid);
            (process, self.tids.len() as u32 - 1)
        })
    }

    /// The number of an event's process, if the timeline has anything of it.
    pub fn known_process(&self, part: &Part, span: Span) -> Option<u32> {
        self.process_numbers
            .get(&(part.number, span.process))
            .copied()
    }

    pub(super) fn count(&mut self, process: u32, gpu: u32, kernel: u32, span: Span) {
        self.processes[process as usize].count(gpu, span.start, span.end);
        let kernel = &mut self.kernels[kernel as usize];
        kernel.launches += 1;
        kernel.gpu_time_ns = kernel.gpu_time_ns.saturating_add(span.duration());
    }

    pub fn gpu(&mut self, part: &Part, agent: i64) -> u32 {
        let agent = &part.catalog.agents[agent];
        let key = (part.node, agent.absolute_index);
        number(&mut self.gpu_numbers, key, &mut self.gpus, || Gpu {
            node: part.node,
            absolute_index: agent.absolute_index,
            index: agent.index,
            target: agent.name.clone(),
            product: agent.product.clone(),
            description: agent.description.clone(),
        })
    }

    /// Like code is one kernel, in whichever process and on whichever GPU it runs. But without a hash, code that a
    /// process has at two addresses of one GPU only looks alike.
    pub fn kernel(&mut self, part: &Part, dispatch: &Dispatch) -> u32 {
        if self.part != part.number {
            self.part = part.number;
            self.kernels_by_id.clear();
            self.addresses.clear();
        }
        *self
            .kernels_by_id
            .entry(dispatch.kernel)
            .or_insert_with(|| {
                let stored = &part.catalog.kernels[dispatch.kernel];
                let code_object = &part.catalog.code_objects[stored.code_object];
                let name: Rc<str> = stored.name.as_str().into();
                let code = Code {
                    name: name.clone(),
                    hash: stored.code_hash,
                    code_object_bytes: stored.code_hash.is_none().then_some(code_object.bytes),
                    registers: stored.registers,
                };
                let place = (dispatch.span.process, dispatch.agent, code.clone());
                let addresses = self.addresses.entry(place).or_default();
                let earlier = addresses.len();
                let copy = match stored.code_hash {
                    Some(_) => 0,
                    None => *addresses.entry(code_object.address).or_insert(earlier),
                };
                let new = || Kernel {
                    is_collective: is_collective(&name),
                    name,
                    launches: 0,
                    gpu_time_ns: 0,
                };
                number(
                    &mut self.kernel_numbers,
                    (code, copy),
                    &mut self.kernels,
                    new,
                )
            })
    }
}

impl Process {
    pub(super) fn count(&mut self, gpu: u32, start: u64, end: u64) {
        let position = self.work.iter().position(|work| work.gpu == gpu);
        let position = position.unwrap_or_else(|| {
            self.work.push(Work {
                gpu,
                first_start: u64::MAX,
                ..Work::default()
            });
            self.work.len() - 1
        });
        let work = &mut self.work[position];
        work.kernels += 1;
        work.gpu_time_ns = work.gpu_time_ns.saturating_add(end - start);
        work.first_start = work.first_start.min(start);
        work.last_end = work.last_end.max(end);
    }

    pub fn on(&self, gpu: u32) -> Work {
        let work = self.work.iter().find(|work| work.gpu == gpu);
        work.copied().unwrap_or_default()
    }

    /// When its first kernel started.
    pub fn first_start(&self) -> u64 {
        self.work
            .iter()
            .map(|work| work.first_start)
            .min()
            .unwrap_or(0)
    }

    pub fn last_end(&self) -> u64 {
        let ends = self.work.iter().map(|work| work.last_end);
        ends.max().unwrap_or(0)
    }

    pub fn gpu_time(&self) -> u64 {
        let times = self.work.iter().map(|work| work.gpu_time_ns);
        times.fold(0, u64::saturating_add)
    }

    /// The GPU on which its kernels took the most time.
    pub fn main_gpu(&self) -> Option<u32> {
        let longest = self.work.iter().max_by_key(|work| work.gpu_time_ns);
        longest.map(|work| work.gpu)
    }
}

fn number<K: Eq + Hash, V>(
    numbers: &mut FxHashMap<K, u32>,
    key: K,
    entries: &mut Vec<V>,
    new: impl FnOnce() -> V,
) -> u32 {
    *numbers.entry(key).or_insert_with(|| {
        entries.push(new());
        entries.len() as u32 - 1
    })
}
