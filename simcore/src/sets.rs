//! A set-associative table that replaces the least recently used: the body of caches, TLBs and the BTB.

use std::hint::select_unpredictable;

const EMPTY: u64 = u64::MAX;

pub struct Sets<T> {
    keys: Vec<u64>,
    last_use: Vec<u64>,
    values: Vec<T>,
    ways: usize,
    set_mask: u64,
    uses: u64,
    /// The entry touched last, which is often the next one wanted.
    latest: usize,
}

impl<T: Copy + Default> Sets<T> {
    /// `entries / ways` must be a power of two.
    pub fn new(entries: u32, ways: u32) -> Self {
        let (entries, ways) = (entries as usize, ways.min(entries) as usize);
        Self {
            keys: vec![EMPTY; entries],
            last_use: vec![0; entries],
            values: vec![T::default(); entries],
            ways,
            set_mask: (entries / ways - 1) as u64,
            uses: 0,
            latest: 0,
        }
    }

    fn first_way(&self, key: u64) -> usize {
        (key & self.set_mask) as usize * self.ways
    }

    #[inline]
    fn find(&self, key: u64) -> Option<usize> {
        let first = self.first_way(key);
        if self.keys[self.latest] == key {
            return Some(self.latest);
        }
        // Without an early exit, as the host cannot predict which way matches.
        let matching = |found, (way, &it)| select_unpredictable(it == key, way, found);
        let way = self.keys[first..first + self.ways].iter().enumerate().fold(usize::MAX, matching);
        (way != usize::MAX).then(|| first + way)
    }

    /// Looks without counting as a use.
    #[inline]
    pub fn peek(&mut self, key: u64) -> Option<&mut T> {
        self.find(key).map(|index| &mut self.values[index])
    }

    #[inline]
    pub fn touch(&mut self, key: u64) -> Option<&mut T> {
        let index = self.find(key)?;
        self.latest = index;
        self.uses += 1;
        self.last_use[index] = self.uses;
        Some(&mut self.values[index])
    }

    /// Adds or replaces an entry, and returns the one that made room.
    pub fn insert(&mut self, key: u64, value: T) -> Option<(u64, T)> {
        self.insert_sparing(key, value, |_| false)
    }

    /// The same, but evicts an entry that is `spared` only if the whole set is.
    pub fn insert_sparing(&mut self, key: u64, value: T, spared: impl Fn(&T) -> bool) -> Option<(u64, T)> {
        let first = self.first_way(key);
        let rank =
            |&index: &usize| (self.keys[index] != EMPTY && spared(&self.values[index]), self.last_use[index]);
        let index = self.find(key).or_else(|| (first..first + self.ways).min_by_key(rank))?;
        self.uses += 1;
        self.last_use[index] = self.uses;
        let old = (
            std::mem::replace(&mut self.keys[index], key),
            std::mem::replace(&mut self.values[index], value),
        );
        (old.0 != EMPTY && old.0 != key).then_some(old)
    }

    pub fn remove(&mut self, key: u64) -> Option<T> {
        let index = self.find(key)?;
        (self.keys[index], self.last_use[index]) = (EMPTY, 0);
        Some(self.values[index])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_entry_goes_unless_it_is_spared() {
        let mut sets = Sets::new(4, 2);
        assert_eq!([0, 2, 1].map(|key| sets.insert(key, key)), [None; 3]);
        sets.touch(0);
        sets.peek(2);
        assert_eq!(sets.insert(4, 4), Some((2, 2)));
        assert_eq!(sets.insert_sparing(6, 6, |&value| value == 0), Some((4, 4)));
        assert_eq!(sets.insert_sparing(8, 8, |_| true), Some((0, 0)));
    }
}
