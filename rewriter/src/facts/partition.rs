//! Divides a module's instructions into blocks and functions.

use std::ops::Range;

use iced_x86::{Code, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::discovery::{Discovered, direct_target, falls_through};
use super::graph::{index_of, pops_return_address};
use super::jump_tables::Landing;
use super::{Block, BlockId, Effects, Exit, Function, Graph, Groups, jump_tables};
use crate::facts::Frames;
use tacit_elf::Image;

/// What is known of one instruction before the blocks exist.
#[derive(Clone, Copy, Default)]
struct Marks {
    starts_block: bool,
    has_predecessor: bool,
    is_open: bool,
    is_entry: bool,
    is_pointed_to: bool,
    function: usize,
}

struct Builder<'a> {
    instructions: &'a [Instruction],
    padding: &'a FxHashMap<u64, u64>,
    marks: Vec<Marks>,
}

fn is_call(instruction: &Instruction) -> bool {
    matches!(instruction.code(), Code::Call_rel32_64 | Code::Call_rm64)
}

/// Whether `code` starts with a jump through a fixed slot, as each entry of a PLT does.
fn is_stub(code: &[Instruction]) -> bool {
    let first = code.iter().find(|instruction| instruction.mnemonic() != Mnemonic::Endbr64);
    first.is_some_and(|jump| jump.code() == Code::Jmp_rm64 && jump.is_ip_rel_memory_operand())
}

fn ends_block(instruction: &Instruction) -> bool {
    is_call(instruction) || direct_target(instruction).is_some() || !falls_through(instruction)
}

impl Graph {
    pub fn build(
        image: &Image,
        frames: &Frames,
        found: Discovered,
        executed: impl Iterator<Item = u64>,
    ) -> Self {
        let mut builder = Builder {
            instructions: &found.instructions,
            padding: &found.padding,
            marks: vec![Marks::default(); found.instructions.len()],
        };
        builder.mark_flow();
        found
            .function_starts
            .iter()
            .for_each(|&address| builder.mark(address, |marks| marks.is_entry = true));
        found.pointers.iter().for_each(|&address| {
            builder.mark(address, |marks| (marks.is_entry, marks.is_pointed_to) = (true, true))
        });
        frames
            .frames
            .iter()
            .flat_map(|frame| frame.landing_pads())
            .for_each(|pad| builder.mark(pad, |marks| marks.is_open = true));
        let members = builder.group_functions(frames, &found);
        let executed: Vec<_> =
            executed.filter_map(|address| index_of(builder.instructions, address)).collect();
        let table_targets = builder.open_jump_targets(image, &members, &executed);
        let (blocks, block_of) = builder.blocks();

        let mut functions: Vec<Function> = members.iter().map(|_| Function::default()).collect();
        for (id, block) in blocks.iter().enumerate() {
            functions[block.function].blocks.push(id);
            functions[block.function].jump_targets.extend(block.is_open.then_some(id));
        }
        for (function, targets) in functions.iter_mut().zip(table_targets) {
            function.jump_targets.extend(targets.into_iter().map(|index| block_of[index]));
            function.jump_targets.sort_unstable();
            function.jump_targets.dedup();
        }
        let effects = found
            .instructions
            .par_iter()
            .map_init(InstructionInfoFactory::new, |factory, instruction| Effects::of(instruction, factory));
        Self {
            effects: effects.collect(),
            instructions: found.instructions,
            blocks,
            functions,
            imports: found.imports,
            padding: found.padding,
        }
    }
}

/// Whether the last use of the stack in `code` puts a word on top of it.
fn sets_return_address(code: &[Instruction]) -> bool {
    let stores_on_top = |instruction: &Instruction| {
        instruction.mnemonic() == Mnemonic::Push
            || (instruction.op0_kind() == OpKind::Memory
                && instruction.memory_base() == Register::RSP
                && instruction.memory_displacement64() == 0)
    };
    let moves_stack = |instruction: &Instruction| {
        instruction.is_stack_instruction() || instruction.op0_register() == Register::RSP
    };
    let mut recent = code.iter().rev().take(32).take_while(|instruction| falls_through(instruction));
    recent
        .find(|instruction| stores_on_top(instruction) || moves_stack(instruction))
        .is_some_and(stores_on_top)
}

impl Builder<'_> {
    fn mark(&mut self, address: u64, change: impl Fn(&mut Marks)) {
        if let Some(index) = index_of(self.instructions, address) {
            self.marks[index].starts_block = true;
            change(&mut self.marks[index]);
        }
    }

    fn mark_flow(&mut self) {
        for (index, instruction) in self.instructions.iter().enumerate() {
            if let Some(target) = direct_target(instruction) {
                self.mark(target, |marks| marks.has_predecessor = true);
            }
            let is_adjacent =
                self.instructions.get(index + 1).is_some_and(|next| next.ip() == instruction.next_ip());
            if is_adjacent && !ends_block(instruction) {
                self.marks[index + 1].has_predecessor = true;
                continue;
            }
            if let Some(next) = self.marks.get_mut(index + 1) {
                next.starts_block = true;
            }
            if is_call(instruction) {
                let returns_to_original = pops_return_address(self.instructions, instruction);
                self.mark(instruction.next_ip(), |marks| {
                    marks.has_predecessor = true;
                    marks.is_entry |= returns_to_original;
                });
            } else if falls_through(instruction) {
                self.mark(instruction.next_ip(), |marks| marks.has_predecessor = true);
            }
        }
    }

    /// Numbers the functions, and returns the runs of instructions in each.
    fn group_functions(&mut self, frames: &Frames, found: &Discovered) -> Vec<Vec<Range<usize>>> {
        let described: Vec<_> = frames.frames.iter().map(|frame| frame.range()).collect();
        let is_inside_frame = |address: u64| {
            let after = described.partition_point(|range| range.start < address);
            after > 0 && address < described[after - 1].end
        };
        let called =
            self.instructions.iter().filter(|instruction| is_call(instruction)).filter_map(direct_target);
        let bounds =
            found.function_starts.iter().copied().chain(called).filter(|&address| !is_inside_frame(address));
        let bounds = bounds.chain(described.iter().map(|range| range.end));
        let mut starts: Vec<_> =
            bounds.map(|address| self.instructions.partition_point(|other| other.ip() < address)).collect();
        starts.extend([0, self.instructions.len()]);
        starts.sort_unstable();
        starts.dedup();
        let part_of = |index: usize| starts.partition_point(|&start| start <= index) - 1;

        // A jump to the start of a part or to a PLT stub is a tail call. Any other joins the two parts,
        // unless it enters a described function from outside all of them, as data taken for code does.
        let is_described = |index: usize| {
            is_inside_frame(self.instructions[index].ip() + 1)
                || is_inside_frame(self.instructions[index].ip())
        };
        let mut groups = Groups::new(starts.len() - 1);
        for (index, jump) in
            self.instructions.iter().enumerate().filter(|(_, instruction)| !is_call(instruction))
        {
            let Some(target) = direct_target(jump).and_then(|target| index_of(self.instructions, target))
            else {
                continue;
            };
            let is_tail_call = starts[part_of(target)] == target || is_stub(&self.instructions[target..]);
            if !is_tail_call && (is_described(index) || !is_described(target)) {
                groups.join(part_of(index), part_of(target));
            }
        }
        let mut members = vec![Vec::new(); starts.len() - 1];
        for (part, bounds) in starts.windows(2).enumerate() {
            let function = groups.root(part);
            self.marks[bounds[0]].starts_block = true;
            self.marks[bounds[0]..bounds[1]].iter_mut().for_each(|marks| marks.function = function);
            members[function].push(bounds[0]..bounds[1]);
        }
        members
    }

    /// Opens every place that an indirect jump may reach. Returns each function's table targets.
    fn open_jump_targets(
        &mut self,
        image: &Image,
        members: &[Vec<Range<usize>>],
        executed: &[usize],
    ) -> Vec<Vec<usize>> {
        let instructions = self.instructions;
        let mut all_targets = Vec::new();
        // A part that was split off a function is neither called nor pointed to.
        let mut is_whole = vec![false; members.len()];
        let callees = instructions
            .iter()
            .filter(|it| is_call(it))
            .filter_map(|call| index_of(instructions, direct_target(call)?));
        let pointed_to = (0..self.marks.len()).filter(|&index| self.marks[index].is_pointed_to);
        callees.chain(pointed_to).for_each(|index| is_whole[self.marks[index].function] = true);
        let mut jumps_indirectly = vec![false; members.len()];
        for (function, runs) in members.iter().enumerate() {
            let indices = || runs.iter().cloned().flatten();
            let is_local_jump = |&index: &usize| {
                instructions[index].flow_control() == FlowControl::IndirectBranch
                    && !instructions[index].is_ip_rel_memory_operand()
            };
            let jumps: Vec<_> = indices().filter(is_local_jump).collect();
            let mut targets = Vec::new();
            if !jumps.is_empty() {
                jumps_indirectly[function] = true;
                let landing = |address: u64| self.landing(address, function, &is_whole);
                targets = jump_tables::targets(image, indices().map(|index| &instructions[index]), landing);
                if targets.len() < 2
                    && jumps.iter().any(|&jump| jump_tables::is_calculated(&instructions[..=jump]))
                {
                    targets.extend(indices());
                }
            }
            all_targets.push(targets);
        }
        // Training cannot say how it came to a block, but an unforeseen target is among them.
        let seen = executed
            .iter()
            .copied()
            .filter(|&index| jumps_indirectly[self.marks[index].function] && !self.marks[index].starts_block);
        for index in all_targets.iter().flatten().copied().chain(seen.collect::<Vec<_>>()) {
            (self.marks[index].starts_block, self.marks[index].is_open) = (true, true);
        }
        all_targets
    }

    fn landing(&self, address: u64, function: usize, is_whole: &[bool]) -> Landing {
        let past_padding = self.padding.get(&address).copied().unwrap_or(address);
        let Some(index) = index_of(self.instructions, past_padding) else {
            let before = self.instructions.partition_point(|other| other.ip() < address).checked_sub(1);
            let is_last = |index: usize| {
                self.instructions[index].next_ip() == address && self.marks[index].function == function
            };
            return if before.is_some_and(is_last) { Landing::PastEnd } else { Landing::Nowhere };
        };
        match self.marks[index] {
            marks if marks.function == function => Landing::Home(index),
            marks if is_whole[marks.function] && !marks.is_entry => Landing::InsideOtherFunction(index),
            _ => Landing::Abroad(index),
        }
    }

    /// The blocks, and the block of each instruction.
    fn blocks(&self) -> (Vec<Block>, Vec<BlockId>) {
        let mut starts: Vec<_> =
            (0..self.marks.len()).filter(|&index| self.marks[index].starts_block).collect();
        starts.push(self.marks.len());
        let block_of: Vec<_> = starts
            .windows(2)
            .enumerate()
            .flat_map(|(id, bounds)| (bounds[0]..bounds[1]).map(move |_| id))
            .collect();
        let block_at = |address: u64| index_of(self.instructions, address).map(|index| block_of[index]);
        let blocks = starts.par_windows(2).map(|bounds| {
            let (marks, last) = (self.marks[bounds[0]], &self.instructions[bounds[1] - 1]);
            let exit = match (last.code(), direct_target(last)) {
                (Code::Call_rel32_64, Some(target)) => Exit::Call(block_at(target)),
                (Code::Call_rm64, _) => Exit::IndirectCall,
                (Code::Jmp_rm64, _) => Exit::IndirectJump,
                (Code::Retnq, _) if sets_return_address(&self.instructions[..bounds[1] - 1]) => {
                    Exit::ReturnAsJump
                }
                (Code::Retnq | Code::Retnq_imm16, _) => Exit::Return,
                (_, Some(target)) if last.mnemonic() != Mnemonic::Xbegin => Exit::Jump(block_at(target)),
                _ => Exit::Plain,
            };
            Block {
                instructions: bounds[0]..bounds[1],
                exit,
                next: falls_through(last).then(|| block_at(last.next_ip())).flatten(),
                function: marks.function,
                is_open: marks.is_open || marks.is_entry || !marks.has_predecessor,
                is_entry: marks.is_entry,
                is_pointed_to: marks.is_pointed_to,
                aborts: false,
            }
        });
        (blocks.collect(), block_of)
    }
}
