//! Puts back into a stack the function that a call entered, when that function left by a jump.

use iced_x86::{FlowControl, Instruction};

use super::Binary;
use crate::model::Location;

/// A longer function is shown at its entry.
const MAX_INSTRUCTIONS: usize = 4096;

impl Binary {
    /// The function that the call at `address` enters, unless its frame is still there at `reached`.
    /// Only a direct call within the module says which that is.
    pub fn tail_call(&self, address: u64, reached: &Location) -> Option<Location> {
        let call = Some(self.instruction_at(address)).filter(Instruction::is_call_near)?;
        let entry = call.near_branch_target();
        let names = Vec::from_iter(self.functions().names(entry));
        let is_reached = |name: &str| reached.functions().any(|it| it == name);
        let is_in_entered = reached.module_paths == self.paths && self.is_one_function(entry, reached.offset);
        if names.is_empty() || is_in_entered || names.iter().any(|name| is_reached(name)) {
            return None;
        }
        let body = self.decode_from(entry).take(MAX_INSTRUCTIONS);
        let leaves = |it: &Instruction| match it.flow_control() {
            FlowControl::IndirectBranch => true,
            FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch => {
                !self.is_one_function(entry, it.near_branch_target())
            }
            _ => false,
        };
        let exits = Vec::from_iter(body.take_while(|it| self.is_one_function(entry, it.ip())).filter(leaves));
        let by_name = exits.iter().find(|it| self.callee(it).is_some_and(|name| is_reached(&name)));
        let jump = by_name.or(exits.first().filter(|_| exits.len() == 1));
        Some(Location { is_tail_call: true, ..self.locate(jump.map_or(entry, Instruction::ip)) })
    }
}
