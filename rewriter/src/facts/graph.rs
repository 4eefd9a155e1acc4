//! A module's blocks and functions, and questions about them.

use std::ops::Range;

use iced_x86::{Code, Instruction, Mnemonic, Register};
use rustc_hash::FxHashMap;
use tacit_elf::{Image, Linkage, Symbol};

use super::Effects;
use super::discovery::direct_target;

pub type BlockId = usize;

/// How a block ends. `Block::next` is where it goes on, if it does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exit {
    Plain,
    /// A direct jump, conditional or not. Its target is `None` if no code was found there.
    Jump(Option<BlockId>),
    Call(Option<BlockId>),
    IndirectCall,
    IndirectJump,
    Return,
    /// A `ret` to an address that the program put there, as in a retpoline or `setcontext`.
    ReturnAsJump,
}

#[derive(Clone, Debug)]
pub struct Block {
    pub instructions: Range<usize>,
    pub exit: Exit,
    pub next: Option<BlockId>,
    pub function: usize,
    /// An indirect jump may lead here.
    pub is_open: bool,
    /// An indirect call may lead here, so the original address gets a trampoline.
    pub is_entry: bool,
    /// The program holds its address as a value.
    pub is_pointed_to: bool,
    /// It ends in a call that takes no argument, and never returns.
    pub aborts: bool,
}

impl Block {
    /// The blocks that it leads to directly, callees included.
    pub fn successors(&self) -> impl Iterator<Item = BlockId> + use<> {
        let target = if let Exit::Jump(target) | Exit::Call(target) = self.exit { target } else { None };
        target.into_iter().chain(self.next)
    }

    /// The blocks that a direct jump, or falling off the end, leads to. A call leads to none.
    pub fn local_successors(&self) -> impl Iterator<Item = BlockId> + use<> {
        let (target, next) = match self.exit {
            Exit::Jump(target) => (target, self.next),
            Exit::Plain => (None, self.next),
            _ => (None, None),
        };
        target.into_iter().chain(next)
    }
}

/// A function with the parts that were split off it, such as its cold blocks.
#[derive(Default)]
pub struct Function {
    pub blocks: Vec<BlockId>,
    /// Where its indirect jumps may lead, if they are not tail calls.
    pub jump_targets: Vec<BlockId>,
}

pub struct Graph {
    pub instructions: Vec<Instruction>,
    pub effects: Vec<Effects>,
    /// In order of address.
    pub blocks: Vec<Block>,
    pub functions: Vec<Function>,
    pub(super) imports: FxHashMap<u64, Option<u64>>,
    pub(super) padding: FxHashMap<u64, u64>,
}

/// What a PLT stub leads to.
#[derive(Clone, Copy)]
pub struct Import {
    /// The address of its GOT slot.
    pub slot: u64,
    /// This module's function of that name and its address, which the loader usually chooses.
    pub own: Option<(BlockId, u64)>,
}

pub(super) fn index_of(instructions: &[Instruction], address: u64) -> Option<usize> {
    instructions.binary_search_by_key(&address, Instruction::ip).ok()
}

impl Graph {
    pub fn index_of(&self, address: u64) -> Option<usize> {
        index_of(&self.instructions, address)
    }

    pub fn block_containing(&self, index: usize) -> BlockId {
        self.blocks.partition_point(|block| block.instructions.end <= index)
    }

    pub fn address_of(&self, block: BlockId) -> u64 {
        self.instructions[self.blocks[block].instructions.start].ip()
    }

    /// Each address that an indirect jump may reach, with the block that runs then.
    pub fn entrances(&self) -> impl Iterator<Item = (u64, BlockId)> {
        let behind_padding = self.padding.iter().filter_map(|(&nop, &next)| {
            let block = self.block_containing(self.index_of(next)?);
            (self.address_of(block) == next).then_some((nop, block))
        });
        let direct = (0..self.blocks.len()).map(|block| (self.address_of(block), block));
        direct.chain(behind_padding).filter(|&(_, block)| self.blocks[block].is_open)
    }

    /// The first address from this one on that is not among the no-ops between instructions.
    pub fn past_padding(&self, address: u64) -> u64 {
        self.padding.get(&address).copied().unwrap_or(address)
    }

    pub fn function_at(&self, address: u64) -> Option<usize> {
        self.index_of(address).map(|index| self.blocks[self.block_containing(index)].function)
    }

    pub fn indices_of<'a>(&'a self, function: &'a Function) -> impl Iterator<Item = usize> + Clone {
        function.blocks.iter().flat_map(|&block| self.blocks[block].instructions.clone())
    }

    pub fn instructions_of<'a>(
        &'a self,
        function: &'a Function,
    ) -> impl Iterator<Item = &'a Instruction> + Clone {
        function.blocks.iter().flat_map(|&block| &self.instructions[self.blocks[block].instructions.clone()])
    }

    pub fn last_of(&self, block: &Block) -> &Instruction {
        &self.instructions[block.instructions.end - 1]
    }

    /// Whether the block ends in a jump through the GOT, which follows the calling convention.
    pub fn jumps_to_import(&self, block: &Block) -> bool {
        let jump = self.last_of(block);
        block.exit == Exit::IndirectJump
            && jump.is_ip_rel_memory_operand()
            && self.imports.contains_key(&jump.ip_rel_memory_address())
    }

    /// Where the block leads, if it is a PLT stub.
    pub fn import_behind(&self, block: BlockId) -> Option<Import> {
        let stub = &self.blocks[block];
        let (jump, before) = self.instructions[stub.instructions.clone()].split_last()?;
        if !self.jumps_to_import(stub) || before.iter().any(|other| other.mnemonic() != Mnemonic::Endbr64) {
            return None;
        }
        let slot = jump.ip_rel_memory_address();
        let own = self.imports[&slot].and_then(|address| {
            let block = self.block_containing(self.index_of(address)?);
            (self.blocks[block].is_entry && self.address_of(block) == address).then_some((block, address))
        });
        Some(Import { slot, own })
    }

    /// `__stack_chk_fail` takes no argument and never returns, but stands at the end of most functions. Taken for any
    /// other callee, it would keep every argument's register live throughout them.
    pub(super) fn end_at_failed_canaries(&mut self, image: &Image, linkage: &Linkage) {
        let is_named = |symbol: &Symbol| symbol.name == b"__stack_chk_fail";
        let imported =
            linkage.relocations(image).filter(|(_, symbol, _)| symbol.as_ref().is_some_and(is_named));
        let slots: Vec<_> = imported.map(|(slot, ..)| slot).collect();
        let symbols = linkage.symbols.iter().copied().chain(image.static_symbols());
        let own: Vec<_> = symbols.filter(|it| it.is_defined && is_named(it)).map(|it| it.address).collect();
        for id in 0..self.blocks.len() {
            if let Exit::Call(Some(callee)) = self.blocks[id].exit
                && (own.contains(&self.address_of(callee))
                    || self.import_behind(callee).is_some_and(|import| slots.contains(&import.slot)))
            {
                (self.blocks[id].next, self.blocks[id].aborts) = (None, true);
            }
        }
    }

    /// Whether a function starts by dropping its return address, as a return thunk does.
    pub fn drops_return_address(&self, callee: BlockId) -> bool {
        let first = &self.instructions[self.blocks[callee].instructions.start];
        let raises_stack = match first.mnemonic() {
            Mnemonic::Lea => first.memory_displacement64() == 8,
            Mnemonic::Add => first.try_immediate(1).is_ok_and(|bytes| bytes == 8),
            _ => false,
        };
        first.mnemonic() == Mnemonic::Pop || (raises_stack && first.op0_register() == Register::RSP)
    }

    /// Whether a call's target takes the return address as data, and so must get the original one.
    pub fn pops_return_address(&self, call: &Instruction) -> bool {
        pops_return_address(&self.instructions, call)
    }
}

pub(super) fn pops_return_address(instructions: &[Instruction], call: &Instruction) -> bool {
    let Some(callee) = direct_target(call).and_then(|target| index_of(instructions, target)) else {
        return false;
    };
    let mut body =
        instructions[callee..].iter().filter(|instruction| instruction.mnemonic() != Mnemonic::Endbr64);
    let returns_it = |first: &Instruction, second: &Instruction| {
        first.code() == Code::Mov_r64_rm64
            && first.memory_base() == Register::RSP
            && first.memory_displacement64() == 0
            && second.code() == Code::Retnq
    };
    instructions[callee].ip() == call.next_ip()
        || body.next().is_some_and(|first| {
            first.mnemonic() == Mnemonic::Pop || body.next().is_some_and(|second| returns_it(first, second))
        })
}
