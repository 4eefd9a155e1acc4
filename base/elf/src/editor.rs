//! Adds code, data and dynamic entries to an ELF file, and leaves all that it holds in place.
//!
//! ```text
//! original segments | added segments, in the order given | dynamic section, tables that had to grow
//! ```
//! An edited file can be edited again.

use object::LittleEndian as LE;
use object::elf;

use crate::image::{Image, Segment, Symbol};
use crate::{
    FILE_HEADER_BYTES, FileOffset, Linkage, NewAddress, NewFile, PAGE, Problem, SEGMENT_BYTES, SectionTable,
};
use crate::{encode_segments, encode_words, page_up};

/// The most by which a file grows so that its new segments lie at their own addresses within it.
const MOST_PADDING: u64 = 16 << 20;
/// What is added must be in reach of 32-bit displacements.
const HIGHEST_ADDRESS: u64 = 15 << 27;
const DYNAMIC_ENTRY_BYTES: u64 = 16;
const RELOCATION_BYTES: u64 = 24;

/// Collects changes to one file. Its addresses are that file's own.
pub struct Editor<'a> {
    image: Image<'a>,
    linkage: Linkage<'a>,
    file: NewFile,
    /// The name of each added section, and the segment that holds it.
    added: Vec<(&'static str, Segment)>,
    functions: Vec<(String, u64, u64)>,
    dynamic: Vec<(u64, u64)>,
    strings: Vec<u8>,
    relocations: Vec<u8>,
}

impl<'a> Editor<'a> {
    /// Starts from a program or a library.
    pub fn new(data: &'a [u8]) -> Result<Self, Problem> {
        let image = Image::parse_headers(data)?;
        let linkage = Linkage::read(&image);
        let (first, last) =
            image.loadable().next().zip(image.loadable().next_back()).ok_or(Problem::NoCode)?;
        if last.range().end > HIGHEST_ADDRESS || image.sections.len() > 1 << 15 {
            return Err(Problem::TooLarge("it has no room for more code"));
        }
        let (address, offset) =
            (page_up(last.range().end + linkage.widest_symbol()), page_up(data.len() as u64));
        // Before 5.18, Linux takes the program headers to be as far into memory as into the file.
        let in_step = address.wrapping_sub(first.address).wrapping_add(first.offset);
        let offset = if (offset..offset + MOST_PADDING).contains(&in_step) { in_step } else { offset };
        Ok(Self {
            file: NewFile::extending(data, FileOffset::new(offset), NewAddress::new(address)),
            added: Vec::new(),
            functions: Vec::new(),
            dynamic: linkage.entries.clone(),
            strings: linkage.strings.to_vec(),
            relocations: Vec::new(),
            image,
            linkage,
        })
    }

    /// Where the next call of `add_code` or `add_data` will put its bytes.
    pub fn next_address(&self) -> u64 {
        self.file.end_address().aligned(PAGE).get()
    }

    /// Adds an executable segment, and returns its address.
    pub fn add_code(&mut self, code: &[u8]) -> u64 {
        self.add_segment(SectionTable::CODE, elf::PF_X, code)
    }

    /// Adds writable data.
    pub fn add_data(&mut self, data: &[u8]) -> u64 {
        self.add_segment(".tacit.data", elf::PF_W, data)
    }

    fn add_segment(&mut self, name: &'static str, flag: u32, bytes: &[u8]) -> u64 {
        let range = self.file.append(bytes, PAGE);
        let segment = self.file.segment(elf::PT_LOAD, elf::PF_R | flag, range, PAGE);
        self.added.push((name, segment));
        segment.address
    }

    /// Gives a symbol to a part of the added code.
    pub fn name_function(&mut self, name: String, address: u64, len: u64) {
        self.functions.push((name, address, len));
    }

    /// Overwrites some of the original's contents.
    pub fn patch(&mut self, address: u64, bytes: &[u8]) -> Result<(), Problem> {
        let offset =
            self.image.file_offset(address).filter(|_| self.image.bytes_from(address).len() >= bytes.len());
        self.file.patch(offset.ok_or(Problem::malformed("an address lies outside the file"))?, bytes);
        Ok(())
    }

    fn add_string(&mut self, text: &[u8]) -> u64 {
        let offset = self.strings.len() as u64;
        self.strings.extend(text.iter().chain(&[0]));
        offset
    }

    /// Replaces the run path. It becomes a `DT_RPATH`, which goes before `LD_LIBRARY_PATH`, and
    /// serves the module's dependencies too.
    pub fn set_run_path(&mut self, path: &[u8]) {
        self.dynamic.retain(|&(tag, _)| tag != u64::from(elf::DT_RPATH) && tag != u64::from(elf::DT_RUNPATH));
        let path = self.add_string(path);
        self.dynamic.push((elf::DT_RPATH.into(), path));
    }

    /// Adds a library, whose symbols will go before those of all the others.
    pub fn add_needed(&mut self, name: &[u8]) {
        let name = self.add_string(name);
        self.dynamic.insert(0, (elf::DT_NEEDED.into(), name));
    }

    /// Makes the loader ask for `new` where it asked for the library `old`.
    pub fn rename_needed(&mut self, old: &[u8], new: &[u8]) -> Result<(), Problem> {
        let (strings, new) = (self.linkage.strings, self.add_string(new));
        let is_old = |offset: u64| crate::image::string_at(strings, offset) == old;
        for entry in
            self.dynamic.iter_mut().filter(|entry| entry.0 == u64::from(elf::DT_NEEDED) && is_old(entry.1))
        {
            entry.1 = new;
        }
        // Required versions name their library too.
        let mut address = self.linkage.value(elf::DT_VERNEED).unwrap_or(0);
        for _ in 0..self.linkage.value(elf::DT_VERNEEDNUM).unwrap_or(0).min(self.dynamic.len() as u64) {
            let (needs, _) = object::from_bytes::<elf::Verneed<LE>>(self.image.bytes_from(address))
                .map_err(|()| Problem::malformed("its required versions are truncated"))?;
            if is_old(needs.vn_file.get(LE).into()) {
                let field = address + std::mem::offset_of!(elf::Verneed<LE>, vn_file) as u64;
                self.patch(field, &(new as u32).to_le_bytes())?;
            }
            address += u64::from(needs.vn_next.get(LE));
        }
        Ok(())
    }

    /// Has the loader put at `slot`, before any code runs, the address of a function that the module
    /// imports. `symbol` is its index among the dynamic symbols.
    pub fn bind_import(&mut self, slot: u64, symbol: u32) {
        self.relocations.extend(encode_words([
            slot,
            u64::from(symbol) << 32 | u64::from(elf::R_X86_64_JUMP_SLOT),
            0,
        ]));
    }

    /// The edited file.
    pub fn finish(mut self) -> Result<Vec<u8>, Problem> {
        let old_dynamic = self.image.segment(elf::PT_DYNAMIC).copied();
        let is_relinked = self.dynamic != self.linkage.entries || !self.relocations.is_empty();
        if is_relinked && (old_dynamic.is_none() || self.linkage.strings.is_empty()) {
            return Err(Problem::unsupported("it is linked statically, and so loads no libraries"));
        }
        if !self.relocations.is_empty() && self.linkage.value(elf::DT_RELA).is_none() {
            let tags = [(elf::DT_RELA, 0), (elf::DT_RELASZ, 0), (elf::DT_RELAENT, RELOCATION_BYTES)];
            self.dynamic.extend(tags.map(|(tag, value)| (u64::from(tag), value)));
        }
        let Self { image, linkage, mut file, added, functions, mut dynamic, strings, relocations } = self;
        let (mut sections, mut segments) = (SectionTable::keeping_names(&image), image.segments.clone());
        for (name, segment) in &added {
            let flag = if segment.flags & elf::PF_X != 0 { elf::SHF_EXECINSTR } else { elf::SHF_WRITE };
            let start = NewAddress::new(segment.address);
            sections.add(name, elf::SHF_ALLOC | flag, start..start + segment.len, &file);
        }

        let (tail, mut tail_flags) = (file.append(&[], PAGE).start, elf::PF_R);
        let dynamic_len = (dynamic.len() as u64 + 1) * DYNAMIC_ENTRY_BYTES;
        let mut dynamic_offset = old_dynamic.and_then(|old| image.file_offset(old.address));
        if let Some(old) = old_dynamic.filter(|old| is_relinked && old.file_len < dynamic_len) {
            let new = file.append(&vec![0; dynamic_len as usize], 8).start;
            // The loader writes to it.
            tail_flags |= elf::PF_W;
            sections.replace(old.address, new..new + dynamic_len, &file);
            let moved = file.segment(elf::PT_DYNAMIC, tail_flags, new..new + dynamic_len, 8);
            segments.iter_mut().filter(|it| it.kind == elf::PT_DYNAMIC).for_each(|it| *it = moved);
            dynamic_offset = Some(FileOffset::new(moved.offset));
        }
        let old_relocations = linkage.table(&image, elf::DT_RELA, elf::DT_RELASZ);
        for (address_tag, len_tag, old, new) in [
            (elf::DT_STRTAB, elf::DT_STRSZ, linkage.strings, strings),
            (elf::DT_RELA, elf::DT_RELASZ, old_relocations, [old_relocations, &relocations].concat()),
        ] {
            if new.len() > old.len() {
                let range = file.append(&new, 8);
                sections.replace(linkage.value(address_tag).unwrap_or(0), range.clone(), &file);
                for (tag, value) in [(address_tag, range.start.get()), (len_tag, new.len() as u64)] {
                    dynamic
                        .iter_mut()
                        .filter(|entry| entry.0 == u64::from(tag))
                        .for_each(|entry| entry.1 = value);
                }
            }
        }

        let table_len = (segments.len() + added.len() + 1) as u64 * SEGMENT_BYTES;
        let table =
            if sections.make_room(FILE_HEADER_BYTES + table_len, &mut file, &mut segments, &mut dynamic) {
                let address = image.loadable().next().map_or(0, |first| first.address) + FILE_HEADER_BYTES;
                (FILE_HEADER_BYTES, address)
            } else {
                let address = file.append(&vec![0; table_len as usize], 8).start;
                sections.add(".tacit.headers", elf::SHF_ALLOC, address..address + table_len, &file);
                (file.offset_of(address).get(), address.get())
            };
        for own in segments.iter_mut().filter(|segment| segment.kind == elf::PT_PHDR) {
            *own = Segment { offset: table.0, address: table.1, file_len: table_len, len: table_len, ..*own };
        }
        if file.end_address() == tail {
            file.append(&[0], 1);
        }
        if file.end_address().get() > HIGHEST_ADDRESS {
            return Err(Problem::TooLarge("with what is added it would pass 2 GiB"));
        }
        let last =
            segments.iter().rposition(|segment| segment.kind == elf::PT_LOAD).map_or(0, |index| index + 1);
        let tail = file.segment(elf::PT_LOAD, tail_flags, tail..file.end_address(), PAGE);
        segments.splice(last..last, added.iter().map(|(_, segment)| *segment).chain([tail]));
        file.patch(FileOffset::new(table.0), &encode_segments(&segments));
        if let Some(offset) = dynamic_offset {
            file.patch(
                offset,
                &encode_words(dynamic.iter().flat_map(|&(tag, value)| [tag, value]).chain([0, 0])),
            );
        }

        let mut header = *image.header;
        header.e_phoff.set(LE, table.0);
        header.e_phnum.set(LE, segments.len() as u16);
        let symbols =
            functions.iter().map(|(name, address, len)| Symbol::function(name.as_bytes(), *address, *len));
        sections.finish(&symbols.collect::<Vec<_>>(), &mut file, &mut header);
        file.patch(FileOffset::new(0), object::bytes_of(&header));
        Ok(file.into_bytes())
    }
}
