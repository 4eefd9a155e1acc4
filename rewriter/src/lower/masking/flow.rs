//! Masking from one block to the next: direct jumps and calls, and handing the generator on in a register.

use iced_x86::Code;
use tacit_abi::request;

use super::{Masker, Step};
use crate::facts::{BlockId, Exit, Facts, Graph, falls_through};
use crate::lower::assembler::{Assembler, Target};
use crate::lower::{Entrances, Lower, Lowered, Original, Outcome};
use crate::options::Options;
use crate::plan::{Action, Freshness, Plan, WideLoop};

/// The alignment of functions and of hot loops.
const ALIGNMENT: usize = 16;

/// Emits the masked copy of a module's code.
pub fn lower(facts: &Facts, plan: &Plan, options: Options) -> Lowered {
    let graph = &facts.graph;
    let mut arrivals = vec![0; graph.blocks.len()];
    for next in graph.blocks.iter().flat_map(|block| block.successors()) {
        arrivals[next] += 1;
    }
    let masker = || Masker {
        keeps_frames_to_itself: plan.keeps_frames_to_itself,
        ..Masker::new(options, facts.image.text_pages())
    };
    Lowered::emit(facts, &plan.runs, || Masking { graph, plan, arrivals: &arrivals, masker: masker() })
}

struct Masking<'a> {
    graph: &'a Graph,
    plan: &'a Plan,
    /// How many direct jumps and calls lead to each block.
    arrivals: &'a [u32],
    masker: Masker<'a>,
}

impl Lower for Masking<'_> {
    fn assembler(&mut self) -> &mut Assembler {
        &mut self.masker.asm
    }

    fn enter(&mut self, id: BlockId, is_fallen_into: bool, is_hot_loop: bool) -> Entrances {
        let block = &self.graph.blocks[id];
        let masker = &mut self.masker;
        if block.is_entry && !is_fallen_into {
            masker.asm.align(ALIGNMENT);
        }
        let resident = self.plan.generators.registers[id];
        let outer = masker.asm.label_here();
        match resident {
            Some(register) if !is_fallen_into && block.is_open => masker.seed(register),
            Some(register) => masker.out_of_line(outer, |masker| {
                masker.seed(register);
                masker.asm.jump(Target::Body(id));
            }),
            None => {}
        }
        if is_hot_loop {
            masker.asm.align(ALIGNMENT);
        }
        // A generator that the block before left in some register lasts only if nothing else leads here.
        let continues =
            is_fallen_into && matches!(self.graph.blocks[id - 1].exit, Exit::Plain | Exit::Jump(_));
        if resident.is_some() || !continues || self.arrivals[id] > 1 || block.is_open {
            masker.assume_generator(resident);
        }
        let body = masker.asm.label_here();
        Entrances { outer: if resident.is_some() { outer } else { body }, body }
    }

    fn instruction(&mut self, Original { block: id, index, live_before, live_after }: Original) -> Outcome {
        let block = &self.graph.blocks[id];
        let action = self.plan.actions[index];
        let step = Step {
            instruction: &self.graph.instructions[index],
            effects: &self.graph.effects[index..block.instructions.end],
            live_before,
            live_after,
            action,
            source: (action.freshness == Freshness::AsLoad)
                .then(|| &self.graph.instructions[index - usize::from(action.load_distance)]),
        };
        if let Some(prelude) = step.action.prelude {
            self.masker.prelude(prelude);
        }
        if self.plan.keeps_frames_to_itself && block.is_pointed_to && index == block.instructions.start {
            self.masker.note_entry(step);
        }
        if let Some(wide) = self.plan.wide_loops.get(&id).filter(|_| index == block.instructions.start) {
            self.widen(id, step, wide);
        }
        let outcome = match block.exit {
            Exit::Jump(target) | Exit::Call(target) if index + 1 == block.instructions.end => {
                self.direct_transfer(id, step, target);
                Outcome::Done
            }
            _ => self.masker.instruction(step),
        };
        let has_borrowed = std::mem::take(&mut self.masker.has_borrowed);
        if outcome == Outcome::Done && has_borrowed { Outcome::Borrows } else { outcome }
    }

    fn leave(&mut self, id: BlockId, is_next: bool) {
        let block = &self.graph.blocks[id];
        self.masker.settle();
        if let Some(next) = block.next {
            let target = self.approach(id, next);
            if !is_next {
                self.masker.asm.jump(target);
            }
        } else if falls_through(self.graph.last_of(block)) {
            self.masker.stop(request::UNDISCOVERED, self.graph.last_of(block).next_ip());
        }
    }
}

impl<'a> Masking<'a> {
    /// Sets up what `to` expects, where it is certain that control goes there.
    fn approach(&mut self, from: BlockId, to: BlockId) -> Target {
        if let Some(register) = self.plan.generators.registers[to] {
            let is_there = match self.graph.blocks[from].exit {
                Exit::Plain | Exit::Jump(_) => self.masker.generator() == Some(register),
                _ => self.plan.generators.survives_call(self.graph, from, register),
            };
            if !is_there {
                self.masker.seed(register);
            }
        }
        Target::Body(to)
    }

    /// Emits the wide rounds of a loop, unless there are too few registers for them.
    fn widen(&mut self, id: BlockId, first: Step<'a>, wide: &WideLoop) {
        let action = Action { may_straddle: true, ..self.plan.actions[wide.store] };
        let (checkpoint, before) = (self.masker.asm.checkpoint(), self.masker.borrowed.clone());
        let narrow = self.masker.asm.new_label();
        self.masker.wide_rounds(Step { action, ..first }, wide, narrow);
        let after = self.approach(id, self.graph.blocks[id].next.expect("the loop has an exit"));
        self.masker.asm.jump(after);
        self.masker.asm.bind(narrow);
        if self.masker.asm.failed {
            self.masker.asm.roll_back(&checkpoint);
            self.masker.borrowed = before;
        }
    }

    fn direct_transfer(&mut self, id: BlockId, step: Step<'a>, to: Option<BlockId>) {
        let instruction = step.instruction;
        self.masker.settle();
        self.masker.asm.mark_safe_point();
        let target = match to {
            Some(to) if instruction.is_jmp_short_or_near() => self.approach(id, to),
            Some(to)
                if self.masker.generator().is_some()
                    && self.plan.generators.registers[to] == self.masker.generator() =>
            {
                Target::Body(to)
            }
            Some(to) => Target::Entrance(to),
            None => {
                let missing = self.masker.asm.new_label();
                self.masker.out_of_line(missing, |masker| {
                    masker.stop(request::UNDISCOVERED, instruction.near_branch64())
                });
                Target::Label(missing)
            }
        };
        match instruction.code() {
            Code::Call_rel32_64 if self.graph.pops_return_address(instruction) => {
                self.masker.call_from_original(step, target)
            }
            Code::Call_rel32_64 => match to.and_then(|stub| self.graph.import_behind(stub)) {
                Some(import) => self.masker.call_import(step, target, import),
                None => self.masker.call(step, target),
            },
            code if code.is_jmp_short_or_near() || code.is_jcc_short_or_near() => {
                self.masker.asm.branch(code.as_near_branch(), target)
            }
            code => {
                let counts_in_ecx = code.op_code().address_size() == 32;
                self.masker.asm.short_branch(
                    &[0x67, code.op_code().op_code() as u8][usize::from(!counts_in_ecx)..],
                    target,
                );
            }
        }
    }
}
