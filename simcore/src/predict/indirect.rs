//! Predicts the targets of indirect branches from their history, in the manner of ITTAGE.

use super::history::Folded;

/// The lengths of history, as tables of the direction predictor, that the four tables share.
const HISTORIES: [usize; 4] = [0, 1, 3, 5];

#[derive(Clone, Copy, Default)]
struct Entry {
    tag: Option<u16>,
    target: u64,
    confidence: u8,
}

pub struct Indirect {
    /// The tables, one after another.
    tagged: Vec<Entry>,
    entries: usize,
}

impl Indirect {
    pub fn new(entries: u32) -> Self {
        Self { tagged: vec![Entry::default(); HISTORIES.len() * entries as usize], entries: entries as usize }
    }

    fn locate(&self, table: usize, address: u64, history: &Folded) -> (usize, Option<u16>) {
        let (index, tag) = history.hash(HISTORIES[table], address);
        (table * self.entries + (index & (self.entries - 1)), Some(tag))
    }

    /// The table and index of the longest match.
    fn provider(&self, address: u64, history: &Folded) -> Option<(usize, usize)> {
        (0..HISTORIES.len()).rev().find_map(|table| {
            let (index, tag) = self.locate(table, address, history);
            (self.tagged[index].tag == tag).then_some((table, index))
        })
    }

    pub fn predict(&self, address: u64, history: &Folded) -> Option<u64> {
        self.provider(address, history).map(|(_, index)| self.tagged[index].target)
    }

    pub fn train(&mut self, address: u64, history: &Folded, target: u64, was_wrong: bool) {
        let provider = self.provider(address, history);
        if let Some((_, index)) = provider {
            let entry = &mut self.tagged[index];
            match entry.confidence {
                _ if entry.target == target => entry.confidence = (entry.confidence + 1).min(3),
                0 => entry.target = target,
                _ => entry.confidence -= 1,
            }
        }
        if !was_wrong {
            return;
        }
        for table in provider.map_or(0, |(table, _)| table + 1)..HISTORIES.len() {
            let (index, tag) = self.locate(table, address, history);
            let entry = &mut self.tagged[index];
            if entry.confidence == 0 {
                *entry = Entry { tag, target, confidence: 0 };
                return;
            }
            entry.confidence -= 1;
        }
    }
}
