//! What rewritten code, the files that hold it and the runtime agree on.

#![no_std]

/// Per-thread state, as offsets from `fs`. glibc leaves `START..END` of its thread header unused.
pub mod tls {
    /// The first byte of this state.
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
    /// The distance from a byte to its mask.
    pub const MASK_OFFSET: u32 = 0xe8;
    /// The complement of `SOLO`, in 16 bytes: the bits of its old mask that a public store keeps.
    pub const COMPANY: u32 = 0xf0;
    /// The address of the runtime's gate.
    pub const GATE: u32 = 0x100;
    /// The value of the `fs` base.
    pub const THREAD_POINTER: u32 = 0x108;
    /// No longer in use.
    #[deprecated = "the runtime keeps its signal state beside its own stack"]
    pub const SIGNALS: u32 = 0x110;
    /// The top of the stack on which the runtime serves this thread.
    pub const RUNTIME_STACK: u32 = 0x110;
    /// The program's stack pointer, while it is on that stack.
    pub const PROGRAM_STACK: u32 = 0x118;

    /// From here to `END` is scratch, which the runtime saves around a signal handler.
    pub const SCRATCH: u32 = 0x120;
    /// One of [`request`](crate::request).
    pub const REQUEST: u32 = 0x120;
    /// A request's argument.
    pub const ARGUMENT: u32 = 0x128;
    /// No longer in use.
    #[deprecated = "the gate's frame lies just below `RUNTIME_STACK`"]
    pub const FRAME: u32 = 0x130;
    /// A byte that is not zero while no other thread or process shares any memory, so that a store may
    /// change the masks of the bytes around it. It is no scratch.
    pub const WIDENS: u32 = 0x130;
    /// Once `WIDENS` is zero, a byte: the number of the [`zone`](crate::zone) that holds all shared memory,
    /// or `zone::ALL`. It is no scratch.
    pub const SHARED_ZONE: u32 = 0x131;
    /// The low 32 bits of the stack pointer when other code last called a crypto library, kept only once `WIDENS` is
    /// zero. The frames below it are that library's own. It is no scratch.
    pub const LIBRARY_STACK: u32 = 0x134;
    /// Ones while the `memcpy` in progress has a masked source, else zeros.
    pub const COPIES_SECRET: u32 = 0x138;
    /// A decoded operand, for instructions that have no register form or no register to spare.
    pub const OPERAND: u32 = 0x140;
    /// The room at `OPERAND`.
    pub const OPERAND_BYTES: usize = 32;
    /// The mask of the spill slots.
    pub const SPILL_MASK: u32 = 0x160;
    /// Registers that a template had to put in memory, masked. Each slot has 32 bytes.
    pub const SPILL_SLOTS: u32 = 0x180;
    /// How many of those there are.
    pub const SPILL_SLOT_COUNT: u32 = 8;
    /// Without masking, four words for the split stack of `non-transient`. The first is the routine that changes stacks.
    pub const STACK_SWITCH: u32 = 0x260;
    /// The first byte after this state.
    pub const END: u32 = 0x280;
    /// How many blocks of 16 bytes a function may take from the last spill slots, as [`homes`](crate::homes).
    pub const SALTED_SLOT_COUNT: u32 = 8;

    /// Where one of those is.
    pub const fn salted_slot(number: u32) -> u32 {
        END - 16 * (number + 1)
    }

    /// Words of glibc's thread header that never carry a mask: its two pointers to itself, the
    /// stack canary and the pointer guard.
    pub const PUBLIC_WORDS: [u32; 4] = [0, 0x10, 0x28, 0x30];
    /// Where glibc tells the kernel which robust mutex it is about to lock or unlock.
    pub const ROBUST_PENDING: u32 = 0x2f0;
}

/// Where masks lie, and how rewritten code reaches them.
pub mod masks {
    /// A mask lies this much further into its page than its byte does. A host that moves pages can compare any two
    /// blocks at one page offset, and a block of zeros equals its mask.
    pub const SHIFT: u64 = 2048;
    /// Added to the displacement of each operand behind `gs`, and taken off its base. A processor may forward a
    /// store to a load by base register and displacement alone, and would take a mask for its data.
    pub const DISPLACEMENT: i64 = -128;
    /// The prefixes of an `or` of zero into a byte, which asks whether that byte can be written. If it faults, the
    /// runtime skips it and sets the overflow flag.
    pub const PROBE: [u8; 2] = [0x3e; 2];
    /// The prefix of a vector store that fills blocks with fresh bytes, for tools that audit the writes.
    pub const SALT: [u8; 1] = [0x36];
}

/// A module's table of the places where an indirect jump may land. It consists of 32-bit words.
///
/// It starts with a pair for each group of bytes in the text: a bit for each place among them, and a position in the
/// table. Add to that position the number of bits from a place's own upwards. The word there is the signed distance
/// from the table to the place's copy.
pub mod jump_table {
    /// How many bytes a group has.
    pub const STRIDE: u64 = 32;
}

/// Where functions keep the slots of their stack frames, while their own code runs.
pub mod homes {
    /// A part of a module's original code, up to the next such part.
    #[repr(C)]
    #[derive(Clone, Copy, Debug)]
    #[non_exhaustive]
    pub struct Stretch {
        /// Its first address.
        pub start: u32,
        /// The first of its function's residents, by its position in the module's list.
        pub first: u32,
        /// How many residents that function has.
        pub count: u16,
        /// How far the stack pointer lies below the return address, before each of its instructions.
        pub depth: u16,
    }

    impl Stretch {
        /// From its fields, in their order.
        pub const fn new(start: u32, first: u32, count: u16, depth: u16) -> Self {
            Self { start, first, count, depth }
        }
    }

    /// A slot, or a register, that is not where the original has it.
    #[repr(C)]
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    #[non_exhaustive]
    pub struct Resident {
        /// One of the constants of this type.
        pub kind: u8,
        /// That of its vector, or of its salted block.
        pub number: u8,
        /// A slot's offset from the return address, or a register's number.
        pub place: i16,
        /// Four or eight.
        pub bytes: u16,
    }

    impl Resident {
        /// A slot that is in the frame, but whose mask does not apply.
        pub const IN_PLACE: u8 = 0;
        /// A slot in the low bytes of a vector register.
        pub const IN_VECTOR: u8 = 1;
        /// A slot in the low bytes of a `tls::salted_slot`.
        pub const SALTED: u8 = 2;
        /// A general register in the low bytes of a vector register.
        pub const SPARE: u8 = 3;

        /// From its fields, in their order.
        pub const fn new(kind: u8, number: u8, place: i16, bytes: u8) -> Self {
            Self { kind, number, place, bytes: bytes as u16 }
        }
    }
}

/// The address space, in parts that one shift tells apart. Mappings that other processes can reach go in one.
pub mod zone {
    /// An address's zone is its bits from this one on.
    pub const BITS: u32 = 40;
    /// No zone has this number. It says that any address may be shared, as with threads.
    pub const ALL: u8 = 0x80;
}

/// What rewritten code asks of the gate, in the low byte of `tls::REQUEST`.
pub mod request {
    /// The `syscall` instruction follows. The runtime has it skipped by leaving zero in rcx.
    pub const SYSCALL: u32 = 0;
    /// Answer the `cpuid` instruction, without the features that are hidden.
    pub const CPUID: u32 = 1;
    /// Clear the masks at the argument, keeping the values. The size is in the upper bytes.
    pub const UNMASK: u32 = 2;
    /// As `UNMASK`, for the area that `xsave` or `xrstor` is about to use.
    pub const UNMASK_XSAVE: u32 = 3;
    /// The instruction at the argument has no template.
    pub const UNSUPPORTED: u32 = 4;
    /// Control was about to go where no code was found.
    pub const UNDISCOVERED: u32 = 5;
    /// If rdi points into rewritten code, replace it by the original's address.
    pub const ORIGINAL_ADDRESS: u32 = 6;
    /// Do the same to each of the esi addresses in the array at rdi.
    pub const ORIGINAL_ADDRESSES: u32 = 7;

    /// The length of a request's code up to the gate's return: it names the request, changes stacks
    /// and calls.
    pub const CALL_BYTES: u64 = 38;
    /// The length of the rest, which changes back to the program's stack.
    pub const RETURN_BYTES: u64 = 9;
}

/// The memory that the runtime keeps for each thread, around `tls::RUNTIME_STACK`.
pub mod thread_area {
    /// Its stack for signals, and then its stack for requests.
    pub const BELOW: u64 = 64 << 10;
    /// Its state, and then buffers for system calls.
    pub const ABOVE: u64 = 80 << 10;
}

/// The `si_code` of a SIGTRAP by which the tracer stands in for the trap flag.
pub const TRACER_STEP: i32 = -0x7ac;

/// How far below the stack pointer a function may keep data.
pub const RED_ZONE: u32 = 128;

/// The first bytes of a [`ModuleHeader`].
pub const MAGIC: [u8; 8] = *b"\0Tacit\x001";

/// The folder beside a hardened program that holds its loader and libraries.
pub const LIBRARY_FOLDER: &str = "lib";

/// A range of a module's ELF virtual addresses.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Span {
    /// The first address.
    pub start: u64,
    /// In bytes.
    pub len: u64,
}

impl Span {
    /// Whether the address lies in the range.
    pub const fn contains(self, address: u64) -> bool {
        address.wrapping_sub(self.start) < self.len
    }
}

/// Opens the last loadable segment of every rewritten file.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct ModuleHeader {
    /// Always [`MAGIC`].
    pub magic: [u8; 8],
    /// Where this header is.
    pub address: u64,
    /// The file's name, for messages.
    pub name: Span,
    /// The module's lowest address.
    pub start: u64,
    /// The pages that may hold masks. Loads from the module's other pages skip decoding.
    pub writable: Span,
    /// The pages from the first original code to the last. That code is now trampolines and traps.
    pub text: Span,
    /// Masks under which `text` decodes to its original bytes, for the data kept in it. They start
    /// `masks::SHIFT` into a page, and the rest of their first and last pages is zero.
    pub text_masks: u64,
    /// Leads from `text` to its copy, as [`jump_table`] describes.
    pub jump_table: u64,
    /// The new code.
    pub code: Span,
    /// One bit for each byte of `code`: set where a signal handler may run.
    pub safe_points: u64,
    /// For tools: the way back from `code` to the original addresses.
    pub origins: Span,
}

/// What the runtime needs to show a signal handler the original's addresses. Every module has it
/// `SignalTables::OFFSET` bytes after its header.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct SignalTables {
    /// An `OriginMark` for every `OriginMark::SPACING` bytes of the module's code.
    pub origin_marks: u64,
    /// One bit for each byte of `text`: set where an instruction's template has some of the program's
    /// registers parked or spilled.
    pub borrowing: u64,
    /// `homes::Stretch` records, in order.
    pub stretches: Span,
    /// `homes::Resident` records.
    pub residents: u64,
}

impl SignalTables {
    /// Leaves room for the `ProgramHeader`.
    pub const OFFSET: u64 = 512;

    /// From its fields, in their order.
    pub const fn new(origin_marks: u64, borrowing: u64, stretches: Span, residents: u64) -> Self {
        Self { origin_marks, borrowing, stretches, residents }
    }
}

/// A place from which `ModuleHeader::origins` can be read without reading all before it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct OriginMark {
    /// Where the next pair starts in `origins`.
    pub position: u32,
    /// The offset in the code of the piece before that pair, and its original's address.
    pub offset: u32,
    /// The address of that piece's original.
    pub original: u32,
}

impl OriginMark {
    /// The bytes of code from one mark to the next.
    pub const SPACING: u64 = 1024;

    /// From its fields, in their order.
    pub const fn new(position: u32, offset: u32, original: u32) -> Self {
        Self { position, offset, original }
    }
}

/// Follows the `ModuleHeader` of the program.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct ProgramHeader {
    /// Where the program itself starts, once the runtime and the loader are done.
    pub entry: u64,
    /// The program headers that the loader is shown. Unlike the file's, they name an interpreter.
    pub segments: Span,
    /// The loader's file name in `LIBRARY_FOLDER`; empty for a static program.
    pub loader: Span,
    /// `Redirect` records.
    pub redirects: Span,
    /// The entry of the dynamic section that may become `DT_RPATH`: the run path or an unused one. Or zero.
    pub search_path_entry: u64,
    /// The address of the dynamic section's strings.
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

/// More of the program's settings, `ProgramExtras::OFFSET` bytes after its `ModuleHeader`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct ProgramExtras {
    /// Non-zero if the program is shown AVX-512, which its templates then use too.
    pub needs_avx512: u64,
    /// A `Redirect` for each program of the folder: its original's path, and its file name.
    pub programs: Span,
    /// The path that the original was started by. It is empty unless the program finds its files from there.
    pub started_as: Span,
    /// Likewise, that path with its links resolved.
    pub own_file: Span,
}

impl ProgramExtras {
    /// Leaves room for the `SignalTables`.
    pub const OFFSET: u64 = 1024;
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
