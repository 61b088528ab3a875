//! What the device does to an `amd_signal_t`. Each field is written alone, as the host may be changing the others.

use std::collections::VecDeque;

use super::Context;
use crate::gpu::now_ns;
use crate::inject::Fault;
use crate::isa::MemoryFault;
use crate::memory::Memory;

const VALUE: u64 = 8;
const EVENT_MAILBOX: u64 = 16;
const EVENT_ID: u64 = 24;
const START_TICKS: u64 = 32;
const END_TICKS: u64 = 40;

/// How long a signal is held back before its interrupt is lost: at least, and at most if nobody sleeps on it.
const DROWSE_NS: [u64; 2] = [100_000_000, 2_000_000_000];

#[derive(Clone, Copy)]
pub struct Signal(u64);

impl Signal {
    pub fn from_handle(handle: u64) -> Option<Self> {
        (handle != 0).then_some(Self(handle))
    }

    pub fn from_value_address(address: u64) -> Self {
        Self(address.wrapping_sub(VALUE))
    }

    fn field(self, offset: u64) -> u64 {
        self.0.saturating_add(offset)
    }

    pub fn value(self, memory: &Memory) -> Result<i64, MemoryFault> {
        memory.read(self.field(VALUE))
    }

    fn event(self, memory: &Memory) -> Result<Option<(u64, u32)>, MemoryFault> {
        let mailbox: u64 = memory.read(self.field(EVENT_MAILBOX))?;
        (mailbox != 0)
            .then(|| Ok((mailbox, memory.read(self.field(EVENT_ID))?)))
            .transpose()
    }

    /// Changes the value, and returns the event that wakes whoever sleeps on it.
    pub fn change(
        self,
        memory: &Memory,
        change: &dyn Fn(u64) -> u64,
    ) -> Result<Option<u32>, MemoryFault> {
        // The host may destroy the signal as soon as it sees the new value.
        let event = self.event(memory)?;
        memory.update(self.field(VALUE), 8, change)?;
        event
            .map(|(mailbox, event)| memory.write(mailbox, u64::from(event)).map(|()| event))
            .transpose()
    }
}

/// A queue's completions on their way to the host. Only an injected fault keeps any here.
#[derive(Default)]
pub struct Completions {
    signals: VecDeque<Completion>,
    interrupts: Vec<u32>,
}

#[derive(Clone, Copy)]
struct Completion {
    signal: Signal,
    ticks: Option<[u64; 2]>,
    time_ns: u64,
}

impl Completions {
    pub fn are_disturbed(context: &Context) -> bool {
        context.suffers(Fault::LostSignal) || context.suffers(Fault::LostInterrupt)
    }

    /// Stamps `signal` with the start and end `ticks`, decrements it and wakes its waiters.
    pub fn send(
        &mut self,
        context: &mut Context,
        signal: Signal,
        ticks: Option<[u64; 2]>,
    ) -> Result<(), MemoryFault> {
        self.signals.push_back(Completion {
            signal,
            ticks,
            time_ns: now_ns(),
        });
        self.deliver(context)
    }

    /// Lets through what no fault holds back.
    pub fn deliver(&mut self, context: &mut Context) -> Result<(), MemoryFault> {
        while let Some(&completion @ Completion { signal, ticks, .. }) = self.signals.front()
            && !self.is_held(context, completion)?
        {
            self.signals.pop_front();
            if let Some([start, end]) = ticks {
                context.memory.write(signal.field(START_TICKS), start)?;
                context.memory.write(signal.field(END_TICKS), end)?;
            }
            self.interrupts
                .extend(signal.change(&context.memory, &|value| value.wrapping_sub(1))?);
        }
        if !context.suffers(Fault::LostInterrupt) {
            for event in self.interrupts.drain(..) {
                context.events.interrupt(event);
            }
        }
        Ok(())
    }

    fn is_held(&self, context: &Context, completion: Completion) -> Result<bool, MemoryFault> {
        // A waiter polls before it sleeps, and would not miss an interrupt that was lost so early.
        if context.suffers(Fault::LostInterrupt)
            && self.interrupts.is_empty()
            && let Some((_, event)) = completion.signal.event(&context.memory)?
            && now_ns() - completion.time_ns
                < DROWSE_NS[usize::from(!context.events.has_sleeper(event))]
        {
            return Ok(true);
        }
        Ok(context.suffers(Fault::LostSignal))
    }
}
