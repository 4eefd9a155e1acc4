//! The routines of `routines.s`, and the layout of the state that they share with the regions.

use crate::lower::routines::routines;
use crate::plan::dual_path::RED_ZONE;

/// A thread's state, as offsets from `fs`. It lies in memory because the core restores registers.
pub mod thread {
    use tacit_abi::tls::START;

    /// Not zero once the thread has a log, unless a region is open.
    pub const IS_IDLE: u32 = START;
    pub const LOG: u32 = START + 8;
    pub const CURSOR: u32 = START + 16;
    pub const LIMIT: u32 = START + 24;
    /// The innermost open region's frame.
    pub const FRAME: u32 = START + 32;
    /// Where the dead part of the stack ends, plus the red zone.
    pub const FLOOR: u32 = START + 40;
    pub const FLAGS: u32 = START + 48;
    pub const RAX_BESIDE_FLAGS: u32 = START + 56;
    /// A word for each general register.
    pub const SPILLS: u32 = START + 64;
    pub const END: u32 = SPILLS + 16 * 8;
}

/// What is kept for each open region.
pub mod frame {
    /// The log's cursor at the branch, and at the start of the present path.
    pub const FIRST: i64 = 0;
    pub const PATH_START: i64 = 8;
    /// Where the path's own entries end, if a nested region with the same join follows. Otherwise zero.
    pub const PATH_END: i64 = 16;
    pub const OUTER_FLOOR: i64 = 24;
    /// Two 32-bit words: whether the stores count of the path not taken, and of the path taken.
    pub const IS_TRUE: i64 = 32;
    /// It is never written.
    pub const ZERO: i64 = 40;
    pub const BYTES: i64 = 48;
}

/// A store of 1, 2, 4 or 8 bytes in the log.
pub mod entry {
    pub const ADDRESS: i64 = 0;
    pub const SIZE: i64 = 8;
    pub const IS_VALID: i64 = 12;
    pub const OLD: i64 = 16;
    pub const NEW: i64 = 24;
    pub const BYTES: i64 = 32;
}

/// A module's added data.
pub mod data {
    /// One of these is set once the processor has been probed.
    pub const ONE_PATH: u64 = 0;
    pub const TWO_PATHS: u64 = 4;
    /// For each imported function: its address, then the distance from there to its logging copy.
    pub const IMPORTS: u64 = super::thread::END as u64;
    pub const IMPORT_BYTES: u64 = 16;
}

const LOG_BYTES: u64 = 256 << 20;
/// Before the log it holds the frames, and after it the rest of a store that passed the limit.
const MARGIN: u64 = 4096;

routines!(
    "routines.s" as "dual_path",
    [roll_back_taken, roll_back_not_taken, commit, close, log_live_range, log_range, copy, fill, prepare, probe, probe_join,
     overflow, escape, stranger],
    is_idle = thread::IS_IDLE,
    log = thread::LOG,
    cursor = thread::CURSOR,
    limit = thread::LIMIT,
    frame = thread::FRAME,
    floor = thread::FLOOR,
    first = frame::FIRST,
    path_start = frame::PATH_START,
    path_end = frame::PATH_END,
    outer_floor = frame::OUTER_FLOOR,
    is_true = frame::IS_TRUE,
    is_valid = entry::IS_VALID,
    frame_bytes = frame::BYTES,
    address = entry::ADDRESS,
    size = entry::SIZE,
    old = entry::OLD,
    new = entry::NEW,
    entry_bytes = entry::BYTES,
    one_path = data::ONE_PATH,
    two_paths = data::TWO_PATHS,
    log_bytes = LOG_BYTES,
    margin = MARGIN,
    red_zone = RED_ZONE,
);
