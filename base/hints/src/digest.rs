//! Tells whether a file still has the code that hints were made for.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tacit_elf::{FILE_HEADER_BYTES, Image};

/// SHA-256 over a file's executable segments. Stripping it or attaching hints changes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CodeDigest([u8; 32]);

impl CodeDigest {
    /// `None` if this is no ELF file.
    pub fn of(file: &[u8]) -> Option<Self> {
        let mut hash = Sha256::new();
        let image = Image::parse_loosely(file).ok()?;
        for segment in image.segments.iter().filter(|segment| segment.is_executable()) {
            let bytes =
                Some(image.bytes_of(segment)).filter(|bytes| bytes.len() as u64 == segment.file_len)?;
            // The file header says where the section headers are, and may lie in this segment.
            let header = if segment.offset == 0 { FILE_HEADER_BYTES as usize } else { 0 };
            hash.update(segment.address.to_le_bytes());
            hash.update(bytes.get(header..).unwrap_or_default());
        }
        Some(Self(hash.finalize().into()))
    }
}
