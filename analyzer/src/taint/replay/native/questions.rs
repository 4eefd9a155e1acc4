//! The code that asks a replay's questions about values again.

use iced_x86::{Code, Instruction, Register};

use super::emitter::{ADDRESS, RUN, SCRATCH, SECOND_SCRATCH, at};
use super::translate::{Translator, WORD_BYTES};
use crate::taint::bits::{Operation, Question, Test, Value};

const AND: [Code; 2] = [Code::And_rm64_imm32, Code::And_r64_rm64];
const COMPARE: [Code; 2] = [Code::Cmp_rm64_imm32, Code::Cmp_r64_rm64];
const MOVE: [Code; 2] = [Code::Mov_rm64_imm32, Code::Mov_r64_rm64];

impl Translator<'_, '_> {
    /// Goes to the misfit unless the run gives this answer.
    pub fn question(&mut self, question: &Question, answer: u64) -> Option<()> {
        let [first, second] = question.operands;
        self.operand(ADDRESS, first)?;
        if second.1 != 0 || question.operation == Operation::And {
            let code = match question.operation {
                Operation::And => Code::And_r64_rm64,
                Operation::Or => Code::Or_r64_rm64,
                Operation::Xor => Code::Xor_r64_rm64,
                Operation::Add => Code::Add_r64_rm64,
                Operation::Subtract => Code::Sub_r64_rm64,
            };
            self.operand(SCRATCH, second)?;
            self.emitter.emit(Instruction::with2(code, ADDRESS, SCRATCH))?;
        }
        let emitter = &mut *self.emitter;
        match question.test {
            Test::Bits => emitter.with_constant(COMPARE, ADDRESS, answer)?,
            Test::AnyOf(bits) => {
                emitter.with_constant(AND, ADDRESS, bits)?;
                return emitter
                    .jump(if answer == 0 { Code::Jne_rel32_64 } else { Code::Je_rel32_64 }, self.misfit);
            }
            Test::Equals(other) => {
                emitter.with_constant(COMPARE, ADDRESS, other)?;
                return emitter
                    .jump(if answer == 0 { Code::Je_rel32_64 } else { Code::Jne_rel32_64 }, self.misfit);
            }
            Test::Differences { least, range, of } => {
                emitter.add(ADDRESS, least)?;
                emitter.emit(Instruction::with2(Code::Mov_r64_rm64, SCRATCH, ADDRESS))?;
                emitter.add(SCRATCH, range)?;
                emitter.emit(Instruction::with2(Code::Xor_r64_rm64, ADDRESS, SCRATCH))?;
                emitter.with_constant(AND, ADDRESS, of)?;
                emitter.with_constant(COMPARE, ADDRESS, answer)?;
            }
        }
        emitter.jump(Code::Jne_rel32_64, self.misfit)
    }

    /// Loads some bits of a value.
    fn operand(&mut self, to: Register, (value, bits): (Value, u64)) -> Option<()> {
        let place = |word: u16| {
            (usize::from(word) < self.source.words).then(|| at(RUN, (1 + usize::from(word)) * WORD_BYTES))
        };
        let (word, scaled, emitter) = (place(value.word), place(value.scaled), &mut *self.emitter);
        match word {
            _ if bits == 0 || value.is_constant() => {
                return emitter.with_constant(MOVE, to, value.constant & bits);
            }
            Some(word) => emitter.load(to, word)?,
            None => emitter.with_constant(MOVE, to, 0)?,
        }
        if let Some(scaled) = scaled {
            emitter.with_constant(MOVE, SECOND_SCRATCH, value.scale)?;
            emitter.emit(Instruction::with2(Code::Imul_r64_rm64, SECOND_SCRATCH, scaled))?;
            emitter.emit(Instruction::with2(Code::Add_r64_rm64, to, SECOND_SCRATCH))?;
        }
        if value.shift != 0 {
            emitter.emit(Instruction::with2(Code::Shr_rm64_imm8, to, u32::from(value.shift)))?;
        }
        emitter.add(to, value.constant)?;
        if bits == !0 { Some(()) } else { emitter.with_constant(AND, to, bits) }
    }
}
