//! Collects machine code whose final address, and whose targets' addresses, are not yet known.

mod evex;
mod relocatable;
mod shorten;

use std::ops::Range;

use iced_x86::{Code, Encoder, IcedError, Instruction, MemoryOperand, Register};

pub use relocatable::Relocatable;

use crate::facts::BlockId;

/// Rarely run code goes to a second buffer, which is placed after the first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Heat {
    Hot,
    Cold,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Label(usize);

#[derive(Clone, Copy, Debug)]
pub enum Target {
    Label(Label),
    /// An address in the original module.
    Original(u64),
    /// A block, for code that knows nothing of where it keeps the generator.
    Entrance(BlockId),
    /// A block, for code that has set up its generator.
    Body(BlockId),
    JumpTable,
    CodeStart,
}

/// A 32-bit field to be filled with the distance from the end of its instruction to `target`.
pub struct Fixup {
    heat: Heat,
    field: usize,
    instruction_end: usize,
    target: Target,
    /// It belongs to a jump that also has a short form.
    may_shrink: bool,
}

/// A memory operand. With `rip` for a base, the displacement is the original address.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Memory {
    pub segment: Register,
    pub base: Register,
    pub index: Register,
    pub scale: u32,
    pub displacement: i64,
}

impl Memory {
    pub fn at(base: Register, displacement: i64) -> Self {
        Self { segment: Register::None, base, index: Register::None, scale: 1, displacement }
    }

    /// A field of the thread's state.
    pub fn thread(offset: u32) -> Self {
        Self { segment: Register::FS, ..Self::at(Register::None, offset.into()) }
    }

    pub fn indexed(self, index: Register, scale: u32) -> Self {
        Self { index, scale, ..self }
    }

    pub fn plus(self, bytes: usize) -> Self {
        Self { displacement: self.displacement.wrapping_add(bytes as i64), ..self }
    }

    pub fn data(self) -> MemoryOperand {
        let size = match (self.base, self.displacement) {
            (Register::None | Register::RIP, _) => 8,
            (_, displacement) => u32::from(displacement != 0),
        };
        MemoryOperand::new(self.base, self.index, self.scale, self.displacement, size, false, self.segment)
    }

    /// Where this operand's mask is.
    pub fn behind_gs(self) -> Self {
        let displacement = self.displacement.wrapping_add(tacit_abi::masks::DISPLACEMENT);
        Self { segment: Register::GS, displacement, ..self }
    }

    pub fn mask(self) -> MemoryOperand {
        self.behind_gs().data()
    }
}

/// Appends one instruction: `emit!(assembler, code, operands...)`.
macro_rules! emit {
    ($to:expr, $code:expr) => {
        $to.put(iced_x86::Instruction::with($code))
    };
    ($to:expr, $code:expr, $a:expr) => {
        $to.try_put(iced_x86::Instruction::with1($code, $a))
    };
    ($to:expr, $code:expr, $a:expr, $b:expr) => {
        $to.try_put(iced_x86::Instruction::with2($code, $a, $b))
    };
    ($to:expr, $code:expr, $a:expr, $b:expr, $c:expr) => {
        $to.try_put(iced_x86::Instruction::with3($code, $a, $b, $c))
    };
    ($to:expr, $code:expr, $a:expr, $b:expr, $c:expr, $d:expr) => {
        $to.try_put(iced_x86::Instruction::with4($code, $a, $b, $c, $d))
    };
}
pub(crate) use emit;

fn nops(len: usize) -> Vec<u8> {
    const NOPS: [&[u8]; 8] = [
        &[0x90],
        &[0x66, 0x90],
        &[0x0f, 0x1f, 0],
        &[0x0f, 0x1f, 0x40, 0],
        &[0x0f, 0x1f, 0x44, 0, 0],
        &[0x66, 0x0f, 0x1f, 0x44, 0, 0],
        &[0x0f, 0x1f, 0x80, 0, 0, 0, 0],
        &[0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0],
    ];
    (0..len).step_by(8).flat_map(|done| NOPS[(len - done).min(8) - 1]).copied().collect()
}

/// A state to return to.
pub struct Checkpoint([usize; 4]);

pub struct Assembler {
    encoder: Encoder,
    buffers: [Vec<u8>; 2],
    pub heat: Heat,
    labels: Vec<(Heat, usize)>,
    fixups: Vec<Fixup>,
    safe_points: Vec<usize>,
    /// Each run of alignment in the hot code, and the boundary that it reaches.
    paddings: Vec<(Range<usize>, usize)>,
    /// Set when something could not be emitted. The caller rolls back.
    pub failed: bool,
}

impl Default for Assembler {
    fn default() -> Self {
        Self {
            encoder: Encoder::new(64),
            buffers: Default::default(),
            heat: Heat::Hot,
            labels: Vec::new(),
            fixups: Vec::new(),
            safe_points: Vec::new(),
            paddings: Vec::new(),
            failed: false,
        }
    }
}

impl Assembler {
    fn buffer(&mut self) -> &mut Vec<u8> {
        &mut self.buffers[self.heat as usize]
    }

    /// The length of the hot code so far.
    pub fn position(&self) -> usize {
        self.buffers[0].len()
    }

    pub fn len(&self) -> usize {
        self.buffers[0].len() + self.buffers[1].len()
    }

    pub fn bytes(&mut self, bytes: &[u8]) {
        self.buffer().extend_from_slice(bytes);
    }

    pub fn try_put(&mut self, instruction: Result<Instruction, IcedError>) {
        match instruction {
            Ok(instruction) => self.put(evex::reaching_its_registers(instruction)),
            Err(_) => self.failed = true,
        }
    }

    pub fn put(&mut self, instruction: Instruction) {
        self.put_referring(instruction, Target::Original(instruction.memory_displacement64()));
    }

    /// As `try_put`, with an operand relative to `rip` referring to `target`.
    pub fn try_put_referring(&mut self, instruction: Result<Instruction, IcedError>, target: Target) {
        match instruction {
            Ok(instruction) => self.put_referring(instruction, target),
            Err(_) => self.failed = true,
        }
    }

    fn put_referring(&mut self, instruction: Instruction, target: Target) {
        let start = self.buffer().len();
        let buffer = std::mem::take(self.buffer());
        self.encoder.set_buffer(buffer);
        self.failed |= self.encoder.encode(&instruction, instruction.memory_displacement64()).is_err();
        *self.buffer() = self.encoder.take_buffer();
        if instruction.is_ip_rel_memory_operand() && !self.failed {
            let field = start + self.encoder.get_constant_offsets().displacement_offset();
            self.refer(field, target, false);
        }
    }

    fn refer(&mut self, field: usize, target: Target, may_shrink: bool) {
        let instruction_end = self.buffer().len();
        self.fixups.push(Fixup { heat: self.heat, field, instruction_end, target, may_shrink });
    }

    pub fn load_address(&mut self, register: Register, target: Target) {
        let address = Memory::at(Register::RIP, 0).data();
        self.try_put_referring(Instruction::with2(Code::Lea_r64_m, register, address), target);
    }

    /// A jump, conditional jump or call with a 32-bit displacement.
    pub fn branch(&mut self, code: Code, target: Target) {
        let opcode = code.op_code().op_code() as u8;
        if code.is_jcc_near() {
            self.bytes(&[0x0f]);
        }
        self.relative(opcode, target, code != Code::Call_rel32_64);
    }

    fn relative(&mut self, opcode: u8, target: Target, may_shrink: bool) {
        self.bytes(&[opcode, 0, 0, 0, 0]);
        let field = self.buffer().len() - 4;
        self.refer(field, target, may_shrink);
    }

    pub fn jump(&mut self, target: Target) {
        self.branch(Code::Jmp_rel32_64, target);
    }

    /// `loop` and `jrcxz`, which only reach a near jump placed beside them.
    pub fn short_branch(&mut self, opcode: &[u8], target: Target) {
        self.bytes(opcode);
        self.bytes(&[2, 0xeb, 5]);
        self.relative(0xe9, target, false);
    }

    /// It changes no flag.
    pub fn jump_if_rcx_is_zero(&mut self, label: Label) {
        self.short_branch(&[0xe3], Target::Label(label));
    }

    pub fn new_label(&mut self) -> Label {
        self.labels.push((Heat::Hot, 0));
        Label(self.labels.len() - 1)
    }

    pub fn bind(&mut self, label: Label) {
        self.labels[label.0] = (self.heat, self.buffer().len());
    }

    pub fn label_here(&mut self) -> Label {
        let label = self.new_label();
        self.bind(label);
        label
    }

    pub fn align(&mut self, alignment: usize) {
        let range = self.position()..self.position().next_multiple_of(alignment);
        self.bytes(&nops(range.len()));
        self.paddings.push((range, alignment));
    }

    /// Says that a signal handler may run before the next hot instruction.
    pub fn mark_safe_point(&mut self) {
        self.safe_points.push(self.position());
    }

    pub fn safe_points(&self) -> &[usize] {
        &self.safe_points
    }

    pub fn checkpoint(&self) -> Checkpoint {
        Checkpoint([self.buffers[0].len(), self.buffers[1].len(), self.fixups.len(), self.safe_points.len()])
    }

    pub fn roll_back(&mut self, &Checkpoint([hot, cold, fixups, safe_points]): &Checkpoint) {
        self.buffers[0].truncate(hot);
        self.buffers[1].truncate(cold);
        self.fixups.truncate(fixups);
        self.safe_points.truncate(safe_points);
        self.failed = false;
    }

    fn offset(&self, heat: Heat, position: usize) -> usize {
        position + if heat == Heat::Cold { self.position() } else { 0 }
    }

    /// Where a label is in the finished code.
    pub fn offset_of(&self, label: Label) -> usize {
        let (heat, position) = self.labels[label.0];
        self.offset(heat, position)
    }

    /// As `Relocatable::link`.
    pub fn link(&self, out: &mut [u8], address: u64, resolve: impl Fn(Target) -> u64) {
        self.finish(|_| None).link(out, address, resolve);
    }
}
