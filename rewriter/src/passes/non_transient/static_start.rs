//! Gives a static program the code that marks its memory.

use iced_x86::Mnemonic;
use tacit_elf::Editor;
use tacit_hints::non_transient::SecretMemory;
use tacit_profile::Module as Trained;

use crate::error::ModuleFailure;
use crate::facts::procedures::{Code, Program};
use crate::link::detours;
use crate::lower::assembler::Assembler;
use crate::lower::non_transient::{DATA_BYTES, Routines, SYS_BRK, SYS_MMAP, StartUp};
use crate::lower::{Hooked, Moved, divert};
use crate::plan::non_transient::system_calls;
use crate::plan::{Claims, Detours};

/// `current` is the program after the passes that made `claims`. Returns the new file, and how many places had no room
/// for a jump.
pub fn add(
    original: &[u8],
    current: &[u8],
    trained: &Trained,
    claims: &Claims,
    record: &SecretMemory,
) -> Result<(Vec<u8>, usize), ModuleFailure> {
    let program = Program::new(vec![Some(Code::read(original, trained)?)]);
    let (code, mut editor, mut asm) = (program.code(0), Editor::new(current)?, Assembler::default());
    let calls = match record.stacks || record.all_other_memory {
        true => system_calls(&program, 0, &[SYS_MMAP, SYS_BRK]),
        false => Vec::new(),
    };
    let (entry, mut detours) = (code.image.entry(), Detours::new(code, claims));
    let missed = calls.iter().chain([&entry]).filter(|&&address| !detours.add(address)).count();

    let data = editor.add_data(&[0; DATA_BYTES]);
    let start_up = StartUp { record, routines: Routines::emit(&mut asm), data };
    let moved = Moved::new(&mut asm, &detours);
    let diverted = divert(
        code,
        &detours,
        &mut Hooked::new(&mut asm, code, &moved, |asm, instruction| match instruction.mnemonic() {
            _ if instruction.ip() == entry => start_up.at_entry(asm),
            Mnemonic::Syscall => {
                start_up.at_system_call(asm, instruction, moved.place_of(instruction.next_ip()))
            }
            _ => {}
        }),
    );
    let start = detours::add_code(&mut editor, &asm, &detours, &diverted)?;
    editor.name_function("tacit.non_transient".into(), start, asm.len() as u64);
    Ok((editor.finish()?, missed))
}
