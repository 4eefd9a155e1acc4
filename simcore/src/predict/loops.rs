//! Predicts the exits of loops with a constant trip count, however long.

const CONFIDENT: u8 = 3;
const OLDEST: u8 = 7;

#[derive(Clone, Copy, Default)]
struct Loop {
    address: u64,
    /// The direction that stays in the loop, and how often it was taken before the last exit.
    direction: bool,
    trips: u16,
    committed: u16,
    fetched: u16,
    confidence: u8,
    /// Protects a useful entry from replacement.
    age: u8,
}

pub struct Loops(Vec<Loop>);

impl Loops {
    pub fn new(entries: u32) -> Self {
        Self(vec![Loop::default(); entries as usize])
    }

    #[inline]
    fn slot(&mut self, address: u64) -> Option<&mut Loop> {
        let index = (address ^ address >> 8) as usize & self.0.len().wrapping_sub(1);
        self.0.get_mut(index)
    }

    #[inline]
    fn entry(&mut self, address: u64) -> Option<&mut Loop> {
        self.slot(address).filter(|it| it.address == address)
    }

    pub fn predict(&mut self, address: u64) -> Option<bool> {
        let entry = self.entry(address).filter(|it| it.confidence == CONFIDENT)?;
        Some(entry.direction ^ (entry.fetched == entry.trips))
    }

    /// Counts a fetched branch, and returns the count that `restore` needs.
    pub fn advance(&mut self, address: u64, taken: bool) -> u16 {
        let Some(entry) = self.entry(address) else { return 0 };
        let count = if taken == entry.direction { entry.fetched.wrapping_add(1) } else { 0 };
        std::mem::replace(&mut entry.fetched, count)
    }

    pub fn restore(&mut self, address: u64, count: u16) {
        if let Some(entry) = self.entry(address) {
            entry.fetched = count;
        }
    }

    pub fn train(&mut self, address: u64, taken: bool, tage_was_wrong: bool) {
        let Some(entry) = self.slot(address) else { return };
        if entry.address != address {
            if tage_was_wrong && entry.age == 0 {
                *entry = Loop { address, direction: !taken, age: OLDEST, ..Loop::default() };
            } else if tage_was_wrong {
                entry.age -= 1;
            }
        } else if taken == entry.direction {
            entry.committed = entry.committed.saturating_add(1);
            if entry.committed > entry.trips {
                entry.confidence = 0;
            }
        } else if entry.committed < 2 || entry.committed == u16::MAX {
            *entry = Loop::default();
        } else {
            let repeated = entry.committed == entry.trips;
            entry.confidence = if repeated { (entry.confidence + 1).min(CONFIDENT) } else { 0 };
            entry.age = if repeated && tage_was_wrong { OLDEST } else { entry.age };
            (entry.trips, entry.committed) = (entry.committed, 0);
        }
    }
}
