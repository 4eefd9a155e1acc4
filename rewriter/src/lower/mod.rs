//! Emits a module's new code. `blocks` walks all of the original and `detours` a part of it, and a `Lower` says what
//! takes each instruction's place.

pub mod assembler;
mod blocks;
pub mod constant_time;
mod detours;
pub mod dual_path;
pub mod masking;
pub mod non_transient;
mod routines;

use assembler::{Assembler, Label};
pub use blocks::{Chunk, Lowered};
pub use detours::{Diverted, Hooked, Moved, divert};

use crate::facts::{BlockId, Registers};

/// The two ways into a stretch's new code.
#[derive(Clone, Copy)]
pub struct Entrances {
    /// For code that knows nothing of the state that the new code keeps in registers.
    pub outer: Label,
    /// For code that has set that state up.
    pub body: Label,
}

/// One original instruction, by its index in the graph, and what is live around it.
#[derive(Clone, Copy)]
pub struct Original {
    pub block: BlockId,
    pub index: usize,
    pub live_before: Registers,
    pub live_after: Registers,
}

/// The start of some instructions that run one after another: a block, or a detour.
#[derive(Clone, Copy)]
pub struct Stretch {
    pub first: Original,
    /// Whether the new code just before runs on into it.
    pub is_fallen_into: bool,
    pub is_hot_loop: bool,
}

/// What became of one instruction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Done,
    /// As `Done`, and its new code keeps some of the program's registers elsewhere for a while.
    Borrows,
    /// It cannot work in the new code, which stops the program there.
    Unsupported,
    /// As `Unsupported`, although it should have worked. Data that was taken for code can cause that.
    Failed,
}

/// A way to rewrite code. It is given stretches of instructions, in order of address.
pub trait Lower {
    /// Where the new code goes.
    fn assembler(&mut self) -> &mut Assembler;

    fn enter(&mut self, stretch: Stretch) -> Entrances;

    fn instruction(&mut self, original: Original) -> Outcome;

    /// Goes on to what followed `last` in the original. If `is_next`, that will be emitted next.
    fn leave(&mut self, last: Original, is_next: bool);
}
