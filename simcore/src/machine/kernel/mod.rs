//! Linux's system calls, for a process with one thread. Files are the host's. Time, randomness,
//! process ids and addresses are the simulator's own, so that a run repeats exactly.

mod files;
mod forwarded;
mod mappings;
mod overlay;
mod signals;

use std::ops::Range;

use libc::*;
use rand::rngs::StdRng;
use rand::{RngCore, SeedableRng};

use self::files::Files;
pub use self::files::anonymous_file;
pub use self::overlay::Overlay;
pub use self::signals::Signal;
use self::signals::Signals;
use super::cpu::word;
use super::loader::STACK_BYTES;
use super::{Exit, Machine, Program, Trap};

const PROCESS_ID: u64 = 1000;
/// The wall clock at the start of every run: 2025-01-01 00:00 UTC.
const EPOCH_SECONDS: u64 = 1_735_689_600;
const NANOSECONDS: u64 = 1_000_000_000;
const MEMORY_BYTES: u64 = 8 << 30;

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

pub struct Kernel {
    pub random: StdRng,
    pub heap: Range<u64>,
    files: Files,
    signals: Signals,
    gigahertz: f64,
    slept_nanoseconds: u64,
    name: [u64; 2],
}

impl Kernel {
    pub fn new(program: &Program, seed: u64, gigahertz: f64) -> Self {
        Self {
            random: StdRng::seed_from_u64(seed),
            heap: 0..0,
            files: Files::new(program),
            signals: Signals::new(),
            gigahertz,
            slept_nanoseconds: 0,
            name: [0; 2],
        }
    }
}

#[allow(non_upper_case_globals, reason = "libc's names for the calls")]
impl Machine {
    pub(super) fn system_call(&mut self, at: u64) -> crate::error::Result<()> {
        const R11: u8 = 11;
        let cpu = &mut self.state.cpu;
        let (number, arguments) =
            (cpu[word::RAX], [word::RDI, word::RSI, word::RDX, 10, 8, 9].map(|it| cpu[it]));
        (cpu[word::RCX], cpu[R11]) = (self.pc, cpu.rflags());
        self.state.cpu[word::RAX] = match self.dispatch(number as i64, arguments) {
            Ok(result) => result,
            Err(Errno(code)) => {
                if code == EPIPE {
                    self.kernel.signals.raise(Signal::sent(SIGPIPE, SI_USER));
                }
                -i64::from(code) as u64
            }
            Err(Failure::Unsupported(what)) => {
                return Err(self.unsupported(format!("{what} (system call {number})"), at));
            }
        };
        self.deliver_pending();
        Ok(())
    }

    fn dispatch(&mut self, number: i64, arguments: Arguments) -> Reply {
        let [a, b, c, d, ..] = arguments;
        match number {
            SYS_exit | SYS_exit_group => self.exit = Some(Exit::Status(a as u8)),
            SYS_getpid | SYS_gettid | SYS_set_tid_address | SYS_getpgrp | SYS_getpgid => {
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
            SYS_getrandom => return self.fill_random(a, b),
            SYS_getrlimit => self.put(b, &limit(a))?,
            SYS_prlimit64 => self.put(d, &limit(b))?,
            SYS_sched_getaffinity => return self.put(c, &[1]).map(|()| 8),
            SYS_getcpu => {
                for to in [a, b].into_iter().filter(|&it| it != 0) {
                    self.state.memory.write(to, &[0; 4])?;
                }
            }
            SYS_sysinfo => self.put(a, &[1, 0, 0, 0, MEMORY_BYTES, MEMORY_BYTES, 0, 0, 0, 0, 1, 0, 0, 1])?,
            SYS_clock_gettime => self.put(b, &split(self.now(a), 1))?,
            SYS_clock_getres => self.put(b, &[0, 1])?,
            SYS_gettimeofday => self.put(a, &split(self.now(0), 1000))?,
            SYS_time => return self.put(a, &[self.now(0) / NANOSECONDS]).map(|()| self.now(0) / NANOSECONDS),
            SYS_times => {
                let ticks = self.busy_nanoseconds() / (NANOSECONDS / 100);
                return self.put(a, &[ticks, 0, 0, 0]).map(|()| ticks);
            }
            SYS_getrusage => self.put(b, &[&split(self.busy_nanoseconds(), 1000)[..], &[0; 16]].concat())?,
            SYS_nanosleep => self.sleep(a, 0)?,
            SYS_clock_nanosleep => self.sleep(c, if b as i32 == TIMER_ABSTIME { self.now(a) } else { 0 })?,
            SYS_clone | SYS_clone3 | SYS_fork | SYS_vfork => {
                return unsupported("threads or child processes");
            }
            SYS_execve | SYS_execveat => return unsupported("running another program"),
            SYS_socket | SYS_socketpair if a as i32 != AF_UNIX => return unsupported("network sockets"),
            // The C library tries a name service cache over one, and does without.
            SYS_socket => return Err(Errno(EAFNOSUPPORT)),
            SYS_alarm | SYS_setitimer | SYS_timer_create => return unsupported("timers"),
            _ => {
                return (self.mapping_call(number, arguments))
                    .or_else(|| self.signal_call(number, arguments))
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
            self.state.memory.write_words(to, words)?;
        }
        Ok(())
    }

    fn busy_nanoseconds(&self) -> u64 {
        (self.clock as f64 / self.kernel.gigahertz) as u64
    }

    fn now(&self, clock: u64) -> u64 {
        let running = self.busy_nanoseconds().saturating_add(self.kernel.slept_nanoseconds);
        match clock as i32 {
            CLOCK_PROCESS_CPUTIME_ID | CLOCK_THREAD_CPUTIME_ID => self.busy_nanoseconds(),
            CLOCK_REALTIME | CLOCK_REALTIME_COARSE | CLOCK_TAI => {
                running.saturating_add(EPOCH_SECONDS * NANOSECONDS)
            }
            _ => running,
        }
    }

    fn sleep(&mut self, time: u64, from: u64) -> Reply<()> {
        let [seconds, nanoseconds] = self.state.memory.read_words(time)?;
        let duration = seconds.saturating_mul(NANOSECONDS).saturating_add(nanoseconds).saturating_sub(from);
        self.kernel.slept_nanoseconds = self.kernel.slept_nanoseconds.saturating_add(duration);
        Ok(())
    }

    fn fill_random(&mut self, to: u64, len: u64) -> Reply {
        let mut bytes = vec![0; len.min(forwarded::LONGEST_TRANSFER) as usize];
        self.kernel.random.fill_bytes(&mut bytes);
        self.state.memory.write(to, &bytes)?;
        Ok(bytes.len() as u64)
    }

    fn arch_prctl(&mut self, code: u64, value: u64) -> Reply {
        match code {
            0x1001 => self.state.cpu[word::GS] = value,
            0x1002 => self.state.cpu[word::FS] = value,
            0x1003 => self.put(value, &[self.state.cpu[word::FS]])?,
            0x1004 => self.put(value, &[self.state.cpu[word::GS]])?,
            _ => return Err(Errno(EINVAL)),
        }
        Ok(0)
    }

    fn prctl(&mut self, option: i32, value: u64) -> Reply {
        match option {
            PR_SET_NAME => self.kernel.name = self.state.memory.read_words(value)?,
            PR_GET_NAME => self.put(value, &self.kernel.name.clone())?,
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
        self.state.memory.read(address, &mut value)?;
        match (u32::from_le_bytes(value) == expected as u32, timeout) {
            (false, _) => Err(Errno(EAGAIN)),
            (true, 0) => unsupported("waiting for another thread"),
            (true, _) => Err(Errno(ETIMEDOUT)),
        }
    }
}

/// Seconds, and the rest in units of so many nanoseconds.
fn split(nanoseconds: u64, unit: u64) -> [u64; 2] {
    [nanoseconds / NANOSECONDS, nanoseconds % NANOSECONDS / unit]
}

fn limit(resource: u64) -> [u64; 2] {
    match resource as u32 {
        RLIMIT_STACK => [STACK_BYTES, RLIM_INFINITY],
        RLIMIT_NOFILE => [files::MOST_FILES; 2],
        _ => [RLIM_INFINITY; 2],
    }
}
