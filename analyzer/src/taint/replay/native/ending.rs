//! The code that follows a replay's effect: it counts the run, and goes on to the next or stops.

use std::mem::offset_of;

use iced_x86::{Code, Instruction, MemoryOperand, Register};

use super::emitter::{ADDRESS, ENTRIES, Label, RUN, SCRATCH, STATE, STOP, at};
use super::translate::{Translator, WORD_BYTES};
use super::{Entry, MAX_REPLAYS, METERS, Meter, Outcome, ReplayId, State, salt};
use crate::taint::replay::Replay;
use crate::taint::{Exit, NARROW, repeat};

/// An element of an array in the state, at the byte that `ADDRESS` times `scale` says.
fn element(array: usize, scale: usize) -> MemoryOperand {
    MemoryOperand::with_base_index_scale_displ_size(STATE, ADDRESS, scale as u32, array as i64, 1)
}

impl Translator<'_, '_> {
    /// Goes to `leave_uncounted` if the replay has leaks, and no meter under this call stack.
    pub fn count(&mut self, id: ReplayId, replay: &Replay, leave_uncounted: Label) -> Option<()> {
        let emitter = &mut *self.emitter;
        if !replay.leaks.is_empty() {
            let [key, runs] = [offset_of!(Meter, key), offset_of!(Meter, runs)]
                .map(|it| element(offset_of!(State, meters) + it, 1));
            let fingerprint = at(STATE, offset_of!(State, frame.fingerprint));
            emitter.emit(Instruction::with2(Code::Mov_r64_imm64, SCRATCH, salt(id)))?;
            emitter.emit(Instruction::with2(Code::Xor_r64_rm64, SCRATCH, fingerprint))?;
            emitter.emit(Instruction::with2(Code::Mov_r64_rm64, ADDRESS, SCRATCH))?;
            emitter.emit(Instruction::with2(Code::Shr_rm64_imm8, ADDRESS, u64::BITS - METERS.ilog2()))?;
            emitter.emit(Instruction::with2(Code::Shl_rm64_imm8, ADDRESS, size_of::<Meter>().ilog2()))?;
            emitter.emit(Instruction::with2(Code::Cmp_r64_rm64, SCRATCH, key))?;
            emitter.jump(Code::Jne_rel32_64, leave_uncounted)?;
            emitter.emit(Instruction::with1(Code::Inc_rm64, runs))?;
        }
        if replay.used & repeat(NARROW) != 0 {
            emitter.emit(Instruction::with2(
                Code::Mov_rm8_imm8,
                at(STATE, offset_of!(State, news.used_secret)),
                1,
            ))?;
            let room = at(STATE, offset_of!(State, frame.room_for_jumps));
            emitter.emit(Instruction::with2(Code::Mov_rm32_imm32, room, 0))?;
        }
        let runs = offset_of!(State, runs) + Some(id).filter(|&id| id < MAX_REPLAYS)? * WORD_BYTES;
        emitter.emit(Instruction::with1(Code::Inc_rm64, at(STATE, runs)))
    }

    pub fn end(&mut self) -> Option<()> {
        let outcome = match self.source.summary.exit {
            Exit::Other => None,
            Exit::Jump => self.list_jump().map(|()| None)?,
            Exit::Call { slot } => {
                self.tell_word(offset_of!(State, news.slot), slot.base, slot.displacement)?;
                self.tell_constant(offset_of!(State, news.call_site), *self.source.summary.sites.last()?)?;
                self.tell_constant(offset_of!(State, news.caller), self.source.index.into())?;
                Some(Outcome::Called)
            }
            Exit::Return { slot, result } => {
                self.tell_word(offset_of!(State, news.slot), slot.base, slot.displacement)?;
                self.tell_word(offset_of!(State, news.result), result, 0)?;
                Some(Outcome::Returned)
            }
        };
        self.emitter.add(RUN, self.run_bytes() as u64)?;
        match outcome {
            Some(outcome) => self.emitter.stop(outcome),
            None => self.enter_next_block(),
        }
    }

    fn list_jump(&mut self) -> Option<()> {
        let [count, room] = [offset_of!(State, news.jump_count), offset_of!(State, frame.room_for_jumps)]
            .map(|it| at(STATE, it));
        let (emitter, next) = (&mut *self.emitter, element(offset_of!(State, news.jumps), size_of::<u32>()));
        emitter.emit(Instruction::with2(Code::Mov_r32_rm32, Register::EAX, count))?;
        emitter.emit(Instruction::with2(Code::Mov_rm32_imm32, next, self.source.index))?;
        // The carry says that there was room.
        emitter.emit(Instruction::with2(Code::Cmp_r32_rm32, Register::EAX, room))?;
        emitter.emit(Instruction::with2(Code::Adc_rm32_imm8, count, 0))
    }

    fn tell_word(&mut self, field: usize, word: u16, plus: u64) -> Option<()> {
        let word = Some(usize::from(word)).filter(|&word| word < self.source.words)?;
        self.emitter.load(ADDRESS, at(RUN, (1 + word) * WORD_BYTES))?;
        self.emitter.add(ADDRESS, plus)?;
        self.emitter.emit(Instruction::with2(Code::Mov_rm64_r64, at(STATE, field), ADDRESS))
    }

    fn tell_constant(&mut self, field: usize, value: u64) -> Option<()> {
        self.emitter.emit(Instruction::with2(Code::Mov_r64_imm64, ADDRESS, value))?;
        self.emitter.emit(Instruction::with2(Code::Mov_rm64_r64, at(STATE, field), ADDRESS))
    }

    fn enter_next_block(&mut self) -> Option<()> {
        let entry = MemoryOperand::with_base_index_scale(ENTRIES, ADDRESS, size_of::<Entry>() as u32);
        let emitter = &mut *self.emitter;
        emitter.load(ADDRESS, at(RUN, 0))?;
        emitter.emit(Instruction::with2(
            Code::Cmp_r64_rm64,
            ADDRESS,
            at(STATE, offset_of!(State, entry_count)),
        ))?;
        emitter.jump(Code::Jae_rel32_64, STOP)?;
        emitter.emit(Instruction::with2(Code::Mov_r32_rm32, Register::EAX, entry))?;
        emitter.emit(Instruction::with2(Code::Add_r64_rm64, ADDRESS, at(STATE, offset_of!(State, code))))?;
        emitter.emit(Instruction::with1(Code::Jmp_rm64, ADDRESS))
    }
}
