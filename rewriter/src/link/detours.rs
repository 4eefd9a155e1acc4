//! Sends the original code along its detours.

use tacit_elf::{Editor, Problem};

use crate::plan::{Detours, NEAR_JUMP, SHORT_JUMP};

const INT3: u8 = 0xcc;

/// Replaces what has moved by a jump and traps. `entrances` has the address of each detour's new code, in order.
pub fn patch(editor: &mut Editor, detours: &Detours, entrances: &[u64]) -> Result<(), Problem> {
    let (mut traps, mut jumps) = (Vec::new(), Vec::new());
    for (detour, entrance) in detours.all.values().zip(entrances) {
        let address = detours.moved(detour)[0].ip();
        traps.push((address, vec![INT3; detours.bytes(&detour.instructions) as usize]));
        let at = detour.island.unwrap_or(address);
        let distance = entrance.wrapping_sub(at + NEAR_JUMP) as u32;
        jumps.push((at, [&[0xe9], &distance.to_le_bytes()[..]].concat()));
        if detour.island.is_some() {
            jumps.push((address, vec![0xeb, at.wrapping_sub(address + SHORT_JUMP) as u8]));
        }
    }
    // An island lies among the traps of another detour.
    traps.iter().chain(&jumps).try_for_each(|(address, bytes)| editor.patch(*address, bytes))
}
