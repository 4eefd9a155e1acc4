//! The section headers and symbols of a rewritten module, for `strip`, debuggers and profilers.

use std::ops::Range;

use object::elf::{self, FileHeader64, SectionHeader64, Sym64};
use object::{LittleEndian as LE, U16, U32, U64};

use crate::image::{Image, Section, Segment, Symbol, records};
use crate::{NewAddress, NewFile};

/// The sections of a file that is being written.
pub struct SectionTable<'a> {
    image: &'a Image<'a>,
    sections: Vec<Section<'a>>,
    /// The original address of each section that was moved, by its index.
    moved: Vec<(usize, u64)>,
}

fn new_section(name: &'static str, kind: u32) -> Section<'static> {
    let mut header: SectionHeader64<LE> = records(&[0; size_of::<SectionHeader64<LE>>()])[0];
    header.sh_type.set(LE, kind);
    header.sh_addralign.set(LE, 1);
    Section { name: name.as_bytes(), header }
}

impl<'a> SectionTable<'a> {
    /// The name of the section with added code.
    pub const CODE: &'static str = ".tacit.text";

    /// For a file whose code is replaced by a copy. Sections that describe the original code are renamed.
    pub fn new(image: &'a Image<'a>) -> Self {
        let mut sections = image.sections.clone();
        for section in &mut sections {
            section.name = match section.name {
                b".eh_frame" => b".tacit.original_frames",
                b".eh_frame_hdr" => b".tacit.original_frame_index",
                b".gcc_except_table" => b".tacit.original_handlers",
                // Tools that rebuild the program headers go by these two names.
                b".interp" => b".tacit.original_loader",
                b".note.gnu.property" => {
                    section.header.sh_type.set(LE, elf::SHT_PROGBITS);
                    b".tacit.original_properties"
                }
                // Its debugging information describes the code where it was.
                b".gnu_debuglink" => b".tacit.original_debuglink",
                name => name,
            };
        }
        Self { image, sections, moved: Vec::new() }
    }

    /// For a file whose original code and tables stay in use.
    pub fn keeping_names(image: &'a Image<'a>) -> Self {
        Self { image, sections: image.sections.clone(), moved: Vec::new() }
    }

    /// Says that the table which was at `old` has grown, and now lies at `new`.
    pub fn replace(&mut self, old: u64, new: Range<NewAddress>, file: &NewFile) {
        let was_there = |section: &Section| {
            let has_contents = section.kind() != elf::SHT_NOBITS && !section.range().is_empty();
            section.has(elf::SHF_ALLOC) && has_contents && section.range().start == old
        };
        if let Some(index) = self.sections.iter().position(was_there) {
            let header = &mut self.sections[index].header;
            header.sh_addr.set(LE, new.start.get());
            header.sh_offset.set(LE, file.offset_of(new.start).get());
            header.sh_size.set(LE, new.end - new.start);
            self.moved.push((index, old));
        }
    }

    /// Describes a range of what was added. `flags` are `SHF_` bits.
    pub fn add(&mut self, name: &'static str, flags: u32, range: Range<NewAddress>, file: &NewFile) {
        if range.is_empty() {
            return;
        }
        let mut section = new_section(name, elf::SHT_PROGBITS);
        section.header.sh_flags.set(LE, flags.into());
        section.header.sh_addr.set(LE, range.start.get());
        section.header.sh_offset.set(LE, file.offset_of(range.start).get());
        section.header.sh_size.set(LE, range.end - range.start);
        self.sections.push(section);
    }

    /// Moves the sections that lie before `table_end` to the end of the file, so that the program
    /// headers can grow where `strip` needs them. Returns false if one of them cannot move.
    pub fn make_room(
        &mut self,
        table_end: u64,
        file: &mut NewFile,
        segments: &mut [Segment],
        dynamic: &mut [(u64, u64)],
    ) -> bool {
        let mut end = table_end;
        // A segment of notes moves whole.
        for notes in
            segments.iter().filter(|segment| segment.kind == elf::PT_NOTE && segment.offset < table_end)
        {
            end = end.max(notes.offset.saturating_add(notes.file_len));
        }
        let in_the_way = |section: &Section| {
            !section.range().is_empty()
                && section.kind() != elf::SHT_NOBITS
                && section.header.sh_offset.get(LE) < end
        };
        let indices: Vec<_> =
            (1..self.image.sections.len()).filter(|&index| in_the_way(&self.sections[index])).collect();
        let tags =
            [elf::DT_HASH, elf::DT_GNU_HASH, elf::DT_SYMTAB, elf::DT_VERSYM, elf::DT_VERNEED, elf::DT_VERDEF]
                .map(u64::from);
        let can_move = |section: &Section| {
            section.has(elf::SHF_ALLOC)
                && (section.kind() == elf::SHT_NOTE
                    || section.name == b".interp"
                    || dynamic
                        .iter()
                        .any(|(tag, address)| tags.contains(tag) && *address == section.range().start))
        };
        let is_usual = self.image.header.e_phoff.get(LE) == size_of::<FileHeader64<LE>>() as u64
            && self.image.loadable().next().is_some_and(|first| first.offset == 0 && first.file_len >= end);
        if self.image.sections.is_empty()
            || !is_usual
            || !indices.iter().all(|&index| can_move(&self.image.sections[index]))
        {
            return false;
        }
        for index in indices {
            let section = &mut self.sections[index];
            let old = section.range().start;
            let new = file
                .append(self.image.contents(section), section.header.sh_addralign.get(LE).clamp(1, 64))
                .start;
            section.header.sh_addr.set(LE, new.get());
            section.header.sh_offset.set(LE, file.offset_of(new).get());
            let follows = |kind| matches!(kind, elf::PT_NOTE | elf::PT_INTERP | elf::PT_GNU_PROPERTY);
            for segment in segments.iter_mut().filter(|it| follows(it.kind) && it.address == old) {
                (segment.address, segment.offset) = (new.get(), file.offset_of(new).get());
            }
            dynamic
                .iter_mut()
                .filter(|(tag, address)| tags.contains(tag) && *address == old)
                .for_each(|entry| entry.1 = new.get());
            self.moved.push((index, old));
        }
        true
    }

    /// Appends the symbols, the section names and the section headers.
    pub fn finish(mut self, functions: &[Symbol], file: &mut NewFile, header: &mut FileHeader64<LE>) {
        if self.image.sections.is_empty() {
            return;
        }
        if !functions.is_empty() || self.sections.iter().any(|section| section.kind() == elf::SHT_SYMTAB) {
            self.write_symbols(functions, file);
        }
        let mut names = vec![0];
        for section in &mut self.sections[1..] {
            section.header.sh_name.set(LE, names.len() as u32);
            names.extend(section.name.iter().chain(&[0]));
        }
        let names_index = usize::from(header.e_shstrndx.get(LE));
        if (1..self.sections.len()).contains(&names_index) {
            self.store(names_index, &names, file);
        }
        let headers: Vec<_> = self.sections.iter().map(|section| section.header).collect();
        header.e_shoff.set(LE, file.append_unloaded(object::bytes_of_slice(&headers)).get());
        header.e_shnum.set(LE, headers.len() as u16);
    }

    fn store(&mut self, index: usize, contents: &[u8], file: &mut NewFile) {
        self.sections[index].header.sh_offset.set(LE, file.append_unloaded(contents).get());
        self.sections[index].header.sh_size.set(LE, contents.len() as u64);
    }

    /// The indices of the symbol table and its strings, which are added if the file was stripped.
    fn symbol_sections(&mut self) -> (usize, usize) {
        let existing = self.sections.iter().position(|section| section.kind() == elf::SHT_SYMTAB);
        let linked = existing.map(|index| (index, self.sections[index].header.sh_link.get(LE) as usize));
        linked.filter(|&(_, strings)| strings < self.sections.len()).unwrap_or_else(|| {
            let index = self.sections.len();
            let mut table = new_section(".symtab", elf::SHT_SYMTAB);
            table.header.sh_link.set(LE, index as u32 + 1);
            table.header.sh_entsize.set(LE, size_of::<Sym64<LE>>() as u64);
            table.header.sh_addralign.set(LE, 8);
            self.sections.extend([table, new_section(".strtab", elf::SHT_STRTAB)]);
            (index, index + 1)
        })
    }

    /// Names the rewritten functions with local symbols, beside the original's.
    fn write_symbols(&mut self, functions: &[Symbol], file: &mut NewFile) {
        let (table, strings) = self.symbol_sections();
        let holder = |address: u64| {
            let holds =
                |section: &Section| section.has(elf::SHF_EXECINSTR) && section.range().contains(&address);
            self.sections.iter().rposition(holds).unwrap_or(0)
        };
        let mut symbols = records::<Sym64<LE>>(self.image.contents(&self.sections[table])).to_vec();
        let mut names = self.image.contents(&self.sections[strings]).to_vec();
        symbols.resize(symbols.len().max(1), Sym64::default());
        names.resize(names.len().max(1), 0);
        for symbol in &mut symbols {
            if let Some(&(index, old)) =
                self.moved.iter().find(|(index, _)| *index == usize::from(symbol.st_shndx.get(LE)))
            {
                symbol.st_value.set(
                    LE,
                    symbol
                        .st_value
                        .get(LE)
                        .wrapping_sub(old)
                        .wrapping_add(self.sections[index].range().start),
                );
            }
        }
        let added = functions.iter().map(|function| {
            let name = names.len() as u32;
            names.extend(function.name.iter().chain(&[0]));
            Sym64 {
                st_name: U32::new(LE, name),
                st_info: elf::STB_LOCAL << 4 | elf::STT_FUNC,
                st_other: 0,
                st_shndx: U16::new(LE, holder(function.address) as u16),
                st_value: U64::new(LE, function.address),
                st_size: U64::new(LE, function.len),
            }
        });
        let locals = (self.sections[table].header.sh_info.get(LE) as usize).clamp(1, symbols.len());
        symbols.splice(locals..locals, added);
        self.sections[table].header.sh_info.set(LE, (locals + functions.len()) as u32);
        self.store(table, object::bytes_of_slice(&symbols), file);
        self.store(strings, &names, file);
    }
}
