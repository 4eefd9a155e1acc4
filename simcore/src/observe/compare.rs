//! Compares the observations of two runs. They are equal only if every event and time is.
//!
//! One difference shifts all later times, so sites are blamed for what they did, whenever they did
//! it, and timing is blamed only on the first difference.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::Event;
use super::read::{Reader, Record, Sites};
use crate::error::{Error, Result};
use crate::machine::Site;

/// Unmatched events beyond this many kinds are counted for their site without waiting for a match.
const MOST_UNMATCHED: usize = 1 << 22;

/// How the observations of two runs differ. Serialised, it is the JSON of `tacit diff`.
#[derive(Debug, Serialize)]
pub struct Difference {
    /// For each run.
    pub observations: [u64; 2],
    /// The length of each run.
    pub cycles: [u64; 2],
    /// `None` if the runs are equal.
    pub first: Option<Divergence>,
    /// Most differences first.
    pub sites: Vec<DifferingSite>,
}

/// The first observation that two runs do not share.
#[derive(Debug, Serialize)]
pub struct Divergence {
    /// When it was made.
    pub cycle: u64,
    /// What was seen.
    pub event: &'static str,
    /// The instruction that caused it.
    #[serde(flatten)]
    pub site: Site,
}

/// An instruction whose effects differ between two runs.
#[derive(Debug, Serialize)]
pub struct DifferingSite {
    /// Which one.
    #[serde(flatten)]
    pub site: Site,
    /// Observations in one run that have no match in the other.
    pub count: u64,
    /// The kinds of observation that differ.
    pub events: BTreeSet<&'static str>,
}

/// Who looks at the runs.
#[derive(Clone, Copy, PartialEq)]
enum View {
    Core,
    Bus,
    Ciphertexts,
}

impl View {
    fn shows(self, event: Event) -> bool {
        match event {
            Event::CiphertextsWatched => false,
            Event::CiphertextRepeat => self == Self::Ciphertexts,
            Event::BusRead | Event::BusWrite => self != Self::Ciphertexts,
            _ => self == Self::Core,
        }
    }

    /// What must be equal. A repeat says which write of its block it was, so its time does not count.
    fn compared(self, record: Record) -> Record {
        if self == Self::Ciphertexts { Record { cycle: 0, ..record } } else { record }
    }
}

/// Compares all that two runs showed another program on the processor.
pub fn compare_observations(paths: [&Path; 2]) -> Result<Difference> {
    compare_files(paths, View::Core)
}

/// Compares only what a probe on the memory bus sees.
pub fn compare_buses(paths: [&Path; 2]) -> Result<Difference> {
    compare_files(paths, View::Bus)
}

/// Compares only which writes repeated a ciphertext in DRAM. It is an error if a run did not watch those.
pub fn compare_ciphertexts(paths: [&Path; 2]) -> Result<Difference> {
    compare_files(paths, View::Ciphertexts)
}

fn compare_files(paths: [&Path; 2], view: View) -> Result<Difference> {
    let failure = |(run, cause): (usize, io::Error)| Error::Observations {
        path: paths[run].display().to_string(),
        cause: cause.to_string(),
    };
    let open = |run: usize| File::open(paths[run]).map(BufReader::new).map_err(|cause| failure((run, cause)));
    compare([open(0)?, open(1)?], view).map_err(failure)
}

/// An error comes with the number of the run that it is about.
fn compare<R: BufRead>([left, right]: [R; 2], view: View) -> Result<Difference, (usize, io::Error)> {
    let mut readers = [Reader::new(left).map_err(|it| (0, it))?, Reader::new(right).map_err(|it| (1, it))?];
    let (mut sites, mut tally) = (Sites::default(), Tally::default());
    let (mut observations, mut is_watched, mut first) = ([0; 2], [false; 2], None);
    loop {
        let mut next = |run: usize| loop {
            match readers[run].next(&mut sites) {
                Ok(Some(record)) if !view.shows(record.event) => {
                    is_watched[run] |= record.event == Event::CiphertextsWatched
                }
                other => break other.map_err(|it| (run, it)),
            }
        };
        let records = [next(0)?, next(1)?];
        if records == [None, None] {
            break;
        }
        let [left, right] = records.map(|record| record.map(|it| view.compared(it)));
        let differ = left != right;
        if differ && first.is_none() {
            first = records.into_iter().flatten().min_by_key(|it| (it.cycle, it.event == Event::Commit));
        }
        for (run, record) in records.into_iter().enumerate().filter_map(|(run, it)| Some((run, it?))) {
            observations[run] += 1;
            if differ {
                tally.add(run, record);
            }
        }
    }
    if let Some(run) = is_watched.iter().position(|&it| !it && view == View::Ciphertexts) {
        return Err((run, io::Error::other("it has no ciphertexts; simulate with --watch-ciphertexts")));
    }
    tally.settle();
    if let Some(first) = first {
        tally.by_site.entry(first.site).or_insert_with(|| ([1, 0], [first.event.name()].into()));
    }
    let describe = |(site, (counts, events)): (usize, ([u64; 2], _))| DifferingSite {
        site: sites.all[site].clone(),
        count: counts[0].max(counts[1]),
        events,
    };
    let mut differing: Vec<_> = tally.by_site.into_iter().map(describe).collect();
    differing.sort_by(|a, b| (b.count, &a.site).cmp(&(a.count, &b.site)));
    let first = first.map(|it| Divergence {
        cycle: it.cycle,
        event: it.event.name(),
        site: sites.all[it.site].clone(),
    });
    Ok(Difference { observations, cycles: readers.map(|it| it.cycle), first, sites: differing })
}

#[derive(Default)]
struct Tally {
    /// How many more of each the first run has shown than the second.
    unmatched: FxHashMap<(usize, Event, u64), i64>,
    by_site: BTreeMap<usize, ([u64; 2], BTreeSet<&'static str>)>,
}

impl Tally {
    fn add(&mut self, run: usize, record: Record) {
        let key = (record.site, record.event, record.detail);
        let surplus = self.unmatched.entry(key).or_default();
        *surplus += if run == 0 { 1 } else { -1 };
        if *surplus == 0 {
            self.unmatched.remove(&key);
        } else if self.unmatched.len() > MOST_UNMATCHED {
            self.settle();
        }
    }

    fn settle(&mut self) {
        for ((site, event, _), surplus) in self.unmatched.drain() {
            let (counts, events) = self.by_site.entry(site).or_default();
            counts[usize::from(surplus < 0)] += surplus.unsigned_abs();
            events.insert(event.name());
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::super::{END, MAGIC, SITE, VERSION};
    use super::*;

    /// Two sites, then events given as kind, cycles passed, site and perhaps detail.
    fn file(events: &[&[u8]]) -> Vec<u8> {
        let sites: &[u8] = &[SITE, 16, 1, b'm', 1, b'f', SITE, 32, 1, b'm', 0];
        [MAGIC, &VERSION.to_le_bytes()[..], sites, &events.concat(), &[END]].concat()
    }

    fn blamed(left: &[u8], right: &[u8]) -> Vec<(u64, u64)> {
        let difference = compare([left, right], View::Core).unwrap();
        assert_eq!(difference.first.is_none(), difference.sites.is_empty());
        difference.sites.iter().map(|it| (it.site.offset, it.count)).collect()
    }

    const FILL: u8 = Event::L1dFill as u8;
    const COMMIT: u8 = Event::Commit as u8;

    #[test]
    fn a_site_is_blamed_for_its_own_events_and_not_for_a_shift_in_time() {
        let base = file(&[&[FILL, 1, 0, 7], &[COMMIT, 1, 1], &[COMMIT, 1, 1]]);
        assert_eq!(blamed(&base, &base), []);
        assert_eq!(blamed(&base, &file(&[&[FILL, 1, 0, 8], &[COMMIT, 9, 1], &[COMMIT, 1, 1]])), [(16, 1)]);
        assert_eq!(blamed(&base, &file(&[&[FILL, 1, 0, 7], &[COMMIT, 1, 1], &[COMMIT, 2, 1]])), [(32, 1)]);
        assert_eq!(blamed(&base, &file(&[&[FILL, 1, 0, 7]])), [(32, 2)]);
    }

    #[test]
    fn a_damaged_file_is_refused_or_compared_and_never_panics() {
        let good = file(&[&[FILL, 1, 0, 0x87, 1], &[COMMIT, 1, 1], &[COMMIT, 1, 0]]);
        for len in 0..good.len() {
            assert!(matches!(compare([&good[..], &good[..len]], View::Core), Err((1, _))));
        }
        let mut random = StdRng::seed_from_u64(1);
        for _ in 0..5000 {
            let mut bad = good.clone();
            bad[random.random_range(0..good.len())] = random.random();
            assert!(!matches!(compare([&good[..], &bad[..]], View::Core), Err((0, _))));
        }
    }
}
