//! The runtime of a hardened program. It starts before the loader, reserves the masks, and then
//! stands between the rewritten code and the kernel, which knows no masks.
//!
//! It is not rewritten itself, so it reaches the program's memory only through `masks`. It runs on
//! stacks of its own, and no handler of the program ever runs in the middle of it.

#![no_std]

mod builtins;
mod company;
mod cpu;
mod debugger;
mod elf;
mod folder;
mod gate;
mod initial_stack;
mod layout;
mod limits;
mod lock;
mod masks;
mod modules;
mod probe;
mod raw;
mod regions;
mod shadows;
mod signals;
mod start;
mod stop;
mod sys;
mod syscalls;
mod thread;
