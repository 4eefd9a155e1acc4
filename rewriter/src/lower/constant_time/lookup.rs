//! The quick form of a look-up in one of the module's own tables: a tree of blends over its rows, and one permute.

use iced_x86::Code::*;
use iced_x86::{Instruction, Register};

use super::access::redirected;
use super::paths::place_of_vector;
use super::scratch::{Borrowed, word};
use super::{Emitter, Role, frame};
use crate::facts::{Registers, Vector};
use crate::lower::assembler::{Memory, emit};
use crate::plan::constant_time::operands::mapped_ranges;
use crate::plan::constant_time::{Access, Table, Term};

const ROW: u64 = 32;
/// Beyond this, a loop is as quick.
const MOST_ROWS: u64 = 65;

struct Tree<'a> {
    first_row: u64,
    /// The number of the wanted entry, in each lane.
    index: Register,
    /// The bit of it that chooses between neighbouring rows.
    row_bit: u32,
    /// For the lowest levels, the choice in each lane's sign.
    choices: &'a [Register],
    /// The same for any other level, as it is needed.
    choice: Register,
}

impl Emitter<'_, '_> {
    /// Returns whether the table has a quick form.
    pub(super) fn look_up(
        &mut self,
        instruction: Instruction,
        access: Access,
        tables: &[Table],
        reserved: Registers,
        outer: &Borrowed,
    ) -> bool {
        let [table] = tables else { return false };
        let (start, ranges) = (table.offset as u64, mapped_ranges(self.shared.code, false));
        let Some(mapped) = ranges.iter().find(|range| range.contains(&start)) else { return false };
        let (first_row, end) = (start & !(ROW - 1), mapped.end.min(start + table.bytes as u64));
        let rows = (end - first_row).div_ceil(ROW);
        if table.terms != [(Term::Module, 1)]
            || access.writes
            || !matches!(access.bytes, 1 | 2 | 4)
            || !table.is_aligned
            || rows > MOST_ROWS
        {
            return false;
        }
        let ([entry, spare], borrowed, all) = self.borrow_within(reserved, outer);
        let size_bits = access.bytes.ilog2();
        self.take_address(entry, &instruction);
        self.asm.load_address(spare.full(), crate::lower::assembler::Target::Original(first_row));
        emit!(self.asm, Sub_r64_rm64, entry.full(), spare.full());
        // An address between two entries turns into a large number.
        if size_bits > 0 {
            emit!(self.asm, Ror_rm64_imm8, entry.full(), size_bits);
        }
        emit!(self.asm, Cmp_rm64_imm32, entry.full(), ((rows * ROW) >> size_bits) as i32);
        if self.repair.paths.waiting[self.at].is_empty() {
            self.escape_on(Jae_rel32_64, Role::PastTable, &all);
        } else {
            emit!(self.asm, Sbb_r64_rm64, spare.full(), spare.full());
            emit!(self.asm, Not_rm64, spare.full());
            emit!(self.asm, Test_rm64_r64, word(frame::WANTED), spare.full());
            self.escape_unless_zero(Role::PastTable, &all);
        }

        let (levels, in_use) = (rows.next_power_of_two().ilog2() as usize, self.in_use());
        let mut vectors: Vec<_> = Vector::all(false).collect();
        vectors.sort_by_key(|&it| in_use.intersects(it));
        let least = 2 + levels.max(1);
        vectors.truncate(
            vectors.iter().filter(|&&it| !in_use.intersects(it)).count().clamp(least, least + levels),
        );
        let spilled: Vec<_> = vectors.iter().copied().filter(|&it| in_use.intersects(it)).collect();
        spilled.iter().for_each(|&it| {
            emit!(self.asm, VEX_Vmovups_ymmm256_ymm, word(place_of_vector(it)), it.sized(32))
        });
        let wide: Vec<_> = vectors.iter().map(|it| it.sized(32)).collect();
        let (index, choice, results) = (wide[0], wide[1], &wide[2..least]);
        let tree =
            Tree { first_row, index, row_bit: ROW.ilog2() - size_bits, choices: &wide[least..], choice };
        emit!(self.asm, VEX_Vmovd_xmm_rm32, vectors[0].xmm(), entry.dword());
        emit!(self.asm, VEX_Vpbroadcastd_ymm_xmmm32, index, vectors[0].xmm());
        for (level, &kept) in (0..).zip(tree.choices) {
            emit!(self.asm, VEX_Vpslld_ymm_ymm_imm8, kept, index, 31 - tree.row_bit - level);
        }
        self.choose_row(&tree, 0..rows, results);
        if access.bytes == 4 {
            emit!(self.asm, VEX_Vpermd_ymm_ymm_ymmm256, results[0], index, results[0]);
        } else {
            let within_word = 2 - size_bits;
            emit!(self.asm, VEX_Vpsrld_ymm_ymm_imm8, choice, index, within_word);
            emit!(self.asm, VEX_Vpermd_ymm_ymm_ymmm256, results[0], choice, results[0]);
            emit!(self.asm, VEX_Vpslld_ymm_ymm_imm8, choice, index, 32 - within_word);
            emit!(self.asm, VEX_Vpsrld_ymm_ymm_imm8, choice, choice, 27);
            emit!(self.asm, VEX_Vpsrlvd_ymm_ymm_ymmm256, results[0], results[0], choice);
        }
        emit!(self.asm, VEX_Vmovd_rm32_xmm, word(frame::BUFFER), vectors[2].xmm());
        spilled.iter().for_each(|&it| {
            emit!(self.asm, VEX_Vmovups_ymm_ymmm256, it.sized(32), word(place_of_vector(it)))
        });
        self.clear_upper_halves();
        self.give_back(&borrowed);
        self.asm.put(redirected(instruction, Memory::at(Register::RSP, frame::BUFFER)));
        true
    }

    /// Leaves the wanted one of some rows in the first of `results`.
    fn choose_row(&mut self, tree: &Tree, rows: std::ops::Range<u64>, results: &[Register]) {
        let row = |number: u64| Memory::at(Register::RIP, (tree.first_row + number * ROW) as i64).data();
        let count = rows.end - rows.start;
        if count == 1 {
            return emit!(self.asm, VEX_Vmovups_ymm_ymmm256, results[0], row(rows.start));
        }
        let level = (count - 1).ilog2();
        let middle = rows.start + (1 << level);
        self.choose_row(tree, rows.start..middle, results);
        if rows.end - middle > 1 {
            self.choose_row(tree, middle..rows.end, &results[1..]);
        }
        let choice = tree.choices.get(level as usize).copied().unwrap_or_else(|| {
            emit!(self.asm, VEX_Vpslld_ymm_ymm_imm8, tree.choice, tree.index, 31 - tree.row_bit - level);
            tree.choice
        });
        match rows.end - middle {
            1 => emit!(
                self.asm,
                VEX_Vblendvps_ymm_ymm_ymmm256_ymm,
                results[0],
                results[0],
                row(middle),
                choice
            ),
            _ => {
                emit!(self.asm, VEX_Vblendvps_ymm_ymm_ymmm256_ymm, results[0], results[0], results[1], choice)
            }
        }
    }

    /// Intel's processors slow down SSE code while any upper half is in use.
    pub(super) fn clear_upper_halves(&mut self) {
        if self.vector_bytes == 16 && !self.in_use().intersects(Registers::UPPER_HALVES) {
            emit!(self.asm, VEX_Vzeroupper);
        }
    }
}
