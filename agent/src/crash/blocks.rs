//! Tells the collector which memory a GPU can reach, so that it can say what lay at a faulting address.

use crate::{
    agent,
    api_trace::device,
    clock,
    hsa::{
        Status,
        memory::{Pool, allocated_bytes},
    },
    link::Link,
    stacks,
};
use gpu_trace_common::{
    crash::{Block, BlockChange, Refused},
    timeline::{Device, DeviceKind},
};
use std::cell::Cell;
use zerocopy::FromZeros;

thread_local! {
    /// Whether a refusal has been reported since the thread last began a call of HIP's that allocates.
    static HAS_REPORTED: Cell<bool> = const { Cell::new(false) };
}

/// Only an allocation has a `pool`. A removal must be reported before it is made, as another thread may be given the
/// same address at once.
pub fn changed(change: BlockChange, address: u64, bytes: u64, pool: Option<Pool>) {
    send(change, address, address, bytes, pool);
}

/// Must be called before the block is freed. Its size is sent too, as it may be older than the recording.
pub fn freed(address: u64) {
    let bytes = agent::with(|agent| match agent.queues.is_dormant() {
        true => None,
        false => allocated_bytes(address),
    });
    changed(
        BlockChange::Removed,
        address,
        bytes.flatten().unwrap_or(0),
        None,
    );
}

pub fn pinned(address: usize, gpu_address: usize, bytes: usize) {
    send(
        BlockChange::Pinned,
        address as u64,
        gpu_address as u64,
        bytes as u64,
        None,
    );
}

pub fn handle_mapped(handle: u64, address: usize, bytes: usize) {
    send(
        BlockChange::HandleMapped,
        handle,
        address as u64,
        bytes as u64,
        None,
    );
}

fn send(change: BlockChange, address: u64, gpu_address: u64, bytes: u64, pool: Option<Pool>) {
    agent::with(|agent| {
        if !agent.queues.is_dormant() {
            let block = Block {
                time: clock::now(),
                address,
                gpu_address,
                bytes,
                device: owner(pool),
                change: change as u32,
                stack: stacks::current(agent),
            };
            agent.link.send(&block, &[]);
        }
    });
}

pub fn runtime_opened(link: &Link) {
    let block = Block {
        change: BlockChange::RuntimeOpened as u32,
        ..Block::new_zeroed()
    };
    link.send(&block, &[]);
}

/// Takes the status of an allocation that has failed.
pub fn refused(pool: Pool, bytes: u64, status: Status) {
    const INVALID_ALLOCATION: Status = 0x1003;
    const OUT_OF_RESOURCES: Status = 0x1008;
    let refusal = agent::with(|_| {
        let capacity = pool.bytes() as u64;
        let is_for_room =
            status == OUT_OF_RESOURCES || status == INVALID_ALLOCATION && bytes > capacity;
        let device = owner(Some(pool));
        (is_for_room && device.kind == DeviceKind::Gpu as u32).then_some(Refused {
            time: clock::now(),
            bytes,
            capacity,
            device,
            ..Refused::new_zeroed()
        })
    });
    if let Some(refusal) = refusal.flatten() {
        report(refusal);
    }
}

pub fn hip_allocation_begins() {
    HAS_REPORTED.set(false);
}

/// Takes the status of a call of HIP's for `bytes`. HIP refuses what is larger than the GPU without asking the runtime.
pub fn hip_allocation_ended(bytes: u64, status: u32) {
    const OUT_OF_MEMORY: u32 = 2;
    if status == OUT_OF_MEMORY && !HAS_REPORTED.get() {
        report(Refused {
            time: clock::now(),
            bytes,
            ..Refused::new_zeroed()
        });
    }
}

fn report(refusal: Refused) {
    HAS_REPORTED.set(true);
    agent::with(|agent| {
        let stack = stacks::current(agent);
        !agent.queues.is_dormant() && agent.link.send(&Refused { stack, ..refusal }, &[])
    });
}

fn owner(pool: Option<Pool>) -> Device {
    pool.and_then(Pool::owner)
        .map_or_else(Device::new_zeroed, device)
}
