//! Guesses where a function's indirect jumps lead. Too many targets cost only some speed.

use iced_x86::{Instruction, Mnemonic, OpKind, Register};

use super::discovery::addresses_taken;
use tacit_elf::Image;

const MOST_CASES: usize = 1 << 14;
const MOST_BASES: usize = 16;

/// What an address is to the function whose table leads there.
#[derive(Clone, Copy, PartialEq)]
pub enum Landing {
    /// The instruction with this index, in the function itself.
    Home(usize),
    /// The start of another function, or any instruction of a part that was split off one.
    Abroad(usize),
    InsideOtherFunction(usize),
    /// Just past the function's code, where compilers send the cases that cannot occur.
    PastEnd,
    Nowhere,
}

/// The instructions to which the tables that a function refers to lead. Entries are whole addresses, or
/// 32-bit offsets from the table or from a label in the function, as with GNU C's `&&label - &&base`.
pub fn targets<'a>(
    image: &Image,
    function: impl Iterator<Item = &'a Instruction> + Clone,
    landing: impl Fn(u64) -> Landing,
) -> Vec<usize> {
    let mut taken: Vec<_> =
        function.clone().filter_map(|instruction| addresses_taken(instruction, image)).collect();
    taken.sort_unstable();
    taken.dedup();
    let is_label = |&address: &u64| matches!(landing(address), Landing::Home(_));
    let labels: Vec<_> = taken.iter().copied().filter(is_label).take(MOST_BASES).collect();
    let mut found = Vec::new();
    for (index, &table) in taken.iter().enumerate() {
        let room = taken.get(index + 1).map_or(u64::MAX, |next| next - table);
        let offsets =
            image.bytes(table, room).as_chunks::<4>().0.iter().map(|bytes| i32::from_le_bytes(*bytes));
        for &base in labels.iter().chain([&table]) {
            let entries = offsets.clone().map(|offset| base.wrapping_add_signed(offset.into()));
            found.extend(until_end(entries.map(&landing)));
        }
    }
    let indexes_words =
        |it: &&Instruction| it.memory_base() == Register::None && it.memory_index_scale() == 8;
    for table in function.filter(indexes_words).map(Instruction::memory_displacement64) {
        let entries =
            image.bytes_from(table).as_chunks::<8>().0.iter().map(|bytes| u64::from_le_bytes(*bytes));
        found.extend(until_end(entries.map(&landing)));
    }
    found
}

/// Nothing says where a table ends. Once it has led into its own function, an entry that leads into the
/// middle of another is taken for the data behind it, and would make all of that one's registers live.
fn until_end(entries: impl Iterator<Item = Landing>) -> impl Iterator<Item = usize> {
    let mut has_led_home = false;
    let cases = entries.take(MOST_CASES).filter(|&landing| landing != Landing::PastEnd);
    cases.map_while(move |landing| {
        has_led_home |= matches!(landing, Landing::Home(_));
        match landing {
            Landing::Home(index) | Landing::Abroad(index) => Some(index),
            Landing::InsideOtherFunction(index) if !has_led_home => Some(index),
            _ => None,
        }
    })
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
