//! Sends the original code along its detours.

use tacit_elf::{Editor, Problem};

use crate::error::ModuleFailure;
use crate::lower::Diverted;
use crate::lower::assembler::{Assembler, Target};
use crate::plan::{Detours, NEAR_JUMP, SHORT_JUMP};

const INT3: u8 = 0xcc;

/// Adds new code beside the original, and returns its address.
pub fn link(editor: &mut Editor, asm: &Assembler) -> Result<u64, ModuleFailure> {
    if asm.failed {
        return Err(ModuleFailure::Bug("encode an instruction again".into()));
    }
    let (start, mut code) = (editor.next_address(), vec![0; asm.len()]);
    asm.link(&mut code, start, |target| if let Target::Original(address) = target { address } else { start });
    Ok(editor.add_code(&code))
}

/// As `link`, and sends the original there.
pub fn add_code(
    editor: &mut Editor,
    asm: &Assembler,
    detours: &Detours,
    diverted: &[Diverted],
) -> Result<u64, ModuleFailure> {
    let start = link(editor, asm)?;
    let entrances: Vec<_> = diverted.iter().map(|it| start + asm.offset_of(it.entrance) as u64).collect();
    patch(editor, detours, &entrances)?;
    Ok(start)
}

/// Replaces what has moved by a jump and traps. `entrances` has the address of each detour's new code, in order.
fn patch(editor: &mut Editor, detours: &Detours, entrances: &[u64]) -> Result<(), Problem> {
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
