//! Names the instruction at an address by its module and its original address there.

use std::collections::HashMap;
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use tacit_elf::origins::Origins;
use tacit_elf::{Image, Symboliser, page_down};

use crate::file::{Module, Site, SiteId};

/// Whether the file is a masked program.
pub fn is_hardened(program: &Path) -> bool {
    fs::read(program).is_ok_and(|bytes| Origins::read(&bytes).is_some())
}

#[derive(Default)]
struct ModuleFile {
    origins: Option<Origins>,
    /// The address of each segment's first page, by that page's offset in the file.
    segments: Vec<(u64, u64)>,
    extent: Range<u64>,
    symboliser: Option<Symboliser>,
}

impl ModuleFile {
    fn parse(path: &Path, bytes: &[u8]) -> Option<Self> {
        let image = Image::parse_loosely(bytes).ok()?;
        let segments: Vec<_> =
            image.loadable().map(|it| (page_down(it.offset), page_down(it.address))).collect();
        let end = image.loadable().map(|segment| segment.range().end).max()?;
        Some(Self {
            origins: Origins::read(bytes),
            extent: segments.first()?.1..end,
            segments,
            symboliser: Some(Symboliser::new(path, &image, &[])),
        })
    }

    fn function_at(&self, address: u64) -> Option<String> {
        self.symboliser.as_ref()?.functions().name_at(address)
    }
}

#[derive(Clone)]
struct Placement {
    addresses: Range<u64>,
    module: usize,
    bias: u64,
}

/// Where one process has its modules.
#[derive(Clone, Default)]
pub struct Layout(Vec<Placement>);

impl Layout {
    /// The address in its module's own file, if it lies in one.
    pub fn offset_in_module(&self, address: u64) -> Option<u64> {
        self.0.iter().find(|it| it.addresses.contains(&address)).map(|it| address.wrapping_sub(it.bias))
    }
}

#[derive(Default)]
pub struct Sites {
    pub modules: Vec<Module>,
    pub sites: Vec<Site>,
    files: Vec<ModuleFile>,
    by_path: HashMap<PathBuf, usize>,
    by_place: HashMap<(usize, u64, bool), SiteId>,
}

impl Sites {
    /// A path that is no ELF file gives a module without segments.
    pub fn module(&mut self, path: &Path) -> usize {
        if let Some(&known) = self.by_path.get(path) {
            return known;
        }
        let bytes = if path.is_absolute() && path.is_file() { fs::read(path).ok() } else { None };
        let file = bytes.as_deref().and_then(|bytes| ModuleFile::parse(path, bytes)).unwrap_or_default();
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        self.modules.push(Module {
            sha256: tacit_profile::sha256_hex(bytes.as_deref().unwrap_or(name.as_bytes())),
            source_sha256: file.origins.as_ref().map(|origins| origins.source_sha256().to_owned()),
            name,
            path: path.to_string_lossy().into_owned(),
        });
        self.files.push(file);
        self.by_path.insert(path.to_owned(), self.files.len() - 1);
        self.files.len() - 1
    }

    /// Notes that the page at `offset` in a file is mapped at `address`.
    pub fn place(&mut self, layout: &mut Layout, path: &Path, address: u64, offset: u64) {
        let module = self.module(path);
        let file = &self.files[module];
        let Some(&(_, page)) = file.segments.iter().find(|segment| segment.0 == offset) else { return };
        let bias = address.wrapping_sub(page);
        let addresses = file.extent.start.wrapping_add(bias)..file.extent.end.wrapping_add(bias);
        layout.0.retain(|old| old.addresses.end <= addresses.start || addresses.end <= old.addresses.start);
        layout.0.push(Placement { addresses, module, bias });
    }

    /// The module that holds an address, and the address in that module's own file.
    pub fn locate(&mut self, layout: &Layout, address: u64) -> (usize, u64) {
        match layout.0.iter().find(|it| it.addresses.contains(&address)) {
            Some(placement) => (placement.module, address.wrapping_sub(placement.bias)),
            None => (self.module(Path::new("[no module]")), address),
        }
    }

    /// Whether the second lies no further behind the first than one instruction can be long.
    pub fn are_adjacent(&self, first: SiteId, second: SiteId) -> bool {
        const MAX_INSTRUCTION_BYTES: u64 = 15;
        let [first, second] = [first, second].map(|site| &self.sites[site as usize]);
        first.module == second.module && second.offset.wrapping_sub(first.offset) <= MAX_INSTRUCTION_BYTES
    }

    pub fn at(&mut self, layout: &Layout, address: u64) -> SiteId {
        let (module, address) = self.locate(layout, address);
        let file = &self.files[module];
        let original = file.origins.as_ref().map_or(Some(address), |origins| origins.original(address));
        let (offset, in_runtime) = (original.unwrap_or(address), original.is_none());
        *self.by_place.entry((module, offset, in_runtime)).or_insert_with(|| {
            let function = file.function_at(offset).or_else(|| file.function_at(address));
            self.sites.push(Site { module, offset, function, in_runtime, stores_secret: false, loads: None });
            (self.sites.len() - 1) as SiteId
        })
    }
}
