//! Takes PC samples, and stores them as ROCr's trap handler would (`trap_handler.s`, `hsa_ven_amd_pc_sampling.h`).

use super::Seat;
use crate::engine::{Context, Signal};
use crate::gpu::Gpu;
use crate::isa::{Class, Executed, ISSUE_CYCLES, MemoryFault, SHADER_CLOCK_MHZ};
use crate::layout::layouts;

/// One wave runs at a time here, and stands for this many on as many compute units.
const SPEED_UP: u64 = 256;
const SHORTEST_PERIOD: u64 = 64;

/// Offsets in the header of the two buffers.
const CAPACITY: u64 = 8;
const BUFFER_STATES: u64 = 16;
const SAMPLES: u64 = 64;

layouts! {
    BufferState[16] { written: u32, watermark: u32, done_signal: u64 }
    Sample[64] {
        pc: u64, exec: u64, workgroup: [u32; 3], wave_and_xcc: u32, hardware_id: u32, snapshot: [u32; 3], ticks: u64,
        correlation: u64,
    }
}

/// In the order of their buffers in the trap handler's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Method {
    HostTrap,
    Stochastic,
}

pub enum Outcome {
    Stored,
    /// The buffer was full, which the runtime reports.
    Lost,
}

/// What one process has reserved on one GPU.
pub struct Session {
    pub id: u32,
    pub pid: u32,
    pub gpu: Gpu,
    pub method: Method,
    /// In microseconds for host traps, and else in cycles.
    pub interval: u64,
    pub is_running: bool,
    /// The cycles that are still to run before the next sample.
    countdown: u64,
    random: u64,
}

impl Session {
    pub fn new(id: u32, pid: u32, gpu: Gpu, method: Method, interval: u64) -> Self {
        let mut session = Self {
            id,
            pid,
            gpu,
            method,
            interval,
            is_running: false,
            countdown: 0,
            random: 1,
        };
        session.countdown = session.next_period();
        session
    }

    pub fn setting(&self) -> (Method, u64) {
        (self.method, self.interval)
    }

    /// Whether it is taking samples from the waves that `pid` has on `gpu`.
    pub fn samples(&self, pid: u32, gpu: Gpu) -> bool {
        self.is_running && self.pid == pid && self.gpu == gpu
    }

    /// It varies by half each way, so that samples do not keep step with a loop, and alike in every run.
    fn next_period(&mut self) -> u64 {
        let unit = if self.method == Method::HostTrap {
            SHADER_CLOCK_MHZ
        } else {
            1
        };
        let mean = (self.interval.saturating_mul(unit) / SPEED_UP).max(SHORTEST_PERIOD);
        self.random = self
            .random
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        mean / 2 + (self.random >> 24) % (mean + 1)
    }

    /// Lets `cycles` pass, and returns those among them at which samples are due.
    pub fn advance(&mut self, cycles: u32) -> Vec<u32> {
        let mut due = Vec::new();
        while self.countdown < cycles.into() {
            due.push(self.countdown as u32);
            self.countdown += self.next_period();
        }
        self.countdown -= u64::from(cycles);
        due
    }
}

impl Method {
    /// Samples an instruction in its `cycle`. `None` if the process has given the trap handler no buffers.
    pub fn take(
        self,
        context: &mut Context,
        executed: &Executed,
        cycle: u32,
        ring_slot: u64,
    ) -> Result<Option<Outcome>, MemoryFault> {
        let header: u64 = match context
            .profilers
            .trap_memory
            .get(&(context.pid, context.gpu.index))
        {
            None | Some(0) => 0,
            Some(table) => context.memory.read(table.wrapping_add(8 * self as u64))?,
        };
        if header == 0 {
            return Ok(None);
        }
        let origin = executed.origin;
        let seat = Seat::of(executed.origin, context.gpu);
        let simd = origin.wave % 4;
        let slot = origin.wave / 4;
        let sample = Sample {
            pc: executed.pc,
            exec: executed.exec,
            workgroup: origin.workgroup,
            wave_and_xcc: origin.wave | (seat.xcc as u32) << 8,
            hardware_id: slot
                | simd << 4
                | (seat.compute_unit as u32) << 8
                | (seat.engine as u32) << 13,
            snapshot: match self {
                Self::HostTrap => [0; 3],
                Self::Stochastic => [snapshot(executed, cycle), executed.live_waves, 0],
            },
            ticks: context.gpu.ticks(),
            // A queue's doorbell has its number.
            correlation: u64::from(context.kfd_queue) << 32 | ring_slot,
        };
        store(context, header, sample).map(Some)
    }
}

fn store(context: &mut Context, header: u64, sample: Sample) -> Result<Outcome, MemoryFault> {
    let memory = &context.memory;
    let ticket = memory.update(header, 8, &|ticket| ticket.wrapping_add(1))?;
    let buffer = ticket >> 63;
    let place = ticket & u64::MAX >> 1;
    let capacity = u64::from(memory.read::<u32>(header + CAPACITY)?);
    if place >= capacity {
        return Ok(Outcome::Lost);
    }
    memory.write(
        header + SAMPLES + (buffer * capacity + place) * size_of::<Sample>() as u64,
        sample,
    )?;
    let state_address = header + BUFFER_STATES + buffer * size_of::<BufferState>() as u64;
    memory.update(state_address, 4, &|written| written + 1)?;
    let state: BufferState = memory.read(state_address)?;
    if state.written == state.watermark
        && let Some(done) = Signal::from_handle(state.done_signal)
        && let Some(event) = done.change(memory, &|_| 0)?
    {
        context.events.interrupt(event);
    }
    Ok(Outcome::Stored)
}

/// The first word of a stochastic sample. As on hardware, the field that does not apply has its last value.
fn snapshot(executed: &Executed, cycle: u32) -> u32 {
    const VALID: u32 = 1;
    const ISSUED: u32 = 2;
    const NO_INSTRUCTION: u32 = 13;
    const OTHER_WAIT: u32 = 7;
    if cycle < executed.cycles() - ISSUE_CYCLES {
        let reason = match executed.class {
            Class::Vector => 1,
            Class::Wait => 2,
            Class::Idle => 3,
            Class::Barrier => 4,
            _ => OTHER_WAIT,
        };
        return VALID | NO_INSTRUCTION << 3 | reason << 7;
    }
    let (kind, pipe) = match executed.class {
        Class::Vector => (0, 7),
        Class::Scalar | Class::ScalarMemory => (2, 5),
        Class::Buffer(_) => (3, 4),
        Class::Lds => (4, 3),
        Class::Flat(_) => (5, 2),
        Class::Message => (7, 0),
        Class::Barrier => (8, 0),
        Class::Branch { taken } => (9 + u32::from(taken), 0),
        Class::Jump => (11, 0),
        Class::Wait | Class::Idle | Class::Other => (12, 0),
    };
    VALID | ISSUED | kind << 3 | OTHER_WAIT << 7 | 1 << (10 + pipe)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::tests::GPU;

    #[test]
    fn samples_follow_the_cycles_that_ran() {
        use Method::*;
        for (method, interval, period) in [
            (Stochastic, 1 << 20, 4096),
            (Stochastic, 256, 64),
            (HostTrap, 512, 3400),
        ] {
            let mut session = Session::new(1, 1, GPU, method, interval);
            let samples: usize = (0..10 * period).map(|_| session.advance(100).len()).sum();
            assert!((970..1030).contains(&samples), "{samples} at {interval}");
        }
    }
}
