//! System calls. Most are described by a row of `table`; those that change the address space,
//! threads or signals have code of their own.

mod buffers;
mod clock;
mod memory;
mod multiplexed;
mod process;
mod table;
mod transfer;

pub use clock::init;

use crate::gate::{Frame, Saved};
use crate::stop::stop;
use crate::sys::{self, nr};
use crate::{debugger, folder, masks, signals};
use table::Row;

type Arguments = [u64; 6];

enum Outcome {
    Done(u64),
    /// Let the program's own `syscall` instruction run.
    Proceed,
}

pub fn serve(frame: &mut Frame) {
    let number = u64::from(frame.get(Saved::Rax) as u32);
    let row = table::row(number);
    // The other registers may hold secrets, which must not reach the runtime's stack.
    let mut arguments = [0; 6];
    let registers = [Saved::Rdi, Saved::Rsi, Saved::Rdx, Saved::R10, Saved::R8, Saved::R9];
    for (argument, register) in
        arguments.iter_mut().zip(registers).take(row.map_or(0, |row| row.arguments.into()))
    {
        *argument = frame.get(register);
    }
    let outcome = match row {
        Some(row) => dispatch(number, row, arguments, frame),
        None if number < table::FIRST_UNKNOWN => {
            stop!("system call {} is not supported under masking", table::Name(number))
        }
        // Programs fall back from calls that their kernel is too old for.
        None => Outcome::Done(sys::ENOSYS),
    };
    if let Outcome::Done(result) = outcome {
        frame.complete_syscall(result);
    }
}

fn dispatch(number: u64, row: &Row, arguments: Arguments, frame: &Frame) -> Outcome {
    Outcome::Done(match number {
        nr::MMAP => memory::mmap(arguments, frame.return_address),
        nr::MPROTECT | nr::PKEY_MPROTECT => {
            // The loader protects each library's relocations once the library is on its list.
            if folder::is_loader(frame.return_address) {
                debugger::note_libraries_changed();
            }
            memory::mprotect(number, arguments)
        }
        nr::MUNMAP => memory::munmap(arguments),
        nr::MREMAP => memory::mremap(arguments),
        nr::MADVISE => memory::madvise(arguments),
        nr::BRK => memory::brk(arguments),
        nr::SHMAT => memory::shmat(arguments),
        nr::SHMDT => memory::shmdt(arguments),
        nr::MLOCKALL => memory::mlockall(arguments),
        nr::SIGACTION => signals::sigaction(arguments),
        nr::SIGPROCMASK => signals::sigprocmask(arguments),
        nr::SIGRETURN => signals::sigreturn(frame),
        nr::CLONE => return process::clone(arguments, frame.stack_pointer()),
        nr::FORK => process::fork(number, arguments),
        nr::ARCH_PRCTL => return process::arch_prctl(arguments),
        // The kernel would write between calls; the C library does without both.
        nr::RSEQ | nr::CLONE3 => sys::ENOSYS,
        nr::OPENAT if folder::is_loader(frame.return_address) => open_library(row, arguments),
        nr::IOCTL | nr::FCNTL | nr::PRCTL | nr::FUTEX | nr::SETSOCKOPT => {
            return transfer::perform(number, multiplexed::effects(number, &arguments), arguments);
        }
        _ => match clock::read(number, arguments) {
            Some(result) => result,
            None => return transfer::perform(number, row.effects, arguments),
        },
    })
}

/// Opens the rewritten copy in place of a library.
#[inline(never)]
fn open_library(row: &Row, mut arguments: Arguments) -> u64 {
    const READ_ONLY_CLOEXEC: u32 = 0x8_0000;
    let path = arguments[1];
    let copy = (arguments[0] as u32 == sys::AT_FDCWD as u32 && arguments[2] as u32 == READ_ONLY_CLOEXEC)
        .then(|| {
            masks::unmask(path, masks::string_len(path));
            folder::copy_of(sys::string_at(path))
        })
        .flatten();
    match &copy {
        Some(copy) => {
            arguments[1] = copy.address();
            sys::call(nr::OPENAT, arguments)
        }
        None => transfer::call(nr::OPENAT, row.effects, arguments),
    }
}
