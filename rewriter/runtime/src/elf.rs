//! Reads the headers of rewritten files, and maps the loader.

use core::ops::Range;

use tacit_abi::masks::SHIFT;
use tacit_abi::{MAGIC, ModuleHeader, SignalTables};

use crate::ranges::{ProgramPages, ShadowBytes};
use crate::raw::{plain, poke};
use crate::regions::{Kind, Regions};
use crate::sys::{self, MAP_PRIVATE, PAGE, page_down, page_up};
use crate::{kernel, layout, modules, shadows};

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

plain!(unsafe FileHeader);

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

plain!(unsafe Segment);

impl Segment {
    pub fn protection(&self) -> u64 {
        u64::from(self.flags >> 2 & 1 | self.flags & 2 | (self.flags & 1) << 2)
    }

    /// Its pages in a module loaded at `base`.
    pub fn pages(&self, base: u64) -> Range<u64> {
        base + page_down(self.address)..base + page_up(self.address + self.len)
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
            kernel::read_at::<Segment>(fd, file.segments_at + index * size_of::<Segment>() as u64)
        })
        .filter(|segment| segment.kind == PT_LOAD)
}

impl RewrittenFile {
    pub fn recognise(fd: u64) -> Option<Self> {
        let file =
            kernel::read_at::<FileHeader>(fd, 0).filter(|file| file.identity.starts_with(b"\x7fELF"))?;
        let header_offset = loadable(fd, file).next_back()?.offset;
        let header =
            kernel::read_at::<ModuleHeader>(fd, header_offset).filter(|header| header.magic == MAGIC)?;
        // A file from before these tables would not agree with this runtime on anything else either.
        kernel::read_at::<SignalTables>(fd, header_offset + SignalTables::OFFSET)
            .filter(|it| it.borrowing != 0)?;
        Some(Self { fd, file, header, header_offset })
    }

    /// Maps the masks of the original code, and makes the module known. Its writable segments come later,
    /// as one may lie between two of code.
    pub fn activate(&self, regions: &Regions, base: u64) {
        let ModuleHeader { text, text_masks, address, .. } = self.header;
        let (offset, masks) =
            (self.header_offset + (text_masks - address), layout::mask_of(base + text.start));
        // If the module starts with code, the first page of its masks also serves whatever lies below it.
        let skipped = if text.start <= page_down(self.header.start) { PAGE } else { 0 };
        let (start, len) = (page_down(masks) + skipped, text.len + PAGE - skipped);
        ShadowBytes::new(start..start + len).map_file(self.fd, page_down(offset) + skipped);
        if skipped != 0 {
            let mut first = [0u8; SHIFT as usize];
            sys::insist("pread", kernel::read_into(&mut first, self.fd, offset));
            shadows::write(regions, masks, &first);
        }
        layout::expect_reads(base + self.header.start, base + text.start);
        modules::add(base, &self.header);
    }

    /// Maps the file as the kernel maps an interpreter. Returns its base and entry point.
    pub fn load(&self, regions: &mut Regions) -> Option<(u64, u64)> {
        let len = loadable(self.fd, self.file).next_back()?.pages(0).end;
        let base = kernel::map_new(0, len, sys::PROT_NONE, MAP_PRIVATE)?;
        regions.add(&(base..base + len), Kind::segment(sys::PROT_NONE));
        self.activate(regions, base);
        for segment in loadable(self.fd, self.file) {
            let (pages, protection) = (segment.pages(base), segment.protection());
            let file_end = base + segment.address + segment.file_len;
            if segment.len > segment.file_len {
                ProgramPages::new(&pages)?.map_zeros(protection)?;
            }
            let from_file = ProgramPages::new(&(pages.start..page_up(file_end)))?;
            sys::checked(from_file.map(protection, MAP_PRIVATE, self.fd, page_down(segment.offset)))?;
            if segment.len > segment.file_len {
                // SAFETY: this is the loader's last page of data, which has just been mapped.
                (file_end..page_up(file_end)).for_each(|at| unsafe { poke(at, 0u8) });
            }
            regions.add_with_masks(&pages, Kind::segment(protection));
        }
        Some((base, base + self.file.entry))
    }
}
