//! The code that runs in the target. Once a thread has been pointed at it, it needs nothing more from us.
//!
//! The borrowed thread only starts a new one, puts back all that it changed, and resumes. `dlopen` could wait for a
//! thread that waits for the borrowed one, so the new thread does that. It makes a memfd, waits for us to fill and seal
//! it, loads it, and writes its reply behind the library. If we die first, it gives up.

use std::{arch::global_asm, mem::offset_of, slice};

use zerocopy::{Immutable, IntoBytes};

pub const MEMFD_NAME: &str = "gpu-trace-agent";
/// An error's text, or an empty one, ending in a zero.
pub const REPLY_BYTES: usize = 512;
/// Below the stack pointer, this much may be in use. The address to resume at goes just below that.
pub const RED_ZONE: u64 = 128;
/// Ample for the saved registers and `pthread_create`.
pub const STACK_BYTES: u64 = 32 << 10;

/// The parameters follow the stub's code. They are the same whoever injects, so that two collectors
/// can share the place.
#[repr(C)]
#[derive(Immutable, IntoBytes)]
pub struct Parameters {
    pub errno_location: u64,
    pub pthread_create: u64,
    pub pthread_detach: u64,
    pub dlopen: u64,
    pub dlsym: u64,
    pub dlerror: u64,
    pub tables: [u64; 2],
    pub library_bytes: u64,
}

/// x87, SSE, AVX, AVX-512 and APX: all that a call into the C library may change.
const VECTOR_STATE: u32 = 0x8_00e7;
/// The stub blocks all signals but glibc's own two. `setuid` waits for every thread to handle one
/// of those.
const BLOCKED_SIGNALS: u64 = !(0b11 << 31);

global_asm!(
    r#"
.pushsection .rodata.gpu_trace_stub, "a"
.globl gpu_trace_stub, gpu_trace_stub_end
.hidden gpu_trace_stub, gpu_trace_stub_end
.balign 16
gpu_trace_stub:
    pushfq
    .irp register, rax, rcx, rdx, rsi, rdi, r8, r9, r10, r11, rbx, rbp
    push \register
    .endr
    cld
    mov rbp, rsp
    sub rsp, 4096                       # 0: signal mask, 8: thread, 16: errno, 64: vector state
    and rsp, -64
    lea rdi, [rsp + 64 + 512]           # xsave leaves most of its header as it finds it
    mov ecx, 8
    xor eax, eax
    rep stosq
    mov eax, {vector_state}
    xor edx, edx
    xsave64 [rsp + 64]
    mov edi, {block}                    # the new thread inherits this
    lea rsi, [rip + .Lblocked]
    mov rdx, rsp
    call .Lsigprocmask
    call [rip + gpu_trace_stub_end + {errno_location}]
    mov rbx, rax
    mov eax, [rbx]
    mov [rsp + 16], eax
    lea rdi, [rsp + 8]
    xor esi, esi
    lea rdx, [rip + .Lthread]
    xor ecx, ecx
    call [rip + gpu_trace_stub_end + {pthread_create}]
    mov eax, [rsp + 16]
    mov [rbx], eax
    mov edi, {set_mask}
    mov rsi, rsp
    xor edx, edx
    call .Lsigprocmask
    mov eax, {vector_state}
    xor edx, edx
    xrstor64 [rsp + 64]
    mov rsp, rbp
    .irp register, rbp, rbx, r11, r10, r9, r8, rdi, rsi, rdx, rcx, rax
    pop \register
    .endr
    popfq
    ret {red_zone}

.Lsigprocmask:
    mov eax, {sigprocmask}
    mov r10d, 8
    syscall
    ret

.Lfcntl:                                # of the memfd, which is in ebx
    mov edi, ebx
    mov eax, {fcntl}
    syscall
    test eax, eax
    ret

.Lthread:
    push rbx
    push rbp
    sub rsp, 72                         # the library's path
    mov rdi, fs:0
    call [rip + gpu_trace_stub_end + {pthread_detach}]
    lea rdi, [rip + .Lname]
    mov esi, {memfd_flags}
    mov eax, {memfd_create}
    syscall
    mov ebx, eax
    mov esi, {duplicate}                # a debugger will open the path too, and must find none of its own files there
    mov edx, 600
    call .Lfcntl
    js 2f
    xchg eax, ebx
    mov edi, eax
    mov eax, {close}
    syscall
2:  mov ebp, 5000
3:  mov esi, {get_seals}
    call .Lfcntl
    js .Ldone
    test al, {seal_grow}
    jnz 4f
    lea rdi, [rip + .Lmillisecond]
    xor esi, esi
    mov eax, {nanosleep}
    syscall
    dec ebp
    jnz 3b
    jmp .Lclose
4:  lea rdi, [rsp + 64]
    mov byte ptr [rdi], 0
    mov eax, ebx
    mov ecx, 10
5:  xor edx, edx
    div ecx
    add dl, 48
    dec rdi
    mov [rdi], dl
    test eax, eax
    jnz 5b
    mov ecx, 21
    sub rdi, rcx
    mov rbp, rdi
    lea rsi, [rip + .Lfolder]
    rep movsb
    mov rdi, rbp
    mov esi, {now}
    call [rip + gpu_trace_stub_end + {dlopen}]
    test rax, rax
    jz 6f
    mov rdi, rax
    lea rsi, [rip + .Lentry]
    call [rip + gpu_trace_stub_end + {dlsym}]
    test rax, rax
    jz 6f
    mov rdi, [rip + gpu_trace_stub_end + {tables}]
    mov rsi, [rip + gpu_trace_stub_end + {tables} + 8]
    call rax
    jmp 7f
6:  call [rip + gpu_trace_stub_end + {dlerror}]
7:  lea rsi, [rip + .Lmillisecond]      # which starts with a zero
    test rax, rax
    cmovnz rsi, rax
    xor edx, edx
8:  inc edx
    cmp byte ptr [rsi + rdx - 1], 0
    je 9f
    cmp edx, {reply_bytes}
    jb 8b
9:  mov edi, ebx
    mov r10, [rip + gpu_trace_stub_end + {library_bytes}]
    mov eax, {pwrite}
    syscall
.Lclose:
    mov edi, ebx
    mov eax, {close}
    syscall
.Ldone:
    add rsp, 72
    pop rbp
    pop rbx
    ret

.Lname: .asciz "gpu-trace-agent"
.Lentry: .asciz "gpu_trace_injected"
.Lfolder: .ascii "/proc/thread-self/fd/"
.balign 8
.Lblocked: .quad {blocked}
.Lmillisecond: .quad 0, 1000000
gpu_trace_stub_end:
.popsection
"#,
    errno_location = const offset_of!(Parameters, errno_location),
    pthread_create = const offset_of!(Parameters, pthread_create),
    pthread_detach = const offset_of!(Parameters, pthread_detach),
    dlopen = const offset_of!(Parameters, dlopen),
    dlsym = const offset_of!(Parameters, dlsym),
    dlerror = const offset_of!(Parameters, dlerror),
    tables = const offset_of!(Parameters, tables),
    library_bytes = const offset_of!(Parameters, library_bytes),
    vector_state = const VECTOR_STATE,
    blocked = const BLOCKED_SIGNALS,
    red_zone = const RED_ZONE,
    reply_bytes = const REPLY_BYTES,
    block = const libc::SIG_BLOCK,
    set_mask = const libc::SIG_SETMASK,
    memfd_flags = const libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING,
    duplicate = const libc::F_DUPFD_CLOEXEC,
    get_seals = const libc::F_GET_SEALS,
    seal_grow = const libc::F_SEAL_GROW,
    now = const libc::RTLD_NOW,
    sigprocmask = const libc::SYS_rt_sigprocmask,
    memfd_create = const libc::SYS_memfd_create,
    fcntl = const libc::SYS_fcntl,
    nanosleep = const libc::SYS_nanosleep,
    pwrite = const libc::SYS_pwrite64,
    close = const libc::SYS_close,
);

unsafe extern "C" {
    static gpu_trace_stub: u8;
    static gpu_trace_stub_end: u8;
}

/// The stub's code and parameters. It can run at any address, from its first byte.
pub fn with(parameters: &Parameters) -> Vec<u8> {
    let start = &raw const gpu_trace_stub;
    let end = &raw const gpu_trace_stub_end;
    // SAFETY: the labels enclose constant bytes.
    [
        unsafe { slice::from_raw_parts(start, end.addr() - start.addr()) },
        parameters.as_bytes(),
    ]
    .concat()
}
