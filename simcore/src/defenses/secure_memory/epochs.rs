//! Groups unverified lines into numbered epochs, which clear in order.
//!
//! A structure is poisoned while the stamp in its tag is above the last cleared epoch. With at most
//! two epochs alive, that number stands for the paper's pair of bits, and clearing one is a flash clear.

use std::collections::VecDeque;

use crate::tag::Tag;

pub struct Epochs {
    cleared: u32,
    /// The unverified lines of each epoch after `cleared`. The last epoch is the open one.
    unverified: VecDeque<u32>,
    most_alive: usize,
    shortest: u64,
    /// The cycles that a clear takes to reach the core, before its bit can be used again.
    clear_latency: u64,
    may_close_at: u64,
}

impl Epochs {
    pub fn pair(shortest: u32, clear_latency: u32) -> Self {
        Self {
            most_alive: 2,
            shortest: shortest.into(),
            clear_latency: clear_latency.into(),
            ..Self::exact()
        }
    }

    /// Each line is an epoch of its own.
    pub fn exact() -> Self {
        let unverified = VecDeque::new();
        Self {
            cleared: 0,
            unverified,
            most_alive: usize::MAX,
            shortest: 0,
            clear_latency: 0,
            may_close_at: 0,
        }
    }

    /// Adds a line to the open epoch, and returns its stamp.
    pub fn add_line(&mut self, cycle: u64) -> u32 {
        let can_close = self.unverified.len() < self.most_alive && cycle >= self.may_close_at;
        match self.unverified.back_mut() {
            Some(open) if !can_close => *open += 1,
            _ => {
                self.unverified.push_back(1);
                self.may_close_at = cycle + self.shortest;
            }
        }
        self.newest()
    }

    pub fn verify_line(&mut self, stamp: u32, cycle: u64) {
        self.unverified[(stamp - self.cleared - 1) as usize] -= 1;
        while self.unverified.front() == Some(&0) {
            self.unverified.pop_front();
            self.cleared += 1;
            self.may_close_at = self.may_close_at.max(cycle + self.clear_latency);
        }
    }

    /// The stamp that clears once every line supplied so far is verified.
    pub fn newest(&self) -> u32 {
        self.cleared + self.unverified.len() as u32
    }

    pub fn is_poisoned(&self, tag: Tag) -> bool {
        tag.stamp > self.cleared
    }

    pub fn are_all_clear(&self) -> bool {
        self.unverified.is_empty()
    }

    pub fn are_running_out(&self) -> bool {
        self.cleared > u32::MAX - (1 << 20)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_epoch_closes_only_once_it_is_old_enough_and_the_other_bit_is_free() {
        let mut epochs = Epochs::pair(50, 10);
        assert_eq!([0, 49, 50, 500].map(|cycle| epochs.add_line(cycle)), [1, 1, 2, 2]);
        let poisoned = |epochs: &Epochs| [1, 2].map(|stamp| epochs.is_poisoned(Tag { bits: 0, stamp }));
        epochs.verify_line(2, 600);
        epochs.verify_line(1, 600);
        assert_eq!(poisoned(&epochs), [true, true]);
        epochs.verify_line(1, 700);
        assert_eq!(poisoned(&epochs), [false, true]);
        assert_eq!([709, 710].map(|cycle| epochs.add_line(cycle)), [2, 3]);
        [3, 2, 2].into_iter().for_each(|stamp| epochs.verify_line(stamp, 800));
        assert!(epochs.are_all_clear());
    }
}
