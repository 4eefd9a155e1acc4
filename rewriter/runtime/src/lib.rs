//! The runtime of a hardened program. It starts before the loader, reserves the masks, and then
//! stands between the rewritten code and the kernel, which knows no masks.
//!
//! It is not rewritten itself, so it reaches the program's memory only through `masks`.

#![no_std]

mod builtins;
mod cpu;
mod debugger;
mod elf;
mod folder;
mod gate;
mod layout;
mod lock;
mod masks;
mod modules;
mod shared_pages;
mod signals;
mod start;
mod stop;
mod sweep;
mod sys;
mod syscalls;
mod thread;
