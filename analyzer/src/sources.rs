//! Where secrets come from, and which of those places the program has read.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use tacit_pintools::{File, FileId};

use crate::Error;

/// `/dev/random` and `/dev/urandom`.
const RANDOM_DEVICES: [u64; 2] = [libc::makedev(1, 8), libc::makedev(1, 9)];

/// What the user calls secret. `tacit_classify` always counts.
#[derive(Clone, Debug, Default)]
pub struct Secrets {
    pub files: Vec<SecretFile>,
    /// Descriptors that the program inherits from this process.
    pub descriptors: Vec<i32>,
    pub variables: Vec<OsString>,
    /// Positions in the program's `argv`.
    pub arguments: Vec<u64>,
    pub random: Randomness,
    /// Functions whose results are public.
    pub declassified: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct SecretFile {
    pub path: PathBuf,
    /// The whole file if `None`.
    pub bytes: Option<Range<u64>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Randomness {
    #[default]
    Public,
    SecretIfUsed,
    /// Secret, and it is an error if the program draws none.
    Secret,
}

enum Place {
    File { id: FileId, bytes: Range<u64>, streamed: u64 },
    Variable(OsString),
    Argument(u64),
    Random,
}

struct Source {
    place: Place,
    /// For messages.
    name: String,
    is_required: bool,
    was_read: bool,
}

pub struct Sources(Vec<Source>);

impl Sources {
    pub fn new(secrets: &Secrets) -> Result<Self, Error> {
        let mut sources = Vec::new();
        let mut add =
            |place, name, is_required| sources.push(Source { place, name, is_required, was_read: false });
        for SecretFile { path, bytes } in &secrets.files {
            let id = identify(path).map_err(|cause| Error::SecretFile { path: path.clone(), cause })?;
            let place = Place::File { id, bytes: bytes.clone().unwrap_or(0..u64::MAX), streamed: 0 };
            let part = if bytes.is_some() { "the secret part of" } else { "the secret file" };
            add(place, format!("{part} {}", path.display()), true);
        }
        for &fd in &secrets.descriptors {
            // SAFETY: the call takes no pointers.
            let is_inherited = unsafe { libc::fcntl(fd, libc::F_GETFD) } == 0;
            let id = identify(Path::new(&format!("/proc/self/fd/{fd}"))).ok().filter(|_| is_inherited);
            let place =
                Place::File { id: id.ok_or(Error::ClosedDescriptor(fd))?, bytes: 0..u64::MAX, streamed: 0 };
            add(place, if fd == 0 { "its standard input".into() } else { format!("descriptor {fd}") }, true);
        }
        for name in &secrets.variables {
            if std::env::vars_os().all(|(set, value)| set != *name || value.is_empty()) {
                return Err(Error::UnsetVariable(name.display().to_string()));
            }
            add(Place::Variable(name.clone()), format!("the environment variable {}", name.display()), true);
        }
        for &index in &secrets.arguments {
            add(Place::Argument(index), format!("argument {index}"), true);
        }
        if secrets.random != Randomness::Public {
            add(Place::Random, "random numbers".into(), secrets.random == Randomness::Secret);
        }
        Ok(Self(sources))
    }

    pub fn first_unread(&self) -> Option<&str> {
        self.0.iter().find(|source| source.is_required && !source.was_read).map(|source| source.name.as_str())
    }

    /// The secret parts of `length` bytes that came from `file`, as offsets, each with its source's name.
    pub fn read_file(&mut self, file: File, length: u64) -> Vec<(Range<u64>, &str)> {
        let mut parts = Vec::new();
        for source in &mut self.0 {
            let part = match &mut source.place {
                Place::File { id, bytes, streamed } if *id == file.id => {
                    let start = file.position.unwrap_or(*streamed);
                    *streamed += length;
                    bytes.start.saturating_sub(start)..bytes.end.saturating_sub(start).min(length)
                }
                Place::Random if file.id.inode == 0 && RANDOM_DEVICES.contains(&file.id.device) => 0..length,
                _ => continue,
            };
            if !part.is_empty() {
                source.was_read = true;
                parts.push((part, source.name.as_str()));
            }
        }
        parts
    }

    pub fn random_is_secret(&self) -> bool {
        self.0.iter().any(|source| matches!(source.place, Place::Random))
    }

    /// Each of these three notes that the program has the source, and returns its name if it is secret.
    pub fn read_random(&mut self) -> Option<&str> {
        self.read(|place| matches!(place, Place::Random))
    }

    pub fn read_variable(&mut self, name: &OsStr) -> Option<&str> {
        self.read(|place| matches!(place, Place::Variable(secret) if secret == name))
    }

    pub fn read_argument(&mut self, index: u64) -> Option<&str> {
        self.read(|place| matches!(place, Place::Argument(secret) if *secret == index))
    }

    fn read(&mut self, is_wanted: impl Fn(&Place) -> bool) -> Option<&str> {
        let matching = self.0.iter_mut().filter(|source| is_wanted(&source.place));
        matching.fold(None, |_, source| {
            source.was_read = true;
            Some(source.name.as_str())
        })
    }
}

fn identify(path: &Path) -> std::io::Result<FileId> {
    let metadata = fs::metadata(path)?;
    if metadata.is_dir() {
        return Err(std::io::ErrorKind::IsADirectory.into());
    }
    Ok(FileId::from(&metadata))
}
