//! Compresses one branch's outcomes as they happen: into runs, then into k-mers.
//!
//! Memory follows the compressed size, as runs wait only until a chunk of them is full.

mod kmers;
mod layout;
mod period;
#[cfg(test)]
mod tests;

use tacit_hints::branch_trace::{Place, Trace};

use kmers::Kmers;

/// Longer traces would cost more to fetch than waiting for the branch does.
const MOST_EMBEDDED_ELEMENTS: usize = 1 << 16;

/// An element of the paper's vanilla trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Run {
    pub target: Place,
    pub len: u64,
}

#[derive(Default)]
pub struct Compressor {
    current: Option<Run>,
    kmers: Kmers,
}

impl Compressor {
    #[inline]
    pub fn push(&mut self, target: Place) {
        match &mut self.current {
            Some(run) if run.target == target => run.len += 1,
            current => {
                current.replace(Run { target, len: 1 }).into_iter().for_each(|run| self.kmers.push(run))
            }
        }
    }

    /// `None` if the outcomes were too irregular to keep.
    pub fn finish(mut self) -> Option<Outcomes> {
        self.kmers.push(self.current?);
        self.kmers.finish().map(Outcomes)
    }
}

/// Everything that a branch did in one run of the program.
pub struct Outcomes(Kmers);

impl Outcomes {
    pub fn runs(&self) -> impl Iterator<Item = Run> {
        self.0.runs()
    }

    /// The size of the vanilla trace.
    pub fn run_count(&self) -> u64 {
        self.0.run_count()
    }

    /// The shortest trace that gives these outcomes when it is repeated. So calling a primitive
    /// three times or five makes the same trace.
    pub fn trace(&self) -> Option<Trace> {
        trace_of(period::root(&self.0))
    }
}

pub fn trace_of(runs: impl IntoIterator<Item = Run>) -> Option<Trace> {
    let mut kmers = Kmers::default();
    runs.into_iter().for_each(|run| kmers.push(run));
    Some(layout::lay_out(&kmers.finish()?)).filter(|trace| trace.size() <= MOST_EMBEDDED_ELEMENTS)
}
