//! Tells from its machine code whether a thread is in a loop that asks the runtime if work has completed.
//!
//! Such a thread spends nearly all its time in a nap, so that its stack hardly ever shows the question.

use std::ops::RangeInclusive;

use gpu_trace_model::waits::Query;
use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic};

use super::{Callee, CodeAddress, Unwinder};

const MAX_FUNCTION_BYTES: u64 = 64 << 10;
/// Of the functions that a loop calls, so many are searched too.
const MAX_HELPERS: usize = 16;

/// What a function of the runtime asks about, if it is one that does not wait.
pub fn query_of(function: &str) -> Option<Query> {
    let queries = [
        ("hipEventQuery", Query::Event),
        ("hipStreamQuery", Query::Stream),
        ("hsa_signal_load", Query::Signal),
    ];
    let found = queries.iter().find(|(name, _)| function.starts_with(name));
    found.map(|&(_, query)| query)
}

impl Unwinder<'_> {
    /// What the loop around `pc` asks about, itself or through a function that it calls.
    pub fn query_in_loop(&mut self, pc: u64) -> Option<Query> {
        let location = self.locate(pc)?;
        let code = self.function_around(&location, location.address);
        let body = loop_around(&code, location.address)?;
        let in_loop = code.iter().filter(|it| body.contains(&it.ip()));
        let mut callees = self.callees(&location, in_loop);
        let helpers = callees.iter().filter_map(|callee| match callee {
            Callee::Local(address) => Some(*address),
            _ => None,
        });
        for helper in helpers.take(MAX_HELPERS).collect::<Vec<_>>() {
            let code = self.function_around(&location, helper);
            callees.extend(self.callees(&location, code.iter()));
        }
        let queries = callees.iter().filter_map(|callee| match callee {
            Callee::Import(name) => query_of(name),
            _ => None,
        });
        queries.min()
    }

    /// The instructions of the function at an address in the file of `module`.
    fn function_around(&self, module: &CodeAddress, address: u64) -> Vec<Instruction> {
        let Some((entry, ..)) = module.module().unwinding(address) else {
            return Vec::new();
        };
        let start = entry.initial_address();
        let length = entry.len().min(MAX_FUNCTION_BYTES);
        let code = self
            .memory
            .bytes(start.wrapping_add(module.load_delta), length)
            .unwrap_or_default();
        Decoder::with_ip(64, &code, start, DecoderOptions::NONE)
            .into_iter()
            .collect()
    }

    fn callees<'a>(
        &self,
        module: &CodeAddress,
        code: impl Iterator<Item = &'a Instruction>,
    ) -> Vec<Callee> {
        let calls = code.filter(|it| it.mnemonic() == Mnemonic::Call);
        let callee = |call: &Instruction| {
            self.callee(&CodeAddress {
                address: call.next_ip().wrapping_sub(1),
                ..module.clone()
            })
        };
        calls.filter_map(callee).collect()
    }
}

/// The code that backward jumps span, as far as they overlap those that span `address`.
fn loop_around(code: &[Instruction], address: u64) -> Option<RangeInclusive<u64>> {
    let start = code.first()?.ip();
    let jumps = code.iter().filter(|it| it.mnemonic() != Mnemonic::Call);
    let mut spans: Vec<_> = jumps
        .filter(|jump| (start..=jump.ip()).contains(&jump.near_branch_target()))
        .map(|jump| (jump.near_branch_target(), jump.next_ip().wrapping_sub(1)))
        .collect();
    spans.sort_unstable();
    let mut loops: Vec<RangeInclusive<u64>> = Vec::new();
    for (first, last) in spans {
        match loops.last_mut() {
            Some(open) if open.contains(&first) => *open = *open.start()..=last.max(*open.end()),
            _ => loops.push(first..=last),
        }
    }
    loops.into_iter().find(|body| body.contains(&address))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_loops_of_one_function_are_told_apart() {
        let nop = [0x90];
        let back_over_a_nop = [0x75, 0xfd];
        let code = [&nop[..], &back_over_a_nop, &nop, &nop, &back_over_a_nop].concat();
        let code: Vec<_> = Decoder::with_ip(64, &code, 100, DecoderOptions::NONE)
            .into_iter()
            .collect();
        assert_eq!(loop_around(&code, 100), Some(100..=102));
        assert_eq!(loop_around(&code, 103), None);
        assert_eq!(loop_around(&code, 105), Some(104..=106));
    }
}
