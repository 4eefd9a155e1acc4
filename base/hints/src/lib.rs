//! The hints that the rewriter leaves in an ELF file for a modified core.
//!
//! A file carries at most one [`Record`] for each defence. Records lie in a note section that is
//! not loaded, so today's processors never see them. Addresses in them are ELF virtual addresses.

pub mod branch_trace;
mod constant_time;
mod digest;
mod dual_path;
pub mod non_transient;
mod note;

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use constant_time::ConstantTime;
pub use digest::CodeDigest;
pub use dual_path::{DualPath, SecureJump};
pub use note::SECTION;

/// The most that all of one file's records may take.
pub const MOST_BYTES: usize = 64 << 20;
const CONTAINER_VERSION: u32 = 1;

/// What one defence tells the core.
pub trait Record: Serialize + DeserializeOwned {
    /// The defence's name, as `--defense` takes it.
    const KIND: &'static str;
    /// The encoding names no fields, so any change to them needs a new version.
    const VERSION: u32;

    /// Names what is wrong with a decoded record. Its users may rely on whatever this checks.
    fn check(&self) -> Result<(), &'static str> {
        Ok(())
    }
}

/// Each message continues a sentence that starts with the file's name.
#[derive(Debug, PartialEq, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its variant means")]
pub enum Error {
    #[error("is not a well-formed x86-64 ELF file ({0}); name a program or a library")]
    Malformed(String),
    #[error("has damaged hints ({0}); harden the original again")]
    Damaged(String),
    #[error("has {what} of version {version}, which this tacit cannot read; harden the original again")]
    Version { what: String, version: u32 },
    #[error("needs more than {} MiB of hints; protect less of it", MOST_BYTES >> 20)]
    TooLarge,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Encoded {
    version: u32,
    bytes: Vec<u8>,
}

/// The records of one file, by kind.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hints(BTreeMap<String, Encoded>);

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(value).expect("records hold only plain data of known length")
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    match postcard::take_from_bytes(bytes) {
        Ok((value, [])) => Ok(value),
        Ok(_) => Err(Error::Damaged("bytes follow a record's end".into())),
        Err(error) => Err(Error::Damaged(error.to_string())),
    }
}

impl Hints {
    /// The hints of an ELF file, which are empty for a file that Tacit did not write.
    pub fn read(file: &[u8]) -> Result<Self, Error> {
        match note::find(file)? {
            None => Ok(Self::default()),
            Some((_, bytes)) if bytes.len() > MOST_BYTES => Err(Error::TooLarge),
            Some((CONTAINER_VERSION, bytes)) => decode(bytes).map(Self),
            Some((version, _)) => Err(Error::Version { what: "hints".into(), version }),
        }
    }

    /// A copy of `file` that carries these hints in place of any that it had. Nothing moves in memory.
    pub fn attach(&self, file: &[u8]) -> Result<Vec<u8>, Error> {
        let bytes = encode(&self.0);
        if bytes.len() > MOST_BYTES {
            return Err(Error::TooLarge);
        }
        note::attach(file, CONTAINER_VERSION, &bytes)
    }

    /// The record of that kind, checked, if the file has one.
    pub fn get<R: Record>(&self) -> Result<Option<R>, Error> {
        let Some(encoded) = self.0.get(R::KIND) else { return Ok(None) };
        if encoded.version != R::VERSION {
            return Err(Error::Version { what: format!("{} hints", R::KIND), version: encoded.version });
        }
        let record: R = decode(&encoded.bytes)?;
        record.check().map_err(|problem| Error::Damaged(problem.into()))?;
        Ok(Some(record))
    }

    /// Adds a record, or replaces the one of its kind.
    pub fn set<R: Record>(&mut self, record: &R) {
        self.0.insert(R::KIND.into(), Encoded { version: R::VERSION, bytes: encode(record) });
    }

    /// Whether there is no record.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The kind, version and size in bytes of each record, known to this build or not.
    pub fn list(&self) -> impl Iterator<Item = (&str, u32, usize)> {
        self.0.iter().map(|(kind, encoded)| (kind.as_str(), encoded.version, encoded.bytes.len()))
    }
}
