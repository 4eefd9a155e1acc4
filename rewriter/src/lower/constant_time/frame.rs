//! The frame that a repair puts below all that the original code uses, and the routines that take their arguments there.
//!
//! It holds all of a repair's state. So a repair needs no runtime, and a signal handler or another thread can run one too.

use std::collections::BTreeMap;

use crate::lower::routines::routines;
use crate::plan::constant_time::{Capture, Repair, StepId};
use crate::plan::dual_path::RED_ZONE;

/// All ones while the running path is the one that the original would take, and otherwise zero.
pub const WANTED: i64 = 0;
pub const CARRIED: i64 = 8;
/// The arguments of the routines. A division has its dividend in the first two, and leaves its results there.
pub const ADDRESS: i64 = 16;
pub const START: i64 = 24;
pub const END: i64 = 32;
pub const SIZE: i64 = 40;
pub const MODE: i64 = 48;
/// All ones once a routine has found what it was asked for.
pub const FOUND: i64 = 56;
/// All ones if a store is to change anything.
pub const STORES: i64 = 64;
pub const BUFFER_ADDRESS: i64 = 72;
/// A byte for each flag.
pub const FLAGS: i64 = 80;
pub const MXCSR: i64 = 88;
pub const FUEL: i64 = 96;
/// How much of the stack above this frame's start is sure to be there.
pub const STACK_BYTES: i64 = 104;
/// The pages that the kernel has vouched for, each with a one if it can be written.
pub const PAGE_COUNT: i64 = 112;
pub const PAGES: i64 = 120;
pub const MOST_PAGES: i64 = 32;
/// Readable pages that loads have just used.
pub const RECENT: i64 = PAGES + 8 * MOST_PAGES;
pub const RECENT_COUNT: i64 = 8;
/// A word for each general register. That of rsp is for rax, while flags are put back.
pub const SPILLS: i64 = RECENT + 8 * RECENT_COUNT;
/// Stands in for an operand in memory. It has room to align 32 bytes.
pub const BUFFER: i64 = SPILLS + 16 * 8;
pub const VECTORS: i64 = BUFFER + 64;
const FIXED_BYTES: i64 = VECTORS + 16 * 32;

/// A NOP that tells the analysis that the flags are public. It stands before a branch that goes the same way for every
/// secret within the stated bounds. Where such a branch leads, the analysis finds the leak.
pub const PUBLIC_FLAGS: [u8; 8] = *b"\x0f\x1f\x84\x37TACF";

routines!(
    "routines.s" as "constant_time",
    [probe, scan, store_alone, store, divide],
    carried = CARRIED + 16,
    address = ADDRESS + 16,
    start = START + 16,
    end = END + 16,
    size = SIZE + 16,
    mode = MODE + 16,
    found = FOUND + 16,
    stores = STORES + 16,
    buffer_address = BUFFER_ADDRESS + 16,
    stack_bytes = STACK_BYTES + 16,
    page_count = PAGE_COUNT + 16,
    pages = PAGES + 16,
    most_pages = MOST_PAGES,
    public_flags = u64::from_le_bytes(PUBLIC_FLAGS),
);

/// Where one repair keeps what only it has.
pub struct Frame {
    /// From the frame's start to its end, where the original's stack begins.
    pub bytes: i64,
    /// From its start to the stack's height zero.
    pub depth: i64,
    /// For each step at which a path can wait: a byte that says whether one does.
    pub is_waiting: BTreeMap<StepId, i64>,
    /// That path's `WANTED`, and then what it keeps.
    pub states: BTreeMap<StepId, i64>,
    pub captures: BTreeMap<Capture, i64>,
    /// For each of the repair's bounds, the turns that are left.
    pub turns: Vec<i64>,
}

impl Frame {
    /// `words_of` says how many a path keeps at a step.
    pub fn new(repair: &Repair, words_of: impl Fn(StepId) -> usize) -> Self {
        let waiting = || repair.paths.kept.keys().copied();
        let mut bytes = FIXED_BYTES + waiting().count().next_multiple_of(8) as i64;
        let mut reserve = |words: usize| {
            bytes += 8 * words as i64;
            bytes - 8 * words as i64
        };
        let states = waiting().map(|id| (id, reserve(1 + words_of(id)))).collect();
        let captures = repair.captures.iter().map(|&capture| (capture, reserve(1))).collect();
        let turns = repair.bounds.iter().map(|_| reserve(1)).collect();
        let lowest = repair.steps.all.iter().map(|step| step.height).min().unwrap_or(0).min(0);
        let depth = ((bytes + RED_ZONE + 8 - lowest) as u64).next_multiple_of(64) as i64;
        Self { bytes, depth, is_waiting: waiting().zip(FIXED_BYTES..).collect(), states, captures, turns }
    }
}
