use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tacit_hints::branch_trace::{Cursor, ENTRY_ELEMENTS, Element, Place, Step, Trace};

use super::{Compressor, Outcomes};

fn place(offset: u64) -> Place {
    Place { module: 0, offset }
}

fn compress(raw: impl IntoIterator<Item = u64>) -> Option<Outcomes> {
    let mut compressor = Compressor::default();
    raw.into_iter().for_each(|target| compressor.push(place(target)));
    compressor.finish()
}

fn trace(raw: &[u64]) -> Trace {
    compress(raw.iter().copied()).unwrap().trace().unwrap()
}

fn from_runs(runs: &[(u64, usize)]) -> Vec<u64> {
    runs.iter().flat_map(|&(target, len)| vec![target; len]).collect()
}

/// Nested loops over a few targets, with long runs and stray outcomes among them.
fn generate(random: &mut StdRng, depth: u32) -> Vec<u64> {
    if depth == 0 {
        let len = [1, 1, 1, 2, 3, 254, 255, 256, 510, 511, 765][random.random_range(0..11)];
        let targets = if random.random_ratio(1, 4) { 40 } else { 3 };
        return vec![
            random.random_range(0..targets);
            if random.random_ratio(1, 8) { len } else { len % 4 + 1 }
        ];
    }
    let body: Vec<_> = (0..random.random_range(1..5)).flat_map(|_| generate(random, depth - 1)).collect();
    let most = (20_000 / body.len()).clamp(1, 30);
    body.repeat(random.random_range(1..=most))
}

#[test]
fn expansion_restores_the_outcomes() {
    for seed in 0..150 {
        let raw = generate(&mut StdRng::seed_from_u64(seed), seed as u32 % 5);
        let outcomes = compress(raw.iter().copied()).unwrap();
        let expanded = outcomes.runs().flat_map(|run| vec![run.target.offset; run.len as usize]);
        assert!(expanded.eq(raw.iter().copied()), "seed {seed}");

        let (trace, mut cursor) = (outcomes.trace().unwrap(), Cursor::default());
        assert!(raw.iter().all(|&target| trace.replay(&mut cursor) == place(target)), "seed {seed}");
        assert_eq!(cursor, Cursor::default(), "seed {seed}");
        assert!(
            trace.elements.iter().all(|element| usize::from(element.len) <= ENTRY_ELEMENTS),
            "seed {seed}"
        );
        assert_eq!(self::trace(&raw.repeat(3)), trace, "seed {seed}");
    }
}

#[test]
fn the_papers_example_takes_two_patterns() {
    let step = |target, repeats| Step { target: place(target), repeats };
    let expected = Trace {
        patterns: vec![step(0, 2), step(1, 5), step(2, 3)],
        elements: vec![Element { start: 0, len: 2, count: 2 }, Element { start: 2, len: 1, count: 1 }],
    };
    assert_eq!(trace(&from_runs(&[(0, 2), (1, 5), (0, 2), (1, 5), (2, 3)])), expected);
}

#[test]
fn long_loops_stay_short() {
    let long_loop = compress(std::iter::repeat_n(1, 20_000_000).chain([0])).unwrap().trace().unwrap();
    assert_eq!((long_loop.patterns.len(), long_loop.elements.len()), (3, 4));
    let after_setup = [vec![7], from_runs(&[(1, 9), (0, 1), (2, 1)]).repeat(50_000)].concat();
    assert_eq!(trace(&after_setup).size(), 6);
    assert_eq!(trace(&[5; 1000]).single_target(), Some(place(5)));
}

#[test]
fn outcomes_without_a_pattern_are_given_up() {
    let mut random = StdRng::seed_from_u64(1);
    assert!(compress((0..1_200_000).map(|_| random.random_range(0..1000))).is_none());
}
