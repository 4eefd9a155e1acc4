//! Picks one entry of a small table while reading all of it: a tree of blends over its rows, and one permute.

use std::ops::Range;

use iced_x86::Code::*;
use iced_x86::Register;

use crate::facts::Vector;
use crate::lower::assembler::{Assembler, Memory, emit};

pub const ROW: u64 = 32;

#[derive(PartialEq)]
pub struct Tree {
    /// A register, or `RIP` for the module, and the first row's distance from that.
    pub start: (Register, u64),
    pub rows: u64,
    /// An entry has 1, 2 or 4 bytes.
    pub size_bits: u32,
    /// The first holds the entry's number. The second is for any choice between rows. Then come the rows that are still
    /// candidates, and with any that are left, the choices of the lowest levels.
    pub vectors: Vec<Vector>,
}

impl Tree {
    /// How many vector registers it needs, and how many it can use.
    pub fn vector_counts(rows: u64) -> [usize; 2] {
        let levels = rows.next_power_of_two().ilog2() as usize;
        [2 + levels.max(1), 2 + levels.max(1) + levels]
    }

    pub fn input(&self) -> Register {
        self.vectors[0].xmm()
    }

    /// Its lowest bytes are the entry.
    pub fn output(&self) -> Register {
        self.vectors[2].xmm()
    }

    fn kept_choices(&self) -> &[Vector] {
        &self.vectors[Self::vector_counts(self.rows)[0]..]
    }

    /// Puts the bit of the entry's number that chooses at this level into each lane's sign.
    fn take_choice(&self, asm: &mut Assembler, to: Vector, level: u32) {
        let bit = ROW.ilog2() - self.size_bits + level;
        emit!(asm, VEX_Vpslld_ymm_ymm_imm8, to.sized(32), self.vectors[0].sized(32), 31 - bit);
    }

    pub fn emit(&self, asm: &mut Assembler) {
        let [index, spare, result] = [0, 1, 2].map(|at| self.vectors[at].sized(32));
        emit!(asm, VEX_Vpbroadcastd_ymm_xmmm32, index, self.input());
        (0..).zip(self.kept_choices()).for_each(|(level, &kept)| self.take_choice(asm, kept, level));
        self.choose_row(asm, 0..self.rows, &self.vectors[2..]);
        let within_word = 2 - self.size_bits;
        if within_word == 0 {
            return emit!(asm, VEX_Vpermd_ymm_ymm_ymmm256, result, index, result);
        }
        emit!(asm, VEX_Vpsrld_ymm_ymm_imm8, spare, index, within_word);
        emit!(asm, VEX_Vpermd_ymm_ymm_ymmm256, result, spare, result);
        emit!(asm, VEX_Vpslld_ymm_ymm_imm8, spare, index, 32 - within_word);
        emit!(asm, VEX_Vpsrld_ymm_ymm_imm8, spare, spare, 27);
        emit!(asm, VEX_Vpsrlvd_ymm_ymm_ymmm256, result, result, spare);
    }

    /// Leaves the wanted one of some rows in the first of `results`.
    fn choose_row(&self, asm: &mut Assembler, rows: Range<u64>, results: &[Vector]) {
        let row = |number: u64| Memory::at(self.start.0, (self.start.1 + number * ROW) as i64).data();
        let (count, result) = (rows.end - rows.start, results[0].sized(32));
        if count == 1 {
            return emit!(asm, VEX_Vmovups_ymm_ymmm256, result, row(rows.start));
        }
        let level = (count - 1).ilog2();
        let middle = rows.start + (1 << level);
        self.choose_row(asm, rows.start..middle, results);
        if rows.end - middle > 1 {
            self.choose_row(asm, middle..rows.end, &results[1..]);
        }
        let choice = self.kept_choices().get(level as usize).copied().unwrap_or_else(|| {
            self.take_choice(asm, self.vectors[1], level);
            self.vectors[1]
        });
        let choice = choice.sized(32);
        match rows.end - middle {
            1 => emit!(asm, VEX_Vblendvps_ymm_ymm_ymmm256_ymm, result, result, row(middle), choice),
            _ => emit!(asm, VEX_Vblendvps_ymm_ymm_ymmm256_ymm, result, result, results[1].sized(32), choice),
        }
    }
}
