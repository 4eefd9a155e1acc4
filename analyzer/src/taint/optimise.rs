//! Shortens a summary's operations, and works out its shortcut.

use super::registers::{ALWAYS_PUBLIC, Registers, Span, TEMPORARIES, Word};
use super::summary::{Access, Flow, Op, Shortcut, Spread, Summary};

/// A set of register bytes, as a mask for each word.
pub type ByteSet = Registers;

/// The words of a set that outlive an instruction, with their masks.
pub fn architectural(set: &ByteSet) -> Vec<(Word, u64)> {
    (0..ALWAYS_PUBLIC).map(|word| (word, set[word])).filter(|it| it.1 != 0).collect()
}

pub fn optimise(summary: &mut Summary) {
    remove_dead_flows(summary);
    summary.shortcut = shortcut(summary);
}

/// Most flags are overwritten unread, and most results can go straight to their register.
fn remove_dead_flows(summary: &mut Summary) {
    let mut live = ByteSet::default();
    make_architecture_live(&mut live);
    let mut kept = Vec::with_capacity(summary.ops.len());
    while let Some(mut op) = summary.ops.pop() {
        if let Op::Flow(flow) = &mut op {
            if live[flow.to] & (flow.put | !flow.keep) == 0 {
                continue;
            }
            if let Some(&Op::Flow(producer)) = summary.ops.last()
                && let Some(fused) = fuse(producer, *flow, &live)
            {
                summary.ops.pop();
                *flow = fused;
            }
        }
        step_backwards(&op, &summary.accesses, &mut live);
        kept.push(op);
    }
    kept.reverse();
    summary.ops = kept;
}

/// Joins a flow into a temporary with the copy that is its only reader.
fn fuse(producer: Flow, copy: Flow, live: &ByteSet) -> Option<Flow> {
    let is_copy = copy.b == ALWAYS_PUBLIC && copy.spread == Spread::None && copy.rotate == 0;
    let is_only_reader = copy.a == producer.to && copy.a >= TEMPORARIES && live[copy.a] == 0;
    (is_copy && is_only_reader && producer.keep == 0).then_some(Flow {
        to: copy.to,
        put: producer.put & copy.take & copy.put,
        keep: copy.keep,
        ..producer
    })
}

fn make_architecture_live(live: &mut ByteSet) {
    (0..ALWAYS_PUBLIC).for_each(|word| live[word] = !0);
}

/// Turns the bytes that are read after `op` into those that are read from `op` on.
pub fn step_backwards(op: &Op, accesses: &[Access], live: &mut ByteSet) {
    let words_of =
        |first: Word, access: u16| Span::at(first, accesses[usize::from(access)].bytes.into()).words();
    match *op {
        Op::Flow(flow) => {
            live[flow.to] &= flow.keep;
            live[flow.a] |= flow.take;
            live[flow.b] |= flow.take;
        }
        Op::Load { to, access } => words_of(to, access).for_each(|(word, _)| live[word] = 0),
        Op::LoadUnion { to, .. } => live[to] = 0,
        Op::Store { from, access } => words_of(from, access).for_each(|(word, mask)| live[word] |= mask),
        Op::StoreUnion { from, .. } | Op::Branch { on: from, .. } | Op::Latency { on: from, .. } => {
            live[from] = !0
        }
        Op::Special(_) => make_architecture_live(live),
    }
    if let Some(access) = op.access() {
        accesses[usize::from(access)].depends_on.into_iter().for_each(|word| live[word] = !0);
    }
}

fn shortcut(summary: &Summary) -> Option<Shortcut> {
    let (mut read, mut overwritten) = (ByteSet::default(), ByteSet::default());
    let mut shortcut = Shortcut::default();
    for op in summary.ops.iter().rev() {
        step_backwards(op, &summary.accesses, &mut read);
        match *op {
            Op::Flow(flow) => overwritten[flow.to] |= !flow.keep,
            Op::Load { access, .. } | Op::LoadUnion { access, .. } => {
                shortcut.loads.push(summary.accesses[usize::from(access)]);
            }
            Op::Store { access, .. } | Op::StoreUnion { access, is_certain: true, .. } => {
                shortcut.stores.push(summary.accesses[usize::from(access)]);
            }
            Op::StoreUnion { .. } | Op::Branch { .. } | Op::Latency { .. } => {}
            Op::Special(_) => return None,
        }
    }
    shortcut.inputs = architectural(&read);
    shortcut.outputs = architectural(&overwritten);
    shortcut.stores.reverse();
    Some(shortcut)
}
