//! Carries out the instructions that may run on a wrong path. Every change goes to the journal.

use iced_x86::{Code, Instruction, Mnemonic as M, OpKind};

use super::Trap;
use super::cpu::{DEFAULT_MXCSR, low_bytes, sign_extend, word, word_of};
use super::decode::{Decoded, Operation};
use super::state::{Access, State};
use super::thunk::Thunk;

const X87_EXCEPTION_MASKS: u64 = 0x3f;

impl State<'_> {
    /// Returns the address of the next instruction. After a trap, nothing has changed.
    #[inline(always)]
    pub(super) fn execute(&mut self, decoded: &Decoded) -> Result<u64, Trap> {
        let before = self.journal.checkpoint();
        (self.journal.load, self.journal.store) = Default::default();
        self.journal.further_loads.clear();
        self.save_words(&decoded.written);
        let outcome = match decoded.operation {
            Operation::Compute(thunk) if !(decoded.loads || decoded.stores) => {
                // SAFETY: the decoder that owns the thunk also owns `decoded`, and this kind cannot fault.
                unsafe { thunk.run(self.cpu) };
                return Ok(decoded.instruction.next_ip());
            }
            Operation::Compute(thunk) => {
                self.compute(decoded, thunk, decoded.address.resolve(self.cpu), |_| Ok(()))
            }
            _ => self.execute_special(decoded),
        };
        outcome.inspect_err(|_| self.roll_back(before))
    }

    /// `check` sees the loaded operand, and must refuse whatever would fault on the host.
    #[inline(always)]
    fn compute(
        &mut self,
        decoded: &Decoded,
        thunk: Thunk,
        address: u64,
        check: impl FnOnce(&Self) -> Result<(), Trap>,
    ) -> Result<u64, Trap> {
        if address as u8 & decoded.misalignment != 0 {
            return Err(Trap::General);
        }
        if decoded.loads {
            self.load_operand(address, decoded.size.into())?;
        }
        check(self)?;
        // SAFETY: the decoder that owns the thunk also owns `decoded`. It gives the instructions
        // that can fault or reach further operations of their own, which are dealt with below.
        unsafe { thunk.run(self.cpu) };
        if decoded.stores {
            self.store_operand(address, decoded.size.into())?;
        }
        Ok(decoded.instruction.next_ip())
    }

    #[inline(never)]
    fn execute_special(&mut self, decoded: &Decoded) -> Result<u64, Trap> {
        let instruction = &decoded.instruction;
        let address = decoded.address.resolve(self.cpu);
        let branch = |taken| Ok(if taken { instruction.near_branch64() } else { instruction.next_ip() });
        match decoded.operation {
            Operation::Compute(thunk) => return self.compute(decoded, thunk, address, |_| Ok(())),
            Operation::Divide(thunk) => {
                return self.compute(decoded, thunk, address, |state| state.check_division(decoded));
            }
            Operation::BitString(thunk) => return self.bit_string(decoded, thunk, address),
            Operation::X87(thunk) if !self.cpu[word::X87] & X87_EXCEPTION_MASKS == 0 => {
                return self.compute(decoded, thunk, address, |_| Ok(()));
            }
            Operation::X87(_) => return Err(Trap::FloatExceptions),
            Operation::Nop => {}
            Operation::Prefetch if !self.memory.allows(address..address.saturating_add(1), 1) => {}
            Operation::Prefetch | Operation::Flush => self.load_operand(address, 1)?,
            Operation::Lea => self.set_first_operand(instruction, address),
            Operation::Push => {
                let value = self.first_operand(instruction, address)?;
                self.push(value)?;
            }
            Operation::Pop if decoded.stores => {
                let value = self.pop()?;
                self.store_value(decoded.address.resolve(self.cpu), 8, value)?;
            }
            Operation::Pop => {
                let value = self.pop()?;
                self.set_first_operand(instruction, value);
            }
            Operation::PushFlags => self.push(self.cpu.rflags())?,
            Operation::PopFlags => {
                let rflags = self.pop()?;
                self.cpu.set_rflags(rflags);
            }
            Operation::Leave => {
                self.cpu[word::RSP] = self.cpu[word::RBP];
                self.cpu[word::RBP] = self.pop()?;
            }
            Operation::Jump => return self.first_operand(instruction, address),
            Operation::ConditionalJump => return branch(self.cpu.holds(instruction.condition_code())),
            Operation::CountedJump => return branch(self.count(instruction)),
            Operation::Call => {
                let target = self.first_operand(instruction, address)?;
                return self.push(instruction.next_ip()).map(|()| target);
            }
            Operation::Return => {
                let target = self.load_value(self.cpu[word::RSP], 8)?;
                self.cpu[word::RSP] += instruction.stack_pointer_increment() as u64;
                return Ok(target);
            }
            Operation::String => return self.string_step(instruction),
            Operation::Gather => self.gather(decoded)?,
            Operation::MaskedMove => self.masked_move(decoded, address)?,
            Operation::ZeroVectors => {
                let kept = if instruction.mnemonic() == M::Vzeroall { 0 } else { 16 };
                self.cpu.bytes_mut(word::VECTORS, 512).chunks_mut(32).for_each(|it| it[kept..].fill(0));
            }
            Operation::SetDirection => self.cpu[word::DIRECTION] = (instruction.mnemonic() == M::Std).into(),
            Operation::ReadBase => {
                let base = if instruction.mnemonic() == M::Rdfsbase { word::FS } else { word::GS };
                self.set_first_operand(instruction, self.cpu[base]);
            }
            Operation::LoadMxcsr => {
                let value = self.load_value(address, 4)?;
                self.set_mxcsr(value)?;
            }
            Operation::StoreMxcsr => self.store_value(address, 4, self.cpu[word::MXCSR])?,
            Operation::System => return Err(Trap::System),
            Operation::Illegal => return Err(Trap::Illegal),
            Operation::Privileged => return Err(Trap::General),
            Operation::Unsupported => return Err(Trap::Unsupported),
        }
        Ok(instruction.next_ip())
    }

    pub(super) fn set_mxcsr(&mut self, value: u64) -> Result<(), Trap> {
        if value >> 16 != 0 {
            return Err(Trap::General);
        } else if !value & DEFAULT_MXCSR != 0 {
            return Err(Trap::FloatExceptions);
        }
        self.cpu[word::MXCSR] = value;
        Ok(())
    }

    fn first_operand(&mut self, instruction: &Instruction, address: u64) -> Result<u64, Trap> {
        match instruction.op0_kind() {
            OpKind::Register => Ok(self.cpu[word_of(instruction.op0_register())]),
            OpKind::Memory => self.load_value(address, 8),
            OpKind::NearBranch64 => Ok(instruction.near_branch64()),
            _ => instruction.try_immediate(0).map_err(|_| Trap::Unsupported),
        }
    }

    pub(super) fn set_first_operand(&mut self, instruction: &Instruction, value: u64) {
        let register = instruction.op0_register();
        self.cpu.set(word_of(register), register.size(), value);
    }

    fn push(&mut self, value: u64) -> Result<(), Trap> {
        self.cpu[word::RSP] = self.cpu[word::RSP].wrapping_sub(8);
        self.store_value(self.cpu[word::RSP], 8, value)
    }

    fn pop(&mut self) -> Result<u64, Trap> {
        let value = self.load_value(self.cpu[word::RSP], 8)?;
        self.cpu[word::RSP] += 8;
        Ok(value)
    }

    /// Whether a `loop` or `jrcxz` is taken.
    fn count(&mut self, instruction: &Instruction) -> bool {
        let narrow = matches!(
            instruction.code(),
            Code::Jecxz_rel8_64 | Code::Loop_rel8_64_ECX | Code::Loope_rel8_64_ECX | Code::Loopne_rel8_64_ECX
        );
        let size = if narrow { 4 } else { 8 };
        if instruction.is_jcx_short() {
            return low_bytes(self.cpu[word::RCX], size) == 0;
        }
        self.cpu.set(word::RCX, size, self.cpu[word::RCX].wrapping_sub(1));
        self.cpu[word::RCX] != 0 && self.cpu.holds(instruction.condition_code())
    }

    fn check_division(&self, decoded: &Decoded) -> Result<(), Trap> {
        let register = decoded.instruction.op0_register();
        let (size, divisor) = match decoded.loads {
            true => (decoded.size.into(), low_bytes(self.cpu[word::OPERAND], decoded.size.into())),
            false => (register.size(), self.cpu.get(register)),
        };
        let high = low_bytes(if size == 1 { self.cpu[word::RAX] >> 8 } else { self.cpu[word::RDX] }, size);
        let fits = if decoded.instruction.mnemonic() == M::Div {
            high < divisor
        } else {
            let low = low_bytes(self.cpu[word::RAX], size);
            let dividend = i128::from(sign_extend(high, size)) << (8 * size) | i128::from(low);
            let quotient = dividend.checked_div(sign_extend(divisor, size).into());
            quotient.is_some_and(|it| it == sign_extend(it as u64, size).into())
        };
        if fits { Ok(()) } else { Err(Trap::Divide) }
    }

    /// `bt [m], r` picks any word by its bit number, so the host is given a number within the word.
    fn bit_string(&mut self, decoded: &Decoded, thunk: Thunk, address: u64) -> Result<u64, Trap> {
        let (word, size) = (word_of(decoded.instruction.op1_register()), i64::from(decoded.size));
        let whole = self.cpu[word];
        let bit = sign_extend(whole, decoded.size.into());
        self.cpu[word] = bit.rem_euclid(8 * size) as u64;
        let address = address.wrapping_add_signed(bit.div_euclid(8 * size) * size);
        let outcome = self.compute(decoded, thunk, address, |_| Ok(()));
        self.cpu[word] = whole;
        outcome
    }

    fn element(&self, vector: u8, index: usize, size: usize) -> u64 {
        low_bytes(self.cpu[vector + (index * size / 8) as u8] >> (index * size % 8 * 8), size)
    }

    /// Loads the elements that the mask selects over `result`, which becomes the first operand.
    fn load_selected(
        &mut self,
        instruction: &Instruction,
        mut result: [u8; 32],
        (mask, count, size): (u8, usize, usize),
        address_of: impl Fn(&Self, usize) -> u64,
    ) -> Result<(), Trap> {
        for index in 0..count {
            if sign_extend(self.element(mask, index, size), size) < 0 {
                let value = self.load_value(address_of(self, index), size)?;
                result[index * size..][..size].copy_from_slice(&value.to_le_bytes()[..size]);
            }
        }
        result[count * size..].fill(0);
        self.cpu.bytes_mut(word_of(instruction.op0_register()), 32).copy_from_slice(&result);
        Ok(())
    }

    fn gather(&mut self, decoded: &Decoded) -> Result<(), Trap> {
        let instruction = &decoded.instruction;
        let (to, indexes) = (instruction.op0_register(), instruction.memory_index());
        let (size, index_size) = (usize::from(decoded.size), if instruction.is_vsib64() { 8 } else { 4 });
        let count = (to.size() / size).min(indexes.size() / index_size);
        let mask = word_of(instruction.op2_register());
        let old = bytemuck::pod_read_unaligned(self.cpu.bytes(word_of(to), 32));
        self.load_selected(instruction, old, (mask, count, size), |state, element| {
            let index = sign_extend(state.element(word_of(indexes), element, index_size), index_size);
            decoded.address.resolve_with_index(state.cpu, index as u64)
        })?;
        self.cpu.bytes_mut(mask, 32).fill(0);
        Ok(())
    }

    fn masked_move(&mut self, decoded: &Decoded, address: u64) -> Result<(), Trap> {
        let instruction = &decoded.instruction;
        let size = if matches!(instruction.mnemonic(), M::Vmaskmovps | M::Vpmaskmovd) { 4 } else { 8 };
        let (mask, count) = (word_of(instruction.op1_register()), usize::from(decoded.size) / size);
        let address_of = |index: usize| address.wrapping_add((index * size) as u64);
        if !decoded.stores {
            return self.load_selected(instruction, [0; 32], (mask, count, size), |_, it| address_of(it));
        }
        for index in 0..count {
            if sign_extend(self.element(mask, index, size), size) < 0 {
                let value = self.element(word_of(instruction.op2_register()), index, size);
                self.store_value(address_of(index), size, value)?;
                self.journal.store = Access { address, size: decoded.size.into() };
            }
        }
        Ok(())
    }
}
