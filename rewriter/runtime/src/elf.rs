//! Reads the headers of rewritten files, and maps the loader.

use tacit_abi::{MAGIC, ModuleHeader};

use crate::sys::{self, MAP_FIXED, MAP_PRIVATE, nr, page_down, page_up, poke};
use crate::{layout, modules};

pub const PT_LOAD: u32 = 1;

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct FileHeader {
    identity: [u8; 24],
    entry: u64,
    segments_at: u64,
    sections_and_sizes: [u8; 16],
    segment_count: u16,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Segment {
    pub kind: u32,
    flags: u32,
    pub offset: u64,
    pub address: u64,
    physical_address: u64,
    file_len: u64,
    len: u64,
    alignment: u64,
}

impl Segment {
    pub fn protection(&self) -> u64 {
        u64::from(self.flags >> 2 & 1 | self.flags & 2 | (self.flags & 1) << 2)
    }

    /// The start and length of its pages in a module loaded at `base`.
    pub fn pages(&self, base: u64) -> (u64, u64) {
        let start = page_down(self.address);
        (base + start, page_up(self.address + self.len) - start)
    }
}

/// An open file that Tacit wrote.
pub struct RewrittenFile {
    pub fd: u64,
    file: FileHeader,
    pub header: ModuleHeader,
    header_offset: u64,
}

fn loadable(fd: u64, file: FileHeader) -> impl DoubleEndedIterator<Item = Segment> {
    (0..u64::from(file.segment_count))
        .filter_map(move |index| {
            sys::read_at::<Segment>(fd, file.segments_at + index * size_of::<Segment>() as u64)
        })
        .filter(|segment| segment.kind == PT_LOAD)
}

impl RewrittenFile {
    pub fn recognise(fd: u64) -> Option<Self> {
        let file = sys::read_at::<FileHeader>(fd, 0).filter(|file| file.identity.starts_with(b"\x7fELF"))?;
        let header_offset = loadable(fd, file).next_back()?.offset;
        let header =
            sys::read_at::<ModuleHeader>(fd, header_offset).filter(|header| header.magic == MAGIC)?;
        Some(Self { fd, file, header, header_offset })
    }

    /// The file offset of the first page of original code.
    pub fn text_offset(&self) -> Option<u64> {
        let text = loadable(self.fd, self.file).find(|segment| segment.protection() & sys::PROT_EXEC != 0)?;
        Some(page_down(text.offset))
    }

    /// Maps the masks of the original code, and makes the module known.
    pub fn activate(&self, base: u64) -> Option<()> {
        let ModuleHeader { text, text_masks, address, .. } = self.header;
        let offset = self.header_offset + (text_masks - address);
        let masks = layout::mask_of(base + text.start);
        sys::checked(sys::call(
            nr::MMAP,
            [masks, text.len, sys::PROT_READ, MAP_PRIVATE | MAP_FIXED, self.fd, offset],
        ))?;
        layout::expect_reads(base + self.header.start, base + text.start);
        modules::add(base, &self.header);
        Some(())
    }

    /// Maps the file as the kernel maps an interpreter. Returns its base and entry point.
    pub fn load(&self) -> Option<(u64, u64)> {
        let (last_start, last_len) = loadable(self.fd, self.file).next_back()?.pages(0);
        let base = sys::map_zeros(0, last_start + last_len, sys::PROT_NONE, MAP_PRIVATE)?;
        for segment in loadable(self.fd, self.file) {
            let ((start, len), protection) = (segment.pages(base), segment.protection());
            let file_end = base + segment.address + segment.file_len;
            let flags = MAP_PRIVATE | MAP_FIXED;
            if segment.len > segment.file_len {
                sys::map_zeros(start, len, protection, flags)?;
            }
            let offset = page_down(segment.offset);
            sys::checked(sys::call(nr::MMAP, [start, file_end - start, protection, flags, self.fd, offset]))?;
            if segment.len > segment.file_len {
                (file_end..page_up(file_end)).for_each(|at| poke(at, 0u8));
            }
            if protection & sys::PROT_WRITE != 0 {
                layout::protect(start, len, protection);
            }
        }
        self.activate(base)?;
        Some((base, base + self.file.entry))
    }
}
