//! Where a module's functions lie and what they are called, from its symbols and unwind entries.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use gimli::{BaseAddresses, CieOrFde, EhFrame, LittleEndian, UnwindSection};

use crate::names::{is_named, rank, source_name};
use crate::{Image, Linkage, Symbol};

/// The functions of one file, by the file's own addresses.
#[derive(Default)]
pub struct Functions {
    /// The end of each function, by its start.
    extents: BTreeMap<u64, u64>,
    /// By address, with the best-known alias first.
    symbols: BTreeMap<u64, Vec<String>>,
    /// Every symbol that can be asked for, local labels included.
    entries: Vec<(String, Entry)>,
    /// By the address of the pointer that the loader fills in.
    imports: HashMap<u64, String>,
}

/// A place where code of some name starts.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Entry {
    /// In the file.
    pub address: u64,
    /// The code there only chooses among variants of the function, and returns the address of one.
    pub is_resolver: bool,
    /// The compiler split it off the function, which jumps to it. It is never called.
    pub is_cold_part: bool,
}

fn text(name: &[u8]) -> String {
    String::from_utf8_lossy(name).into_owned()
}

impl Functions {
    /// A separate debug file adds the symbols that stripping removed.
    pub fn read(image: &Image, debug_file: Option<&Image>) -> Self {
        let linkage = Linkage::read(image);
        let extents = unwound_extents(image).into_iter().map(|extent| (extent.start, extent.end));
        let mut functions = Self { extents: extents.collect(), ..Self::default() };
        functions.add_symbols(image, image.static_symbols().chain(linkage.symbols.iter().copied()));
        if let Some(file) = debug_file {
            functions.add_symbols(file, file.static_symbols());
        }
        for aliases in functions.symbols.values_mut() {
            aliases.sort_by_cached_key(|name| rank(name.as_bytes()));
            aliases.dedup();
        }
        for (slot, symbol, addend) in linkage.relocations(image) {
            // A library calls its own indirect functions through their resolvers, which the addend names.
            let own = || functions.symbols.get(&addend).map(|aliases| aliases[0].clone());
            if let Some(name) = symbol.map(|symbol| text(symbol.name)).or_else(own) {
                functions.imports.insert(slot, name);
            }
        }
        functions
    }

    fn add_symbols<'a>(&mut self, file: &Image, symbols: impl Iterator<Item = Symbol<'a>>) {
        let has_all_symbols = file.static_symbols().next().is_some();
        let is_code = |symbol: &Symbol| symbol.is_function || symbol.is_untyped;
        for symbol in symbols.filter(|symbol| symbol.is_defined && !symbol.name.is_empty()).filter(is_code) {
            let (start, name) = (symbol.address, text(symbol.name));
            let entry = Entry {
                address: start,
                is_resolver: symbol.is_resolver,
                is_cold_part: name.contains(".cold"),
            };
            self.entries.push((name.clone(), entry));
            // Assembly often leaves out a function's type and size. A local symbol without them is a label.
            let section = file.sections.get(usize::from(symbol.section));
            if symbol.is_untyped && (symbol.is_local || section.is_none()) {
                continue;
            }
            self.symbols.entry(start).or_default().push(name);
            if symbol.len > 0 {
                self.extents.insert(start, start.saturating_add(symbol.len));
            } else if let Some(section) =
                section.filter(|_| has_all_symbols && self.containing(start).is_none())
            {
                // With every symbol at hand, the next one ends it.
                self.extents.insert(start, section.range().end);
            }
        }
    }

    /// The start of the function that holds `address`.
    pub fn containing(&self, address: u64) -> Option<u64> {
        let (&start, &end) = self.extents.range(..=address).next_back()?;
        (address < end).then_some(start)
    }

    /// The names of the function that starts at `start`, the best-known first.
    pub fn names(&self, start: u64) -> impl Iterator<Item = String> {
        self.symbols(start).map(|symbol| source_name(&symbol))
    }

    /// As `names`, but as the file spells them.
    pub fn symbols(&self, start: u64) -> impl Iterator<Item = String> {
        self.symbols.get(&start).into_iter().flatten().cloned()
    }

    /// What outputs call the function that holds `address`.
    pub fn name_at(&self, address: u64) -> Option<String> {
        self.names(self.containing(address)?).next()
    }

    /// The names of all functions.
    pub fn all_names(&self) -> impl Iterator<Item = String> {
        self.symbols.values().flatten().map(|symbol| source_name(symbol))
    }

    /// The function that the loader points `slot` at.
    pub fn import(&self, slot: u64) -> Option<String> {
        self.imports.get(&slot).map(|symbol| source_name(symbol))
    }

    /// Where the code that a user calls `wanted` starts: the function, its copies and its parts.
    pub fn parts_of(&self, wanted: &str) -> impl Iterator<Item = Entry> {
        self.entries.iter().filter(move |(symbol, _)| is_named(symbol, wanted)).map(|(_, entry)| *entry)
    }

    /// Those of `parts_of` that are called, and so return.
    pub fn entries_of(&self, wanted: &str) -> impl Iterator<Item = Entry> {
        self.parts_of(wanted).filter(|entry| !entry.is_cold_part)
    }
}

/// The code that each unwind entry describes. A stripped library names only what it exports, but has such an
/// entry for nearly every function.
pub fn unwound_extents(image: &Image) -> Vec<Range<u64>> {
    let Some(section) = image.section(".eh_frame") else { return Vec::new() };
    let frames = EhFrame::new(image.contents(section), LittleEndian);
    let bases = BaseAddresses::default().set_eh_frame(section.range().start);
    let mut entries = frames.entries(&bases);
    let mut extents = Vec::new();
    while let Ok(Some(entry)) = entries.next() {
        if let CieOrFde::Fde(partial) = entry
            && let Ok(entry) = partial.parse(EhFrame::cie_from_offset)
        {
            extents.push(entry.initial_address()..entry.end_address());
        }
    }
    extents
}
