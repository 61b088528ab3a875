//! One GPU's groups of counters, and the check that what they counted was one kernel's work.
//!
//! Where other work may have run, two witnesses must agree that none did. A probe just before the pass must count nothing,
//! and the pass must count exactly the kernel's own waves.

use super::{ReplaySession, company::Company, driver::ProfilerLock};
use crate::{
    hsa::{Gpu, aqlprofile::Packets},
    link::Link,
    sampling::Run,
};
use gpu_trace_common::{
    aql::Packet,
    counters::{Counted, Event, SQ_BLOCK, SQ_SLOTS, Shortfall, unpadded},
    gfx::Architecture,
};
use zerocopy::IntoBytes;

const WAVES: Event = sq_event(4);
/// The block that launches waves can count them too.
const SPI_BLOCK: u32 = 5;
const SPI_SLOTS: usize = 6;

const fn sq_event(number: u32) -> Event {
    Event {
        target: [0; 8],
        group: 0,
        block: SQ_BLOCK,
        number,
        flags: 0,
        is_spare: 0,
        job: 0,
    }
}

const fn spi_event(number: u32) -> Event {
    Event {
        block: SPI_BLOCK,
        ..sq_event(number)
    }
}

/// Has the packets that count each group on one GPU.
#[derive(Default)]
pub struct Counters {
    pub groups: Vec<Group>,
    /// Counts new waves and running ones, while nothing should run.
    pub probe: Option<Packets>,
    wave_size: u32,
    needs_stable_power: bool,
    lock: Option<ProfilerLock>,
}

/// Events that are counted in one pass.
pub struct Group {
    pub packets: Packets,
    /// The events that were asked for, each with its position in the settings.
    events: Vec<(u32, Event)>,
    /// Where the count of waves is among the values, unless there was no room for it.
    witness: Option<usize>,
    xccs: u32,
}

/// What one pass counted.
pub struct Counts {
    /// Of each event that has been reported.
    pub sums: Vec<u64>,
    /// Why not all have.
    pub spoiled_by: Option<Shortfall>,
}

impl Counters {
    pub fn new(session: &ReplaySession, gpu: Gpu) -> Result<Self, String> {
        const WAVEFRONT_SIZE: u32 = 6;
        let Some(library) = session.library else {
            return Ok(Self::default());
        };
        let events = session.settings.events();
        let target = gpu.target();
        let own: Vec<_> = (0..)
            .zip(events.iter().copied())
            .filter(|(_, it)| unpadded(&it.target) == target)
            .collect();
        let last = own.iter().map(|(_, event)| event.group).max();
        let last = last.ok_or(format!("no counters were planned for its {target}"))?;
        let refusal =
            |what: &str| format!("its aqlprofile library cannot count {what} on {target}");
        let agent = library.register(gpu).ok_or_else(|| refusal("anything"))?;
        let mut groups = Vec::new();
        for number in 0..=last {
            let events: Vec<_> = own
                .iter()
                .copied()
                .filter(|(_, event)| event.group == number)
                .collect();
            let mut counted = events.iter().map(|&(_, event)| event).collect();
            let witness = add_witness(&mut counted, &target);
            let packets = library
                .packets(gpu, agent, counted)
                .ok_or_else(|| refusal(&format!("group {number}")))?;
            groups.push(Group {
                packets,
                events,
                witness,
                xccs: gpu.xccs(),
            });
        }
        let architecture = Architecture::of(&target);
        let activity = sq_event(architecture.activity_event);
        let probe = library
            .packets(gpu, agent, vec![WAVES, activity])
            .ok_or_else(|| refusal("waves"))?;
        let wave_size = gpu.number(WAVEFRONT_SIZE).max(1);
        let lock = session
            .driver
            .clone()
            .and_then(|driver| ProfilerLock::take(driver, gpu, &session.agent.link));
        Ok(Self {
            groups,
            probe: Some(probe),
            wave_size,
            needs_stable_power: architecture.needs_stable_power,
            lock,
        })
    }

    /// The groups that a launch is to get, given the jobs that want it. All, if those cannot be told.
    pub fn groups_for(&self, jobs: u32) -> Vec<usize> {
        let is_wanted = |event: &Event| {
            event
                .job
                .checked_sub(1)
                .is_none_or(|job| jobs >> job & 1 != 0)
        };
        let all = 0..self.groups.len();
        let wanted: Vec<_> = all
            .clone()
            .filter(|&it| self.groups[it].events.iter().any(|(_, it)| is_wanted(it)))
            .collect();
        if wanted.is_empty() {
            all.collect()
        } else {
            wanted
        }
    }

    /// The groups that a replay counts, beginning with `first`.
    pub fn order_from(&self, first: Option<usize>) -> Vec<usize> {
        let is_needed = |&group: &usize| {
            self.groups[group]
                .events
                .iter()
                .all(|(_, event)| event.is_spare == 0)
        };
        let others = (0..self.groups.len())
            .filter(|&group| Some(group) != first)
            .filter(is_needed);
        first.into_iter().chain(others).collect()
    }

    /// After the probe has been read.
    pub fn was_idle(&self) -> bool {
        let values = self.probe.as_ref().and_then(Packets::values);
        values.is_some_and(|values| values.iter().all(|(_, counts)| sum(counts) == 0))
    }

    /// After a pass of `kernel`, sends those of the group's counts that can be nothing but the kernel's.
    pub fn report(
        &self,
        group: usize,
        kernel: &Packet,
        company: Company,
        run: Run,
        link: &Link,
    ) -> Counts {
        let group = &self.groups[group];
        let Some(values) = group.packets.values() else {
            return Counts::none();
        };
        let own = waves_of(kernel, self.wave_size);
        let counted = group.witness.map(|witness| sum(&values[witness].1));
        if self.needs_stable_power && counted == Some(0) {
            return Counts {
                sums: Vec::new(),
                spoiled_by: Some(Shortfall::NotCounting),
            };
        }
        let is_trusted = |event: &Event| match company {
            // A process may have come and gone within the pass.
            Company::Nobody => counted.is_none_or(|waves| waves <= own),
            Company::HeldBack => counted == Some(own),
            // Without the lock the SQ may be blind to other queues. Its own counts are then right, but vouch for no others.
            Company::Unknown => {
                counted == Some(own) && (self.lock.is_some() || event.block == SQ_BLOCK)
            }
        };
        let Run { queue, index, pass } = run;
        let mut sums = Vec::new();
        for ((position, event), (instances, counts)) in group.events.iter().zip(values) {
            if is_trusted(event) {
                let record = Counted {
                    queue,
                    index,
                    pass,
                    event: *position,
                    xccs: group.xccs,
                    instances,
                };
                link.send(&record, counts.as_bytes());
                sums.push(sum(&counts));
            }
        }
        Counts {
            spoiled_by: (sums.len() < group.events.len()).then_some(Shortfall::OtherWork),
            sums,
        }
    }
}

impl Counts {
    pub fn none() -> Self {
        Self {
            sums: Vec::new(),
            spoiled_by: Some(Shortfall::OtherWork),
        }
    }
}

fn sum(counts: &[u64]) -> u64 {
    counts.iter().copied().fold(0, u64::saturating_add)
}

/// Returns the position of an event that counts waves, which it adds if there is room.
fn add_witness(events: &mut Vec<Event>, target: &str) -> Option<usize> {
    let mut witnesses = vec![(WAVES, SQ_SLOTS)];
    if let Some(number) = Architecture::of(target).launched_waves_event {
        witnesses.push((spi_event(number), SPI_SLOTS));
    }
    for (witness, slots) in witnesses {
        let is_witness = |event: &Event| {
            (event.block, event.number, event.flags) == (witness.block, witness.number, 0)
        };
        if let Some(position) = events.iter().position(is_witness) {
            return Some(position);
        }
        let in_block = events.iter().filter(|event| event.block == witness.block);
        if in_block
            .map(|event| if event.flags == 0 { 1 } else { 2 })
            .sum::<usize>()
            < slots
        {
            events.push(witness);
            return Some(events.len() - 1);
        }
    }
    None
}

/// The last workgroup along each axis may be a partial one.
fn waves_of(kernel: &Packet, wave_size: u32) -> u64 {
    // Each entry is a number of workgroups, and the work-items in each of them.
    let mut kinds = vec![(1u64, 1u64)];
    for (items, size) in kernel.grid.into_iter().zip(kernel.workgroup) {
        let items = u64::from(items.max(1));
        let size = u64::from(size.max(1));
        let split = |&(count, inner): &(u64, u64)| {
            [
                (count.saturating_mul(items / size), inner * size),
                (count, inner * (items % size)),
            ]
        };
        kinds = kinds.iter().flat_map(split).collect();
    }
    let waves = kinds
        .into_iter()
        .map(|(count, items)| count.saturating_mul(items.div_ceil(wave_size.into())));
    waves.fold(0, u64::saturating_add)
}

#[cfg(test)]
mod tests {
    use super::*;
    use zerocopy::FromZeros;

    const INSTRUCTIONS: Event = sq_event(25);

    #[test]
    fn a_partial_workgroup_has_fewer_waves() {
        let waves = |grid, workgroup| {
            waves_of(
                &Packet {
                    grid,
                    workgroup,
                    ..Packet::new_zeroed()
                },
                64,
            )
        };
        assert_eq!(waves([1, 1, 1], [1, 1, 1]), 1);
        assert_eq!(waves([1024, 1, 1], [256, 1, 1]), 16);
        assert_eq!(waves([300, 1, 1], [256, 1, 1]), 4 + 1);
        assert_eq!(waves([32, 20, 2], [16, 16, 1]), 2 * 2 * (4 + 1));
    }

    #[test]
    fn the_witness_takes_only_a_free_slot() {
        assert_eq!(add_witness(&mut vec![INSTRUCTIONS; 8], "gfx1100"), None);
        let add_witness = |events: &mut _| add_witness(events, "gfx942");
        assert_eq!(add_witness(&mut vec![INSTRUCTIONS, WAVES]), Some(1));
        assert_eq!(add_witness(&mut vec![INSTRUCTIONS; 7]), Some(7));
        let mut full = vec![
            Event {
                flags: 2,
                ..INSTRUCTIONS
            };
            4
        ];
        assert_eq!(
            (add_witness(&mut full), full[4].block),
            (Some(4), SPI_BLOCK)
        );
        full.splice(4.., [spi_event(1); SPI_SLOTS]);
        assert_eq!(add_witness(&mut full), None);
    }
}
