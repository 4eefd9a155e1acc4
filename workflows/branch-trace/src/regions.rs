//! Divides a file's code into regions, at the ends of its functions.

use std::ops::Range;

use tacit_elf::{Functions, Image, Linkage, unwound_extents};
use tacit_hints::branch_trace::Region;

pub struct Regions {
    /// They cover the executable segments, in order. What lies between two known functions is one more.
    pub all: Vec<Region>,
    /// The procedure linkage tables.
    stubs: Vec<Range<u64>>,
}

impl Regions {
    /// Regions are stored in the hardened file, so they depend on no debug file.
    pub fn of(image: &Image) -> Self {
        let symbols = image.static_symbols().chain(Linkage::read(image).symbols);
        let named = symbols.filter(|symbol| symbol.is_function && symbol.is_defined);
        let code: Vec<_> =
            image.loadable().filter(|it| it.is_executable()).map(|it| it.file_range()).collect();
        let extents = named.map(|symbol| symbol.address..symbol.address.saturating_add(symbol.len));
        let extents = extents.chain(unwound_extents(image)).chain(code.iter().cloned());
        let mut borders: Vec<_> = extents.flat_map(|extent| [extent.start, extent.end]).collect();
        borders.sort_unstable();
        borders.dedup();

        let functions = Functions::read(image, None);
        let all = borders
            .windows(2)
            .filter(|pair| code.iter().any(|segment| segment.contains(&pair[0])))
            .map(|pair| Region { addresses: pair[0]..pair[1], function: functions.names(pair[0]).next() });
        let stubs = [".plt", ".plt.sec"].iter().filter_map(|name| image.section(name));
        Self { all: all.collect(), stubs: stubs.map(|section| section.range()).collect() }
    }

    pub fn code(&self) -> Range<u64> {
        let ends = self.all.first().zip(self.all.last());
        ends.map_or(0..0, |(first, last)| first.addresses.start..last.addresses.end)
    }

    pub fn is_stub(&self, address: u64) -> bool {
        self.stubs.iter().any(|table| table.contains(&address))
    }

    /// The index of the region that holds `address`.
    pub fn at(&self, address: u64) -> Option<usize> {
        let index = self.all.partition_point(|region| region.addresses.end <= address);
        self.all.get(index).is_some_and(|region| region.addresses.contains(&address)).then_some(index)
    }
}
