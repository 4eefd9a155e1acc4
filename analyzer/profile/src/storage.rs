//! The profile as a file: versioned JSON, which only its owner can read.

use std::fs::{self, File};
use std::io::{BufWriter, ErrorKind, Read, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use tacit_output::{AtomicFile, PRIVATE};

use crate::{Conduct, Coverage, Error, Profile, Record};

const FORMAT: &str = "tacit-profile";
/// Raised only when an older tacit would misread the file. Added fields need no new version.
const VERSION: u64 = 1;
pub const MAX_BYTES: u64 = 256 << 20;
/// An empty object takes far more room in memory than in the file.
pub const MAX_CONTAINERS: usize = 1 << 22;
const MAX_MODULES: usize = 4096;
const MAX_ONSETS: usize = 4096;

#[derive(Deserialize)]
struct Header {
    format: String,
    version: u64,
}

#[derive(Serialize)]
struct Stored<'a> {
    format: &'a str,
    version: u64,
    #[serde(flatten)]
    profile: &'a Profile,
    #[serde(skip_serializing_if = "Option::is_none")]
    conduct: Option<&'a Conduct>,
    #[serde(skip_serializing_if = "Option::is_none")]
    coverage: Option<&'a Coverage>,
}

#[derive(Deserialize)]
struct BesideProfile {
    #[serde(default = "Conduct::unknown")]
    conduct: Conduct,
    #[serde(default)]
    coverage: Coverage,
}

/// The parser's own message may quote the file, which could be a key given by mistake.
fn damaged(path: &Path, error: &serde_json::Error) -> Error {
    Error::Damaged {
        path: path.to_owned(),
        detail: format!("line {}, column {}", error.line(), error.column()),
    }
}

impl Record {
    /// Reads and checks a profile's file, of any released version.
    pub fn load(path: &Path) -> Result<Self, Error> {
        let bytes = read_bounded(path)?;
        let profile = Profile::from_bytes(&bytes, path)?;
        let beside: BesideProfile = serde_json::from_slice(&bytes).map_err(|error| damaged(path, &error))?;
        Ok(Self { profile, conduct: beside.conduct, coverage: beside.coverage })
    }

    /// As `Profile::save`.
    pub fn save(&self, path: &Path) -> Result<(), Error> {
        self.profile.save_with(Some(self), path)
    }
}

impl Profile {
    /// As [`Record::load`], without the conduct and the coverage.
    pub fn load(path: &Path) -> Result<Profile, Error> {
        Self::from_bytes(&read_bounded(path)?, path)
    }

    /// Reads a profile's contents. `path` only names it in errors.
    pub fn from_bytes(bytes: &[u8], path: &Path) -> Result<Profile, Error> {
        let damaged = |error: serde_json::Error| damaged(path, &error);
        match serde_json::from_slice::<Header>(bytes) {
            Ok(Header { format, version: VERSION }) if format == FORMAT => {}
            Ok(Header { format, version }) if format == FORMAT => {
                return Err(Error::Version { path: path.to_owned(), version });
            }
            Err(error) if bytes.starts_with(format!("{{\"format\":\"{FORMAT}\"").as_bytes()) => {
                return Err(damaged(error));
            }
            _ => return Err(Error::NotAProfile(path.to_owned())),
        }
        if bytes.iter().filter(|byte| matches!(byte, b'{' | b'[')).count() > MAX_CONTAINERS {
            return Err(Error::TooLarge(path.to_owned()));
        }
        let profile: Profile = serde_json::from_slice(bytes).map_err(damaged)?;
        match profile.inconsistency() {
            Some(detail) => Err(Error::Damaged { path: path.to_owned(), detail: detail.to_owned() }),
            None => Ok(profile),
        }
    }

    /// Replaces `path` in one step, unless it holds something other than a profile.
    pub fn save(&self, path: &Path) -> Result<(), Error> {
        self.save_with(None, path)
    }

    fn save_with(&self, record: Option<&Record>, path: &Path) -> Result<(), Error> {
        let (conduct, coverage) = record.map(|record| (&record.conduct, &record.coverage)).unzip();
        let file = prepare(path)?;
        let write = || {
            let mut writer = BufWriter::new(file);
            serde_json::to_writer(
                &mut writer,
                &Stored { format: FORMAT, version: VERSION, profile: self, conduct, coverage },
            )?;
            writer.write_all(b"\n")?;
            writer.into_inner()?.commit()
        };
        write().map_err(|cause| Error::Write { path: path.to_owned(), cause })
    }

    /// Fails where `save` would, so that a long run is not wasted.
    pub fn check_can_save(path: &Path) -> Result<(), Error> {
        prepare(path).map(drop)
    }

    fn inconsistency(&self) -> Option<&'static str> {
        let mut blocks = self.modules.iter().flat_map(|module| &module.blocks);
        let mut places = self.stacks.iter().flatten().chain(self.onsets.iter().map(|onset| &onset.place));
        let findings = self.modules.iter().flat_map(|module| &module.findings);
        let mut stacks =
            findings.flat_map(|it| it.stacks.keys()).chain(self.onsets.iter().map(|it| &it.stack));
        if self.modules.len() > MAX_MODULES || self.onsets.len() > MAX_ONSETS {
            Some("it has too many modules or onsets")
        } else if !self.modules.iter().any(|module| module.path == self.program) {
            Some("its program is not among its modules")
        } else if blocks.any(|(address, block)| address.checked_add(block.bytes.into()).is_none()) {
            Some("a block ends beyond all addresses")
        } else if places.any(|place| place.0 >= self.modules.len())
            || stacks.any(|&it| it >= self.stacks.len())
        {
            Some("it refers to a module or a stack that it lacks")
        } else {
            None
        }
    }
}

fn read_bounded(path: &Path) -> Result<Vec<u8>, Error> {
    let unreadable = |cause| Error::Read { path: path.to_owned(), cause };
    let file = File::open(path).map_err(unreadable)?;
    let mut bytes = Vec::new();
    let is_too_large = file.metadata().map_err(unreadable)?.len() > MAX_BYTES
        || file.take(MAX_BYTES + 1).read_to_end(&mut bytes).map_err(unreadable)? as u64 > MAX_BYTES;
    if is_too_large { Err(Error::TooLarge(path.to_owned())) } else { Ok(bytes) }
}

/// Returns a private file that will take the place of `path`.
fn prepare(path: &Path) -> Result<AtomicFile, Error> {
    let unwritable = |cause| Error::Write { path: path.to_owned(), cause };
    let is_replaceable = match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => true,
        Err(error) => return Err(unwritable(error)),
        // `mktemp` leaves an empty file.
        Ok(metadata) => {
            metadata.is_file()
                && (metadata.len() == 0
                    || matches!(
                        Profile::load(path),
                        Ok(_) | Err(Error::Damaged { .. } | Error::Version { .. })
                    ))
        }
    };
    if !is_replaceable {
        return Err(Error::WouldOverwrite(path.to_owned()));
    }
    AtomicFile::create(path, PRIVATE).map_err(unwritable)
}
