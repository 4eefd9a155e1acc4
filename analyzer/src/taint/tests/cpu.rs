//! Runs one instruction on the real CPU, from a given state.

use std::arch::global_asm;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};
use std::{mem, ptr};

/// A state's bytes: an `xsave` area, the general registers, a byte for each flag, memory, and what AVX-512 adds.
pub const X87_STATUS: Range<usize> = 0..6;
pub const MXCSR: Range<usize> = 24..28;
pub const X87_REGISTERS: Range<usize> = 32..160;
pub const XMM: Range<usize> = 160..416;
pub const XSAVE_HEADER: Range<usize> = 512..576;
pub const YMM_HIGH: Range<usize> = 576..832;
pub const GENERAL: Range<usize> = 832..960;
pub const FLAGS: Range<usize> = 960..967;
pub const MEMORY: Range<usize> = 1024..2048;
pub const ZMM_HIGH: Range<usize> = 2048..2560;
pub const MORE_ZMM: Range<usize> = 2560..3584;
pub const OPMASKS: Range<usize> = 3584..3648;
pub const STATE_BYTES: usize = OPMASKS.end;
const WIDE_BYTES: usize = STATE_BYTES - ZMM_HIGH.start;

/// Where `rflags` has each flag, in the order of `RflagsBits`.
const FLAG_BITS: [u32; 7] = [11, 7, 6, 4, 0, 2, 10];
/// Where a taken branch goes, from the start of the code.
pub const BRANCH_TARGET: u64 = 64;
const PAGE: usize = 4096;

#[derive(Clone)]
pub struct State(pub [u8; STATE_BYTES]);

impl State {
    pub fn word(&self, at: usize) -> u64 {
        u64::from_le_bytes(self.0[at..at + 8].try_into().unwrap())
    }

    pub fn set_word(&mut self, at: usize, value: u64) {
        self.0[at..at + 8].copy_from_slice(&value.to_le_bytes());
    }
}

#[repr(C, align(64))]
struct Exchange {
    registers: [u8; GENERAL.end],
    rflags: u64,
    own_stack: u64,
    code: u64,
    outcome: u64,
    has_avx512: u64,
    wide: [u8; WIDE_BYTES],
}

const FELL_THROUGH: u64 = 0;
const BRANCHED: u64 = 1;
const FAULTED: u64 = 2;

static mut EXCHANGE: Exchange = Exchange {
    registers: [0; GENERAL.end],
    rflags: 0,
    own_stack: 0,
    code: 0,
    outcome: 0,
    has_avx512: 0,
    wide: [0; WIDE_BYTES],
};

global_asm!(
    ".macro each_register operation",
    ".set position, {general}",
    ".irp name, rax,rcx,rdx,rbx,rsp,rbp,rsi,rdi,r8,r9,r10,r11,r12,r13,r14,r15",
    "\\operation \\name",
    ".set position, position + 8",
    ".endr",
    ".endm",
    ".macro load_register name; mov {x}+position(%rip), %\\name; .endm",
    ".macro save_register name; mov %\\name, {x}+position(%rip); .endm",
    ".globl probe_enter, probe_fell_through, probe_branched, probe_faulted",
    "probe_enter:",
    ".irp name, rbx,rbp,r12,r13,r14,r15; push %\\name; .endr",
    "mov %rsp, {x}+{own_stack}(%rip)",
    "mov $7, %eax; xor %edx, %edx; xrstor64 {x}(%rip)",
    "cmpq $0, {x}+{has_avx512}(%rip); je 1f",
    ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15; vinserti64x4 $1, {x}+{wide}+32*\\n(%rip), %zmm\\n, %zmm\\n; .endr",
    ".irp n, 16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31; vmovdqu64 {x}+{wide}-512+64*\\n(%rip), %zmm\\n; .endr",
    ".irp n, 0,1,2,3,4,5,6,7; kmovq {x}+{wide}+1536+8*\\n(%rip), %k\\n; .endr",
    "1: pushq {x}+{rflags}(%rip); popfq",
    "each_register load_register",
    "jmp *{x}+{code}(%rip)",
    "probe_faulted: movq ${faulted}, {x}+{outcome}(%rip); jmp probe_fell_through",
    "probe_branched: movq ${branched}, {x}+{outcome}(%rip)",
    "probe_fell_through:",
    "each_register save_register",
    "mov {x}+{own_stack}(%rip), %rsp",
    "pushfq; popq {x}+{rflags}(%rip); cld",
    "mov $7, %eax; xor %edx, %edx; xsave64 {x}(%rip)",
    "cmpq $0, {x}+{has_avx512}(%rip); je 1f",
    ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15; vextracti64x4 $1, %zmm\\n, {x}+{wide}+32*\\n(%rip); .endr",
    ".irp n, 16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31; vmovdqu64 %zmm\\n, {x}+{wide}-512+64*\\n(%rip); .endr",
    ".irp n, 0,1,2,3,4,5,6,7; kmovq %k\\n, {x}+{wide}+1536+8*\\n(%rip); .endr",
    "1: fninit; vzeroall; pushq $0x1f80; ldmxcsr (%rsp); pop %rax",
    ".irp name, r15,r14,r13,r12,rbp,rbx; pop %\\name; .endr",
    "ret",
    x = sym EXCHANGE,
    general = const GENERAL.start,
    rflags = const mem::offset_of!(Exchange, rflags),
    own_stack = const mem::offset_of!(Exchange, own_stack),
    code = const mem::offset_of!(Exchange, code),
    outcome = const mem::offset_of!(Exchange, outcome),
    has_avx512 = const mem::offset_of!(Exchange, has_avx512),
    wide = const mem::offset_of!(Exchange, wide),
    faulted = const FAULTED,
    branched = const BRANCHED,
    options(att_syntax),
);

unsafe extern "C" {
    fn probe_enter();
    fn probe_fell_through();
    fn probe_branched();
    fn probe_faulted();
}

extern "C" fn on_fault(signal: i32, _: *mut libc::siginfo_t, context: *mut libc::ucontext_t) {
    // SAFETY: the kernel passes a valid context, and only the thread that faulted writes `code`.
    unsafe {
        let rip = &mut (*context).uc_mcontext.gregs[libc::REG_RIP as usize];
        if *rip as u64 == EXCHANGE.code {
            *rip = probe_faulted as *const () as i64;
        } else {
            libc::signal(signal, libc::SIG_DFL);
        }
    }
}

/// A page of code, and far from it a page of data between inaccessible ones.
pub struct Cpu {
    code: *mut u8,
    memory: *mut u8,
    _only_user: MutexGuard<'static, ()>,
}

impl Cpu {
    pub fn new() -> Self {
        static IN_USE: Mutex<()> = Mutex::new(());
        const RESERVED: usize = 1 << 36;
        const HANDLER_STACK: usize = 1 << 17;
        let only_user = IN_USE.lock().unwrap();
        // SAFETY: the calls get valid structures, and change only a new mapping that is never unmapped.
        unsafe {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
            let start = libc::mmap(ptr::null_mut(), RESERVED, libc::PROT_NONE, flags, -1, 0);
            assert_ne!(start, libc::MAP_FAILED);
            let (code, stack, data) = (start, start.add(PAGE), start.add(RESERVED / 2));
            let writable = libc::PROT_READ | libc::PROT_WRITE;
            assert_eq!(libc::mprotect(code, PAGE, writable | libc::PROT_EXEC), 0);
            assert_eq!(libc::mprotect(stack, HANDLER_STACK, writable), 0);
            assert_eq!(libc::mprotect(data, PAGE, writable), 0);

            libc::sigaltstack(
                &libc::stack_t { ss_sp: stack, ss_flags: 0, ss_size: HANDLER_STACK },
                ptr::null_mut(),
            );
            let mut action: libc::sigaction = mem::zeroed();
            action.sa_sigaction = on_fault as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            for signal in [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL] {
                libc::sigaction(signal, &action, ptr::null_mut());
            }
            Self { code: code.cast(), memory: data.cast(), _only_user: only_user }
        }
    }

    pub fn code_address(&self) -> u64 {
        self.code as u64
    }

    pub fn memory_address(&self) -> u64 {
        self.memory as u64
    }

    pub fn load(&mut self, instruction: &[u8]) {
        let jump_to = |exit: unsafe extern "C" fn()| {
            [&[0xff, 0x25, 0, 0, 0, 0][..], &(exit as usize).to_le_bytes()].concat()
        };
        let mut code = [instruction, &jump_to(probe_fell_through)].concat();
        code.resize(BRANCH_TARGET as usize, 0xcc);
        code.extend(jump_to(probe_branched));
        // SAFETY: the page is ours and writable, and the code is much shorter.
        unsafe { self.code.copy_from(code.as_ptr(), code.len()) };
    }

    /// The state afterwards, and whether a branch was taken. `None` after a fault.
    pub fn run(&mut self, input: &State) -> Option<(State, bool)> {
        let mut output = input.clone();
        let exchange = &raw mut EXCHANGE;
        // SAFETY: the mutex makes this the only user of the exchange. The probe restores all that the ABI
        // requires. The generator aims the instruction at our page, and a miss finds inaccessible ones.
        unsafe {
            self.memory.write_bytes(0, PAGE);
            self.memory.copy_from(input.0[MEMORY].as_ptr(), MEMORY.len());
            let flags = FLAG_BITS.iter().zip(&input.0[FLAGS]);
            exchange.write(Exchange {
                registers: input.0[..GENERAL.end].try_into().unwrap(),
                rflags: flags.map(|(bit, byte)| u64::from(byte & 1) << bit).sum(),
                own_stack: 0,
                code: self.code as u64,
                outcome: FELL_THROUGH,
                has_avx512: is_x86_feature_detected!("avx512bw").into(),
                wide: input.0[ZMM_HIGH.start..].try_into().unwrap(),
            });
            probe_enter();
            let Exchange { registers, rflags, outcome, wide, .. } = exchange.read();
            output.0[ZMM_HIGH.start..].copy_from_slice(&wide);
            output.0[..GENERAL.end].copy_from_slice(&registers);
            output.0[FLAGS].copy_from_slice(&FLAG_BITS.map(|bit| (rflags >> bit & 1) as u8));
            self.memory.copy_to(output.0[MEMORY].as_mut_ptr(), MEMORY.len());
            (outcome != FAULTED).then_some((output, outcome == BRANCHED))
        }
    }
}
