//! What instructions change: a thread's registers and its process's memory. A journal of old values lets
//! the core undo a wrong path.

use super::Trap;
use super::cpu::{Cpu, word};
use super::memory::{Memory, WRITE};

/// A moment that the state can return to.
#[derive(Clone, Copy, Default)]
pub struct Checkpoint(u64);

/// A range of memory that an instruction touched. A size of zero means none.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Access {
    /// The first byte.
    pub address: u64,
    /// In bytes.
    pub size: u32,
}

impl Access {
    /// `None` for an empty range.
    pub fn if_any(self) -> Option<Self> {
        (self.size != 0).then_some(self)
    }

    /// The address after the last byte.
    pub fn end(self) -> u64 {
        self.address.wrapping_add(self.size.into())
    }

    /// Whether the two share a byte.
    pub fn overlaps(self, other: Self) -> bool {
        self.address < other.end() && other.address < self.end()
    }

    /// Whether every byte of `other` lies in this range.
    pub fn covers(self, other: Self) -> bool {
        self.address <= other.address && other.end() <= self.end()
    }
}

/// `place` is a register's word, or an address with a size of 1 to 8 in its top byte.
#[derive(Clone, Copy)]
struct OldValue {
    place: u64,
    value: u64,
}

impl OldValue {
    fn memory(self) -> Option<(u64, usize)> {
        (self.place >> 56 != 0).then_some((self.place & u64::MAX >> 8, (self.place >> 56) as usize))
    }
}

/// What the instructions in flight have done. It belongs to the core, and is empty when threads change.
#[derive(Default)]
pub struct Journal {
    /// The first load and the store of the last instruction.
    pub load: Access,
    pub store: Access,
    /// Its other loads, if it was a gather or a string comparison.
    pub further_loads: Vec<Access>,
    /// What the next load reads in place of memory. If empty, it reads zeros and has no address.
    pub substitute: Option<Vec<u8>>,
    old_values: Vec<OldValue>,
    released: u64,
}

/// The parts of the machine that an instruction runs on.
pub struct State<'a> {
    pub cpu: &'a mut Cpu,
    pub memory: &'a mut Memory,
    pub journal: &'a mut Journal,
}

impl Journal {
    pub fn checkpoint(&self) -> Checkpoint {
        Checkpoint(self.released + self.old_values.len() as u64)
    }

    /// Makes everything before the checkpoint final.
    pub fn release(&mut self, to: Checkpoint) {
        const WORTH_MOVING: usize = 2048;
        let finished = (to.0 - self.released) as usize;
        if finished >= WORTH_MOVING.max(self.old_values.len() / 2) {
            self.old_values.drain(..finished);
            self.released = to.0;
        }
    }

    pub fn release_all(&mut self) {
        self.released += self.old_values.len() as u64;
        self.old_values.clear();
    }
}

impl State<'_> {
    pub fn roll_back(&mut self, to: Checkpoint) {
        while self.journal.checkpoint().0 > to.0
            && let Some(old) = self.journal.old_values.pop()
        {
            match old.memory() {
                Some((address, size)) => (self.memory.write(address, &old.value.to_le_bytes()[..size]))
                    .expect("mappings change only while the journal is empty"),
                None => self.cpu[old.place as u8] = old.value,
            }
        }
    }

    /// What a range of memory held at a checkpoint.
    pub fn memory_at(&mut self, then: Checkpoint, range: Access) -> Result<Vec<u8>, Trap> {
        let mut bytes = vec![0; range.size as usize];
        self.memory.read(range.address, &mut bytes)?;
        for old in self.journal.old_values[(then.0 - self.journal.released) as usize..].iter().rev() {
            let Some((address, size)) = old.memory() else { continue };
            for (at, &value) in (address..).zip(&old.value.to_le_bytes()[..size]) {
                if let Some(byte) = bytes.get_mut(at.wrapping_sub(range.address) as usize) {
                    *byte = value;
                }
            }
        }
        Ok(bytes)
    }

    #[inline(always)]
    pub(super) fn save_words(&mut self, words: &[u8]) {
        self.journal
            .old_values
            .extend(words.iter().map(|&word| OldValue { place: word.into(), value: self.cpu[word] }));
    }

    /// Reads memory into the operand buffer.
    #[inline]
    pub(super) fn load_operand(&mut self, address: u64, size: usize) -> Result<(), Trap> {
        if let Some([]) = self.journal.substitute.as_deref() {
            self.cpu.bytes_mut(word::OPERAND, size).fill(0);
            return Ok(());
        }
        let page = self.memory.rest_of_page(address, super::memory::READ)?;
        // A copy of fixed size is far quicker, and what lies beyond the operand is never used.
        match page.get(..32) {
            Some(bytes) if size <= 32 => self.cpu.bytes_mut(word::OPERAND, 32).copy_from_slice(bytes),
            _ => self.memory.read(address, self.cpu.bytes_mut(word::OPERAND, size))?,
        }
        let access = Access { address, size: size as u32 };
        if self.journal.load.size == 0 {
            self.journal.load = access;
            if let Some(bytes) = &self.journal.substitute {
                self.cpu.bytes_mut(word::OPERAND, bytes.len()).copy_from_slice(bytes);
            }
        } else {
            self.journal.further_loads.push(access);
        }
        Ok(())
    }

    pub(super) fn load_value(&mut self, address: u64, size: usize) -> Result<u64, Trap> {
        self.load_operand(address, size)?;
        Ok(super::cpu::low_bytes(self.cpu[word::OPERAND], size))
    }

    /// Writes the operand buffer to memory.
    #[inline]
    pub(super) fn store_operand(&mut self, address: u64, size: usize) -> Result<(), Trap> {
        for offset in (0..size).step_by(8) {
            let value = self.cpu[word::OPERAND + (offset / 8) as u8];
            self.store_value(address.wrapping_add(offset as u64), (size - offset).min(8), value)?;
        }
        self.journal.store = Access { address, size: size as u32 };
        Ok(())
    }

    #[inline]
    pub(super) fn store_value(&mut self, address: u64, size: usize, value: u64) -> Result<(), Trap> {
        if let Some(bytes) = self.memory.rest_of_page(address, WRITE)?.first_chunk_mut() {
            let (old, mask) = (u64::from_le_bytes(*bytes), super::cpu::low_bytes(u64::MAX, size));
            *bytes = (old & !mask | value & mask).to_le_bytes();
            self.journal.old_values.push(OldValue { place: address | (size as u64) << 56, value: old });
        } else {
            for (at, &new) in (address..).zip(&value.to_le_bytes()[..size]) {
                let old = std::mem::replace(&mut self.memory.rest_of_page(at, WRITE)?[0], new);
                self.journal.old_values.push(OldValue { place: at | 1 << 56, value: old.into() });
            }
        }
        self.journal.store = Access { address, size: size as u32 };
        Ok(())
    }
}
