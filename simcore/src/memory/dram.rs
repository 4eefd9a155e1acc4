//! DRAM: banks that each keep one row open, behind one bus of bounded bandwidth.

use super::LINE;
use crate::config::Config;
use crate::statistics::DramCounts;

#[derive(Clone, Copy, Default)]
struct Bank {
    open_row: Option<u64>,
    free_at: f64,
}

/// Times are in core cycles, with fractions, as a transfer need not take a whole number.
pub struct Dram {
    banks: Vec<Bank>,
    lines_per_row: u64,
    open_row_latency: f64,
    row_change: f64,
    transfer: f64,
    bus_free_at: f64,
    pub counts: DramCounts,
}

impl Dram {
    pub fn new(config: &Config) -> Self {
        let (dram, cycles_per_ns) = (&config.dram, config.gigahertz);
        Self {
            banks: vec![Bank::default(); dram.banks as usize],
            lines_per_row: u64::from(dram.row_kilobytes) * 1024 / LINE,
            open_row_latency: dram.open_row_latency_ns * cycles_per_ns,
            row_change: (dram.latency_ns - dram.open_row_latency_ns) * cycles_per_ns,
            transfer: LINE as f64 / dram.gigabytes_per_second * cycles_per_ns,
            bus_free_at: 0.0,
            counts: DramCounts::default(),
        }
    }

    /// Books a line's transfer after all earlier ones, and returns the cycle in which it ends.
    pub fn access(&mut self, cycle: u64, line: u64, is_write: bool) -> u64 {
        let row = line / self.lines_per_row;
        // Higher bits take part, so that arrays a power of two apart do not share a bank.
        let index = (row ^ row >> 5 ^ row >> 10 ^ row >> 15) as usize % self.banks.len();
        let bank = &mut self.banks[index];
        let is_open = bank.open_row.replace(row) == Some(row);
        let opened = bank.free_at.max(cycle as f64) + if is_open { 0.0 } else { self.row_change };
        bank.free_at = opened + self.transfer;
        self.bus_free_at = (opened + self.open_row_latency).max(self.bus_free_at + self.transfer);
        *(if is_write { &mut self.counts.writes } else { &mut self.counts.reads }) += 1;
        self.counts.row_hits += u64::from(is_open);
        self.bus_free_at.round() as u64
    }

    /// How many cycles the bus would delay an access to an open row that started now.
    pub fn backlog(&self, cycle: u64) -> u64 {
        (self.bus_free_at + self.transfer - self.open_row_latency - cycle as f64) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_banks_and_the_bus_each_bound_an_access() {
        let config = Config::load("golden-cove", &["dram.gigabytes_per_second=19.2"]).unwrap();
        let mut dram = Dram::new(&config);
        assert_eq!(dram.access(0, 0, false), 150);
        assert_eq!(dram.access(1000, 1, false), 1075);
        let last = (0..100).map(|line| dram.access(2000, line, false)).last();
        assert_eq!((last, dram.backlog(2000)), (Some(2075 + 99 * 10), 1000));
        // Rows 0 and 33 share a bank, so each waits for the other to be opened.
        assert_eq!([33, 0].map(|row| dram.access(9000, row * 128, false)), [9150, 9235]);
    }
}
