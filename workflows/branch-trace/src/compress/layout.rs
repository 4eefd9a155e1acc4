//! Puts k-mers into the unit's format, whose counters are narrow and whose patterns may overlap.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use tacit_hints::branch_trace::{ENTRY_ELEMENTS, Element, Step, Trace};

use super::Run;
use super::kmers::Kmers;

const MOST_REPEATS: u64 = u8::MAX as u64;
/// How far back a pattern is looked for in a set, which keeps large sets from taking quadratic time.
const SEARCHED_STEPS: usize = 256;

pub fn lay_out(kmers: &Kmers) -> Trace {
    let mut pieces: Vec<(Vec<Step>, u64)> = Vec::new();
    for item in &kmers.trace {
        match kmers.patterns[item.letter][..] {
            // A long loop counts in the trace, not in the pattern.
            [Run { target, len }] if len > 2 * MOST_REPEATS => {
                pieces.push((vec![Step { target, repeats: u8::MAX }], len / MOST_REPEATS));
                let rest = steps(&[Run { target, len: len % MOST_REPEATS }]);
                pieces.extend((!rest.is_empty()).then_some((rest, 1)));
            }
            ref runs => pieces.push((steps(runs), item.count)),
        }
    }
    let in_order_of_use: Vec<_> = pieces.iter().map(|(pattern, _)| &pattern[..]).collect();
    let mut longest_first = in_order_of_use.clone();
    longest_first.sort_by_key(|pattern| Reverse(pattern.len()));
    // A set that outgrows the pattern table is loaded a part at a time, so neighbours stay together.
    let (patterns, starts) = Some(pattern_set(&longest_first))
        .filter(|(set, _)| set.len() <= ENTRY_ELEMENTS)
        .unwrap_or_else(|| pattern_set(&in_order_of_use));

    let mut elements = Vec::new();
    for (pattern, count) in &pieces {
        let (start, len) = (starts[&pattern[..]] as u32, pattern.len() as u8);
        elements.extend(split(*count, u16::MAX.into()).map(|count| Element {
            start,
            len,
            count: count as u16,
        }));
    }
    Trace { patterns, elements }
}

/// Parts of at most `most` that add up to `total`.
fn split(total: u64, most: u64) -> impl Iterator<Item = u64> {
    (0..total.div_ceil(most)).map(move |index| most.min(total - index * most))
}

fn steps(runs: &[Run]) -> Vec<Step> {
    let of_run =
        |&Run { target, len }| split(len, MOST_REPEATS).map(move |part| Step { target, repeats: part as u8 });
    runs.iter().flat_map(of_run).collect()
}

/// The set, and where each pattern starts in it: `ACT` and `CTA` make `ACTA`.
fn pattern_set<'a>(patterns: &[&'a [Step]]) -> (Vec<Step>, FxHashMap<&'a [Step], usize>) {
    let (mut set, mut starts) = (Vec::new(), FxHashMap::default());
    for &pattern in patterns {
        starts.entry(pattern).or_insert_with(|| {
            let fits = |&start: &usize| set[start..].iter().zip(pattern).all(|(placed, step)| placed == step);
            let start = (set.len().saturating_sub(SEARCHED_STEPS)..set.len()).find(fits).unwrap_or(set.len());
            set.extend(pattern.iter().skip(set.len() - start));
            start
        });
    }
    (set, starts)
}
