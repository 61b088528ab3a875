//! The interpreter's behaviour at its edges. The programs in tests/apps/isa check its arithmetic.

use super::*;

const DESCRIPTOR: usize = 0;
const CODE: usize = 0x100;
const DATA: usize = 0x1000;
const END: usize = 0x3000;

const S_ENDPGM: u32 = 0xbf81_0000;
const V0_TIMES_4: u32 = 0x2400_0082; // v_lshlrev_b32 v0, 2, v0
const LOAD: [u32; 2] = [0xdc50_8000, 0x0100_0000]; // global_load_dword v1, v0, s[0:1]
const STORE: [u32; 2] = [0xdc70_8000, 0x0000_0000]; // global_store_dword v0, v0, s[0:1]

/// Memory from address zero, which notes each access to the data.
struct Memory {
    bytes: Vec<u8>,
    accesses: Vec<(usize, usize)>,
}

impl Memory {
    /// A kernel with all 512 vector registers, and the address of its arguments in s[0:1].
    fn with_kernel(code: &[u32]) -> Self {
        let mut bytes = vec![0; END];
        let descriptor = [
            (16, CODE as u32),
            (44, 63),
            (48, 0xf_003f),
            (52, 2 << 1),
            (56, 1 << 3),
        ];
        for (offset, word) in descriptor
            .into_iter()
            .chain((CODE..).step_by(4).zip(code.iter().copied()))
        {
            bytes[offset..][..4].copy_from_slice(&word.to_le_bytes());
        }
        Self {
            bytes,
            accesses: Vec::new(),
        }
    }

    fn at(&mut self, address: u64, size: usize, write: bool) -> Result<&mut [u8], MemoryFault> {
        if address >= DATA as u64 {
            self.accesses.push((address as usize, size));
        }
        let rest = self.bytes.get_mut(address as usize..);
        rest.and_then(|rest| rest.get_mut(..size))
            .ok_or(MemoryFault { address, write })
    }

    fn start(&mut self, arch: Arch, threads: u16, arguments: usize) -> Result<Kernel, Halt> {
        let mut packet = [0; 64];
        for (offset, value) in [
            (4, threads),
            (6, 1),
            (8, 1),
            (12, threads),
            (16, 1),
            (20, 1),
            (28, 1024),
        ] {
            packet[offset..][..2].copy_from_slice(&value.to_le_bytes());
        }
        packet[32..40].copy_from_slice(&DESCRIPTOR.to_le_bytes());
        packet[40..48].copy_from_slice(&arguments.to_le_bytes());
        Kernel::start(
            &Launch {
                arch,
                packet,
                packet_address: 0,
                packet_index: 0,
                queue_address: 0,
            },
            self,
        )
    }
}

impl Bus for Memory {
    fn read(&mut self, address: u64, bytes: &mut [u8]) -> Result<(), MemoryFault> {
        self.at(address, bytes.len(), false)
            .map(|memory| bytes.copy_from_slice(memory))
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), MemoryFault> {
        self.at(address, bytes.len(), true)
            .map(|memory| memory.copy_from_slice(bytes))
    }

    fn update(
        &mut self,
        address: u64,
        size: usize,
        change: &dyn Fn(u64) -> u64,
    ) -> Result<u64, MemoryFault> {
        let mut old = [0; 8];
        self.read(address, &mut old[..size])?;
        self.write(
            address,
            &change(u64::from_le_bytes(old)).to_le_bytes()[..size],
        )?;
        Ok(u64::from_le_bytes(old))
    }

    fn clock(&self) -> u64 {
        0
    }

    fn interrupt(&mut self, _event_id: u32) {}
}

fn first_slice(memory: &mut Memory, arguments: usize) -> Result<Progress, Halt> {
    memory.start(Arch::Gfx90a, 64, arguments)?.run_slice(memory)
}

#[test]
fn an_unsupported_instruction_is_named() {
    let mfma = [0xd3c2_0000, 0x0202_0300];
    let message = "VOP3P opcode 0x42 (d3c20000 02020300) at pc 0x104: unsupported opcode";
    let mut memory = Memory::with_kernel(&[V0_TIMES_4, mfma[0], mfma[1]]);
    assert_eq!(
        first_slice(&mut memory, DATA),
        Err(Halt::Unsupported(message.into()))
    );
}

#[test]
fn an_impossible_workgroup_is_refused() {
    for threads in [0, 1025] {
        let started = Memory::with_kernel(&[S_ENDPGM]).start(Arch::Gfx90a, threads, DATA);
        assert!(matches!(started, Err(Halt::Unsupported(_))));
    }
}

#[test]
fn a_trap_and_a_fault_say_where() {
    let s_trap_2 = 0xbf92_0002;
    assert_eq!(
        first_slice(&mut Memory::with_kernel(&[s_trap_2]), DATA),
        Err(Halt::Trap {
            id: 2,
            pc: CODE as u64
        })
    );
    let fault = MemoryFault {
        address: END as u64,
        write: true,
    };
    let mut memory = Memory::with_kernel(&[V0_TIMES_4, STORE[0], STORE[1], S_ENDPGM]);
    assert_eq!(first_slice(&mut memory, END - 8), Err(Halt::Fault(fault)));
}

#[test]
fn neighbouring_lanes_share_one_access_for_each_page() {
    let mut memory =
        Memory::with_kernel(&[V0_TIMES_4, LOAD[0], LOAD[1], STORE[0], STORE[1], S_ENDPGM]);
    assert_eq!(first_slice(&mut memory, 0x2000 - 16), Ok(Progress::Done));
    assert_eq!(
        memory.accesses,
        [(0x2000 - 16, 16), (0x2000, 240)].repeat(2)
    );
    assert_eq!(memory.bytes[0x2000..][..8], [16, 0, 0, 0, 20, 0, 0, 0]);
}

#[test]
fn only_a_loop_that_loads_the_same_place_is_polling() {
    let back_to_start = 0xbf82_fffc; // s_branch -4
    let s_nop = 0xbf80_0000;
    let advance = 0x8000_8400; // s_add_u32 s0, s0, 4
    for (step, access, expected) in [
        (s_nop, LOAD, Progress::Polling),
        (advance, LOAD, Progress::Busy),
        (s_nop, STORE, Progress::Busy),
    ] {
        let mut memory = Memory::with_kernel(&[step, access[0], access[1], back_to_start]);
        let mut kernel = memory.start(Arch::Gfx942, 128, DATA).unwrap();
        let slices: Vec<_> = (0..8)
            .map(|_| kernel.run_slice(&mut memory).unwrap())
            .collect();
        assert_eq!(slices[4..], [expected; 4]);
    }
}

/// The wave lives on from one instruction to the next, so that its registers fill with odd values too.
#[test]
fn no_instruction_words_cause_a_panic() {
    let mut seed = 1u64;
    let mut random = move || {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let word = (seed >> 32) as u32;
        [
            0,
            u32::MAX,
            1 << 31,
            word & word.rotate_left(11),
            word,
            word,
            word,
            word,
        ][(seed >> 29) as usize % 8]
    };
    let mut memory = Memory::with_kernel(&[]);
    let mut lds = vec![0; 1024];
    let mut grid_barrier = lds::GridBarrier::default();
    let mut completed = 0;
    for arch in [Arch::Gfx90a, Arch::Gfx942].repeat(50) {
        let vectors = (0..512)
            .map(|_| std::array::from_fn(|_| random()))
            .collect();
        let mut wave = wave::Wave::new(0, random(), vectors, 256);
        for register in 0..128 {
            wave.set_scalar(register, random());
        }
        for _ in 0..2000 {
            let instruction =
                decode::Instruction::decode(random(), || Ok::<_, ()>(random())).unwrap();
            let mut shared = wave::Shared {
                arch,
                bus: &mut memory,
                lds: &mut lds,
                grid_barrier: &mut grid_barrier,
            };
            completed += u32::from(wave.execute(&instruction, &mut shared).is_ok());
        }
    }
    assert!(
        completed > 50_000,
        "only {completed} instructions got past decoding"
    );
}
