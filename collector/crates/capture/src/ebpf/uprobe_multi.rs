//! `uprobe_multi` links, which aya offers only on a newer Rust than ours.
//!
//! One link holds all of a library's probes. With a link each, removing them takes a tenth of a second apiece.

use std::{
    ffi::CString,
    io, mem,
    os::{
        fd::{AsFd, AsRawFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use anyhow::{Context, Result, ensure};
use aya::{Ebpf, maps::Map};
use aya_obj::{
    Object,
    generated::{
        bpf_attach_type::BPF_TRACE_UPROBE_MULTI, bpf_attr, bpf_cmd,
        bpf_prog_type::BPF_PROG_TYPE_KPROBE,
    },
};

use super::probe_sites::Probe;

/// This is a loaded kernel program that can be attached to many instructions with one link.
pub struct MultiProbe(OwnedFd);

impl MultiProbe {
    /// Loads one program of `object`, with the maps that aya has made for it. Fails before Linux 6.6.
    pub fn load(object: &[u8], name: &str, loaded: &Ebpf) -> Result<Self> {
        let mut object = Object::parse(object)?;
        // The verifier wants the types of callbacks.
        let features = aya::features().btf().context("the kernel takes no BTF")?;
        let types = load_types(
            &object
                .fixup_and_sanitize_btf(features)?
                .context("the object has no BTF")?
                .to_bytes(),
        )?;
        let definitions = mem::take(&mut object.maps);
        let maps = definitions
            .iter()
            .filter_map(|(name, definition)| match loaded.map(name)? {
                Map::Array(map)
                | Map::HashMap(map)
                | Map::LruHashMap(map)
                | Map::PerCpuArray(map)
                | Map::RingBuf(map) => {
                    Some((name.as_str(), map.fd().as_fd().as_raw_fd(), definition))
                }
                _ => None,
            });
        let code_sections = object
            .functions
            .keys()
            .map(|&(section, _)| section)
            .collect();
        object.relocate_maps(maps, &code_sections)?;
        object.relocate_calls(&code_sections)?;

        let program = object.programs.get(name).context("no such program")?;
        let function = &object.functions[&program.function_key()];
        let function_types = function.func_info.func_info_bytes();
        let mut request = blank();
        request.__bindgen_anon_3.prog_type = BPF_PROG_TYPE_KPROBE as u32;
        request.__bindgen_anon_3.expected_attach_type = BPF_TRACE_UPROBE_MULTI as u32;
        request.__bindgen_anon_3.insns = function.instructions.as_ptr() as u64;
        request.__bindgen_anon_3.insn_cnt = function.instructions.len() as u32;
        request.__bindgen_anon_3.license = program.license.as_ptr() as u64;
        request.__bindgen_anon_3.prog_btf_fd = types.as_raw_fd() as u32;
        request.__bindgen_anon_3.func_info = function_types.as_ptr() as u64;
        request.__bindgen_anon_3.func_info_cnt = function.func_info.len() as u32;
        request.__bindgen_anon_3.func_info_rec_size = function.func_info_rec_size as u32;
        let program = Self(create(bpf_cmd::BPF_PROG_LOAD, &mut request)?);

        // Older kernels load it too. Only one that knows the link gets as far as seeing that this is no library.
        let refusal = program
            .attach(
                Path::new("/"),
                &[Probe {
                    offset: 0,
                    cookie: 0,
                }],
            )
            .err();
        ensure!(
            refusal.and_then(|error| error.raw_os_error()) == Some(libc::EBADF),
            "no uprobe_multi"
        );
        Ok(program)
    }

    pub fn attach(&self, library: &Path, probes: &[Probe]) -> io::Result<OwnedFd> {
        let path = CString::new(library.as_os_str().as_bytes())?;
        let (offsets, cookies): (Vec<_>, Vec<_>) = probes
            .iter()
            .map(|probe| (probe.offset, probe.cookie))
            .unzip();
        let mut request = blank();
        request.link_create.__bindgen_anon_1.prog_fd = self.0.as_raw_fd() as u32;
        request.link_create.attach_type = BPF_TRACE_UPROBE_MULTI as u32;
        request.link_create.__bindgen_anon_3.uprobe_multi.path = path.as_ptr() as u64;
        request.link_create.__bindgen_anon_3.uprobe_multi.offsets = offsets.as_ptr() as u64;
        request.link_create.__bindgen_anon_3.uprobe_multi.cookies = cookies.as_ptr() as u64;
        request.link_create.__bindgen_anon_3.uprobe_multi.cnt = probes.len() as u32;
        create(bpf_cmd::BPF_LINK_CREATE, &mut request)
    }
}

fn load_types(btf: &[u8]) -> io::Result<OwnedFd> {
    let mut request = blank();
    request.__bindgen_anon_7.btf = btf.as_ptr() as u64;
    request.__bindgen_anon_7.btf_size = btf.len() as u32;
    create(bpf_cmd::BPF_BTF_LOAD, &mut request)
}

fn blank() -> bpf_attr {
    // SAFETY: it holds only integers.
    unsafe { mem::zeroed() }
}

/// For the commands that only read through the pointers in `request`, and return a descriptor.
fn create(command: bpf_cmd, request: &mut bpf_attr) -> io::Result<OwnedFd> {
    // SAFETY: the kernel writes only to `request`, whose size it is told.
    match unsafe {
        libc::syscall(
            libc::SYS_bpf,
            command as u32,
            request,
            size_of::<bpf_attr>(),
        )
    } {
        ..0 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new.
        descriptor => Ok(unsafe { OwnedFd::from_raw_fd(descriptor as i32) }),
    }
}
