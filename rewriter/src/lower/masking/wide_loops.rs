//! A round of 16 bytes at the head of a loop that the plan has found wide. The loop's own code follows it, for
//! the rounds that are left over.

use iced_x86::Code;
use tacit_elf::PAGE;

use super::access::{Value, vector_xor};
use super::{BySize, Masker, Step};
use crate::facts::Gpr;
use crate::lower::assembler::{Label, Memory, Target, emit};
use crate::plan::{Limit, Stream, WIDTH, WideLoop};

fn place(Stream { base, index, scale, displacement }: Stream) -> Memory {
    Memory::at(base, displacement).indexed(index, scale)
}

impl<'a> Masker<'a> {
    /// Goes on to whatever is emitted next once the loop is over, and to `narrow` for a round of the loop's own.
    /// `step` is the loop's first instruction, with the action of its store.
    pub(super) fn wide_rounds(&mut self, step: Step<'a>, wide: &WideLoop, narrow: Label) {
        self.is_frugal = false;
        self.begin(step);
        self.briefly(|masker| {
            masker.pin(wide.registers());
            // The registers of the loop's values are dead here, so one is free.
            let spare = masker.briefly(Self::gpr);
            let again = masker.asm.label_here();
            masker.mark_safe_point();
            masker.require_wide_round(wide, spare, narrow);
            masker.isolated(|masker| masker.wide_round(wide));
            for &(register, step) in &wide.steps {
                emit!(masker.asm, Code::Add_rm64_imm32, register.full(), step);
            }
            masker.distance_to_limit(wide, spare);
            masker.asm.branch(Code::Jne_rel32_64, Target::Label(again));
        });
    }

    /// Sets the flags as a subtraction of the counter from the limit does.
    fn distance_to_limit(&mut self, wide: &WideLoop, to: Gpr) {
        let (bytes, asm) = (wide.counter.size(), &mut self.asm);
        match wide.limit {
            Limit::Register(limit) => emit!(asm, BySize::LOAD.of(bytes), to.sized(bytes), limit),
            Limit::Constant(limit) => emit!(asm, Code::Mov_rm64_imm32, to.full(), limit),
        }
        let subtract = if bytes == 8 { Code::Sub_r64_rm64 } else { Code::Sub_r32_rm32 };
        emit!(asm, subtract, to.sized(bytes), wide.counter);
    }

    /// Goes to `narrow` unless a wide round does exactly what the loop would.
    fn require_wide_round(&mut self, wide: &WideLoop, spare: Gpr, narrow: Label) {
        self.distance_to_limit(wide, spare);
        let (asm, narrow, spare) = (&mut self.asm, Target::Label(narrow), spare.full());
        asm.branch(Code::Jb_rel32_64, narrow);
        let stride = wide.steps.iter().find(|&&(register, _)| register == Gpr::of(wide.counter));
        emit!(asm, Code::Cmp_rm64_imm32, spare, stride.expect("the counter steps").1);
        asm.branch(Code::Jb_rel32_64, narrow);
        // Across two pages, the loop could fault part of the way through.
        for &stream in wide.sources.iter().filter(|&&it| it != wide.destination).chain([&wide.destination]) {
            emit!(asm, Code::Lea_r64_m, spare, place(stream).data());
            emit!(asm, Code::And_rm64_imm32, spare, PAGE as i32 - 1);
            emit!(asm, Code::Cmp_rm64_imm32, spare, (PAGE as i64 - WIDTH) as i32);
            asm.branch(Code::Ja_rel32_64, narrow);
        }
        // A source just behind the destination reads what the loop has just written.
        for source in wide.sources.iter().filter(|&&it| it != wide.destination) {
            emit!(asm, Code::Lea_r64_m, spare, place(*source).data());
            emit!(asm, Code::Not_rm64, spare);
            let Stream { base, index, scale, displacement } = wide.destination;
            emit!(asm, Code::Add_r64_rm64, spare, base);
            emit!(asm, Code::Lea_r64_m, spare, Memory::at(spare, displacement).indexed(index, scale).data());
            emit!(asm, Code::Cmp_rm64_imm8, spare, WIDTH as i32 - 1);
            asm.branch(Code::Jb_rel32_64, narrow);
        }
    }

    fn wide_round(&mut self, wide: &WideLoop) {
        const BYTES: usize = WIDTH as usize;
        let value = self.vector();
        self.load_vector(value, place(wide.sources[0]), BYTES);
        for &source in &wide.sources[1..] {
            let other = self.briefly(|masker| {
                let other = masker.vector();
                masker.load_vector(other, place(source), BYTES);
                other
            });
            emit!(self.asm, vector_xor(BYTES), value.xmm(), value.xmm(), other.xmm());
        }
        self.store_vector(place(wide.destination), Value::spare(value), BYTES);
    }
}
