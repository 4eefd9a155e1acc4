//! The secret bits of the instructions that compute on AVX-512's `k` registers.

use iced_x86::RflagsBits;

use super::Source;
use crate::taint::bits::Operation;
use crate::taint::builder::Builder;
use crate::taint::low_bytes;
use crate::taint::registers::{ALWAYS_PUBLIC, Span};
use crate::taint::rules::table::name_of;
use crate::taint::summary::Flow;

impl Builder<'_> {
    /// Their names are `k`, the operation, and a letter for the size.
    pub(super) fn opmask_bits(&mut self) -> Option<()> {
        self.register(0).filter(|register| register.is_k())?;
        let name = name_of(self.instruction.mnemonic());
        let (operation, size) = name.strip_prefix('k').map(|rest| rest.split_at(rest.len() - 1))?;
        let bytes = 1 << "bwdq".find(size)?;
        let (width, last) = (low_bytes(bytes), self.instruction.op_count() - 1);
        let sources = [self.source(last - 1), self.source(last)];
        let [a, b] = sources.map(|source: Source| source.bits);
        let count = self.immediate().unwrap_or(0) as u8 as u32;
        let result = match operation {
            "xor" | "xnor" | "andn" if a == b => ALWAYS_PUBLIC,
            "xor" | "xnor" => self.either(a, b, width),
            "and" | "test" => self.and(sources, [false; 2], width),
            "or" | "ortest" => self.and(sources, [true; 2], width),
            "andn" => self.and(sources, [true, false], width),
            "not" => self.masked(b, width),
            "shiftl" => self.derive(|to| Flow {
                take: width.unbounded_shr(count),
                rotate: count as u8 % 64,
                ..Flow::new(to, a)
            }),
            "shiftr" => {
                let (take, rotate) = (width & width.unbounded_shl(count), (64 - count % 64) as u8 % 64);
                self.derive(|to| Flow { take, rotate, ..Flow::new(to, a) })
            }
            "unpckb" | "unpckw" | "unpckd" => {
                let half = bytes / 2;
                self.arrange(bytes, |index| Span::at([b, a][index / half], half).byte(index % half)).word()
            }
            _ => return None,
        };
        if operation.ends_with("test") {
            let operation = if operation == "test" { Operation::And } else { Operation::Or };
            let is_zero = self.is_zero(operation, sources, result, width);
            self.write_flags(a, b, width);
            self.set_flags(RflagsBits::ZF, [is_zero, ALWAYS_PUBLIC], !0);
        } else {
            self.write(0, Span::at(result, bytes));
        }
        Some(())
    }
}
