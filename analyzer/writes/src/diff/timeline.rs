//! Gathers, for the sites most worth seeing, which block each run wrote when, and with what outcome.

use std::collections::BTreeMap;

use super::Comparison;
use super::cursor::visit_writes;
use super::places::{NamedSite, Places};
use super::tally::Writes;
use crate::Error;
use crate::file::{BlockWrite, Outcome, SiteId, Trace};

const MAX_TIMELINES: usize = 24;
/// Where nothing was found, a few masked sites show what that looks like.
const EXAMPLES: usize = 4;
const MAX_COLUMNS: usize = 1024;
const MAX_ROWS: usize = 16;

/// One site in one run. A new column starts when a block is written again.
#[derive(Clone, Debug, Default)]
pub struct Panel {
    /// By whether it holds masks and by block, each cell's column and outcome.
    pub rows: BTreeMap<(bool, u64), Vec<(usize, Outcome)>>,
    pub columns: usize,
    /// Whether writes were left out, for want of columns or rows.
    pub is_cut: bool,
    is_full: bool,
}

#[derive(Clone, Debug)]
pub struct Timeline {
    pub place: NamedSite,
    pub panels: [Panel; 2],
}

impl Timeline {
    /// For each row of one panel, the columns at which the other has no write or another outcome.
    pub fn differences(&self, side: usize) -> Vec<Vec<usize>> {
        let (own, other) = (&self.panels[side], &self.panels[1 - side]);
        // Where no block is common, the memory has moved, and rows go by their order.
        let has_moved = own.rows.keys().all(|key| !other.rows.contains_key(key));
        let rows = own.rows.iter().enumerate().map(|(position, (key, cells))| {
            let theirs = if has_moved { other.rows.values().nth(position) } else { other.rows.get(key) };
            let is_theirs = |cell: &(usize, Outcome)| {
                theirs.is_some_and(|row| {
                    row.binary_search_by_key(&cell.0, |it| it.0).is_ok_and(|at| row[at] == *cell)
                })
            };
            cells.iter().filter(|cell| !is_theirs(cell)).map(|cell| cell.0).collect()
        });
        rows.collect()
    }
}

impl Panel {
    fn add(&mut self, write: BlockWrite) {
        let key = (write.is_mask, write.block);
        if self.rows.len() == MAX_ROWS && !self.rows.contains_key(&key) {
            self.is_cut = true;
            return;
        }
        let row = self.rows.entry(key).or_default();
        if self.columns == 0 || row.last().is_some_and(|&(column, _)| column == self.columns - 1) {
            if self.columns == MAX_COLUMNS {
                (self.is_cut, self.is_full) = (true, true);
                return;
            }
            self.columns += 1;
        }
        row.push((self.columns - 1, write.outcome));
    }
}

fn choose(comparison: &Comparison, writes: &[Writes]) -> Vec<SiteId> {
    let mut sites: Vec<_> =
        comparison.findings_of_writes().map(|finding| finding.site).take(MAX_TIMELINES).collect();
    if sites.is_empty() {
        sites.extend((0..writes.len() as SiteId).filter(|&site| writes[site as usize].masked > 0));
        sites.sort_by_key(|&site| u64::MAX - writes[site as usize].masked);
        sites.truncate(EXAMPLES);
    }
    sites
}

/// The timelines are in the order of `Comparison::findings_of_writes`.
pub fn gather(
    traces: [&Trace; 2],
    places: &Places,
    comparison: &Comparison,
    writes: &[Writes],
) -> Result<Vec<Timeline>, Error> {
    let sites = choose(comparison, writes);
    let empty = |&site| Timeline { place: places.get(site).clone(), panels: Default::default() };
    let mut timelines: Vec<_> = sites.iter().map(empty).collect();
    let mut positions = vec![None; places.all.len()];
    sites.iter().enumerate().for_each(|(position, &site)| positions[site as usize] = Some(position));
    for (side, trace) in traces.into_iter().enumerate() {
        let (mut open, is_hardened) = (timelines.len(), trace.index.is_hardened());
        visit_writes(trace, places, side, |write| {
            let site = write.site as usize;
            // A masking template also writes the generator's state, which is of no interest.
            let is_scratch = is_hardened && writes[site].masked > writes[site].cleared && !write.is_masked;
            let panel = positions[site].map(|position| &mut timelines[position].panels[side]);
            if let Some(panel) = panel.filter(|panel| !panel.is_full && !is_scratch) {
                panel.add(write);
                open -= usize::from(panel.is_full);
            }
            open > 0
        })?;
    }
    Ok(timelines)
}
