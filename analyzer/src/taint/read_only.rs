//! The read-only parts of a process's modules, where constant tables lie.

use std::ops::Range;

/// Divides all addresses into zones. The odd ones are read-only, and the even ones lie between those.
#[derive(Clone, Default)]
pub struct ReadOnly {
    /// In order, and disjoint.
    ranges: Vec<Range<u64>>,
}

impl ReadOnly {
    pub fn insert(&mut self, mut range: Range<u64>) {
        if range.is_empty() {
            return;
        }
        let (start, end) = (range.start, range.end);
        for met in self.ranges.extract_if(.., |other| other.start < end && start < other.end) {
            range = range.start.min(met.start)..range.end.max(met.end);
        }
        self.ranges.insert(self.ranges.partition_point(|other| other.start < range.start), range);
    }

    /// Forgets the ranges that start in `addresses`.
    pub fn remove(&mut self, addresses: &Range<u64>) {
        self.ranges.retain(|range| !addresses.contains(&range.start));
    }

    #[inline]
    pub fn contains(&self, address: u64) -> bool {
        self.zone_of(address) % 2 == 1
    }

    #[inline]
    pub fn zone_of(&self, address: u64) -> usize {
        let passed = self.ranges.partition_point(|range| range.end <= address);
        2 * passed + usize::from(self.ranges.get(passed).is_some_and(|range| range.start <= address))
    }

    pub fn zone_count(&self) -> usize {
        2 * self.ranges.len() + 1
    }

    /// Empty if there is no such zone.
    #[inline]
    pub fn zone(&self, zone: usize) -> Range<u64> {
        let bound = |index: usize| match self.ranges.get(index / 2) {
            Some(range) => [range.start, range.end][index % 2],
            None => u64::MAX,
        };
        zone.checked_sub(1).map_or(0, bound)..bound(zone)
    }
}
