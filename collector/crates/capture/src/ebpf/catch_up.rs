//! Probes reach a new copy of the runtime some milliseconds late. What was launched by then is still in the rings.

use anyhow::{Result, ensure};
use gpu_trace_common::{
    aql::{self, Packet},
    hsa::Queue,
    record::Doorbell,
};
use gpu_trace_process::outside::ProcessHandle;

use crate::event::NOT_RUNG;

/// The packets in the queue at `address`, as if the main thread had rung for each at `time`.
pub fn packets(target: &ProcessHandle, address: u64, time: u64) -> Result<Vec<Doorbell>> {
    let memory = target.memory()?;
    let queue: Queue = memory.get(address)?;
    ensure!(queue.is_plausible(), "there is no queue at {address:#x}");
    let read_index: u64 = memory.get(address.wrapping_add(Queue::READ_INDEX_OFFSET))?;
    let slots = u64::from(queue.slots);
    let mut packets = Vec::new();
    for index in queue.write_index.saturating_sub(slots)
        ..queue.write_index.min(read_index.saturating_add(slots))
    {
        let packet: Packet = memory.get(queue.slot_address(index))?;
        if index < read_index || packet.kind() != aql::INVALID {
            let tid = target.pid();
            let value = NOT_RUNG;
            let queue_address = address;
            let Queue {
                id: queue, slots, ..
            } = queue;
            packets.push(Doorbell {
                time,
                tid,
                slots,
                queue_address,
                queue,
                value,
                read_index,
                index,
                packet,
            });
        }
    }
    // Producers have gone on meanwhile.
    let intact = memory
        .get::<Queue>(address)?
        .write_index
        .saturating_sub(slots);
    packets.retain(|packet| packet.index >= intact);
    Ok(packets)
}
