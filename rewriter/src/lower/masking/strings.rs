//! Templates for string instructions, as loops over the other templates' loads and stores.

use iced_x86::{Code, Instruction, Mnemonic, Register};

use super::access::Value;
use super::{BySize, Freshness, Masker, Step};
use crate::facts::{Gpr, Registers};
use crate::lower::assembler::{Label, Memory, Target, emit};

const JRCXZ: [u8; 1] = [0xe3];
const BULK: usize = 16;

#[derive(Clone, Copy, PartialEq)]
enum Operation {
    Move,
    Fill,
    Load,
    Compare,
    Scan,
}

impl Operation {
    fn of(instruction: &Instruction) -> Self {
        use Mnemonic::*;
        match instruction.mnemonic() {
            Movsb | Movsw | Movsd | Movsq => Self::Move,
            Stosb | Stosw | Stosd | Stosq => Self::Fill,
            Lodsb | Lodsw | Lodsd | Lodsq => Self::Load,
            Cmpsb | Cmpsw | Cmpsd | Cmpsq => Self::Compare,
            _ => Self::Scan,
        }
    }

    fn pointers(self) -> &'static [Gpr] {
        match self {
            Self::Move | Self::Compare => &[Gpr::RSI, Gpr::RDI],
            Self::Load => &[Gpr::RSI],
            Self::Fill | Self::Scan => &[Gpr::RDI],
        }
    }
}

fn at(pointer: Gpr) -> Memory {
    Memory::at(pointer.full(), 0)
}

impl Masker<'_> {
    pub(super) fn string(&mut self, step: Step) {
        let (instruction, operation) = (step.instruction, Operation::of(step.instruction));
        let bytes = instruction.memory_size().size();
        let repeats = instruction.has_rep_prefix() || instruction.has_repne_prefix();
        let stores = matches!(operation, Operation::Move | Operation::Fill);
        if stores && self.action.freshness != Freshness::Public {
            self.seeded_generator();
        }
        // Taken once, outside the loop.
        let stride = self.action.may_run_backwards.then(|| self.stride(bytes));
        if repeats && stores && stride.is_none() && !self.is_frugal {
            self.briefly(|masker| masker.with_flags_saved(|masker| masker.bulk(operation, bytes)));
        }
        let (again, done) = (self.asm.label_here(), self.asm.new_label());
        if repeats {
            self.mark_safe_point();
            self.asm.short_branch(&JRCXZ, Target::Label(done));
        }
        self.isolated(|masker| masker.element(operation, bytes));
        for &pointer in operation.pointers() {
            let next = stride.map_or(at(pointer).plus(bytes), |stride| at(pointer).indexed(stride.full(), 1));
            emit!(self.asm, Code::Lea_r64_m, pointer.full(), next.data());
        }
        if repeats {
            emit!(self.asm, Code::Lea_r64_m, Register::RCX, Memory::at(Register::RCX, -1).data());
            let condition = match operation {
                Operation::Compare | Operation::Scan if instruction.has_repne_prefix() => Code::Jne_rel32_64,
                Operation::Compare | Operation::Scan => Code::Je_rel32_64,
                _ => Code::Jmp_rel32_64,
            };
            self.asm.branch(condition, Target::Label(again));
        }
        self.asm.bind(done);
    }

    /// The signed distance between elements, by the direction flag.
    fn stride(&mut self, bytes: usize) -> Gpr {
        const DIRECTION_BIT: i32 = 10;
        let stride = self.gpr_among(Registers::GENERAL - Gpr::RAX);
        self.briefly(|masker| {
            masker.with_flags_saved(|masker| {
                masker.read_flags(stride);
                let asm = &mut masker.asm;
                emit!(asm, Code::Bt_rm32_imm8, stride.dword(), DIRECTION_BIT);
                emit!(asm, Code::Sbb_r64_rm64, stride.full(), stride.full());
                emit!(asm, Code::Or_rm64_imm8, stride.full(), 1);
                emit!(asm, Code::Imul_r64_rm64_imm8, stride.full(), stride.full(), bytes as i32);
            });
        });
        stride
    }

    fn element(&mut self, operation: Operation, bytes: usize) {
        let loaded = |masker: &mut Self, pointer: Gpr| {
            let value = masker.gpr_among(Registers::GENERAL - Gpr::RAX);
            masker.load_gpr(value, at(pointer), bytes);
            value
        };
        match operation {
            Operation::Fill => {
                self.store_gpr(at(Gpr::RDI), Value { register: Gpr::RAX, is_spare: false }, bytes)
            }
            Operation::Move => {
                let value = loaded(self, Gpr::RSI);
                self.store_gpr(at(Gpr::RDI), Value::spare(value), bytes);
            }
            Operation::Load => {
                let value = loaded(self, Gpr::RSI);
                emit!(self.asm, BySize::STORE.of(bytes), Gpr::RAX.sized(bytes), value.sized(bytes));
            }
            Operation::Compare | Operation::Scan => {
                self.flags_matter = false;
                let left = if operation == Operation::Scan { Gpr::RAX } else { loaded(self, Gpr::RSI) };
                let right = loaded(self, Gpr::RDI);
                emit!(self.asm, BySize::COMPARE.of(bytes), left.sized(bytes), right.sized(bytes));
            }
        }
    }

    /// Moves or fills 16 bytes at a time while that many are left.
    fn bulk(&mut self, operation: Operation, bytes: usize) {
        let (value, done) = (self.vector(), self.asm.new_label());
        if operation == Operation::Fill {
            use Code::*;
            const SPREAD: BySize = BySize([
                VEX_Vpbroadcastb_xmm_xmmm8,
                VEX_Vpbroadcastw_xmm_xmmm16,
                VEX_Vpbroadcastd_xmm_xmmm32,
                VEX_Vpbroadcastq_xmm_xmmm64,
            ]);
            emit!(self.asm, VEX_Vmovq_xmm_rm64, value.xmm(), Register::RAX);
            emit!(self.asm, SPREAD.of(bytes), value.xmm(), value.xmm());
        } else {
            self.leave_if_overlapping(done);
        }
        let (again, count) = (self.asm.label_here(), (BULK / bytes) as i32);
        self.mark_safe_point();
        emit!(self.asm, Code::Cmp_rm64_imm8, Register::RCX, count);
        self.asm.branch(Code::Jb_rel32_64, Target::Label(done));
        self.isolated(|masker| {
            if operation == Operation::Move {
                masker.load_vector(value, at(Gpr::RSI), BULK);
            }
            masker.store_vector(
                at(Gpr::RDI),
                Value { register: value, is_spare: operation == Operation::Move },
                BULK,
            );
        });
        for pointer in operation.pointers() {
            emit!(self.asm, Code::Add_rm64_imm8, pointer.full(), BULK as i32);
        }
        emit!(self.asm, Code::Sub_rm64_imm8, Register::RCX, count);
        self.asm.jump(Target::Label(again));
        self.asm.bind(done);
    }

    /// A destination just ahead of the source repeats a pattern, which only single elements do.
    fn leave_if_overlapping(&mut self, to: Label) {
        self.isolated(|masker| {
            let gap = masker.gpr().full();
            emit!(masker.asm, Code::Mov_r64_rm64, gap, Register::RDI);
            emit!(masker.asm, Code::Sub_r64_rm64, gap, Register::RSI);
            emit!(masker.asm, Code::Cmp_rm64_imm8, gap, BULK as i32);
        });
        self.asm.branch(Code::Jb_rel32_64, Target::Label(to));
    }
}
