//! The bytes of a file that is being written: an original, and new segments behind it.

use std::ops::Range;

use crate::{FileOffset, NewAddress, Segment};

/// The size of the header that opens an ELF file.
pub const FILE_HEADER_BYTES: u64 = 64;
/// The size of one program header.
pub const SEGMENT_BYTES: u64 = 56;

/// The output so far. All new segments keep one distance between address and offset.
pub struct NewFile {
    bytes: Vec<u8>,
    first_offset: FileOffset,
    first_address: NewAddress,
}

impl NewFile {
    /// The original, to be followed at `first_offset` by what is loaded at `first_address`.
    pub fn extending(original: &[u8], first_offset: FileOffset, first_address: NewAddress) -> Self {
        let mut bytes = original.to_vec();
        bytes.resize(first_offset.get() as usize, 0);
        Self { bytes, first_offset, first_address }
    }

    /// Where the file has the byte that is loaded at `address`.
    pub fn offset_of(&self, address: NewAddress) -> FileOffset {
        self.first_offset + (address - self.first_address)
    }

    /// The length so far.
    pub fn end_offset(&self) -> FileOffset {
        FileOffset::new(self.bytes.len() as u64)
    }

    /// Where the next appended byte would be loaded.
    pub fn end_address(&self) -> NewAddress {
        self.first_address + (self.end_offset() - self.first_offset)
    }

    /// Writes bytes that will be loaded at `address`.
    pub fn put(&mut self, address: NewAddress, bytes: &[u8]) {
        self.patch(self.offset_of(address), bytes);
    }

    /// The bytes that will be loaded at `address`, to be filled in.
    pub fn room(&mut self, address: NewAddress, len: u64) -> &mut [u8] {
        self.put(address + len, &[]);
        let start = self.offset_of(address).get() as usize;
        &mut self.bytes[start..][..len as usize]
    }

    /// Writes anywhere in the file, which grows if it must.
    pub fn patch(&mut self, offset: FileOffset, bytes: &[u8]) {
        let start = offset.get() as usize;
        self.bytes.resize(self.bytes.len().max(start + bytes.len()), 0);
        self.bytes[start..][..bytes.len()].copy_from_slice(bytes);
    }

    /// Adds to the last segment, and returns where the bytes will be loaded.
    pub fn append(&mut self, bytes: &[u8], alignment: u64) -> Range<NewAddress> {
        let start = self.end_address().aligned(alignment);
        self.put(start, bytes);
        start..start + bytes.len() as u64
    }

    /// Adds a table that no segment loads.
    pub fn append_unloaded(&mut self, bytes: &[u8]) -> FileOffset {
        let start = self.end_offset().aligned(8);
        self.patch(start, bytes);
        start
    }

    /// A program header for a range of what was added.
    pub fn segment(&self, kind: u32, flags: u32, range: Range<NewAddress>, alignment: u64) -> Segment {
        let len = range.end - range.start;
        let offset = self.offset_of(range.start).get();
        Segment { kind, flags, offset, address: range.start.get(), file_len: len, len, alignment }
    }

    /// The finished file.
    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }
}

/// 64-bit words as a file holds them.
pub fn encode_words(values: impl IntoIterator<Item = u64>) -> Vec<u8> {
    values.into_iter().flat_map(u64::to_le_bytes).collect()
}

/// A table of program headers.
pub fn encode_segments(segments: &[Segment]) -> Vec<u8> {
    encode_words(segments.iter().flat_map(|segment| {
        let Segment { kind, flags, offset, address, file_len, len, alignment } = *segment;
        [u64::from(kind) | u64::from(flags) << 32, offset, address, address, file_len, len, alignment]
    }))
}
