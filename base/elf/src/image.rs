//! A checked view of an input file. Addresses are the file's own virtual addresses.

use std::ops::Range;

use object::LittleEndian as LE;
use object::elf::{self, FileHeader64, ProgramHeader64, SectionHeader64, Sym64};
use object::read::elf::FileHeader;

use crate::{FileOffset, PAGE, Problem, page_down, page_up};

/// Everything of a module, with its rewritten code, must be in reach of 32-bit displacements.
const HIGHEST_ADDRESS: u64 = 1 << 30;
const MOST_CODE_BYTES: u64 = 128 << 20;
const MOST_SEGMENTS: usize = 64;
const MOST_SECTIONS: usize = 4096;

/// A program header.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Segment {
    /// One of the `PT_` constants.
    pub kind: u32,
    /// Its permissions, as `PF_` bits.
    pub flags: u32,
    /// Where the file has its bytes.
    pub offset: u64,
    /// Where they are loaded.
    pub address: u64,
    /// How many bytes the file has for it.
    pub file_len: u64,
    /// Its size in memory, where zeros follow those bytes.
    pub len: u64,
    /// What its address must be a multiple of.
    pub alignment: u64,
}

impl Segment {
    /// Its addresses.
    pub fn range(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.len)
    }

    /// The addresses that the file has bytes for.
    pub fn file_range(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.file_len)
    }

    /// Whether it is loaded with the permission to run.
    pub fn is_executable(&self) -> bool {
        self.kind == elf::PT_LOAD && self.flags & elf::PF_X != 0
    }

    /// Whether it has the permission to write.
    pub fn is_writable(&self) -> bool {
        self.flags & elf::PF_W != 0
    }
}

/// A section header, with its name.
#[derive(Clone)]
#[non_exhaustive]
pub struct Section<'a> {
    /// Such as `.text`.
    pub name: &'a [u8],
    /// As in the file.
    pub header: SectionHeader64<LE>,
}

impl Section<'_> {
    /// One of the `SHT_` constants.
    pub fn kind(&self) -> u32 {
        self.header.sh_type.get(LE)
    }

    /// Whether it has this `SHF_` flag.
    pub fn has(&self, flag: u32) -> bool {
        self.header.sh_flags.get(LE) & u64::from(flag) != 0
    }

    /// Its addresses.
    pub fn range(&self) -> Range<u64> {
        let start = self.header.sh_addr.get(LE);
        start..start.saturating_add(self.header.sh_size.get(LE))
    }
}

/// An entry of a symbol table.
#[derive(Clone, Copy, Default)]
#[non_exhaustive]
pub struct Symbol<'a> {
    /// As the linker knows it: mangled, and perhaps with a suffix.
    pub name: &'a [u8],
    /// Its value.
    pub address: u64,
    /// Zero where assembly leaves the size out.
    pub len: u64,
    /// Whether its type says that it is code.
    pub is_function: bool,
    /// It returns the function to use on this processor.
    pub is_resolver: bool,
    /// It has no type, as a label in assembly.
    pub is_untyped: bool,
    /// Other object files cannot refer to it.
    pub is_local: bool,
    /// It has an address in this file. Thread-local variables do not.
    pub is_defined: bool,
    /// The index of its section.
    pub section: u16,
}

impl<'a> Symbol<'a> {
    /// A symbol for code that is added to a file.
    pub fn function(name: &'a [u8], address: u64, len: u64) -> Self {
        Self { name, address, len, is_function: true, is_defined: true, ..Self::default() }
    }

    pub(crate) fn new(symbol: &Sym64<LE>, strings: &'a [u8]) -> Self {
        Self {
            name: string_at(strings, symbol.st_name.get(LE).into()),
            address: symbol.st_value.get(LE),
            len: symbol.st_size.get(LE),
            is_function: matches!(symbol.st_type(), elf::STT_FUNC | elf::STT_GNU_IFUNC),
            is_resolver: symbol.st_type() == elf::STT_GNU_IFUNC,
            is_untyped: symbol.st_type() == elf::STT_NOTYPE,
            is_local: symbol.st_bind() == elf::STB_LOCAL,
            is_defined: symbol.st_shndx.get(LE) != elf::SHN_UNDEF && symbol.st_type() != elf::STT_TLS,
            section: symbol.st_shndx.get(LE),
        }
    }
}

pub(crate) fn string_at(table: &[u8], offset: u64) -> &[u8] {
    const LONGEST: usize = 4096;
    let rest = table.get(offset as usize..).unwrap_or_default();
    rest[..rest.len().min(LONGEST)].split(|&byte| byte == 0).next().unwrap_or_default()
}

/// A program or a library.
#[non_exhaustive]
pub struct Image<'a> {
    /// The whole file.
    pub data: &'a [u8],
    /// The header that opens it.
    pub header: &'a FileHeader64<LE>,
    /// Its program headers.
    pub segments: Vec<Segment>,
    /// Its sections. A file may have none.
    pub sections: Vec<Section<'a>>,
    /// From the first executable segment to the last. Only `parse` fills in this and the next.
    pub text: Range<u64>,
    /// The parts of `text` that may hold instructions, in order.
    pub code_ranges: Vec<Range<u64>>,
}

impl<'a> Image<'a> {
    /// Reads a file that is to be rewritten, and finds its code.
    pub fn parse(data: &'a [u8]) -> Result<Self, Problem> {
        let mut image = Self::parse_headers(data)?;
        if image.is_hardened() {
            return Err(Problem::unsupported("it is hardened already; give tacit the original"));
        }
        image.check_size()?;
        image.find_code()?;
        Ok(image)
    }

    /// Reads a file that Tacit wrote, without looking for its code.
    pub fn parse_rewritten(data: &'a [u8]) -> Result<Self, Problem> {
        Some(Self::parse_headers(data)?).filter(Self::is_hardened).ok_or(Problem::malformed("not hardened"))
    }

    /// Reads any program or library, without looking for its code.
    pub fn parse_headers(data: &'a [u8]) -> Result<Self, Problem> {
        let image = Self::parse_loosely(data)?;
        image.header.sections(LE, data).map_err(Problem::malformed)?;
        if image.segments.len() > MOST_SEGMENTS {
            return Err(Problem::TooLarge("more than 64 segments"));
        }
        image.check_segments()?;
        Ok(image)
    }

    /// As `parse_headers`, but takes damaged section headers for none, as the loader does, and accepts
    /// segments whose bytes are missing, as in a debug file.
    pub fn parse_loosely(data: &'a [u8]) -> Result<Self, Problem> {
        let header = FileHeader64::<LE>::parse(data).map_err(Problem::malformed)?;
        header.endian().map_err(Problem::malformed)?;
        if header.e_machine(LE) != elf::EM_X86_64 || !matches!(header.e_type(LE), elf::ET_EXEC | elf::ET_DYN)
        {
            return Err(Problem::malformed("not a program or library for this architecture"));
        }
        let segments = header.program_headers(LE, data).map_err(Problem::malformed)?;
        let table = header.sections(LE, data).unwrap_or_default();
        let sections = table.iter().map(|header| Section {
            name: table.section_name(LE, header).unwrap_or_default(),
            header: *header,
        });
        Ok(Self {
            data,
            header,
            segments: segments.iter().map(read_segment).collect(),
            sections: sections.collect(),
            text: 0..0,
            code_ranges: Vec::new(),
        })
    }

    fn check_segments(&self) -> Result<(), Problem> {
        let mut previous_end = 0;
        for segment in self.loadable() {
            let in_file =
                segment.offset.checked_add(segment.file_len).is_some_and(|end| end <= self.data.len() as u64);
            let congruent = segment.offset % PAGE == segment.address % PAGE;
            if !in_file || !congruent || segment.file_len > segment.len || segment.address < previous_end {
                return Err(Problem::malformed("a segment is truncated or misplaced"));
            }
            previous_end = segment.range().end;
        }
        Ok(())
    }

    fn check_size(&self) -> Result<(), Problem> {
        if self.loadable().any(|segment| segment.range().end > HIGHEST_ADDRESS) {
            return Err(Problem::TooLarge("it occupies addresses beyond 1 GiB"));
        }
        if self.sections.len() > MOST_SECTIONS {
            return Err(Problem::TooLarge("more than 4,096 sections"));
        }
        Ok(())
    }

    fn find_code(&mut self) -> Result<(), Problem> {
        let is_code = |segment: &&Segment| segment.flags & elf::PF_X != 0 && segment.len > 0;
        let executable: Vec<_> = self.loadable().filter(is_code).copied().collect();
        if executable.iter().any(|segment| segment.flags & elf::PF_W != 0) {
            return Err(Problem::unsupported("its code is writable"));
        }
        let in_file = || executable.iter().filter(|segment| segment.file_len > 0);
        let (first, last) = in_file().next().zip(in_file().next_back()).ok_or(Problem::NoCode)?;
        self.text = first.address..last.file_range().end;
        if self.text.end - self.text.start > MOST_CODE_BYTES {
            return Err(Problem::TooLarge("its code spans more than 128 MiB"));
        }
        self.code_ranges = in_file().flat_map(|segment| self.code_ranges_in(segment)).collect();
        Ok(())
    }

    fn code_ranges_in(&self, segment: &Segment) -> Vec<Range<u64>> {
        let text = segment.file_range();
        let sections =
            self.sections.iter().filter(|section| section.has(elf::SHF_EXECINSTR)).map(Section::range);
        let mut ranges: Vec<_> =
            sections.filter(|range| text.start <= range.start && range.end <= text.end).collect();
        ranges.sort_by_key(|range| range.start);
        if ranges.is_empty() {
            let headers_end = self.header.e_phoff.get(LE)
                + size_of::<ProgramHeader64<LE>>() as u64 * self.segments.len() as u64;
            let skipped = if segment.offset == 0 { headers_end.min(segment.file_len) } else { 0 };
            ranges.push(text.start + skipped..text.end);
        }
        // Only alignment lies between neighbouring code sections.
        let mut merged: Vec<Range<u64>> = Vec::new();
        for range in ranges {
            match merged.last_mut() {
                Some(last)
                    if range.start <= last.end
                        || !self.sections.iter().any(|other| {
                            other.has(elf::SHF_ALLOC)
                                && (last.end..range.start).contains(&other.range().start)
                        }) =>
                {
                    last.end = last.end.max(range.end)
                }
                _ => merged.push(range),
            }
        }
        merged
    }

    /// The segments that are mapped into memory, in order.
    pub fn loadable(&self) -> impl DoubleEndedIterator<Item = &Segment> {
        self.segments.iter().filter(|segment| segment.kind == elf::PT_LOAD)
    }

    /// The first segment of this `PT_` kind.
    pub fn segment(&self, kind: u32) -> Option<&Segment> {
        self.segments.iter().find(|segment| segment.kind == kind)
    }

    /// The first section of this name.
    pub fn section(&self, name: &str) -> Option<&Section<'a>> {
        self.sections.iter().find(|section| section.name == name.as_bytes())
    }

    /// Whether it can be loaded at any address.
    pub fn is_position_independent(&self) -> bool {
        self.header.e_type(LE) == elf::ET_DYN
    }

    /// Where it starts to run; zero in most libraries.
    pub fn entry(&self) -> u64 {
        self.header.e_entry(LE)
    }

    /// Where the file has its program headers.
    pub fn segments_offset(&self) -> FileOffset {
        FileOffset::new(self.header.e_phoff.get(LE))
    }

    /// The path of the dynamic loader that a program asks for.
    pub fn interpreter(&self) -> Option<&'a [u8]> {
        self.segment(elf::PT_INTERP).map(|segment| string_at(self.data, segment.offset))
    }

    fn is_hardened(&self) -> bool {
        self.loadable()
            .next_back()
            .is_some_and(|last| self.bytes_from(last.address).starts_with(&tacit_abi::MAGIC))
    }

    /// The pages of `text`.
    pub fn text_pages(&self) -> Range<u64> {
        page_down(self.text.start)..page_up(self.text.end)
    }

    /// The one of `code_ranges` that holds `address`.
    pub fn code_range(&self, address: u64) -> Option<&Range<u64>> {
        self.code_ranges.iter().find(|range| range.contains(&address))
    }

    /// The pages from the first writable segment to the last.
    pub fn writable_pages(&self) -> Range<u64> {
        let writable = || self.loadable().filter(|segment| segment.flags & elf::PF_W != 0);
        writable()
            .next()
            .zip(writable().next_back())
            .map_or(0..0, |(first, last)| page_down(first.address)..page_up(last.range().end))
    }

    /// Whether these bytes can never carry a mask.
    pub fn is_constant(&self, bytes: Range<u64>) -> bool {
        let overlaps = |other: &Range<u64>| bytes.start < other.end && other.start < bytes.end;
        self.file_offset(bytes.start).is_some()
            && !overlaps(&self.writable_pages())
            && !self.code_ranges.iter().any(overlaps)
    }

    /// What follows all that the headers describe, as the payload of a self-extracting program does.
    pub fn appended_data(&self) -> &'a [u8] {
        let header = self.header;
        let table = |start: u64, count: usize, size: usize| start.saturating_add((count * size) as u64);
        let tables = [
            table(header.e_phoff.get(LE), self.segments.len(), size_of::<ProgramHeader64<LE>>()),
            table(header.e_shoff.get(LE), self.sections.len(), size_of::<SectionHeader64<LE>>()),
        ];
        let segments = self.segments.iter().map(|segment| segment.offset.saturating_add(segment.file_len));
        let sections = self.sections.iter().filter(|section| section.kind() != elf::SHT_NOBITS);
        let sections =
            sections.map(|it| it.header.sh_offset.get(LE).saturating_add(it.header.sh_size.get(LE)));
        let end = tables.into_iter().chain(segments).chain(sections).max().unwrap_or(0);
        self.data.get(end as usize..).unwrap_or_default()
    }

    /// Where the file has the byte that is loaded at `address`.
    pub fn file_offset(&self, address: u64) -> Option<FileOffset> {
        let segment = self.loadable().find(|segment| segment.file_range().contains(&address))?;
        Some(FileOffset::new(segment.offset.checked_add(address - segment.address)?))
    }

    /// The file's bytes from `address` to the end of its segment; empty where there are none.
    pub fn bytes_from(&self, address: u64) -> &'a [u8] {
        let Some(segment) = self.loadable().find(|segment| segment.file_range().contains(&address)) else {
            return &[];
        };
        self.bytes_of(segment).get((address - segment.address) as usize..).unwrap_or_default()
    }

    /// A segment's bytes; empty if the file is cut short.
    pub fn bytes_of(&self, segment: &Segment) -> &'a [u8] {
        self.data
            .get(segment.offset as usize..segment.offset.saturating_add(segment.file_len) as usize)
            .unwrap_or_default()
    }

    /// As `bytes_from`, and at most `len` of them.
    pub fn bytes(&self, address: u64, len: u64) -> &'a [u8] {
        let bytes = self.bytes_from(address);
        &bytes[..bytes.len().min(len as usize)]
    }

    /// The 64-bit word at `address`.
    pub fn word(&self, address: u64) -> Option<u64> {
        self.bytes_from(address).first_chunk().map(|bytes| u64::from_le_bytes(*bytes))
    }

    /// A section's bytes; empty if the file is cut short.
    pub fn contents(&self, section: &Section) -> &'a [u8] {
        let (offset, len) =
            (section.header.sh_offset.get(LE) as usize, section.header.sh_size.get(LE) as usize);
        self.data.get(offset..offset.saturating_add(len)).unwrap_or_default()
    }

    /// The symbols that stripping removes.
    pub fn static_symbols(&self) -> impl Iterator<Item = Symbol<'a>> {
        let table = self.sections.iter().find(|section| section.kind() == elf::SHT_SYMTAB);
        let strings = table.and_then(|table| self.sections.get(table.header.sh_link.get(LE) as usize));
        let [table, strings] =
            [table, strings].map(|section| section.map_or(&[][..], |section| self.contents(section)));
        records::<Sym64<LE>>(table).iter().map(move |symbol| Symbol::new(symbol, strings))
    }
}

/// As many whole records as the bytes hold.
pub(crate) fn records<T: object::Pod>(bytes: &[u8]) -> &[T] {
    object::slice_from_bytes(bytes, bytes.len() / size_of::<T>()).map_or(&[], |(records, _)| records)
}

fn read_segment(header: &ProgramHeader64<LE>) -> Segment {
    Segment {
        kind: header.p_type.get(LE),
        flags: header.p_flags.get(LE),
        offset: header.p_offset.get(LE),
        address: header.p_vaddr.get(LE),
        file_len: header.p_filesz.get(LE),
        len: header.p_memsz.get(LE),
        alignment: header.p_align.get(LE),
    }
}
