//! The function, source file and line at each address of a module.

use std::cell::OnceCell;
use std::fs;
use std::path::{Component, Path, PathBuf};

use addr2line::Loader;
use serde::Serialize;

use crate::debug_file::{self, DebugFiles};
use crate::names::source_name;
use crate::{Functions, Image};

/// Intrinsics and fortified wrappers are inlined from here, but the line that matters is their caller's.
const SYSTEM_HEADERS: [&str; 5] =
    ["/usr/include/", "/usr/lib/gcc/", "/usr/lib/llvm", "/usr/lib/clang/", "/rustc/"];

/// A function and a position in its source.
#[derive(Clone, Debug, PartialEq, Default, Serialize)]
#[non_exhaustive]
pub struct Frame {
    /// As `names::source_name` spells it.
    pub function: Option<String>,
    /// The source file, as the compiler was given it.
    pub file: Option<String>,
    /// The first is 1.
    pub line: Option<u32>,
}

impl Frame {
    /// As `FILE:LINE`, or the file alone.
    pub fn position(&self) -> Option<String> {
        let file = self.file.as_ref()?;
        Some(self.line.map_or(file.clone(), |line| format!("{file}:{line}")))
    }

    /// Of the frames at one address, the innermost outside the compiler's and the system's headers.
    pub fn most_telling(frames: &[Self]) -> Self {
        let is_system = |file: &String| SYSTEM_HEADERS.iter().any(|folder| file.starts_with(folder));
        let own = frames.iter().find(|frame| !frame.file.as_ref().is_some_and(is_system));
        own.or(frames.first()).cloned().unwrap_or_default()
    }
}

/// What a module, and any separate debug file that belongs to it, say about its addresses.
pub struct Symboliser {
    functions: Functions,
    debug_files: DebugFiles,
    /// Unpacking DWARF is slow, so it waits for the first question about a source line.
    dwarf: OnceCell<Option<Loader>>,
}

impl Symboliser {
    /// `image` is the file at `path`. Debug files are looked for in `debug_folders`, then in the system's.
    pub fn new(path: &Path, image: &Image, debug_folders: &[PathBuf]) -> Self {
        let debug_files = debug_file::find(path, image, debug_folders);
        let separate = (debug_files.dwarf != path).then(|| fs::read(&debug_files.dwarf).ok()).flatten();
        let separate = separate.as_deref().and_then(|data| Image::parse_loosely(data).ok());
        Self { functions: Functions::read(image, separate.as_ref()), debug_files, dwarf: OnceCell::new() }
    }

    /// The module's functions, with the names that only its debug file has.
    pub fn functions(&self) -> &Functions {
        &self.functions
    }

    /// The functions inlined at `address`, innermost first, and last the compiled one. There is always one.
    pub fn frames_at(&self, address: u64) -> Vec<Frame> {
        let mut frames = self.dwarf_frames(address);
        let mut outermost = frames.pop().unwrap_or_default();
        // The symbol has the name that callers know, where DWARF may have an internal one.
        outermost.function = self.functions.name_at(address).or(outermost.function);
        frames.push(outermost);
        frames
    }

    /// Every name of the code at `address`: its function's aliases, and the functions inlined there.
    pub fn names_at(&self, address: u64) -> Vec<String> {
        let aliases =
            self.functions.containing(address).into_iter().flat_map(|start| self.functions.names(start));
        aliases.chain(self.dwarf_frames(address).into_iter().filter_map(|frame| frame.function)).collect()
    }

    /// Innermost first. Damaged DWARF counts as none.
    fn dwarf_frames(&self, address: u64) -> Vec<Frame> {
        let files = &self.debug_files;
        let load = || Loader::new_with_sup(&files.dwarf, files.supplement.as_ref()).ok();
        let dwarf = self.dwarf.get_or_init(load).as_ref().filter(|_| address < u64::MAX);
        let Some(mut found) = dwarf.and_then(|dwarf| dwarf.find_frames(address).ok()) else {
            return Vec::new();
        };
        let mut frames = Vec::new();
        while let Ok(Some(frame)) = found.next() {
            let symbol = frame.function.as_ref().and_then(|function| function.raw_name().ok());
            frames.push(Frame {
                function: symbol.map(|symbol| source_name(&symbol)),
                file: frame.location.as_ref().and_then(|location| location.file).map(tidy),
                line: frame.location.and_then(|location| location.line).filter(|&line| line > 0),
            });
        }
        frames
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
