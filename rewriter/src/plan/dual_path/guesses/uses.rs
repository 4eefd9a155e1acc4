//! Learns about values from how the code uses them.

use std::rc::Rc;

use rustc_hash::{FxHashMap, FxHashSet};
use tacit_profile::Module as Trained;

use super::pointees::{Pointee, Pointees};
use crate::facts::procedures::{Procedure, Step, Value, ValueId, inputs, members};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Use {
    Bound,
    Base,
}

/// The exact pointees whose contents serve as a loop's bound or as the base of an address.
///
/// A binary does not say where an array ends. Without this, a store to a big number's digits would
/// make the length that follows them secret, and with it every loop over the number.
pub fn lengths_and_pointers<'a>(
    procedures: &[Rc<Procedure>],
    pointees: &'a Pointees,
) -> FxHashSet<&'a Pointee> {
    let (mut pending, mut callers) = (Vec::new(), FxHashMap::<_, Vec<_>>::default());
    for procedure in procedures {
        let values = &procedure.values;
        for (id, node) in procedure.nodes.iter().enumerate() {
            if let Some(callee) = node.callee().and_then(|callee| callee.site()) {
                callers.entry(callee).or_default().push((procedure, id));
            }
            let accesses = values.loads[id].iter().chain(&values.stores[id]);
            pending.extend(accesses.map(|access| (procedure, access.address, Use::Base)));
            let flags = members(inputs(node)).filter(|_| node.step == Step::Branch);
            let tests = flags.map(|flag| values.before[id].registers[flag]).filter(|&test| {
                matches!(&values.all[test as usize], Value::Calculated { inputs, .. } if inputs.iter().any(|&it| counts(procedure, it)))
            });
            pending.extend(tests.map(|test| (procedure, test, Use::Bound)));
        }
    }
    let (mut seen, mut found) = (FxHashSet::default(), FxHashSet::default());
    while let Some((procedure, value, usage)) = pending.pop() {
        if !seen.insert((procedure.entry, value, usage)) {
            continue;
        }
        let sources = match procedure.values.all[value as usize] {
            Value::Load { address, .. } => {
                found.extend(pointees.of(procedure, address).iter().filter(|pointee| !pointee.is_spread));
                continue;
            }
            Value::Entry(register) => {
                let calls = callers.get(&procedure.entry).into_iter().flatten();
                pending.extend(
                    calls.map(|&(caller, id)| (caller, caller.values.before[id].registers[register], usage)),
                );
                continue;
            }
            Value::Indexed { base, index, .. } if usage == Use::Bound => vec![base, index],
            Value::Offset(base, _) | Value::Indexed { base, .. } => vec![base],
            Value::Calculated { ref inputs, .. } if usage == Use::Bound => inputs.clone(),
            Value::Merged(..) => procedure.merged_in(value).collect(),
            _ => continue,
        };
        pending.extend(sources.into_iter().map(|source| (procedure, source, usage)));
    }
    found
}

/// The values that went into a branch or an address which training saw to be public.
pub fn shown_public(procedure: &Procedure, trained: &Trained) -> FxHashSet<ValueId> {
    let (values, mut pending, mut found) = (&procedure.values, Vec::new(), FxHashSet::default());
    for (id, node) in procedure.nodes.iter().enumerate().filter(|(_, node)| node.ran) {
        if node.step == Step::Branch && !node.is_in(&trained.secret_branches) {
            pending.extend(members(inputs(node)).map(|flag| values.before[id].registers[flag]));
        } else if !node.is_in(&trained.secret_addresses) {
            pending.extend(values.loads[id].iter().chain(&values.stores[id]).map(|access| access.address));
        }
    }
    while let Some(value) = pending.pop() {
        match values.all[value as usize] {
            _ if !found.insert(value) => {}
            Value::Offset(base, _) => pending.push(base),
            Value::Indexed { base, index, .. } => pending.extend([base, index]),
            Value::Calculated { ref inputs, .. } => pending.extend(inputs),
            _ => pending.extend(procedure.merged_in(value)),
        }
    }
    found
}

/// Whether a value goes up or down by a fixed step in each turn of a loop.
fn counts(procedure: &Procedure, value: ValueId) -> bool {
    let counter = procedure.values.split(value).0;
    procedure.merged_in(counter).any(|next| next != counter && procedure.values.split(next).0 == counter)
}
