//! Finds where two runs that have parted meet again.
//!
//! The first common instruction is not always the place. A run that leaves an inner loop early is soon back in it, one
//! turn of the outer loop ahead, and that loop's public test would then seem to part them. So each run stops at the
//! fork's post-dominator, and waits there for the other.

use rustc_hash::{FxHashMap, FxHashSet};

use super::align::as_step;
use super::cursor::Cursor;
use crate::Error;
use crate::file::{SiteId, Step};

/// How far each run is searched for the place where control flow joins again.
pub const LOOK_AHEAD_EVENTS: usize = 1 << 21;

/// The branches that have followed each one in a frame. `None` is the way out.
type Edges = FxHashMap<SiteId, FxHashSet<Option<SiteId>>>;

/// What is known of the paths from one fork.
#[derive(Default)]
struct Paths {
    edges: Edges,
    /// The first branch that all of them pass before they leave the fork's frame.
    barrier: Option<SiteId>,
}

#[derive(Default)]
pub struct Joins(FxHashMap<SiteId, Paths>);

/// Follows one run from a fork.
struct Walk {
    frame: u64,
    /// How far the stack pointer is above the fork's, unless it is below.
    height: Option<u64>,
    /// The most that this has been. What lies lower now belongs to another call.
    highest: u64,
}

impl Walk {
    fn new(fork: Step) -> Self {
        Self { frame: fork.stack_pointer, height: None, highest: 0 }
    }

    /// Returns the step's branch, if that is another of the fork's frame, and no call or return.
    fn pass(&mut self, step: Step) -> Option<SiteId> {
        let before = std::mem::replace(&mut self.height, step.stack_pointer.checked_sub(self.frame));
        self.highest = self.highest.max(self.height.unwrap_or(0));
        (before == Some(0) && self.height == Some(0)).then_some(step.from)
    }

    fn has_left(&self) -> bool {
        self.highest > 0
    }
}

impl Joins {
    /// How many events each run has before the join.
    pub fn find(&mut self, cursors: &mut [Cursor; 2], fork: [Step; 2]) -> Result<Option<[usize; 2]>, Error> {
        if let Some(paths) = self.0.get(&fork[0].from) {
            // One of these runs may take a path that the earlier ones did not.
            let join = first_meeting(cursors, fork, paths)?;
            if join.is_some() || paths.barrier.is_none() {
                return Ok(join);
            }
        }
        let paths = self.0.entry(fork[0].from).or_default();
        paths.barrier = post_dominator(cursors, fork, &mut paths.edges)?;
        first_meeting(cursors, fork, paths)
    }
}

/// In `edges`, with what both runs do until they leave the frame. `None` also if they do not leave it in sight.
fn post_dominator(
    cursors: &mut [Cursor; 2],
    fork: [Step; 2],
    edges: &mut Edges,
) -> Result<Option<SiteId>, Error> {
    let start = fork[0].from;
    let (mut passed, mut candidates) = (FxHashSet::from_iter([start]), Vec::new());
    for (cursor, fork) in cursors.iter_mut().zip(fork) {
        let (mut walk, mut last, mut distance) = (Walk::new(fork), start, 0);
        while let Some(event) = cursor.peek(distance)?.filter(|_| !walk.has_left()) {
            if let Some(branch) = as_step(Some(event)).and_then(|step| walk.pass(step)) {
                edges.entry(last).or_default().insert(Some(branch));
                candidates.extend(passed.insert(branch).then_some(branch));
                last = branch;
            }
            distance += 1;
            if distance == LOOK_AHEAD_EVENTS {
                return Ok(None);
            }
        }
        edges.entry(last).or_default().insert(None);
    }
    let bars_the_way = |candidate: &SiteId| {
        let (mut seen, mut pending) = (FxHashSet::from_iter([start, *candidate]), vec![start]);
        while let Some(branch) = pending.pop() {
            if edges[&branch].contains(&None) {
                return false;
            }
            pending.extend(edges[&branch].iter().flatten().filter(|&&next| seen.insert(next)));
        }
        true
    };
    Ok(candidates.into_iter().find(bars_the_way))
}

/// Where both runs first reach the same instruction, in the frame of the fork or one of its callers. A function that
/// both call is no join. Neither goes past the barrier, and a new path voids that.
fn first_meeting(
    cursors: &mut [Cursor; 2],
    fork: [Step; 2],
    &Paths { ref edges, barrier }: &Paths,
) -> Result<Option<[usize; 2]>, Error> {
    let (mut walks, mut waiting) = (fork.map(Walk::new), [None; 2]);
    let mut last = fork.map(|step| step.from);
    let mut seen = [FxHashMap::default(), FxHashMap::default()];
    for distance in 0..LOOK_AHEAD_EVENTS {
        let events = [cursors[0].peek(distance)?, cursors[1].peek(distance)?];
        if events == [None; 2] {
            break;
        }
        for side in 0..2 {
            let Some(step) = as_step(events[side]).filter(|_| waiting[side].is_none()) else { continue };
            let branch = walks[side].pass(step);
            let from = last[side];
            last[side] = branch.unwrap_or(from);
            if barrier.is_some() && branch.is_some() && !edges[&from].contains(&branch) {
                return Ok(None);
            } else if barrier.is_some() && branch == barrier {
                waiting[side] = Some(distance);
            } else if barrier.is_some() && walks[side].has_left() {
                return Ok(None);
            } else if let Some(height) = walks[side].height.filter(|&it| it == walks[side].highest) {
                if let Some(&other) = seen[1 - side].get(&(step.to, height)) {
                    return Ok(Some(if side == 0 { [distance, other] } else { [other, distance] }));
                }
                seen[side].entry((step.to, height)).or_insert(distance);
            }
        }
        if let [Some(first), Some(second)] = waiting {
            return Ok(Some([first, second]));
        }
    }
    Ok(None)
}
