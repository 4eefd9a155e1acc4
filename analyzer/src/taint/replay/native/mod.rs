//! Replays as machine code, which goes from each run of the stream straight to the next.
//!
//! The code stops at a run that no compiled replay fits, and at each call and return.

mod arena;
mod emitter;
mod ending;
mod questions;
mod translate;

use std::alloc::{Layout, alloc_zeroed, handle_alloc_error};

use rustc_hash::FxHashMap;

use self::arena::Arena;
use self::emitter::Emitter;
use super::{Footprint, Replay};
use crate::taint::shadow::CachedPage;
use crate::taint::{ReadOnly, Registers, Scope, Shadow, Summary};

pub const MAX_REPLAYS: usize = 1 << 16;
const METERS: usize = 1 << 16;
const MAX_CONSTANTS: usize = 1 << 15;
const MAX_ZONES: usize = 1 << 10;
const MAX_JUMPS: usize = 31;
const MAX_WINDOWS: usize = 1 << 10;

/// Below `MAX_REPLAYS`. The caller numbers them.
pub type ReplayId = usize;

/// Where a block's code starts. The default stops at once.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Entry(u32);

/// The block to compile.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    /// What the `News` call it.
    pub index: u32,
    pub summary: &'a Summary,
    pub footprint: &'a Footprint,
    /// How many its runs hold.
    pub words: usize,
}

/// What the code must know about the thread's innermost call.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Frame {
    pub fingerprint: u64,
    /// How many more jumps to list, until a run uses a secret.
    pub room_for_jumps: u32,
}

/// What the call stack has to learn from the runs that the code is done with.
#[repr(C)]
pub struct News {
    /// After the jumps.
    pub used_secret: bool,
    jump_count: u32,
    /// The code writes one more than it counts.
    jumps: [u32; MAX_JUMPS + 1],
    /// Of a call or a return: where the return address lies.
    pub slot: u64,
    /// Of a return.
    pub result: u64,
    /// Of a call.
    pub call_site: u64,
    pub caller: u64,
}

impl News {
    /// The blocks that ended in a jump.
    #[inline(always)]
    pub fn jumps(&self) -> &[u32] {
        &self.jumps[..self.jump_count as usize]
    }
}

/// Counts the runs of one replay with leaks under one call stack. The top bits of its key choose it.
#[repr(C)]
struct Meter {
    key: u64,
    runs: u64,
}

/// A meter's key is this, exclusive or the stack's fingerprint. It is never zero, as unused keys are.
fn salt(replay: ReplayId) -> u64 {
    (replay as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

#[derive(Default)]
#[repr(C)]
struct Interval {
    start: u64,
    len: u64,
}

/// All that the code reaches through one register. Zeros make a valid one.
#[repr(C)]
struct State {
    frame: Frame,
    news: News,
    is_in_allocator: bool,
    is_declassifying: bool,
    allocator_stack: Interval,
    code: u64,
    entry_count: u64,
    public_page: u64,
    /// Where a replay's checks found the memory that it is about to write.
    windows: [u64; MAX_WINDOWS],
    zones: [Interval; MAX_ZONES],
    constants: [u128; MAX_CONSTANTS],
    /// For each replay, the runs that the code has counted.
    runs: [u64; MAX_REPLAYS],
    meters: [Meter; METERS],
}

/// In two registers, as the calling convention has it.
#[repr(C)]
struct Stop {
    at: *const u64,
    outcome: u32,
}

/// How far the code got with the run at which it stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Untouched,
    /// The replay has had its effect on taint, but is not counted.
    Applied(ReplayId),
    /// The run before it ended thus, as the `News` say.
    Called,
    Returned,
}

impl Outcome {
    fn encode(self) -> u32 {
        match self {
            Self::Untouched => 0,
            Self::Called => 1,
            Self::Returned => 2,
            Self::Applied(replay) => replay as u32 + 3,
        }
    }

    #[inline(always)]
    fn decode(number: u32) -> Self {
        match number {
            0 => Self::Untouched,
            1 => Self::Called,
            2 => Self::Returned,
            _ => Self::Applied(number as usize - 3),
        }
    }
}

type Code = unsafe extern "sysv64" fn(
    state: *mut State,
    run: *const u64,
    registers: *mut Registers,
    pages: *const CachedPage,
    entries: *const Entry,
    end: *const u64,
) -> Stop;

pub struct Native {
    arena: Arena,
    state: Box<State>,
    /// Their positions in the state.
    constants: FxHashMap<u128, usize>,
    zone_count: usize,
}

impl Native {
    /// `None` without AVX, or where memory cannot be made executable.
    pub fn new() -> Option<Self> {
        let mut arena = Arena::new().filter(|_| is_x86_feature_detected!("avx"))?;
        let layout = Layout::new::<State>();
        // SAFETY: the layout has a size.
        let zeroed = unsafe { alloc_zeroed(layout) }.cast::<State>();
        if zeroed.is_null() {
            handle_alloc_error(layout);
        }
        // SAFETY: the allocation has the state's layout, and its zeros are valid for every field.
        let mut state = unsafe { Box::from_raw(zeroed) };
        state.code = arena.address();
        let mut constants = FxHashMap::default();
        let mut emitter = Emitter::new(0, &mut state, &mut constants);
        emitter.stop(Outcome::Untouched)?;
        arena.append(&emitter.finish())?;
        Some(Self { arena, state, constants, zone_count: 0 })
    }

    /// The replays are tried in the order given.
    pub fn compile(&mut self, source: Source, replays: &[(ReplayId, &Replay)]) -> Option<Entry> {
        let mut emitter = Emitter::new(self.arena.used(), &mut self.state, &mut self.constants);
        let entry = translate::block(&mut emitter, source, replays)?;
        self.arena.append(&emitter.finish()).map(|()| Entry(entry))
    }

    /// How many runs of a replay the code has counted.
    pub fn runs(&self, replay: ReplayId) -> u64 {
        self.state.runs[replay]
    }

    /// Lets the code count a replay with leaks, under the stack with this fingerprint. Returns the
    /// meter that counts those runs from now on, and what it had counted for its former owner.
    #[inline(always)]
    pub fn assign_meter(&mut self, replay: ReplayId, fingerprint: u64) -> (usize, u64) {
        let key = salt(replay) ^ fingerprint;
        let meter = (key >> (u64::BITS - METERS.ilog2())) as usize;
        (meter, std::mem::replace(&mut self.state.meters[meter], Meter { key, runs: 0 }).runs)
    }

    pub fn read_meter(&self, meter: usize) -> u64 {
        self.state.meters[meter].runs
    }

    /// Call this before running the code for another process, or after its layout may have changed.
    pub fn set_read_only(&mut self, read_only: &ReadOnly) {
        self.state.zones[..self.zone_count].fill_with(Interval::default);
        self.zone_count = read_only.zone_count().min(MAX_ZONES);
        for (index, zone) in self.state.zones[..self.zone_count].iter_mut().enumerate() {
            *zone = Interval::from(read_only.zone(index));
        }
    }

    /// Of the last `run`.
    #[inline(always)]
    pub fn news(&self) -> &News {
        &self.state.news
    }

    /// Applies replays to the runs at the start of `stream`, whose blocks index `entries`.
    ///
    /// Returns the number of words that are done with, and what became of the next run.
    #[inline(always)]
    pub fn run(
        &mut self,
        stream: &[u64],
        entries: &[Entry],
        (registers, memory): (&mut Registers, &mut Shadow),
        scope: &Scope,
        frame: Frame,
    ) -> (usize, Outcome) {
        (self.state.news.used_secret, self.state.news.jump_count) = (false, 0);
        let Some(&Entry(offset @ 1..)) = stream.first().and_then(|&block| entries.get(block as usize)) else {
            return (0, Outcome::Untouched);
        };
        let state = &mut *self.state;
        state.frame.fingerprint = frame.fingerprint;
        state.frame.room_for_jumps = frame.room_for_jumps.min(MAX_JUMPS as u32);
        state.is_in_allocator = scope.allocator_stack.is_some();
        state.is_declassifying = scope.secret_writes.is_some();
        state.allocator_stack = scope.allocator_stack.clone().map(Interval::from).unwrap_or_default();
        state.entry_count = entries.len() as u64;
        state.public_page = memory.public_page();
        let words = stream.as_ptr_range();
        // SAFETY: `compile` put a function of this type at the offset. It reads `stream` only below its end and
        // `entries` only below their count. It writes the state, the registers, and shadow memory only where a
        // cached page has room, all of which are borrowed exclusively.
        let stop = unsafe {
            let code = std::mem::transmute::<*const u8, Code>(self.arena.at(offset));
            code(state, words.start, registers, memory.cached_pages(), entries.as_ptr(), words.end)
        };
        ((stop.at.addr() - words.start.addr()) / size_of::<u64>(), Outcome::decode(stop.outcome))
    }
}

impl From<std::ops::Range<u64>> for Interval {
    fn from(range: std::ops::Range<u64>) -> Self {
        Self { start: range.start, len: range.end.saturating_sub(range.start) }
    }
}
