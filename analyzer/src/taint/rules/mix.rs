//! The rule for any instruction: each output depends on every input that iced-x86 lists.

use iced_x86::{CpuidFeature, FlowControl, Mnemonic, OpAccess, OpKind, Register};
use tacit_profile::Kind;

use super::table;
use crate::taint::builder::{Builder, reads, writes};
use crate::taint::registers::{ALWAYS_PUBLIC, MXCSR, OTHER, RSP, Span, Word, X87};
use crate::taint::summary::{Flow, Op};

/// The word that holds all or part of a register's taint together with that of others.
fn shared_word(register: Register) -> Option<Word> {
    if register.is_st() || register.is_mm() {
        Some(X87)
    } else if register.is_segment_register() {
        None
    } else {
        Span::of(register).is_none().then_some(OTHER)
    }
}

impl Builder<'_> {
    /// Returns the word that holds the union of the inputs.
    pub(super) fn mix(&mut self) -> Word {
        let unmasked = std::mem::replace(&mut self.info, self.info_under_mask);
        let inputs = self.accumulator();
        for memory in self.info.used_memory().iter().filter(|memory| reads(memory.access())) {
            // A prefetch of many addresses, which no processor has any more.
            self.is_supported &= memory.vsib_size() == 0;
            let (access, loaded) = (self.access(memory), self.temporary(8));
            self.emit(Op::LoadUnion { to: loaded.word(), access });
            self.absorb(inputs, loaded);
        }
        if table::row(self.instruction.mnemonic()).has_variable_latency {
            self.latency(inputs);
        }
        self.absorb_other_inputs(inputs);
        for memory in self.info.used_memory().iter().filter(|memory| writes(memory.access())) {
            self.is_supported &= memory.vsib_size() == 0;
            let is_certain = matches!(memory.access(), OpAccess::Write | OpAccess::ReadWrite)
                && self.instruction.mnemonic() != Mnemonic::Maskmovq;
            let access = self.access(memory);
            self.emit(Op::StoreUnion { from: inputs, access, is_certain });
        }
        if self.instruction.flow_control() == FlowControl::ConditionalBranch {
            self.emit(Op::Branch { on: inputs, site: self.site() });
        }
        self.write_other_outputs(inputs);
        self.info = unmasked;
        inputs
    }

    /// `loaded` holds the taint of the memory operand, if there is one.
    fn latency(&mut self, loaded: Word) {
        use Mnemonic::{Divsd, Divss, Sqrtsd, Sqrtss, Vdivsd, Vdivss, Vsqrtsd, Vsqrtss};
        let on = self.accumulator();
        self.absorb(on, Span::at(loaded, 8));
        // Scalar forms only pass the rest of their registers on, and that is often stale.
        let scalar_operands = match self.instruction.mnemonic() {
            Divss | Divsd | Vdivss | Vdivsd => 2,
            Sqrtss | Sqrtsd | Vsqrtss | Vsqrtsd => 1,
            _ => 0,
        };
        for operand in (0..self.instruction.op_count()).rev().take(scalar_operands) {
            if let Some(span) = self.register(operand).and_then(Span::of) {
                self.absorb(on, span.part(0, self.instruction.memory_size().size()));
            }
        }
        if scalar_operands == 0 {
            self.absorb_other_inputs(on);
        }
        self.emit(Op::Leak { kind: Kind::Latency, on, site: self.site() });
    }

    pub(super) fn float(&mut self) {
        let inputs = self.mix();
        self.absorb(MXCSR, Span::at(inputs, 8));
    }

    fn uses_x87(&self) -> bool {
        use CpuidFeature::{FPU, FPU287, FPU387};
        self.instruction.cpuid_features().iter().any(|feature| matches!(feature, FPU | FPU287 | FPU387))
    }

    fn absorb_other_inputs(&mut self, inputs: Word) {
        let used = self.info.used_registers().iter();
        let mut registers: Vec<Register> =
            used.filter(|it| reads(it.access())).map(|it| it.register()).collect();
        // An address reaches the outputs only as far as the rule for loads says.
        if (0..self.instruction.op_count()).any(|operand| self.instruction.op_kind(operand) == OpKind::Memory)
        {
            for part in [self.instruction.memory_base(), self.instruction.memory_index()] {
                if let Some(position) = registers.iter().position(|&register| register == part) {
                    registers.swap_remove(position);
                }
            }
        }
        // iced-x86 lists this destination as only written.
        registers.extend(self.register(0).filter(|_| self.instruction.mnemonic() == Mnemonic::Insertq));
        for register in registers {
            let shared = shared_word(register).map(|word| Span::at(word, 8));
            Span::of(register).into_iter().chain(shared).for_each(|span| self.absorb(inputs, span));
        }
        if self.uses_x87() {
            self.absorb(inputs, Span::at(X87, 8));
        }
        self.absorb_flags_read(inputs);
    }

    fn write_other_outputs(&mut self, inputs: Word) {
        // These leave their destination alone when the source is zero.
        let may_keep = matches!(self.instruction.mnemonic(), Mnemonic::Bsf | Mnemonic::Bsr);
        for used in self.info.used_registers().iter().filter(|used| writes(used.access())) {
            let register = self.as_named(used.register());
            if let Some(word) = shared_word(register) {
                self.absorb(word, Span::at(inputs, 8));
            }
            let Some(span) = Span::of(register).filter(|span| span.word() != RSP) else { continue };
            let is_certain = matches!(used.access(), OpAccess::Write | OpAccess::ReadWrite) && !may_keep;
            for (to, replaced) in self.replaced_by_write(register, span).words() {
                let computed = span.words().find(|&(word, _)| word == to).map_or(0, |(_, mask)| mask);
                let (put, keep) = if is_certain { (computed, !replaced) } else { (replaced, !0) };
                self.flow(Flow { put, keep, ..Flow::new(to, inputs) });
            }
        }
        if self.uses_x87() {
            self.absorb(X87, Span::at(inputs, 8));
        }
        self.write_flags(inputs, ALWAYS_PUBLIC, !0);
    }

    /// iced-x86 lists the whole register where a write zeroes the rest of it; the operand is more exact.
    fn as_named(&self, written: Register) -> Register {
        let operands =
            (0..self.instruction.op_count()).filter(|&operand| writes(self.info.op_access(operand)));
        let zeroes_the_rest = |it: &Register| it.is_gpr32() || it.is_vector_register();
        operands
            .filter_map(|operand| self.register(operand).filter(zeroes_the_rest))
            .find(|named| named.full_register() == written)
            .unwrap_or(written)
    }
}
