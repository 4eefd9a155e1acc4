//! What system calls do to taint: they deliver secrets, carry them through pipes, and overwrite them.

use std::collections::BTreeSet;
use std::ops::Range;

use tacit_pintools::{Direction, File, Syscall};
use tacit_platform::calls::{self, Effect, Len};
use tacit_profile::Area;

use crate::channels::Channels;
use crate::modules::Modules;
use crate::process::Process;
use crate::sources::Sources;
use crate::taint::{PUBLIC, Shadow, Taint, span};

/// More than a pipe takes at once. A longer write's end counts as public.
const MAX_WRITE_BYTES: u64 = 1 << 30;

/// The state outside any one process that calls act on.
pub struct Kernel {
    pub sources: Sources,
    pub channels: Channels,
    pub secret_syscalls: BTreeSet<u32>,
    pub unmasked_sources: BTreeSet<String>,
}

fn pages(address: u64, bytes: u64) -> Range<u64> {
    span(address, bytes.saturating_add(0xfff) & !0xfff)
}

/// Sets the taint of `part` of the bytes that `buffers` hold one after another.
fn fill_buffers(memory: &mut Shadow, buffers: &[Range<u64>], part: Range<u64>, taint: Taint) {
    let mut before = 0u64;
    for buffer in buffers {
        let length = buffer.end - buffer.start;
        let address = |offset: u64| buffer.start + offset.saturating_sub(before).min(length);
        memory.classify(address(part.start)..address(part.end), taint);
        before = before.saturating_add(length);
    }
}

/// The memory in which a successful call leaves the kernel's own data, as far as its arguments tell.
fn public_outputs(call: &Syscall, result: u64) -> impl Iterator<Item = Range<u64>> {
    /// Of a socket address, the part that every family has.
    const ADDRESS_BYTES: u64 = 16;
    let number = call.number as u64;
    let effects =
        calls::row(number).ok().flatten().map(|row| row.effects(calls::operation(number, &call.arguments)));
    let count = |index: u8| u64::from(call.arguments[usize::from(index)] as u32);
    effects.and_then(Result::ok).unwrap_or_default().iter().filter_map(move |&effect| {
        let bytes = match effect {
            Effect::Fills(_, Len::Count(index, size)) => result.min(count(index)) * u64::from(size),
            Effect::Fills(_, Len::Size(index) | Len::Int(index)) => result.min(count(index)),
            Effect::ListsFolder(_) => result,
            Effect::Writes(_, Len::Int(index)) => count(index),
            Effect::Writes(_, len) | Effect::Updates(_, len) => match len {
                Len::Bytes(bytes) => bytes.into(),
                Len::Count(index, size) => count(index) * u64::from(size),
                Len::Bits(index) => count(index).div_ceil(64) * 8,
                Len::Pointed(_) if call.number == libc::SYS_getsockopt => 4,
                Len::Pointed(_) => ADDRESS_BYTES,
                _ => return None,
            },
            _ => return None,
        };
        let start = call.arguments[effect.argument()];
        (start != 0).then(|| span(start, bytes))
    })
}

/// What a new mapping is for, going by who asks for it.
fn area_of_mapping(process: &mut Process, thread: u32, call: &Syscall, modules: &Modules) -> Area {
    let thread = process.thread(thread);
    let (is_in_allocator, position) = (thread.calls.scope.allocator_stack.is_some(), thread.position);
    let caller = process.layout.at(position).and_then(|placement| placement.module);
    if call.arguments[3] & libc::MAP_STACK as u64 != 0 {
        Area::Stack
    } else if is_in_allocator {
        Area::Heap
    } else if caller.is_some_and(|id| modules.files[id].is_loader) {
        Area::ThreadStorage
    } else {
        Area::Mappings
    }
}

impl Kernel {
    /// Effects that another thread or process may see before the call returns.
    pub fn enter(&mut self, process: &mut Process, thread: u32, call: &Syscall) {
        self.finish_write(process, thread, 0);
        let [first, second, third, _, fifth, _] = call.arguments;
        match call.number {
            libc::SYS_munmap => {
                process.layout.vacate(pages(first, second), &mut process.memory);
                process.memory.fill(pages(first, second), PUBLIC);
                process.layout.unmap(&pages(first, second));
            }
            libc::SYS_madvise if third == libc::MADV_DONTNEED as u64 => {
                process.memory.fill(pages(first, second), PUBLIC);
            }
            libc::SYS_mmap => process.thread(thread).mapping = process.opened.get(&(fifth as i32)).cloned(),
            libc::SYS_close => _ = process.opened.remove(&(first as i32)),
            libc::SYS_futex => process.memory.mark_atomic(span(first, 4)),
            libc::SYS_clone | libc::SYS_clone3 | libc::SYS_vfork => {
                process.registers_at_clone = process.thread(thread).registers.clone();
            }
            _ => {}
        }
        if let (Some(Direction::OutOfMemory), Some(file)) = (call.direction, call.file)
            && self.channels.is_channel(file.id)
        {
            let mut length = 0;
            for buffer in &call.buffers {
                let buffer = span(buffer.start, (buffer.end - buffer.start).min(MAX_WRITE_BYTES));
                length += buffer.end - buffer.start;
                if process.memory.union(buffer.clone()) == PUBLIC {
                    self.channels.write(file.id, PUBLIC, buffer.end - buffer.start);
                } else {
                    buffer.for_each(|address| self.channels.write(file.id, process.memory.byte(address), 1));
                }
            }
            process.thread(thread).pending_write = Some((file.id, length));
        }
    }

    pub fn exit(
        &mut self,
        process: &mut Process,
        thread: u32,
        call: &Syscall,
        result: i64,
        modules: &Modules,
    ) {
        self.finish_write(process, thread, result.max(0) as u64);
        let Ok(result) = u64::try_from(result) else { return };
        let [first, second, third, ..] = call.arguments;
        match (call.number, call.direction, call.file) {
            (_, Some(Direction::IntoMemory), Some(file)) => {
                self.read(&mut process.memory, call, file, result)
            }
            (libc::SYS_getrandom, ..) => {
                let is_material = result > 0 && !is_housekeeping(process, thread, call, modules);
                let source = if is_material { self.sources.read_random() } else { None };
                process.memory.classify(span(first, result), source.map_or(PUBLIC, |source| source.taint));
                self.secret_syscalls.extend(source.map(|_| call.number as u32));
            }
            (libc::SYS_mmap, _, file) => {
                let area = area_of_mapping(process, thread, call, modules);
                process.layout.residence.map(pages(result, second), area);
                process.memory.fill(pages(result, second), PUBLIC);
                for (part, source) in
                    file.map(|file| self.sources.read_file(file, second)).unwrap_or_default()
                {
                    process.memory.classify(result + part.start..result + part.end, source.taint);
                    self.unmasked_sources.insert(format!("{}, which the program maps", source.name));
                }
            }
            (libc::SYS_mremap, ..) => {
                let area = process.layout.residence.area_of(first);
                process.layout.vacate(pages(first, second), &mut process.memory);
                process.layout.residence.map(pages(result, third), area);
                process.memory.fill(pages(first, third).end..pages(first, second).end, PUBLIC);
                process.memory.move_pages(pages(first, second.min(third)), result);
            }
            (libc::SYS_brk, ..) => {
                process.memory.fill(pages(0, result).end..process.heap_end, PUBLIC);
                process.heap_end = result;
                process.layout.residence.move_break(result);
            }
            _ => public_outputs(call, result).for_each(|bytes| process.memory.fill(bytes, PUBLIC)),
        }
    }

    /// A write is queued whole on entry, because its reader may be reported first.
    fn finish_write(&mut self, process: &mut Process, thread: u32, written: u64) {
        if let Some((end, length)) = process.thread(thread).pending_write.take() {
            self.channels.retract(end, length.saturating_sub(written));
        }
    }

    fn read(&mut self, memory: &mut Shadow, call: &Syscall, file: File, length: u64) {
        fill_buffers(memory, &call.buffers, 0..length, PUBLIC);
        let flags = match call.number {
            libc::SYS_recvfrom => call.arguments[3],
            libc::SYS_recvmsg => call.arguments[2],
            _ => 0,
        };
        let mut parts = Vec::new();
        let mut offset = 0;
        for (taint, run) in self.channels.read(file.id, length, flags & libc::MSG_PEEK as u64 != 0) {
            parts.push((offset..offset + run, taint));
            offset += run;
        }
        parts.extend(
            self.sources.read_file(file, length).into_iter().map(|(part, source)| (part, source.taint)),
        );
        for (part, taint) in parts.into_iter().filter(|&(_, taint)| taint != PUBLIC) {
            fill_buffers(memory, &call.buffers, part, taint);
            self.secret_syscalls.insert(call.number as u32);
        }
    }
}

/// Whether a `getrandom` call draws something other than key material. glibc takes one word without
/// blocking for malloc's tcache key and for temporary names, and hash tables ask for insecure bytes.
fn is_housekeeping(process: &Process, thread: u32, call: &Syscall, modules: &Modules) -> bool {
    let [_, length, flags, ..] = call.arguments;
    let Some(thread) = process.threads.get(&thread) else { return false };
    let is_in_libc = |address| {
        process
            .layout
            .at(address)
            .and_then(|placement| placement.module)
            .is_some_and(|id| modules.files[id].is_libc)
    };
    let is_by_libc = is_in_libc(thread.position) && thread.calls.call_sites().take(1).all(is_in_libc);
    let is_one_word = length == 8 && flags as u32 == libc::GRND_NONBLOCK;
    flags as u32 & libc::GRND_INSECURE != 0
        || is_one_word && (is_by_libc || thread.calls.scope.allocator_stack.is_some())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outputs_follow_the_table_of_calls() {
        let outputs = |number, [a, b, c]: [u64; 3], result| {
            let arguments = [a, b, c, 0, 0, 0];
            let call = Syscall { number, arguments, file: None, direction: None, buffers: Vec::new() };
            public_outputs(&call, result).map(|bytes| (bytes.start, bytes.end)).collect::<Vec<_>>()
        };
        assert_eq!(outputs(libc::SYS_poll, [0x1000, 3, 0], 1), [(0x1000, 0x1018)]);
        assert_eq!(outputs(libc::SYS_epoll_wait, [4, 0x1000, 9], 2), [(0x1000, 0x1018)]);
        assert_eq!(outputs(libc::SYS_ioctl, [0, libc::TCGETS, 0x1000], 0), [(0x1000, 0x1024)]);
        // A null pointer, a call that only asks for the size, and one that only reads.
        assert_eq!(outputs(libc::SYS_time, [0, 0, 0], 7), []);
        assert_eq!(outputs(libc::SYS_getgroups, [0, 0x1000, 0], 5), [(0x1000, 0x1000)]);
        assert_eq!(outputs(libc::SYS_connect, [3, 0x1000, 16], 0), []);
    }
}
