//! Replaces the original code by jumps to its copy, and by traps everywhere else.

use std::ops::Range;

use tacit_elf::{NewAddress, OriginalAddress};

const INT3: u8 = 0xcc;
const NEAR_JUMP: usize = 5;
const SHORT_JUMP: usize = 2;

/// The new contents of `range`. `entries` pairs original addresses, in order, with their copies.
///
/// An entry with no room for any jump keeps its trap, from which the runtime resumes in the copy.
pub fn fill(range: &Range<u64>, entries: &[(OriginalAddress, NewAddress)]) -> Vec<u8> {
    let len = (range.end - range.start) as usize;
    let entries: Vec<_> = entries
        .iter()
        .filter(|(original, _)| range.contains(&original.get()))
        .map(|(original, copy)| ((original.get() - range.start) as usize, copy.get()))
        .collect();
    let room = |index: usize| entries.get(index + 1).map_or(len, |next| next.0) - entries[index].0;
    let (mut bytes, mut taken) = (vec![INT3; len], vec![false; len]);
    for (index, &(at, _)) in entries.iter().enumerate() {
        taken[at..][..room(index).min(NEAR_JUMP)].fill(true);
    }
    for (index, &(at, copy)) in entries.iter().enumerate() {
        let jump_at = match room(index) {
            NEAR_JUMP.. => at,
            SHORT_JUMP.. => {
                let after = at + SHORT_JUMP;
                let mut reach =
                    after.saturating_sub(128)..(after + 128).min(len.saturating_sub(NEAR_JUMP - 1));
                let Some(island) = reach.find(|&start| !taken[start..][..NEAR_JUMP].contains(&true)) else {
                    continue;
                };
                taken[island..][..NEAR_JUMP].fill(true);
                bytes[at..after].copy_from_slice(&[0xeb, island.wrapping_sub(after) as u8]);
                island
            }
            _ => continue,
        };
        let distance = copy.wrapping_sub(range.start + (jump_at + NEAR_JUMP) as u64) as u32;
        bytes[jump_at] = 0xe9;
        bytes[jump_at + 1..][..4].copy_from_slice(&distance.to_le_bytes());
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Follows jumps from `address` until one leaves the range, or a trap is met.
    fn follow(bytes: &[u8], start: u64, mut address: u64) -> Option<u64> {
        while let Some(rest) =
            bytes.get(address.wrapping_sub(start) as usize..).filter(|rest| !rest.is_empty())
        {
            address = match rest {
                [0xeb, distance, ..] => (address + 2).wrapping_add_signed((*distance as i8).into()),
                [0xe9, a, b, c, d, ..] => {
                    (address + 5).wrapping_add_signed(i32::from_le_bytes([*a, *b, *c, *d]).into())
                }
                _ => return None,
            };
        }
        Some(address)
    }

    #[test]
    fn close_entries_all_reach_their_copies_or_trap() {
        let entries =
            [(0x1000, 0x9000), (0x1002, 0x9100), (0x1005, 0x9200), (0x1006, 0x9300), (0x103e, 0x9400)];
        let bytes = fill(
            &(0x1000..0x1040),
            &entries.map(|(old, new)| (OriginalAddress::new(old), NewAddress::new(new))),
        );
        let reached = entries.map(|(old, _)| follow(&bytes, 0x1000, old));
        assert_eq!(reached, [Some(0x9000), Some(0x9100), None, Some(0x9300), Some(0x9400)]);
        assert_eq!(follow(&bytes, 0x1000, 0x1030), None);
    }
}
