//! Calls that make threads and processes, or move the thread pointer.

use tacit_abi::{RED_ZONE, tls};

use super::{Arguments, Outcome};
use crate::stop::stop;
use crate::sys::{self, nr};
use crate::{lock, masks, modules, signals, sweep, thread};

const CLONE_VM: u64 = 0x100;
const CLONE_PIDFD: u64 = 0x1000;
const CLONE_VFORK: u64 = 0x4000;
const CLONE_SETTLS: u64 = 0x8_0000;
const CLONE_PARENT_SETTID: u64 = 0x10_0000;
const CLONE_CHILD_TID: u64 = 0x120_0000;

pub fn clone(arguments: Arguments, stack_pointer: u64) -> Outcome {
    let [flags, stack, parent_id, child_id, header, _] = arguments;
    if flags & (CLONE_PARENT_SETTID | CLONE_PIDFD) != 0 {
        masks::unmask(parent_id, 4);
    }
    if flags & CLONE_CHILD_TID != 0 {
        masks::unmask(child_id, 4);
    }
    if flags & (CLONE_VM | CLONE_SETTLS) == 0 && stack == 0 {
        return Outcome::Done(fork(nr::CLONE, arguments));
    }
    if flags & (CLONE_VM | CLONE_VFORK) == CLONE_VM {
        if flags & CLONE_SETTLS == 0 {
            stop!("the program starts a thread without thread-local storage, which is not supported");
        }
        thread::note_company();
        signals::without_handlers(|| sweep::run_once(stack_pointer - u64::from(RED_ZONE)));
    }
    if flags & CLONE_SETTLS != 0 {
        adopt_header(header);
    } else if flags & CLONE_VM == 0 {
        // The child resumes outside the runtime, and would repeat this process's masks.
        thread::reseed();
    }
    Outcome::Proceed
}

pub fn fork(number: u64, arguments: Arguments) -> u64 {
    // No other thread may be half-way through a change that the child would inherit.
    lock::mappings(|| {
        let result = lock::across_fork(|| sys::call(number, arguments));
        if result == 0 {
            thread::reseed();
            signals::note_fork();
        }
        result
    })
}

fn adopt_header(header: u64) {
    if modules::program().1.uses_glibc == 0 {
        stop!("the program sets up thread-local storage without glibc, which is not supported");
    }
    tls::PUBLIC_WORDS.iter().for_each(|&word| masks::unmask(header + u64::from(word), 8));
    masks::clear(header + u64::from(tls::START), (tls::END - tls::START).into());
    thread::prepare(header, thread::is_alone());
}

pub fn arch_prctl([code, address, ..]: Arguments) -> Outcome {
    const SET_GS: u32 = 0x1001;
    const SET_FS: u32 = 0x1002;
    const GET_FS: u32 = 0x1003;
    const GET_GS: u32 = 0x1004;
    match code as u32 {
        SET_GS | GET_GS => stop!("the program uses gs, which masking needs for itself"),
        SET_FS => {
            adopt_header(address);
            Outcome::Proceed
        }
        GET_FS => {
            masks::write(address, thread::field(0));
            Outcome::Done(0)
        }
        // Shadow stacks, AMX and the like: as on a kernel without them.
        _ => Outcome::Done(sys::EINVAL),
    }
}
