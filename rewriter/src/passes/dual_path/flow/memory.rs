//! What is known of memory, wherever in the program it is read.

use std::ops::Range;
use std::rc::Rc;

use iced_x86::Register;
use rustc_hash::{FxHashMap, FxHashSet};

use super::places::{Object, Place, Places};
use super::uses::lengths_and_pointers;
use super::{ARGUMENTS, RDI};
use crate::passes::dual_path::procedure::{Node, NodeId, Procedure, is_marker};
use crate::passes::dual_path::program::{Callee, Program};

/// The displacement in the NOP of `tacit_declassify`.
const DECLASSIFY: u64 = u32::from_le_bytes(*b"TACP") as u64;
/// The stack protector's value, from the thread pointer.
const CANARY: u64 = 0x28;

/// Parts of objects. Each says whether it was written as a slot, which `State` follows more exactly.
#[derive(Default)]
pub struct Parts(FxHashMap<Object, FxHashSet<(Range<i64>, bool)>>);

impl Parts {
    pub fn add(&mut self, places: &[Place], size: u32, is_slot: bool) -> bool {
        let mut add = |place: &Place| {
            self.0.entry(place.object.clone()).or_default().insert((place.extent(size), is_slot))
        };
        places.iter().filter(|place| add(place)).count() > 0
    }

    pub fn overlap(
        &self,
        places: &[Place],
        size: u32,
        counts: impl Fn(&Place, &Range<i64>, bool) -> bool,
    ) -> bool {
        places.iter().any(|place| {
            let (extent, mut parts) = (place.extent(size), self.0.get(&place.object).into_iter().flatten());
            parts.any(|(part, is_slot)| {
                part.start < extent.end && extent.start < part.end && counts(place, part, *is_slot)
            })
        })
    }
}

/// What training and the markers of `tacit.h` say about memory.
#[derive(Default)]
pub struct Survey<'a> {
    pub declassified: Parts,
    pub lengths_and_pointers: FxHashSet<&'a Place>,
    /// What training saw loaded as public.
    seen: FxHashSet<&'a [Place]>,
    /// What has held a secret, or is written where training did not look.
    doubtful: FxHashSet<&'a Object>,
    secret: FxHashSet<&'a [Place]>,
}

impl<'a> Survey<'a> {
    pub fn new(program: &Program, procedures: &[Rc<Procedure>], places: &'a Places) -> Self {
        let mut survey =
            Self { lengths_and_pointers: lengths_and_pointers(procedures, places), ..Self::default() };
        for procedure in procedures {
            let (values, trained) = (&procedure.values, program.code(procedure.entry.module).trained);
            for (id, node) in procedure.nodes.iter().enumerate() {
                let argument = |register: usize| places.of(procedure, values.before[id].registers[register]);
                let mut doubtful = Vec::new();
                if declassifies(node) {
                    survey.declassified.add(argument(RDI), 0, false);
                } else if is_marker(&node.instruction) || matches!(node.callee(), Some(Callee::Bulk { .. })) {
                    doubtful.push(argument(RDI));
                } else if node.callee().is_some_and(|callee| !places.follows(callee)) {
                    doubtful.extend(ARGUMENTS.map(argument));
                }
                match values.loads[id].filter(|_| node.ran).map(|load| places.of(procedure, load.address)) {
                    Some(loaded) if node.is_in(&trained.secret_loads) => {
                        survey.secret.insert(loaded);
                        doubtful.push(loaded);
                    }
                    loaded => survey.seen.extend(loaded),
                }
                let store = values.stores[id].filter(|_| !node.ran || node.is_in(&trained.secret_stores));
                doubtful.extend(store.map(|store| places.of(procedure, store.address)));
                survey.doubtful.extend(doubtful.into_iter().flatten().map(|place| &place.object));
            }
        }
        survey
    }

    /// Whether a load that training never ran can be taken to read nothing secret.
    pub fn is_public(&self, procedure: &Procedure, id: NodeId, loaded: &[Place]) -> bool {
        let is_plain = |place: &Place| {
            matches!(place.object, Object::Static(_)) && !self.doubtful.contains(&place.object)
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
