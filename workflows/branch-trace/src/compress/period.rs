//! Finds the shortest sequence of which a branch's outcomes are whole repetitions.

use super::Run;
use super::kmers::Kmers;

pub fn root(kmers: &Kmers) -> impl Iterator<Item = Run> {
    let count = kmers.run_count() as usize;
    let first = kmers.runs().next().expect("a recorded branch ran");
    let last = *kmers.trace.last().and_then(|item| kmers.patterns[item.letter].last()).unwrap_or(&first);
    // Where a repetition ends as the next begins, the two runs have become one.
    let seam = (first.target == last.target).then_some(Run { len: first.len + last.len, ..first });
    let joined = usize::from(seam.is_some());
    let cycle = move || kmers.runs().take(count - joined).skip(joined).chain(seam);

    let mut period = count - joined;
    for factor in prime_factors(period) {
        let shorter = period / factor;
        if cycle().take(period).skip(shorter).eq(cycle().take(period - shorter)) {
            period = shorter;
        }
    }
    let end = seam.map(|_| if count == 1 { Run { len: 1, ..last } } else { last });
    kmers.runs().take(period).chain(end)
}

/// With repeats.
fn prime_factors(mut number: usize) -> Vec<usize> {
    let (mut factors, mut candidate) = (Vec::new(), 2);
    while candidate * candidate <= number {
        if number.is_multiple_of(candidate) {
            factors.push(candidate);
            number /= candidate;
        } else {
            candidate += 1;
        }
    }
    factors.extend((number > 1).then_some(number));
    factors
}
