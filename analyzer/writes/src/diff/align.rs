//! Walks two runs of a thread side by side: pairs their writes, and finds where their control flow
//! parts and joins again.

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;

use super::cursor::Cursor;
use super::join::Joins;
use super::places::Places;
use super::tally::{Pairs, Writes};
use crate::Error;
use crate::file::{BlockWrite, Event, SiteId, Step};

/// How many writes between two steps are matched at a time.
const BATCH_WRITES: usize = 1 << 12;

/// A branch at which the runs went different ways.
pub struct Fork {
    pub count: u64,
    /// Of the first time: how many other branches parted before, and where each run went, if anywhere.
    pub order: usize,
    pub targets: [Option<SiteId>; 2],
    pub always_joined: bool,
}

pub struct Alignment<'a> {
    places: &'a Places,
    /// Whether equal writes have equal addresses. After a fork, the heaps may have drifted apart.
    compares_addresses: bool,
    /// By site, over both runs.
    pub writes: Vec<Writes>,
    pub pairs: Vec<Pairs>,
    pub forks: BTreeMap<SiteId, Fork>,
    /// Writes, of either run, that lay on a path which the other did not take.
    pub uncompared: u64,
    joins: Joins,
}

pub fn as_step(event: Option<Event>) -> Option<Step> {
    if let Some(Event::Step(step)) = event { Some(step) } else { None }
}

impl<'a> Alignment<'a> {
    pub fn new(places: &'a Places, has_equal_layouts: bool) -> Self {
        Self {
            places,
            compares_addresses: has_equal_layouts,
            writes: vec![Writes::default(); places.all.len()],
            pairs: vec![Pairs::default(); places.all.len()],
            forks: BTreeMap::new(),
            uncompared: 0,
            joins: Joins::default(),
        }
    }

    pub fn compare_threads(&mut self, mut cursors: [Cursor; 2]) -> Result<(), Error> {
        let mut batches = [Vec::new(), Vec::new()];
        loop {
            let mut next = [None; 2];
            for ((cursor, batch), next) in cursors.iter_mut().zip(&mut batches).zip(&mut next) {
                batch.clear();
                *next = cursor.peek(0)?;
                while let Some(Event::Write(write)) = next.filter(|_| batch.len() < BATCH_WRITES) {
                    self.writes[write.site as usize].add(write);
                    batch.push(write);
                    cursor.take()?;
                    *next = cursor.peek(0)?;
                }
            }
            self.pair(&batches);
            if next.iter().any(|event| matches!(event, Some(Event::Write(_)))) {
                continue;
            }
            match next.map(as_step) {
                [None, None] => return Ok(()),
                [Some(first), Some(second)] if first.to == second.to => {
                    cursors.iter_mut().try_for_each(|cursor| cursor.take().map(drop))?;
                }
                steps => self.part(&mut cursors, steps)?,
            }
        }
    }

    fn pair(&mut self, [first, second]: &[Vec<BlockWrite>; 2]) {
        let compares_addresses = self.compares_addresses;
        let key = |write: &BlockWrite| {
            (write.site, write.is_mask, if compares_addresses { write.block } else { 0 })
        };
        if first.iter().map(key).eq(second.iter().map(key)) {
            return first.iter().zip(second).for_each(|(&a, &b)| self.pairs[a.site as usize].add([a, b]));
        }
        let mut waiting = FxHashMap::<_, VecDeque<BlockWrite>>::default();
        second.iter().for_each(|write| waiting.entry(key(write)).or_default().push_back(*write));
        // By site, how many writes of each run have no match.
        let mut unmatched = FxHashMap::<SiteId, [u64; 2]>::default();
        for &write in first {
            match waiting.get_mut(&key(&write)).and_then(VecDeque::pop_front) {
                Some(other) => self.pairs[write.site as usize].add([write, other]),
                None => unmatched.entry(write.site).or_default()[0] += 1,
            }
        }
        waiting.values().flatten().for_each(|write| unmatched.entry(write.site).or_default()[1] += 1);
        // The runtime skips masks that happen to be zero.
        for (site, [first, second]) in unmatched.into_iter().filter(|it| !self.places.get(it.0).in_runtime) {
            (0..first.max(second)).for_each(|_| self.pairs[site as usize].add_unmatched());
        }
    }

    /// Notes a fork, and moves both runs to where they join, or else to their ends.
    fn part(&mut self, cursors: &mut [Cursor; 2], steps: [Option<Step>; 2]) -> Result<(), Error> {
        let join = match steps {
            [Some(first), Some(second)] => self.joins.find(cursors, [first, second])?,
            _ => None,
        };
        if let Some(step) = steps[0].or(steps[1]) {
            let (order, targets) = (self.forks.len(), steps.map(|step| step.map(|step| step.to)));
            let fork =
                self.forks.entry(step.from).or_insert(Fork { count: 0, order, targets, always_joined: true });
            fork.count += 1;
            fork.always_joined &= join.is_some();
        }
        self.compares_addresses = false;
        for (cursor, events) in cursors.iter_mut().zip(join.unwrap_or([usize::MAX; 2])) {
            self.skip(cursor, events)?;
        }
        Ok(())
    }

    pub fn skip(&mut self, cursor: &mut Cursor, events: usize) -> Result<(), Error> {
        for _ in 0..events {
            match cursor.take()? {
                Some(Event::Write(write)) => {
                    self.writes[write.site as usize].add(write);
                    self.uncompared += 1;
                }
                Some(Event::Step(_)) => {}
                None => break,
            }
        }
        Ok(())
    }
}
