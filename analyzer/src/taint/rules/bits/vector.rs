//! The secret bits of vector instructions.

use iced_x86::{Register, RflagsBits};

use super::{Source, UNUSED};
use crate::taint::bits::{How, Operand, Value};
use crate::taint::builder::Builder;
use crate::taint::low_bytes;
use crate::taint::registers::{ALWAYS_PUBLIC, Span, Word};
use crate::taint::rules::table::{self, Rule, Shift, name_of};
use crate::taint::summary::{Flow, Spread};

/// A word with `lane` in each of its elements.
fn in_each(element: usize, lane: u64) -> u64 {
    (0..8).step_by(element).fold(0, |all, byte| all | lane << (8 * byte))
}

impl Builder<'_> {
    /// The numbers of the last operands but any immediate.
    fn last_operands<const N: usize>(&self) -> [u32; N] {
        let end = self.instruction.op_count() - u32::from(self.immediate().is_some());
        std::array::from_fn(|index| end - (N - index) as u32)
    }

    /// Whether runs hold the values of these operands.
    fn knows(&self, operands: &[u32]) -> Option<()> {
        let words = |&operand: &u32| (0..self.size(0).div_ceil(8)).map(move |word| (operand, word));
        operands
            .iter()
            .flat_map(words)
            .all(|(operand, word)| self.value_of(operand, word).is_some())
            .then_some(())
    }

    /// A result whose every word follows from the same word of the last operands.
    fn word_by_word<const N: usize>(
        &mut self,
        mut word_of: impl FnMut(&mut Self, [Source; N]) -> Word,
    ) -> Span {
        let operands = self.last_operands::<N>();
        let (values, result) = (operands.map(|operand| self.read(operand)), self.temporary(self.size(0)));
        for (index, (to, _)) in result.words().enumerate() {
            let sources = std::array::from_fn(|it| Source {
                bits: values[it].nth_word(index),
                value: self.value_of(operands[it], index),
            });
            let word = word_of(self, sources);
            self.flow(Flow::new(to, word));
        }
        result
    }

    pub(super) fn vector_logic_bits(&mut self) -> Option<()> {
        let name = name_of(self.instruction.mnemonic());
        let result = if let Some(table) = self.immediate().map(|it| it as u8) {
            let is_known = self.knows(&[0, 1, 2]).is_some();
            self.word_by_word(|this, sources: [Source; 3]| match sources.map(Source::known) {
                [Some(a), Some(b), Some(c)] if is_known => this.refine(How::Logic { table }, [a, b, c], !0),
                _ => {
                    let two = this.either(sources[0].bits, sources[1].bits, !0);
                    this.either(two, sources[2].bits, !0)
                }
            })
        } else if name.contains("xor") || self.cancels() {
            return None;
        } else {
            let negates = [name.contains("andn") || name.contains("or"), name.contains("or")];
            self.word_by_word(|this, sources| this.and(sources, negates, !0))
        };
        self.write(0, result);
        Some(())
    }

    pub(super) fn lane_shift_bits(&mut self, element: usize, shift: Shift) -> Option<()> {
        let (bits, lane) = (8 * element as u32, low_bytes(element));
        let Some(count) = self.immediate().map(|count| u32::from(count as u8)) else {
            let is_left = matches!(shift, Shift::Left | Shift::Right).then_some(shift == Shift::Left)?;
            let counts = self.source(self.instruction.op_count() - 1).known()?;
            let counts = Operand {
                bits: self.derive(|to| Flow { spread: Spread::All, ..Flow::new(to, counts.bits) }),
                ..counts
            };
            let result = self.shifted_by_lanes(element, is_left, Some(counts));
            self.write(0, result);
            return Some(());
        };
        // Each part is the bits that move, and how far to the left.
        let left = |count: u32| (lane.unbounded_shr(count), count % 64);
        let right = |count: u32| (lane & lane.unbounded_shl(count), (64 - count % 64) % 64);
        let parts = match shift {
            Shift::Left => vec![left(count)],
            Shift::Right | Shift::RightSigned => vec![right(count)],
            Shift::RotateLeft => vec![left(count % bits), right(bits - count % bits)],
            Shift::RotateRight | Shift::Other => vec![right(count % bits), left(bits - count % bits)],
        };
        let result = self.word_by_word(|this, [Source { bits: from, .. }]| {
            let to = this.masked(ALWAYS_PUBLIC, 0);
            for &(take, rotate) in &parts {
                this.flow(Flow {
                    take: in_each(element, take),
                    rotate: rotate as u8,
                    keep: !0,
                    ..Flow::new(to, from)
                });
            }
            if shift == Shift::RightSigned {
                let [take, put] =
                    [1 << (bits - 1), lane & !lane.unbounded_shr(count)].map(|it| in_each(element, it));
                this.flow(Flow {
                    take,
                    spread: Spread::Lanes(element as u8),
                    put,
                    keep: !0,
                    ..Flow::new(to, from)
                });
            }
            to
        });
        self.write(0, result);
        Some(())
    }

    pub(super) fn vector_bits(&mut self) -> Option<()> {
        let name = name_of(self.instruction.mnemonic());
        let size = |letter: u8| "bwdq".find(char::from(letter)).map(|position| 1usize << position);
        let result = match (table::row(self.instruction.mnemonic()).rule, name.trim_start_matches('v')) {
            (Rule::Permute(element), _) => self.permuted(element, &name)?,
            (_, "pshufb") => self.permuted(1, &name)?,
            (_, "pminub") => {
                self.knows(&self.last_operands::<2>())?;
                self.word_by_word(|this, sources: [Source; 2]| {
                    let [a, b] = sources.map(|source| source.known().unwrap_or(UNUSED));
                    this.refine(How::Minimum, [a, b, UNUSED], !0)
                })
            }
            (_, "packsswb" | "packuswb") => self.packed(1),
            (_, "packssdw" | "packusdw") => self.packed(2),
            (_, "psllvd" | "psllvq" | "psrlvd" | "psrlvq") => {
                self.knows(&[2])?;
                self.shifted_by_lanes(size(name.as_bytes()[6])?, name.contains("sll"), None)
            }
            (_, "ptest") => return self.vector_test_bits(),
            (_, "pcmpistri") => return self.string_search_bits(),
            (_, rest) => match rest.strip_prefix("pmovsx")?.as_bytes() {
                &[from, to] if self.opmask().is_none() => self.sign_extended_lanes(size(from)?, size(to)?),
                _ => return None,
            },
        };
        self.write(0, result);
        Some(())
    }

    fn permuted(&mut self, element: usize, name: &str) -> Option<Span> {
        let (len, is_by_lane, [first, second]) =
            (self.size(0), name.ends_with("pshufb"), self.last_operands());
        let (control, tables) = match name.get(..7) {
            _ if is_by_lane => (second, vec![first]),
            Some("vpermi2") => (0, vec![first, second]),
            Some("vpermt2") => (first, vec![0, second]),
            _ => (first, vec![second]),
        };
        self.knows(&[control])?;
        let (tables, indices) =
            (Vec::from_iter(tables.into_iter().map(|operand| self.read(operand))), self.read(control));
        let table = self.arrange(len * tables.len(), |index| tables[index / len].byte(index % len));
        let (result, entries) = (self.temporary(len), if is_by_lane { 16 } else { table.len / element });
        for (index, (to, _)) in result.words().enumerate() {
            let how = How::Permute { element: element as u8, entries: entries as u8, can_zero: is_by_lane };
            let control = Operand { bits: indices.nth_word(index), value: self.value_of(control, index)? };
            let start = table.nth_word(if is_by_lane { index & !1 } else { 0 });
            self.refine_into(to, how, [Operand::unread(start), UNUSED, control], !0);
        }
        Some(result)
    }

    /// Each 16 bytes take the elements of both operands, saturated to this size.
    fn packed(&mut self, element: usize) -> Span {
        let sources = self.last_operands::<2>().map(|operand| self.read(operand));
        let result = self.arrange(self.size(0), |index| {
            let first = index / 16 * 16 + index % 8 * 2;
            [first, first + 1].into_iter().filter_map(move |byte| sources[index % 16 / 8].byte(byte))
        });
        result.words().for_each(|(word, _)| {
            self.flow(Flow { spread: Spread::Lanes(element as u8), ..Flow::new(word, word) })
        });
        result
    }

    /// Each element has its own count, unless there is a `common` one.
    fn shifted_by_lanes(&mut self, element: usize, is_left: bool, common: Option<Operand>) -> Span {
        let lane = low_bytes(element);
        self.word_by_word(|this, [value, counts]: [Source; 2]| {
            let (to, known) = (this.masked(ALWAYS_PUBLIC, 0), counts.known().unwrap_or(UNUSED));
            for low_bit in (0..64).step_by(8 * element) {
                let down = |from: Word, spread| {
                    move |to| Flow {
                        take: lane << low_bit,
                        spread,
                        rotate: (64 - low_bit) % 64,
                        ..Flow::new(to, from)
                    }
                };
                let bits = this.derive(down(value.bits, Spread::None));
                // A larger count gives zero, for which the bits of its lowest byte are more than enough.
                let count = common.unwrap_or_else(|| Operand {
                    bits: this.derive(down(known.bits, Spread::All)),
                    value: Value { shift: low_bit, ..known.value },
                });
                let shifted = this.refine(
                    How::Shift { is_left, count_bits: 0xff, wraps: false },
                    [Operand::unread(bits), UNUSED, count],
                    lane,
                );
                this.flow(Flow { rotate: low_bit, keep: !0, ..Flow::new(to, shifted) });
            }
            to
        })
    }

    fn sign_extended_lanes(&mut self, from: usize, to: usize) -> Span {
        let value = self.read(1);
        let result = self.arrange(self.size(0), |index| value.part(index / to * from, from).byte(index % to));
        let [take, put] =
            [1 << (8 * from - 1), low_bytes(to) & !low_bytes(from)].map(|lane| in_each(to, lane));
        let spread = Spread::Lanes(to as u8);
        result
            .words()
            .for_each(|(word, _)| self.flow(Flow { take, spread, put, keep: !0, ..Flow::new(word, word) }));
        result
    }

    fn vector_test_bits(&mut self) -> Option<()> {
        let [zero, carry] = [self.accumulator(), self.accumulator()];
        self.word_by_word(|this, sources| {
            for (flag, negates) in [(zero, [false; 2]), (carry, [true, false])] {
                let bits = this.and(sources, negates, !0);
                this.absorb(flag, Span::at(bits, 8));
            }
            ALWAYS_PUBLIC
        });
        self.write_flags(carry, ALWAYS_PUBLIC, !0);
        self.set_flags(RflagsBits::ZF, [zero, ALWAYS_PUBLIC], !0);
        Some(())
    }

    /// What follows the end of a string of bytes does not count.
    fn string_search_bits(&mut self) -> Option<()> {
        self.immediate().filter(|mode| mode & 1 == 0)?;
        self.knows(&[0, 1])?;
        let all = self.accumulator();
        for operand in 0..2 {
            let (string, mut before) = (self.read(operand), Operand::constant(!0));
            for index in 0..2 {
                let word = Operand { bits: string.nth_word(index), value: self.value_of(operand, index)? };
                let counted = self.refine(How::BeforeZero, [word, before, UNUSED], !0);
                self.absorb(all, Span::at(counted, 8));
                before = word;
            }
        }
        self.write_flags(all, ALWAYS_PUBLIC, !0);
        self.write_register(Register::ECX, Span::at(all, 1));
        Some(())
    }
}
