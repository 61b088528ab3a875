//! PM4 command buffers, which the runtime submits in a vendor packet.

use super::{Context, Stop};

const NOP: u8 = 0x10;
const EVENT_WRITE: u8 = 0x46;
const ACQUIRE_MEM: u8 = 0x58;

pub fn run(context: &mut Context, address: u64, dwords: u64) -> Result<(), Stop> {
    let mut position = 0;
    while position < dwords {
        let header: u32 = context.memory.read(address + 4 * position)?;
        match (header >> 30, (header >> 8) as u8) {
            (3, NOP | EVENT_WRITE) => {}
            // Invalidates the caches, as after every code object load. Kernel names are the only thing cached here.
            (3, ACQUIRE_MEM) => context.names.forget(),
            (_, opcode) => return Err(Stop::Unsupported(format!("PM4 opcode {opcode:#04x} (header {header:#010x})"))),
        }
        position += u64::from(header >> 16 & 0x3fff) + 2;
    }
    Ok(())
}
