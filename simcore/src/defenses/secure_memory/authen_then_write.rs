//! Shi and others' policy: a store reaches the L1D only once all the lines that were unverified at
//! its commit have been verified. It keeps results on the chip, and not the addresses of loads.

use super::SharedEngine;
use crate::pipeline::{Core, Defense, InstructionId, StoreId};
use crate::uops::Resource;

pub struct AuthenThenWrite(pub SharedEngine);

impl Defense for AuthenThenWrite {
    fn name(&self) -> &'static str {
        "authen-then-write"
    }

    fn may_commit(&mut self, core: &mut Core, id: InstructionId) -> bool {
        let (instruction, epochs) = (&core.instructions[id], &self.0.borrow().epochs);
        if instruction.shape.needs[Resource::StoreQueue as usize] != 0 {
            core.store_queue[instruction.store_id].data_tag.stamp = epochs.newest();
        }
        // What traps goes to the kernel, which may write anywhere.
        instruction.trap.is_none() || epochs.are_all_clear()
    }

    fn may_write(&mut self, core: &mut Core, store: StoreId) -> bool {
        !self.0.borrow().epochs.is_poisoned(core.store_queue[store].data_tag)
    }
}
