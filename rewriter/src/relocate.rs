//! Copies a module's code block by block through the masking pass, and links the copy.

use std::ops::Range;

use iced_x86::{Code, Instruction};
use rayon::prelude::*;
use tacit_abi::request;

use crate::assembler::{Assembler, Label, Target};
use crate::code::{BlockId, Exit, Graph, Liveness, loops};
use crate::elf::{Image, Layout};
use crate::mask::{Form, Masker, Options, Policy, Residency, Step};

/// Blocks are emitted in parallel, in runs of whole functions of about this many instructions.
const CHUNK_INSTRUCTIONS: usize = 4096;
const CHUNK_ALIGNMENT: usize = 64;
/// Training runs after which a loop's head is worth aligning.
const HOT: u64 = 32;

struct Plan<'a> {
    graph: &'a Graph,
    liveness: &'a Liveness,
    policy: &'a Policy,
    generators: Residency,
    /// How many direct jumps and calls lead to each block.
    arrivals: Vec<u32>,
    is_loop_head: Vec<bool>,
}

struct Chunk {
    asm: Assembler,
    /// Each block's entrance and body.
    labels: Vec<[Label; 2]>,
    /// The hot code of each instruction.
    extents: Vec<Range<usize>>,
    /// Where each instruction's cold code starts, counted from the end of the hot code.
    cold_starts: Vec<usize>,
    unsupported: Vec<u64>,
    /// The instructions whose templates have some of the program's state out of place.
    borrowing: Vec<u64>,
    /// Its offset in the module's code.
    start: usize,
}

/// A module's rewritten code, not yet at any address.
pub struct Copy {
    chunks: Vec<Chunk>,
    pub len: usize,
}

/// Where the original code went.
pub struct AddressMap<'a> {
    graph: &'a Graph,
    code: u64,
    extents: Vec<Range<u32>>,
    /// Each block's entrance and body.
    blocks: Vec<[u32; 2]>,
}

impl Copy {
    pub fn emit(
        image: &Image,
        graph: &Graph,
        liveness: &Liveness,
        policy: &Policy,
        options: Options,
        frames: &[Range<u64>],
    ) -> Self {
        let plan = Plan::new(graph, liveness, policy);
        let is_constant = |bytes| image.is_constant(bytes);
        let mut chunks: Vec<_> = chunk_bounds(graph, frames)
            .into_par_iter()
            .map(|blocks| plan.chunk(blocks, Masker::new(options, image.text_pages(), &is_constant)))
            .collect();
        // Offset zero stands for "no entrance" in the jump table.
        let mut len = CHUNK_ALIGNMENT;
        for chunk in &mut chunks {
            chunk.start = len;
            len = (len + chunk.asm.len()).next_multiple_of(CHUNK_ALIGNMENT);
        }
        Self { chunks, len }
    }

    /// The original addresses of the instructions that stop the program.
    pub fn unsupported(&self) -> impl Iterator<Item = u64> {
        self.chunks.iter().flat_map(|chunk| chunk.unsupported.iter().copied())
    }

    /// The original addresses of the instructions whose templates park or spill registers.
    pub fn borrowing(&self) -> impl Iterator<Item = u64> {
        self.chunks.iter().flat_map(|chunk| chunk.borrowing.iter().copied())
    }

    /// The offset at which each piece of code starts, in order, with its original's address.
    pub fn origins(&self, graph: &Graph) -> impl Iterator<Item = (u64, u64)> {
        let (mut pieces, mut addresses) = (Vec::new(), graph.instructions.iter().map(Instruction::ip));
        for chunk in &self.chunks {
            let own: Vec<_> = addresses.by_ref().take(chunk.extents.len()).collect();
            let hot = chunk.extents.iter().map(|extent| extent.start).zip(&own);
            let cold = chunk.cold_starts.iter().map(|start| chunk.asm.position() + start).zip(&own);
            for (start, &address) in hot.chain(cold) {
                let offset = (chunk.start + start) as u64;
                // An instruction without code gives way to the next.
                pieces.pop_if(|last: &mut (u64, u64)| last.0 == offset);
                pieces.push((offset, address));
            }
        }
        pieces.into_iter()
    }

    pub fn map<'a>(&self, graph: &'a Graph, code: u64) -> AddressMap<'a> {
        let (mut extents, mut blocks) = (Vec::new(), Vec::new());
        for chunk in &self.chunks {
            let offset = |local: usize| (chunk.start + local) as u32;
            extents.extend(chunk.extents.iter().map(|extent| offset(extent.start)..offset(extent.end)));
            blocks.extend(
                chunk.labels.iter().map(|labels| labels.map(|label| offset(chunk.asm.offset_of(label)))),
            );
        }
        AddressMap { graph, code, extents, blocks }
    }

    /// The code, and a bitmap of its safe points.
    pub fn link(&self, map: &AddressMap, layout: &Layout) -> (Vec<u8>, Vec<u8>) {
        const INT3: u8 = 0xcc;
        let (mut code, mut safe_points) = (vec![INT3; self.len], vec![0; self.len.div_ceil(8)]);
        let resolve = |target| match target {
            Target::Original(address) => address,
            Target::Entrance(block) => layout.code + u64::from(map.blocks[block][0]),
            Target::Body(block) => layout.code + u64::from(map.blocks[block][1]),
            Target::JumpTable => layout.jump_table,
            Target::CodeStart | Target::Label(_) => layout.code,
        };
        for chunk in &self.chunks {
            chunk.asm.link(&mut code[chunk.start..], layout.code + chunk.start as u64, resolve);
            for offset in chunk
                .asm
                .safe_points()
                .iter()
                .map(|local| chunk.start + local)
                .filter(|&offset| offset < self.len)
            {
                safe_points[offset / 8] |= 1 << (offset % 8);
            }
        }
        (code, safe_points)
    }
}

/// Cuts only where no unwind entry goes on, as each chunk's cold code follows its hot code.
fn chunk_bounds(graph: &Graph, frames: &[Range<u64>]) -> Vec<Range<BlockId>> {
    let (mut chunks, mut start) = (Vec::new(), 0);
    for id in 1..graph.blocks.len() {
        let address = graph.address_of(id);
        let is_full = graph.blocks[id].instructions.start - graph.blocks[start].instructions.start
            >= CHUNK_INSTRUCTIONS;
        let in_frame = || {
            frames[..frames.partition_point(|frame| frame.start < address)]
                .last()
                .is_some_and(|frame| address < frame.end)
        };
        if is_full && graph.blocks[id].function != graph.blocks[id - 1].function && !in_frame() {
            chunks.push(start..id);
            start = id;
        }
    }
    chunks.push(start..graph.blocks.len());
    chunks
}

impl<'a> Plan<'a> {
    fn new(graph: &'a Graph, liveness: &'a Liveness, policy: &'a Policy) -> Self {
        let count = graph.blocks.len();
        let mut plan = Self {
            graph,
            liveness,
            policy,
            generators: Residency::plan(graph, liveness, policy),
            arrivals: vec![0; count],
            is_loop_head: vec![false; count],
        };
        for block in &graph.blocks {
            block.successors().for_each(|next| plan.arrivals[next] += 1);
        }
        let runs = |id: BlockId| policy.runs[graph.blocks[id].instructions.start];
        for id in loops(graph, (0..count).filter(|&id| runs(id) >= HOT)).into_iter().flatten() {
            if let Exit::Jump(Some(target)) = graph.blocks[id].exit {
                plan.is_loop_head[target] |= target <= id && runs(id) >= HOT;
            }
        }
        plan
    }

    fn chunk(&self, blocks: Range<BlockId>, mut masker: Masker<'a>) -> Chunk {
        let (mut labels, mut extents, mut unsupported) = (Vec::new(), Vec::new(), Vec::new());
        let (mut cold_starts, mut borrowing) = (Vec::new(), Vec::new());
        for id in blocks.clone() {
            labels.push(self.enter(id, id != blocks.start, &mut masker));
            let (block, live) = (&self.graph.blocks[id], self.liveness.through(self.graph, id));
            for (position, index) in block.instructions.clone().enumerate() {
                let step = Step {
                    instruction: &self.graph.instructions[index],
                    effects: &self.graph.effects[index..block.instructions.end],
                    live_before: live[position],
                    live_after: live[position + 1],
                    site: self.policy.sites[index],
                };
                let (start, is_last) = (masker.asm.position(), index + 1 == block.instructions.end);
                cold_starts.push(masker.asm.len() - start);
                step.site.prelude.into_iter().for_each(|prelude| masker.prelude(prelude));
                match block.exit {
                    Exit::Jump(target) | Exit::Call(target) if is_last => {
                        self.direct_transfer(id, step, target, &mut masker)
                    }
                    _ if masker.instruction(step) == Form::Unsupported => {
                        unsupported.push(step.instruction.ip())
                    }
                    _ => {}
                }
                if is_last {
                    self.leave(id, id + 1 < blocks.end, step.instruction, &mut masker);
                }
                extents.push(start..masker.asm.position());
                borrowing.extend(std::mem::take(&mut masker.has_borrowed).then(|| step.instruction.ip()));
            }
        }
        let moves = masker.asm.shorten_jumps(|target| match target {
            Target::Entrance(block) if blocks.contains(&block) => Some(labels[block - blocks.start][0]),
            Target::Body(block) if blocks.contains(&block) => Some(labels[block - blocks.start][1]),
            _ => None,
        });
        extents.iter_mut().for_each(|extent| *extent = moves.of(extent.start)..moves.of(extent.end));
        Chunk { asm: masker.asm, labels, extents, cold_starts, unsupported, borrowing, start: 0 }
    }

    /// Binds the block's entrance and body.
    fn enter(&self, id: BlockId, follows_previous: bool, masker: &mut Masker) -> [Label; 2] {
        let block = &self.graph.blocks[id];
        let previous =
            follows_previous.then(|| &self.graph.blocks[id - 1]).filter(|previous| previous.next == Some(id));
        let starts_function = block.is_entry && previous.is_none();
        if starts_function {
            masker.asm.align(16);
        }
        let resident = self.generators.registers[id];
        let entrance = masker.asm.label_here();
        match resident {
            Some(register) if previous.is_none() && block.is_open => masker.seed(register),
            Some(register) => masker.out_of_line(entrance, |masker| {
                masker.seed(register);
                masker.asm.jump(Target::Body(id));
            }),
            None => {}
        }
        if self.is_loop_head[id] {
            masker.asm.align(16);
        }
        let continues = previous.is_some_and(|previous| matches!(previous.exit, Exit::Plain | Exit::Jump(_)));
        if resident.is_some() || !continues || self.arrivals[id] > 1 || block.is_open {
            masker.assume_generator(resident);
        }
        let body = masker.asm.label_here();
        [if resident.is_some() { entrance } else { body }, body]
    }

    /// Sets up what `to` expects, where it is certain that control goes there.
    fn approach(&self, from: BlockId, to: BlockId, masker: &mut Masker) -> Target {
        if let Some(register) = self.generators.registers[to] {
            let is_there = match self.graph.blocks[from].exit {
                Exit::Plain | Exit::Jump(_) => masker.generator() == Some(register),
                _ => self.generators.survives_call(self.graph, from, register),
            };
            if !is_there {
                masker.seed(register);
            }
        }
        Target::Body(to)
    }

    fn direct_transfer(&self, id: BlockId, step: Step<'a>, to: Option<BlockId>, masker: &mut Masker<'a>) {
        let instruction = step.instruction;
        masker.settle();
        masker.asm.mark_safe_point();
        let target = match to {
            Some(to) if instruction.is_jmp_short_or_near() => self.approach(id, to, masker),
            Some(to)
                if masker.generator().is_some() && self.generators.registers[to] == masker.generator() =>
            {
                Target::Body(to)
            }
            Some(to) => Target::Entrance(to),
            None => {
                let missing = masker.asm.new_label();
                masker.out_of_line(missing, |masker| {
                    masker.stop(request::UNDISCOVERED, instruction.near_branch64())
                });
                Target::Label(missing)
            }
        };
        match instruction.code() {
            Code::Call_rel32_64 if self.graph.pops_return_address(instruction) => {
                masker.call_from_original(step, target)
            }
            Code::Call_rel32_64 => match to.and_then(|stub| self.graph.import_behind(stub)) {
                Some(import) => masker.call_import(step, target, import),
                None => masker.call(step, target),
            },
            code if code.is_jmp_short_or_near() || code.is_jcc_short_or_near() => {
                masker.asm.branch(code.as_near_branch(), target)
            }
            code => {
                let counts_in_ecx = code.op_code().address_size() == 32;
                masker.asm.short_branch(
                    &[0x67, code.op_code().op_code() as u8][usize::from(!counts_in_ecx)..],
                    target,
                );
            }
        }
    }

    /// Goes on to the block that followed in the original.
    fn leave(&self, id: BlockId, has_follower: bool, last: &Instruction, masker: &mut Masker) {
        masker.settle();
        match self.graph.blocks[id].next {
            Some(next) => {
                let target = self.approach(id, next, masker);
                if next != id + 1 || !has_follower {
                    masker.asm.jump(target);
                }
            }
            None if crate::code::falls_through(last) => masker.stop(request::UNDISCOVERED, last.next_ip()),
            None => {}
        }
    }
}

impl AddressMap<'_> {
    fn first_from(&self, address: u64) -> usize {
        self.graph.instructions.partition_point(|instruction| instruction.ip() < address)
    }

    /// The copy of the first instruction at or after `address`.
    pub fn at_or_after(&self, address: u64) -> u64 {
        self.extents
            .get(self.first_from(address))
            .map_or(u64::MAX, |extent| self.code + u64::from(extent.start))
    }

    /// The copy of the instructions in `original`, unless it is empty.
    pub fn range(&self, original: Range<u64>) -> Option<Range<u64>> {
        let extents = self.extents.get(self.first_from(original.start)..self.first_from(original.end))?;
        let (start, end) = (extents.first()?.start, extents.last()?.end);
        (start < end).then(|| self.code + u64::from(start)..self.code + u64::from(end))
    }

    /// Where other code enters the block at `address`; a trap if there is none.
    pub fn entrance(&self, address: u64) -> u64 {
        let block = self.graph.index_of(address).map(|index| self.graph.block_containing(index));
        self.code + block.map_or(0, |block| self.entrance_offset(block).into())
    }

    pub fn entrance_offset(&self, block: BlockId) -> u32 {
        self.blocks[block][0]
    }
}
