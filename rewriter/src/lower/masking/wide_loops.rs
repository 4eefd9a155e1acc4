//! A round of 16 bytes at the head of a loop that the plan has found wide. The loop's own code follows it, for
//! the rounds that are left over.

use iced_x86::Code;
use tacit_elf::PAGE;

use super::access::{Value, vector_xor};
use super::{BySize, Masker, Step};
use crate::facts::{Gpr, Vector};
use crate::lower::assembler::{Label, Memory, Target, emit};
use crate::plan::{Leftover, Limit, Stream, Transfer, WIDTH, WideLoop};

const BYTES: usize = WIDTH as usize;

fn place(Stream { base, index, scale, displacement, .. }: Stream) -> Memory {
    Memory::at(base, displacement).indexed(index, scale)
}

/// What a wide round adds to the counter.
fn stride(wide: &WideLoop) -> i32 {
    let counter = wide.steps.iter().find(|&&(register, _)| register == Gpr::of(wide.counter));
    counter.expect("the counter steps").1
}

impl<'a> Masker<'a> {
    /// Goes on to whatever is emitted next once the loop is over, and to `narrow` for a round of the loop's own.
    /// `step` is the loop's first instruction, with the action of its stores.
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
            // Nothing may fault once the first buffer has been written.
            for transfer in &wide.transfers[1..] {
                masker.require_writable(place(transfer.destination), BYTES, narrow);
            }
            masker.isolated(|masker| masker.wide_round(wide));
            for &(register, step) in &wide.steps {
                emit!(masker.asm, Code::Add_rm64_imm32, register.full(), step);
            }
            masker.distance_to_limit(wide, spare);
            masker.asm.branch(Code::Jne_rel32_64, Target::Label(again));
            masker.isolated(|masker| masker.leave_leftovers(wide));
        });
    }

    fn leave_leftovers(&mut self, wide: &WideLoop) {
        wide.leftovers.iter().for_each(|&(register, _)| self.pin(register));
        for &(register, leftover) in &wide.leftovers {
            match leftover {
                Leftover::Pointer(origin, added) => {
                    emit!(self.asm, Code::Lea_r64_m, register.full(), Memory::at(origin.full(), added).data())
                }
                Leftover::Stored(last, bytes) => self.load_gpr(register, place(last), bytes),
            }
        }
    }

    /// Computes how far the counter has to go. For one that rises, sets the flags as that subtraction does.
    fn distance_to_limit(&mut self, wide: &WideLoop, to: Gpr) {
        let (bytes, asm) = (wide.counter.size(), &mut self.asm);
        match wide.limit {
            Limit::Register(limit) => emit!(asm, BySize::LOAD.of(bytes), to.sized(bytes), limit),
            Limit::Constant(limit) => emit!(asm, Code::Mov_rm64_imm32, to.full(), limit),
        }
        if wide.lag != 0 {
            emit!(asm, Code::Sub_rm64_imm32, to.full(), wide.lag as i32);
        }
        let [subtract, negate] = if bytes == 8 {
            [Code::Sub_r64_rm64, Code::Neg_rm64]
        } else {
            [Code::Sub_r32_rm32, Code::Neg_rm32]
        };
        emit!(asm, subtract, to.sized(bytes), wide.counter);
        if stride(wide) < 0 {
            emit!(asm, negate, to.sized(bytes));
        }
    }

    /// Goes to `narrow` unless a wide round does exactly what the loop would.
    fn require_wide_round(&mut self, wide: &WideLoop, spare: Gpr, narrow: Label) {
        self.distance_to_limit(wide, spare);
        let (asm, narrow, spare) = (&mut self.asm, Target::Label(narrow), spare.full());
        if stride(wide) > 0 {
            asm.branch(Code::Jb_rel32_64, narrow);
        }
        emit!(asm, Code::Cmp_rm64_imm32, spare, stride(wide).abs());
        asm.branch(Code::Jb_rel32_64, narrow);
        let streams: Vec<_> = wide.streams().collect();
        let distinct = (0..streams.len()).filter(|&at| !streams[..at].contains(&streams[at]));
        // Across two pages, the loop could fault part of the way through.
        for at in distinct {
            emit!(asm, Code::Lea_r64_m, spare, place(streams[at]).data());
            emit!(asm, Code::And_rm64_imm32, spare, PAGE as i32 - 1);
            emit!(asm, Code::Cmp_rm64_imm32, spare, (PAGE as i64 - WIDTH) as i32);
            asm.branch(Code::Ja_rel32_64, narrow);
        }
        // A source just behind the destination reads what the loop has just written. With more than that going
        // on, so may one just ahead of it.
        let is_simple = wide.transfers.len() == 1 && streams.iter().all(|stream| !stream.is_backwards);
        let ahead = if is_simple { -1 } else { WIDTH - 1 };
        for (position, Transfer { sources, destination }) in wide.transfers.iter().enumerate() {
            let others = wide.transfers.iter().enumerate().filter(|(other, _)| *other != position);
            let others = others.flat_map(|(_, other)| other.sources.iter().chain([&other.destination]));
            for other in sources.iter().filter(|&it| it != destination).chain(others) {
                emit!(asm, Code::Lea_r64_m, spare, place(*other).data());
                emit!(asm, Code::Neg_rm64, spare);
                emit!(asm, Code::Add_r64_rm64, spare, destination.base);
                let distance = Memory {
                    base: spare,
                    displacement: destination.displacement + ahead,
                    ..place(*destination)
                };
                emit!(asm, Code::Lea_r64_m, spare, distance.data());
                emit!(asm, Code::Cmp_rm64_imm8, spare, (WIDTH + ahead) as i32);
                asm.branch(Code::Jb_rel32_64, narrow);
            }
        }
    }

    fn wide_round(&mut self, wide: &WideLoop) {
        let values: Vec<_> = wide.transfers.iter().map(|transfer| self.value_for(transfer)).collect();
        for (transfer, value) in wide.transfers.iter().zip(values) {
            self.store_vector(place(transfer.destination), Value::spare(value), BYTES);
        }
    }

    fn value_for(&mut self, Transfer { sources, destination }: &Transfer) -> Vector {
        let load = |&source: &Stream| {
            let value = self.vector();
            self.load_vector(value, place(source), BYTES);
            if source.is_backwards != destination.is_backwards {
                self.reverse(value);
            }
            value
        };
        let values: Vec<_> = sources.iter().map(load).collect();
        for other in &values[1..] {
            emit!(self.asm, vector_xor(BYTES), values[0].xmm(), values[0].xmm(), other.xmm());
        }
        values[0]
    }

    /// Reverses 16 bytes, without a constant in memory.
    fn reverse(&mut self, value: Vector) {
        const LAST_TO_FIRST: i32 = 0b00_01_10_11;
        const NEIGHBOURS: i32 = 0b10_11_00_01;
        let (value, high) = (value.xmm(), self.briefly(Self::vector).xmm());
        let asm = &mut self.asm;
        emit!(asm, Code::VEX_Vpshufd_xmm_xmmm128_imm8, value, value, LAST_TO_FIRST);
        emit!(asm, Code::VEX_Vpshuflw_xmm_xmmm128_imm8, value, value, NEIGHBOURS);
        emit!(asm, Code::VEX_Vpshufhw_xmm_xmmm128_imm8, value, value, NEIGHBOURS);
        emit!(asm, Code::VEX_Vpsrlw_xmm_xmm_imm8, high, value, 8);
        emit!(asm, Code::VEX_Vpsllw_xmm_xmm_imm8, value, value, 8);
        emit!(asm, Code::VEX_Vpor_xmm_xmm_xmmm128, value, value, high);
    }
}
