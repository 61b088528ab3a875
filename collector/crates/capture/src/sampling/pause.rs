//! SIGUSR1 pauses sampling, and resumes it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

static IS_PAUSED: AtomicBool = AtomicBool::new(false);

/// This follows whether the user has paused sampling, and announces each change.
pub struct Pause {
    announced: bool,
}

impl Pause {
    /// The signal is blocked until now, so one that came while gpu-trace started counts too.
    pub fn catch(is_paused: bool) -> nix::Result<Self> {
        extern "C" fn toggle(_: libc::c_int) {
            IS_PAUSED.fetch_not(Relaxed);
        }
        IS_PAUSED.store(is_paused, Relaxed);
        let action = SigAction::new(
            SigHandler::Handler(toggle),
            SaFlags::SA_RESTART,
            SigSet::empty(),
        );
        // SAFETY: the handler only changes an atomic.
        unsafe { sigaction(Signal::SIGUSR1, &action) }?;
        SigSet::from(Signal::SIGUSR1).thread_unblock()?;
        Ok(Self { announced: false })
    }

    pub fn is_on(&mut self) -> bool {
        let is_paused = IS_PAUSED.load(Relaxed);
        match (std::mem::replace(&mut self.announced, is_paused), is_paused) {
            (false, true) => log::info!(
                "PC sampling is paused. `kill -USR1 {}` resumes it.",
                std::process::id()
            ),
            (true, false) => log::info!("PC sampling is resumed."),
            _ => {}
        }
        is_paused
    }
}
