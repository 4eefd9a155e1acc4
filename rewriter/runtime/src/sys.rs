//! Raw system calls, and the kernel's constants.

use core::arch::asm;

pub mod nr {
    pub const WRITE: u64 = 1;
    pub const CLOSE: u64 = 3;
    pub const STAT: u64 = 4;
    pub const MMAP: u64 = 9;
    pub const MPROTECT: u64 = 10;
    pub const MUNMAP: u64 = 11;
    pub const BRK: u64 = 12;
    pub const SIGACTION: u64 = 13;
    pub const SIGPROCMASK: u64 = 14;
    pub const SIGRETURN: u64 = 15;
    pub const IOCTL: u64 = 16;
    pub const PREAD: u64 = 17;
    pub const SCHED_YIELD: u64 = 24;
    pub const MREMAP: u64 = 25;
    pub const MADVISE: u64 = 28;
    pub const SHMAT: u64 = 30;
    pub const SHMCTL: u64 = 31;
    pub const GETPID: u64 = 39;
    pub const SETSOCKOPT: u64 = 54;
    pub const CLONE: u64 = 56;
    pub const FORK: u64 = 57;
    pub const SHMDT: u64 = 67;
    pub const FCNTL: u64 = 72;
    pub const GETCWD: u64 = 79;
    pub const READLINK: u64 = 89;
    pub const GETRLIMIT: u64 = 97;
    pub const MLOCKALL: u64 = 151;
    pub const PRCTL: u64 = 157;
    pub const ARCH_PRCTL: u64 = 158;
    pub const GETTID: u64 = 186;
    pub const FUTEX: u64 = 202;
    pub const EXIT_GROUP: u64 = 231;
    pub const TGKILL: u64 = 234;
    pub const OPENAT: u64 = 257;
    pub const TGSIGQUEUEINFO: u64 = 297;
    pub const GETRANDOM: u64 = 318;
    pub const PKEY_MPROTECT: u64 = 329;
    pub const RSEQ: u64 = 334;
    pub const CLONE3: u64 = 435;
}

pub const PAGE: u64 = 4096;
pub const PROT_NONE: u64 = 0;
pub const PROT_READ: u64 = 1;
pub const PROT_WRITE: u64 = 2;
pub const PROT_EXEC: u64 = 4;
pub const READ_WRITE: u64 = PROT_READ | PROT_WRITE;
pub const MAP_SHARED: u64 = 1;
pub const MAP_PRIVATE: u64 = 2;
pub const MAP_FIXED: u64 = 0x10;
pub const MAP_ANONYMOUS: u64 = 0x20;
pub const MAP_NORESERVE: u64 = 0x4000;
pub const MAP_FIXED_NOREPLACE: u64 = 0x10_0000;
pub const MREMAP_TO_FIXED: u64 = 3;
pub const AT_FDCWD: u64 = -100i64 as u64;
pub const SIGTRAP: u64 = 5;
pub const SIGABRT: u64 = 6;
pub const SIGSEGV: u64 = 11;
pub const EINTR: u64 = -4i64 as u64;
pub const ENOMEM: u64 = -12i64 as u64;
pub const EFAULT: u64 = -14i64 as u64;
pub const EINVAL: u64 = -22i64 as u64;
pub const ENOSYS: u64 = -38i64 as u64;

pub fn failed(result: u64) -> bool {
    result > -4096i64 as u64
}

pub fn checked(result: u64) -> Option<u64> {
    (!failed(result)).then_some(result)
}

pub fn page_down(address: u64) -> u64 {
    address & !(PAGE - 1)
}

pub fn page_up(address: u64) -> u64 {
    page_down(address.wrapping_add(PAGE - 1))
}

pub fn call<const N: usize>(number: u64, given: [u64; N]) -> u64 {
    let argument = |index: usize| given.get(index).copied().unwrap_or(0);
    let result;
    // SAFETY: callers pass the program's own requests, or buffers of the stated size. The memory
    // that calls map and unmap is never borrowed by the runtime.
    unsafe {
        asm!("syscall", inlateout("rax") number => result, in("rdi") argument(0), in("rsi") argument(1),
             in("rdx") argument(2), in("r10") argument(3), in("r8") argument(4), in("r9") argument(5),
             lateout("rcx") _, lateout("r11") _, options(nostack));
    }
    result
}

pub fn address_of<T>(value: &T) -> u64 {
    core::ptr::from_ref(value) as u64
}

pub fn address_of_mut<T>(value: &mut T) -> u64 {
    core::ptr::from_mut(value) as u64
}

/// Maps zero pages that cost nothing until written. `flags` says shared or private, and where.
pub fn map_zeros(address: u64, len: u64, protection: u64, flags: u64) -> Option<u64> {
    checked(call(nr::MMAP, [address, len, protection, flags | MAP_ANONYMOUS | MAP_NORESERVE, !0, 0]))
}

pub fn read_at<T: Default>(fd: u64, offset: u64) -> Option<T> {
    let mut value = T::default();
    let len = size_of::<T>() as u64;
    (call(nr::PREAD, [fd, address_of_mut(&mut value), len, offset]) == len).then_some(value)
}

pub fn set_signal_mask(mask: u64) {
    const SIG_SETMASK: u64 = 2;
    call(nr::SIGPROCMASK, [SIG_SETMASK, address_of(&mask), 0, 8]);
}

/// Takes the default, fatal action of `signal`.
pub fn die_of(signal: u64) -> ! {
    call(nr::SIGACTION, [signal, address_of(&[0u64; 4]), 0, 8]);
    call(nr::TGKILL, [call(nr::GETPID, []), call(nr::GETTID, []), signal]);
    set_signal_mask(!(1 << (signal - 1)));
    loop {
        call(nr::EXIT_GROUP, [128 + signal]);
    }
}

/// Reads memory as it is, without decoding.
pub fn peek<T: Copy>(address: u64) -> T {
    // SAFETY: `T` is plain data everywhere this is used. A bad address faults into the runtime's
    // handler, which fails the system call in progress or stops the program.
    unsafe { (address as *const Unaligned<T>).read_volatile().0 }
}

/// Writes memory as it is, without touching its mask.
pub fn poke<T: Copy>(address: u64, value: T) {
    // SAFETY: as for `peek`; the runtime holds no reference to the memory that it pokes.
    unsafe { (address as *mut Unaligned<T>).write_volatile(Unaligned(value)) }
}

#[repr(C, packed)]
struct Unaligned<T>(T);

/// Unmasked bytes that stay mapped and unchanged while they are in use.
pub fn bytes_at<'a>(address: u64, len: u64) -> &'a [u8] {
    // SAFETY: callers name strings in a module's headers, or ones passed to a system call.
    unsafe { core::slice::from_raw_parts(address as *const u8, len as usize) }
}

/// As `bytes_at`, up to a NUL.
pub fn string_at<'a>(address: u64) -> &'a [u8] {
    bytes_at(address, (0..).take_while(|&index| peek::<u8>(address + index) != 0).count() as u64)
}

/// The address of a symbol that assembly or the linker script defines.
macro_rules! symbol {
    ($name:literal) => {{
        let address: u64;
        // SAFETY: only computes an address.
        unsafe { core::arch::asm!(concat!("lea {}, [rip + ", $name, "]"), out(reg) address, options(pure, nomem, nostack)) };
        address
    }};
}
pub(crate) use symbol;
