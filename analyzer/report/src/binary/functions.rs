//! Where a module's functions lie and what they are called, from its symbols and unwind entries.

use std::collections::{BTreeMap, HashMap};

use gimli::{BaseAddresses, CieOrFde, EhFrame, LittleEndian, UnwindSection};
use object::{File, Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, RelocationTarget, SymbolKind};

/// What compilers and linkers append to the name of a function's copy or part.
const SUFFIXES: [&str; 8] =
    [".cold", ".constprop", ".isra", ".part", ".lto_priv", ".llvm.", ".localalias", "@"];

#[derive(Default)]
pub struct Functions {
    /// The end of each function, by its start.
    extents: BTreeMap<u64, u64>,
    /// By address, with the best-known alias first.
    symbols: BTreeMap<u64, Vec<String>>,
    /// By the address of the pointer that the loader fills in.
    imports: HashMap<u64, String>,
}

/// Demangled, and the same for each copy of the function.
pub fn source_name(symbol: &str) -> String {
    let end = SUFFIXES.iter().filter_map(|suffix| symbol.find(suffix)).filter(|&end| end > 0).min();
    let name = &symbol[..end.unwrap_or(symbol.len())];
    // The C++ demangler would read a plain `f` as the type `float`.
    let is_mangled = name.starts_with("_Z") || name.starts_with("_R");
    if is_mangled { addr2line::demangle_auto(name.into(), None).into_owned() } else { name.to_owned() }
}

impl Functions {
    pub fn read(module: &File, debug_file: Option<File>) -> Self {
        let mut functions = Self { extents: unwound_extents(module).unwrap_or_default(), ..Self::default() };
        functions.add_symbols(module);
        debug_file.iter().for_each(|file| functions.add_symbols(file));
        for aliases in functions.symbols.values_mut() {
            aliases.sort_by_cached_key(|name| (name.starts_with('_'), name.len(), name.clone()));
            aliases.dedup();
        }
        for (slot, relocation) in module.dynamic_relocations().into_iter().flatten() {
            if let RelocationTarget::Symbol(index) = relocation.target()
                && let Some(symbol) =
                    module.dynamic_symbol_table().and_then(|it| it.symbol_by_index(index).ok())
                && let Ok(name) = symbol.name_bytes()
            {
                functions.imports.insert(slot, String::from_utf8_lossy(name).into_owned());
            } else if let Some(aliases) = functions.symbols.get(&(relocation.addend() as u64)) {
                // A library calls its own indirect functions through their resolvers.
                functions.imports.insert(slot, aliases[0].clone());
            }
        }
        functions
    }

    fn add_symbols(&mut self, file: &File) {
        for symbol in file.symbols().chain(file.dynamic_symbols()) {
            // Assembly often leaves out a function's type and size.
            let is_code = symbol.kind() == SymbolKind::Text
                || symbol.kind() == SymbolKind::Unknown && symbol.is_global();
            let section = symbol.section_index().and_then(|index| file.section_by_index(index).ok());
            let (Some(section), Ok(name @ [_, ..]), true) = (section, symbol.name_bytes(), is_code) else {
                continue;
            };
            let start = symbol.address();
            self.symbols.entry(start).or_default().push(String::from_utf8_lossy(name).into_owned());
            if symbol.size() > 0 {
                self.extents.insert(start, start.saturating_add(symbol.size()));
            } else if file.symbol_table().is_some() && self.containing(start).is_none() {
                // With every symbol at hand, the next one ends it.
                self.extents.insert(start, section.address().saturating_add(section.size()));
            }
        }
    }

    /// The start of the function that holds `address`.
    pub fn containing(&self, address: u64) -> Option<u64> {
        let (&start, &end) = self.extents.range(..=address).next_back()?;
        (address < end).then_some(start)
    }

    pub fn names(&self, start: u64) -> impl Iterator<Item = String> {
        self.symbols.get(&start).into_iter().flatten().map(|symbol| source_name(symbol))
    }

    pub fn all_names(&self) -> impl Iterator<Item = String> {
        self.symbols.values().flatten().map(|symbol| source_name(symbol))
    }

    pub fn import(&self, slot: u64) -> Option<String> {
        self.imports.get(&slot).map(|symbol| source_name(symbol))
    }
}

/// A stripped library names only what it exports, but has an unwind entry for nearly every function.
fn unwound_extents(module: &File) -> Option<BTreeMap<u64, u64>> {
    let section = module.section_by_name(".eh_frame")?;
    let frames = EhFrame::new(section.data().ok()?, LittleEndian);
    let bases = BaseAddresses::default().set_eh_frame(section.address());
    let (mut entries, mut extents) = (frames.entries(&bases), BTreeMap::new());
    while let Ok(Some(entry)) = entries.next() {
        if let CieOrFde::Fde(partial) = entry
            && let Ok(entry) = partial.parse(EhFrame::cie_from_offset)
        {
            extents.insert(entry.initial_address(), entry.end_address());
        }
    }
    Some(extents)
}
