//! A thread's call stack, and what entering or leaving certain functions does to taint.

use std::hash::BuildHasher;
use std::ops::Range;

use iced_x86::Register;
use rustc_hash::FxBuildHasher;

use crate::modules::Layout;
use crate::residence::HeapCall;
use crate::taint::{self, PUBLIC, Registers, Scope, Shadow, Taint};

/// How far below its return address a function's stack is taken to reach.
const STACK_REACH: u64 = 1 << 20;
/// A deeper stack keeps its innermost calls.
pub const MAX_RECORDED_CALLS: usize = 64;
/// Enough for a chain of tail calls through lazily bound stubs.
const MAX_JUMPS_PER_FRAME: usize = 24;

/// A block's position among those of all processes.
pub type BlockIndex = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Its arguments, its result and the heap's metadata are public.
    Allocator(Size),
    /// `realloc` also copies the caller's data, so what it reads cannot all be public.
    Reallocator,
    Declassified,
    /// The resolver of an indirect function to declassify: it returns the implementation.
    ResolvesDeclassified,
    /// Its third argument is a number of bytes.
    TakesLength,
    ResolvesTakesLength,
    /// It takes a length in this register, searches beyond that, and then drops what it found there.
    Searches(Register),
    ResolvesSearches(Register),
}

/// Which arguments give the size of the block that an allocator function returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    None,
    /// It returns none, and frees the one that it is given.
    Released,
    First,
    Second,
    Product,
}

impl Role {
    pub fn of_allocator(name: &str) -> Option<Self> {
        Some(match name {
            "malloc" | "valloc" | "pvalloc" => Self::Allocator(Size::First),
            "memalign" | "aligned_alloc" => Self::Allocator(Size::Second),
            "calloc" => Self::Allocator(Size::Product),
            "free" => Self::Allocator(Size::Released),
            "posix_memalign" | "malloc_usable_size" => Self::Allocator(Size::None),
            "realloc" => Self::Reallocator,
            _ => return None,
        })
    }

    pub fn of_length_taker(name: &str, is_resolver: bool) -> Option<Self> {
        let roles = match name {
            "memchr" => [Self::Searches, Self::ResolvesSearches].map(|role| role(Register::RDX)),
            "strnlen" => [Self::Searches, Self::ResolvesSearches].map(|role| role(Register::RSI)),
            "memcpy" | "memmove" | "mempcpy" | "memset" | "memcmp" | "strncmp" | "strncpy" => {
                [Self::TakesLength, Self::ResolvesTakesLength]
            }
            _ => return None,
        };
        Some(roles[usize::from(is_resolver)])
    }

    /// The taint of the length that a function with this role is being given.
    pub fn length_taint(self, registers: &Registers, by_bits: bool) -> Taint {
        let taint_of = |register| registers.taint_of(register, by_bits);
        match self {
            Self::Allocator(Size::First) => taint_of(Register::RDI),
            Self::Allocator(Size::Second) | Self::Reallocator => taint_of(Register::RSI),
            Self::Allocator(Size::Product) => taint_of(Register::RDI) | taint_of(Register::RSI),
            Self::TakesLength => taint_of(Register::RDX),
            Self::Searches(length) => taint_of(length),
            _ => PUBLIC,
        }
    }
}

#[derive(Clone)]
struct Frame {
    /// Where the return address lies.
    slot: u64,
    call_site: u64,
    caller: BlockIndex,
    /// A hash of this call and all around it.
    fingerprint: u64,
    /// Where this frame's part of `CallStack::jumps` starts.
    first_jump: usize,
    has_used_secret: bool,
    /// A frame can have several roles, through tail calls.
    allocated_bytes: Option<u64>,
    heap_call: Option<HeapCall>,
    opens_allocator_scope: bool,
    is_declassified: bool,
    is_excused: bool,
    /// The role of the function whose address this one returns.
    resolves: Option<Role>,
}

#[derive(Clone, Default)]
pub struct CallStack {
    frames: Vec<Frame>,
    /// The first jumps of the frames that have used no secret yet. A tail call leaves no other mark.
    jumps: Vec<BlockIndex>,
    pub scope: Scope,
}

/// What a returning function can change.
pub struct Effects<'a> {
    pub registers: &'a mut Registers,
    pub memory: &'a mut Shadow,
    pub layout: &'a mut Layout,
}

fn stack_below(slot: u64) -> Range<u64> {
    slot.saturating_sub(STACK_REACH)..slot.saturating_add(8)
}

impl CallStack {
    /// The addresses of the calls in progress, innermost first.
    pub fn call_sites(&self) -> impl Iterator<Item = u64> {
        self.frames.iter().rev().map(|frame| frame.call_site)
    }

    /// The blocks that made the calls in progress, innermost first.
    pub fn callers(&self) -> Vec<BlockIndex> {
        self.frames.iter().rev().take(MAX_RECORDED_CALLS).map(|frame| frame.caller).collect()
    }

    pub fn depth(&self) -> usize {
        self.frames.len()
    }

    /// The block that made the innermost call, and the calls that were in progress then.
    pub fn before_last_call(&self) -> Option<(BlockIndex, Self)> {
        let mut outer = self.clone();
        outer.frames.pop().map(|frame| (frame.caller, outer))
    }

    /// As `fingerprint`, for only so many of the innermost calls.
    pub fn inner_fingerprint(&self, calls: usize) -> u64 {
        let inner = self.frames.iter().rev().take(calls);
        inner.fold(!0, |hash, frame| FxBuildHasher.hash_one((hash, frame.caller)))
    }

    #[inline]
    pub fn fingerprint(&self) -> u64 {
        self.frames.last().map_or(0, |frame| frame.fingerprint)
    }

    #[inline(always)]
    pub fn frame(&self) -> taint::Frame {
        let Some(frame) = self.frames.last() else { return taint::Frame::default() };
        let room = (frame.first_jump + MAX_JUMPS_PER_FRAME).saturating_sub(self.jumps.len());
        taint::Frame {
            fingerprint: frame.fingerprint,
            room_for_jumps: if frame.has_used_secret { 0 } else { room as u32 },
        }
    }

    #[inline]
    pub fn jump(&mut self, block: BlockIndex) {
        if self.frame().room_for_jumps > 0 {
            self.jumps.push(block);
        }
    }

    /// Notes that the running function uses a secret, and names the blocks that newly led to such a use.
    #[inline]
    pub fn use_secret(&mut self, mut led_here: impl FnMut(BlockIndex)) {
        for frame in self.frames.iter_mut().rev().take_while(|frame| !frame.has_used_secret) {
            frame.has_used_secret = true;
            led_here(frame.caller);
            self.jumps.drain(frame.first_jump.min(self.jumps.len())..).for_each(&mut led_here);
        }
    }

    #[inline(always)]
    pub fn call(&mut self, slot: u64, call_site: u64, caller: BlockIndex) {
        // Frames at or below the new one were left by `longjmp` or an exception.
        while let Some(abandoned) = self.frames.pop_if(|frame| frame.slot <= slot) {
            self.close_scopes(&abandoned);
        }
        self.frames.push(Frame {
            slot,
            call_site,
            caller,
            fingerprint: FxBuildHasher.hash_one((self.fingerprint(), caller, call_site)),
            first_jump: self.jumps.len(),
            has_used_secret: false,
            allocated_bytes: None,
            heap_call: None,
            opens_allocator_scope: false,
            is_declassified: false,
            is_excused: false,
            resolves: None,
        });
    }

    pub fn enter(&mut self, role: Role, [first, second]: [u64; 2], registers: &mut Registers) {
        let Some(frame) = self.frames.last_mut() else { return };
        match role {
            Role::Allocator(size) => {
                registers.declassify(&[Register::RDI, Register::RSI, Register::RDX]);
                let bytes = match size {
                    Size::None | Size::Released => 0,
                    Size::First => first,
                    Size::Second => second,
                    Size::Product => first.saturating_mul(second),
                };
                frame.allocated_bytes = Some(bytes);
                let released = if size == Size::Released { first } else { 0 };
                frame.heap_call.get_or_insert(HeapCall { released, bytes });
                frame.opens_allocator_scope |= self.scope.allocator_stack.is_none();
                self.scope.allocator_stack.get_or_insert(stack_below(frame.slot));
            }
            Role::Reallocator => {
                registers.declassify(&[Register::RDI, Register::RSI]);
                frame.allocated_bytes = Some(0);
                frame.heap_call.get_or_insert(HeapCall { released: first, bytes: second });
            }
            // An inner one needs no record of its own: the outer one's results include its results.
            Role::Declassified => {
                frame.is_declassified |= self.scope.secret_writes.is_none();
                self.scope.secret_writes.get_or_insert_default();
            }
            Role::ResolvesDeclassified => frame.resolves = Some(Role::Declassified),
            Role::ResolvesTakesLength => frame.resolves = Some(Role::TakesLength),
            Role::ResolvesSearches(length) => frame.resolves = Some(Role::Searches(length)),
            Role::TakesLength | Role::Searches(_) => {}
        }
    }

    /// The running function has no findings, and its result causes none.
    pub fn excuse(&mut self) {
        if let Some(frame) = self.frames.last_mut().filter(|frame| !frame.is_excused) {
            frame.is_excused = true;
            self.scope.hiding_depth = self.scope.hiding_depth.saturating_add(1);
        }
    }

    #[inline(always)]
    pub fn ret(&mut self, slot: u64, result: u64, effects: Effects) {
        while let Some(frame) = self.frames.pop_if(|frame| frame.slot <= slot) {
            if frame.slot == slot {
                return self.leave(&frame, result, effects);
            }
            self.close_scopes(&frame);
        }
    }

    #[inline]
    fn leave(&mut self, frame: &Frame, result: u64, effects: Effects) {
        if let Some(bytes) = frame.allocated_bytes {
            effects.registers.declassify(&[Register::RAX]);
            if result != 0 {
                effects.memory.forget_atomics(result..result.saturating_add(bytes));
            }
        }
        if let Some(call) = frame.heap_call {
            effects.layout.finish_heap_call(call, frame.call_site, result, effects.memory);
        }
        if frame.is_excused {
            effects.registers.excuse(Register::RAX);
        }
        if frame.is_declassified {
            effects.registers.declassify(&[Register::RAX, Register::RDX, Register::YMM0, Register::YMM1]);
            let own_stack = stack_below(frame.slot);
            for written in self.scope.secret_writes.take().into_iter().flatten() {
                if !own_stack.contains(&written.start) {
                    effects.memory.fill(written, PUBLIC);
                }
            }
        }
        match frame.resolves {
            // One implementation can serve two names, and declassifying it matters more.
            Some(role @ (Role::TakesLength | Role::Searches(_))) => {
                _ = effects.layout.roles.entry(result).or_insert(role)
            }
            Some(role) => _ = effects.layout.roles.insert(result, role),
            None => {}
        }
        self.close_scopes(frame);
    }

    #[inline]
    fn close_scopes(&mut self, frame: &Frame) {
        self.jumps.truncate(frame.first_jump);
        if frame.opens_allocator_scope {
            self.scope.allocator_stack = None;
        }
        if frame.is_declassified {
            self.scope.secret_writes = None;
        }
        self.scope.hiding_depth = self.scope.hiding_depth.saturating_sub(frame.is_excused.into());
    }
}
