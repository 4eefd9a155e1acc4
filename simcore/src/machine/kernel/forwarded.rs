//! The system calls that the host answers. A table says what each argument is, and buffers are
//! copied in and out of the guest.

use libc::*;

use self::Argument::*;
use super::{Arguments, Errno, Reply};
use crate::machine::Machine;
use crate::machine::memory::WRITE;

/// Longer reads and writes are cut short, as Linux itself does near 2 GiB.
pub const LONGEST_TRANSFER: u64 = 256 << 20;

#[derive(Clone, Copy)]
enum Argument {
    Value,
    Fd,
    /// The directory for the path that follows.
    Directory,
    Path,
    /// A string that is not looked up.
    Text,
    /// A buffer whose length is the next argument. The call returns how much of an output it filled.
    Input,
    Output,
    /// A structure of so many bytes, or null.
    Reads(usize),
    Writes(usize),
    Updates(usize),
}

const STAT: Argument = Writes(size_of::<stat>());
const STATFS: Argument = Writes(size_of::<statfs>());
/// The kernel's `termios` is shorter than the C library's.
const TERMIOS_BYTES: usize = 36;

#[allow(non_upper_case_globals, reason = "libc's names for the calls")]
fn signature(number: i64, second: u64) -> Option<&'static [Argument]> {
    Some(match number {
        SYS_read | SYS_getdents64 => &[Fd, Output, Value],
        SYS_write => &[Fd, Input, Value],
        SYS_pread64 => &[Fd, Output, Value, Value],
        SYS_pwrite64 => &[Fd, Input, Value, Value],
        SYS_lseek | SYS_fchown => &[Fd, Value, Value],
        SYS_fadvise64 | SYS_fallocate => &[Fd, Value, Value, Value],
        SYS_fsync | SYS_fdatasync => &[Fd],
        SYS_ftruncate | SYS_fchmod | SYS_flock => &[Fd, Value],
        SYS_sendfile => &[Fd, Fd, Updates(8), Value],
        SYS_fstat => &[Fd, STAT],
        SYS_stat | SYS_lstat => &[Path, STAT],
        SYS_newfstatat => &[Directory, Path, STAT, Value],
        SYS_statx => &[Directory, Path, Value, Value, Writes(256)],
        SYS_statfs => &[Path, STATFS],
        SYS_fstatfs => &[Fd, STATFS],
        SYS_access | SYS_mkdir | SYS_chmod | SYS_truncate => &[Path, Value],
        SYS_chown | SYS_lchown => &[Path, Value, Value],
        SYS_unlink | SYS_rmdir => &[Path],
        SYS_rename | SYS_link => &[Path, Path],
        SYS_symlink => &[Text, Path],
        SYS_symlinkat => &[Text, Directory, Path],
        SYS_faccessat | SYS_mkdirat | SYS_unlinkat | SYS_fchmodat => &[Directory, Path, Value],
        SYS_faccessat2 => &[Directory, Path, Value, Value],
        SYS_fchownat => &[Directory, Path, Value, Value, Value],
        SYS_renameat => &[Directory, Path, Directory, Path],
        SYS_renameat2 | SYS_linkat => &[Directory, Path, Directory, Path, Value],
        SYS_utimensat => &[Directory, Path, Reads(32), Value],
        SYS_readlink => &[Path, Output, Value],
        SYS_readlinkat => &[Directory, Path, Output, Value],
        SYS_fsetxattr => &[Fd, Text, Input, Value, Value],
        SYS_getxattr | SYS_lgetxattr => &[Path, Text, Output, Value],
        SYS_fgetxattr => &[Fd, Text, Output, Value],
        SYS_listxattr | SYS_llistxattr => &[Path, Output, Value],
        SYS_flistxattr => &[Fd, Output, Value],
        SYS_getuid | SYS_geteuid | SYS_getgid | SYS_getegid => &[],
        SYS_getresuid | SYS_getresgid => &[Writes(4), Writes(4), Writes(4)],
        SYS_uname => &[Writes(size_of::<utsname>())],
        SYS_fcntl => match second as i32 {
            F_GETFL | F_SETFL | F_GETPIPE_SZ | F_SETPIPE_SZ => &[Fd, Value, Value],
            F_GETLK | F_OFD_GETLK => &[Fd, Value, Updates(size_of::<flock>())],
            F_SETLK | F_SETLKW | F_OFD_SETLK | F_OFD_SETLKW => &[Fd, Value, Reads(size_of::<flock>())],
            _ => return None,
        },
        SYS_ioctl => match Ioctl::from(second as u32) {
            TCGETS => &[Fd, Value, Writes(TERMIOS_BYTES)],
            TCSETS | TCSETSW | TCSETSF => &[Fd, Value, Reads(TERMIOS_BYTES)],
            TIOCGWINSZ => &[Fd, Value, Writes(size_of::<winsize>())],
            FIONREAD | TIOCGPGRP => &[Fd, Value, Writes(4)],
            _ => return None,
        },
        _ => return None,
    })
}

/// # Safety
/// Every pointer among the arguments must be valid for what the call does with it.
pub(super) unsafe fn host_call(number: i64, [a, b, c, d, e, f]: Arguments) -> Reply {
    // SAFETY: the caller's promise.
    let result = unsafe { syscall(number, a, b, c, d, e, f) };
    if result < 0 { Err(std::io::Error::last_os_error().into()) } else { Ok(result as u64) }
}

impl Machine {
    pub(super) fn forwarded_call(&mut self, number: i64, arguments: Arguments) -> Option<Reply> {
        match signature(number, arguments[1]) {
            Some(signature) => Some(self.forward(number, signature, arguments)),
            // What a file says to a request that it does not know.
            None => (number == SYS_ioctl).then_some(Err(Errno(ENOTTY))),
        }
    }

    fn forward(&mut self, number: i64, signature: &[Argument], mut guest: Arguments) -> Reply {
        let mut host = [0; 6];
        let mut buffers: [Vec<u8>; 6] = Default::default();
        let mut directory = AT_FDCWD as u64;
        for (index, &kind) in signature.iter().enumerate() {
            let (value, buffer) = (guest[index], &mut buffers[index]);
            match kind {
                Value => host[index] = value,
                Fd => host[index] = self.kernel.files.host_fd(value)?,
                Directory => (directory, host[index]) = (value, self.kernel.files.host_directory(value)),
                _ if value == 0 => {}
                Path => {
                    let path = self.path(value)?;
                    *buffer = self.kernel.files.host_path(path, directory)?.into_bytes_with_nul();
                }
                Text => *buffer = [self.path(value)?.as_os_str().as_encoded_bytes(), &[0]].concat(),
                Input | Output => {
                    guest[index + 1] = guest[index + 1].min(LONGEST_TRANSFER);
                    *buffer = vec![0; guest[index + 1] as usize];
                }
                Reads(len) | Writes(len) | Updates(len) => *buffer = vec![0; len],
            }
            if matches!(kind, Input | Reads(_) | Updates(_)) {
                self.state.memory.read(value, buffer)?;
            }
            // Input that the guest cannot receive must stay unread.
            if matches!(kind, Output)
                && !buffer.is_empty()
                && !self.state.memory.allows(value..value.saturating_add(1), WRITE)
            {
                return Err(Errno(EFAULT));
            }
            if !buffer.is_empty() {
                host[index] = buffer.as_mut_ptr() as u64;
            }
        }
        // SAFETY: by the table, each pointer is null or to a buffer of the size that the call expects.
        let result = unsafe { host_call(number, host) }?;
        for ((kind, buffer), to) in signature.iter().zip(&buffers).zip(guest) {
            match kind {
                Output => self.state.memory.write(to, &buffer[..buffer.len().min(result as usize)])?,
                Writes(_) | Updates(_) => self.state.memory.write(to, buffer)?,
                _ => {}
            }
        }
        Ok(result)
    }
}
