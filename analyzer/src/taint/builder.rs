//! The vocabulary in which the rules describe one instruction.

use iced_x86::{
    CodeSize, ConditionCode, EncodingKind, Instruction, InstructionInfo, Mnemonic, OpAccess, OpKind,
    Register, UsedMemory,
};
use tacit_pintools::{Block, Captured};
use tacit_profile::Kind;

use super::address::{ABSENT, Address};
use super::bits::{How, Operand};
use super::changes::Changes;
use super::low_bytes;
use super::registers::{ALWAYS_PUBLIC, BITS, FLAGS, RSP, Span, TEMPORARIES, Word, X87, vector_bytes};
use super::summary::{Access, Flow, Op, Position, Special, Spread, Summary};

/// A value without taint, of any size that a rule asks for.
pub const NOTHING: Span = Span::at(ALWAYS_PUBLIC, 0);
/// `RflagsBits` of the x87 condition codes.
const X87_CONDITION_CODES: u32 = {
    use iced_x86::RflagsBits as Bits;
    Bits::C0 | Bits::C1 | Bits::C2 | Bits::C3
};

pub fn reads(access: OpAccess) -> bool {
    matches!(access, OpAccess::Read | OpAccess::CondRead | OpAccess::ReadWrite | OpAccess::ReadCondWrite)
}

pub fn writes(access: OpAccess) -> bool {
    matches!(access, OpAccess::Write | OpAccess::CondWrite | OpAccess::ReadWrite | OpAccess::ReadCondWrite)
}

/// The bytes of the `FLAGS` word for a set of `RflagsBits`.
pub fn flag_bytes(flags: u32) -> u64 {
    (0..7).filter(|bit| flags >> bit & 1 != 0).fold(0, |mask, bit| mask | 0xff << (8 * bit))
}

impl Flow {
    /// Replaces `to` with `a`. The other flows are variations on it.
    pub fn new(to: Word, a: Word) -> Self {
        Self { to, a, b: ALWAYS_PUBLIC, spread: Spread::None, rotate: 0, take: !0, put: !0, keep: 0 }
    }
}

pub struct Builder<'a> {
    pub instruction: &'a Instruction,
    /// As if it had no opmask, which `write` applies.
    pub info: &'a InstructionInfo,
    pub info_under_mask: &'a InstructionInfo,
    pub summary: &'a mut Summary,
    /// Cleared when the instruction needs a register that runs of the block do not hold.
    pub is_supported: bool,
    block: &'a Block,
    pub changes: &'a Changes,
    /// Whether the rules are describing the secret bits, and not the taint.
    pub is_for_bits: bool,
    next_temporary: Word,
}

impl<'a> Builder<'a> {
    pub fn new(
        block: &'a Block,
        instruction: &'a Instruction,
        [info, info_under_mask]: [&'a InstructionInfo; 2],
        summary: &'a mut Summary,
        changes: &'a Changes,
    ) -> Self {
        summary.sites.push(instruction.ip());
        Self {
            instruction,
            info,
            info_under_mask,
            summary,
            is_supported: true,
            block,
            changes,
            is_for_bits: false,
            next_temporary: TEMPORARIES,
        }
    }

    /// Has `describe` work on the plane of bits. It names words as any rule does, and they are moved afterwards.
    pub fn for_bits(&mut self, describe: impl FnOnce(&mut Self)) {
        let summary = &*self.summary;
        let (ops, accesses, refinements) =
            (summary.ops.len(), summary.accesses.len(), summary.refinements.len());
        self.is_for_bits = true;
        describe(self);
        (self.is_for_bits, self.next_temporary) = (false, TEMPORARIES);

        let moved = |word: &mut Word| *word += if *word == ALWAYS_PUBLIC { 0 } else { BITS };
        for mut op in self.summary.ops.split_off(ops) {
            match &mut op {
                Op::Flow(flow) => {
                    [&mut flow.to, &mut flow.a, &mut flow.b].into_iter().for_each(moved);
                    flow.spread = flow.spread.for_bits();
                }
                Op::Load { to: word, .. }
                | Op::LoadUnion { to: word, .. }
                | Op::Store { from: word, .. }
                | Op::StoreUnion { from: word, .. }
                | Op::Branch { on: word, .. }
                | Op::Leak { on: word, .. }
                | Op::Special(Special::Random { to: word }) => *word += BITS,
                Op::Refine(_) => {}
                // These work on both planes at once.
                Op::Special(_) => continue,
            }
            self.emit(op);
        }
        self.summary.accesses[accesses..]
            .iter_mut()
            .flat_map(|access| &mut access.depends_on)
            .for_each(moved);
        for refinement in &mut self.summary.refinements[refinements..] {
            refinement.to += BITS;
            refinement.operands.iter_mut().for_each(|operand| moved(&mut operand.bits));
        }
    }

    pub fn site(&self) -> Position {
        (self.summary.sites.len() - 1) as Position
    }

    pub fn emit(&mut self, op: Op) {
        self.summary.ops.push(op);
    }

    pub fn flow(&mut self, flow: Flow) {
        self.emit(Op::Flow(flow));
    }

    pub fn temporary(&mut self, len: usize) -> Span {
        let span = Span::at(self.next_temporary, len);
        self.next_temporary += len.div_ceil(8).max(1) as Word;
        span
    }

    // Values.

    /// A value whose byte `i` has the taint at each position that `sources(i)` lists.
    pub fn arrange<I: IntoIterator<Item = usize>>(
        &mut self,
        len: usize,
        sources: impl Fn(usize) -> I,
    ) -> Span {
        let result = self.temporary(len);
        for (to, _) in result.words() {
            let first = usize::from(to - result.word()) * 8;
            // Bytes that travel the same distance from the same word share a flow.
            let mut flows: Vec<Flow> = Vec::new();
            for index in first..len.min(first + 8) {
                for position in sources(index) {
                    let (a, take) = ((position / 8) as Word, 0xff << (position % 8 * 8));
                    let rotate = ((index + 8 - position % 8) % 8 * 8) as u8;
                    match flows.iter_mut().find(|flow| (flow.a, flow.rotate) == (a, rotate)) {
                        Some(flow) => flow.take |= take,
                        None => flows.push(Flow { rotate, take, keep: !0, ..Flow::new(to, a) }),
                    }
                }
            }
            match flows.first_mut() {
                Some(flow) => flow.keep = 0,
                None => flows.push(Flow::new(to, ALWAYS_PUBLIC)),
            }
            flows.into_iter().for_each(|flow| self.flow(flow));
        }
        result
    }

    /// A word in which `absorb` gathers taint. All its bytes stay equal.
    pub fn accumulator(&mut self) -> Word {
        let word = self.temporary(8).word();
        self.flow(Flow::new(word, ALWAYS_PUBLIC));
        word
    }

    pub fn absorb(&mut self, accumulator: Word, value: Span) {
        for (word, take) in value.words() {
            self.flow(Flow { spread: Spread::All, take, keep: !0, ..Flow::new(accumulator, word) });
        }
    }

    // Flags.

    pub fn absorb_flags_read(&mut self, accumulator: Word) {
        let flags = self.instruction.rflags_read();
        if self.is_for_bits
            && matches!(self.instruction.condition_code(), ConditionCode::be | ConditionCode::a)
        {
            let condition = self.refine(
                How::BelowOrEqual,
                [FLAGS, ALWAYS_PUBLIC, ALWAYS_PUBLIC].map(Operand::unread),
                !0,
            );
            self.absorb(accumulator, Span::at(condition, 8));
        } else if flag_bytes(flags) != 0 {
            self.flow(Flow {
                spread: Spread::All,
                take: flag_bytes(flags),
                keep: !0,
                ..Flow::new(accumulator, FLAGS)
            });
        }
        if flags & X87_CONDITION_CODES != 0 {
            self.absorb(accumulator, Span::at(X87, 8));
        }
    }

    /// Gives the flags that the instruction computes the union of `(a | b) & take`.
    pub fn write_flags(&mut self, a: Word, b: Word, take: u64) {
        let put = flag_bytes(self.instruction.rflags_written() | self.instruction.rflags_undefined());
        let keep = !flag_bytes(self.instruction.rflags_modified());
        if keep != !0 {
            self.flow(Flow { b, spread: Spread::All, take, put, keep, ..Flow::new(FLAGS, a) });
        }
    }

    // Operands.

    pub fn register(&self, operand: u32) -> Option<Register> {
        (self.instruction.op_kind(operand) == OpKind::Register).then(|| self.instruction.op_register(operand))
    }

    pub fn immediate(&self) -> Option<u64> {
        (0..self.instruction.op_count()).find_map(|operand| self.instruction.try_immediate(operand).ok())
    }

    pub fn size(&self, operand: u32) -> usize {
        self.register(operand).map_or(self.instruction.memory_size().size(), Register::size)
    }

    /// An operand's value, starting at a word's first byte.
    pub fn read(&mut self, operand: u32) -> Span {
        match self.register(operand).and_then(Span::of) {
            Some(span) if span.start % 8 != 0 => self.arrange(1, |_| span.byte(0)),
            Some(span) => span,
            None if self.instruction.op_kind(operand) != OpKind::Memory => NOTHING,
            None if self.instruction.is_broadcast() => {
                let element = self.load();
                let len = (0..operand).map(|earlier| self.size(earlier)).max().unwrap_or(0);
                self.arrange(len, |index| element.byte(index % element.len))
            }
            None => self.load(),
        }
    }

    /// The values of the register and memory operands that the instruction reads, in order.
    pub fn sources(&mut self) -> Vec<Span> {
        let info = self.info;
        let operands = (0..self.instruction.op_count()).filter(|&operand| reads(info.op_access(operand)));
        operands.map(|operand| self.read(operand)).filter(|&value| value != NOTHING).collect()
    }

    /// Writes a value that starts at a word's first byte, cut or extended with public bytes to fit.
    pub fn write(&mut self, operand: u32, value: Span) {
        match (self.opmask(), self.register(operand)) {
            (Some(mask), _) => self.write_under(mask, value),
            (None, Some(register)) => self.write_register(register, value),
            (None, None) => self.store(value),
        }
    }

    pub fn write_register(&mut self, register: Register, value: Span) {
        let Some(target) = Span::of(register) else { return };
        if target.word() == RSP {
            return self.move_stack_pointer(value);
        }
        let replaced = self.replaced_by_write(register, target);
        for (index, (to, replaced_mask)) in replaced.words().enumerate() {
            let take = low_bytes(value.len.min(target.len).saturating_sub(8 * index));
            let from = if take == 0 { ALWAYS_PUBLIC } else { value.word() + index as Word };
            let rotate = (target.start % 8 * 8) as u8;
            self.flow(Flow { take, rotate, keep: !replaced_mask, ..Flow::new(to, from) });
        }
    }

    /// rsp stays public, or every later access would be a finding. The one that it gets from a secret is enough.
    fn move_stack_pointer(&mut self, value: Span) {
        if self.instruction.try_immediate(1).is_err() {
            self.emit(Op::Leak { kind: Kind::Address, on: value.word(), site: self.site() });
        }
    }

    /// 32-bit and VEX writes zero the rest of their register.
    pub fn replaced_by_write(&self, register: Register, target: Span) -> Span {
        if register.is_gpr32() {
            target.part(0, 8)
        } else if register.is_vector_register() && self.instruction.encoding() != EncodingKind::Legacy {
            target.part(0, vector_bytes().max(target.len))
        } else {
            target
        }
    }

    // Memory.

    /// The first memory that the instruction reads, be it an operand or the stack.
    pub fn load(&mut self) -> Span {
        let Some(access) = self.first_access(reads) else { return NOTHING };
        let value = self.temporary(self.summary.accesses[usize::from(access)].bytes.into());
        self.emit(Op::Load { to: value.word(), access });
        value
    }

    pub fn store(&mut self, value: Span) {
        let Some(access) = self.first_access(writes) else { return };
        let bytes = self.summary.accesses[usize::from(access)].bytes.into();
        let from = match value.len {
            0 if bytes <= 8 => ALWAYS_PUBLIC,
            len if len < bytes => self.arrange(bytes, |index| value.byte(index)).word(),
            _ => value.word(),
        };
        self.emit(Op::Store { from, access });
    }

    pub fn first_access(&mut self, wanted: fn(OpAccess) -> bool) -> Option<u16> {
        let memory = self.info.used_memory().iter().find(|memory| wanted(memory.access()))?;
        Some(self.access(memory))
    }

    pub fn access(&mut self, memory: &UsedMemory) -> u16 {
        let access = self.describe(memory);
        self.add_access(access)
    }

    pub fn add_access(&mut self, access: Access) -> u16 {
        self.summary.accesses.push(access);
        (self.summary.accesses.len() - 1) as u16
    }

    /// Leaves out an index that is not a whole general register, which the caller adds as a field.
    pub fn describe(&mut self, memory: &UsedMemory) -> Access {
        let [base, index] =
            [memory.base(), memory.index()].map(|it| (it.is_gpr64() || it.is_gpr32()).then_some(it));
        let segment = Some(memory.segment()).filter(|it| matches!(it, Register::FS | Register::GS));
        let [base_word, index_word, segment_word] =
            [base, index, segment].map(|register| register.map_or(ABSENT, |it| self.captured(it)));
        let moved = if memory.base().full_register() == Register::RSP { self.changes.stack_moved } else { 0 };
        Access {
            address: Address {
                base: base_word,
                index: index_word,
                scale: memory.scale() as u8,
                segment: segment_word,
                is_32_bit: memory.address_size() == CodeSize::Code32,
                displacement: memory.displacement().wrapping_add(moved),
                field: None,
            },
            bytes: memory.memory_size().size() as u16,
            site: self.site(),
            depends_on: [base, index].map(|it| it.and_then(Span::of).map_or(ALWAYS_PUBLIC, Span::word)),
            is_plain_move: self.instruction.mnemonic() == Mnemonic::Mov,
        }
    }

    /// Where a run holds a register's value from before the instruction.
    pub fn captured(&mut self, register: Register) -> u16 {
        self.captured_at(register, self.instruction.ip())
    }

    pub fn captured_at(&mut self, register: Register, address: u64) -> u16 {
        let name = match register {
            Register::FS => Captured::FsBase,
            Register::GS => Captured::GsBase,
            _ => Captured::General(register.full_register().number() as u8),
        };
        self.captured_as(name, address)
    }

    /// Where a run holds something that was captured for this instruction, or for one from the address `since` on.
    pub fn fresh_capture(&self, name: Captured, since: u64) -> Option<u16> {
        let offset = |address: u64| address.saturating_sub(self.block.address) as usize;
        let capture = self.block.last_capture(name, offset(self.instruction.ip()))?;
        (usize::from(capture.offset) >= offset(since)).then_some(capture.word)
    }

    pub fn captured_as(&mut self, name: Captured, address: u64) -> u16 {
        let word = self.block.word_of(name, address.wrapping_sub(self.block.address) as usize);
        self.is_supported &= word.is_some();
        word.unwrap_or(ABSENT)
    }
}
