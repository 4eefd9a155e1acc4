//! The structures that the kernel puts on the stack for a signal.

use crate::sys::{self, nr, peek};

pub const RBX: usize = 11;
pub const RAX: usize = 13;
pub const RSP: usize = 15;
pub const RIP: usize = 16;
pub const FLAGS: usize = 17;

/// The index in `Context::registers` of each general register, by its number in machine code.
pub const BY_NUMBER: [usize; 16] = [RAX, 14, 12, RBX, RSP, 10, 9, 8, 0, 1, 2, 3, 4, 5, 6, 7];

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Context {
    flags: u64,
    link: u64,
    pub alternate_stack: [u64; 3],
    pub registers: [u64; 23],
    /// The address of the `xsave` area.
    pub vectors: u64,
    reserved: [u64; 8],
    pub mask: u64,
}

impl Context {
    pub fn vectors_len(&self) -> u64 {
        const EXTENDED: u32 = 0x4650_5853;
        let [magic, len]: [u32; 2] = peek(self.vectors + 464);
        if magic == EXTENDED { len.into() } else { 512 }
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Info {
    signal: i32,
    errno: i32,
    pub code: i32,
    pub address: u64,
    rest: [u64; 13],
}

impl Info {
    /// Describes a fault on a mask as the fault on its data that was about to follow.
    pub fn restate_fault(&mut self, address: u64) {
        const MINCORE: u64 = 27;
        const SEGV_MAPERR: i32 = 1;
        const SEGV_ACCERR: i32 = 2;
        let residence = sys::call(MINCORE, [sys::page_down(address), 1, sys::address_of_mut(&mut 0u8)]);
        self.code = if residence == sys::ENOMEM { SEGV_MAPERR } else { SEGV_ACCERR };
        self.address = address;
    }

    /// Sends the signal to this thread again.
    pub fn requeue(&self, signal: u64) -> bool {
        let (process, thread) = (sys::call(nr::GETPID, []), sys::call(nr::GETTID, []));
        !sys::failed(sys::call(nr::TGSIGQUEUEINFO, [process, thread, signal, sys::address_of(self)]))
    }
}
