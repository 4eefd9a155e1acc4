//! Tells whether a file still has the code that hints were made for.

use object::LittleEndian as LE;
use object::elf::{FileHeader64, PF_X, PT_LOAD};
use object::read::elf::{FileHeader, ProgramHeader};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// SHA-256 over a file's executable segments. Stripping it or attaching hints changes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CodeDigest([u8; 32]);

impl CodeDigest {
    /// `None` if this is no ELF file.
    pub fn of(file: &[u8]) -> Option<Self> {
        let mut hash = Sha256::new();
        for segment in FileHeader64::<LE>::parse(file).ok()?.program_headers(LE, file).ok()? {
            if segment.p_type(LE) == PT_LOAD && segment.p_flags(LE) & PF_X != 0 {
                // The file header says where the section headers are, and may lie in this segment.
                let header = if segment.p_offset(LE) == 0 { size_of::<FileHeader64<LE>>() } else { 0 };
                hash.update(segment.p_vaddr(LE).to_le_bytes());
                hash.update(segment.data(LE, file).ok()?.get(header..).unwrap_or_default());
            }
        }
        Some(Self(hash.finalize().into()))
    }
}
