//! The code that makes paths wait, meet and go on.

use std::collections::BTreeSet;

use iced_x86::Code::*;
use iced_x86::{Code, ConditionCode, Register};

use super::scratch::{Borrowed, pieces, spill_of, word};
use super::{Emitter, Role, frame};
use crate::facts::{Gpr, Registers, Vector};
use crate::lower::assembler::{Memory, Target, emit};
use crate::plan::constant_time::{CARRIED, Condition, Kept, MXCSR, StepId, goes_straight, sides};

/// In the order of the conditions, where each is beside its opposite.
const JUMP_IF: [Code; 16] = [
    Jo_rel32_64,
    Jno_rel32_64,
    Jb_rel32_64,
    Jae_rel32_64,
    Je_rel32_64,
    Jne_rel32_64,
    Jbe_rel32_64,
    Ja_rel32_64,
    Js_rel32_64,
    Jns_rel32_64,
    Jp_rel32_64,
    Jnp_rel32_64,
    Jl_rel32_64,
    Jge_rel32_64,
    Jle_rel32_64,
    Jg_rel32_64,
];
const SET_IF: [Code; 16] = [
    Seto_rm8, Setno_rm8, Setb_rm8, Setae_rm8, Sete_rm8, Setne_rm8, Setbe_rm8, Seta_rm8, Sets_rm8, Setns_rm8,
    Setp_rm8, Setnp_rm8, Setl_rm8, Setge_rm8, Setle_rm8, Setg_rm8,
];

/// One word of what a path keeps.
#[derive(Clone, Copy)]
pub enum Item {
    Register(Gpr),
    /// So many bytes of the repair's frame, through which flags and vectors pass too.
    Own(i64, usize),
    /// So many bytes at a height on the stack.
    Slot(i64, usize),
}

fn vectors(kept: &Kept) -> impl Iterator<Item = Vector> {
    Vector::all(false).filter(|&it| kept.registers.intersects(it))
}

pub fn place_of_vector(vector: Vector) -> i64 {
    frame::VECTORS + 32 * i64::from(vector.0)
}

pub fn items(kept: &Kept, vector_bytes: usize) -> Vec<Item> {
    let own = [(Registers::FLAGS, frame::FLAGS, 8), (CARRIED, frame::CARRIED, 8), (MXCSR, frame::MXCSR, 4)];
    let own = own.into_iter().filter(|it| kept.registers.intersects(it.0)).map(|it| Item::Own(it.1, it.2));
    let vectors = vectors(kept)
        .flat_map(|it| pieces(vector_bytes).map(move |(at, size)| Item::Own(place_of_vector(it) + at, size)));
    let slots = kept
        .slots
        .iter()
        .flat_map(|&(height, bytes)| pieces(bytes).map(move |(at, size)| Item::Slot(height + at, size)));
    let registers = (0..16).map(Gpr).filter(|&it| kept.registers.intersects(it)).map(Item::Register);
    own.chain(vectors).chain(slots).chain(registers).collect()
}

impl Emitter<'_, '_> {
    /// Sets the flags so that the returned condition holds if this one does. It is an index into the tables above.
    fn test(&mut self, condition: Condition) -> usize {
        let code = match condition {
            Condition::Flags(code) => code,
            Condition::RcxIsZero => {
                emit!(self.asm, Test_rm64_r64, Register::RCX, Register::RCX);
                ConditionCode::e
            }
            Condition::Carries(address) | Condition::Binds(_, address) => {
                let found = match condition {
                    Condition::Binds(symbol, _) => {
                        Memory::at(Register::RIP, self.shared.slot_of(symbol) as i64).data()
                    }
                    _ => word(frame::CARRIED),
                };
                let ([known], borrowed) = self.borrow(self.in_use(), Registers::NONE);
                self.asm.load_address(known.full(), Target::Original(address));
                emit!(self.asm, Cmp_r64_rm64, known.full(), found);
                self.give_back(&borrowed);
                ConditionCode::e
            }
        };
        code as usize - ConditionCode::o as usize
    }

    pub(super) fn branch(&mut self, condition: Condition) {
        let (step, paths) = (self.step(), &self.repair.paths);
        let (waiting, live_after) =
            (&paths.waiting[self.at], paths.live[step.next[0]] | paths.live[step.next[1]]);
        let keeps_flags = step.join.is_none() && matches!(condition, Condition::Flags(_));
        let saved = self.save_flags(if keeps_flags { Registers::NONE } else { live_after });
        let holds = self.test(condition);
        if step.join.is_some() {
            return self.split(holds, saved);
        }
        let is_direct = saved == Registers::NONE && self.is_plain_edge(step.next[1]);
        let taken = if is_direct { self.labels[step.next[1]] } else { self.asm.new_label() };
        self.asm.branch(JUMP_IF[holds], Target::Label(taken));
        for side in 0..if is_direct { 1 } else { 2 } {
            if side == 1 {
                self.bind(taken);
            }
            self.restore_flags(saved, frame::FLAGS);
            self.go(step.next[side], waiting);
        }
    }

    /// Runs both paths of a secret branch.
    fn split(&mut self, holds: usize, saved: Registers) {
        let (paths, [first, second]) = (&self.repair.paths, sides(&self.repair.steps, self.at));
        let mut waiting = paths.waiting[self.at].clone();
        let ([mask, value], borrowed) = self.borrow(self.in_use(), Registers::NONE);
        emit!(self.asm, SET_IF[holds ^ usize::from(second != self.step().next[1])], mask.sized(1));
        emit!(self.asm, Movzx_r32_rm8, mask.dword(), mask.sized(1));
        emit!(self.asm, Neg_rm64, mask.full());
        if !waiting.is_empty() {
            emit!(self.asm, And_r64_rm64, mask.full(), word(frame::WANTED));
        } else if self.uses_fuel {
            self.set(frame::FUEL, self.repair.fuel as i64);
        }
        emit!(self.asm, Xor_rm64_r64, word(frame::WANTED), mask.full());
        self.enter_loops(second);
        self.wait(second, &waiting, [mask, value], &borrowed);
        self.give_back(&Borrowed { flags: saved & paths.live[first], ..borrowed });
        waiting.insert(second);
        self.go(first, &waiting);
    }

    fn loops_entered(&self, next: StepId) -> Vec<usize> {
        let bounds = self.repair.bounds.iter().enumerate();
        bounds
            .filter(|(_, it)| it.steps.contains(&next) && !it.steps.contains(&self.at))
            .map(|it| it.0)
            .collect()
    }

    fn enter_loops(&mut self, next: StepId) {
        for index in self.loops_entered(next) {
            self.set(self.frame.turns[index], self.repair.bounds[index].turns as i64);
        }
    }

    fn is_plain_edge(&self, next: StepId) -> bool {
        goes_straight(&self.repair.steps, &self.repair.paths.waiting[self.at], next)
            && self.loops_entered(next).is_empty()
    }

    /// Takes the running path to a step, once the paths that wait before that have caught up.
    pub(super) fn go(&mut self, next: StepId, waiting: &BTreeSet<StepId>) {
        let paths = &self.repair.paths;
        self.enter_loops(next);
        if goes_straight(&self.repair.steps, waiting, next) {
            return self.jump(self.labels[next]);
        }
        self.save_flags(paths.live[next]);
        let ([mask, value], borrowed) =
            self.borrow(paths.live[next] | paths.left_in_place(waiting), Registers::NONE);
        emit!(self.asm, Mov_r64_rm64, mask.full(), word(frame::WANTED));
        self.wait(next, waiting, [mask, value], &borrowed);
        self.give_back(&borrowed);
        self.resume_first(waiting.range(..next).copied().chain([next]).collect());
    }

    /// A path waits at one of these steps at least.
    fn resume_first(&mut self, steps: Vec<StepId>) {
        let Some((last, others)) = steps.split_last() else { return };
        for id in others {
            emit!(self.asm, Cmp_rm8_imm8, word(self.frame.is_waiting[id]), 0);
            self.asm.branch(Jne_rel32_64, Target::Label(self.resumptions[id]));
        }
        self.jump(self.resumptions[last]);
    }

    /// Ends a path that is not the wanted one.
    pub(super) fn abandon(&mut self, role: Role) {
        self.mark(role);
        self.resume_first(self.repair.paths.waiting[self.at].iter().copied().collect());
        self.flush_jump();
    }

    fn operand_of(&self, item: Item, borrowed: &Borrowed) -> Result<(i64, usize), Gpr> {
        match item {
            Item::Register(register) if borrowed.registers.contains(&register) => Ok((spill_of(register), 8)),
            Item::Register(register) => Err(register),
            Item::Own(at, bytes) => Ok((at, bytes)),
            Item::Slot(height, bytes) => Ok((height + self.frame.depth, bytes)),
        }
    }

    /// Leaves a path waiting, whose `WANTED` is in `mask`. Its flags have been saved.
    ///
    /// Where one waits already, the wanted one's values stay. They are selected with `xor` and `and`, so the analysis can
    /// see that a value which both paths agree on is still public.
    fn wait(&mut self, at: StepId, waiting: &BTreeSet<StepId>, [mask, value]: [Gpr; 2], borrowed: &Borrowed) {
        let (kept, state, is_waiting) =
            (&self.repair.paths.kept[&at], self.frame.states[&at], self.frame.is_waiting[&at]);
        for vector in vectors(kept) {
            let code = if self.vector_bytes == 16 { Movups_xmmm128_xmm } else { VEX_Vmovups_ymmm256_ymm };
            emit!(self.asm, code, word(place_of_vector(vector)), vector.sized(self.vector_bytes));
        }
        if kept.registers.intersects(MXCSR) {
            emit!(self.asm, Stmxcsr_m32, word(frame::MXCSR));
        }
        let words: Vec<_> =
            items(kept, self.vector_bytes).into_iter().zip((state + 8..).step_by(8)).collect();
        let (is_first, done) = (self.asm.new_label(), self.asm.new_label());
        if waiting.contains(&at) {
            emit!(self.asm, Cmp_rm8_imm8, word(is_waiting), 0);
            self.asm.branch(Je_rel32_64, Target::Label(is_first));
            emit!(self.asm, Or_rm64_r64, word(state), mask.full());
            for &(item, kept_at) in &words {
                match self.operand_of(item, borrowed) {
                    Ok((at, bytes)) => self.load(value, word(at), bytes),
                    Err(register) => emit!(self.asm, Mov_r64_rm64, value.full(), register.full()),
                }
                emit!(self.asm, Xor_r64_rm64, value.full(), word(kept_at));
                emit!(self.asm, And_r64_rm64, value.full(), mask.full());
                emit!(self.asm, Xor_rm64_r64, word(kept_at), value.full());
            }
            self.asm.jump(Target::Label(done));
        }
        self.asm.bind(is_first);
        emit!(self.asm, Mov_rm8_imm8, word(is_waiting), 1);
        emit!(self.asm, Mov_rm64_r64, word(state), mask.full());
        for (item, kept_at) in words {
            let source = self.operand_of(item, borrowed).map_or_else(
                |register| register,
                |(at, bytes)| {
                    self.load(value, word(at), bytes);
                    value
                },
            );
            emit!(self.asm, Mov_rm64_r64, word(kept_at), source.full());
        }
        self.asm.bind(done);
    }

    /// Lets the path that waits at the present step go on.
    pub(super) fn resume(&mut self) {
        let (paths, state) = (&self.repair.paths, self.frame.states[&self.at]);
        let (kept, others) = (&paths.kept[&self.at], &paths.waiting[self.at]);
        emit!(self.asm, Mov_rm8_imm8, word(self.frame.is_waiting[&self.at]), 0);
        let words: Vec<_> =
            items(kept, self.vector_bytes).into_iter().zip((state + 8..).step_by(8)).collect();
        let ([value], mut borrowed) = self.borrow(self.in_use() - kept.registers, Registers::NONE);
        // The last path is the wanted one, and that is no secret.
        self.set(frame::WANTED, -1);
        if !others.is_empty() {
            let is_last = self.asm.new_label();
            emit!(self.asm, Xor_r32_rm32, value.dword(), value.dword());
            others
                .iter()
                .for_each(|id| emit!(self.asm, Or_r8_rm8, value.sized(1), word(self.frame.is_waiting[id])));
            self.asm.branch(Je_rel32_64, Target::Label(is_last));
            self.load(value, word(state), 8);
            self.store(word(frame::WANTED), value, 8);
            self.asm.bind(is_last);
        }
        for &(item, kept_at) in &words {
            if let Ok((at, bytes)) = self.operand_of(item, &Borrowed::default()) {
                self.load(value, word(kept_at), 8);
                self.store(word(at), value, bytes);
            }
        }
        borrowed.flags = kept.registers & Registers::FLAGS;
        self.give_back(&borrowed);
        for (item, kept_at) in words {
            if let Item::Register(register) = item {
                self.load(register, word(kept_at), 8);
            }
        }
        for vector in vectors(kept) {
            let code = if self.vector_bytes == 16 { Movups_xmm_xmmm128 } else { VEX_Vmovups_ymm_ymmm256 };
            emit!(self.asm, code, vector.sized(self.vector_bytes), word(place_of_vector(vector)));
        }
        if kept.registers.intersects(MXCSR) {
            emit!(self.asm, Ldmxcsr_m32, word(frame::MXCSR));
        }
    }

    /// Counts a turn of the loop that ends here, if an unwanted path could be in it.
    pub(super) fn latch(&mut self) {
        if self.repair.paths.waiting[self.at].is_empty() {
            return;
        }
        let bound = self.repair.bounds.iter().position(|bound| *bound.steps.end() == self.at);
        let ([], borrowed) = self.borrow_with_flags(Registers::NONE);
        let onward = self.asm.new_label();
        emit!(self.asm, Sub_rm64_imm8, word(bound.map_or(frame::FUEL, |index| self.frame.turns[index])), 1);
        self.aside(Js_rel32_64, |this| match bound {
            Some(index) => {
                this.escape_if_wanted(Role::PastBound(index), &borrowed);
                this.abandon(Role::AtBound(index));
            }
            None => {
                this.mark(Role::OutOfFuel);
                emit!(this.asm, Cmp_rm64_imm8, word(frame::WANTED), 0);
                this.asm.branch(Jne_rel32_64, Target::Label(onward));
                this.abandon(Role::OutOfFuel);
            }
        });
        self.asm.bind(onward);
        self.give_back(&borrowed);
    }
}
