//! Finds the code that writes a queue's doorbell, in a library with neither symbols nor type information.
//!
//! A queue is the only kind of object that is a signal by its second base class. Its stores are in the vtable
//! for that base. This reads the file alone, so the probes can be in place before the first queue exists. The
//! kernel program checks, at every hit, that it has been given a real doorbell.

use gpu_trace_common::probe::Site;
use iced_x86::Register::{RDI, RSI};

use super::{
    library::Library,
    walk::{self, Spot, Value},
};

/// `core::Signal` has 40 virtual functions, and no other base class has half as many.
const MIN_SIGNAL_FUNCTIONS: usize = 32;
/// `StoreRelaxed` and `StoreRelease`, after the two destructors.
const STORES: [usize; 2] = [2, 3];
/// The `amd_signal_t` pointer, after the vtable's.
const SIGNAL_FIELD: i64 = 8;
/// A vtable starts with the distance to its object's start, and with the type information.
const HEADER_WORDS: usize = 2;

pub fn sites(library: &Library) -> Vec<(u64, Site)> {
    let (base, words) = library.pointer_constants().unwrap_or_default();
    let is_code = |position: usize| {
        words
            .get(position)
            .is_some_and(|word| library.code.contains(word))
    };
    let address = |position: usize| Value::Address(base + 8 * position as u64);
    let mut sites = Vec::new();
    let mut primary = None;
    for first in (HEADER_WORDS..words.len()).filter(|&first| is_code(first) && !is_code(first - 1))
    {
        let to_top = words[first - HEADER_WORDS] as i64;
        // A class's other vtables follow its primary one.
        if to_top == 0 {
            primary = Some(first);
        }
        if !(-4096..0).contains(&to_top) || !(first..first + MIN_SIGNAL_FUNCTIONS).all(is_code) {
            continue;
        }
        let load = |from| match from {
            Value::Given(RDI, 0) => address(first),
            Value::Given(RDI, offset) if offset == to_top => {
                primary.map_or(Value::Unknown, address)
            }
            Value::Address(at) => words
                .get((at.wrapping_sub(base) / 8) as usize)
                .map_or(Value::Unknown, |&word| Value::Address(word)),
            _ => Value::Unknown,
        };
        sites.extend(STORES.into_iter().filter_map(|slot| {
            let decode = |at| library.instructions(at).next();
            let spot = walk::to_probe_site(words[first + slot], decode, load, |spot| {
                site(spot).is_some()
            })?;
            Some((spot.address, site(&spot)?))
        }));
    }
    sites
}

fn site(spot: &Spot) -> Option<Site> {
    let Value::Given(RDI, moved @ -4096..=0) = spot.get(RDI) else {
        return None;
    };
    spot.is_intact(RSI).then_some(Site::Doorbell {
        signal_offset: (SIGNAL_FIELD - moved) as u32,
    })
}
