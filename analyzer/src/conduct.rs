//! Notes what the program does that a masked copy might have to stop at, so that `harden` knows beforehand.

use std::ffi::OsStr;
use std::path::{Component, Path};

use tacit_pintools::{Event, Origin, Syscall};
use tacit_profile::Conduct;

use crate::modules::{Layout, ModuleFile, Modules};

const LONGEST_INSTRUCTION: u64 = 15;

#[derive(Default)]
pub struct Witness {
    pub conduct: Conduct,
    pub was_denied_execution: bool,
}

/// The module at `address`, and its own name for that address.
fn locate<'a>(address: u64, layout: &Layout, modules: &'a Modules) -> Option<(&'a ModuleFile, u64)> {
    let placement = layout.at(address)?;
    Some((&modules.files[placement.module?], address.wrapping_sub(placement.bias)))
}

fn is_own_memory(path: &Path, process: u32) -> bool {
    let names: Vec<_> = path.components().map(Component::as_os_str).filter_map(OsStr::to_str).collect();
    matches!(names[..], ["/", "proc", owner, .., "mem"] if matches!(owner, "self" | "thread-self") || owner.parse() == Ok(process))
}

impl Witness {
    pub fn observe(&mut self, origin: Origin, event: &Event, layout: &Layout, modules: &Modules) {
        match *event {
            Event::SyscallEntry(call) => self.enter(origin, call, layout, modules),
            Event::SyscallExit { call, result } if result == -i64::from(libc::EPERM) => {
                let protects =
                    matches!(call.number, libc::SYS_mmap | libc::SYS_mprotect | libc::SYS_pkey_mprotect);
                self.was_denied_execution |= protects && call.arguments[2] & libc::PROT_EXEC as u64 != 0;
            }
            Event::Opened { path, .. } => {
                self.conduct.reached_own_memory |= is_own_memory(path, origin.process)
            }
            _ => {}
        }
    }

    fn enter(&mut self, origin: Origin, call: &Syscall, layout: &Layout, modules: &Modules) {
        let number = call.number as u64;
        self.conduct.calls.insert((number, tacit_platform::calls::operation(number, &call.arguments)));
        let [first, len, protection, ..] = call.arguments;
        match call.number {
            libc::SYS_mprotect | libc::SYS_pkey_mprotect if protection & libc::PROT_WRITE as u64 != 0 => {
                if let Some((file, start)) = locate(first, layout, modules)
                    && file.has_constants_in(start..start.saturating_add(len))
                {
                    self.conduct.modified_modules.insert(file.path.clone());
                }
            }
            libc::SYS_process_vm_readv | libc::SYS_process_vm_writev => {
                self.conduct.reached_own_memory |= first as u32 == origin.process;
            }
            _ => {}
        }
    }

    /// A handler that was called for the instruction at `from` has the program go on at `to`.
    pub fn observe_redirection(&mut self, from: u64, to: u64, layout: &Layout, modules: &Modules) {
        if let Some((file, address)) = locate(from, layout, modules)
            && from.abs_diff(to) <= LONGEST_INSTRUCTION
        {
            self.conduct.skipped_instructions.insert((file.path.clone(), address));
        }
    }
}
