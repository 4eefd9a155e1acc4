//! String instructions. A repeated one advances a step at a time, and stays at its own address
//! until it is done, so that each step is one load and one store to the core.

use iced_x86::{Instruction, OpKind, Register};

use super::Trap;
use super::cpu::{low_bytes, word};
use super::memory::PAGE;
use super::state::State;

/// How much `rep movs` and `rep stos` move in a step, as fast-string microcode does.
const CHUNK: u64 = 32;

impl State<'_> {
    pub(super) fn string_step(&mut self, instruction: &Instruction) -> Result<u64, Trap> {
        use OpKind::{MemoryESRDI as Destination, MemorySegRSI as Source, Register as Accumulator};
        let repeats = instruction.has_rep_prefix() || instruction.has_repne_prefix();
        if repeats && self.cpu[word::RCX] == 0 {
            return Ok(instruction.next_ip());
        }
        let segment = match instruction.segment_prefix() {
            Register::FS => word::FS,
            Register::GS => word::GS,
            _ => word::ZERO,
        };
        let (from, to) = (self.cpu[word::RSI].wrapping_add(self.cpu[segment]), self.cpu[word::RDI]);
        let size = instruction.memory_size().size();
        let operands = (instruction.op0_kind(), instruction.op1_kind());
        let reads_source = operands.0 == Source || operands.1 == Source;
        let compares = instruction.rflags_modified() != 0;
        let mut count = 1;
        if repeats && operands.0 == Destination && self.cpu[word::DIRECTION] == 0 {
            let mut room = CHUNK - to % CHUNK;
            if reads_source {
                room = room.min(PAGE - from % PAGE).min(to.wrapping_sub(from));
            }
            count = (room / size as u64).clamp(1, self.cpu[word::RCX]);
        }
        let bytes = count as usize * size;
        let accumulator = low_bytes(self.cpu[word::RAX], size);
        match operands {
            (Destination, Source) => {
                self.load_operand(from, bytes)?;
                self.store_operand(to, bytes)?;
            }
            (Destination, _) => {
                let pattern = accumulator * (u64::MAX / low_bytes(u64::MAX, size));
                (0..4).for_each(|index| self.cpu[word::OPERAND + index] = pattern);
                self.store_operand(to, bytes)?;
            }
            (Accumulator, Source) => {
                let value = self.load_value(from, size)?;
                self.cpu.set(word::RAX, size, value);
            }
            _ => {
                let left = if reads_source { self.load_value(from, size)? } else { accumulator };
                let right = self.load_value(to, size)?;
                self.cpu.set_rflags(comparison_flags(left, right, size) | self.cpu[word::DIRECTION] << 10);
            }
        }
        let step = if self.cpu[word::DIRECTION] == 0 { bytes as i64 } else { -(bytes as i64) };
        for (kind, pointer) in [(Source, word::RSI), (Destination, word::RDI)] {
            if operands.0 == kind || operands.1 == kind {
                self.cpu[pointer] = self.cpu[pointer].wrapping_add_signed(step);
            }
        }
        if repeats {
            self.cpu[word::RCX] -= count;
        }
        let stops = compares && self.cpu.holds(iced_x86::ConditionCode::e) == instruction.has_repne_prefix();
        Ok(if repeats && self.cpu[word::RCX] != 0 && !stops {
            instruction.ip()
        } else {
            instruction.next_ip()
        })
    }
}

fn comparison_flags(left: u64, right: u64, size: usize) -> u64 {
    let difference = low_bytes(left.wrapping_sub(right), size);
    let sign = |value: u64| value >> (8 * size - 1) & 1;
    u64::from(left < right)
        | u64::from((difference as u8).count_ones().is_multiple_of(2)) << 2
        | (left ^ right ^ difference) & 0x10
        | u64::from(difference == 0) << 6
        | sign(difference) << 7
        | sign((left ^ right) & (left ^ difference)) << 11
}
