//! Templates for gathers and masked moves, which access only the elements that a register selects.

use iced_x86::{Code, Instruction, OpKind, Register};

use super::access::{Value, vector_load, vector_xor};
use super::operands::with_memory;
use super::secrecy::vector_and_not;
use super::{Freshness, Masker};
use crate::facts::Vector;
use crate::lower::assembler::{Memory, emit};

fn behind_gs(instruction: &Instruction, place: Memory) -> Instruction {
    with_memory(instruction, place.behind_gs())
}

/// The load that selects the same elements as `store`.
fn matching_load(store: &Instruction) -> Instruction {
    let mut load = *store;
    load.set_code(match (store.memory_size().element_size(), store.memory_size().size()) {
        (4, 16) => Code::VEX_Vpmaskmovd_xmm_xmm_m128,
        (4, _) => Code::VEX_Vpmaskmovd_ymm_ymm_m256,
        (_, 16) => Code::VEX_Vpmaskmovq_xmm_xmm_m128,
        _ => Code::VEX_Vpmaskmovq_ymm_ymm_m256,
    });
    load.set_op0_kind(OpKind::Register);
    load.set_op2_kind(OpKind::Memory);
    load
}

impl Masker<'_> {
    pub(super) fn selective(&mut self, instruction: &Instruction) {
        let place = self.address(instruction);
        let is_store = instruction.op0_kind() == OpKind::Memory;
        let value = instruction.op_register(if is_store { 2 } else { 0 });
        let (bytes, xor) = (value.size(), vector_xor(value.size()));
        self.pin(Vector::of(value));
        if !is_store {
            // The instruction may overwrite its selector.
            let (mut again, selector) = (*instruction, if instruction.is_vsib() { 2 } else { 1 });
            let copy = self.vector().sized(bytes);
            emit!(self.asm, vector_load(bytes), copy, instruction.op_register(selector));
            again.set_op_register(selector, copy);
            self.asm.put(*instruction);
            let mask = self.selected_masks(&again, place, bytes).sized(bytes);
            return emit!(self.asm, xor, value, value, mask);
        }
        let selectively =
            |masker: &mut Self| masker.briefly(|masker| masker.store_selectively(instruction, place, value));
        // The blocks that a move leaves out would show what was selected. So it writes them too, if it may.
        let whole = |masker: &mut Self| {
            let unwritable = masker.asm.new_label();
            let shared = |masker: &mut Self| {
                masker.asm.bind(unwritable);
                selectively(masker);
            };
            let alone = |masker: &mut Self| {
                masker.require_writable(place, bytes, unwritable);
                masker.store_blended(instruction, place, value);
            };
            masker.with_flags_saved(|masker| masker.if_shared(place, shared, alone));
        };
        self.by_freshness(place, whole, selectively);
    }

    /// Stores the selected elements, and the others' old values, under one fresh mask.
    fn store_blended(&mut self, instruction: &Instruction, place: Memory, value: Register) {
        let bytes = value.size();
        let blend = match (instruction.memory_size().element_size(), bytes) {
            (4, 16) => Code::VEX_Vblendvps_xmm_xmm_xmmm128_xmm,
            (4, _) => Code::VEX_Vblendvps_ymm_ymm_ymmm256_ymm,
            (_, 16) => Code::VEX_Vblendvpd_xmm_xmm_xmmm128_xmm,
            _ => Code::VEX_Vblendvpd_ymm_ymm_ymmm256_ymm,
        };
        let all = self.vector();
        self.load_vector(all, place, bytes);
        emit!(self.asm, blend, all.sized(bytes), all.sized(bytes), value, instruction.op1_register());
        self.store_vector(place, Value::spare(all), bytes);
    }

    fn store_selectively(&mut self, instruction: &Instruction, place: Memory, value: Register) {
        let (bytes, xor) = (value.size(), vector_xor(value.size()));
        let present = |masker: &mut Self| masker.selected_masks(&matching_load(instruction), place, bytes);
        let mask = self.choose_mask(place, bytes, present).sized(bytes);
        let masked = self.vector().sized(bytes);
        // The runtime cannot take back a selective store of masks, so a fault on the data must come first.
        let is_fresh = self.action.freshness == Freshness::Always;
        if is_fresh {
            self.load_selected(matching_load(instruction), masked);
            self.store_selected(*instruction, masked);
            self.store_selected(behind_gs(instruction, place), mask);
        }
        emit!(self.asm, xor, masked, value, mask);
        self.store_selected(*instruction, masked);
        if !is_fresh {
            self.store_selected(behind_gs(instruction, place), mask);
        }
        if self.keeps_secrecy() {
            let secrecy = self.secrecy_of(place);
            emit!(self.asm, xor, masked, masked, masked);
            self.store_selected(behind_gs(instruction, secrecy), masked);
        }
    }

    /// A register with the masks of the elements that `load` selects, and zeros for the others.
    fn selected_masks(&mut self, load: &Instruction, place: Memory, bytes: usize) -> Vector {
        let mask = self.vector();
        self.briefly(|masker| {
            let public = masker.keeps_secrecy().then(|| {
                let (secrecy, public) = (masker.secrecy_of(place), masker.vector().sized(bytes));
                masker.load_selected(behind_gs(load, secrecy), public);
                public
            });
            masker.load_selected(behind_gs(load, place), mask.sized(bytes));
            if let Some(public) = public {
                emit!(masker.asm, vector_and_not(bytes), mask.sized(bytes), public, mask.sized(bytes));
            }
        });
        mask
    }

    /// Zeroes the elements that are not selected, and keeps the selector.
    fn load_selected(&mut self, mut load: Instruction, to: Register) {
        load.set_op0_register(to);
        if load.is_vsib() {
            // A gather keeps the elements that it skips, and clears its selector.
            let bytes = to.size();
            emit!(self.asm, vector_xor(bytes), to, to, to);
            let selector = self.briefly(Self::vector).sized(bytes);
            emit!(self.asm, vector_load(bytes), selector, load.op2_register());
            load.set_op2_register(selector);
        }
        self.asm.put(load);
    }

    fn store_selected(&mut self, mut store: Instruction, from: Register) {
        store.set_op2_register(from);
        self.asm.put(store);
    }
}
