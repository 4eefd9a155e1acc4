//! Saves and restores floating-point and vector state, for the `xsave` family and signal frames.

use super::Trap;
use super::cpu::word;
use super::cpuid::XSAVE_COMPONENTS;
use super::state::State;

const X87: u64 = 1;
const SSE: u64 = 2;
const AVX: u64 = 4;
const MXCSR_AT: u64 = 24;
const X87_REGISTERS_AT: u64 = 32;
const HEADER_AT: u64 = 512;
/// Each component of the vector registers: its offset, and its first word in a register. With
/// these three components, the standard and the compacted layouts are the same.
const HALVES: [(u64, u64, u8); 2] = [(SSE, 160, 0), (AVX, 576, 2)];

#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    Legacy,
    Standard,
    Compacted,
}

impl Layout {
    fn components(self, area: u64, requested: u64) -> Result<u64, Trap> {
        let (alignment, components) = match self {
            Self::Legacy => (16, X87 | SSE),
            _ => (64, requested & XSAVE_COMPONENTS),
        };
        if area.is_multiple_of(alignment) && area >> 63 == 0 { Ok(components) } else { Err(Trap::General) }
    }
}

impl State<'_> {
    pub(super) fn save_vectors(&mut self, area: u64, requested: u64, layout: Layout) -> Result<(), Trap> {
        let components = layout.components(area, requested)?;
        if components & X87 != 0 {
            self.memory.write(area, self.cpu.bytes(word::X87, 24))?;
            self.memory.write(area + X87_REGISTERS_AT, self.cpu.bytes(word::X87 + 4, 128))?;
        }
        if components & (SSE | AVX) != 0 {
            self.memory.write_words(area + MXCSR_AT, &[self.cpu[word::MXCSR] & 0xffff | 0xffff << 32])?;
        }
        for (_, offset, half) in HALVES.into_iter().filter(|it| components & it.0 != 0) {
            for index in 0..16 {
                let bytes = self.cpu.bytes(word::VECTORS + 4 * index + half, 16);
                self.memory.write(area + offset + 16 * u64::from(index), bytes)?;
            }
        }
        match layout {
            Layout::Legacy => Ok(()),
            Layout::Standard => {
                let [present] = self.memory.read_words(area + HEADER_AT)?;
                self.memory.write_words(area + HEADER_AT, &[present | components])
            }
            Layout::Compacted => {
                self.memory.write_words(area + HEADER_AT, &[components, components | 1 << 63])
            }
        }
    }

    pub(super) fn restore_vectors(&mut self, area: u64, requested: u64, layout: Layout) -> Result<(), Trap> {
        let components = layout.components(area, requested)?;
        let [present] =
            if layout == Layout::Legacy { [components] } else { self.memory.read_words(area + HEADER_AT)? };
        if components & (SSE | AVX) != 0 {
            let [mxcsr] = self.memory.read_words(area + MXCSR_AT)?;
            self.set_mxcsr(mxcsr & 0xffff_ffff)?;
        }
        if components & present & X87 != 0 {
            /// The status bits of an exception that the next instruction would raise, on the host.
            const PENDING: u64 = 0x8080 << 16;
            let [control] = self.memory.read_words(area)?;
            self.cpu[word::X87] = control & !PENDING;
            self.memory.read(area + X87_REGISTERS_AT, self.cpu.bytes_mut(word::X87 + 4, 128))?;
        } else if components & X87 != 0 {
            self.cpu.reset_x87();
        }
        for (component, offset, half) in HALVES.into_iter().filter(|it| components & it.0 != 0) {
            for index in 0..16 {
                let bytes = self.cpu.bytes_mut(word::VECTORS + 4 * index + half, 16);
                match present & component {
                    0 => bytes.fill(0),
                    _ => self.memory.read(area + offset + 16 * u64::from(index), bytes)?,
                }
            }
        }
        Ok(())
    }
}
