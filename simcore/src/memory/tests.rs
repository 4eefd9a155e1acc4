//! The hierarchy on its own, without a pipeline or a program.

use super::{Hierarchy, Level, Lookup, PlainController, Purpose, Request, Side};
use crate::config::{Config, DEFAULT_CORE};
use crate::observe::Observer;

struct Driver {
    config: Config,
    memory: Hierarchy,
    observer: Observer,
    cycle: u64,
}

fn load(line: u64) -> Request {
    Request { line, purpose: Purpose::Load, tag: Default::default(), cause: Default::default() }
}

impl Driver {
    fn new() -> Self {
        let config = Config::load(DEFAULT_CORE, &["prefetch.stream_lines=0"]).unwrap();
        let memory = Hierarchy::new(&config, Box::<PlainController>::default());
        Self { config, memory, observer: Observer::default(), cycle: 0 }
    }

    fn cycles_until(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) -> u64 {
        let start = self.cycle;
        while !is_done(self) {
            self.cycle += 1;
            self.memory.tick(self.cycle, &mut self.observer);
            assert!(self.cycle - start < 100_000, "the request was never answered");
        }
        self.cycle - start
    }

    /// The cycles beyond those of a hit in the L1D.
    fn read(&mut self, line: u64) -> u64 {
        match self.memory.caches.read(load(line), None, &mut self.observer) {
            Lookup::Hit(_) => 0,
            _ => self.cycles_until(|driver| driver.memory.caches.arrival(line).is_some()),
        }
    }
}

#[test]
fn a_line_comes_from_the_nearest_level_that_holds_it() {
    let mut driver = Driver::new();
    let (l1d, l2, l3) = (driver.config.l1d.clone(), driver.config.l2.latency, driver.config.l3.latency);
    assert!(driver.read(0) > l3.into());
    assert_eq!(driver.read(0), 0);
    let sets = u64::from(l1d.kilobytes * 16 / l1d.ways);
    (1..=u64::from(l1d.ways)).for_each(|way| assert_ne!(driver.read(way * sets), 0));
    assert_eq!(driver.read(0), u64::from(l2 - l1d.latency));

    let counts = driver.memory.take_counts();
    assert_eq!(
        (counts.caches["l1d"].misses, counts.dram.reads),
        (u64::from(l1d.ways) + 2, u64::from(l1d.ways) + 1)
    );
    assert_eq!(driver.memory.take_counts().dram.reads, 0);
}

#[test]
fn a_flush_writes_a_line_back_only_if_it_is_dirty() {
    let mut driver = Driver::new();
    driver.read(1);
    driver.cycles_until(|driver| driver.memory.caches.write(load(2), &mut driver.observer));
    for line in [1, 2] {
        driver.memory.caches.flush(load(line), &mut driver.observer);
        assert!(driver.memory.caches.tag_mut(Level::L2, line).is_none());
    }
    assert_eq!(driver.memory.take_counts().dram.writes, 1);
}

#[test]
fn a_page_is_walked_once() {
    let mut driver = Driver::new();
    let mut translate =
        |line| driver.cycles_until(|driver| driver.memory.tlbs.translate(Side::Data, &load(line)).is_some());
    assert!(translate(0) > 0 && translate(1) == 0);
    assert_eq!(driver.memory.take_counts().tlb.walks, 1);
}
