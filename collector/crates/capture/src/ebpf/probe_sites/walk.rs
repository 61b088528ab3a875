//! Follows a function's first instructions, through thunks, to a cheap place for a probe.
//!
//! The kernel emulates a push, a jump or a call. Any other instruction is single-stepped, at ten times the cost.

use iced_x86::{
    FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
};

const MAX_STEPS: usize = 64;

/// A value is what is known of a register.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value {
    Unknown,
    /// What this register held at the start, plus an offset.
    Given(Register, i64),
    Address(u64),
}

/// A spot is an instruction that the walk has reached, with what the registers hold there.
#[derive(Clone, Copy, Debug)]
pub struct Spot {
    pub address: u64,
    /// The start of the function that it is in.
    pub function: u64,
    registers: [Value; 16],
}

/// The first emulated instruction, if `suits` accepts the registers there. Failing that, the last function
/// start that it accepts. `load` gives what is known of memory.
pub fn to_probe_site(
    start: u64,
    decode: impl Fn(u64) -> Option<Instruction>,
    load: impl Fn(Value) -> Value,
    suits: impl Fn(&Spot) -> bool,
) -> Option<Spot> {
    let registers = std::array::from_fn(|number| Value::Given(Register::RAX + number as u32, 0));
    let mut spot = Spot {
        address: start,
        function: start,
        registers,
    };
    let mut best = None;
    for _ in 0..MAX_STEPS {
        let Some(instruction) = decode(spot.address) else {
            break;
        };
        let is_emulated = instruction.is_jcc_short_or_near()
            || instruction.is_call_near()
            || (instruction.mnemonic() == Mnemonic::Push
                && instruction.op0_kind() == OpKind::Register);
        if (is_emulated || spot.address == spot.function) && suits(&spot) {
            best = Some(spot);
        }
        if is_emulated || spot.step(&instruction, &load).is_none() {
            break;
        }
    }
    best
}

impl Spot {
    pub fn get(&self, register: Register) -> Value {
        if register.is_gpr64() {
            self.registers[register.number()]
        } else {
            Value::Unknown
        }
    }

    pub fn is_intact(&self, register: Register) -> bool {
        self.get(register) == Value::Given(register, 0)
    }

    /// `None` at an instruction that a probe must come before: a store, or a branch to who knows where.
    fn step(&mut self, instruction: &Instruction, load: &impl Fn(Value) -> Value) -> Option<()> {
        let operand = |position| match instruction.op_kind(position) {
            OpKind::Register => self.get(instruction.op_register(position)),
            OpKind::Memory => load(self.address_in(instruction)),
            OpKind::NearBranch64 => Value::Address(instruction.near_branch64()),
            _ => Value::Unknown,
        };
        let immediate = || instruction.try_immediate(1).ok().map(|value| value as i64);
        let result = match instruction.mnemonic() {
            Mnemonic::Jmp => {
                let Value::Address(target) = operand(0) else {
                    return None;
                };
                self.address = target;
                self.function = target;
                return Some(());
            }
            _ if instruction.flow_control() != FlowControl::Next => return None,
            Mnemonic::Mov => operand(1),
            Mnemonic::Lea => self.address_in(instruction),
            Mnemonic::Add => immediate().map_or(Value::Unknown, |amount| operand(0).plus(amount)),
            Mnemonic::Sub => immediate().map_or(Value::Unknown, |amount| {
                operand(0).plus(amount.wrapping_neg())
            }),
            _ => Value::Unknown,
        };

        let writes =
            |access| !matches!(access, OpAccess::None | OpAccess::Read | OpAccess::CondRead);
        let mut factory = InstructionInfoFactory::new();
        let info = factory.info(instruction);
        if info
            .used_memory()
            .iter()
            .any(|used| writes(used.access()) && used.access() != OpAccess::NoMemAccess)
        {
            return None;
        }
        for used in info
            .used_registers()
            .iter()
            .filter(|used| writes(used.access()) && used.register().is_gpr())
        {
            let whole = used.register().full_register();
            self.registers[whole.number()] = if instruction.op0_register() == whole {
                result
            } else {
                Value::Unknown
            };
        }
        self.address = instruction.next_ip();
        Some(())
    }

    fn address_in(&self, instruction: &Instruction) -> Value {
        match (
            instruction.is_ip_rel_memory_operand(),
            instruction.memory_index(),
        ) {
            (true, _) => Value::Address(instruction.ip_rel_memory_address()),
            (_, Register::None) => self
                .get(instruction.memory_base())
                .plus(instruction.memory_displacement64() as i64),
            _ => Value::Unknown,
        }
    }
}

impl Value {
    fn plus(self, amount: i64) -> Self {
        match self {
            Self::Unknown => self,
            Self::Given(register, offset) => Self::Given(register, offset.wrapping_add(amount)),
            Self::Address(address) => Self::Address(address.wrapping_add_signed(amount)),
        }
    }
}

#[cfg(test)]
mod tests {
    use iced_x86::{Decoder, DecoderOptions};

    use super::*;

    const ENDBR64: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];
    const SUB_72_FROM_RDI: &[u8] = &[0x48, 0x83, 0xef, 0x48];
    const JUMP_OVER_ONE_BYTE: &[u8] = &[0xeb, 0x01, 0xcc];
    const CLEAR_ESI: &[u8] = &[0x31, 0xf6];
    const STORE_RSI_AT_RAX: &[u8] = &[0x48, 0x89, 0x30];
    const JUMP_IF_EQUAL: &[u8] = &[0x74, 0x00];

    /// The site's address, and `rdi` there.
    fn site(code: &[&[u8]]) -> (u64, Value) {
        let code = code.concat();
        let decode = |at: u64| {
            Decoder::with_ip(64, &code[at as usize..], at, DecoderOptions::NONE)
                .iter()
                .next()
        };
        let spot = to_probe_site(
            0,
            decode,
            |_| Value::Unknown,
            |spot| spot.is_intact(Register::RSI),
        )
        .unwrap();
        (spot.address, spot.get(Register::RDI))
    }

    #[test]
    fn a_thunk_is_followed_to_the_first_emulated_instruction() {
        let found = site(&[SUB_72_FROM_RDI, JUMP_OVER_ONE_BYTE, ENDBR64, JUMP_IF_EQUAL]);
        assert_eq!(found, (11, Value::Given(Register::RDI, -72)));
    }

    #[test]
    fn a_store_or_a_lost_argument_keeps_the_probe_at_the_start() {
        for obstacle in [STORE_RSI_AT_RAX, CLEAR_ESI] {
            assert_eq!(
                site(&[JUMP_OVER_ONE_BYTE, obstacle, JUMP_IF_EQUAL]),
                (3, Value::Given(Register::RDI, 0))
            );
        }
    }
}
