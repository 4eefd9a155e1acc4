//! The ELF files that training meets, and where each process has them.

use std::cell::LazyCell;
use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::fs;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use tacit_elf::{Image, Linkage, Symboliser, constants as elf};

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
        let image = Image::parse_loosely(data).ok()?;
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
        for segment in &image.segments {
            let (is_loaded, is_writable) = (segment.kind == elf::PT_LOAD, segment.is_writable());
            if is_loaded && !is_writable || segment.kind == elf::PT_GNU_RELRO {
                file.read_only.push(segment.range());
            }
            if is_loaded {
                file.segments.push(Segment {
                    addresses: segment.range(),
                    file_offset: segment.offset,
                    is_writable,
                });
            }
        }
        file.interpreter = image.interpreter().map(|name| OsStr::from_bytes(name).into());
        for symbol in Linkage::read(&image).symbols.into_iter().chain(image.static_symbols()) {
            let is_code = symbol.is_defined && (symbol.is_function || symbol.is_untyped);
            let Some(name) = str::from_utf8(symbol.name).ok().filter(|_| is_code) else { continue };
            file.is_libc |= name == "__libc_start_main";
            file.is_loader |= name == "_dl_allocate_tls";
            let role = Role::of_allocator(name).or_else(|| Role::of_length_taker(name, symbol.is_resolver));
            file.roles.extend(role.map(|role| (symbol.address, role)));
        }
        // Later roles take the place of earlier ones.
        file.roles.extend(self.declassified_entries(path, &image));
        Some(file).filter(|file| !file.segments.is_empty())
    }

    fn declassified_entries(&mut self, path: &Path, image: &Image) -> Vec<(u64, Role)> {
        let symboliser = LazyCell::new(|| Symboliser::new(path, image, &[]));
        let mut roles = Vec::new();
        for (name, is_defined) in &mut self.declassified {
            for entry in symboliser.functions().entries_of(name) {
                *is_defined = true;
                roles.push((
                    entry.address,
                    if entry.is_resolver { Role::ResolvesDeclassified } else { Role::Declassified },
                ));
            }
        }
        roles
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
