//! Sends the calls that use no secret to an unmarked stack, which the start-up library makes.

use tacit_elf::Editor;

use crate::error::{Failure, ModuleFailure, OfFile};
use crate::facts::procedures::Program;
use crate::folder::Draft;
use crate::link::detours;
use crate::lower::assembler::Assembler;
use crate::lower::non_transient::change_stack;
use crate::passes::read_codes;
use crate::plan::non_transient::{QuietCall, QuietCalls};
use crate::plan::{Claims, NEAR_JUMP};

/// Returns how many calls there are.
pub fn apply(draft: &mut Draft, claims: &[Claims]) -> Result<usize, Failure> {
    // The C library stays as it is, but what its functions do decides whether calls to them can move.
    let program = Program::new(read_codes(&draft.sources.all, &draft.job.profile, |_| true)?);
    let (mut quiet, mut count) = (QuietCalls::new(&program), 0);
    for (module, _) in program.modules().filter(|it| !draft.sources.all[it.0].is_part_of_glibc()) {
        let (source, output) = (&draft.sources.all[module], &mut draft.outputs[module]);
        let mut calls = quiet.of_module(module);
        calls.retain(|call| !claims[module].has_moved(call.address));
        count += calls.len();
        if !calls.is_empty() {
            let current = output.bytes.as_deref().unwrap_or(&source.data);
            output.bytes = Some(redirect(current, &calls).map_err(|problem| problem.of(&source.path))?);
        }
    }
    Ok(count)
}

fn redirect(file: &[u8], calls: &[QuietCall]) -> Result<Vec<u8>, ModuleFailure> {
    let (mut editor, mut asm) = (Editor::new(file)?, Assembler::default());
    let stubs: Vec<_> = calls.iter().map(|call| change_stack(&mut asm, call)).collect();
    let start = detours::link(&mut editor, &asm)?;
    editor.name_function("tacit.split_stack".into(), start, asm.len() as u64);
    for (call, stub) in calls.iter().zip(stubs) {
        let distance = (start + asm.offset_of(stub) as u64).wrapping_sub(call.address + NEAR_JUMP);
        editor.patch(call.address + 1, &(distance as u32).to_le_bytes())?;
    }
    Ok(editor.finish()?)
}
