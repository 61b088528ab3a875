//! Finds launches where there is neither eBPF nor an agent, by reading each process's queues over and over.
//!
//! A packet's body stays in its slot until the ring comes round, so its kernel and shape are exact. Its time is that of
//! the poll, and its thread is unknown. `merge` counts the packets that were overwritten between two polls as lost.

use std::{
    collections::{HashMap, HashSet},
    sync::mpsc::{self, Receiver, SyncSender},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use gpu_trace_common::{aql, hsa, record::Doorbell};
use gpu_trace_process::{
    clock::now,
    inspect::compute_queues,
    outside::{Memory, ProcessHandle, Runtime, thread_cpu_time},
};
use zerocopy::{FromZeros, IntoBytes};

use crate::{
    event::{Event, Events, NOT_RUNG, Source},
    tracees::Tracees,
};

const PERIOD: Duration = Duration::from_millis(10);
const SEARCH_PERIOD: Duration = Duration::from_millis(200);
/// A search for queues is followed by a rest that is so many times as long.
const SEARCH_REST: u32 = 50;
const LONGEST_REST: Duration = Duration::from_secs(2);
/// An invalid slot at the read index has been consumed, or is yet to be written. After this long it is the former.
const WRITING: Duration = Duration::from_secs(1);
/// How many polls may wait for the recording, before their thread does.
const BACKLOG: usize = 16;

/// This source has a thread for each process, as a sick one can block a read for ever.
#[derive(Default)]
pub struct PollingSource {
    processes: HashMap<u32, Receiver<Vec<Event>>>,
}

impl PollingSource {
    /// Of a process that `is_older` than the recording, the packets that have run already are left out.
    pub fn add(&mut self, pid: u32, is_older: bool, events: &mut Events) {
        let (sender, receiver) = mpsc::sync_channel(BACKLOG);
        let poll = move || {
            if let Err(error) = poll_until_the_end(pid, is_older, &sender) {
                let _ = sender.send(vec![cannot_poll(pid, &error)]);
            }
        };
        match thread::Builder::new().name("poll".into()).spawn(poll) {
            Ok(_) => _ = self.processes.insert(pid, receiver),
            Err(error) => events.push(cannot_poll(pid, &error.into())),
        }
    }

    pub fn drain(&mut self, tracees: &Tracees, events: &mut Events) {
        // An agent sees more, and a thread ends when its receiver is dropped.
        self.processes.retain(|&pid, receiver| {
            if tracees.has_link(pid) {
                return false;
            }
            for event in receiver.try_iter().take(BACKLOG).flatten() {
                events.push(event);
            }
            tracees.has_pid(pid)
        });
    }
}

fn cannot_poll(pid: u32, error: &anyhow::Error) -> Event {
    Event::Remark(format!(
        "The queues of process {pid} cannot be polled: {error:#}."
    ))
}

fn poll_until_the_end(pid: u32, is_older: bool, sender: &SyncSender<Vec<Event>>) -> Result<()> {
    let target = ProcessHandle::open(pid)?;
    let mut process = PolledProcess {
        memory: target.memory()?,
        target,
        runtimes: Vec::new(),
        queues: HashMap::new(),
        code: HashMap::new(),
        kernels: HashSet::new(),
    };
    let mut events = Events::default();
    let mut next_search = Instant::now();
    let mut skips_history = is_older;
    loop {
        if Instant::now() >= next_search {
            let start = thread_cpu_time();
            if process.search(skips_history).is_err() {
                // It has ended, which the recording finds out by itself.
                return Ok(());
            }
            skips_history = false;
            let rest = (thread_cpu_time() - start) * SEARCH_REST;
            next_search = Instant::now() + rest.clamp(SEARCH_PERIOD, LONGEST_REST);
        }
        process.poll(&mut events);
        if sender.send(events.take()).is_err() {
            return Ok(());
        }
        thread::sleep(PERIOD);
    }
}

struct PolledProcess {
    target: ProcessHandle,
    memory: Memory,
    runtimes: Vec<Runtime>,
    /// By address.
    queues: HashMap<u64, PolledQueue>,
    /// The URI of each code object that has been reported, by its load delta.
    code: HashMap<u64, String>,
    /// The kernels that have been launched since the code objects were last listed.
    kernels: HashSet<u64>,
}

struct PolledQueue {
    id: u64,
    /// Every packet below this one has been reported, or is gone.
    next: u64,
    /// When an invalid slot first held the reports up, and the write index at that time.
    held_up: Option<(Instant, u64)>,
}

impl PolledProcess {
    fn search(&mut self, skips_history: bool) -> Result<()> {
        self.memory = self.target.memory()?;
        self.runtimes = self.target.runtimes(&self.memory);
        // An address may have gone to another code object.
        self.kernels.clear();
        for address in compute_queues(&self.target, &self.memory) {
            let Ok((read_index, queue)) = read_header(&self.memory, address) else {
                continue;
            };
            if self.queues.get(&address).is_none_or(|it| it.id != queue.id) {
                let new = PolledQueue {
                    id: queue.id,
                    next: if skips_history { read_index } else { 0 },
                    held_up: None,
                };
                self.queues.insert(address, new);
            }
        }
        Ok(())
    }

    fn poll(&mut self, events: &mut Events) {
        let pid = self.target.pid();
        let mut packets = Vec::new();
        for (&address, queue) in &mut self.queues {
            // A queue that has been destroyed cannot be read.
            if let Ok(new) = queue.new_packets(&self.memory, address, pid) {
                packets.extend(new);
            }
        }
        let mut has_new_kernel = false;
        for dispatch in packets.iter().filter_map(|it| it.packet.dispatch()) {
            has_new_kernel |= self.kernels.insert(dispatch.kernel_object);
        }
        if has_new_kernel {
            self.report_new_code(events);
        }
        for packet in &packets {
            events.record(Source::Ebpf, pid, packet);
        }
    }

    fn report_new_code(&mut self, events: &mut Events) {
        // The list's newest entries may lie in mappings that are newer than the last search.
        let newer = self.target.memory();
        let memory = newer.as_ref().unwrap_or(&self.memory);
        for code in self.runtimes.iter().flat_map(|it| it.code_objects(memory)) {
            if self.code.get(&code.load_delta) != Some(&code.uri) {
                events.push(Event::Code {
                    pid: self.target.pid(),
                    load_delta: code.load_delta,
                    symbols: self.target.symbols(&code).ok(),
                });
                self.code.insert(code.load_delta, code.uri);
            }
        }
    }
}

impl PolledQueue {
    fn new_packets(&mut self, memory: &Memory, address: u64, pid: u32) -> Result<Vec<Doorbell>> {
        let (read_index, queue) = read_header(memory, address)?;
        ensure!(queue.id == self.id, "another queue has taken its place");
        let slots = u64::from(queue.slots);
        // Producers may have reserved more than fits, and wait for room.
        let end = queue.write_index.min(read_index.saturating_add(slots));
        let start = self.next.max(end.saturating_sub(slots));
        if start >= end {
            return Ok(Vec::new());
        }
        let until_wrap = (end - start).min(slots - start % slots);
        let packet_bytes = size_of::<aql::Packet>() as u64;
        let mut bytes = memory.bytes(queue.slot_address(start), until_wrap * packet_bytes)?;
        bytes.extend(memory.bytes(queue.ring, (end - start - until_wrap) * packet_bytes)?);
        // Producers have gone on meanwhile, into slots that the device has left.
        let (later_read_index, later) = read_header(memory, address)?;
        let intact = later
            .write_index
            .saturating_sub(slots)
            .min(later_read_index);

        let time = now();
        let mut packets = Vec::new();
        for (index, bytes) in (start..end).zip(bytes.chunks_exact(packet_bytes as usize)) {
            let mut packet = aql::Packet::new_zeroed();
            packet.as_mut_bytes().copy_from_slice(bytes);
            let is_written = index < read_index || packet.kind() != aql::INVALID;
            if !is_written && !self.has_waited_for(index, end) {
                break;
            }
            self.next = index + 1;
            if index >= intact {
                packets.push(Doorbell {
                    time,
                    tid: pid,
                    slots: queue.slots,
                    queue_address: address,
                    queue: queue.id,
                    value: NOT_RUNG,
                    read_index,
                    index,
                    packet,
                });
            }
        }
        Ok(packets)
    }

    fn has_waited_for(&mut self, index: u64, end: u64) -> bool {
        match self.held_up {
            Some((since, end_then)) if index < end_then => since.elapsed() >= WRITING,
            _ => {
                self.held_up = Some((Instant::now(), end));
                false
            }
        }
    }
}

/// The read index is read first, so that every packet below it is below the write index too.
fn read_header(memory: &Memory, address: u64) -> Result<(u64, hsa::Queue)> {
    let read_index = memory.get(address.wrapping_add(hsa::Queue::READ_INDEX_OFFSET))?;
    let queue: hsa::Queue = memory.get(address)?;
    ensure!(queue.is_plausible(), "there is no queue at {address:#x}");
    Ok((read_index, queue))
}
