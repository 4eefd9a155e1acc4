//! Says where an instruction came from: its module, its offset there, and its function.

use std::cell::OnceCell;
use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use object::elf::{FileHeader64, PF_X, PT_LOAD, ProgramHeader64};
use object::read::elf::{ElfFile64, FileHeader, ProgramHeader};
use object::{LittleEndian as LE, Object, ObjectSymbol, ReadCache, SymbolKind};
use serde::Serialize;

use super::memory::{EXECUTE, Memory, PAGE};

/// A mapped file.
pub struct Module {
    pub file: File,
    pub path: PathBuf,
    /// Both are read on first use, as most files are not code and most runs ask for few names.
    segments: OnceCell<Vec<Segment>>,
    functions: OnceCell<Vec<Function>>,
}

struct Segment {
    in_file: Range<u64>,
    address: u64,
    executable: bool,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Function {
    address: u64,
    size: u64,
    name: String,
}

impl Module {
    pub fn new(file: File, path: PathBuf) -> Rc<Self> {
        Rc::new(Self { file, path, segments: OnceCell::new(), functions: OnceCell::new() })
    }

    /// Opens the file anew, because the guest may share this descriptor's position.
    fn reopen(&self) -> io::Result<File> {
        File::open(format!("/proc/self/fd/{}", self.file.as_raw_fd())).or_else(|_| File::open(&self.path))
    }

    fn segments(&self) -> &[Segment] {
        self.segments.get_or_init(|| self.read_segments().unwrap_or_default())
    }

    fn read_segments(&self) -> Option<Vec<Segment>> {
        let data = ReadCache::new(self.reopen().ok()?);
        let headers = FileHeader64::<LE>::parse(&data).ok()?.program_headers(LE, &data).ok()?;
        let segment = |header: &ProgramHeader64<LE>| Segment {
            in_file: header.p_offset(LE)..header.p_offset(LE).saturating_add(header.p_filesz(LE)),
            address: header.p_vaddr(LE),
            executable: header.p_flags(LE) & PF_X != 0,
        };
        Some(headers.iter().filter(|it| it.p_type(LE) == PT_LOAD).map(segment).collect())
    }

    /// In order of address.
    fn functions(&self) -> &[Function] {
        self.functions.get_or_init(|| self.read_functions().unwrap_or_default())
    }

    fn read_functions(&self) -> Option<Vec<Function>> {
        let data = ReadCache::new(self.reopen().ok()?);
        let elf = ElfFile64::<LE, _>::parse(&data).ok()?;
        let mut functions: Vec<_> = (elf.symbols().chain(elf.dynamic_symbols()))
            .filter(|it| it.kind() == SymbolKind::Text && !it.is_undefined())
            .filter_map(|it| {
                let name = String::from_utf8_lossy(it.name_bytes().ok()?).into();
                Some(Function { address: it.address(), size: it.size(), name })
            })
            .collect();
        functions.sort();
        Some(functions)
    }
}

/// An ELF file whose code is mapped.
#[derive(Clone)]
pub struct MappedModule {
    module: Rc<Module>,
    /// What is added to an address in the file to give its address in the program.
    pub base: u64,
    /// From its first executable address to its last.
    pub code: Range<u64>,
}

impl MappedModule {
    /// The name under which the program opened it.
    pub fn path(&self) -> &Path {
        &self.module.path
    }

    pub fn read(&self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.module.reopen()?.read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    pub(super) fn entries_of(&self, name: &str) -> impl Iterator<Item = u64> {
        let named = self.module.functions().iter().filter(move |it| it.name == name);
        named.map(|it| self.base.wrapping_add(it.address))
    }
}

/// The same mapping of the same file, however much of its code is mapped so far.
impl PartialEq for MappedModule {
    fn eq(&self, other: &Self) -> bool {
        self.base == other.base && Rc::ptr_eq(&self.module, &other.module)
    }
}

pub(super) fn mapped_modules(memory: &Memory) -> Vec<MappedModule> {
    let mut modules: Vec<MappedModule> = Vec::new();
    for (start, region) in memory.regions().filter(|(_, region)| region.protection & EXECUTE != 0) {
        let Some((module, offset)) = &region.file else { continue };
        let holds = |it: &&Segment| (it.in_file.start & !(PAGE - 1)..it.in_file.end).contains(offset);
        let Some(segment) = module.segments().iter().filter(|it| it.executable).find(holds) else { continue };
        let address = segment.address.wrapping_add(*offset).wrapping_sub(segment.in_file.start);
        let mapped = MappedModule {
            module: module.clone(),
            base: start.wrapping_sub(address),
            code: start..region.end,
        };
        match modules.iter_mut().find(|known| **known == mapped) {
            Some(known) => known.code.end = region.end,
            None => modules.push(mapped),
        }
    }
    modules
}

/// An instruction's file and offset in it, or its address if it has no file.
pub struct Origin(Option<Rc<Module>>, u64);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Site {
    pub module: String,
    /// The address in the module's ELF file.
    pub offset: u64,
    pub function: Option<String>,
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}+{:#x}", self.module, self.offset)?;
        self.function.iter().try_for_each(|name| write!(f, " in {name}"))
    }
}

impl Origin {
    pub(super) fn of(address: u64, memory: &Memory) -> Self {
        match memory.region_at(address).and_then(|(start, region)| Some((start, region.file.as_ref()?))) {
            Some((start, (module, offset))) => Self(Some(module.clone()), offset + (address - start)),
            None => Self(None, address),
        }
    }

    pub fn site(&self) -> Site {
        let Self(Some(module), position) = self else {
            return Site { module: "[anonymous]".into(), offset: self.1, function: None };
        };
        let segment = module.segments().iter().find(|it| it.in_file.contains(position));
        let offset = segment.map_or(*position, |it| it.address.wrapping_add(position - it.in_file.start));
        let functions = module.functions();
        let nearest = functions[..functions.partition_point(|it| it.address <= offset)].last();
        Site {
            module: module.path.file_name().unwrap_or_default().to_string_lossy().into(),
            offset,
            function: nearest.filter(|it| offset - it.address < it.size).map(|it| it.name.clone()),
        }
    }
}
