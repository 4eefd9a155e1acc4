//! The first code that runs in a hardened program.

use core::arch::{asm, global_asm};
use core::sync::atomic::Ordering::Relaxed;

use tacit_abi::{ProgramHeader, tls};

use crate::elf::{PT_LOAD, RewrittenFile, Segment};
use crate::modules::Module;
use crate::stop::stop;
use crate::sys::{self, nr, page_down, page_up, peek, poke, symbol};
use crate::{cpu, folder, layout, lock, modules, signals, sweep, syscalls, thread};

global_asm!(
    ".globl tacit_start",
    "tacit_start:",
    // Nothing else relocates the runtime, and its relocations are all relative.
    "    lea rbx, [rip + tacit_image]",
    "    lea rsi, [rip + tacit_relocations]; lea rdi, [rip + tacit_relocations_end]",
    "2:  cmp rsi, rdi; jae 3f",
    "    mov rax, [rsi + 16]; add rax, rbx; mov rcx, [rsi]; mov [rbx + rcx], rax",
    "    add rsi, 24; jmp 2b",
    "3:  mov rdi, rsp; call {start}",
    "    mov rsp, rax; mov r11, rdx; xor edx, edx; xor ebp, ebp; jmp r11",
    // The thread header until the C library sets up its own.
    ".data; .balign 64; .globl tacit_first_header; .hidden tacit_first_header",
    "tacit_first_header: .zero {header}",
    ".text",
    start = sym start,
    header = const tls::END,
);

const AT_IGNORE: u64 = 1;
const AT_PHDR: u64 = 3;
const AT_PHNUM: u64 = 5;
const AT_BASE: u64 = 7;
const AT_ENTRY: u64 = 9;
const AT_HWCAP2: u64 = 26;
const AT_EXECFN: u64 = 31;
const AT_SYSINFO_EHDR: u64 = 33;

#[repr(C)]
struct Handover {
    stack: u64,
    entry: u64,
}

/// The stack as the kernel leaves it: argument count, arguments, environment, auxiliary vector.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct InitialStack(u64);

impl InitialStack {
    fn auxiliary_start(self) -> u64 {
        let environment = self.0 + 8 * (peek::<u64>(self.0) + 2);
        environment
            + 8 * ((environment..).step_by(8).take_while(|&at| peek::<u64>(at) != 0).count() as u64 + 1)
    }

    fn auxiliary_entries(self) -> impl Iterator<Item = u64> {
        (self.auxiliary_start()..).step_by(16).take_while(|&at| peek::<u64>(at) != 0)
    }

    fn entry(self, key: u64) -> Option<u64> {
        self.auxiliary_entries().find(|&at| peek::<u64>(at) == key)
    }

    fn get(self, key: u64) -> u64 {
        self.entry(key).map_or(0, |at| peek(at + 8))
    }

    fn set(self, key: u64, value: u64) {
        self.entry(key).into_iter().for_each(|at| poke(at + 8, value));
    }

    /// The program's path is the last thing on the stack.
    fn top(self) -> u64 {
        let path = self.get(AT_EXECFN);
        page_up(path + sys::string_at(path).len() as u64 + 1)
    }

    /// Copies everything to the top of a new stack of `size` bytes.
    fn moved(self, size: u64) -> Self {
        const GUARD: u64 = 1 << 20;
        let top = self.top();
        let Some(guard) = sys::map_zeros(0, GUARD + size, sys::PROT_NONE, sys::MAP_PRIVATE) else {
            stop!("out of memory for the stack");
        };
        sys::call(nr::MPROTECT, [guard + GUARD, size, sys::READ_WRITE]);
        let distance = (guard + GUARD + size).wrapping_sub(top);
        let vectors_end = self.auxiliary_entries().last().unwrap_or(self.0) + 16;
        for at in (self.0..top).step_by(8) {
            let word: u64 = peek(at);
            let points_here = at < vectors_end && (self.0..top).contains(&word);
            poke(at.wrapping_add(distance), if points_here { word.wrapping_add(distance) } else { word });
        }
        Self(self.0.wrapping_add(distance))
    }
}

extern "C" fn start(mut stack: InitialStack) -> Handover {
    cpu::check_features(stack.get(AT_HWCAP2));
    let (program, header) = modules::program();
    let first_header = symbol!("tacit_first_header");
    layout::reserve(first_header, header.keeps_secrecy != 0);
    thread::prepare(first_header, true);
    // SAFETY: the features were checked, and nothing uses `fs` yet.
    unsafe { asm!("wrfsbase {}", in(reg) first_header, options(nostack)) };

    lock::init();
    if header.masks_all != 0 {
        sweep::enable();
    }
    let stack_size = stack_size();
    if !layout::covers(stack.0, stack.top() - stack.0) {
        stack = stack.moved(stack_size);
    }
    layout::protect(stack.top() - stack_size, stack_size, sys::READ_WRITE);

    activate(&program, &header);
    signals::init();
    syscalls::init(stack.get(AT_SYSINFO_EHDR));

    // The vDSO writes memory behind the masks' back, so only the runtime calls it.
    stack.entry(AT_SYSINFO_EHDR).into_iter().for_each(|at| poke(at, AT_IGNORE));
    stack.set(AT_PHDR, program.base + header.segments.start);
    stack.set(AT_PHNUM, header.segments.len / size_of::<Segment>() as u64);
    stack.set(AT_ENTRY, program.base + header.entry);
    if header.loader.len == 0 {
        return Handover { stack: stack.0, entry: program.base + header.entry };
    }

    let fd = folder::open_loader(sys::string_at(stack.get(AT_EXECFN)), program.bytes(header.loader));
    let Some((base, entry)) = RewrittenFile::recognise(fd).and_then(|file| file.load()) else {
        stop!("the loader in the hardened folder is damaged; run `tacit verify` on the folder");
    };
    sys::call(nr::CLOSE, [fd]);
    folder::LOADER.store(base, Relaxed);
    stack.set(AT_BASE, base);
    add_search_path(&program, &header);
    Handover { stack: stack.0, entry }
}

/// How far the main stack may grow: its limit, or the room that the kernel leaves for raising it.
fn stack_size() -> u64 {
    const RLIMIT_STACK: u64 = 3;
    let mut limits = [0u64; 2];
    sys::call(nr::GETRLIMIT, [RLIMIT_STACK, sys::address_of_mut(&mut limits)]);
    page_down(limits[0].clamp(127 << 20, 16 << 30))
}

/// Sets up the masks of the program, which the kernel has mapped.
fn activate(program: &Module, header: &ProgramHeader) {
    for offset in (0..header.segments.len).step_by(size_of::<Segment>()) {
        let segment: Segment = peek(program.base + header.segments.start + offset);
        if segment.kind == PT_LOAD && segment.protection() & sys::PROT_WRITE != 0 {
            let (start, len) = segment.pages(program.base);
            layout::protect(start, len, sys::READ_WRITE);
        }
    }
    let text = program.header.text;
    let (from, to) = (program.base + program.header.text_masks, layout::mask_of(program.base + text.start));
    // The hole that the masks leave is filled, as the loader takes the program to have none.
    if sys::failed(sys::call(nr::MREMAP, [from, text.len, text.len, sys::MREMAP_TO_FIXED, to]))
        || sys::map_zeros(from, text.len, sys::PROT_READ, sys::MAP_PRIVATE | sys::MAP_FIXED).is_none()
    {
        stop!("cannot map the masks of the program's code");
    }
    layout::expect_reads(program.base + program.header.start, program.base + text.start);
    layout::expect_reads(program.base + text.start + text.len, program.original_end());
    modules::add(program.base, &program.header);
}

/// Has the loader look in the library folder first. It would be redirected there anyway, but this
/// way it records the copies' own paths, which is where debuggers find their symbols.
fn add_search_path(program: &Module, header: &ProgramHeader) {
    const DT_RPATH: u64 = 15;
    if header.search_path_entry == 0 {
        return;
    }
    let (entry, strings) = (program.base + header.search_path_entry, program.base + header.dynamic_strings);
    let [tag, offset]: [u64; 2] = peek(entry);
    let original = if tag == 0 { &[] } else { sys::string_at(strings + offset) };
    if let Some(path) = folder::search_path(original) {
        poke(entry, [DT_RPATH, path.wrapping_sub(strings)]);
    }
}
