//! The part of gpu-trace that runs inside a traced process. The HSA runtime loads it as a tool.
//!
//! It must never be the reason that a program hangs or fails. `docs/architecture.md` has the rules.

mod agent;
mod doorbell;
mod hooks;
mod hsa;
mod kernels;
mod link;
mod os;
mod owners;
mod queues;
mod timing;
mod tracer;

use std::panic::catch_unwind;

/// Called in `hsa_init`, before the program can have made a queue. Returning false declines.
///
/// # Safety
///
/// `root` is the runtime's `HsaApiTable`, and no other thread is using the runtime.
#[unsafe(export_name = "OnLoad")]
pub unsafe extern "C" fn on_load(root: *const hsa::RootTable) -> bool {
    // SAFETY: the caller's promise.
    let tables = unsafe { hsa::Tables::adopt(root) };
    let load = || match tables {
        Ok(tables) => agent::start().is_ok_and(|()| {
            hooks::install(&tables);
            true
        }),
        Err(reason) => {
            let _ = link::decline(&reason);
            false
        }
    };
    catch_unwind(load).unwrap_or(false)
}

/// Called in `hsa_shut_down`, while the runtime still works. It restores its tables itself.
#[unsafe(export_name = "OnUnload")]
pub extern "C" fn on_unload() {
    agent::with(|agent| agent.runtime_closing());
}
