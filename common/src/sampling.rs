//! PC sampling: what the collector asks for, and what the agent reports.

use crate::{gfx::Architecture, layouts, record::GpuAddress};
use core::fmt;
use zerocopy::TryFromBytes;

/// `AMDKFD_IOC_PC_SAMPLE`, which takes a [`DriverCall`].
pub const IOCTL: u64 = 0xc020_4b85;
/// No driver lists this many modes.
pub const MAX_MODES: usize = 16;

pub const WHY_NOT_WITH_STRANGERS: &str = "Counters and PC sampling together need every process on the GPU to be in the \
    recording, as an overlap of the two can hang it. Record that process too, use another GPU, or record them one at a time";

/// A method is how the GPU takes a sample. The numbers are the driver's, and the runtime's are one
/// less.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
pub enum Method {
    HostTrap = 1,
    Stochastic,
}

/// A unit is what the interval between samples is measured in.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
pub enum Unit {
    Microseconds,
    Cycles,
    Instructions,
}

/// An operation is what a [`DriverCall`] asks the driver to do.
#[repr(u32)]
#[derive(Clone, Copy)]
pub enum Operation {
    Query,
    Create,
    Destroy,
    Start,
    Stop,
}

layouts! {
    /// These settings tell the agent how to sample, and how often.
    pub struct Settings: 24 {
        /// 0 leaves it to [`Settings::choose`].
        pub interval: u64,
        /// Bit N is set if the [`Method`] or the [`Unit`] of that number will do. With no method, no samples are wanted.
        pub methods: u32,
        pub units: u32,
        /// If not 0, no pass of a replay takes samples.
        pub spares_replay: u32,
        pub starts_paused: u32,
    }

    /// This is `kfd_ioctl_pc_sample_args`, the argument of [`IOCTL`].
    pub struct DriverCall: 32 {
        /// The address of `count` of [`Mode`].
        pub modes: u64,
        pub count: u32,
        pub operation: u32,
        pub gpu_id: u32,
        pub trace_id: u32,
        pub flags: u32,
        /// The version of the driver's sampling interface, with the major number in the high half.
        pub version: u32,
    }

    /// A mode is one way in which a GPU can be sampled. It is the driver's `kfd_pc_sample_info`.
    pub struct Mode: 40 {
        /// In a list, not 0 only while the GPU is being sampled, which then allows no other.
        pub interval: u64,
        pub min: u64,
        pub max: u64,
        pub flags: u64,
        pub method: u32,
        pub unit: u32,
    }

    /// A sample is the state of one wave, as `perf_sample_snapshot_v1_t`
    /// (`hsa_ven_amd_pc_sampling.h`). A host trap leaves `snapshot` unused.
    pub struct Sample: 64 {
        pub pc: u64,
        pub exec_mask: u64,
        pub workgroup: [u32; 3],
        pub wave: u32,
        pub hardware_id: u32,
        pub snapshot: [u32; 3],
        pub time: u64,
        /// See [`place`].
        pub place: u64,
    }

    /// The device is about to find a pass of a dispatch in a ring. It follows the dispatch's `Launch`.
    pub struct Published: 40 {
        pub time: u64,
        /// See [`place`].
        pub place: u64,
        /// The dispatch, where the program put it.
        pub queue: u64,
        pub index: u64,
        pub pass: u32,
        /// If not 0, the ring is the agent's own, where each pass ends before the next is published.
        pub is_replayed: u32,
    }

    /// This record is followed by one GPU's [`Sample`]s. Like [`Flushed`], it starts with the GPU's
    /// address.
    pub struct Samples: 16 {
        pub gpu: GpuAddress,
        pub method: u32,
    }

    /// Every sample that the GPU took before the previous such record has now been sent, or is counted as lost.
    pub struct Flushed: 24 {
        pub gpu: GpuAddress,
        pub padding: u32,
        pub lost: u64,
    }
}

/// The bits of [`Sample::place`] that hold a doorbell's id and a slot of its ring.
pub const PLACE_BITS: u64 = 0x3ff << 32 | 0x1ff_ffff;

/// How a sample names its packet. That repeats with each lap of the ring.
pub fn place(doorbell_address: u64, slot: u64) -> u64 {
    (doorbell_address >> 3 << 32 | slot) & PLACE_BITS
}

impl Method {
    pub fn from_number(number: u32) -> Option<Self> {
        zerocopy::try_transmute!(number).ok()
    }

    /// The name, as rocprofv3 spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::HostTrap => "host_trap",
            Self::Stochastic => "stochastic",
        }
    }
}

impl Unit {
    /// The value of the flag, as rocprofv3 spells it.
    pub fn flag(self) -> &'static str {
        if self == Self::Microseconds {
            "time"
        } else {
            self.name()
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Microseconds => "microseconds",
            Self::Cycles => "cycles",
            Self::Instructions => "instructions",
        }
    }
}

impl Mode {
    pub fn kind(&self) -> Option<(Method, Unit)> {
        Method::from_number(self.method).zip(zerocopy::try_transmute!(self.unit).ok())
    }

    pub fn needs_power_of_two(&self) -> bool {
        self.flags & 1 != 0
    }

    /// AMD's own tools keep away from drivers older than these, in which sampling can hang the GPU.
    pub fn is_safe(&self, target: &str, version: u32) -> bool {
        let architecture = Architecture::of(target);
        let oldest = match self.kind() {
            Some((Method::HostTrap, _)) => Some(architecture.host_trap_since),
            Some((Method::Stochastic, _)) => architecture.stochastic_since,
            None => None,
        };
        oldest.is_some_and(|(major, minor)| version >= major << 16 | minor)
    }

    fn accepts(&self, interval: u64) -> bool {
        (self.min.max(1)..=self.max).contains(&interval)
            && (interval.is_power_of_two() || !self.needs_power_of_two())
    }

    /// The interval that rocprof-compute uses, or the nearest that the device accepts.
    pub fn usual_interval(&self) -> u64 {
        let usual = if self.unit == Unit::Microseconds as u32 {
            512
        } else {
            1 << 20
        };
        let within = usual.min(self.max).max(self.min).max(1);
        let rounded = [
            Some(within),
            Some(1 << within.ilog2()),
            within.checked_next_power_of_two(),
        ];
        rounded
            .into_iter()
            .flatten()
            .find(|&interval| self.accepts(interval))
            .unwrap_or(within)
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (method, unit) = self.kind().map_or(("unknown", "units"), |(method, unit)| {
            (method.name(), unit.name())
        });
        match self.max {
            u64::MAX => write!(out, "{method}, every {} or more {unit}", self.min)?,
            max => write!(out, "{method}, every {} to {max} {unit}", self.min)?,
        }
        out.write_str(if self.needs_power_of_two() {
            " (a power of two)"
        } else {
            ""
        })
    }
}

/// A mismatch is the reason why a GPU cannot be sampled as asked. Its text completes "The GPU".
#[derive(Debug, PartialEq)]
pub enum Mismatch<'a> {
    Method { offered: &'a [Mode] },
    Interval { asked: u64, mode: Mode },
    Taken { mode: Mode },
}

impl Settings {
    pub fn is_on(&self) -> bool {
        self.methods != 0
    }

    /// The mode to ask the driver for, with its interval. Stochastic sampling says more, so it comes first.
    pub fn choose<'a>(&self, offered: &'a [Mode]) -> Result<Mode, Mismatch<'a>> {
        let will_do = |mode: &&Mode| {
            mode.kind().is_some()
                && (self.methods >> mode.method) & (self.units >> mode.unit) & 1 != 0
        };
        let mode = *offered
            .iter()
            .filter(will_do)
            .max_by_key(|mode| mode.method)
            .ok_or(Mismatch::Method { offered })?;
        match (self.interval, mode.interval) {
            (0, 0) => Ok(Mode {
                interval: mode.usual_interval(),
                ..mode
            }),
            (asked, 0) if mode.accepts(asked) => Ok(Mode {
                interval: asked,
                ..mode
            }),
            (asked, 0) => Err(Mismatch::Interval { asked, mode }),
            (asked, taken) if asked == 0 || asked == taken => Ok(mode),
            _ => Err(Mismatch::Taken { mode }),
        }
    }
}

impl fmt::Display for Mismatch<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Method { offered: [] } => out.write_str("offers no PC sampling with this driver"),
            Self::Method { offered } => {
                out.write_str("does not offer that method and unit of PC sampling; choose ")?;
                let mut modes = offered.iter().enumerate();
                modes.try_for_each(|(position, mode)| {
                    write!(out, "{}{mode}", if position > 0 { ", or " } else { "" })
                })
            }
            Self::Interval { asked, mode } => {
                write!(
                    out,
                    "does not accept a PC sampling interval of {asked}; it offers {mode}"
                )
            }
            Self::Taken { mode } => {
                write!(
                    out,
                    "is being sampled at an interval of {}, and allows no other meanwhile",
                    mode.interval
                )
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TRAP: Mode = Mode {
        interval: 0,
        min: 1,
        max: u64::MAX,
        flags: 0,
        method: 1,
        unit: 0,
    };
    const STOCHASTIC: Mode = Mode {
        interval: 0,
        min: 256,
        max: 1 << 31,
        flags: 1,
        method: 2,
        unit: 1,
    };
    const ANY: Settings = Settings {
        interval: 0,
        methods: !0,
        units: !0,
        spares_replay: 0,
        starts_paused: 0,
    };

    fn chosen(settings: Settings, offered: &[Mode]) -> Result<(u32, u64), String> {
        settings
            .choose(offered)
            .map(|mode| (mode.method, mode.interval))
            .map_err(|mismatch| mismatch.to_string())
    }

    #[test]
    fn stochastic_comes_first_unless_ruled_out() {
        assert_eq!(chosen(ANY, &[TRAP, STOCHASTIC]), Ok((2, 1 << 20)));
        assert_eq!(chosen(ANY, &[TRAP]), Ok((1, 512)));
        assert_eq!(
            chosen(
                Settings {
                    units: 1,
                    interval: 7,
                    ..ANY
                },
                &[TRAP, STOCHASTIC]
            ),
            Ok((1, 7))
        );
        let refusal = chosen(
            Settings {
                methods: 1 << 2,
                ..ANY
            },
            &[TRAP],
        )
        .unwrap_err();
        assert!(
            refusal.ends_with("choose host_trap, every 1 or more microseconds"),
            "{refusal}"
        );
    }

    #[test]
    fn the_interval_is_in_the_devices_range() {
        assert_eq!(
            chosen(
                ANY,
                &[Mode {
                    max: 5000,
                    ..STOCHASTIC
                }]
            ),
            Ok((2, 4096))
        );
        assert_eq!(
            chosen(
                ANY,
                &[Mode {
                    min: 3 << 20,
                    ..STOCHASTIC
                }]
            ),
            Ok((2, 4 << 20))
        );
        for interval in [128, 1000, 1 << 32] {
            assert!(
                chosen(Settings { interval, ..ANY }, &[STOCHASTIC])
                    .unwrap_err()
                    .contains("256 to 2147483648")
            );
        }
    }

    #[test]
    fn a_gpu_that_is_being_sampled_sets_the_interval() {
        let busy = [Mode {
            interval: 100,
            ..TRAP
        }];
        assert_eq!(chosen(ANY, &busy), Ok((1, 100)));
        assert!(
            chosen(
                Settings {
                    interval: 200,
                    ..ANY
                },
                &busy
            )
            .unwrap_err()
            .contains("interval of 100")
        );
    }

    #[test]
    fn old_drivers_are_avoided() {
        assert!(TRAP.is_safe("gfx90a", 1) && !TRAP.is_safe("gfx942", 2));
        assert!(STOCHASTIC.is_safe("gfx942", 0x1_0003) && !STOCHASTIC.is_safe("gfx950", 0x1_0003));
    }
}
