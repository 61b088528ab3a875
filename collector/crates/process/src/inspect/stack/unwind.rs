//! One step up a stack, by the `.eh_frame` tables that even stripped libraries keep.

use gimli::{CfaRule, Register, RegisterRule, UnwindContext, X86_64};

use super::module::Module;
use crate::outside::Memory;

pub const COPIED_BYTES: u64 = 32 << 10;
/// A leaf function may keep what it saved below the stack pointer.
const RED_ZONE: u64 = 128;

/// This gives the words of a thread's stack. The innermost part is a copy, as that is what changes
/// when the thread goes on.
pub struct Stack<'a> {
    /// The process's memory has the rest of the stack, unless the thread has long moved on.
    memory: Option<&'a Memory>,
    start: u64,
    copy: Vec<u8>,
}

impl<'a> Stack<'a> {
    pub fn copy(memory: &'a Memory, sp: u64) -> Self {
        let (low, high) = memory.mapping(sp).map_or((sp, sp), |map| map.address);
        let start = sp.saturating_sub(RED_ZONE).max(low);
        let copy = memory
            .bytes(start, (high - start).min(COPIED_BYTES))
            .unwrap_or_default();
        Self {
            memory: Some(memory),
            start,
            copy,
        }
    }

    /// Takes a copy that starts at the stack pointer.
    pub fn with_copy(memory: &'a Memory, sp: u64, copy: Vec<u8>) -> Self {
        Self {
            memory: Some(memory),
            start: sp,
            copy,
        }
    }

    pub fn from_earlier(start: u64, copy: Vec<u8>) -> Self {
        Self {
            memory: None,
            start,
            copy,
        }
    }

    pub fn word(&self, address: u64) -> Option<u64> {
        let copied = || {
            self.copy
                .get(usize::try_from(address.checked_sub(self.start)?).ok()?..)?
                .first_chunk()
        };
        copied()
            .copied()
            .map(u64::from_le_bytes)
            .or_else(|| self.memory?.get(address).ok())
    }
}

/// These are the registers that unwinding follows from one frame to the next.
#[derive(Clone, Copy, Debug)]
pub struct Registers {
    pub pc: u64,
    pub sp: u64,
    /// The kernel does not show it for a thread that sleeps.
    pub bp: Option<u64>,
    /// The loader's lazy binding keeps its frame in this one.
    pub bx: Option<u64>,
}

/// A step is the result of unwinding one frame.
pub enum Step {
    Caller(Registers),
    /// The frame of a signal handler's return, above which the thread was interrupted anywhere.
    Interrupted(Registers),
    /// It needs the frame pointer. This is the address of the function in its file.
    NeedsFramePointer(u64),
}

/// Offsets in `ucontext_t`.
const SAVED_BP: u64 = 120;
const SAVED_BX: u64 = 128;
const SAVED_SP: u64 = 160;
const SAVED_PC: u64 = 168;

/// `address` is where the frame is in the module's file. There is no step from the outermost frame.
pub fn step(module: &Module, address: u64, now: Registers, stack: &Stack) -> Option<Step> {
    let (entry, tables) = module.unwinding(address)?;
    if entry.is_signal_trampoline() {
        let saved = |offset| stack.word(now.sp.wrapping_add(offset));
        let pc = saved(SAVED_PC)?;
        let sp = saved(SAVED_SP)?;
        return Some(Step::Interrupted(Registers {
            pc,
            sp,
            bp: saved(SAVED_BP),
            bx: saved(SAVED_BX),
        }));
    }
    let mut context = UnwindContext::new();
    let row = entry
        .unwind_info_for_address(&tables.frames, &tables.bases, &mut context, address)
        .ok()?;
    let CfaRule::RegisterAndOffset { register, offset } = *row.cfa() else {
        return by_frame_pointer(now, stack);
    };
    let base = match (register, now.bp) {
        (X86_64::RSP, _) => now.sp,
        (X86_64::RBP, Some(bp)) => bp,
        (X86_64::RBP, None) => return Some(Step::NeedsFramePointer(entry.initial_address())),
        (X86_64::RBX, _) => now.bx?,
        _ => return None,
    };
    let sp = base.wrapping_add_signed(offset);
    let restore = |register: Register, unchanged| match row.register(register) {
        // An epilogue has popped it already, and the copy does not reach below the stack pointer.
        Some(RegisterRule::Offset(offset)) if sp.wrapping_add_signed(offset) < stack.start => {
            unchanged
        }
        Some(RegisterRule::Offset(offset)) => stack.word(sp.wrapping_add_signed(offset)),
        None | Some(RegisterRule::SameValue) => unchanged,
        Some(_) => None,
    };
    let bp = restore(X86_64::RBP, now.bp);
    let bx = restore(X86_64::RBX, now.bx);
    Some(Step::Caller(Registers {
        pc: restore(X86_64::RA, None)?,
        sp,
        bp,
        bx,
    }))
}

/// Steps by the frame pointer, for code that has no table, or one that takes more than arithmetic.
pub fn by_frame_pointer(now: Registers, stack: &Stack) -> Option<Step> {
    let bp = now.bp.filter(|&bp| bp >= now.sp)?;
    let pc = stack.word(bp.checked_add(8)?)?;
    Some(Step::Caller(Registers {
        pc,
        sp: bp + 16,
        bp: stack.word(bp),
        bx: None,
    }))
}
