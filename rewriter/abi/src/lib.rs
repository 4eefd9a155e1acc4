//! What rewritten code, the files that hold it and the runtime agree on.

#![no_std]

/// Per-thread state, as offsets from `fs`. glibc leaves `START..END` of its thread header unused.
pub mod tls {
    pub const START: u32 = 0x80;
    /// 32 bytes that have never served as a mask. Whoever uses them advances them.
    pub const HOME: u32 = 0x80;
    /// The AES round key that advances `HOME`.
    pub const HOME_KEY: u32 = 0xa0;
    /// The AES round key that draws masks from a register seeded from `HOME`.
    pub const DRAW_KEY: u32 = 0xb0;
    /// Two lanes of xorshift128+ state.
    pub const XORSHIFT: u32 = 0xc0;
    /// Ones while nothing else can access this thread's memory, then zeros.
    pub const SOLO: u32 = 0xe0;
    /// The value of the `gs` base.
    pub const MASK_OFFSET: u32 = 0xe8;
    /// The address of the runtime's gate.
    pub const GATE: u32 = 0x100;
    /// The value of the `fs` base.
    pub const THREAD_POINTER: u32 = 0x108;
    /// 16 bytes for the runtime's signal handling.
    pub const SIGNALS: u32 = 0x110;

    /// From here to `END` is scratch, which the runtime saves around a signal handler.
    pub const SCRATCH: u32 = 0x120;
    pub const REQUEST: u32 = 0x120;
    /// A request's argument, or the target of an indirect jump that has no register to spare.
    pub const ARGUMENT: u32 = 0x128;
    /// The registers that the gate saved last.
    pub const FRAME: u32 = 0x130;
    /// Ones while the `memcpy` in progress has a masked source, else zeros.
    pub const COPIES_SECRET: u32 = 0x138;
    /// A decoded operand, for instructions that have no register form.
    pub const OPERAND: u32 = 0x140;
    pub const OPERAND_BYTES: usize = 32;
    /// The mask of the spill slots.
    pub const SPILL_MASK: u32 = 0x160;
    pub const SPILL_SLOTS: u32 = 0x180;
    pub const SPILL_SLOT_COUNT: u32 = 8;
    pub const END: u32 = 0x280;

    /// Words of glibc's thread header that never carry a mask: its two pointers to itself, the
    /// stack canary and the pointer guard.
    pub const PUBLIC_WORDS: [u32; 4] = [0, 0x10, 0x28, 0x30];
}

/// What rewritten code asks of the gate, in the low byte of `tls::REQUEST`.
pub mod request {
    /// The `syscall` instruction follows the call. The runtime skips it, or lets it run.
    pub const SYSCALL: u32 = 0;
    pub const CPUID: u32 = 1;
    /// Clear the masks at the argument, keeping the values. The size is in the upper bytes.
    pub const UNMASK: u32 = 2;
    /// As `UNMASK`, for the area that `xsave` or `xrstor` is about to use.
    pub const UNMASK_XSAVE: u32 = 3;
    /// The instruction at the argument has no template.
    pub const UNSUPPORTED: u32 = 4;
    /// Control was about to go where no code was found.
    pub const UNDISCOVERED: u32 = 5;
}

/// The gate is called with the stack pointer lowered by this much, and raises it on return.
pub const RED_ZONE: u32 = 128;

pub const MAGIC: [u8; 8] = *b"\0Tacit\x001";

/// The folder beside a hardened program that holds its loader and libraries.
pub const LIBRARY_FOLDER: &str = "lib";

/// A range of a module's ELF virtual addresses.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Span {
    pub start: u64,
    pub len: u64,
}

impl Span {
    pub const fn contains(self, address: u64) -> bool {
        address.wrapping_sub(self.start) < self.len
    }
}

/// Opens the last loadable segment of every rewritten file.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct ModuleHeader {
    pub magic: [u8; 8],
    /// Where this header is.
    pub address: u64,
    pub name: Span,
    /// The module's lowest address.
    pub start: u64,
    /// The pages that may hold masks. Loads from the module's other pages skip decoding.
    pub writable: Span,
    /// The pages of original code. They now hold trampolines and traps.
    pub text: Span,
    /// Masks under which `text` decodes to its original bytes, for the data kept in it.
    pub text_masks: u64,
    /// For each byte of `text`, the 32-bit offset in `code` of its copy, or zero.
    pub jump_table: u64,
    pub code: Span,
    /// One bit for each byte of `code`: set where a signal handler may run.
    pub safe_points: u64,
    /// For tools: the way back from `code` to the original addresses.
    pub origins: Span,
}

/// Follows the `ModuleHeader` of the program.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct ProgramHeader {
    pub entry: u64,
    /// The program headers that the loader is shown. Unlike the file's, they name an interpreter.
    pub segments: Span,
    /// The loader's file name in `LIBRARY_FOLDER`; empty for a static program.
    pub loader: Span,
    /// `Redirect` records.
    pub redirects: Span,
    /// The entry of the dynamic section that may become `DT_RPATH`: the run path or an unused one. Or zero.
    pub search_path_entry: u64,
    pub dynamic_strings: u64,
    /// One bit for each system call whose output is masked on arrival.
    pub secret_syscalls: [u64; 8],
    /// Non-zero if the thread header is glibc's, so that `tls` fits in it.
    pub uses_glibc: u64,
    /// Non-zero if every store was taken for a secret one.
    pub masks_all: u64,
    /// Non-zero at level `base`, where a third buffer says whether each mask applies.
    pub keeps_secrecy: u64,
}

/// Sends the loader to a rewritten copy. Both strings end in a NUL.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Redirect {
    /// A path, or a bare name that stands for that file in any folder.
    pub original: Span,
    /// A path within `LIBRARY_FOLDER`.
    pub copy: Span,
}
