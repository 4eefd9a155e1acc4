//! Guesses where a function's indirect jumps lead. Too many targets cost only some speed.

use iced_x86::{Instruction, Mnemonic, OpKind};

use super::discovery::addresses_taken;
use crate::elf::Image;

const MOST_CASES: usize = 1 << 14;
const MOST_BASES: usize = 16;

/// The targets in the tables of 32-bit offsets that these instructions refer to. Offsets count from
/// the table, or from a label in the function, as with GNU C's `&&label - &&base`.
///
/// Nothing says where a table ends. Once it has led into its own function, an entry that leads into the
/// middle of another is taken for the data behind it, and would make all of that one's registers live.
///
/// Tables of whole addresses need no guessing, as their entries are pointers like any other.
pub fn targets<'a>(
    image: &Image,
    function: impl Iterator<Item = &'a Instruction>,
    is_instruction: impl Fn(u64) -> bool,
    is_in_function: impl Fn(u64) -> bool,
    is_inside_other_function: impl Fn(u64) -> bool,
) -> Vec<u64> {
    let mut taken: Vec<_> = function.filter_map(|instruction| addresses_taken(instruction, image)).collect();
    taken.sort_unstable();
    taken.dedup();
    let labels: Vec<_> =
        taken.iter().copied().filter(|&address| is_in_function(address)).take(MOST_BASES).collect();
    let mut found = Vec::new();
    for (index, &table) in taken.iter().enumerate() {
        let room = taken.get(index + 1).map_or(u64::MAX, |next| next - table);
        let offsets = image
            .bytes(table, room)
            .as_chunks::<4>()
            .0
            .iter()
            .take(MOST_CASES)
            .map(|bytes| i32::from_le_bytes(*bytes));
        let from = |base: u64| offsets.clone().map(move |offset| base.wrapping_add_signed(offset.into()));
        for &base in labels.iter().chain([&table]) {
            let mut has_led_home = false;
            found.extend(from(base).take_while(|&target| {
                has_led_home |= is_in_function(target);
                is_instruction(target) && !(has_led_home && is_inside_other_function(target))
            }));
        }
    }
    found
}

/// Whether the jump that ends `code` goes to an address that was calculated, not loaded.
pub fn is_calculated(code: &[Instruction]) -> bool {
    let Some((jump, before)) = code.split_last().filter(|(jump, _)| jump.op0_kind() == OpKind::Register)
    else {
        return false;
    };
    let sets_target = |other: &&Instruction| {
        other.op_count() > 1
            && other.op0_kind() == OpKind::Register
            && other.op0_register() == jump.op0_register()
    };
    before.iter().rev().take(32).find(sets_target).is_some_and(|setter| match setter.mnemonic() {
        Mnemonic::Add | Mnemonic::Sub => true,
        Mnemonic::Lea => !setter.is_ip_rel_memory_operand(),
        _ => false,
    })
}
