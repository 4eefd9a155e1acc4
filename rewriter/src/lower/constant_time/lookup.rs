//! The quick form of a look-up in a small table that lies in the module itself.

use iced_x86::Code::*;
use iced_x86::{Instruction, Register};

use super::access::redirected;
use super::paths::place_of_vector;
use super::scratch::{Borrowed, word};
use super::tree::{ROW, Tree};
use super::{Emitter, Role, frame};
use crate::facts::{Gpr, Registers, Vector};
use crate::lower::assembler::{Memory, Target, emit};
use crate::plan::constant_time::operands::mapped_ranges;
use crate::plan::constant_time::{Access, Table, Term};

/// Beyond this, a loop is as quick.
const MOST_ROWS: u64 = 65;
/// A repair whose tables have more rows in all calls its trees, or it would not fit the processor's cache of decoded code.
const MOST_ROWS_WRITTEN_OUT: i64 = 1024;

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
        let (start, is_static) = (table.offset as u64, table.terms == [(Term::Module, 1)]);
        // A pointer, as from the GOT, often leads into the module too. That is checked each time.
        let ranges = mapped_ranges(self.shared.code, false).into_iter();
        let mapped = ranges.filter(|it| !is_static || it.contains(&start)).max_by_key(|it| it.end - it.start);
        let Some(mapped) = mapped else { return false };
        let first_row = start & !(ROW - 1);
        let bytes = if is_static {
            mapped.end.min(start + table.bytes as u64) - first_row
        } else {
            table.bytes as u64
        };
        let rows = bytes.div_ceil(ROW);
        if table.terms.iter().any(|term| term.0 == Term::Frame)
            || access.writes
            || !matches!(access.bytes, 1 | 2 | 4)
            || !table.is_aligned
            || rows > MOST_ROWS
            || (!is_static && rows * ROW > mapped.end - mapped.start)
        {
            return false;
        }

        let is_guarded = !self.repair.paths.waiting[self.at].is_empty();
        let ([entry, base, outside], borrowed, all) = if is_guarded && !is_static {
            self.borrow_within(reserved, outer)
        } else {
            let ([entry, base], borrowed, all) = self.borrow_within(reserved, outer);
            ([entry, base, base], borrowed, all)
        };
        let done = self.asm.new_label();
        if is_static {
            self.asm.load_address(base.full(), Target::Original(first_row));
        } else {
            self.take_start([base, entry], table, &instruction);
            self.asm.load_address(entry.full(), Target::Original(mapped.end - rows * ROW));
            emit!(self.asm, Sub_r64_rm64, entry.full(), base.full());
            let room = (mapped.end - mapped.start - rows * ROW).min(i32::MAX as u64);
            emit!(self.asm, Cmp_rm64_imm32, entry.full(), room as i32);
            self.aside(Ja_rel32_64, |this| {
                this.give_back(&borrowed);
                this.through_buffer(instruction, access, tables, reserved, outer);
                this.asm.jump(Target::Label(done));
            });
        }
        let size_bits = access.bytes.ilog2();
        self.take_address(entry, &instruction);
        emit!(self.asm, Sub_r64_rm64, entry.full(), base.full());
        // An address between two entries turns into a large number.
        if size_bits > 0 {
            emit!(self.asm, Ror_rm64_imm8, entry.full(), size_bits);
        }
        emit!(self.asm, Cmp_rm64_imm32, entry.full(), ((rows * ROW) >> size_bits) as i32);
        if !is_guarded {
            self.escape_on(Jae_rel32_64, Role::PastTable, &all);
        } else {
            emit!(self.asm, Sbb_r64_rm64, outside.full(), outside.full());
            emit!(self.asm, Not_rm64, outside.full());
            emit!(self.asm, Test_rm64_r64, word(frame::WANTED), outside.full());
            self.escape_unless_zero(Role::PastTable, &all);
        }
        let start = if is_static { (Register::RIP, first_row) } else { (base.full(), 0) };
        self.pick(entry, Tree { start, rows, size_bits, vectors: self.choose_vectors(rows) });
        self.give_back(&borrowed);
        self.asm.put(redirected(instruction, Memory::at(Register::RSP, frame::BUFFER)));
        self.asm.bind(done);
        true
    }

    /// Free ones first.
    fn choose_vectors(&self, rows: u64) -> Vec<Vector> {
        let ([least, most], in_use) = (Tree::vector_counts(rows), self.in_use());
        let mut vectors: Vec<_> = Vector::all(false).collect();
        vectors.sort_by_key(|&it| in_use.intersects(it));
        vectors.truncate(vectors.iter().filter(|&&it| !in_use.intersects(it)).count().clamp(least, most));
        vectors
    }

    /// Leaves the entry of this number in the buffer.
    fn pick(&mut self, entry: Gpr, tree: Tree) {
        let (in_use, output) = (self.in_use(), tree.output());
        let spilled: Vec<_> = tree.vectors.iter().copied().filter(|&it| in_use.intersects(it)).collect();
        spilled.iter().for_each(|&it| {
            emit!(self.asm, VEX_Vmovups_ymmm256_ymm, word(place_of_vector(it)), it.sized(32))
        });
        emit!(self.asm, VEX_Vmovd_xmm_rm32, tree.input(), entry.dword());
        let all_bytes: i64 = self.repair.tables.values().flatten().map(|table| table.bytes).sum();
        if all_bytes <= MOST_ROWS_WRITTEN_OUT * ROW as i64 {
            tree.emit(self.asm);
        } else if let Some(&(_, label)) = self.shared.trees.iter().find(|known| known.0 == tree) {
            self.call(label);
        } else {
            let label = self.asm.new_label();
            self.shared.trees.push((tree, label));
            self.call(label);
        }
        emit!(self.asm, VEX_Vmovd_rm32_xmm, word(frame::BUFFER), output);
        spilled.iter().for_each(|&it| {
            emit!(self.asm, VEX_Vmovups_ymm_ymmm256, it.sized(32), word(place_of_vector(it)))
        });
        self.clear_upper_halves();
    }

    /// Intel's processors slow down SSE code while any upper half is in use.
    pub(super) fn clear_upper_halves(&mut self) {
        if self.vector_bytes == 16 && !self.in_use().intersects(Registers::UPPER_HALVES) {
            emit!(self.asm, VEX_Vzeroupper);
        }
    }
}
