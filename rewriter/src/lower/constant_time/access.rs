//! Loads and stores whose address is secret, or whose path may not be the wanted one.

use iced_x86::Code::*;
use iced_x86::{Instruction, OpKind, Register};
use tacit_elf::PAGE;

use super::scratch::{Borrowed, pieces, word};
use super::{Emitter, Role, frame};
use crate::facts::{Gpr, Registers};
use crate::lower::assembler::{Memory, Target, emit};
use crate::plan::constant_time::operands::needs_alignment;
use crate::plan::constant_time::{Access, Place, Table, Term};

pub fn memory_of(instruction: &Instruction) -> Memory {
    Memory {
        segment: Register::None,
        base: instruction.memory_base(),
        index: instruction.memory_index(),
        scale: instruction.memory_index_scale(),
        displacement: instruction.memory_displacement64() as i64,
    }
}

/// The instruction, with another operand in memory.
pub fn redirected(mut instruction: Instruction, to: Memory) -> Instruction {
    let operand = to.data();
    instruction.set_memory_base(operand.base);
    instruction.set_memory_index(operand.index);
    instruction.set_memory_index_scale(operand.scale);
    instruction.set_memory_displacement64(operand.displacement as u64);
    instruction.set_memory_displ_size(operand.displ_size);
    instruction.set_segment_prefix(to.segment);
    instruction
}

impl Emitter<'_, '_> {
    /// Emits a step's instruction. With `carried`, its operand there is the carried word.
    pub(super) fn run(&mut self, mut instruction: Instruction, carried: Option<u32>) {
        let (step, depth) = (self.step(), self.frame.depth);
        let names_stack = |operand: &u32| instruction.op_register(*operand).full_register() == Register::RSP;
        let named: Vec<_> = (0..instruction.op_count()).filter(names_stack).collect();
        let (mut outer, mut reserved) = (Borrowed::default(), Registers::NONE);
        // Both get a register that the instruction does not use.
        if let Some(operand) = carried.or(named.first().copied()) {
            let [own];
            ([own], outer) = self.borrow(self.in_use(), step.effects.touched());
            reserved = own.into();
            match carried {
                Some(1) => self.load(own, word(frame::CARRIED), 8),
                Some(_) => {}
                None => emit!(self.asm, Lea_r64_m, own.full(), word(depth + step.height)),
            }
            for operand in named.into_iter().chain([operand]) {
                instruction.set_op_register(operand, own.sized(instruction.op_register(operand).size()));
            }
        }
        let has_memory =
            (0..instruction.op_count()).any(|operand| instruction.op_kind(operand) == OpKind::Memory);
        let memory = Memory { segment: instruction.segment_prefix(), ..memory_of(&instruction) };
        match step.access.map(|access| access.place) {
            Some(Place::Frame(height)) => {
                instruction = redirected(instruction, Memory::at(Register::RSP, depth + height))
            }
            _ if has_memory && memory.base.full_register() == Register::RSP => {
                instruction = redirected(instruction, memory.plus((depth + step.height) as usize))
            }
            _ => {}
        }
        let (paths, tables) = (&self.repair.paths, self.repair.tables.get(&self.at));
        match (step.access, tables) {
            (Some(access), Some(tables)) => {
                if !self.look_up(instruction, access, tables, reserved, &outer) {
                    self.through_buffer(instruction, access, tables, reserved, &outer);
                }
            }
            (Some(access), _)
                if access.writes && !paths.stores_anyway(&self.repair.steps, self.at, access) =>
            {
                self.through_buffer(instruction, access, &[], reserved, &outer)
            }
            (Some(access), _) if access.place == Place::Anywhere && !paths.waiting[self.at].is_empty() => {
                self.load_if_mapped(instruction, access, reserved, &outer)
            }
            _ => self.asm.put(instruction),
        }
        if carried == Some(0) {
            emit!(self.asm, Mov_rm64_r64, word(frame::CARRIED), instruction.op0_register().full_register());
        }
        self.give_back(&outer);
    }

    /// As `borrow_with_flags`. The last result also has `outer`, for a way out of the repair.
    pub(super) fn borrow_within<const N: usize>(
        &mut self,
        reserved: Registers,
        outer: &Borrowed,
    ) -> ([Gpr; N], Borrowed, Borrowed) {
        let (taken, borrowed) = self.borrow_with_flags(reserved);
        let all = Borrowed { registers: [&borrowed.registers[..], &outer.registers].concat(), ..borrowed };
        (taken, borrowed, all)
    }

    pub(super) fn take_address(&mut self, to: Gpr, instruction: &Instruction) {
        emit!(self.asm, Lea_r64_m, to.full(), memory_of(instruction).data());
        self.add_segment(to, instruction);
    }

    fn add_segment(&mut self, to: Gpr, instruction: &Instruction) {
        if instruction.memory_segment() == Register::FS {
            emit!(self.asm, Add_r64_rm64, to.full(), Memory::thread(0).data());
        }
    }

    /// Gives the routines a range that starts at `start`, which is changed.
    fn pass_range(&mut self, start: Gpr, bytes: i64) {
        self.store(word(frame::START), start, 8);
        emit!(self.asm, Add_rm64_imm32, start.full(), bytes as i32);
        self.store(word(frame::END), start, 8);
    }

    fn pass_access(&mut self, address: Gpr, access: Access) {
        self.store(word(frame::ADDRESS), address, 8);
        self.set(frame::SIZE, access.bytes as i64);
        self.set(frame::MODE, access.writes.into());
        self.set(frame::FOUND, 0);
    }

    /// Goes to `faulting` if the access at `address` would fault for its alignment.
    fn check_alignment(&mut self, address: Gpr, instruction: &Instruction, faulting: Target) {
        if needs_alignment(instruction) {
            emit!(self.asm, Test_rm8_imm8, address.sized(1), instruction.memory_size().size() as u32 - 1);
            self.asm.branch(Jne_rel32_64, faulting);
        }
    }

    /// An unwanted path leaves out an access that would fault. The wanted one makes it in the original code.
    fn skip_faulting(&mut self, borrowed: &Borrowed, all: &Borrowed, done: Target) {
        self.escape_if_wanted(Role::Faults, all);
        self.give_back(borrowed);
        self.asm.jump(done);
    }

    fn load_if_mapped(
        &mut self,
        instruction: Instruction,
        access: Access,
        reserved: Registers,
        outer: &Borrowed,
    ) {
        let ([address], borrowed, all) = self.borrow_within(reserved, outer);
        let [is_mapped, faulting, done] = [(); 3].map(|()| self.asm.new_label());
        let pointer = instruction.memory_base().number() + 3 * self.step().context;
        let recent = word(frame::RECENT + 8 * (pointer as i64 % frame::RECENT_COUNT));
        self.take_address(address, &instruction);
        self.check_alignment(address, &instruction, Target::Label(faulting));
        emit!(self.asm, Sub_r64_rm64, address.full(), recent);
        emit!(self.asm, Cmp_rm64_imm32, address.full(), (PAGE as usize - access.bytes) as i32);
        self.aside(Ja_rel32_64, |this| {
            emit!(this.asm, Add_r64_rm64, address.full(), recent);
            this.pass_access(address, access);
            this.pass_range(address, access.bytes as i64);
            this.call(this.shared.routines.probe);
            emit!(this.asm, Cmp_rm64_imm8, word(frame::FOUND), 0);
            this.asm.branch(Je_rel32_64, Target::Label(faulting));
            emit!(this.asm, Dec_rm64, address.full());
            emit!(this.asm, And_rm64_imm32, address.full(), -(PAGE as i32));
            this.store(recent, address, 8);
            this.asm.jump(Target::Label(is_mapped));
            this.asm.bind(faulting);
            this.skip_faulting(&borrowed, &all, Target::Label(done));
        });
        self.asm.bind(is_mapped);
        self.give_back(&borrowed);
        self.asm.put(instruction);
        self.asm.bind(done);
    }

    /// Computes a table's start from public values alone.
    pub(super) fn take_start(&mut self, [start, term]: [Gpr; 2], table: &Table, instruction: &Instruction) {
        emit!(self.asm, Mov_rm64_imm32, start.full(), table.offset as i32);
        self.add_segment(start, instruction);
        for &(part, factor) in &table.terms {
            match part {
                Term::Module => self.asm.load_address(term.full(), Target::Original(0)),
                Term::Frame => emit!(self.asm, Lea_r64_m, term.full(), word(self.frame.depth)),
                Term::Captured(capture) => {
                    emit!(
                        self.asm,
                        Imul_r64_rm64_imm32,
                        term.full(),
                        word(self.frame.captures[&capture]),
                        factor as i32
                    )
                }
            }
            emit!(self.asm, Add_r64_rm64, start.full(), term.full());
        }
    }

    /// Sets the carry flag if `address` lies in frames that no waiting path needs, where any path may store.
    fn test_for_dead_stack(&mut self, address: Gpr, spare: Gpr, bytes: usize) {
        let floor = self.repair.paths.floor(&self.repair.steps, self.at).saturating_add(self.frame.depth);
        let room = floor.min(i32::MAX.into()) - self.frame.bytes - bytes as i64 + 1;
        emit!(self.asm, Lea_r64_m, spare.full(), Memory::at(address.full(), -self.frame.bytes).data());
        emit!(self.asm, Sub_r64_rm64, spare.full(), Register::RSP);
        emit!(self.asm, Cmp_rm64_imm32, spare.full(), room.max(0) as i32);
    }

    /// Runs the instruction on a copy of its operand, which comes from all of each table, or without any from its own
    /// place. If it writes, all of those are written, and only the wanted path's bytes change.
    pub(super) fn through_buffer(
        &mut self,
        instruction: Instruction,
        access: Access,
        tables: &[Table],
        reserved: Registers,
        outer: &Borrowed,
    ) {
        let (paths, routines) = (&self.repair.paths, &self.shared.routines);
        let (is_guarded, [probe, scan]) =
            (!paths.waiting[self.at].is_empty(), [routines.probe, routines.scan]);
        let store = if self.shared.is_alone { routines.store_alone } else { routines.store };
        let ([address, spare, buffer], borrowed, all) = self.borrow_within(reserved, outer);
        let [faulting, done] = [(); 2].map(|()| self.asm.new_label());
        self.take_address(address, &instruction);
        self.pass_access(address, access);
        emit!(
            self.asm,
            Lea_r64_m,
            buffer.full(),
            word(frame::BUFFER + if access.bytes > 8 { 31 } else { 0 })
        );
        if access.bytes > 8 {
            emit!(self.asm, And_rm64_imm8, buffer.full(), -32);
        }
        self.store(word(frame::BUFFER_ADDRESS), buffer, 8);
        if access.writes {
            self.load(spare, word(frame::WANTED), 8);
            self.store(word(frame::STORES), spare, 8);
        }
        if tables.is_empty() {
            if access.place == Place::Anywhere {
                self.check_alignment(address, &instruction, Target::Label(faulting));
                self.test_for_dead_stack(address, spare, access.bytes);
                self.aside(Jb_rel32_64, |this| {
                    this.give_back(&borrowed);
                    this.asm.put(instruction);
                    this.asm.jump(Target::Label(done));
                });
            }
            emit!(self.asm, Mov_r64_rm64, spare.full(), address.full());
            self.pass_range(spare, access.bytes as i64);
            if access.place == Place::Anywhere {
                self.call(probe);
                emit!(self.asm, Cmp_rm64_imm8, word(frame::FOUND), 0);
                self.aside(Je_rel32_64, |this| {
                    this.asm.bind(faulting);
                    this.skip_faulting(&borrowed, &all, Target::Label(done));
                });
            }
            for (at, bytes) in pieces(access.bytes).filter(|_| access.reads) {
                self.load(spare, Memory::at(address.full(), at).data(), bytes);
                self.store(Memory::at(buffer.full(), at).data(), spare, bytes);
            }
        } else {
            if access.writes && is_guarded {
                self.test_for_dead_stack(address, spare, access.bytes);
                emit!(self.asm, Sbb_r64_rm64, spare.full(), spare.full());
                emit!(self.asm, Or_rm64_r64, word(frame::STORES), spare.full());
            }
            for table in tables {
                self.take_start([address, spare], table, &instruction);
                self.pass_range(address, table.bytes);
                self.call(if access.reads { scan } else { probe });
            }
            if access.reads {
                self.clear_upper_halves();
            }
            self.load(spare, word(frame::FOUND), 8);
            emit!(self.asm, Not_rm64, spare.full());
            emit!(self.asm, Test_rm64_r64, word(frame::WANTED), spare.full());
            self.escape_unless_zero(Role::PastTable, &all);
        }
        self.restore_flags(borrowed.flags, frame::FLAGS);
        let copy = if access.bytes > 8 {
            Memory::at(buffer.full(), 0)
        } else {
            Memory::at(Register::RSP, frame::BUFFER)
        };
        self.asm.put(redirected(instruction, copy));
        let mut flags = Registers::NONE;
        if access.writes {
            flags = self.save_flags(paths.live[self.step().next[0]]);
            for table in tables {
                self.take_start([address, spare], table, &instruction);
                self.pass_range(address, table.bytes);
                self.call(probe);
                self.call(store);
            }
            if tables.is_empty() {
                self.call(store);
            }
        }
        self.give_back(&Borrowed { flags, ..borrowed });
        self.asm.bind(done);
    }
}
