//! What the dynamic section and the relocations say. Works without section headers.

use object::LittleEndian as LE;
use object::elf::{self, Dyn64, Rela64, Sym64};
use rustc_hash::FxHashMap;

use crate::image::{Image, Symbol, records, string_at};

const DT_RELRSZ: u32 = 35;
const DT_RELR: u32 = 36;

/// What the dynamic loader reads in a module.
#[non_exhaustive]
pub struct Linkage<'a> {
    /// Tags and values, without the terminator.
    pub entries: Vec<(u64, u64)>,
    pub(crate) strings: &'a [u8],
    /// The dynamic symbols.
    pub symbols: Vec<Symbol<'a>>,
    /// The addresses in this module that relocations put into memory.
    pub pointers: Vec<u64>,
    /// The functions that relocations call to learn an address.
    pub resolvers: Vec<u64>,
    /// For each GOT slot that is bound by name, the index of its symbol.
    pub imports: FxHashMap<u64, u32>,
    /// For each of the other slots, the resolver whose result it gets.
    pub resolved_slots: FxHashMap<u64, u64>,
}

impl<'a> Linkage<'a> {
    /// A static program has only its ifunc relocations. What is damaged counts as missing.
    pub fn read(image: &Image<'a>) -> Self {
        let section = image
            .segment(elf::PT_DYNAMIC)
            .map_or(&[][..], |segment| image.bytes(segment.address, segment.file_len));
        let entries =
            records::<Dyn64<LE>>(section).iter().map(|entry| (entry.d_tag.get(LE), entry.d_val.get(LE)));
        let mut linkage = Self {
            entries: entries.take_while(|&(tag, _)| tag != 0).collect(),
            strings: &[],
            symbols: Vec::new(),
            pointers: Vec::new(),
            resolvers: Vec::new(),
            imports: FxHashMap::default(),
            resolved_slots: FxHashMap::default(),
        };
        linkage.strings = linkage.table(image, elf::DT_STRTAB, elf::DT_STRSZ);
        let symbols = linkage
            .value(elf::DT_SYMTAB)
            .map_or(&[][..], |address| records::<Sym64<LE>>(image.bytes_from(address)));
        // A program that exports nothing has a GNU hash table that counts none of its imports.
        let imports = [(elf::DT_RELA, elf::DT_RELASZ), (elf::DT_JMPREL, elf::DT_PLTRELSZ)]
            .into_iter()
            .flat_map(|(address, len)| records::<Rela64<LE>>(linkage.table(image, address, len)))
            .map(|relocation| relocation.r_sym(LE, false) as usize + 1);
        let count = imports.chain(linkage.symbol_count(image)).max().unwrap_or(0);
        linkage.symbols =
            symbols.iter().take(count).map(|symbol| Symbol::new(symbol, linkage.strings)).collect();
        linkage.read_relocations(image);
        linkage
    }

    /// The first dynamic entry with this `DT_` tag.
    pub fn value(&self, tag: u32) -> Option<u64> {
        self.entries.iter().find(|entry| entry.0 == u64::from(tag)).map(|entry| entry.1)
    }

    fn strings_tagged(&self, tag: u32) -> impl Iterator<Item = &'a [u8]> {
        self.entries
            .iter()
            .filter(move |entry| entry.0 == u64::from(tag))
            .map(|entry| string_at(self.strings, entry.1))
    }

    /// Each GOT slot that the loader fills, with this module's definition of its symbol, if any.
    pub fn definitions_of_imports(&self) -> FxHashMap<u64, Option<u64>> {
        let definition = |index: u32| self.symbols.get(index as usize).filter(|symbol| symbol.is_defined);
        self.imports.iter().map(|(&slot, &index)| (slot, definition(index).map(|it| it.address))).collect()
    }

    /// Each word that the loader fills in: its address, the symbol that it gets if any, and the addend.
    pub fn relocations(&self, image: &Image<'a>) -> impl Iterator<Item = (u64, Option<Symbol<'a>>, u64)> {
        self.relocation_tables(image).into_iter().flat_map(records::<Rela64<LE>>).map(|relocation| {
            let symbol =
                self.symbols.get(relocation.r_sym(LE, false) as usize).filter(|it| !it.name.is_empty());
            (relocation.r_offset.get(LE), symbol.copied(), relocation.r_addend.get(LE) as u64)
        })
    }

    /// The names of the functions that it calls through its PLT, and cannot do without.
    pub fn required_calls(&self, image: &Image<'a>) -> impl Iterator<Item = &'a [u8]> {
        let table =
            self.value(elf::DT_SYMTAB).map_or(&[][..], |at| records::<Sym64<LE>>(image.bytes_from(at)));
        let relocations = records::<Rela64<LE>>(self.table(image, elf::DT_JMPREL, elf::DT_PLTRELSZ));
        let called =
            relocations.iter().filter_map(|relocation| table.get(relocation.r_sym(LE, false) as usize));
        let required =
            called.filter(|it| it.st_bind() == elf::STB_GLOBAL && it.st_shndx.get(LE) == elf::SHN_UNDEF);
        required.map(|symbol| string_at(self.strings, symbol.st_name.get(LE).into()))
    }

    /// The name by which other modules ask for it.
    pub fn soname(&self) -> Option<&'a [u8]> {
        self.strings_tagged(elf::DT_SONAME).next()
    }

    /// Whether this is the C library itself, or its loader.
    pub fn is_c_library(&self) -> bool {
        self.soname().is_some_and(|name| name.starts_with(b"libc.so") || name.starts_with(b"ld-linux"))
    }

    /// As `is_c_library`, or one of the libraries that were merged into it in glibc 2.34.
    pub fn is_from_glibc(&self) -> bool {
        self.is_c_library() || matches!(self.soname(), Some(b"libpthread.so.0" | b"libdl.so.2"))
    }

    /// The first function that the loader calls once it has relocated the module, if that is its own.
    pub fn first_initialiser(&self, image: &Image<'a>) -> Option<u64> {
        let array = self.value(elf::DT_INIT_ARRAY).unwrap_or(0);
        let first_in_array =
            (!self.table(image, elf::DT_INIT_ARRAY, elf::DT_INIT_ARRAYSZ).is_empty()).then(|| {
                let relocations = records::<Rela64<LE>>(self.table(image, elf::DT_RELA, elf::DT_RELASZ));
                match relocations.iter().find(|relocation| relocation.r_offset.get(LE) == array) {
                    Some(relocation) if relocation.r_type(LE, false) == elf::R_X86_64_RELATIVE => {
                        Some(relocation.r_addend.get(LE) as u64)
                    }
                    Some(_) => None,
                    None => image.word(array),
                }
            });
        self.value(elf::DT_INIT).or(first_in_array.flatten())
    }

    /// The libraries that it asks for, in order.
    pub fn needed(&self) -> impl Iterator<Item = &'a [u8]> {
        self.strings_tagged(elf::DT_NEEDED)
    }

    /// The folders in which it asks the loader to look, with colons between them.
    pub fn run_path(&self) -> Option<&'a [u8]> {
        self.strings_tagged(elf::DT_RUNPATH).chain(self.strings_tagged(elf::DT_RPATH)).next()
    }

    /// The gap to leave before new segments: `eu-elflint` takes a relocation to write as many bytes
    /// as its symbol has.
    pub fn widest_symbol(&self) -> u64 {
        self.symbols.iter().map(|symbol| symbol.len).max().unwrap_or(0).min(16 << 20)
    }

    /// Whether the loader must write to its code.
    pub fn relocates_text(&self) -> bool {
        self.value(elf::DT_TEXTREL).is_some() || self.has_flag(elf::DT_FLAGS, elf::DF_TEXTREL)
    }

    /// Whether all its imports are bound as it is loaded.
    pub fn binds_now(&self) -> bool {
        self.value(elf::DT_JMPREL).is_none()
            || self.value(elf::DT_BIND_NOW).is_some()
            || self.has_flag(elf::DT_FLAGS, elf::DF_BIND_NOW)
            || self.has_flag(elf::DT_FLAGS_1, elf::DF_1_NOW)
    }

    fn has_flag(&self, tag: u32, flag: u32) -> bool {
        self.value(tag).is_some_and(|flags| flags & u64::from(flag) != 0)
    }

    pub(crate) fn table(&self, image: &Image<'a>, address: u32, len: u32) -> &'a [u8] {
        self.value(address).zip(self.value(len)).map_or(&[], |(address, len)| image.bytes(address, len))
    }

    fn symbol_count(&self, image: &Image) -> Option<usize> {
        let words = |tag| Some(records::<object::U32<LE>>(image.bytes_from(self.value(tag)?)));
        if let Some(hash) = words(elf::DT_HASH) {
            return Some(hash.get(1)?.get(LE) as usize);
        }
        // The GNU table has no count: the last symbol ends the chain that starts last.
        let hash = words(elf::DT_GNU_HASH)?;
        let [buckets, unhashed, filter] = hash.first_chunk::<3>()?.map(|word| word.get(LE) as usize);
        let (buckets, chains) = hash.get(4 + 2 * filter..)?.split_at_checked(buckets)?;
        let Some(last_chain) =
            (buckets.iter().map(|word| word.get(LE)).max()? as usize).checked_sub(unhashed)
        else {
            return Some(unhashed);
        };
        Some(
            unhashed
                + last_chain
                + chains.get(last_chain..)?.iter().position(|word| word.get(LE) & 1 != 0)?
                + 1,
        )
    }

    fn relocation_tables(&self, image: &Image<'a>) -> Vec<&'a [u8]> {
        let mut tables = vec![
            self.table(image, elf::DT_RELA, elf::DT_RELASZ),
            self.table(image, elf::DT_JMPREL, elf::DT_PLTRELSZ),
        ];
        if self.entries.is_empty() {
            // A static program applies its ifunc relocations by itself.
            let sections = image
                .sections
                .iter()
                .filter(|section| section.kind() == elf::SHT_RELA && section.has(elf::SHF_ALLOC));
            tables.extend(sections.take(4).map(|section| image.contents(section)));
        }
        tables
    }

    fn read_relocations(&mut self, image: &Image<'a>) {
        for relocation in self.relocation_tables(image).into_iter().flat_map(records::<Rela64<LE>>) {
            let (slot, addend) = (relocation.r_offset.get(LE), relocation.r_addend.get(LE) as u64);
            let symbol = self.symbols.get(relocation.r_sym(LE, false) as usize);
            let definition = symbol.filter(|symbol| symbol.is_defined).map(|symbol| symbol.address);
            match relocation.r_type(LE, false) {
                elf::R_X86_64_RELATIVE => self.pointers.push(addend),
                elf::R_X86_64_IRELATIVE => {
                    self.resolvers.push(addend);
                    self.resolved_slots.insert(slot, addend);
                }
                elf::R_X86_64_64 => {
                    self.pointers.extend(definition.map(|address| address.wrapping_add(addend)))
                }
                elf::R_X86_64_GLOB_DAT | elf::R_X86_64_JUMP_SLOT => {
                    self.pointers.extend(image.word(slot).filter(|&lazy_stub| lazy_stub != 0));
                    self.imports.insert(slot, relocation.r_sym(LE, false));
                }
                _ => {}
            }
        }
        self.pointers.extend(&self.resolvers);
        let mut next = 0u64;
        for entry in records::<object::U64<LE>>(self.table(image, DT_RELR, DT_RELRSZ))
            .iter()
            .map(|entry| entry.get(LE))
        {
            let (start, bits, words) = if entry & 1 == 0 { (entry, 1, 1) } else { (next, entry >> 1, 63) };
            let slots = (0..words).filter(|bit| bits >> bit & 1 != 0).map(|bit| start.wrapping_add(8 * bit));
            self.pointers.extend(slots.filter_map(|slot| image.word(slot)));
            next = start.wrapping_add(8 * words);
        }
        self.pointers.extend(
            [elf::DT_INIT, elf::DT_FINI, elf::DT_TLSDESC_PLT]
                .map(|tag| self.value(tag))
                .into_iter()
                .flatten(),
        );
    }
}
