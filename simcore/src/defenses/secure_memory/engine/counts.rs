//! What the engine counts.

use crate::pipeline::Figure;

/// The verification latencies, in cycles, up to which lines are counted.
const LATENCY_BOUNDS: [u64; 12] = [40, 80, 100, 150, 200, 300, 400, 600, 800, 1200, 2000, 3000];

#[derive(Default)]
pub struct Counts {
    pub line_reads: u64,
    pub line_writes: u64,
    pub counter_reads: u64,
    pub mac_reads: u64,
    pub tree_reads: u64,
    pub metadata_writes: u64,
    pub metadata_hits: u64,
    pub page_reencryptions: u64,
    pub unverified_supplies: u64,
    pub poisoned_reads_held: u64,
    pub poisoned_writes_held: u64,
    pub shortest_verification: Option<u64>,
    verifications: u64,
    verification_cycles: u64,
    verified_within: [u64; LATENCY_BOUNDS.len()],
}

impl Counts {
    pub fn count_verification(&mut self, cycles: u64) {
        self.verifications += 1;
        self.verification_cycles += cycles;
        self.shortest_verification = Some(self.shortest_verification.map_or(cycles, |it| it.min(cycles)));
        for (count, bound) in self.verified_within.iter_mut().zip(LATENCY_BOUNDS) {
            *count += u64::from(cycles <= bound);
        }
    }

    pub fn figures(&self) -> Vec<Figure> {
        let named = [
            ("line_reads", self.line_reads),
            ("line_writes", self.line_writes),
            ("counter_reads", self.counter_reads),
            ("mac_reads", self.mac_reads),
            ("tree_reads", self.tree_reads),
            ("metadata_writes", self.metadata_writes),
            ("metadata_hits", self.metadata_hits),
            ("page_reencryptions", self.page_reencryptions),
            ("unverified_supplies", self.unverified_supplies),
            ("poisoned_reads_held", self.poisoned_reads_held),
            ("poisoned_writes_held", self.poisoned_writes_held),
            ("verifications", self.verifications),
            ("verification_cycles", self.verification_cycles),
        ];
        // Padded, so that the names sort by their bounds.
        let bounds = LATENCY_BOUNDS.map(|bound| format!("verified_within_{bound:04}"));
        let named = named.into_iter().map(|(name, count)| (name.to_owned(), count));
        named.chain(bounds.into_iter().zip(self.verified_within)).collect()
    }
}
