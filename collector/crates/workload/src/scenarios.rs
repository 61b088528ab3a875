//! What each [`Scenario`](crate::Scenario) does.

use std::{fs, io, ops::Range, path::PathBuf, thread, time::Duration};

use gpu_trace_common::aql::{BARRIER_AND, DISPATCH, Packet};
use nix::time::{ClockId, clock_gettime};
use zerocopy::FromZeros;

use crate::{
    Failure, Order, Packets, Released, Sum, Survey, Task, Work, code_object,
    hsa::{self, Arguments, Buffer, Queue, Runtime, Signal},
    kernel,
};

/// The work-items of each launch.
pub const ITEMS: u32 = 2048;
pub const BUFFER_BYTES: usize = 1 << 20;
pub const KERNELS_BEFORE_BARRIER: u64 = 20;

const WORKGROUP: u16 = 256;
/// How long the device is given to do what it should not.
const PAUSE: Duration = Duration::from_millis(100);

/// Holds the kernel, its buffer and a queue on one GPU.
struct Program {
    runtime: &'static Runtime,
    buffer: Buffer,
    queue: Queue,
    dispatch: Packet,
    done: Signal,
    launches: u32,
    upload: Range<u64>,
}

pub fn survey(order: &Order, counting_libraries: &[PathBuf]) -> Result<Survey, Failure> {
    let runtime = Runtime::start(&order.runtime, order.patience)?;
    let gpus = runtime.agents()?.into_iter().filter(|agent| agent.is_gpu);
    Ok(Survey {
        runtime_version: runtime.version(),
        can_count: counting_libraries.iter().any(|path| hsa::can_load(path)),
        gpus: gpus.map(|gpu| (gpu.name, gpu.node)).collect(),
    })
}

pub fn packets(order: &Order) -> Result<Packets, Failure> {
    let mut program = Program::new(order)?;
    let first = program.launch()?;
    let published = program.packet_for(program.done);

    let mut stamped = Vec::new();
    for _ in 0..16 {
        let signal = Signal::new(program.runtime)?;
        let index = program.write(signal)?;
        program.queue.announce(index);
        signal.wait(Task::Kernel)?;
        stamped.push((signal, signal.ticks()));
    }

    // The device is told of one packet, and has every chance to fetch the next with it.
    let original = Signal::new(program.runtime)?;
    let replacement = Signal::new(program.runtime)?;
    program.done.set(1);
    let told = program.write(program.done)?;
    let untold = program.write(original)?;
    program.queue.announce(told);
    program.done.wait(Task::Kernel)?;
    thread::sleep(PAUSE);
    let waits_for_doorbell = !original.is_done();
    program.queue.replace_signal(untold, replacement);
    program.queue.announce(untold);
    program.launch()?;

    let consumed = program.queue.read(first);
    Ok(Packets {
        sum: program.sum()?,
        waits_for_doorbell,
        takes_late_edit: replacement.is_done() && !original.is_done(),
        keeps_consumed_packet: consumed.dispatch() == published.dispatch()
            && consumed.completion_signal == published.completion_signal,
        ticks: Vec::from_iter(stamped.iter().map(|&(signal, then)| (then, signal.ticks()))),
    })
}

pub fn work(order: &Order) -> Result<Work, Failure> {
    let mut program = Program::new(order)?;
    let mut kernels = Vec::new();
    for _ in 0..4 {
        let start = now();
        program.launch()?;
        kernels.push(start..now());
    }
    let start = now();
    let sum = program.sum()?;
    Ok(Work {
        sum,
        kernels,
        copies: vec![program.upload, start..now()],
    })
}

pub fn steady(order: &Order) -> Result<Released, Failure> {
    let mut program = Program::new(order)?;
    let release = release_at_end_of_input(program.runtime)?;
    let sleeper = thread::spawn(move || sleep_until(release));
    program.launch()?;
    say_ready(order);
    while !release.is_done() {
        program.launch()?;
        thread::sleep(Duration::from_millis(5));
    }
    program.launch()?;
    Ok(Released {
        sum: program.sum()?,
        woke_early: sleeper.join().expect("it only sleeps"),
    })
}

pub fn held(order: &Order) -> Result<Released, Failure> {
    let mut program = Program::new(order)?;
    for _ in 0..KERNELS_BEFORE_BARRIER {
        program.launch()?;
    }
    let release = release_at_end_of_input(program.runtime)?;
    let barrier: Packet =
        zerocopy::transmute!([BARRIER_AND.into(), release.handle, 0, 0, 0, 0, 0, 0]);
    program.queue.submit(barrier.isolated())?;
    program.done.set(1);
    let index = program.write(program.done)?;
    program.queue.announce(index);
    say_ready(order);
    let woke_early = sleep_until(release);
    program.done.wait(Task::Barrier)?;
    Ok(Released {
        sum: program.sum()?,
        woke_early,
    })
}

impl Program {
    fn new(order: &Order) -> Result<Self, Failure> {
        let runtime = Runtime::start(&order.runtime, order.patience)?;
        let agents = runtime.agents()?;
        // The runtime lists its CPUs first.
        let cpu = agents.first().ok_or(Failure::NoGpu)?;
        let gpu = agents
            .iter()
            .find(|it| it.is_gpu && it.name == order.target);
        let (gpu, code) = gpu
            .zip(code_object::build(&order.target))
            .ok_or(Failure::NoGpu)?;
        let kernel_object = runtime.load(gpu, code.leak(), kernel::NAME)?;
        let mut buffer = Buffer::new(runtime, cpu, gpu, BUFFER_BYTES / size_of::<u32>())?;
        let dispatch = Packet {
            header: DISPATCH.into(),
            setup: 1,
            workgroup: [WORKGROUP, 1, 1],
            grid: [ITEMS, 1, 1],
            kernel_object,
            kernarg_address: Arguments::new(&buffer, cpu, gpu)?.address,
            ..Packet::new_zeroed()
        };
        let words = pattern();
        let start = now();
        buffer.upload(&words)?;
        Ok(Self {
            upload: start..now(),
            runtime,
            buffer,
            queue: Queue::new(runtime, gpu)?,
            dispatch: dispatch.isolated(),
            done: Signal::new(runtime)?,
            launches: 0,
        })
    }

    fn packet_for(&self, signal: Signal) -> Packet {
        Packet {
            completion_signal: signal.handle,
            ..self.dispatch
        }
    }

    /// Writes a launch that has yet to be announced.
    fn write(&mut self, signal: Signal) -> Result<u64, Failure> {
        self.launches += 1;
        self.queue.write(self.packet_for(signal))
    }

    /// Runs the kernel to its end, and returns the index of its packet.
    fn launch(&mut self) -> Result<u64, Failure> {
        self.done.set(1);
        self.launches += 1;
        let index = self.queue.submit(self.packet_for(self.done))?;
        self.done.wait(Task::Kernel)?;
        Ok(index)
    }

    fn sum(&mut self) -> Result<Sum, Failure> {
        let words = self.buffer.download()?;
        let others = words.iter().zip(pattern()).skip(1);
        Ok(Sum {
            expected: self.launches.wrapping_mul(ITEMS),
            found: words[0],
            damaged_words: others.filter(|&(&found, sent)| found != sent).count(),
        })
    }
}

/// The buffer's first content. It starts with 0, and any two words together are too large to pass for an address.
fn pattern() -> Vec<u32> {
    let count = (BUFFER_BYTES / size_of::<u32>()) as u32;
    let mut words: Vec<_> = (0..count)
        .map(|position| position << 1 | 0x8181_8181)
        .collect();
    words[0] = 0;
    words
}

/// The input also ends if the process that started us dies.
fn release_at_end_of_input(runtime: &'static Runtime) -> Result<Signal, Failure> {
    let release = Signal::new(runtime)?;
    thread::spawn(move || {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        release.set(0);
    });
    Ok(release)
}

/// Returns whether the sleep ended too soon.
fn sleep_until(release: Signal) -> bool {
    let mut woke_early = false;
    while !release.sleep() {
        woke_early = true;
    }
    woke_early
}

fn say_ready(order: &Order) {
    fs::write(&order.ready, "").expect("the folder is ours");
}

fn now() -> u64 {
    let now = clock_gettime(ClockId::CLOCK_BOOTTIME).expect("Linux has CLOCK_BOOTTIME");
    Duration::from(now).as_nanos() as u64
}
