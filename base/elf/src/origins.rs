//! The table in a rewritten file that leads from its new code back to the original instructions.
//!
//! It is the original's SHA-256 in hex, then LEB128 pairs: how far the next piece of code starts
//! after the last, and how far its original lies from the last one's.

use gimli::leb128::{read, write};
use gimli::{EndianSlice, LittleEndian};
use tacit_abi::{ModuleHeader, OriginMark, Span};

use crate::{Image, OriginalAddress};

const HASH_DIGITS: usize = 64;

/// Leads from the code of a masked file back to its original.
pub struct Origins {
    source_sha256: String,
    code: Span,
    /// Offsets in the code, in order, with their original addresses.
    pieces: Vec<(u64, u64)>,
}

/// The table of a file that is being written.
#[non_exhaustive]
pub struct Table {
    /// As the file holds it.
    pub bytes: Vec<u8>,
    /// They let the runtime look an address up without reading from the start.
    pub marks: Vec<OriginMark>,
}

/// `pieces` has offsets in new code of this length, in order, each with the address of its original.
pub fn encode(
    source_sha256: &str,
    pieces: impl Iterator<Item = (u64, OriginalAddress)>,
    code_len: u64,
) -> Table {
    let (mut table, mut last) =
        (Table { bytes: source_sha256.as_bytes().to_vec(), marks: Vec::new() }, (0, 0));
    let mark_up_to = |table: &mut Table, offset: u64, last: (u64, u64)| {
        let mark = OriginMark::new(table.bytes.len() as u32, last.0 as u32, last.1 as u32);
        table.marks.resize(offset.div_ceil(OriginMark::SPACING) as usize, mark);
    };
    for piece in pieces.map(|(offset, original)| (offset, original.get())) {
        mark_up_to(&mut table, piece.0, last);
        let written = write::unsigned(&mut table.bytes, piece.0 - last.0)
            .and(write::signed(&mut table.bytes, piece.1.wrapping_sub(last.1) as i64));
        written.expect("a vector takes any write");
        last = piece;
    }
    mark_up_to(&mut table, code_len.max(last.0), last);
    table
}

impl Origins {
    /// `None` for a file that Tacit did not write, or that is damaged.
    pub fn read(file: &[u8]) -> Option<Self> {
        let image = Image::parse_rewritten(file).ok()?;
        let header = image.loadable().next_back()?.address;
        let span = |offset: usize| {
            Some(Span {
                start: image.word(header + offset as u64)?,
                len: image.word(header + offset as u64 + 8)?,
            })
        };
        let table = span(std::mem::offset_of!(ModuleHeader, origins))?;
        let (hash, rest) = image.bytes(table.start, table.len).split_at_checked(HASH_DIGITS)?;
        let (mut input, mut pieces, mut last) =
            (EndianSlice::new(rest, LittleEndian), Vec::new(), (0u64, 0u64));
        while !input.is_empty() {
            last = (
                last.0.checked_add(read::unsigned(&mut input).ok()?)?,
                last.1.wrapping_add_signed(read::signed(&mut input).ok()?),
            );
            pieces.push(last);
        }
        Some(Self {
            source_sha256: String::from_utf8(hash.to_vec()).ok()?,
            code: span(std::mem::offset_of!(ModuleHeader, code))?,
            pieces,
        })
    }

    /// The hash of the original file, in hex.
    pub fn source_sha256(&self) -> &str {
        &self.source_sha256
    }

    /// The address of each piece of new code, with that of its original instruction.
    pub fn pieces(&self) -> impl Iterator<Item = (u64, u64)> {
        self.pieces.iter().map(|&(offset, original)| (self.code.start.wrapping_add(offset), original))
    }

    /// The original instruction whose template holds `address`. The runtime has none.
    pub fn original(&self, address: u64) -> Option<u64> {
        let offset = self.code.contains(address).then(|| address - self.code.start)?;
        self.pieces[..self.pieces.partition_point(|piece| piece.0 <= offset)].last().map(|piece| piece.1)
    }
}
