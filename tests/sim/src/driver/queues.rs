//! Creating queues, giving each its turn, and telling a process when one has stopped.

use std::rc::Rc;

use anyhow::bail;
use nix::errno::Errno;
use zerocopy::{FromZeros, IntoBytes, transmute};

use super::Machine;
use super::abi::{CreateQueue, HardwareException, MemoryException, SaveAreaHeader, SetCuMask, UpdateQueue};
use super::events::{KIND_HARDWARE_EXCEPTION, KIND_MEMORY};
use super::process::Process;
use crate::engine::{Activity, ComputeQueue, Context, CopyQueue, QueueError, Ring, Stop};
use crate::gpu::{Gpu, now_ns};
use crate::isa::MemoryFault;
use crate::memory::Extent;
use crate::truth::{Event, Truth};

const KIND_SDMA: u32 = 1;
const KIND_AQL: u32 = 2;
const KIND_SDMA_XGMI: u32 = 3;
const MAX_QUEUES: u32 = 1024;
/// 0 is a valid doorbell, so this marks one that was never rung.
const SILENT: u64 = u64::MAX;

pub struct Queue {
    gpu: Gpu,
    engine: Engine,
    doorbells: Rc<Extent>,
    save_area: u64,
    /// By the runtime, which can resume it.
    suspended: bool,
    /// By a fault, for good.
    halted: bool,
}

enum Engine {
    Compute(ComputeQueue),
    Copy(CopyQueue),
}

fn doorbell_offset(queue_id: u32) -> u64 {
    8 * u64::from(queue_id)
}

impl Process {
    pub fn doorbell_page(&mut self, machine: &Machine, gpu: Gpu) -> Result<Rc<Extent>, Errno> {
        if let Some(page) = self.doorbells.get(&gpu.index) {
            return Ok(Rc::clone(page));
        }
        let page = machine.registers.allocate(doorbell_offset(MAX_QUEUES)).ok_or(Errno::ENOMEM)?;
        self.doorbells.insert(gpu.index, Rc::clone(&page));
        Ok(page)
    }

    pub fn create_queue(&mut self, machine: &Machine, args: &mut CreateQueue) -> Result<(), Errno> {
        let gpu = machine.gpu(args.gpu_id)?;
        if !args.ring_bytes.is_power_of_two() || args.ring_bytes < 64 {
            return Err(Errno::EINVAL);
        }
        let memory = self.space.seen_by(gpu);
        memory.mapping_start(args.ring).and(memory.mapping_start(args.read_index)).ok_or(Errno::EINVAL)?;
        let ring = Ring { base: args.ring, bytes: args.ring_bytes.into(), read_index_address: args.read_index };
        let (kind, engine) = match args.kind {
            KIND_AQL => ("compute", Engine::Compute(ComputeQueue::new(ring))),
            KIND_SDMA | KIND_SDMA_XGMI => ("sdma", Engine::Copy(CopyQueue::new(ring))),
            _ => return Err(Errno::EINVAL),
        };
        let id = (0..MAX_QUEUES).find(|id| !self.queues.contains_key(id)).ok_or(Errno::ENOMEM)?;
        let doorbells = self.doorbell_page(machine, gpu)?;
        doorbells.write(doorbell_offset(id), SILENT.as_bytes());
        (args.queue_id, args.doorbell_offset) = (id, doorbells.file_offset() + doorbell_offset(id));
        let queue = Queue { gpu, engine, doorbells, save_area: args.save_area, suspended: false, halted: false };
        self.queues.insert(id, queue);
        let event =
            Event::QueueCreate { kfd_queue: id, kind, ring: ring.base, ring_bytes: ring.bytes, time_ns: now_ns() };
        machine.truth.log(self.pid, gpu, event);
        Ok(())
    }

    pub fn destroy_queue(&mut self, truth: &Truth, id: u32) -> Result<(), Errno> {
        let Queue { gpu, engine, .. } = self.queues.remove(&id).ok_or(Errno::EINVAL)?;
        let queue = if let Engine::Compute(compute) = engine { compute.id() } else { None };
        truth.log(self.pid, gpu, Event::QueueDestroy { kfd_queue: id, queue, time_ns: now_ns() });
        Ok(())
    }

    pub fn destroy_queues(&mut self, truth: &Truth) {
        while let Some(&id) = self.queues.keys().next()
            && self.destroy_queue(truth, id).is_ok()
        {}
    }

    pub fn update_queue(&mut self, args: &UpdateQueue) -> Result<(), Errno> {
        self.remap_queue(args.queue_id)?.suspended = args.percentage as u8 == 0 || args.ring == 0;
        Ok(())
    }

    /// The mask is only logged: there are no compute units to choose from.
    pub fn set_cu_mask(&mut self, truth: &Truth, args: &SetCuMask) -> Result<(), Errno> {
        let mask = self.copy_in(args.mask, args.bits / 32)?;
        let gpu = self.remap_queue(args.queue_id)?.gpu;
        truth.log(self.pid, gpu, Event::CuMask { kfd_queue: args.queue_id, mask: &mask, time_ns: now_ns() });
        Ok(())
    }

    pub fn remap_queue(&mut self, id: u32) -> Result<&mut Queue, Errno> {
        let queue = self.queues.get_mut(&id).ok_or(Errno::EINVAL)?;
        if let Engine::Compute(compute) = &mut queue.engine {
            compute.remap();
        }
        Ok(queue)
    }

    /// Gives each queue one step. Fails if one needs what the simulator lacks.
    pub fn run_queues(&mut self, machine: &mut Machine) -> anyhow::Result<Activity> {
        let mut activity = Activity::Off;
        let mut failed_gpus = 0;
        for (&kfd_queue, queue) in self.queues.iter_mut().filter(|(_, queue)| !queue.suspended && !queue.halted) {
            if failed_gpus & queue.gpu.bit() != 0 {
                continue;
            }
            let mut doorbell = 0u64;
            queue.doorbells.read(doorbell_offset(kfd_queue), doorbell.as_mut_bytes());
            let context = &mut Context {
                pid: self.pid,
                gpu: queue.gpu,
                kfd_queue,
                doorbell: (doorbell != SILENT).then_some(doorbell),
                memory: self.space.seen_by(queue.gpu),
                events: &mut self.events,
                names: &mut self.names,
                injector: &mut machine.injector,
                options: machine.options,
                truth: &machine.truth,
            };
            let outcome = match &mut queue.engine {
                Engine::Compute(compute) => compute.step(context),
                Engine::Copy(copy) => copy.step(context),
            };
            queue.halted = outcome.is_err();
            match outcome {
                Ok(step) => activity = activity.max(step),
                // The process has died, and taken its memory along.
                Err(_) if self.space.host.is_gone() => {}
                Err(Stop::Fault(fault)) => {
                    report_fault(context, fault);
                    failed_gpus |= queue.gpu.bit();
                }
                Err(Stop::GpuHang) => {
                    report_hang(context);
                    failed_gpus |= queue.gpu.bit();
                }
                Err(Stop::Error(error)) => {
                    let mut header = SaveAreaHeader::new_zeroed();
                    let readable = self.space.host.read(queue.save_area, header.as_mut_bytes()).is_ok();
                    let header = (self.runtime_enabled && readable && header.error_payload != 0).then_some(header);
                    if let Err(fault) = report_error(context, &queue.engine, header, error) {
                        report_fault(context, fault);
                    }
                }
                Err(Stop::Unsupported(what)) => {
                    context.log(Event::Fatal { kfd_queue, message: &what, time_ns: context.now_ns() });
                    bail!("process {} on GPU {} needs what is not simulated: {what}", self.pid, queue.gpu.index);
                }
            }
        }
        if failed_gpus != 0 {
            self.queues.values_mut().for_each(|queue| queue.halted |= failed_gpus & queue.gpu.bit() != 0);
        }
        Ok(activity)
    }
}

fn report_fault(context: &mut Context, MemoryFault { address, write }: MemoryFault) {
    context.log(Event::MemoryFault { kfd_queue: context.kfd_queue, address, write, time_ns: context.now_ns() });
    let read_only = write && context.memory.read::<u8>(address).is_ok();
    let exception = MemoryException {
        not_present: (!read_only).into(),
        read_only: read_only.into(),
        address: address & !0xfff,
        gpu_id: context.gpu.id(),
        ..Default::default()
    };
    context.events.raise(KIND_MEMORY, transmute!(exception));
}

fn report_hang(context: &mut Context) {
    context.log(Event::GpuHang { kfd_queue: context.kfd_queue, time_ns: context.now_ns() });
    let exception = HardwareException { memory_lost: 1, gpu_id: context.gpu.id(), ..Default::default() };
    context.events.raise(KIND_HARDWARE_EXCEPTION, transmute!(exception));
}

/// A newer runtime names a signal for errors in the save area's `header`; an older one watches the queue's own.
fn report_error(
    context: &mut Context,
    engine: &Engine,
    header: Option<SaveAreaHeader>,
    error: QueueError,
) -> Result<(), MemoryFault> {
    if let Some(header) = header {
        context.memory.update(header.error_payload, 8, &|errors| errors | 1 << (error.exception - 1))?;
        context.events.interrupt(header.error_event);
    } else if let Engine::Compute(compute) = engine {
        compute.notify_runtime(context, error.legacy_code)?;
    }
    Ok(())
}
