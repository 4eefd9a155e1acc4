//! `poll`, `select` and their kin. The host does the waiting, except where only time can pass.

use libc::*;

use super::files::MOST_FILES;
use super::forwarded::host_call;
use super::{Arguments, Errno, Reply};
use crate::machine::Machine;

const MILLISECOND: u64 = 1_000_000;
/// For each of `select`'s three sets: the events to ask for, and those that make a file ready.
const SETS: [(i16, i16); 3] =
    [(POLLIN, POLLIN | POLLHUP | POLLERR), (POLLOUT, POLLOUT | POLLERR), (POLLPRI, POLLPRI)];

/// A descriptor of the guest's, then the events asked for and those that came.
type Entry = (i32, [i16; 2]);

#[allow(non_upper_case_globals, reason = "libc's names for the calls")]
impl Machine {
    pub(super) fn waiting_call(&mut self, number: i64, [a, b, c, d, e, _]: Arguments) -> Option<Reply> {
        Some(match number {
            SYS_poll => self.poll(a, b, u64::try_from(c as i32).ok().map(|it| it * MILLISECOND)),
            SYS_ppoll => self.timeout(c, 1).and_then(|timeout| self.poll(a, b, timeout)),
            SYS_select => self.timeout(e, 1000).and_then(|timeout| self.select(a, [b, c, d], timeout)),
            SYS_pselect6 => self.timeout(e, 1).and_then(|timeout| self.select(a, [b, c, d], timeout)),
            _ => return None,
        })
    }

    /// In nanoseconds, from seconds and a rest in units of so many.
    fn timeout(&mut self, address: u64, unit: u64) -> Reply<Option<u64>> {
        (address != 0).then(|| super::time::join(self.process.memory.read_words(address)?, unit)).transpose()
    }

    fn wait_for(&mut self, entries: &mut [Entry], timeout: Option<u64>) -> Reply {
        if entries.iter().all(|it| it.0 < 0) {
            return match timeout {
                None => self.pause(),
                Some(duration) => {
                    if self.sleep(duration) == 0 {
                        Ok(0)
                    } else {
                        Err(Errno(EINTR))
                    }
                }
            };
        }
        let host_fd = |fd| {
            if fd < 0 { fd } else { self.process.files.host_fd(fd as u64).map_or(i32::MAX, |it| it as i32) }
        };
        let mut host: Vec<_> =
            entries.iter().map(|it| pollfd { fd: host_fd(it.0), events: it.1[0], revents: 0 }).collect();
        let milliseconds = timeout.map_or(u64::MAX, |it| it.div_ceil(MILLISECOND).min(i32::MAX as u64));
        // SAFETY: the pointer is to as many entries as the count says.
        let ready = unsafe {
            host_call(SYS_poll, [host.as_mut_ptr() as u64, host.len() as u64, milliseconds, 0, 0, 0])
        }?;
        entries.iter_mut().zip(host).for_each(|(entry, host)| entry.1[1] = host.revents);
        if ready == 0 && self.sleep(timeout.unwrap_or(0)) != 0 { Err(Errno(EINTR)) } else { Ok(ready) }
    }

    fn poll(&mut self, address: u64, count: u64, timeout: Option<u64>) -> Reply {
        if count > MOST_FILES {
            return Err(Errno(EINVAL));
        }
        let mut guest = vec![[0i32; 2]; count as usize];
        self.process.memory.read(address, bytemuck::cast_slice_mut(&mut guest))?;
        let mut entries: Vec<Entry> = guest.iter().map(|&[fd, events]| (fd, [events as i16, 0])).collect();
        let ready = self.wait_for(&mut entries, timeout)?;
        guest.iter_mut().zip(entries).for_each(|(guest, entry)| guest[1] = bytemuck::cast(entry.1));
        self.process.memory.write(address, bytemuck::cast_slice(&guest))?;
        Ok(ready)
    }

    fn select(&mut self, count: u64, sets: [u64; 3], timeout: Option<u64>) -> Reply {
        let count = usize::try_from(count as i32).map_err(|_| Errno(EINVAL))?.min(MOST_FILES as usize);
        let mut bits =
            sets.map(|address| vec![0u8; if address == 0 { 0 } else { count.next_multiple_of(64) / 8 }]);
        let (mut entries, mut owners) = (Vec::new(), Vec::new());
        for (set, bits) in bits.iter_mut().enumerate() {
            self.process.memory.read(sets[set], bits)?;
            for fd in (0..count.min(8 * bits.len())).filter(|fd| bits[fd / 8] >> (fd % 8) & 1 != 0) {
                self.process.files.host_fd(fd as u64)?;
                entries.push((fd as i32, [SETS[set].0, 0]));
                owners.push((set, fd));
            }
            bits.fill(0);
        }
        self.wait_for(&mut entries, timeout)?;
        let mut ready = 0;
        for ((set, fd), (_, [_, events])) in owners.into_iter().zip(entries) {
            if events & SETS[set].1 != 0 {
                bits[set][fd / 8] |= 1 << (fd % 8);
                ready += 1;
            }
        }
        sets.into_iter()
            .zip(&bits)
            .try_for_each(|(address, bits)| self.process.memory.write(address, bits))?;
        Ok(ready)
    }
}
