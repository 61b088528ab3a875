//! The device as a running kernel sees it.

use super::Context;
use crate::isa::{Bus, Launch, MemoryFault};

pub struct KernelBus<'a, 'b> {
    pub context: &'a mut Context<'b>,
    pub launch: &'a Launch,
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
