//! Finds the memory that a kernel can reach, as a conservative garbage collector would.
//!
//! Any eight bytes, at any offset, that spell an address in a known region are taken for a pointer to it. The search
//! starts at the kernel's arguments and its code object's data, and goes on through each region of the device that it finds.

use std::{collections::BTreeSet, ops::Range};

/// Arrays that count from 1, and those with a halo, are given by an address a little before their first byte.
const MARGIN: usize = 256;
/// The highest byte of an address that is not always 0. A process has few values there, so the search looks for those.
const TOP_BYTE: usize = 5;

/// What a pointer points into. The numbers are positions in a [`Footprint`](super::allocation_tracker::Footprint).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    Device(usize),
    Host(usize),
    Signal,
}

/// What each address belongs to.
pub struct AddressMap {
    /// By their start. They overlap where a program has pinned the same pages twice.
    entries: Vec<Entry>,
    top_bytes: BTreeSet<u8>,
}

struct Entry {
    addresses: Range<usize>,
    target: Target,
    /// The highest end of this entry and all before it.
    highest_end: usize,
}

impl AddressMap {
    pub fn new(mut regions: Vec<(Range<usize>, Target)>) -> Self {
        regions.sort_by_key(|(addresses, _)| addresses.start);
        let mut map = Self {
            entries: Vec::new(),
            top_bytes: BTreeSet::new(),
        };
        let mut highest_end = 0;
        for (addresses, target) in regions {
            let first = addresses.start.saturating_sub(MARGIN);
            map.top_bytes
                .extend(first.to_le_bytes()[TOP_BYTE]..=addresses.end.to_le_bytes()[TOP_BYTE]);
            highest_end = highest_end.max(addresses.end);
            map.entries.push(Entry {
                addresses,
                target,
                highest_end,
            });
        }
        map
    }

    /// What the pointers in `bytes` point to.
    pub fn targets_in(&self, bytes: &[u8]) -> BTreeSet<Target> {
        let mut targets = BTreeSet::new();
        for &top_byte in &self.top_bytes {
            for start in memchr::memchr_iter(top_byte, bytes.get(TOP_BYTE..).unwrap_or_default()) {
                if let Some(&word @ [.., 0, 0]) = bytes[start..].first_chunk::<8>() {
                    self.look_up(usize::from_le_bytes(word), &mut targets);
                }
            }
        }
        targets
    }

    /// What a kernel can reach outside the device by adding one of its arguments, as a number of elements, to another.
    pub fn host_targets_by_offset(&self, arguments: &[u8]) -> BTreeSet<Target> {
        let words: Vec<_> = arguments
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(usize::from_le_bytes)
            .collect();
        let bases: Vec<_> = words
            .iter()
            .filter_map(|&word| Some((word, self.containing(word)?)))
            .collect();
        let longest = bases
            .iter()
            .map(|(_, entry)| entry.addresses.len())
            .max()
            .unwrap_or(0);
        let mut targets = BTreeSet::new();
        for distance in words
            .iter()
            .flat_map(|&word| [1, 2, 4, 8].map(|size| (word as isize).checked_mul(size)))
            .flatten()
        {
            // A length or a count can end up anywhere. So the distance must be longer than any buffer, and if it could be a
            // count, it must lead to the very start.
            if distance.unsigned_abs() <= longest {
                continue;
            }
            for address in bases
                .iter()
                .map(|&(base, _)| base.wrapping_add_signed(distance))
            {
                if let Some(entry) = self.containing(address)
                    && !matches!(entry.target, Target::Device(_))
                    && (distance < 0 || address == entry.addresses.start)
                {
                    targets.insert(entry.target);
                }
            }
        }
        targets
    }

    fn containing(&self, address: usize) -> Option<&Entry> {
        let below = &self.entries[..self
            .entries
            .partition_point(|entry| entry.addresses.start <= address)];
        below.last().filter(|entry| address < entry.addresses.end)
    }

    fn look_up(&self, address: usize, targets: &mut BTreeSet<Target>) {
        let (below, above) = self.entries.split_at(
            self.entries
                .partition_point(|it| it.addresses.start <= address),
        );
        let mut is_inside = false;
        // A pointer just past an array's end belongs to that array, and perhaps to the next one too.
        for entry in below
            .iter()
            .rev()
            .take_while(|entry| entry.highest_end >= address)
        {
            if address <= entry.addresses.end {
                targets.insert(entry.target);
                is_inside |= address < entry.addresses.end;
            }
        }
        if let Some(next) = above.first()
            && !is_inside
            && next.addresses.start - address <= MARGIN
        {
            targets.insert(next.target);
        }
    }

    /// All that can be reached from `roots`, given the `contents` of each region of the device.
    pub fn reachable<'a>(
        &self,
        roots: BTreeSet<Target>,
        contents: impl Fn(usize) -> &'a [u8],
    ) -> BTreeSet<Target> {
        let mut unsearched = Vec::from_iter(roots);
        let mut reached = BTreeSet::new();
        while let Some(target) = unsearched.pop() {
            if reached.insert(target)
                && let Target::Device(region) = target
            {
                unsearched.extend(self.targets_in(contents(region)));
            }
        }
        reached
    }
}

#[cfg(test)]
mod tests {
    use super::{Target::*, *};

    const BASE: usize = 0x7f12_0000_0000;

    /// Three regions of the device and one of the host, each of a page, with a free page after each.
    fn map() -> AddressMap {
        let targets = [Device(0), Device(1), Device(2), Host(0)]
            .into_iter()
            .enumerate();
        AddressMap::new(
            targets
                .map(|(index, target)| (start(index)..start(index) + 4096, target))
                .collect(),
        )
    }

    fn start(index: usize) -> usize {
        BASE + 8192 * index
    }

    fn targets_of(map: &AddressMap, address: usize) -> Vec<Target> {
        Vec::from_iter(map.targets_in(&address.to_le_bytes()))
    }

    #[test]
    fn a_pointer_is_found_at_any_offset() {
        for offset in 0..9 {
            let mut bytes = vec![0x7f; 16];
            bytes[offset..offset + 8].copy_from_slice(&(start(3) + 100).to_le_bytes());
            assert_eq!(map().targets_in(&bytes), [Host(0)].into());
        }
        assert!(map().targets_in(&[0x7f; 7]).is_empty());
    }

    #[test]
    fn a_pointer_may_lie_just_outside_its_region() {
        assert_eq!(targets_of(&map(), start(1) - 8), [Device(1)]);
        assert_eq!(targets_of(&map(), start(1) + 4096), [Device(1)]);
        assert_eq!(targets_of(&map(), start(1) + 6000), []);
    }

    #[test]
    fn an_offset_from_a_pointer_is_followed_and_a_count_is_not() {
        let by_offset = |base: usize, offset: isize| {
            Vec::from_iter(
                map().host_targets_by_offset(
                    [base, offset as usize]
                        .map(usize::to_le_bytes)
                        .as_flattened(),
                ),
            )
        };
        assert_eq!(by_offset(start(0), 3 * 8192 / 4), [Host(0)]);
        assert_eq!(by_offset(start(0), 3 * 8192 / 4 + 1), []);
        let below = AddressMap::new(vec![
            (start(0)..start(1), Host(0)),
            (start(9)..start(10), Device(0)),
        ]);
        let arguments = [start(9), (-9 * 8192 + 40isize) as usize].map(usize::to_le_bytes);
        assert_eq!(
            below.host_targets_by_offset(arguments.as_flattened()),
            [Host(0)].into()
        );
    }

    #[test]
    fn a_region_within_another_does_not_hide_it() {
        let map = AddressMap::new(vec![
            (BASE..BASE + 9000, Host(0)),
            (BASE + 10..BASE + 20, Host(1)),
        ]);
        assert_eq!(targets_of(&map, BASE + 15), [Host(0), Host(1)]);
        assert_eq!(targets_of(&map, BASE + 5000), [Host(0)]);
    }

    #[test]
    fn the_search_follows_pointers_through_the_device_and_ends_at_a_cycle() {
        let contents = [[start(1), 0], [start(0), start(3)], [0, 0]]
            .map(|words| words.map(usize::to_le_bytes));
        let reachable =
            |root| Vec::from_iter(map().reachable([root].into(), |it| contents[it].as_flattened()));
        assert_eq!(reachable(Device(0)), [Device(0), Device(1), Host(0)]);
        assert_eq!(reachable(Device(2)), [Device(2)]);
    }
}
