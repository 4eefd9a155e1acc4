//! Divides a file's code into functions, by its unwind entries and its symbols.

use std::collections::BTreeMap;
use std::ops::Range;

use gimli::{BaseAddresses, CieOrFde, EhFrame, LittleEndian, UnwindSection};
use object::elf::{PF_X, PT_LOAD};
use object::read::elf::{ElfFile64, ProgramHeader};
use object::{LittleEndian as LE, Object, ObjectSection, ObjectSymbol, SymbolKind};
use tacit_hints::branch_trace::Region;

#[derive(Default)]
pub struct Functions {
    /// They cover the executable segments, in order. What lies between two known functions is one more.
    pub regions: Vec<Region>,
    /// Every name of every function, with its address.
    symbols: Vec<(String, u64)>,
    /// The procedure linkage tables.
    stubs: Vec<Range<u64>>,
}

impl Functions {
    pub fn read(file: &[u8]) -> Option<Self> {
        let elf = ElfFile64::<LE>::parse(file).ok()?;
        let (mut extents, mut symbols) = (unwind_entries(&elf), Vec::new());
        for symbol in elf.symbols().chain(elf.dynamic_symbols()) {
            if symbol.kind() == SymbolKind::Text && !symbol.is_undefined() {
                extents.push(symbol.address()..symbol.address().saturating_add(symbol.size()));
                symbols.push((
                    String::from_utf8_lossy(symbol.name_bytes().ok()?).into_owned(),
                    symbol.address(),
                ));
            }
        }
        // Of aliases, the plainest name comes last, and wins.
        symbols.sort_by_cached_key(|(name, _)| {
            std::cmp::Reverse((name.starts_with('_'), name.len(), name.clone()))
        });
        let names: BTreeMap<_, _> = symbols.iter().map(|(name, address)| (*address, name)).collect();

        let mut borders: Vec<_> = extents.into_iter().flat_map(|extent| [extent.start, extent.end]).collect();
        let segments = elf.elf_program_headers().iter();
        let code: Vec<_> = (segments.filter(|it| it.p_type(LE) == PT_LOAD && it.p_flags(LE) & PF_X != 0))
            .map(|it| it.p_vaddr(LE)..it.p_vaddr(LE).saturating_add(it.p_filesz(LE)))
            .collect();
        borders.extend(code.iter().flat_map(|segment| [segment.start, segment.end]));
        borders.sort_unstable();
        borders.dedup();
        let regions = (borders
            .windows(2)
            .filter(|pair| code.iter().any(|segment| segment.contains(&pair[0]))))
        .map(|pair| Region { addresses: pair[0]..pair[1], function: names.get(&pair[0]).copied().cloned() })
        .collect();
        let stubs = [".plt", ".plt.sec"].iter().filter_map(|name| elf.section_by_name(name));
        let stubs = stubs.map(|it| it.address()..it.address().saturating_add(it.size())).collect();
        Some(Self { regions, symbols, stubs })
    }

    pub fn code(&self) -> Range<u64> {
        let ends = self.regions.first().zip(self.regions.last());
        ends.map_or(0..0, |(first, last)| first.addresses.start..last.addresses.end)
    }

    pub fn is_stub(&self, address: u64) -> bool {
        self.stubs.iter().any(|table| table.contains(&address))
    }

    /// The index of the region that holds `address`.
    pub fn at(&self, address: u64) -> Option<usize> {
        let index = self.regions.partition_point(|region| region.addresses.end <= address);
        self.regions.get(index).is_some_and(|region| region.addresses.contains(&address)).then_some(index)
    }

    /// Where the functions of this name start, with the compiler's clones such as `name.part.0`.
    pub fn entries_of(&self, wanted: &str) -> impl Iterator<Item = u64> {
        let named = self.symbols.iter().filter(move |(name, _)| is_or_extends(name, wanted));
        named.map(|&(_, address)| address)
    }
}

/// Whether `name` is `wanted`, or goes on from it with a dot.
pub fn is_or_extends(name: &str, wanted: &str) -> bool {
    name.strip_prefix(wanted).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

fn unwind_entries(elf: &ElfFile64<LE>) -> Vec<Range<u64>> {
    let Some(section) = elf.section_by_name(".eh_frame") else { return Vec::new() };
    let frames = EhFrame::new(section.data().unwrap_or_default(), LittleEndian);
    let bases = BaseAddresses::default().set_eh_frame(section.address());
    let (mut entries, mut extents) = (frames.entries(&bases), Vec::new());
    while let Ok(Some(entry)) = entries.next() {
        if let CieOrFde::Fde(partial) = entry
            && let Ok(entry) = partial.parse(EhFrame::cie_from_offset)
        {
            extents.push(entry.initial_address()..entry.end_address());
        }
    }
    extents
}
