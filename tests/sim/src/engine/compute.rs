//! The command processor of one AQL queue. It runs packets strictly in order, as if each had the barrier bit.

use zerocopy::transmute;

use super::aql::{DispatchPacket, PACKET_BYTES, Packet, TYPE_INVALID};
use super::signal::Signal;
use super::{Activity, Context, QueueError, Ring, Stop, pm4};
use crate::gpu::now_ns;
use crate::inject::Fault;
use crate::isa::{Bus, Halt, Kernel, Launch, MemoryFault, Progress};
use crate::options::ReadIndex;
use crate::truth::{Dispatch, Event};

/// Offsets in `amd_queue_t`.
const ID: u64 = 32;
const WRITE_INDEX: u64 = 56;
const READ_INDEX: u64 = 128;
const SCRATCH_BYTES_PER_LANE: u64 = 176;
const PROPERTIES: u64 = 180;
const INACTIVE_SIGNAL: u64 = 192;

const PROPERTY_PROFILING: u32 = 1 << 3;
const INSUFFICIENT_SCRATCH: u64 = 1;
const TRAP_ABORT: u8 = 2;
/// How long published packets wait for their doorbell before the write index is reloaded.
const RELOAD_NS: u64 = 5_000_000;
const INJECTED_FAULT_ADDRESS: u64 = 0xdead_0000;

pub struct ComputeQueue {
    ring: Ring,
    /// `hsa_queue_t.id`, which the runtime fills in after the queue is created.
    id: Option<u64>,
    /// The packet in hand, or the next to be fetched.
    index: u64,
    /// What the process has been told of `index`.
    read_index: u64,
    /// One past the highest packet that has been announced.
    limit: u64,
    /// The write index at the last look, and the time of the next.
    reload: (u64, u64),
    /// Latched at the first completion, and again after the driver has updated the queue.
    profiling: Option<bool>,
    /// When the packet in hand was first seen.
    start_ticks: Option<u64>,
    awaits_scratch: bool,
    running: Option<Box<Running>>,
}

struct Running {
    kernel: Kernel,
    launch: Launch,
    record: Dispatch,
}

impl ComputeQueue {
    pub fn new(ring: Ring) -> Self {
        Self {
            ring,
            id: None,
            index: 0,
            read_index: 0,
            limit: 0,
            reload: (0, 0),
            profiling: None,
            start_ticks: None,
            awaits_scratch: false,
            running: None,
        }
    }

    pub fn id(&self) -> Option<u64> {
        self.id
    }

    /// The driver took the queue off the hardware and put it back.
    pub fn remap(&mut self) {
        self.profiling = None;
    }

    /// The address of a field of the queue's `amd_queue_t`.
    fn field(&self, offset: u64) -> u64 {
        self.ring.read_index_address.wrapping_sub(READ_INDEX).wrapping_add(offset)
    }

    fn slot(&self) -> u64 {
        self.ring.base + self.index * PACKET_BYTES % self.ring.bytes
    }

    pub fn step(&mut self, context: &mut Context) -> Result<Activity, Stop> {
        let result = match self.running.take() {
            Some(running) => self.run_kernel(running, context),
            None => self.next_packet(context),
        };
        if let Err(Stop::Error(error)) = result {
            let (queue, index) = (self.id.unwrap_or_default(), self.index);
            context.log(Event::QueueError { queue, index, error: error.name, time_ns: context.now_ns() });
        }
        result
    }

    /// Reports `code` through `queue_inactive_signal`.
    pub fn notify_runtime(&self, context: &mut Context, code: u64) -> Result<(), MemoryFault> {
        self.inactive_signal(context)?.map_or(Ok(()), |signal| signal.change(context, &|_| code))
    }

    fn inactive_signal(&self, context: &Context) -> Result<Option<Signal>, MemoryFault> {
        context.memory.read(self.field(INACTIVE_SIGNAL)).map(Signal::from_handle)
    }

    /// The doorbell is trusted even beyond the write index, and a lower one takes nothing back. Polling can miss one
    /// that a slower producer overwrote, so a stalled queue also takes a write index that has stood for a while.
    fn is_announced(&mut self, context: &Context) -> Result<bool, MemoryFault> {
        self.limit = self.limit.max(context.doorbell.map_or(0, |last| last + 1));
        if self.index >= self.limit && !context.options.strict_doorbell {
            let (now, (earlier_index, due)) = (now_ns(), self.reload);
            if now >= due {
                let write_index = context.memory.read(self.field(WRITE_INDEX))?;
                self.limit = self.limit.max(earlier_index.min(write_index));
                self.reload = (write_index, now + RELOAD_NS);
            }
        }
        Ok(self.index < self.limit)
    }

    fn next_packet(&mut self, context: &mut Context) -> Result<Activity, Stop> {
        // The header is written last, so it is read first.
        if !self.is_announced(context)? || context.memory.read::<u16>(self.slot())? as u8 == TYPE_INVALID {
            return Ok(Activity::Waiting);
        }
        let words: [u64; 8] = context.memory.read(self.slot())?;
        let queue = match self.id {
            Some(id) => id,
            None => *self.id.insert(context.memory.read(self.field(ID))?),
        };
        let (index, signal) = (self.index, words[7]);
        let start_ns = context.gpu.ticks_to_ns(*self.start_ticks.get_or_insert_with(|| context.gpu.ticks()));
        match Packet::decode(words)? {
            Packet::Dispatch(packet) => return self.start_kernel(queue, packet, context),
            Packet::Barrier(barrier) if !barrier.is_open(&context.memory)? => return Ok(Activity::Waiting),
            Packet::Barrier(barrier) => {
                let kind = barrier.name();
                self.complete(context, signal, |end_ns| Event::Barrier {
                    queue,
                    index,
                    kind,
                    signal,
                    start_ns,
                    end_ns,
                })?;
            }
            Packet::Pm4 { address, dwords } => {
                pm4::run(context, address, dwords)?;
                self.complete(context, signal, |end_ns| Event::Pm4 { queue, index, start_ns, end_ns })?;
                // ROCr 5 waits for the read index to pass such a packet.
                self.publish_read_index(context, self.index)?;
            }
        }
        Ok(Activity::Busy)
    }

    fn start_kernel(&mut self, queue: u64, packet: DispatchPacket, context: &mut Context) -> Result<Activity, Stop> {
        packet.validate().map_err(Stop::Error)?;
        if !self.has_scratch(queue, packet.private_segment_size, context)? {
            return Ok(Activity::Waiting);
        }
        let kernel = context.names.get(&context.memory, packet.kernel_object);
        let start_ticks = *self.start_ticks.insert(context.gpu.ticks());
        let record = Dispatch {
            queue,
            kfd_queue: context.kfd_queue,
            index: self.index,
            kernel,
            kernel_object: packet.kernel_object,
            grid: packet.grid,
            workgroup: packet.workgroup,
            private_segment_size: packet.private_segment_size,
            group_segment_size: packet.group_segment_size,
            signal: packet.completion_signal,
            start_ns: context.gpu.ticks_to_ns(start_ticks),
        };
        context.log(Event::DispatchStart(&record));
        match record.kernel.as_deref().and_then(|kernel| context.injector.at_dispatch(kernel)) {
            Some(Fault::Memory) => return Err(MemoryFault { address: INJECTED_FAULT_ADDRESS, write: false }.into()),
            Some(Fault::GpuHang) => return Err(Stop::GpuHang),
            Some(Fault::WaveTrap) => return Err(Stop::Error(QueueError::WAVE_ABORT)),
            None => {}
        }
        let launch = Launch {
            arch: context.gpu.arch,
            packet: transmute!(packet),
            packet_address: self.slot(),
            packet_index: self.index,
            queue_address: self.field(0),
        };
        if context.options.read_index == ReadIndex::Launch {
            self.release_slot(context)?;
        }
        let kernel = Kernel::start(&launch, &mut KernelBus { context, launch: &launch });
        let kernel = kernel.map_err(|halt| stop_for(halt, &record))?;
        self.run_kernel(Box::new(Running { kernel, launch, record }), context)
    }

    /// Asks the runtime for scratch memory where hardware would. The interpreter does not use it.
    fn has_scratch(&mut self, queue: u64, bytes_per_lane: u32, context: &mut Context) -> Result<bool, MemoryFault> {
        if bytes_per_lane == 0 {
            return Ok(true);
        }
        let Some(signal) = self.inactive_signal(context)? else { return Ok(true) };
        if self.awaits_scratch {
            self.awaits_scratch = signal.value(&context.memory)? != 0;
        } else if context.memory.read::<u32>(self.field(SCRATCH_BYTES_PER_LANE))? < bytes_per_lane {
            // The runtime finds the packet by the read index.
            self.publish_read_index(context, self.index)?;
            context.log(Event::ScratchRequest { queue, index: self.index, bytes_per_lane, time_ns: context.now_ns() });
            self.notify_runtime(context, INSUFFICIENT_SCRATCH)?;
            self.awaits_scratch = true;
        }
        Ok(!self.awaits_scratch)
    }

    fn run_kernel(&mut self, mut running: Box<Running>, context: &mut Context) -> Result<Activity, Stop> {
        let Running { kernel, launch, record } = &mut *running;
        let activity = match kernel.run_slice(&mut KernelBus { context, launch }) {
            Err(halt) => return Err(stop_for(halt, record)),
            Ok(Progress::Busy) => Activity::Busy,
            Ok(Progress::Polling) => Activity::Polling,
            Ok(Progress::Done) => {
                self.complete(context, record.signal, |end_ns| Event::Dispatch { start: record, end_ns })?;
                return Ok(Activity::Busy);
            }
        };
        self.running = Some(running);
        Ok(activity)
    }

    /// Gives the slot back to the producers. It keeps all but its type, as on hardware.
    fn release_slot(&mut self, context: &Context) -> Result<(), MemoryFault> {
        context.memory.write(self.slot(), TYPE_INVALID)?;
        let step = if context.options.read_index == ReadIndex::By8 { 8 } else { 1 };
        self.publish_read_index(context, (self.index + 1) / step * step)
    }

    fn publish_read_index(&mut self, context: &Context, read_index: u64) -> Result<(), MemoryFault> {
        if read_index > self.read_index {
            self.read_index = read_index;
            context.memory.write(self.ring.read_index_address, read_index)?;
        }
        Ok(())
    }

    /// Ends the packet in hand. The log comes first, so that whoever sees the signal or the read index finds it there.
    fn complete<'a>(
        &mut self,
        context: &mut Context,
        signal: u64,
        event: impl FnOnce(u64) -> Event<'a>,
    ) -> Result<(), MemoryFault> {
        let end = context.gpu.ticks();
        let start = self.start_ticks.take().unwrap_or(end);
        context.log(event(context.gpu.ticks_to_ns(end)));
        let profiling = match self.profiling {
            Some(latched) => latched,
            None => {
                *self.profiling.insert(context.memory.read::<u32>(self.field(PROPERTIES))? & PROPERTY_PROFILING != 0)
            }
        };
        // A slot that was given back at launch may hold a new packet by now.
        if self.read_index <= self.index {
            self.release_slot(context)?;
        }
        self.index += 1;
        let Some(signal) = Signal::from_handle(signal) else { return Ok(()) };
        if profiling {
            signal.stamp(&context.memory, start, end)?;
        }
        signal.change(context, &|value| value.wrapping_sub(1))
    }
}

fn stop_for(halt: Halt, dispatch: &Dispatch) -> Stop {
    match halt {
        Halt::Fault(fault) => Stop::Fault(fault),
        Halt::Trap { id: TRAP_ABORT, .. } => Stop::Error(QueueError::WAVE_ABORT),
        Halt::Trap { .. } => Stop::Error(QueueError::WAVE_TRAP),
        Halt::Unsupported(what) => {
            Stop::Unsupported(format!("{what}, in kernel {}", dispatch.kernel.as_deref().unwrap_or("(unnamed)")))
        }
    }
}

struct KernelBus<'a, 'b> {
    context: &'a mut Context<'b>,
    launch: &'a Launch,
}

impl Bus for KernelBus<'_, '_> {
    fn read(&mut self, address: u64, bytes: &mut [u8]) -> Result<(), MemoryFault> {
        // A kernel reads its packet as it was launched, even if the slot has been reused.
        let in_packet = self.launch.packet.get(address.wrapping_sub(self.launch.packet_address) as usize..);
        match in_packet.and_then(|rest| rest.get(..bytes.len())) {
            Some(part) => bytes.copy_from_slice(part),
            None => self.context.memory.read_bytes(address, bytes)?,
        }
        Ok(())
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), MemoryFault> {
        self.context.memory.write_bytes(address, bytes)
    }

    fn update(&mut self, address: u64, size: usize, change: &dyn Fn(u64) -> u64) -> Result<u64, MemoryFault> {
        self.context.memory.update(address, size, change)
    }

    fn clock(&self) -> u64 {
        self.context.gpu.ticks()
    }

    fn interrupt(&mut self, event_id: u32) {
        self.context.events.interrupt_by_low_byte(event_id as u8);
    }
}
