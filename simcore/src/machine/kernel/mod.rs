//! Linux's system calls, for a process with one thread. Files are the host's. Time, randomness,
//! process ids and addresses are the simulator's own, so that a run repeats exactly.

mod files;
mod forwarded;
mod mappings;
mod overlay;
mod signals;
mod time;
mod waiting;

use libc::*;
use rand::rngs::StdRng;
use rand::{RngCore, SeedableRng};

pub use self::files::{Files, anonymous_file};
pub use self::overlay::Overlay;
pub use self::signals::{ProcessSignals, Signal, ThreadSignals};
use self::time::Time;
pub use self::time::Timers;
use super::cpu::word;
use super::loader::STACK_BYTES;
use super::memory::MEMORY_BYTES;
use super::{Exit, Machine, Program, Trap};

const PROCESS_ID: u64 = 1000;
/// How the kernel reports a nice value of zero.
const DEFAULT_PRIORITY: u64 = 20;

type Arguments = [u64; 6];
type Reply<T = u64> = Result<T, Failure>;

enum Failure {
    Errno(i32),
    Unsupported(String),
}

use Failure::Errno;

impl From<Trap> for Failure {
    fn from(_: Trap) -> Self {
        Errno(EFAULT)
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Errno(error.raw_os_error().unwrap_or(EIO))
    }
}

fn unsupported<T>(what: impl Into<String>) -> Reply<T> {
    Err(Failure::Unsupported(what.into()))
}

/// What all processes share: randomness and time.
pub struct Kernel {
    pub random: StdRng,
    /// One for each set of `getrandom` flags. The C library's own draws and the seeds of masks have
    /// flags of their own, so a hardened program's other draws get what its original's do.
    flagged: [StdRng; 7],
    time: Time,
}

impl Kernel {
    pub fn new(program: &Program, seed: u64, gigahertz: f64) -> Self {
        Self {
            random: StdRng::seed_from_u64(seed),
            flagged: std::array::from_fn(|flags| StdRng::seed_from_u64(!seed ^ flags as u64)),
            time: Time::new(gigahertz, program.steady_clock),
        }
    }
}

/// The guest's umask is the simulator's. This holds the simulator's own, once the guest has changed it.
#[derive(Default)]
pub struct Umask(Option<mode_t>);

impl Umask {
    fn set(&mut self, mask: mode_t) -> mode_t {
        // SAFETY: the call takes a number and cannot fail.
        let previous = unsafe { umask(mask) };
        self.0.get_or_insert(previous);
        previous
    }
}

impl Drop for Umask {
    fn drop(&mut self) {
        if let Some(mask) = self.0 {
            self.set(mask);
        }
    }
}

#[allow(non_upper_case_globals, reason = "libc's names for the calls")]
impl Machine {
    pub(super) fn system_call(&mut self, at: u64) -> crate::error::Result<()> {
        const R11: u8 = 11;
        let cpu = &mut self.thread.cpu;
        let (number, arguments) =
            (cpu[word::RAX], [word::RDI, word::RSI, word::RDX, 10, 8, 9].map(|it| cpu[it]));
        (cpu[word::RCX], cpu[R11]) = (self.thread.pc, cpu.rflags());
        self.thread.cpu[word::RAX] = match self.dispatch(number as i64, arguments) {
            Ok(result) => result,
            Err(Errno(code)) => {
                if code == EPIPE {
                    self.thread.signals.pending.add(Signal::sent(SIGPIPE, SI_USER));
                }
                -i64::from(code) as u64
            }
            Err(Failure::Unsupported(what)) => {
                return Err(self.unsupported(format!("{what} (system call {number})"), at));
            }
        };
        self.interrupt();
        Ok(())
    }

    fn dispatch(&mut self, number: i64, arguments: Arguments) -> Reply {
        let [a, b, c, d, ..] = arguments;
        match number {
            SYS_exit | SYS_exit_group => self.process.exit = Some(Exit::Status(a as u8)),
            SYS_getpid | SYS_gettid | SYS_set_tid_address | SYS_getpgrp | SYS_getpgid | SYS_getsid => {
                return Ok(PROCESS_ID);
            }
            SYS_getppid => return Ok(PROCESS_ID - 1),
            SYS_set_robust_list | SYS_sched_yield | SYS_sched_setaffinity | SYS_setrlimit => {}
            SYS_mlock | SYS_munlock | SYS_mlockall | SYS_munlockall | SYS_msync => {}
            // The C library does without these on older kernels.
            SYS_rseq | SYS_membarrier | SYS_close_range | SYS_copy_file_range => return Err(Errno(ENOSYS)),
            SYS_wait4 | SYS_waitid => return Err(Errno(ECHILD)),
            SYS_arch_prctl => return self.arch_prctl(a, b),
            SYS_prctl => return self.prctl(a as i32, b),
            SYS_futex => return self.futex(arguments),
            SYS_getrandom => return self.fill_random(a, b, c as usize & 7),
            SYS_getrlimit => self.put(b, &limit(a))?,
            SYS_prlimit64 => self.put(d, &limit(b))?,
            SYS_sched_getaffinity => return self.put(c, &[1]).map(|()| 8),
            SYS_getcpu => {
                for to in [a, b].into_iter().filter(|&it| it != 0) {
                    self.process.memory.write(to, &[0; 4])?;
                }
            }
            SYS_sysinfo => self.put(a, &[1, 0, 0, 0, MEMORY_BYTES, MEMORY_BYTES, 0, 0, 0, 0, 1, 0, 0, 1])?,
            SYS_umask => return Ok(self.process.umask.set(a as mode_t).into()),
            SYS_getgroups | SYS_setpriority | SYS_sched_getscheduler | SYS_personality | SYS_mlock2 => {}
            SYS_getpriority => return Ok(DEFAULT_PRIORITY),
            SYS_getpeername | SYS_getsockname | SYS_getsockopt => return Err(Errno(ENOTSOCK)),
            SYS_clone | SYS_clone3 | SYS_fork | SYS_vfork => {
                return unsupported("threads or child processes");
            }
            SYS_execve | SYS_execveat => return unsupported("running another program"),
            SYS_socket | SYS_socketpair if a as i32 != AF_UNIX => return unsupported("network sockets"),
            // The C library tries a name service cache over one, and does without.
            SYS_socket => return Err(Errno(EAFNOSUPPORT)),
            _ => {
                return (self.mapping_call(number, arguments))
                    .or_else(|| self.signal_call(number, arguments))
                    .or_else(|| self.time_call(number, arguments))
                    .or_else(|| self.waiting_call(number, arguments))
                    .or_else(|| self.overlay_call(number, arguments))
                    .or_else(|| self.file_call(number, arguments))
                    .or_else(|| self.forwarded_call(number, arguments))
                    .unwrap_or_else(|| unsupported("this call"));
            }
        }
        Ok(0)
    }

    /// Writes a result, unless the guest passed a null pointer for it.
    fn put(&mut self, to: u64, words: &[u64]) -> Reply<()> {
        if to != 0 {
            self.process.memory.write_words(to, words)?;
        }
        Ok(())
    }

    fn fill_random(&mut self, to: u64, len: u64, flags: usize) -> Reply {
        let mut bytes = vec![0; len.min(forwarded::LONGEST_TRANSFER) as usize];
        let Kernel { random, flagged, .. } = &mut self.kernel;
        flags.checked_sub(1).map_or(random, |index| &mut flagged[index]).fill_bytes(&mut bytes);
        self.process.memory.write(to, &bytes)?;
        Ok(bytes.len() as u64)
    }

    fn arch_prctl(&mut self, code: u64, value: u64) -> Reply {
        match code {
            0x1001 => self.thread.cpu[word::GS] = value,
            0x1002 => self.thread.cpu[word::FS] = value,
            0x1003 => self.put(value, &[self.thread.cpu[word::FS]])?,
            0x1004 => self.put(value, &[self.thread.cpu[word::GS]])?,
            _ => return Err(Errno(EINVAL)),
        }
        Ok(0)
    }

    fn prctl(&mut self, option: i32, value: u64) -> Reply {
        match option {
            PR_SET_NAME => self.thread.name = self.process.memory.read_words(value)?,
            PR_GET_NAME => self.put(value, &self.thread.name.clone())?,
            PR_SET_DUMPABLE => {}
            _ => return Err(Errno(EINVAL)),
        }
        Ok(0)
    }

    fn futex(&mut self, [address, operation, expected, timeout, ..]: Arguments) -> Reply {
        if !matches!(operation as i32 & 0x7f, FUTEX_WAIT | FUTEX_WAIT_BITSET) {
            return Ok(0);
        }
        let mut value = [0; 4];
        self.process.memory.read(address, &mut value)?;
        match (u32::from_le_bytes(value) == expected as u32, timeout) {
            (false, _) => Err(Errno(EAGAIN)),
            (true, 0) => unsupported("waiting for another thread"),
            (true, _) => Err(Errno(ETIMEDOUT)),
        }
    }
}

fn limit(resource: u64) -> [u64; 2] {
    match resource as u32 {
        RLIMIT_STACK => [STACK_BYTES, RLIM_INFINITY],
        RLIMIT_NOFILE => [files::MOST_FILES; 2],
        _ => [RLIM_INFINITY; 2],
    }
}
