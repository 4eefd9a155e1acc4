//! The paper's Algorithm 1: replaces the k-mer that covers most of a sequence by a new letter, again
//! and again. It works on a chunk at a time, and starts each with the k-mers of the earlier ones.

use std::cmp::Reverse;

use rustc_hash::{FxHashMap, FxHashSet};
use tacit_hints::branch_trace::ENTRY_ELEMENTS as MAX_K;

use super::Run;

const CHUNK_RUNS: usize = 4096;
/// Together these bound the time and the memory that a branch without any pattern costs.
const MOST_RULES: usize = 64;
const MOST_ITEMS: usize = 1 << 20;

/// A letter, so many times in a row.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Item {
    pub letter: usize,
    pub count: u64,
}

#[derive(Default)]
pub struct Kmers {
    /// The runs that each letter stands for.
    pub patterns: Vec<Vec<Run>>,
    pub trace: Vec<Item>,
    plain_letters: FxHashMap<Run, usize>,
    /// Each k-mer with its letter, in the order found.
    rules: Vec<(Vec<Item>, usize)>,
    chunk: Vec<Item>,
    has_overflowed: bool,
}

fn append(items: &mut Vec<Item>, item: Item) {
    match items.last_mut() {
        Some(last) if last.letter == item.letter => last.count += item.count,
        _ => items.push(item),
    }
}

fn replace_and_merge(mut items: &[Item], kmer: &[Item], letter: usize) -> Vec<Item> {
    let mut replaced = Vec::new();
    while let Some(&first) = items.first() {
        let (item, len) =
            if items.starts_with(kmer) { (Item { letter, count: 1 }, kmer.len()) } else { (first, 1) };
        append(&mut replaced, item);
        items = &items[len..];
    }
    replaced
}

impl Kmers {
    pub fn push(&mut self, run: Run) {
        if self.has_overflowed {
            return;
        }
        let letter = *self.plain_letters.entry(run).or_insert_with(|| {
            self.patterns.push(vec![run]);
            self.patterns.len() - 1
        });
        self.chunk.push(Item { letter, count: 1 });
        if self.chunk.len() == CHUNK_RUNS {
            self.compress_chunk(MAX_K - 1);
        }
    }

    pub fn finish(mut self) -> Option<Self> {
        self.compress_chunk(0);
        (!self.has_overflowed).then_some(self)
    }

    pub fn runs(&self) -> impl Iterator<Item = Run> {
        self.expand(&self.trace)
    }

    pub fn run_count(&self) -> u64 {
        self.trace.iter().map(|item| item.count * self.patterns[item.letter].len() as u64).sum()
    }

    fn expand(&self, items: &[Item]) -> impl Iterator<Item = Run> {
        items.iter().flat_map(|item| (0..item.count).flat_map(|_| self.patterns[item.letter].iter().copied()))
    }

    /// Up to `held_back` plain letters at the end stay, as they may start a k-mer that the chunk cut.
    fn compress_chunk(&mut self, held_back: usize) {
        let mut items = std::mem::take(&mut self.chunk);
        for (kmer, letter) in &self.rules {
            items = replace_and_merge(&items, kmer, *letter);
        }
        let mut learned_steps = 0;
        while learned_steps < MAX_K && self.rules.len() < MOST_RULES {
            let Some(kmer) = self.most_covering(&items).map(<[Item]>::to_vec) else { break };
            let letter = self.patterns.len();
            let replaced = replace_and_merge(&items, &kmer, letter);
            self.patterns.push(self.expand(&kmer).collect());
            if self.size(&replaced) >= self.size(&items) {
                self.patterns.pop();
                break;
            }
            learned_steps += self.steps(letter);
            self.rules.push((kmer, letter));
            items = replaced;
        }
        let plain =
            items.iter().rev().take(held_back).take_while(|item| self.patterns[item.letter].len() == 1);
        self.chunk = items.split_off(items.len() - plain.count());
        items.into_iter().for_each(|item| append(&mut self.trace, item));
        if self.trace.len() > MOST_ITEMS {
            *self = Self { has_overflowed: true, ..Self::default() };
        }
    }

    /// The elements that a letter takes in the pattern table.
    fn steps(&self, letter: usize) -> usize {
        self.patterns[letter].iter().map(|run| run.len.div_ceil(u8::MAX.into()) as usize).sum()
    }

    fn size(&self, items: &[Item]) -> usize {
        let letters: FxHashSet<_> = items.iter().map(|item| item.letter).collect();
        items.len() + letters.into_iter().map(|letter| self.steps(letter)).sum::<usize>()
    }

    /// Of the repeated k-mers that fit the pattern table, the one whose copies cover most items.
    fn most_covering<'a>(&self, items: &'a [Item]) -> Option<&'a [Item]> {
        struct Copies {
            first: usize,
            count: usize,
            /// Overlapping copies cannot all be replaced, so they are not counted.
            last_end: usize,
        }
        let steps: Vec<_> = items.iter().map(|item| self.steps(item.letter) * item.count as usize).collect();
        let mut seen: FxHashMap<&[Item], Copies> = FxHashMap::default();
        for start in 0..items.len() {
            let mut total = steps[start];
            for end in start + 2..=items.len() {
                total += steps[end - 1];
                if total > MAX_K {
                    break;
                }
                let copies =
                    seen.entry(&items[start..end]).or_insert(Copies { first: start, count: 0, last_end: 0 });
                if copies.last_end <= start {
                    (copies.count, copies.last_end) = (copies.count + 1, end);
                }
            }
        }
        let repeated = seen.into_iter().filter(|(_, copies)| copies.count > 1);
        let best = repeated.max_by_key(|(kmer, copies)| {
            (kmer.len() * copies.count, Reverse(kmer.len()), Reverse(copies.first))
        });
        best.map(|(kmer, _)| kmer)
    }
}
