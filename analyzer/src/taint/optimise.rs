//! Shortens a summary's operations, and works out its shortcut.

use super::bits::whole_bytes;
use super::registers::{ALWAYS_PUBLIC, BITS, Registers, Span, TEMPORARIES, Word};
use super::summary::{Flow, Op, Shortcut, Spread, Summary};

/// A set of register bytes or bits, as a mask for each word.
pub type ByteSet = Registers;

/// The words of a set that outlive an instruction, with their masks. `plane` is zero or `BITS`.
pub fn architectural(set: &ByteSet, plane: Word) -> Vec<(Word, u64)> {
    (plane..plane + ALWAYS_PUBLIC)
        .filter(|&word| set[word] != 0)
        .map(|word| (word, whole_bytes(set[word])))
        .collect()
}

pub fn optimise(summary: &mut Summary) {
    remove_dead_flows(summary);
    summary.shortcut = shortcut(summary);
    if summary.by_bits {
        let inputs = architectural(&inputs_and_outputs(summary).0, BITS);
        summary.trimmed = inputs.into_iter().map(|(word, _)| word - BITS).collect();
    }
}

/// What a run's effect on registers depends on, and what it may change, apart from any `Special`.
pub fn inputs_and_outputs(summary: &Summary) -> (ByteSet, ByteSet) {
    let mut written = ByteSet::default();
    for op in &summary.ops {
        if let Op::Flow(flow) = op {
            let changed =
                !flow.keep | flow.spread.apply(flow.take).rotate_left(flow.rotate.into()) & flow.put;
            written[flow.to] |= whole_bytes(changed);
            // Bits come to mean something wherever taint is gained.
            written[flow.to | BITS] |= if summary.by_bits { whole_bytes(changed) } else { 0 };
        }
    }
    // A byte that only gains taint is an input too.
    let mut read = written.clone();
    for op in summary.ops.iter().rev().filter(|op| !matches!(op, Op::Special(_))) {
        step_backwards(op, summary, &mut read);
    }
    // So is the taint that says whether bits mean anything.
    for word in (0..ALWAYS_PUBLIC).filter(|_| summary.by_bits) {
        read[word] |= whole_bytes(read[word + BITS]) | written[word + BITS] & !written[word];
    }
    (read, written)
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
        if matches!(op, Op::Refine(index) if live[summary.refinements[usize::from(index)].to] == 0) {
            continue;
        }
        step_backwards(&op, summary, &mut live);
        kept.push(op);
    }
    kept.reverse();
    summary.ops = kept;
}

/// Joins a flow into a temporary with the copy that is its only reader.
fn fuse(producer: Flow, copy: Flow, live: &ByteSet) -> Option<Flow> {
    let is_copy = copy.b == ALWAYS_PUBLIC && copy.spread == Spread::None && copy.rotate == 0;
    let is_only_reader = copy.a == producer.to && copy.a % BITS >= TEMPORARIES && live[copy.a] == 0;
    (is_copy && is_only_reader && producer.keep == 0).then_some(Flow {
        to: copy.to,
        put: producer.put & copy.take & copy.put,
        keep: copy.keep,
        ..producer
    })
}

fn make_architecture_live(live: &mut ByteSet) {
    (0..ALWAYS_PUBLIC).for_each(|word| (live[word], live[word + BITS]) = (!0, !0));
}

/// Turns the bytes that are read after `op` into those that are read from `op` on.
pub fn step_backwards(op: &Op, summary: &Summary, live: &mut ByteSet) {
    let accesses = &summary.accesses;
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
        Op::StoreUnion { from, .. } | Op::Branch { on: from, .. } | Op::Leak { on: from, .. } => {
            live[from] = !0
        }
        Op::Refine(index) => {
            let refinement = &summary.refinements[usize::from(index)];
            live[refinement.to] = 0;
            refinement.inputs().for_each(|word| live[word] |= refinement.bits_read());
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
    // Where all taint becomes public, no bit means anything.
    for op in summary.ops.iter().rev().filter(|op| !op.moves_bits()) {
        step_backwards(op, summary, &mut read);
        match *op {
            Op::Flow(flow) => overwritten[flow.to] |= !flow.keep,
            // A masked store can clear bits, so it too has work to do where memory is secret.
            Op::Load { access, .. }
            | Op::LoadUnion { access, .. }
            | Op::StoreUnion { access, is_certain: false, .. } => {
                shortcut.loads.push(summary.accesses[usize::from(access)]);
            }
            Op::Store { access, .. } | Op::StoreUnion { access, is_certain: true, .. } => {
                shortcut.stores.push(summary.accesses[usize::from(access)]);
            }
            Op::Branch { .. } | Op::Leak { .. } | Op::Refine(_) => {}
            Op::Special(_) => return None,
        }
    }
    shortcut.inputs = architectural(&read, 0);
    shortcut.outputs = architectural(&overwritten, 0);
    shortcut.stores.reverse();
    Some(shortcut)
}
