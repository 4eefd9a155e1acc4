//! What is known of memory, wherever in the program it is read.

use std::ops::Range;
use std::rc::Rc;

use iced_x86::Register;
use rustc_hash::{FxHashMap, FxHashSet};

use super::pointees::{Object, Pointee, Pointees};
use super::uses::lengths_and_pointers;
use crate::facts::procedures::{ARGUMENTS, Callee, Node, NodeId, Procedure, Program, RDI, is_marker};

/// The displacement in the NOP of `tacit_declassify`.
const DECLASSIFY: u64 = u32::from_le_bytes(*b"TACP") as u64;
/// The stack protector's value, from the thread pointer.
const CANARY: u64 = 0x28;

/// Parts of objects. Each says whether it was written as a slot, which `State` follows more exactly.
#[derive(Default)]
pub struct Parts(FxHashMap<Object, FxHashSet<(Range<i64>, bool)>>);

impl Parts {
    pub fn add(&mut self, pointees: &[Pointee], size: u32, is_slot: bool) -> bool {
        let mut add = |pointee: &Pointee| {
            self.0.entry(pointee.object.clone()).or_default().insert((pointee.extent(size), is_slot))
        };
        pointees.iter().filter(|pointee| add(pointee)).count() > 0
    }

    pub fn overlap(
        &self,
        pointees: &[Pointee],
        size: u32,
        counts: impl Fn(&Pointee, &Range<i64>, bool) -> bool,
    ) -> bool {
        pointees.iter().any(|pointee| {
            let (extent, mut parts) =
                (pointee.extent(size), self.0.get(&pointee.object).into_iter().flatten());
            parts.any(|(part, is_slot)| {
                part.start < extent.end && extent.start < part.end && counts(pointee, part, *is_slot)
            })
        })
    }
}

/// What training and the markers of `tacit.h` say about memory.
#[derive(Default)]
pub struct Survey<'a> {
    pub declassified: Parts,
    pub lengths_and_pointers: FxHashSet<&'a Pointee>,
    /// What training saw loaded as public.
    seen: FxHashSet<&'a [Pointee]>,
    /// What has held a secret, or is written where training did not look.
    doubtful: FxHashSet<&'a Object>,
    secret: FxHashSet<&'a [Pointee]>,
}

impl<'a> Survey<'a> {
    pub fn new(program: &Program, procedures: &[Rc<Procedure>], pointees: &'a Pointees) -> Self {
        let mut survey =
            Self { lengths_and_pointers: lengths_and_pointers(procedures, pointees), ..Self::default() };
        for procedure in procedures {
            let (values, trained) = (&procedure.values, program.code(procedure.entry.module).trained);
            for (id, node) in procedure.nodes.iter().enumerate() {
                let argument =
                    |register: usize| pointees.of(procedure, values.before[id].registers[register]);
                let mut doubtful = Vec::new();
                if declassifies(node) {
                    survey.declassified.add(argument(RDI), 0, false);
                } else if is_marker(&node.instruction) || matches!(node.callee(), Some(Callee::Bulk { .. })) {
                    doubtful.push(argument(RDI));
                } else if node.callee().is_some_and(|callee| !pointees.follows(callee)) {
                    doubtful.extend(ARGUMENTS.map(argument));
                }
                match values.loads[id].filter(|_| node.ran).map(|load| pointees.of(procedure, load.address)) {
                    Some(loaded) if node.is_in(&trained.secret_loads) => {
                        survey.secret.insert(loaded);
                        doubtful.push(loaded);
                    }
                    loaded => survey.seen.extend(loaded),
                }
                let store = values.stores[id].filter(|_| !node.ran || node.is_in(&trained.secret_stores));
                doubtful.extend(store.map(|store| pointees.of(procedure, store.address)));
                survey.doubtful.extend(doubtful.into_iter().flatten().map(|pointee| &pointee.object));
            }
        }
        survey
    }

    /// Whether a load that training never ran can be taken to read nothing secret.
    pub fn is_public(&self, procedure: &Procedure, id: NodeId, loaded: &[Pointee]) -> bool {
        let is_plain = |pointee: &Pointee| {
            matches!(pointee.object, Object::Static(_)) && !self.doubtful.contains(&pointee.object)
        };
        let was_seen = self.seen.contains(loaded) && !self.secret.contains(loaded);
        (!loaded.is_empty() && (was_seen || loaded.iter().all(is_plain)))
            || procedure.nodes[id]
                .load
                .is_some_and(|it| it.segment() == Register::FS && it.displacement() == CANARY)
    }
}

pub fn declassifies(node: &Node) -> bool {
    is_marker(&node.instruction) && node.instruction.memory_displacement64() == DECLASSIFY
}
