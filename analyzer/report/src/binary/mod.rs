//! One module's file: the names, source lines and instructions at its addresses.

mod debug_file;
mod disassembly;
mod functions;

use std::cell::OnceCell;
use std::fs;
use std::ops::Range;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

use addr2line::Loader;
use object::{Object, ObjectSegment};
use tacit_profile::Module;

use self::functions::{Functions, source_name};
use crate::Error;
use crate::model::{Frame, Location};

/// Intrinsics and fortified wrappers are inlined from here, but the line that matters is their caller's.
const SYSTEM_HEADERS: [&str; 5] =
    ["/usr/include/", "/usr/lib/gcc/", "/usr/lib/llvm", "/usr/lib/clang/", "/rustc/"];

pub struct Binary {
    name: String,
    paths: Rc<[String]>,
    data: Vec<u8>,
    /// The address of each segment, and where the file has its bytes.
    segments: Vec<(u64, Range<usize>)>,
    functions: Functions,
    debug_files: debug_file::DebugFiles,
    /// Unpacking DWARF is slow, and most modules have no finding.
    dwarf: OnceCell<Option<Loader>>,
}

impl Binary {
    pub fn open(module: &Module, debug_folders: &[PathBuf]) -> Result<Self, Error> {
        let path = &module.path;
        let data = fs::read(path)
            .map_err(|cause| tacit_profile::Error::ModuleUnreadable { path: path.clone(), cause })?;
        let file = object::File::parse(&data[..]).map_err(|_| Error::NotElf(path.clone()))?;
        let debug_files = debug_file::find(path, &file, debug_folders);
        let separate = fs::read(&debug_files.dwarf).ok().filter(|_| debug_files.dwarf != *path);
        let functions =
            Functions::read(&file, separate.as_deref().and_then(|it| object::File::parse(it).ok()));
        let segments = file.segments().map(|segment| {
            let (start, bytes) = segment.file_range();
            (segment.address(), start as usize..start.saturating_add(bytes) as usize)
        });
        Ok(Self {
            name: path.file_name().unwrap_or_default().display().to_string(),
            paths: [path].into_iter().chain(&module.opened_as).map(|it| it.display().to_string()).collect(),
            segments: segments.collect(),
            data,
            functions,
            debug_files,
            dwarf: OnceCell::new(),
        })
    }

    /// `None` unless the file still has this hash.
    pub fn open_unchanged(path: &Path, sha256: &str) -> Option<Self> {
        let module = Module { path: path.to_owned(), sha256: sha256.to_owned(), ..Module::default() };
        module.check_unchanged().ok().and_then(|()| Self::open(&module, &[]).ok())
    }

    pub fn locate(&self, offset: u64) -> Location {
        let mut frames = self.dwarf_frames(offset);
        let function = self.functions.containing(offset);
        if frames.is_empty() {
            frames.push(Frame::default());
        }
        // The symbol has the name that callers know, where DWARF may have an internal one.
        if let Some(outermost) = frames.last_mut()
            && let Some(name) = function.and_then(|start| self.functions.names(start).next())
        {
            outermost.function = Some(name);
        }
        let is_system = |frame: &&Frame| {
            frame.file.as_ref().is_some_and(|file| SYSTEM_HEADERS.iter().any(|it| file.starts_with(it)))
        };
        let source = frames.iter().find(|frame| !is_system(frame)).unwrap_or(&frames[0]).clone();
        Location {
            module: self.name.clone(),
            offset,
            source,
            inlined: if frames.len() > 1 { frames } else { Vec::new() },
            function_start: function,
            module_paths: self.paths.clone(),
        }
    }

    /// Every name of the code at `offset`: its function's aliases, and the functions inlined there.
    pub fn names_at(&self, offset: u64) -> Vec<String> {
        let aliases = self.functions.containing(offset).into_iter().flat_map(|it| self.functions.names(it));
        aliases.chain(self.dwarf_frames(offset).into_iter().filter_map(|frame| frame.function)).collect()
    }

    pub fn symbol_names(&self) -> impl Iterator<Item = String> {
        self.functions.all_names()
    }

    /// Innermost first. Damaged DWARF counts as none.
    fn dwarf_frames(&self, offset: u64) -> Vec<Frame> {
        let files = &self.debug_files;
        let load = || Loader::new_with_sup(&files.dwarf, files.supplement.as_ref()).ok();
        let dwarf = self.dwarf.get_or_init(load).as_ref().filter(|_| offset < u64::MAX);
        let Some(mut found) = dwarf.and_then(|it| it.find_frames(offset).ok()) else { return Vec::new() };
        let mut frames = Vec::new();
        while let Ok(Some(frame)) = found.next() {
            frames.push(Frame {
                function: frame
                    .function
                    .as_ref()
                    .and_then(|it| it.raw_name().ok())
                    .map(|it| source_name(&it)),
                file: frame.location.as_ref().and_then(|it| it.file).map(tidy),
                line: frame.location.and_then(|it| it.line).filter(|&line| line > 0),
            });
        }
        frames
    }

    /// From `address` to the end of its segment.
    fn bytes_at(&self, address: u64) -> &[u8] {
        let mut found = self.segments.iter().filter_map(|(start, in_file)| {
            self.data.get(in_file.clone())?.get(address.checked_sub(*start)? as usize..)
        });
        found.find(|bytes| !bytes.is_empty()).unwrap_or_default()
    }
}

/// Removes the `.` and `folder/..` that build systems leave in paths.
fn tidy(path: &str) -> String {
    let mut tidied = PathBuf::new();
    for component in Path::new(path).components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir if tidied.file_name().is_some() => _ = tidied.pop(),
            other => tidied.push(other),
        }
    }
    tidied.display().to_string()
}
