//! The statistical test that tells the coincidences of random masks from leaks.

use crate::WINDOW;

/// The most often that a comparison of leak-free traces may name any site.
pub const FALSE_ALARM_RATE: f64 = 1e-4;

/// At most the odds that `bytes` random bytes bring a block back to a content in the window,
/// as a multiple of the odds that they do not.
pub fn odds_of_repeat(bytes: u8) -> f64 {
    WINDOW as f64 / 255f64.powi(bytes.into())
}

/// An upper bound on the probability that chance gives `blocks` or more, where it gives `expected`
/// on average.
///
/// One coincidence can show in a mask's block and in its data's, so two blocks count as one event.
/// The bound is Chernoff's for a Poisson count, or Markov's where that is tighter.
pub fn probability(blocks: u64, expected: f64) -> f64 {
    let events = blocks.div_ceil(2) as f64;
    if events <= expected {
        return 1.0;
    }
    (events - expected + events * (expected / events).ln()).exp().min(expected / events)
}

/// Bonferroni's correction: the false alarms are shared among all `tests`.
pub fn is_beyond_chance(probability: f64, tests: usize) -> bool {
    probability * tests.max(1) as f64 <= FALSE_ALARM_RATE
}

#[cfg(test)]
mod tests {
    use super::*;

    fn poisson_tail(events: u64, mean: f64) -> f64 {
        let terms = (1..400).scan((-mean).exp(), |term, count| {
            *term *= mean / count as f64;
            Some((count, *term))
        });
        terms.filter(|&(count, _)| count >= events).map(|(_, term)| term).sum()
    }

    #[test]
    fn the_bound_holds_and_is_close() {
        for mean in [1e-9, 1e-3, 0.5, 4.0, 30.0] {
            for events in [1, 2, 3, 8, 20, 60] {
                let (bound, exact) = (probability(2 * events, mean), poisson_tail(events, mean));
                assert!(exact <= bound * 1.000_001 && bound <= exact * 25.0 + 1e-300, "{mean} {events}");
            }
        }
        assert_eq!(probability(0, 0.0), 1.0);
        assert_eq!(probability(1, 0.0), 0.0);
    }
}
