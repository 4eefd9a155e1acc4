//! Decodes and prints the instructions around a finding.

use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Formatter, Instruction, IntelFormatter, MemorySizeOptions,
    Mnemonic, OpKind,
};
use tacit_profile::Module;

use super::Binary;
use crate::model::Line;

const LINES_BEFORE: usize = 4;
const LINES_AFTER: usize = 2;
/// No four instructions are longer.
const BYTES_BEFORE: u64 = 60;

impl Binary {
    pub(super) fn decode_from(&self, address: u64) -> impl Iterator<Item = Instruction> {
        Decoder::with_ip(64, self.bytes_at(address), address, DecoderOptions::NONE).into_iter()
    }

    /// An invalid instruction if there is none.
    pub fn instruction_at(&self, address: u64) -> Instruction {
        self.decode_from(address).next().unwrap_or_default()
    }

    /// The function that a call or jump goes to, seen through the stubs and pointers of dynamic linking.
    pub fn callee(&self, instruction: &Instruction) -> Option<String> {
        let through_pointer = |it: &Instruction| {
            let is_indirect =
                matches!(it.flow_control(), FlowControl::IndirectCall | FlowControl::IndirectBranch);
            self.functions()
                .import(it.ip_rel_memory_address())
                .filter(|_| is_indirect && it.is_ip_rel_memory_operand())
        };
        if !instruction.is_call_near() && !instruction.is_jmp_short_or_near() {
            return through_pointer(instruction);
        }
        let target = instruction.near_branch_target();
        self.functions().names(target).next().or_else(|| {
            through_pointer(&self.decode_from(target).take(2).find(|it| it.mnemonic() != Mnemonic::Endbr64)?)
        })
    }

    /// The instruction as a report prints it.
    pub fn show(&self, instruction: &Instruction) -> String {
        let mut formatter = IntelFormatter::new();
        let options = formatter.options_mut();
        options.set_hex_prefix("0x");
        options.set_hex_suffix("");
        options.set_uppercase_hex(false);
        options.set_branch_leading_zeros(false);
        options.set_show_branch_size(false);
        options.set_space_after_operand_separator(true);
        options.set_memory_size_options(MemorySizeOptions::Minimal);
        let mut text = String::new();
        formatter.format(instruction, &mut text);
        if may_hold_secret(instruction)
            && let Some(last_operand) = text.rfind(' ')
        {
            text.replace_range(last_operand.., " <constant>");
        }
        self.callee(instruction).map_or(text.clone(), |callee| format!("{text} ; {callee}"))
    }

    /// Some of the instructions that lie before `address` in its function, in order.
    pub fn preceding(&self, address: u64, executed: &Module) -> Vec<Instruction> {
        // x86 cannot be decoded backwards, but every block that ran starts at an instruction.
        let near = address.saturating_sub(BYTES_BEFORE);
        let earlier = executed.blocks.range(..near).next_back();
        let starts = earlier.into_iter().chain(executed.blocks.range(near..address)).map(|(&start, _)| start);
        let found = starts.filter(|&start| self.is_one_function(start, address)).find_map(|start| {
            let decoded: Vec<_> = self.decode_from(start).take_while(|it| it.ip() < address).collect();
            decoded.last().is_some_and(|last| last.next_ip() == address).then_some(decoded)
        });
        found.unwrap_or_default()
    }

    /// The instruction at `address` and its neighbours.
    pub fn context(&self, address: u64, preceding: &[Instruction]) -> Vec<Line> {
        let rest = self.decode_from(address).take(1 + LINES_AFTER);
        let rest = rest.take_while(|it| self.is_one_function(it.ip(), address));
        let shown = preceding[preceding.len().saturating_sub(LINES_BEFORE)..].iter().copied().chain(rest);
        shown.map(|it| Line { offset: it.ip(), text: self.show(&it) }).collect()
    }

    pub(super) fn is_one_function(&self, one: u64, other: u64) -> bool {
        self.functions().containing(one) == self.functions().containing(other)
    }
}

/// A key that is compiled into a program lies in immediates, and a report must not quote it.
fn may_hold_secret(instruction: &Instruction) -> bool {
    let Some(last) = instruction.op_count().checked_sub(1) else { return false };
    instruction.try_immediate(last).is_ok_and(|value| {
        let is_small = [value as i64, (value as i32).into()].iter().any(|it| it.unsigned_abs() <= 0xffff)
            && matches!(value >> 32, 0 | 0xffff_ffff);
        let is_stored = instruction.mnemonic() == Mnemonic::Mov && instruction.op0_kind() == OpKind::Memory;
        !is_small || is_stored && value != 0
    })
}
