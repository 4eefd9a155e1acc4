//! Notices forked processes that die without exiting, which no exit status of the program shows.

use std::collections::HashSet;
use std::fs;

use tacit_pintools::{Event, Origin};

#[derive(Default)]
pub struct Workers {
    /// Forked processes whose end is not accounted for.
    unfinished: HashSet<u32>,
    /// A parent can kill its child before the child's first event arrives.
    killed: HashSet<u32>,
}

impl Workers {
    pub fn observe(&mut self, origin: Origin, event: &Event) {
        match event {
            Event::Forked { .. } => _ = self.unfinished.insert(origin.process),
            Event::SyscallEntry(call) => match call.number {
                // Another program's end is not this one's crash.
                libc::SYS_exit_group | libc::SYS_exit | libc::SYS_execve | libc::SYS_execveat
                    if origin.thread == origin.process || call.number == libc::SYS_exit_group =>
                {
                    self.unfinished.remove(&origin.process);
                }
                libc::SYS_kill if call.arguments[1] != 0 => match call.arguments[0] as i32 {
                    ..=0 => self.excuse_the_living(),
                    target if target as u32 != origin.process => _ = self.killed.insert(target as u32),
                    _ => {}
                },
                _ => {}
            },
            _ => {}
        }
    }

    /// For when all processes are about to be sent a signal.
    pub fn excuse_the_living(&mut self) {
        // A zombie has no executable, and one that cannot be inspected is alive.
        let is_dead = |process: &u32| {
            fs::read_link(format!("/proc/{process}/exe"))
                .is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound)
        };
        self.unfinished.retain(is_dead);
    }

    /// Meaningful once every process has ended.
    pub fn crashed(&self) -> u64 {
        self.unfinished.difference(&self.killed).count() as u64
    }
}
