//! The packets of a compute queue (`hsa.h`, `hsa_ext_amd.h`).

use zerocopy::transmute;

use super::signal::Signal;
use super::{QueueError, Stop};
use crate::isa::MemoryFault;
use crate::layout::layouts;
use crate::memory::Memory;

pub const PACKET_BYTES: u64 = 64;
pub const TYPE_INVALID: u8 = 1;
const TYPE_DISPATCH: u16 = 2;
/// A vendor format that AMD does not use. It does nothing, and stands for a packet that no tracer knows yet.
const FORMAT_UNKNOWN: u8 = 0x7e;

pub type Words = [u64; 8];

/// The packet at `address`, if it has been written.
pub fn fetch(memory: &Memory, address: u64) -> Result<Option<Words>, MemoryFault> {
    // The header is written last, so it is read first.
    let is_written = memory.read::<u16>(address)? as u8 != TYPE_INVALID;
    is_written.then(|| memory.read(address)).transpose()
}

layouts! {
    DispatchPacket[64] {
        header: u16, setup: u16, workgroup: [u16; 3], reserved0: u16, grid: [u32; 3], private_segment_size: u32,
        group_segment_size: u32, kernel_object: u64, kernarg: u64, reserved1: u64, completion_signal: u64,
    }
    /// Vendor format 3, which gives its grid in clusters of workgroups.
    ExtendedDispatch[64] {
        header: u16, format: u8, setup: u8, workgroup: [u16; 3], reserved: u16, clusters_x: u32, clusters_yz: [u16; 2],
        cluster_size: [u8; 3], hint: u8, unchanged: [u64; 3], dependency: u64, completion_signal: u64,
    }
}

impl ExtendedDispatch {
    /// The plain dispatch that does the same, once the dependency is met.
    fn flatten(self) -> Packet {
        let clusters = [
            self.clusters_x,
            self.clusters_yz[0].into(),
            self.clusters_yz[1].into(),
        ];
        let items =
            |axis: usize| u32::from(self.cluster_size[axis]) * u32::from(self.workgroup[axis]);
        let packet = DispatchPacket {
            header: self.header | TYPE_DISPATCH,
            setup: self.setup.into(),
            grid: [0, 1, 2].map(|axis| clusters[axis].saturating_mul(items(axis))),
            reserved1: 0,
            ..transmute!(self)
        };
        Packet::Dispatch {
            packet,
            dependency: self.dependency,
        }
    }
}

impl DispatchPacket {
    pub fn validate(&self) -> Result<(), QueueError> {
        if self.setup & 3 == 0 {
            Err(QueueError::DIMENSIONS)
        } else if self.group_segment_size > 64 << 10 {
            Err(QueueError::GROUP_SEGMENT)
        } else if self.kernel_object == 0 {
            Err(QueueError::CODE)
        } else if self.workgroup.map(u64::from).iter().product::<u64>() > 1024 {
            Err(QueueError::WORKGROUP)
        } else {
            Ok(())
        }
    }
}

pub enum Packet {
    Dispatch {
        packet: DispatchPacket,
        dependency: u64,
    },
    Barrier(Barrier),
    Pm4 {
        address: u64,
        dwords: u64,
    },
    Unknown,
}

pub enum Barrier {
    And([u64; 5]),
    Or([u64; 5]),
    Value {
        signal: u64,
        value: i64,
        mask: i64,
        condition: u32,
    },
}

impl Packet {
    pub fn decode(words: Words) -> Result<Self, Stop> {
        let [header, first, second, third, fourth, fifth, ..] = words;
        let dependencies = [first, second, third, fourth, fifth];
        Ok(match (header as u8, (header >> 16) as u8) {
            (0, 1) => Self::Pm4 {
                address: first & 0xffff_ffff_fffc,
                dwords: second & 0xf_ffff,
            },
            (0, 2) => Self::Barrier(Barrier::Value {
                signal: first,
                value: second as i64,
                mask: third as i64,
                condition: fourth as u32,
            }),
            (0, 3) => ExtendedDispatch::flatten(transmute!(words)),
            (0, FORMAT_UNKNOWN) => Self::Unknown,
            (0, format) => {
                return Err(Stop::Unsupported(format!(
                    "AQL vendor packet of format {format}"
                )));
            }
            (2, _) => Self::Dispatch {
                packet: transmute!(words),
                dependency: 0,
            },
            (3, _) => Self::Barrier(Barrier::And(dependencies)),
            (5, _) => Self::Barrier(Barrier::Or(dependencies)),
            (kind, _) => return Err(Stop::Unsupported(format!("AQL packet of type {kind}"))),
        })
    }
}

impl Barrier {
    pub fn name(&self) -> &'static str {
        match self {
            Self::And(_) => "and",
            Self::Or(_) => "or",
            Self::Value { .. } => "value",
        }
    }

    pub fn is_open(&self, memory: &Memory) -> Result<bool, MemoryFault> {
        match *self {
            Self::And(handles) | Self::Or(handles) => {
                let mut pending = false;
                let mut done = false;
                for signal in handles.into_iter().filter_map(Signal::from_handle) {
                    if signal.value(memory)? == 0 {
                        done = true
                    } else {
                        pending = true
                    }
                }
                Ok(!pending || (done && matches!(self, Self::Or(_))))
            }
            Self::Value {
                signal,
                value,
                mask,
                condition,
            } => {
                let Some(signal) = Signal::from_handle(signal) else {
                    return Ok(true);
                };
                let seen = signal.value(memory)? & mask;
                Ok([seen == value, seen != value, seen < value, seen >= value]
                    [condition as usize % 4])
            }
        }
    }
}
