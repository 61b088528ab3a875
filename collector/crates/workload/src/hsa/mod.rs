//! The HSA runtime behind safe types. Nothing is ever freed, as the process is short-lived.

mod api;
mod memory;
mod queue;
mod signal;

use std::{
    ffi::{CStr, CString, c_char},
    path::Path,
    ptr::{null, null_mut},
    time::Duration,
};

use gpu_trace_common::counters::unpadded;

use crate::Failure;
use api::{Api, Handle, Status, call};
pub use memory::{Arguments, Buffer};
pub use queue::Queue;
pub use signal::Signal;

/// The runtime, once it has started.
pub struct Runtime {
    api: Api,
    /// The longest that a wait for the GPU may take.
    patience: Duration,
}

/// An agent is a CPU or a GPU.
#[derive(Clone)]
pub struct Agent {
    handle: Handle,
    pub is_gpu: bool,
    /// For a GPU, such as `gfx942`.
    pub name: String,
    /// Its number in the driver's topology.
    pub node: u32,
}

extern "C" fn collect(handle: Handle, all: &mut Vec<Handle>) -> Status {
    all.push(handle);
    0
}

pub fn can_load(library: &Path) -> bool {
    api::open(library).is_ok()
}

impl Runtime {
    pub fn start(library: &Path, patience: Duration) -> Result<&'static Self, Failure> {
        let api = Api::load(library)?;
        // SAFETY: it takes no argument.
        unsafe { call!(api, hsa_init())? };
        Ok(Box::leak(Box::new(Self { api, patience })))
    }

    /// What its builder called it.
    pub fn version(&self) -> Option<String> {
        const BUILD_VERSION: u32 = 0x200;
        let mut text: *const c_char = null();
        // SAFETY: the answer is a pointer to a constant string.
        unsafe {
            call!(
                self.api,
                hsa_system_get_info(BUILD_VERSION, (&raw mut text).cast())
            )
            .ok()?;
            Some(CStr::from_ptr(text.as_ref()?).to_string_lossy().into())
        }
    }

    pub fn agents(&self) -> Result<Vec<Agent>, Failure> {
        const NAME: u32 = 0;
        const DEVICE: u32 = 17;
        const DEVICE_GPU: u32 = 1;
        const DRIVER_NODE: u32 = 0xa004;
        let mut handles = Vec::new();
        // SAFETY: the callback takes the list.
        unsafe { call!(self.api, hsa_iterate_agents(collect, &mut handles))? };
        let mut agents = Vec::new();
        for handle in handles {
            let mut name = [0u8; 64];
            let mut device = 0u32;
            let mut node = 0u32;
            // SAFETY: each answer has the size of its variable.
            unsafe {
                call!(
                    self.api,
                    hsa_agent_get_info(handle, NAME, (&raw mut name).cast())
                )?;
                call!(
                    self.api,
                    hsa_agent_get_info(handle, DEVICE, (&raw mut device).cast())
                )?;
                // Other accelerators do not know AMD's own attributes.
                if device == DEVICE_GPU {
                    call!(
                        self.api,
                        hsa_agent_get_info(handle, DRIVER_NODE, (&raw mut node).cast())
                    )?;
                }
            }
            agents.push(Agent {
                handle,
                is_gpu: device == DEVICE_GPU,
                name: unpadded(&name).into(),
                node,
            });
        }
        Ok(agents)
    }

    /// Loads a code object, and returns the address of a kernel's descriptor.
    pub fn load(&self, gpu: &Agent, code: &'static [u8], kernel: &str) -> Result<u64, Failure> {
        const BASE_PROFILE: u32 = 0;
        const DEFAULT_ROUNDING: u32 = 0;
        const KERNEL_OBJECT: u32 = 22;
        let api = &self.api;
        let name = CString::new(format!("{kernel}.kd")).expect("a kernel's name has no zero");
        let mut reader = 0;
        let mut executable = 0;
        let mut symbol = 0;
        let mut address = 0u64;
        // SAFETY: the code lasts for ever, each handle comes from the call before, and what is null is optional.
        unsafe {
            call!(
                api,
                hsa_code_object_reader_create_from_memory(code.as_ptr(), code.len(), &mut reader)
            )?;
            call!(
                api,
                hsa_executable_create_alt(BASE_PROFILE, DEFAULT_ROUNDING, null(), &mut executable)
            )?;
            call!(
                api,
                hsa_executable_load_agent_code_object(
                    executable,
                    gpu.handle,
                    reader,
                    null(),
                    null_mut()
                )
            )?;
            call!(api, hsa_executable_freeze(executable, null()))?;
            call!(
                api,
                hsa_executable_get_symbol_by_name(
                    executable,
                    name.as_ptr(),
                    &gpu.handle,
                    &mut symbol
                )
            )?;
            call!(
                api,
                hsa_executable_symbol_get_info(symbol, KERNEL_OBJECT, (&raw mut address).cast())
            )?;
        }
        Ok(address)
    }
}
