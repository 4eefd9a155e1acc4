//! Emits a module's new code. `blocks` walks the original, and a `Lower` says what takes each instruction's place.

pub mod assembler;
mod blocks;
pub mod masking;

use assembler::{Assembler, Label};
pub use blocks::{Chunk, Lowered};

use crate::facts::{BlockId, Registers};

/// The two ways into a block's new code.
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

/// A way to rewrite code. It is given the blocks of some whole functions, in order of address.
pub trait Lower {
    /// Where the new code goes.
    fn assembler(&mut self) -> &mut Assembler;

    /// Starts a block. `is_fallen_into` says whether the code just before runs on into it.
    fn enter(&mut self, block: BlockId, is_fallen_into: bool, is_hot_loop: bool) -> Entrances;

    fn instruction(&mut self, original: Original) -> Outcome;

    /// Goes on to the block that followed in the original. If `is_next`, that one will be emitted next.
    fn leave(&mut self, block: BlockId, is_next: bool);
}
