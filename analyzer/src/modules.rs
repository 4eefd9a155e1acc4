//! The ELF files that training meets, and where each process has them.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::fs;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use object::LittleEndian as LE;
use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader, Sym};

use crate::calls::Role;
use crate::residence::Residence;
use crate::taint::ReadOnly;

const PAGE_MASK: u64 = 0xfff;
/// Ample for the kernel's few pages.
const VDSO_BYTES: u64 = 0x8000;

pub type ModuleId = usize;

struct Segment {
    addresses: Range<u64>,
    file_offset: u64,
    is_writable: bool,
}

/// Addresses are the ELF file's own.
pub struct ModuleFile {
    pub path: PathBuf,
    pub sha256: String,
    pub opened_as: BTreeSet<PathBuf>,
    pub interpreter: Option<PathBuf>,
    pub is_libc: bool,
    pub is_loader: bool,
    segments: Vec<Segment>,
    read_only: Vec<Range<u64>>,
    roles: Vec<(u64, Role)>,
}

impl ModuleFile {
    /// Whether some of these addresses belong to a segment that is never writable.
    pub fn has_constants_in(&self, range: Range<u64>) -> bool {
        let overlaps =
            |segment: &Segment| range.start < segment.addresses.end && segment.addresses.start < range.end;
        self.segments.iter().any(|segment| !segment.is_writable && overlaps(segment))
    }
}

pub struct Modules {
    pub files: Vec<ModuleFile>,
    /// The names to declassify, and whether a module defines each.
    pub declassified: HashMap<String, bool>,
    by_path: HashMap<PathBuf, Option<ModuleId>>,
}

impl Modules {
    pub fn new(declassified: &[String]) -> Self {
        let declassified = declassified.iter().map(|name| (name.clone(), false)).collect();
        Self { files: Vec::new(), declassified, by_path: HashMap::new() }
    }

    /// `None` for a file that is gone or is no ELF module, such as one that backs generated code.
    pub fn find(&mut self, path: &Path) -> Option<ModuleId> {
        let path = fs::canonicalize(path).ok().filter(|path| path.is_file())?;
        if let Some(&known) = self.by_path.get(&path) {
            return known;
        }
        let id = self.read(&path).map(|file| {
            self.files.push(file);
            self.files.len() - 1
        });
        self.by_path.insert(path, id);
        id
    }

    fn read(&mut self, path: &Path) -> Option<ModuleFile> {
        let data = &fs::read(path).ok()?[..];
        let header = FileHeader64::<LE>::parse(data).ok()?;
        let mut file = ModuleFile {
            path: path.to_owned(),
            sha256: tacit_profile::sha256_hex(data),
            opened_as: BTreeSet::new(),
            interpreter: None,
            is_libc: false,
            is_loader: false,
            segments: Vec::new(),
            read_only: Vec::new(),
            roles: Vec::new(),
        };
        for segment in header.program_headers(LE, data).ok()? {
            let addresses = segment.p_vaddr(LE)..segment.p_vaddr(LE).checked_add(segment.p_memsz(LE))?;
            let is_loaded = segment.p_type(LE) == elf::PT_LOAD;
            let is_writable = segment.p_flags(LE) & elf::PF_W != 0;
            if is_loaded && !is_writable || segment.p_type(LE) == elf::PT_GNU_RELRO {
                file.read_only.push(addresses.clone());
            }
            if is_loaded {
                file.segments.push(Segment { addresses, file_offset: segment.p_offset(LE), is_writable });
            }
            if let Ok(Some(interpreter)) = segment.interpreter(LE, data) {
                file.interpreter = Some(OsStr::from_bytes(interpreter).into());
            }
        }
        let sections = header.sections(LE, data).unwrap_or_default();
        for table in [elf::SHT_DYNSYM, elf::SHT_SYMTAB] {
            let symbols = sections.symbols(LE, data, table).unwrap_or_default();
            for symbol in symbols.iter().filter(|symbol| !symbol.is_undefined(LE)) {
                if matches!(symbol.st_type(), elf::STT_FUNC | elf::STT_GNU_IFUNC | elf::STT_NOTYPE)
                    && let Some(name) =
                        symbols.symbol_name(LE, symbol).ok().and_then(|it| str::from_utf8(it).ok())
                {
                    file.is_libc |= name == "__libc_start_main";
                    file.is_loader |= name == "_dl_allocate_tls";
                    let role = self.role_of(name, symbol.st_type() == elf::STT_GNU_IFUNC);
                    file.roles.extend(role.map(|role| (symbol.st_value(LE), role)));
                }
            }
        }
        Some(file).filter(|file| !file.segments.is_empty())
    }

    fn role_of(&mut self, name: &str, is_resolver: bool) -> Option<Role> {
        // Compilers name their specialised copies `function.isra.0` and the like.
        let source_name = name.split('.').next().filter(|_| !name.ends_with(".cold")).unwrap_or(name);
        if let Some(is_defined) = self.declassified.get_mut(source_name) {
            *is_defined = true;
            return Some(if is_resolver { Role::ResolvesDeclassified } else { Role::Declassified });
        }
        Role::of_allocator(name).or_else(|| Role::of_length_taker(name, is_resolver))
    }
}

#[derive(Clone)]
pub struct Placement {
    pub addresses: Range<u64>,
    /// `None` for the vDSO.
    pub module: Option<ModuleId>,
    /// What the process adds to the file's addresses.
    pub bias: u64,
}

/// The modules of one process.
#[derive(Clone, Default)]
pub struct Layout {
    placements: Vec<Placement>,
    pub read_only: ReadOnly,
    pub roles: HashMap<u64, Role>,
    pub residence: Residence,
}

impl Layout {
    pub fn at(&self, address: u64) -> Option<&Placement> {
        self.placements.iter().find(|placement| placement.addresses.contains(&address))
    }

    pub fn place_vdso(&mut self, address: u64) {
        self.placements.push(Placement { addresses: address..address + VDSO_BYTES, module: None, bias: 0 });
    }

    /// Notes that the page at `file_offset` is mapped at `address`.
    pub fn place(&mut self, id: ModuleId, file: &ModuleFile, address: u64, file_offset: u64) {
        if self.at(address).is_some_and(|placement| placement.module == Some(id)) {
            return;
        }
        let segment = file.segments.iter().find(|segment| segment.file_offset & !PAGE_MASK == file_offset);
        let (Some(segment), Some(first), Some(last)) = (segment, file.segments.first(), file.segments.last())
        else {
            return;
        };
        let bias = address.wrapping_sub(segment.addresses.start & !PAGE_MASK);
        let placed = |range: &Range<u64>| range.start.wrapping_add(bias)..range.end.wrapping_add(bias);
        let addresses = placed(&(first.addresses.start & !PAGE_MASK..last.addresses.end));
        file.read_only.iter().for_each(|range| self.read_only.insert(placed(range)));
        self.roles.extend(file.roles.iter().map(|&(address, role)| (address.wrapping_add(bias), role)));
        // In front, so that it wins over the vDSO's generous extent.
        self.placements.insert(0, Placement { addresses, module: Some(id), bias });
    }

    /// Forgets the modules that start in `range`.
    pub fn unmap(&mut self, range: &Range<u64>) {
        for gone in self.placements.extract_if(.., |placement| range.contains(&placement.addresses.start)) {
            self.read_only.remove(&gone.addresses);
            self.roles.retain(|address, _| !gone.addresses.contains(address));
        }
    }
}
