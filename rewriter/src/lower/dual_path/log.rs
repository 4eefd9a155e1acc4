//! The code that keeps the log: before each store, and where a region starts, turns back and ends.

use iced_x86::Code::*;
use iced_x86::{Code, ConditionCode, MemoryOperand, Register, UsedMemory};

use super::Emitter;
use super::routines::{entry, frame, thread};
use crate::facts::procedures::{Bulk, Node};
use crate::facts::{Gpr, Registers};
use crate::lower::assembler::{Heat, Label, Memory, Target, emit};
use crate::plan::dual_path::RED_ZONE;

const LINK: Gpr = Gpr(8);
/// What the routines on the log change.
const ROUTINE_REGISTERS: [Gpr; 7] = [Gpr::RAX, Gpr::RCX, Gpr(2), Gpr::RSI, Gpr::RDI, LINK, Gpr(9)];

fn state(offset: u32) -> MemoryOperand {
    Memory::thread(offset).data()
}

fn at(base: Gpr, displacement: i64) -> MemoryOperand {
    Memory::at(base.full(), displacement).data()
}

fn spill_of(register: Gpr) -> MemoryOperand {
    state(thread::SPILLS + 8 * u32::from(register.0))
}

/// Registers to work with, dead ones if there are any.
pub fn scratch<const N: usize>(live: Registers) -> [Gpr; N] {
    let mut free: Vec<_> = (0..16).map(Gpr).filter(|&it| it != Gpr::RSP).collect();
    free.sort_by_key(|&register| live.intersects(register));
    std::array::from_fn(|index| free[index])
}

/// Where a region stands among those that are open.
#[derive(Clone, Copy, PartialEq)]
pub enum Nesting {
    Outermost,
    Inner,
    /// It ends this path of its parent, which commits for both. Else an `else if` chain would go
    /// over the same entries once for each level.
    AtEndOf(Side),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    NotTaken,
    Taken,
}

/// The live registers and flags that were put aside.
#[derive(Clone)]
pub struct Saved {
    registers: Vec<Gpr>,
    has_flags: bool,
}

impl Emitter<'_> {
    pub(super) fn save(&mut self, registers: &[Gpr], live: Registers) -> Saved {
        let registers: Vec<_> =
            registers.iter().copied().filter(|&register| live.intersects(register)).collect();
        registers
            .iter()
            .for_each(|&register| emit!(self.asm, Mov_rm64_r64, spill_of(register), register.full()));
        let has_flags = live.intersects(Registers::FLAGS);
        if has_flags {
            emit!(self.asm, Mov_rm64_r64, state(thread::RAX_BESIDE_FLAGS), Register::RAX);
            emit!(self.asm, Lahf);
            emit!(self.asm, Seto_rm8, Register::AL);
            emit!(self.asm, Mov_rm32_r32, state(thread::FLAGS), Register::EAX);
            emit!(self.asm, Mov_r64_rm64, Register::RAX, state(thread::RAX_BESIDE_FLAGS));
        }
        Saved { registers, has_flags }
    }

    pub(super) fn restore(&mut self, saved: &Saved) {
        if saved.has_flags {
            emit!(self.asm, Mov_rm64_r64, state(thread::RAX_BESIDE_FLAGS), Register::RAX);
            emit!(self.asm, Mov_r32_rm32, Register::EAX, state(thread::FLAGS));
            // This overflows if `seto` gave 1.
            emit!(self.asm, Add_AL_imm8, Register::AL, 0x7f);
            emit!(self.asm, Sahf);
            emit!(self.asm, Mov_r64_rm64, Register::RAX, state(thread::RAX_BESIDE_FLAGS));
        }
        saved
            .registers
            .iter()
            .for_each(|&register| emit!(self.asm, Mov_r64_rm64, register.full(), spill_of(register)));
    }

    fn run(&mut self, routine: Label) {
        let back = self.asm.new_label();
        self.asm.load_address(LINK.full(), Target::Label(back));
        self.asm.jump(Target::Label(routine));
        self.asm.bind(back);
    }

    /// Runs a routine on the log, and keeps what is live.
    pub(super) fn run_keeping(&mut self, routine: Label, live: Registers) {
        let saved = self.save(&ROUTINE_REGISTERS, live);
        self.run(routine);
        self.restore(&saved);
    }

    /// Opens a region's frame. The flags stay as they are. `floor` counts from the stack pointer.
    pub(super) fn open_frame(
        &mut self,
        condition: ConditionCode,
        floor: i64,
        live: Registers,
        nesting: Nesting,
    ) {
        // In the order of the conditions, where each is beside its opposite.
        const MOVE_IF: [Code; 16] = [
            Cmovo_r32_rm32,
            Cmovno_r32_rm32,
            Cmovb_r32_rm32,
            Cmovae_r32_rm32,
            Cmove_r32_rm32,
            Cmovne_r32_rm32,
            Cmovbe_r32_rm32,
            Cmova_r32_rm32,
            Cmovs_r32_rm32,
            Cmovns_r32_rm32,
            Cmovp_r32_rm32,
            Cmovnp_r32_rm32,
            Cmovl_r32_rm32,
            Cmovge_r32_rm32,
            Cmovle_r32_rm32,
            Cmovg_r32_rm32,
        ];
        let [own, value] = scratch(live);
        let saved = self.save(&[own, value], live - Registers::FLAGS);
        let asm = &mut self.asm;
        emit!(asm, Mov_r64_rm64, own.full(), state(thread::FRAME));
        emit!(asm, Lea_r64_m, own.full(), at(own, frame::BYTES));
        emit!(asm, Mov_rm64_r64, state(thread::FRAME), own.full());
        let is_true = |side: Side| frame::IS_TRUE + 4 * side as i64;
        for side in [Side::NotTaken, Side::Taken] {
            match nesting {
                Nesting::AtEndOf(outer) => {
                    emit!(asm, Mov_r32_rm32, value.dword(), at(own, is_true(outer) - frame::BYTES))
                }
                _ => emit!(asm, Mov_r32_imm32, value.dword(), 1),
            }
            let is_false = (condition as usize - ConditionCode::o as usize) ^ side as usize;
            emit!(asm, MOVE_IF[is_false], value.dword(), at(own, frame::ZERO));
            emit!(asm, Mov_rm32_r32, at(own, is_true(side)), value.dword());
        }
        let cursor = if nesting == Nesting::Outermost { thread::LOG } else { thread::CURSOR };
        emit!(asm, Mov_r64_rm64, value.full(), state(cursor));
        match nesting {
            Nesting::Outermost => emit!(asm, Mov_rm64_r64, state(thread::CURSOR), value.full()),
            Nesting::AtEndOf(_) => {
                emit!(asm, Mov_rm64_r64, at(own, frame::PATH_END - frame::BYTES), value.full())
            }
            Nesting::Inner => {}
        }
        emit!(asm, Mov_rm64_r64, at(own, frame::FIRST), value.full());
        emit!(asm, Mov_rm64_r64, at(own, frame::PATH_START), value.full());
        emit!(asm, Mov_r64_rm64, value.full(), state(thread::FLOOR));
        emit!(asm, Mov_rm64_r64, at(own, frame::OUTER_FLOOR), value.full());
        emit!(asm, Lea_r64_m, value.full(), at(Gpr::RSP, floor + RED_ZONE));
        emit!(asm, Mov_rm64_r64, state(thread::FLOOR), value.full());
        self.restore(&saved);
    }

    /// Logs what a node is about to overwrite. With `may_be_dead`, the dead part of the stack is left out.
    pub(super) fn log_store(&mut self, node: &Node, store: UsedMemory, may_be_dead: bool) {
        let size = node.instruction.memory_size().size();
        if node.repeats() {
            let saved = self.save(&ROUTINE_REGISTERS, node.live | Gpr::RCX | Gpr::RDI | Gpr::RSI | Gpr::RAX);
            emit!(self.asm, Shl_rm64_imm8, Register::RCX, size.trailing_zeros());
            self.run(if may_be_dead { self.routines.log_live_range } else { self.routines.log_range });
            return self.restore(&saved);
        }
        let is_relative = node.instruction.is_ip_rel_memory_operand() && store.base() == Register::None;
        let memory = Memory {
            segment: store.segment(),
            base: if is_relative { Register::RIP } else { store.base() },
            index: store.index(),
            scale: store.scale(),
            displacement: store.displacement() as i64,
        };
        let is_on_stack = may_be_dead && !is_relative && store.segment() != Register::FS;
        self.log_bytes(memory, store.memory_size().size(), node.live, is_on_stack);
    }

    pub(super) fn log_bytes(&mut self, memory: Memory, size: usize, live: Registers, may_be_dead: bool) {
        // The address is taken past the store's end and the red zone, ready to compare.
        let bias = if may_be_dead { size + RED_ZONE as usize } else { 0 };
        let [address, cursor, value] = scratch(live);
        let saved = self.save(&[address], live);
        emit!(
            self.asm,
            Lea_r64_m,
            address.full(),
            Memory { segment: Register::None, ..memory.plus(bias) }.data()
        );
        if memory.segment == Register::FS {
            emit!(self.asm, Add_r64_rm64, address.full(), state(0));
        }
        let (is_live, done) = (self.asm.new_label(), self.asm.new_label());
        if may_be_dead {
            emit!(self.asm, Cmp_r64_rm64, address.full(), Register::RSP);
            self.asm.branch(Jbe_rel32_64, Target::Label(is_live));
            emit!(self.asm, Cmp_r64_rm64, address.full(), state(thread::FLOOR));
            self.asm.branch(Ja_rel32_64, Target::Label(is_live));
            self.asm.heat = Heat::Cold;
        }
        self.asm.bind(is_live);
        let more = self.save(&[cursor, value], live - Registers::FLAGS);
        let asm = &mut self.asm;
        emit!(asm, Mov_r64_rm64, cursor.full(), state(thread::CURSOR));
        emit!(asm, Cmp_r64_rm64, cursor.full(), state(thread::LIMIT));
        asm.branch(Jae_rel32_64, Target::Label(self.routines.overflow));
        let (mut logged, mut used) = (0, 0);
        while logged < size {
            let piece = 1 << (size - logged).min(8).ilog2();
            let source = at(address, logged as i64 - bias as i64);
            match piece {
                1 => emit!(asm, Movzx_r32_rm8, value.dword(), source),
                2 => emit!(asm, Movzx_r32_rm16, value.dword(), source),
                4 => emit!(asm, Mov_r32_rm32, value.dword(), source),
                _ => emit!(asm, Mov_r64_rm64, value.full(), source),
            }
            emit!(asm, Mov_rm64_r64, at(cursor, used + entry::OLD), value.full());
            emit!(asm, Lea_r64_m, value.full(), source);
            emit!(asm, Mov_rm64_r64, at(cursor, used + entry::ADDRESS), value.full());
            emit!(asm, Mov_rm32_imm32, at(cursor, used + entry::SIZE), piece as i32);
            (logged, used) = (logged + piece, used + entry::BYTES);
        }
        emit!(asm, Lea_r64_m, cursor.full(), at(cursor, used));
        emit!(asm, Mov_rm64_r64, state(thread::CURSOR), cursor.full());
        self.restore(&more);
        if may_be_dead {
            self.asm.jump(Target::Label(done));
            self.asm.heat = Heat::Hot;
        }
        self.asm.bind(done);
        self.restore(&saved);
    }

    /// Stands in for a call of `memcpy` or its kin, and so may change what a call may.
    pub(super) fn bulk(&mut self, kind: Bulk, is_checked: bool, may_be_dead: bool) {
        use Register::{R9, R10, R11, RCX, RDI, RDX, RSI};
        let (length, room) = if kind == Bulk::Erase { (RSI, RDX) } else { (RDX, RCX) };
        if is_checked {
            emit!(self.asm, Cmp_r64_rm64, room, length);
            self.asm.branch(Jb_rel32_64, Target::Label(self.routines.escape));
        }
        for (to, from) in [(R9, RDI), (R10, RSI), (R11, length), (RCX, length)] {
            emit!(self.asm, Mov_r64_rm64, to, from);
        }
        if kind == Bulk::Erase {
            emit!(self.asm, Xor_r64_rm64, R10, R10);
        }
        self.run(if may_be_dead { self.routines.log_live_range } else { self.routines.log_range });
        self.run(if kind == Bulk::Move { self.routines.copy } else { self.routines.fill });
    }
}
