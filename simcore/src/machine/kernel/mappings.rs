//! The system calls that change the address space.

use std::ops::Range;

use libc::*;
use tacit_hints::non_transient;

use super::{Arguments, Errno, Reply, anonymous_file};
use crate::machine::loader::MMAP_CEILING;
use crate::machine::memory::{ADDRESS_LIMIT, EXECUTE, OnFork, PAGE, READ, WRITE, page_up};
use crate::machine::shared::View;
use crate::machine::symbols::Module;
use crate::machine::{Machine, Notice};

fn pages(start: u64, len: u64) -> Reply<Range<u64>> {
    match start.checked_add(page_up(len)) {
        _ if !start.is_multiple_of(PAGE) => Err(Errno(EINVAL)),
        Some(end) if end <= ADDRESS_LIMIT => Ok(start..end),
        _ => Err(Errno(ENOMEM)),
    }
}

fn rights(protection: u64) -> u8 {
    protection as u8 & (READ | WRITE | EXECUTE)
}

#[allow(non_upper_case_globals, reason = "libc's names for the calls")]
impl Machine {
    pub(super) fn mapping_call(&mut self, number: i64, arguments: Arguments) -> Option<Reply> {
        let [start, len, third, ..] = arguments;
        Some(match number {
            SYS_brk => Ok(self.brk(start)),
            SYS_mmap => self.mmap(arguments),
            SYS_mremap => self.mremap(arguments),
            SYS_munmap => pages(start, len).map(|range| self.process.memory.unmap(range)).map(|()| 0),
            SYS_mprotect => {
                self.mapped(start, len).map(|it| self.process.memory.protect(it, rights(third))).map(|()| 0)
            }
            SYS_madvise if third as i32 == MADV_DONTNEED => {
                self.mapped(start, len).map(|range| self.process.memory.discard(range)).map(|()| 0)
            }
            SYS_madvise if third as i32 == non_transient::ADVICE => pages(start, len)
                .map(|range| self.process.memory.notify(Notice::NonTransient(range)))
                .map(|()| 1),
            SYS_madvise if matches!(third as i32, MADV_POPULATE_READ | MADV_POPULATE_WRITE) => {
                let access = if third as i32 == MADV_POPULATE_READ { READ } else { WRITE };
                let allows = |range| self.process.memory.allows(range, access);
                self.mapped(start, len)
                    .and_then(|range| if allows(range) { Ok(0) } else { Err(Errno(EINVAL)) })
            }
            SYS_madvise => self.mapped(start, len).map(|range| self.advise(range, third as i32)).map(|()| 0),
            SYS_mincore => self.mapped(start, len).and_then(|range| {
                (0..(range.end - range.start) / PAGE)
                    .try_for_each(|it| self.process.memory.write(third + it, &[1]))?;
                Ok(0)
            }),
            _ => return None,
        })
    }

    fn mapped(&self, start: u64, len: u64) -> Reply<Range<u64>> {
        Some(pages(start, len)?).filter(|it| self.process.memory.allows(it.clone(), 0)).ok_or(Errno(ENOMEM))
    }

    fn advise(&mut self, range: Range<u64>, advice: i32) {
        let on_fork = match advice {
            MADV_DOFORK | MADV_KEEPONFORK => OnFork::Copy,
            MADV_WIPEONFORK => OnFork::Zeros,
            MADV_DONTFORK => OnFork::Nothing,
            _ => return,
        };
        self.process.memory.change(range, |region| region.on_fork = on_fork);
    }

    fn brk(&mut self, end: u64) -> u64 {
        let (memory, heap) = (&mut self.process.memory, &mut self.process.heap);
        let (old, new) = (page_up(heap.end), page_up(end));
        if (heap.start..MMAP_CEILING).contains(&end) && (new <= old || memory.is_free(old..new)) {
            if new < old {
                memory.unmap(new..old);
            } else if new > old {
                memory.map(old..new, READ | WRITE, None);
            }
            heap.end = end;
        }
        heap.end
    }

    fn mmap(&mut self, [hint, len, protection, flags, fd, offset]: Arguments) -> Reply {
        let (flags, protection) = (flags as i32, rights(protection));
        if len == 0 || !offset.is_multiple_of(PAGE) || offset >> 62 != 0 {
            return Err(Errno(EINVAL));
        }
        let module = if flags & MAP_ANONYMOUS == 0 { self.process.files.mappable(fd)? } else { None };
        let file = match module {
            None if flags & MAP_SHARED != 0 => {
                let file = anonymous_file()?;
                file.set_len(page_up(len)).map_err(|_| Errno(ENOMEM))?;
                Some((Module::new(file, "/dev/zero".into()), 0))
            }
            module => module.map(|it| (it, offset)),
        };
        let shared = file.as_ref().filter(|_| flags & MAP_SHARED != 0);
        let view =
            shared.map(|(module, offset)| View::new(&module.file, *offset, page_up(len))).transpose()?;
        if protection & WRITE != 0 && view.as_ref().is_some_and(|view| !view.is_writable) {
            return Err(Errno(EACCES));
        }
        let memory = &mut self.process.memory;
        let free_at_hint = pages(hint, len).ok().filter(|it| hint != 0 && memory.is_free(it.clone()));
        let range = match free_at_hint {
            Some(range) => range,
            None if flags & MAP_FIXED_NOREPLACE != 0 => return pages(hint, len).and(Err(Errno(EEXIST))),
            None if flags & MAP_FIXED != 0 => pages(hint, len)?,
            None => {
                let ceiling = if flags & MAP_32BIT != 0 { 1 << 31 } else { MMAP_CEILING };
                pages(memory.find_gap(page_up(len), ceiling).ok_or(Errno(ENOMEM))?, len)?
            }
        };
        memory.map(range.clone(), protection, file);
        if view.is_some() {
            memory.change(range.clone(), |region| region.view = view.clone());
        }
        Ok(range.start)
    }

    fn mremap(&mut self, [start, old_len, new_len, flags, target, _]: Arguments) -> Reply {
        let (flags, new_len) = (flags as i32, page_up(new_len));
        if old_len == 0 || new_len == 0 || flags & !(MREMAP_MAYMOVE | MREMAP_FIXED) != 0 {
            return Err(Errno(EINVAL));
        }
        let old = self.mapped(start, old_len).map_err(|_| Errno(EFAULT))?;
        let memory = &mut self.process.memory;
        let (last_start, last) = memory.region_at(old.end - 1).ok_or(Errno(EFAULT))?;
        let protection = last.protection;
        let continuation =
            last.file.clone().map(|(module, offset)| (module, offset + (old.end - last_start)));
        let grown = continuation.as_ref().filter(|_| last.view.is_some() && new_len > old.end - start);
        let view = grown.map(|(module, offset)| View::new(&module.file, *offset, new_len)).transpose()?;
        let in_place =
            pages(start, new_len).ok().filter(|it| it.end <= old.end || memory.is_free(old.end..it.end));
        let new = match in_place {
            _ if flags & MREMAP_FIXED != 0 => pages(target, new_len)?,
            Some(range) => range,
            None if flags & MREMAP_MAYMOVE == 0 => return Err(Errno(ENOMEM)),
            None => pages(memory.find_gap(new_len, MMAP_CEILING).ok_or(Errno(ENOMEM))?, new_len)?,
        };
        if flags & MREMAP_FIXED != 0 && new.start < old.end && old.start < new.end {
            return Err(Errno(EINVAL));
        }
        let kept = new_len.min(old.end - start);
        memory.unmap(start + kept..old.end);
        if new.start != start {
            memory.unmap(new.clone());
            memory.relocate(start..start + kept, new.start);
        }
        memory.map(new.start + kept..new.end, protection, continuation);
        if view.is_some() {
            memory.change(new.start + kept..new.end, |region| region.view = view.clone());
        }
        memory.notify(Notice::Remapped { old: start, new: new.clone() });
        Ok(new.start)
    }
}
