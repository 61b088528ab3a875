//! Keeps HIP 5.2 from hanging at a stream callback, as it does on any stream that was made while its calls were traced.
//!
//! The signal of such a callback starts at 2. The device takes it to 1, where it holds the stream until HIP's handler has
//! run the callback. But on those streams the handler first waits for 0. Later releases are content with 1, so the
//! handler is told 0 that one time.

use crate::hsa::Signal;
use std::{cell::Cell, ops::Range, sync::OnceLock};

const LESS_THAN: u32 = 2;

static CODE_OF_HIP: OnceLock<Range<usize>> = OnceLock::new();

thread_local!(static RUNNING: Cell<Option<HeldSignal>> = const { Cell::new(None) });

#[derive(Clone, Copy)]
pub struct HeldSignal {
    signal: Signal,
    /// That of its handler.
    argument: usize,
}

impl HeldSignal {
    pub(super) fn expect_from(code: Range<usize>) {
        CODE_OF_HIP.get_or_init(|| code);
    }

    /// Once true it stays so, as the streams outlast a recording.
    pub fn is_expected() -> bool {
        CODE_OF_HIP.get().is_some()
    }

    /// For a handler that is being set. One that finds earlier work unfinished sets itself again, on that work's signal.
    pub fn of_handler(signal: Signal, awaited: (u32, i64), function: usize, argument: usize) -> Option<Self> {
        CODE_OF_HIP.get().filter(|code| code.contains(&function))?;
        let inherited = || RUNNING.get().filter(|held| held.argument == argument);
        if awaited == (LESS_THAN, 2) { Some(Self { signal, argument }) } else { inherited() }
    }

    pub fn during<R>(held: Option<Self>, handler: impl FnOnce() -> R) -> R {
        RUNNING.set(held);
        let result = handler();
        RUNNING.set(None);
        result
    }

    /// What to answer a thread that has loaded `value` from `signal`.
    pub fn as_told(signal: Signal, value: i64) -> i64 {
        if value == 1 && Self::is_expected() && RUNNING.get().is_some_and(|held| held.signal == signal) {
            RUNNING.set(None);
            return 0;
        }
        value
    }
}
