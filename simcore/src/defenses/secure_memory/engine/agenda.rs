//! Steps of work that wait for each other, and then take time.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use rustc_hash::FxHashMap;

/// The default stands for a step that ended long ago.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StepId(u64);

struct Unfinished<S> {
    step: S,
    awaited: usize,
    followers: Vec<StepId>,
}

pub struct Agenda<S> {
    unfinished: FxHashMap<StepId, Unfinished<S>>,
    ready: VecDeque<(StepId, S)>,
    ends: BinaryHeap<Reverse<(u64, StepId)>>,
    added: u64,
}

impl<S: Copy> Agenda<S> {
    pub fn new() -> Self {
        Self { unfinished: FxHashMap::default(), ready: VecDeque::new(), ends: BinaryHeap::new(), added: 0 }
    }

    pub fn add(&mut self, step: S, after: &[StepId]) -> StepId {
        self.added += 1;
        let (id, mut awaited) = (StepId(self.added), 0);
        for earlier in after {
            if let Some(earlier) = self.unfinished.get_mut(earlier) {
                earlier.followers.push(id);
                awaited += 1;
            }
        }
        self.unfinished.insert(id, Unfinished { step, awaited, followers: Vec::new() });
        if awaited == 0 {
            self.ready.push_back((id, step));
        }
        id
    }

    /// A step that can start by this cycle. Those after it wait until `end_at` has named its end.
    #[inline]
    pub fn next_ready(&mut self, cycle: u64) -> Option<(StepId, S)> {
        while let Some(&Reverse((end, id))) = self.ends.peek()
            && end <= cycle
        {
            self.ends.pop();
            self.end_now(id);
        }
        self.ready.pop_front()
    }

    pub fn end_at(&mut self, id: StepId, cycle: u64) {
        self.ends.push(Reverse((cycle, id)));
    }

    pub fn end_now(&mut self, id: StepId) {
        for id in self.unfinished.remove(&id).expect("a step ends once").followers {
            let follower = self.unfinished.get_mut(&id).expect("a step cannot end before those it follows");
            follower.awaited -= 1;
            if follower.awaited == 0 {
                self.ready.push_back((id, follower.step));
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.unfinished.is_empty()
    }
}
