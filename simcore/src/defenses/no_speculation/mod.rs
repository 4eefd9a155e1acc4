//! The core guesses nothing: fetch waits at each branch whose target is open, and loads wait for
//! the addresses of all older stores.

use crate::machine::CodeId;
use crate::pipeline::{Core, Defense, InstructionId, LoadRule, Steer, UopId};

pub struct NoSpeculation;

impl Defense for NoSpeculation {
    fn name(&self) -> &'static str {
        "no-speculation"
    }

    fn steer(&mut self, core: &mut Core, _: InstructionId, code: CodeId) -> Steer {
        if core.template(code).shape.branch.is_some_and(|it| !it.is_certain()) {
            Steer::Wait
        } else {
            Steer::Predict
        }
    }

    fn restrict_load(&mut self, _: &mut Core, _: UopId, rule: &mut LoadRule) {
        rule.waits_for_store_addresses = true;
    }
}
