//! The FUSE protocol, version 7.40 (`linux/fuse.h`), as far as a filesystem of one file needs it.

use crate::layout::layouts;

pub const FORGET: u32 = 2;
pub const GETATTR: u32 = 3;
pub const SETATTR: u32 = 4;
pub const OPEN: u32 = 14;
pub const READ: u32 = 15;
pub const WRITE: u32 = 16;
pub const STATFS: u32 = 17;
pub const RELEASE: u32 = 18;
pub const INIT: u32 = 26;
pub const INTERRUPT: u32 = 36;
pub const IOCTL: u32 = 39;
pub const BATCH_FORGET: u32 = 42;
pub const FALLOCATE: u32 = 43;

pub const INIT_BIG_WRITES: u32 = 1 << 5;
pub const INIT_EXT: u32 = 1 << 30;
pub const INIT2_PASSTHROUGH: u32 = 1 << 5;
pub const OPEN_KEEP_CACHE: u32 = 1 << 1;
pub const OPEN_NO_FLUSH: u32 = 1 << 5;
pub const OPEN_PASSTHROUGH: u32 = 1 << 7;

layouts! {
    InHeader[40] { length: u32, opcode: u32, unique: u64, node: u64, uid: u32, gid: u32, tid: u32, padding: u32 }
    OutHeader[16] { length: u32, error: i32, unique: u64 }
    InitOut[64] {
        major: u32, minor: u32, max_readahead: u32, flags: u32, background_limits: [u16; 2], max_write: u32,
        time_granularity: u32, page_limits: [u16; 2], flags2: u32, max_stack_depth: u32, unused: [u32; 6],
    }
    AttrOut[104] {
        valid_seconds: u64, valid_nanoseconds: [u32; 2], inode: u64, size: u64, blocks: u64, times: [u32; 9],
        mode: u32, links: u32, uid: u32, gid: u32, unused: [u32; 3],
    }
    OpenOut[16] { handle: u64, flags: u32, backing_id: u32 }
    IoctlIn[32] { handle: u64, flags: u32, command: u32, argument: u64, in_size: u32, out_size: u32 }
    IoctlOut[16] { result: i32, unused: [u32; 3] }
    /// Both `fuse_read_in` and `fuse_write_in`.
    TransferIn[40] { handle: u64, offset: u64, size: u32, unused: [u32; 5] }
    FallocateIn[32] { handle: u64, offset: u64, length: u64, mode: i32, padding: u32 }
    BackingMap[16] { fd: i32, flags: u32, padding: u64 }
}
