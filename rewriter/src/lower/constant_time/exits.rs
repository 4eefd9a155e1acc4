//! The ways into a repair, and back to the original code.
//!
//! A repair keeps every frame where the original would. So the wanted path can go back at any step, with the result that
//! the original has. That is how a repair meets whatever it was not made for.

use iced_x86::Code::*;
use iced_x86::{Code, Register};
use tacit_elf::PAGE;

use super::scratch::{Borrowed, word};
use super::{Emitter, Role, frame};
use crate::facts::Registers;
use crate::facts::procedures::Step as Flow;
use crate::lower::assembler::{Target, emit};
use crate::plan::constant_time::{MXCSR, Op, Place};

/// The bits of MXCSR that keep each floating-point exception from trapping.
const EXCEPTION_MASKS: i32 = 0x1f80;

impl Emitter<'_, '_> {
    /// Makes the frame, and goes to the present step.
    pub(super) fn enter(&mut self) {
        let (repair, shift) = (self.repair, self.frame.depth + self.step().height);
        // A page at a time, so as not to pass over the end of the stack.
        let mut lowered = 0;
        while lowered < shift {
            let further = (shift - lowered).min(PAGE as i64 - 256);
            emit!(self.asm, Lea_r64_m, Register::RSP, word(-further));
            self.set(frame::WANTED, -1);
            lowered += further;
        }
        for flags in Vec::from_iter(self.frame.is_waiting.values().copied().step_by(8)) {
            self.set(flags, 0);
        }
        for (index, bound) in repair.bounds.iter().enumerate() {
            self.set(self.frame.turns[index], bound.turns as i64);
        }
        if self.uses_fuel {
            self.set(frame::FUEL, repair.fuel as i64);
        }
        let guarded = || {
            repair.steps.all.iter().zip(&repair.paths.waiting).filter(|it| !it.1.is_empty()).map(|it| it.0)
        };
        let has_guarded_pointer =
            guarded().any(|step| step.access.is_some_and(|it| it.place == Place::Anywhere));
        if has_guarded_pointer || !repair.tables.is_empty() {
            self.set(frame::STACK_BYTES, shift.max(self.frame.depth));
            self.set(frame::PAGE_COUNT, 0);
        }
        if has_guarded_pointer {
            let ([page], borrowed) = self.borrow_with_flags(Registers::NONE);
            emit!(self.asm, Mov_r64_rm64, page.full(), Register::RSP);
            emit!(self.asm, And_rm64_imm32, page.full(), -(PAGE as i32));
            (0..frame::RECENT_COUNT).for_each(|index| self.store(word(frame::RECENT + 8 * index), page, 8));
            self.give_back(&borrowed);
        }
        if guarded().any(|step| !step.leaves() && step.effects.writes.intersects(MXCSR)) {
            let ([], borrowed) = self.borrow_with_flags(Registers::NONE);
            emit!(self.asm, Stmxcsr_m32, word(frame::MXCSR));
            emit!(self.asm, Not_rm32, word(frame::MXCSR));
            emit!(self.asm, Test_rm32_imm32, word(frame::MXCSR), EXCEPTION_MASKS);
            self.escape_unless_zero(Role::Faults, &borrowed);
            self.give_back(&borrowed);
        }
        self.jump(self.labels[self.at]);
    }

    /// Gives up the frame, and goes to the original of the present step. With `is_refused`, not to its repair.
    pub(super) fn exit(&mut self, is_refused: bool) {
        let (steps, depth) = (&self.repair.steps, self.frame.depth);
        let mut calls = steps
            .callers(self.at)
            .filter_map(|(context, caller)| Some((context.base, caller.return_address?)))
            .peekable();
        if calls.peek().is_some() {
            let ([address], borrowed) = self.borrow(Registers::ALL, Registers::NONE);
            for (height, return_address) in calls {
                self.asm.load_address(address.full(), Target::Original(return_address));
                self.store(word(depth + height), address, 8);
            }
            self.give_back(&borrowed);
        }
        emit!(self.asm, Lea_r64_m, Register::RSP, word(depth + self.step().height));
        let site = steps.spot_of(self.at).site;
        let target = match self.shared.past_gates.get(&site.address) {
            _ if steps.node_of(self.at).step == Flow::Return => return emit!(self.asm, Retnq),
            _ if site.module == self.shared.stand_in_module => {
                Target::Label(self.shared.stand_in_label(self.asm, site.address))
            }
            Some(&past_gate) if is_refused => Target::Label(past_gate),
            _ => self.moved.place_of(site.address),
        };
        self.asm.jump(target);
    }

    pub(super) fn leave(&mut self) {
        let is_refused = matches!(self.step().op, Op::Leave(Some(_)));
        if self.repair.paths.waiting[self.at].is_empty() {
            self.mark(if is_refused { Role::Leaves } else { Role::Step });
            return self.exit(is_refused);
        }
        let ([], borrowed) = self.borrow_with_flags(Registers::NONE);
        self.escape_if_wanted(Role::Escapes, &borrowed);
        self.abandon(Role::Abandons);
    }

    pub(super) fn escape_if_wanted(&mut self, role: Role, borrowed: &Borrowed) {
        emit!(self.asm, Cmp_rm64_imm8, word(frame::WANTED), 0);
        self.escape_unless_zero(role, borrowed);
    }

    pub(super) fn escape_unless_zero(&mut self, role: Role, borrowed: &Borrowed) {
        self.escape_on(Jne_rel32_64, role, borrowed);
    }

    /// Goes back to the original code if the jump is taken. No secret within the repair's bounds makes it so.
    pub(super) fn escape_on(&mut self, jump: Code, role: Role, borrowed: &Borrowed) {
        self.asm.bytes(&frame::PUBLIC_FLAGS);
        self.aside(jump, |this| {
            this.mark(role);
            // This is the branch that the analysis reports, when a secret has led here.
            let shown = this.asm.new_label();
            emit!(this.asm, Cmp_rm64_imm8, word(frame::WANTED), 0);
            this.asm.branch(Je_rel32_64, Target::Label(shown));
            emit!(this.asm, Nopd);
            this.asm.bind(shown);
            this.give_back(borrowed);
            this.exit(true);
        });
    }
}
