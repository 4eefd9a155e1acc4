//! A thread's call stack, and what entering or leaving certain functions does to taint.

use std::ops::Range;

use iced_x86::Register;

use crate::modules::Layout;
use crate::taint::{PUBLIC, Registers, Scope, Shadow};

/// How far below its return address a function's stack is taken to reach.
const STACK_REACH: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Its arguments, its result and the heap's metadata are public.
    Allocator(Size),
    /// `realloc` also copies the caller's data, so what it reads cannot all be public.
    Reallocator,
    Declassified,
    /// The resolver of an indirect function to declassify: it returns the implementation.
    ResolvesDeclassified,
}

/// Which arguments give the size of the block that an allocator function returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    None,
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
            "free" | "posix_memalign" | "malloc_usable_size" => Self::Allocator(Size::None),
            "realloc" => Self::Reallocator,
            _ => return None,
        })
    }
}

#[derive(Clone)]
struct Frame {
    /// Where the return address lies.
    slot: u64,
    call_site: u64,
    /// A frame can have several roles, through tail calls.
    allocated_bytes: Option<u64>,
    opens_allocator_scope: bool,
    is_declassified: bool,
    resolves_declassified: bool,
}

#[derive(Clone, Default)]
pub struct CallStack {
    frames: Vec<Frame>,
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

    #[inline]
    pub fn call(&mut self, slot: u64, call_site: u64) {
        // Frames at or below the new one were left by `longjmp` or an exception.
        while let Some(abandoned) = self.frames.pop_if(|frame| frame.slot <= slot) {
            self.close_scopes(&abandoned);
        }
        self.frames.push(Frame {
            slot,
            call_site,
            allocated_bytes: None,
            opens_allocator_scope: false,
            is_declassified: false,
            resolves_declassified: false,
        });
    }

    pub fn enter(&mut self, role: Role, [first, second]: [u64; 2], registers: &mut Registers) {
        let Some(frame) = self.frames.last_mut() else { return };
        match role {
            Role::Allocator(size) => {
                registers.declassify(&[Register::RDI, Register::RSI, Register::RDX]);
                frame.allocated_bytes = Some(match size {
                    Size::None => 0,
                    Size::First => first,
                    Size::Second => second,
                    Size::Product => first.saturating_mul(second),
                });
                frame.opens_allocator_scope |= self.scope.allocator_stack.is_none();
                self.scope.allocator_stack.get_or_insert(stack_below(frame.slot));
            }
            Role::Reallocator => {
                registers.declassify(&[Register::RDI, Register::RSI]);
                frame.allocated_bytes = Some(0);
            }
            // An inner one needs no record of its own: the outer one's results include its results.
            Role::Declassified => {
                frame.is_declassified |= self.scope.secret_writes.is_none();
                self.scope.secret_writes.get_or_insert_default();
            }
            Role::ResolvesDeclassified => frame.resolves_declassified = true,
        }
    }

    #[inline]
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
        if frame.is_declassified {
            effects.registers.declassify(&[Register::RAX, Register::RDX, Register::YMM0, Register::YMM1]);
            let own_stack = stack_below(frame.slot);
            for written in self.scope.secret_writes.take().into_iter().flatten() {
                if !own_stack.contains(&written.start) {
                    effects.memory.fill(written, PUBLIC);
                }
            }
        }
        if frame.resolves_declassified {
            effects.layout.roles.insert(result, Role::Declassified);
        }
        self.close_scopes(frame);
    }

    #[inline]
    fn close_scopes(&mut self, frame: &Frame) {
        if frame.opens_allocator_scope {
            self.scope.allocator_stack = None;
        }
        if frame.is_declassified {
            self.scope.secret_writes = None;
        }
    }
}
