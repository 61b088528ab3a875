//! What the device does to an `amd_signal_t`. Each field is written alone, as the host may be changing the others.

use super::Context;
use crate::isa::MemoryFault;
use crate::memory::Memory;

const VALUE: u64 = 8;
const EVENT_MAILBOX: u64 = 16;
const EVENT_ID: u64 = 24;
const START_TICKS: u64 = 32;
const END_TICKS: u64 = 40;

#[derive(Clone, Copy)]
pub struct Signal(u64);

impl Signal {
    pub fn from_handle(handle: u64) -> Option<Self> {
        (handle != 0).then_some(Self(handle))
    }

    fn field(self, offset: u64) -> u64 {
        self.0.saturating_add(offset)
    }

    pub fn value(self, memory: &Memory) -> Result<i64, MemoryFault> {
        memory.read(self.field(VALUE))
    }

    pub fn stamp(self, memory: &Memory, start: u64, end: u64) -> Result<(), MemoryFault> {
        memory.write(self.field(START_TICKS), start)?;
        memory.write(self.field(END_TICKS), end)
    }

    /// Changes the value, and wakes whoever sleeps on it.
    pub fn change(self, context: &mut Context, change: &dyn Fn(u64) -> u64) -> Result<(), MemoryFault> {
        // The host may destroy the signal as soon as it sees the new value.
        let mailbox: u64 = context.memory.read(self.field(EVENT_MAILBOX))?;
        let event: u32 = if mailbox == 0 { 0 } else { context.memory.read(self.field(EVENT_ID))? };
        context.memory.update(self.field(VALUE), 8, change)?;
        if mailbox != 0 {
            context.memory.write(mailbox, u64::from(event))?;
            context.events.interrupt(event);
        }
        Ok(())
    }
}
