//! Device memory, and the pinned memory through which it is read and written.

use std::{
    ptr::{null, null_mut},
    slice,
};

use super::{Agent, Handle, Runtime, Signal, call, collect};
use crate::{Failure, Task};

// The flags of a pool.
const KERNARG: u32 = 1;
const COARSE_GRAINED: u32 = 4;

/// A buffer is some words on a GPU, and as many on the host.
pub struct Buffer {
    runtime: &'static Runtime,
    device: (*mut u32, Handle),
    host: (*mut u32, Handle),
    words: usize,
    copied: Signal,
}

/// The arguments of a kernel, which are the address of a [`Buffer`] on its GPU.
pub struct Arguments {
    pub address: u64,
}

impl Buffer {
    pub fn new(
        runtime: &'static Runtime,
        cpu: &Agent,
        gpu: &Agent,
        words: usize,
    ) -> Result<Self, Failure> {
        Ok(Self {
            runtime,
            device: (
                runtime.allocate(gpu, COARSE_GRAINED, words, gpu)?,
                gpu.handle,
            ),
            host: (runtime.allocate(cpu, KERNARG, words, gpu)?, cpu.handle),
            words,
            copied: Signal::new(runtime)?,
        })
    }

    pub fn upload(&mut self, words: &[u32]) -> Result<(), Failure> {
        self.on_host().copy_from_slice(words);
        self.copy(self.host, self.device)
    }

    pub fn download(&mut self) -> Result<&[u32], Failure> {
        self.on_host().fill(0);
        self.copy(self.device, self.host)?;
        Ok(self.on_host())
    }

    fn on_host(&mut self) -> &mut [u32] {
        // SAFETY: it has that many words. Only a copy uses them too, and each is waited for; a failure ends the process.
        unsafe { slice::from_raw_parts_mut(self.host.0, self.words) }
    }

    fn copy(&self, from: (*mut u32, Handle), to: (*mut u32, Handle)) -> Result<(), Failure> {
        let bytes = self.words * size_of::<u32>();
        let done = self.copied;
        done.set(1);
        // SAFETY: both sides have that size, and belong to those agents.
        unsafe {
            call!(
                self.runtime.api,
                hsa_amd_memory_async_copy(
                    to.0,
                    to.1,
                    from.0,
                    from.1,
                    bytes,
                    0,
                    null(),
                    done.handle
                )
            )?
        };
        done.wait(Task::Copy)
    }
}

impl Arguments {
    pub fn new(buffer: &Buffer, cpu: &Agent, gpu: &Agent) -> Result<Self, Failure> {
        let memory = buffer.runtime.allocate(cpu, KERNARG, 2, gpu)?;
        // SAFETY: it is host memory at the start of a page, and has room for a pointer.
        unsafe { memory.cast::<*mut u32>().write(buffer.device.0) };
        Ok(Self {
            address: memory as u64,
        })
    }
}

impl Runtime {
    /// Allocates from the first of `owner`'s pools that has `flag`, for `user` to use.
    fn allocate(
        &self,
        owner: &Agent,
        flag: u32,
        words: usize,
        user: &Agent,
    ) -> Result<*mut u32, Failure> {
        const SEGMENT: u32 = 0;
        const SEGMENT_GLOBAL: u32 = 0;
        const GLOBAL_FLAGS: u32 = 1;
        let api = &self.api;
        let mut pools = Vec::new();
        // SAFETY: the callback takes the list.
        unsafe {
            call!(
                api,
                hsa_amd_agent_iterate_memory_pools(owner.handle, collect, &mut pools)
            )?
        };
        let ask = |pool, attribute| {
            let mut answer = 0u32;
            // SAFETY: both answers have 32 bits.
            unsafe {
                call!(
                    api,
                    hsa_amd_memory_pool_get_info(pool, attribute, (&raw mut answer).cast())
                )
                .ok()?
            };
            Some(answer)
        };
        let fits = |&pool: &Handle| {
            ask(pool, SEGMENT) == Some(SEGMENT_GLOBAL)
                && ask(pool, GLOBAL_FLAGS).is_some_and(|flags| flags & flag != 0)
        };
        let pool = pools.into_iter().find(fits).ok_or(Failure::NoPool)?;
        let mut memory = null_mut();
        // SAFETY: the second call is given what the first allocated, and a list of one agent.
        unsafe {
            call!(
                api,
                hsa_amd_memory_pool_allocate(pool, words * size_of::<u32>(), 0, &mut memory)
            )?;
            call!(
                api,
                hsa_amd_agents_allow_access(1, &user.handle, null(), memory)
            )?;
        }
        Ok(memory)
    }
}
