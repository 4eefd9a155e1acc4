//! Public stores in code that handles no secret, where the mask is nearly always zero already.
//!
//! Such a store tests its mask instead of writing it. A byte and its mask share their low twelve
//! address bits, so a pending store to one keeps the other from being forwarded to a load.

use iced_x86::Code;

use super::stack::top;
use super::{BySize, Masker};
use crate::assembler::{Heat, Memory, Target, emit};

impl Masker<'_> {
    /// Whether a public store of this size should test its mask first.
    pub(super) fn tests_first(&self, bytes: usize) -> bool {
        self.site.expects_no_mask
            && matches!(bytes, 1 | 2 | 4 | 8)
            && !self.flags_matter
            && !self.keeps_secrecy()
            && self.asm.heat == Heat::Hot
    }

    /// After a test of masks: runs `usual` if they are zero, and otherwise `rare`, out of line.
    fn unless_zero(&mut self, rare: impl FnOnce(&mut Self), usual: impl FnOnce(&mut Self)) {
        let (masked, done) = (self.asm.new_label(), self.asm.new_label());
        self.asm.branch(Code::Jne_rel32_64, Target::Label(masked));
        usual(self);
        self.asm.bind(done);
        self.out_of_line(masked, |masker| {
            masker.isolated(rare);
            masker.asm.jump(Target::Label(done));
        });
    }

    pub(super) fn if_masked(
        &mut self,
        place: Memory,
        bytes: usize,
        rare: impl FnOnce(&mut Self),
        usual: impl FnOnce(&mut Self),
    ) {
        emit!(self.asm, BySize::COMPARE_CONSTANT.of(bytes), place.mask(), 0);
        self.unless_zero(rare, usual);
    }

    /// Emits `store`, which writes these bytes and changes no register.
    pub(super) fn store_publicly(&mut self, to: Memory, bytes: usize, store: impl FnOnce(&mut Self)) {
        if self.tests_first(bytes) {
            self.if_masked(to, bytes, |masker| masker.clear_mask(to, bytes), |_| {});
            return store(self);
        }
        store(self);
        self.mark_public(to, bytes);
    }

    /// Leaves no mask on the slots that the next pushes or call will fill.
    pub(super) fn clear_next_slots(&mut self, count: usize) {
        let (lowest, bytes) = (top(-8 * count as i64), 8 * count);
        let clear = |masker: &mut Self| masker.clear_mask(lowest, bytes);
        if !self.tests_first(8) {
            return (0..count).for_each(|slot| self.clear_mask(lowest.plus(8 * slot), 8));
        }
        if count == 1 {
            return self.if_masked(lowest, 8, clear, |_| {});
        }
        let all = self.briefly(Self::gpr).full();
        emit!(self.asm, Code::Mov_r64_rm64, all, lowest.mask());
        (1..count).for_each(|slot| emit!(self.asm, Code::Or_r64_rm64, all, lowest.plus(8 * slot).mask()));
        self.unless_zero(clear, |_| {});
    }
}
