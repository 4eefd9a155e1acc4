//! Finds and reads the files that a program needs.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustc_hash::FxHashSet;
use tacit_hints::{ConstantTime, Hints, Record};
use tacit_profile::sha256_hex;

use super::search::{dependencies, libraries_at};
use super::{Job, plug_ins};
use crate::defense::Defense;
use crate::error::{Error, OfFile, Problem};
use tacit_elf::{Image, Linkage, Symbol};

const MOST_FILE_BYTES: u64 = 2 << 30;
const SET_USER_ID: u32 = 0o4000;
const SET_GROUP_ID: u32 = 0o2000;
const GLIBC_LOADER: &[u8] = b"ld-linux-x86-64.so.2";

/// What a file is to the folder.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Program,
    Loader,
    Library,
    /// A library that is there only because the system's configuration names it, or one that needs it.
    PlugIn,
}

pub struct Source {
    /// Canonical; empty for a library that Tacit adds.
    pub path: PathBuf,
    pub opened_as: BTreeSet<PathBuf>,
    pub data: Vec<u8>,
    /// The name of its copy.
    pub name: OsString,
    pub part: Part,
    facts: Facts,
}

/// What a file's headers say about its place among the others.
#[derive(Default)]
struct Facts {
    soname: Option<OsString>,
    needed: Vec<OsString>,
    interpreter: Option<PathBuf>,
    imports: BTreeSet<Vec<u8>>,
    exports: FxHashSet<Vec<u8>>,
    required_calls: Vec<Vec<u8>>,
    is_from_glibc: bool,
}

pub struct Sources {
    /// The program comes first.
    pub all: Vec<Source>,
    pub starts_threads: bool,
    /// Why each plug-in was left out that cannot be hardened.
    pub refused_plug_ins: Vec<Error>,
}

fn mode_of(path: &Path) -> Result<u32, Error> {
    Ok(fs::metadata(path).map_err(Error::io("read", path))?.permissions().mode())
}

/// Refuses a program that cannot be hardened, before time goes into training it.
pub fn check_can_harden(program: &Path) -> Result<(), Error> {
    if mode_of(program)? & SET_USER_ID != 0 {
        return Err(Problem::unsupported(
            "it is set-user-ID, and its copy would load code from a movable folder",
        )
        .of(program));
    }
    let Some(loader) = Source::read(program)?.facts.interpreter else { return Ok(()) };
    if Source::read(&loader)?.facts.soname.as_deref().map(OsStr::as_bytes) != Some(GLIBC_LOADER) {
        return Err(
            Problem::unsupported(format!("its loader, {}, is not glibc's", loader.display())).of(program)
        );
    }
    Ok(())
}

/// Refuses what can be seen, before any analysis, not to work.
pub fn check_supported(image: &Image, linkage: &Linkage) -> Result<(), Problem> {
    if [".go.buildinfo", ".gopclntab", ".note.go.buildid"].iter().any(|name| image.section(name).is_some()) {
        return Err(Problem::unsupported(
            "it is written in Go, whose runtime inspects its own code and stacks; keep its key in SoftHSM or ssh-agent, as docs/services.md shows",
        ));
    }
    // Their callers keep values in registers that the calling convention gives away.
    let is_profiler =
        |symbol: &Symbol| !symbol.is_defined && matches!(symbol.name, b"mcount" | b"__fentry__");
    if linkage.symbols.iter().any(is_profiler) {
        return Err(Problem::unsupported("it was built for gprof; rebuild it without -pg"));
    }
    if linkage.relocates_text() {
        return Err(Problem::unsupported("it has text relocations; rebuild it with -fPIC"));
    }
    Ok(())
}

fn contains(data: &[u8], wanted: &[u8]) -> bool {
    memchr::memmem::find(data, wanted).is_some()
}

fn os_string(bytes: &[u8]) -> OsString {
    OsStr::from_bytes(bytes).to_owned()
}

impl Facts {
    fn read(data: &[u8]) -> Result<Self, Problem> {
        let image = Image::parse(data)?;
        // A repaired library is ordinary code, and may have been dropped in for the system's own.
        let is_only_repaired =
            || Hints::read(image.data).is_ok_and(|hints| hints.list().all(|it| it.0 == ConstantTime::KIND));
        if image.section(tacit_hints::SECTION).is_some() && !is_only_repaired() {
            return Err(Problem::unsupported("it is hardened already; give tacit the original"));
        }
        let linkage = Linkage::read(&image);
        check_supported(&image, &linkage)?;
        let imports = linkage.symbols.iter().filter(|symbol| !symbol.is_defined);
        Ok(Self {
            soname: linkage.soname().map(os_string),
            needed: linkage.needed().map(os_string).collect(),
            interpreter: image.interpreter().map(|path| os_string(path).into()),
            imports: imports.map(|symbol| symbol.name.to_vec()).collect(),
            exports: linkage.symbols.iter().filter(|it| it.is_defined).map(|it| it.name.to_vec()).collect(),
            required_calls: linkage.required_calls(&image).map(<[u8]>::to_vec).collect(),
            is_from_glibc: image.interpreter().is_some() || contains(data, b"GLIBC_TUNABLES"),
        })
    }
}

impl Source {
    pub fn own(name: &str, data: &[u8]) -> Self {
        let facts = Facts { soname: Some(name.into()), ..Facts::default() };
        let (path, opened_as) = Default::default();
        Self { path, opened_as, data: data.to_vec(), name: name.into(), part: Part::Library, facts }
    }

    pub fn is_own(&self) -> bool {
        self.path.as_os_str().is_empty()
    }

    /// Whether it is glibc's loader or one of its libraries, which call each other in private.
    pub fn is_part_of_glibc(&self) -> bool {
        self.part != Part::Program && memchr::memmem::find(&self.data, b"GLIBC_PRIVATE\0").is_some()
    }

    pub fn uses_glibc(&self) -> bool {
        self.facts.is_from_glibc
    }

    pub fn is_set_group_id(&self) -> bool {
        self.part == Part::Program && mode_of(&self.path).is_ok_and(|mode| mode & SET_GROUP_ID != 0)
    }

    pub fn has_loader(&self) -> bool {
        self.facts.interpreter.is_some()
    }

    pub(super) fn exports_starting(&self, start: &str) -> bool {
        self.facts.exports.iter().any(|name| name.starts_with(start.as_bytes()))
    }

    /// Whether the loader came to this file when a module asked for `name`.
    pub fn answers_to(&self, name: &[u8]) -> bool {
        let name = Path::new(OsStr::from_bytes(name)).file_name();
        name == Some(&self.name) || self.opened_as.iter().any(|path| path.file_name() == name)
    }

    fn read(opened_as: &Path) -> Result<Self, Error> {
        let path = fs::canonicalize(opened_as).map_err(Error::io("find", opened_as))?;
        let metadata = fs::metadata(&path).map_err(Error::io("read", &path))?;
        if !metadata.is_file() {
            return Err(Problem::malformed("not a regular file").of(&path));
        }
        if metadata.len() > MOST_FILE_BYTES {
            return Err(Problem::TooLarge("it is larger than 2 GiB").of(&path));
        }
        let data = fs::read(&path).map_err(Error::io("read", &path))?;
        let facts = match Facts::read(&data) {
            Err(Problem::NoCode) => Facts::default(),
            facts => facts.map_err(|problem| problem.of(&path))?,
        };
        let soname = facts.soname.as_deref().and_then(|soname| Path::new(soname).file_name());
        let name = soname.or(opened_as.file_name()).unwrap_or_default().to_owned();
        Ok(Self { opened_as: [opened_as.to_owned()].into(), path, data, name, part: Part::Library, facts })
    }
}

impl Sources {
    pub fn collect(job: &Job, helpers: &[PathBuf]) -> Result<Self, Error> {
        let program = &job.profile.program;
        let mut sources = Self { all: Vec::new(), starts_threads: false, refused_plug_ins: Vec::new() };
        sources.add_program(program, &job.name)?;
        for helper in helpers {
            sources.add_program(helper, helper.file_name().unwrap_or_default())?;
        }
        let loaders: Vec<_> =
            sources.all.iter().filter_map(|program| program.facts.interpreter.clone()).collect();
        for loader in &loaders {
            sources.add(loader)?.part = Part::Loader;
        }
        if sources.all.iter().filter(|source| source.part == Part::Loader).count() > 1 {
            return Err(Error::Refused(
                "the programs have different loaders; harden each into a folder of its own".into(),
            ));
        }
        let loader = loaders.first().map(PathBuf::as_path);
        for module in &job.profile.modules {
            // The name that the loader asked for makes the better name for the copy.
            let is_current = |path: &&PathBuf| fs::canonicalize(path).is_ok_and(|path| path == module.path);
            let source = sources.add(module.opened_as.iter().find(is_current).unwrap_or(&module.path))?;
            source.opened_as.extend(module.opened_as.iter().cloned());
            if sha256_hex(&source.data) != module.sha256 {
                return Err(Error::Refused(format!(
                    "{} has changed since training; train again",
                    module.path.display()
                )));
            }
        }
        let untrained = job.profile.modules.is_empty().then_some(program).into_iter().chain(helpers).cloned();
        let libraries = job.libraries.iter().map(|path| libraries_at(path)).collect::<Result<Vec<_>, _>>()?;
        for file in untrained.chain(libraries.concat()) {
            sources.add_with_dependencies(&file, loader)?;
        }
        if job.defenses.has(Defense::Mask) {
            sources.add_plug_ins(loader);
        }
        if let Some(unwinder) = sources.unwinder() {
            sources.add(&unwinder)?;
        }
        // In a static program, the C library's thread code shows by the file name in its assertions.
        sources.starts_threads = sources.imports_any(&["pthread_create", "thrd_create"])
            || (loader.is_none() && contains(&sources.all[0].data, b"allocatestack.c"));
        Ok(sources)
    }

    fn add_program(&mut self, path: &Path, name: &OsStr) -> Result<(), Error> {
        check_can_harden(path)?;
        let program = Source { name: name.to_owned(), part: Part::Program, ..Source::read(path)? };
        match self.all.iter().find(|other| other.name == name || other.path == program.path) {
            Some(other) if other.path == program.path => {}
            Some(other) => {
                return Err(Error::Refused(format!(
                    "{} and {} have the same name, and cannot share a folder; name one by a link",
                    other.path.display(),
                    path.display()
                )));
            }
            None => self.all.push(program),
        }
        Ok(())
    }

    fn add_with_dependencies(&mut self, file: &Path, loader: Option<&Path>) -> Result<(), Error> {
        let file = std::path::absolute(file).map_err(Error::io("find", file))?;
        let source = self.add(&file)?;
        let Some(loader) = loader.filter(|_| source.part != Part::Program || source.has_loader()) else {
            return Ok(());
        };
        dependencies(loader, &file)?.iter().try_for_each(|dependency| self.add(dependency).map(drop))
    }

    /// One that cannot be hardened is no error, as the program may never load it.
    fn add_plug_ins(&mut self, loader: Option<&Path>) {
        let first = self.all.len();
        for plug_in in plug_ins::configured(self) {
            let before = self.all.len();
            if let Err(error) = self.add_with_dependencies(&plug_in, loader) {
                self.all.truncate(before);
                self.refused_plug_ins.push(error);
            }
        }
        self.all[first..].iter_mut().for_each(|source| source.part = Part::PlugIn);
    }

    fn add(&mut self, path: &Path) -> Result<&mut Source, Error> {
        let canonical = fs::canonicalize(path).map_err(Error::io("find", path))?;
        let index = self.all.iter().position(|source| source.path == canonical).unwrap_or(self.all.len());
        if index == self.all.len() {
            let mut source = Source::read(path)?;
            while self.all.iter().any(|other| other.part != Part::Program && other.name == source.name) {
                source.name.push("+");
            }
            self.all.push(source);
        }
        self.all[index].opened_as.insert(path.to_owned());
        Ok(&mut self.all[index])
    }

    fn imports_any(&self, names: &[&str]) -> bool {
        self.all.iter().any(|source| names.iter().any(|name| source.facts.imports.contains(name.as_bytes())))
    }

    /// Whether any of the functions that some module calls has a name that starts so.
    pub(super) fn imports_starting(&self, starts: &[&str]) -> bool {
        let mut imports = self.all.iter().flat_map(|source| &source.facts.imports);
        imports.any(|name| starts.iter().any(|start| name.starts_with(start.as_bytes())))
    }

    /// These sources, and the libraries that they need.
    fn with_needed(&self, mut scope: Vec<usize>) -> Vec<usize> {
        let mut searched = 0;
        while let Some(&member) = scope.get(searched) {
            searched += 1;
            for name in &self.all[member].facts.needed {
                let library = self.all.iter().position(|source| source.answers_to(name.as_bytes()));
                scope.extend(library.filter(|library| !scope.contains(library)));
            }
        }
        scope
    }

    /// Whether every function that a source calls is defined by the program, by itself, or by a library
    /// that either needs. Lazy binding tolerates one that is missing, or that comes with a later plug-in.
    /// That must hold in each program that needs the source, and for a plug-in, in the first.
    pub fn has_all_imports(&self, index: usize) -> bool {
        let programs = (0..self.all.len()).filter(|&it| self.all[it].part == Part::Program);
        let users: Vec<_> = programs.filter(|&it| self.with_needed(vec![it]).contains(&index)).collect();
        let holds_in = |&program: &usize| {
            let scope = self.with_needed(vec![program, index]);
            let is_defined = |name| scope.iter().any(|&member| self.all[member].facts.exports.contains(name));
            self.all[index].facts.required_calls.iter().all(is_defined)
        };
        if users.is_empty() { holds_in(&0) } else { users.iter().all(holds_in) }
    }

    /// The C library loads the unwinder only when one of these is first called.
    fn unwinder(&self) -> Option<PathBuf> {
        let libc = self.all.iter().find(|source| source.name == "libc.so.6")?;
        let unwinder = libc.path.with_file_name("libgcc_s.so.1");
        (self.imports_any(&["pthread_cancel", "pthread_exit", "backtrace"]) && unwinder.exists())
            .then_some(unwinder)
    }

    /// Whether a module contains `tacit_classify`, which names secrets that are already in memory.
    pub fn classifies_secrets(&self) -> bool {
        self.all.iter().any(|source| contains(&source.data, b"\x0f\x1f\x84\x37TACS"))
    }

    pub fn loader(&self) -> Option<&Source> {
        self.all.iter().find(|source| source.part == Part::Loader)
    }

    pub fn redirects(&self) -> Vec<(Vec<u8>, Vec<u8>)> {
        let needed: BTreeSet<_> =
            self.all.iter().flat_map(|source| &source.facts.needed).map(OsString::as_os_str).collect();
        let mut redirects = Vec::new();
        for source in self.all.iter().filter(|source| source.part != Part::Program) {
            let paths = source.opened_as.iter().chain((!source.is_own()).then_some(&source.path));
            let names =
                paths.clone().filter_map(|path| path.file_name()).filter(|name| needed.contains(name));
            let originals: BTreeSet<_> = paths
                .map(|path| path.as_os_str())
                .chain(names)
                .chain(source.facts.soname.as_deref())
                .collect();
            redirects.extend(
                originals
                    .into_iter()
                    .map(|original| (original.as_bytes().to_vec(), source.name.as_bytes().to_vec())),
            );
        }
        redirects
    }
}
