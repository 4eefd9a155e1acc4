//! How a memory operand's address follows from the registers that a run captured.

/// Where a run holds a register. Past the end of every run, so that it reads as zero.
pub const ABSENT: u16 = u16::MAX;

#[inline(always)]
pub fn captured(words: &[u64], word: u16) -> u64 {
    if (word as usize) < words.len() { words[word as usize] } else { 0 }
}

#[derive(Clone, Copy, Debug)]
pub struct Address {
    pub base: u16,
    pub index: u16,
    pub scale: u8,
    pub segment: u16,
    pub is_32_bit: bool,
    pub displacement: u64,
    pub field: Option<Field>,
}

/// A term made from part of a register: a gather's element, `xlat`'s byte, or a bit offset.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    pub word: u16,
    pub low_bit: u8,
    pub bits: u8,
    pub is_signed: bool,
    pub scale: u8,
}

impl Address {
    #[inline(always)]
    pub fn resolve(&self, words: &[u64]) -> u64 {
        let mut offset = captured(words, self.base)
            .wrapping_add(captured(words, self.index).wrapping_mul(self.scale as u64))
            .wrapping_add(self.displacement);
        if let Some(field) = self.field {
            offset = offset.wrapping_add(field.value(words));
        }
        if self.is_32_bit {
            offset &= 0xffff_ffff;
        }
        offset.wrapping_add(captured(words, self.segment))
    }
}

impl Field {
    fn value(self, words: &[u64]) -> u64 {
        let at_top = captured(words, self.word) << (64 - self.low_bit - self.bits);
        let down = 64 - self.bits;
        let value = if self.is_signed { (at_top as i64 >> down) as u64 } else { at_top >> down };
        value.wrapping_mul(self.scale.into())
    }
}
