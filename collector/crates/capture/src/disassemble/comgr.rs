//! comgr as the disassembler. It is a library, so gpu-trace runs itself to load it, as an ordinary user.

use std::{
    ffi::{CStr, CString, c_char, c_void},
    io::Write,
    io::{self, Read},
    mem::transmute,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

use anyhow::{Result, ensure};

use super::tools::Texts;

pub const SUBCOMMAND: &str = "disassemble-with-comgr";

#[derive(clap::Args)]
pub struct Options {
    library: PathBuf,
    target: String,
}

struct Work {
    code: Vec<u8>,
    text: String,
}

type ReadMemory = unsafe extern "C" fn(u64, *mut u8, u64, &mut Work) -> u64;
type Print = unsafe extern "C" fn(*const c_char, &mut Work);
type Create =
    extern "C" fn(*const c_char, ReadMemory, Print, extern "C" fn(u64, &mut Work), &mut u64) -> u32;
type Disassemble = extern "C" fn(u64, u64, &mut Work, &mut u64) -> u32;

pub(super) fn command(library: &Path, target: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg(SUBCOMMAND).arg(library).arg(target);
    command
}

pub(super) fn parse(output: &str) -> Texts {
    let lines = output.lines().filter_map(|line| line.split_once(' '));
    lines
        .filter_map(|(position, text)| Some((position.parse().ok()?, text.to_owned())))
        .collect()
}

/// Prints the position and text of each instruction on stdin.
pub fn run(Options { library, target }: &Options) -> Result<ExitCode> {
    ensure!(
        !nix::unistd::geteuid().is_root(),
        "root does not load comgr"
    );
    let name = CString::new(library.as_os_str().as_bytes())?;
    let isa = CString::new(format!("amdgcn-amd-amdhsa--{target}"))?;
    // SAFETY: the names end in a zero, and the types are those of `amd_comgr.h`.
    let (create, disassemble) = unsafe {
        let library = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY);
        let names = [
            c"amd_comgr_create_disassembly_info",
            c"amd_comgr_disassemble_instruction",
        ];
        let [create, disassemble] = names.map(|name| libc::dlsym(library, name.as_ptr()));
        ensure!(
            ![library, create, disassemble].contains(&std::ptr::null_mut()),
            "cannot load {name:?}"
        );
        (
            transmute::<*mut c_void, Create>(create),
            transmute::<*mut c_void, Disassemble>(disassemble),
        )
    };
    let mut work = Work {
        code: Vec::new(),
        text: String::new(),
    };
    let mut handle = 0;
    ensure!(
        create(
            isa.as_ptr(),
            read_memory,
            print,
            ignore_address,
            &mut handle
        ) == 0,
        "it does not know {target}"
    );
    io::stdin().read_to_end(&mut work.code)?;
    let mut position = 0;
    let mut output = String::new();
    while position < work.code.len() as u64 {
        let mut size = 0;
        if disassemble(handle, position, &mut work, &mut size) != 0 || size == 0 {
            work.text = "(unknown)".into();
            size = 4;
        }
        output += &format!("{position} {}\n", work.text.trim());
        position += size;
    }
    std::io::stdout().write_all(output.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

unsafe extern "C" fn read_memory(from: u64, to: *mut u8, size: u64, work: &mut Work) -> u64 {
    let rest = work.code.get(from as usize..).unwrap_or_default();
    let count = rest.len().min(size as usize);
    // SAFETY: comgr has room for `size` bytes.
    unsafe { to.copy_from_nonoverlapping(rest.as_ptr(), count) };
    count as u64
}

unsafe extern "C" fn print(text: *const c_char, work: &mut Work) {
    // SAFETY: comgr's text ends in a zero.
    work.text = unsafe { CStr::from_ptr(text) }
        .to_string_lossy()
        .into_owned();
}

extern "C" fn ignore_address(_: u64, _: &mut Work) {}
