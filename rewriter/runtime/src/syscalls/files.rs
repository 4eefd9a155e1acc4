//! Calls that open files, or that reach into the memory of a process.

use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tacit_abi::MAGIC;
use tacit_platform::calls::Effect;

use super::transfer::Transfer;
use super::{Arguments, Outcome};
use crate::raw::string_at;
use crate::stop::stop;
use crate::sys::{self, nr};
use crate::{folder, kernel, masks, modules};

const O_DIRECT: u64 = 0o4_0000;

static USES_DIRECT_IO: AtomicBool = AtomicBool::new(false);

/// Direct I/O fills whole sectors, also at the end of a file.
pub fn may_write_beyond_result(len: u64) -> bool {
    const SECTOR: u64 = 512;
    len.is_multiple_of(SECTOR) && USES_DIRECT_IO.load(Relaxed)
}

fn note_flags(flags: u64) {
    if flags & O_DIRECT != 0 {
        USES_DIRECT_IO.store(true, Relaxed);
    }
}

pub fn open(number: u64, effects: &[Effect], arguments: Arguments, is_loader: bool) -> Outcome {
    const READ_ONLY_CLOEXEC: u32 = 0x8_0000;
    let (index, flags) = match number {
        nr::OPEN => (0, arguments[1]),
        nr::OPENAT => (1, arguments[2]),
        _ => (1, masks::read(arguments[2]).unwrap_or(0)),
    };
    note_flags(flags);
    let mut transfer = Transfer::prepare(number, effects, arguments);
    if masks::string_len(arguments[index]).is_err() {
        return transfer.make_if_needed();
    }
    // SAFETY: this is the runtime's copy of the call's argument, to which no reference exists.
    let path = unsafe { string_at(transfer.kernel[index]) };
    let is_relative_to_nothing = number == nr::OPEN || arguments[0] as u32 == sys::AT_FDCWD as u32;
    if is_loader
        && is_relative_to_nothing
        && flags as u32 == READ_ONLY_CLOEXEC
        && let Some(copy) = folder::copy_of(path)
    {
        transfer.kernel[index] = copy.address();
        return Outcome::Done(transfer.make());
    }
    if path != b"mem" && !path.ends_with(b"/mem") {
        return transfer.make_if_needed();
    }
    let fd = transfer.make();
    if !sys::failed(fd) && is_in_proc(fd) {
        // One that is open only for writing cannot be told from a masked one.
        stop_if_masked(|address, word| {
            if kernel::read_into(word, fd, address) == sys::EBADF {
                *word = MAGIC;
            }
        });
    }
    Outcome::Done(fd)
}

fn is_in_proc(fd: u64) -> bool {
    const PROC: u64 = 0x9fa0;
    kernel::file_system_of(fd) == PROC
}

/// Looks at any other call, for what its effects do not say.
pub fn inspect(number: u64, [first, second, third, ..]: Arguments) {
    const F_SETFL: u32 = 4;
    const PEEK_TEXT: u64 = 1;
    const PEEK_DATA: u64 = 2;
    const POKE_TEXT: u64 = 4;
    const POKE_DATA: u64 = 5;
    match number {
        nr::FCNTL if second as u32 == F_SETFL => note_flags(third),
        nr::PTRACE if matches!(first, PEEK_TEXT | PEEK_DATA | POKE_TEXT | POKE_DATA) => {
            stop_if_masked(|address, word| kernel::peek_traced(second, address, word))
        }
        nr::PROCESS_VM_READV | nr::PROCESS_VM_WRITEV => {
            stop_if_masked(|address, word| kernel::peek_process(first, address, word))
        }
        _ => {}
    }
}

/// Stops the program if the process that `fetch` reads eight bytes from is this one, or a fork of it.
fn stop_if_masked(fetch: impl FnOnce(u64, &mut [u8; 8])) {
    let (program, _) = modules::program();
    let mut found = [0u8; MAGIC.len()];
    fetch(program.base + program.header.address, &mut found);
    if found == MAGIC {
        stop!(
            "the program reaches its own memory through the kernel (/proc, ptrace or process_vm_readv), which knows no masks"
        );
    }
}
