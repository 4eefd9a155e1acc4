//! One module's file: the names, source lines and instructions at its addresses.

mod disassembly;
mod tail_calls;

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use tacit_elf::{Frame, Functions, Image, Symboliser};
use tacit_profile::Module;

use crate::Error;
use crate::model::Location;

/// A module that a profile lists, opened to describe its addresses.
pub struct Binary {
    name: String,
    paths: Rc<[String]>,
    data: Vec<u8>,
    /// The address of each segment, and where the file has its bytes.
    segments: Vec<(u64, Range<usize>)>,
    symboliser: Symboliser,
}

impl Binary {
    /// Debug files are looked for in `debug_folders`, then in the system's.
    pub fn open(module: &Module, debug_folders: &[PathBuf]) -> Result<Self, Error> {
        let path = &module.path;
        let data = fs::read(path)
            .map_err(|cause| tacit_profile::Error::ModuleUnreadable { path: path.clone(), cause })?;
        let image = Image::parse_loosely(&data).map_err(|_| Error::NotElf(path.clone()))?;
        let segments = image.loadable().map(|segment| {
            (
                segment.address,
                segment.offset as usize..segment.offset.saturating_add(segment.file_len) as usize,
            )
        });
        Ok(Self {
            name: path.file_name().unwrap_or_default().display().to_string(),
            paths: [path].into_iter().chain(&module.opened_as).map(|it| it.display().to_string()).collect(),
            segments: segments.collect(),
            symboliser: Symboliser::new(path, &image, debug_folders),
            data,
        })
    }

    /// `None` unless the file still has this hash.
    pub fn open_unchanged(path: &Path, sha256: &str) -> Option<Self> {
        let module = Module { path: path.to_owned(), sha256: sha256.to_owned(), ..Module::default() };
        module.check_unchanged().ok().and_then(|()| Self::open(&module, &[]).ok())
    }

    /// The function and source line at an address of the file.
    pub fn locate(&self, offset: u64) -> Location {
        let frames = self.symboliser.frames_at(offset);
        Location {
            module: self.name.clone(),
            offset,
            source: Frame::most_telling(&frames),
            inlined: if frames.len() > 1 { frames } else { Vec::new() },
            function_start: self.functions().containing(offset),
            module_paths: self.paths.clone(),
            symbols: self
                .functions()
                .containing(offset)
                .into_iter()
                .flat_map(|start| self.functions().symbols(start))
                .collect(),
            is_tail_call: false,
        }
    }

    /// Every name of the code at `offset`: its function's aliases, and the functions inlined there.
    pub fn names_at(&self, offset: u64) -> Vec<String> {
        self.symboliser.names_at(offset)
    }

    /// The names of all its functions.
    pub fn symbol_names(&self) -> impl Iterator<Item = String> {
        self.functions().all_names()
    }

    fn functions(&self) -> &Functions {
        self.symboliser.functions()
    }

    /// From `address` to the end of its segment.
    fn bytes_at(&self, address: u64) -> &[u8] {
        let mut found = self.segments.iter().filter_map(|(start, in_file)| {
            self.data.get(in_file.clone())?.get(address.checked_sub(*start)? as usize..)
        });
        found.find(|bytes| !bytes.is_empty()).unwrap_or_default()
    }
}
