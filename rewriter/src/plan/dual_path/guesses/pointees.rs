//! Guesses which variables and allocations each pointer may lead to.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;

use iced_x86::Mnemonic;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::facts::addresses_taken;
use crate::facts::procedures::{
    ARGUMENTS, Callee, Code, NodeId, Procedure, Program, RAX, RDI, REGISTERS, RSP, Site, Slot, Value,
    ValueId, members,
};

const ALLOCATORS: [&str; 7] =
    ["malloc", "calloc", "realloc", "free", "memalign", "aligned_alloc", "posix_memalign"];
/// A function that can return more objects than this is taken for an allocator too.
const MOST_RETURNED: usize = 3;
const MOST_PLACES: usize = 32;
/// How many pointers of unknown origin are told apart in a chain, such as a list.
const MOST_LINKS: usize = 3;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Object {
    Static(Site),
    /// A variable in a procedure's frame, by its start.
    Local(Site, Slot),
    Thread,
    /// What a call in a procedure returned, or what an unknown caller passed in a register.
    Returned(Site, NodeId),
    Passed(Site, usize),
    /// What a pointer leads to that no analysed code stored, and the length of the chain so far.
    Behind(Rc<Object>, i64, usize),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pointee {
    pub object: Object,
    pub offset: i64,
    /// It is somewhere in an array.
    pub is_spread: bool,
}

impl Pointee {
    fn start_of(object: Object) -> Self {
        Self { object, offset: 0, is_spread: false }
    }

    fn is_variable(&self) -> bool {
        matches!(self.object, Object::Static(_) | Object::Local(..))
    }

    fn spread(&self) -> Self {
        Self { is_spread: true, ..self.clone() }
    }

    /// The bytes of its object that an access may cover. Size zero stands for any.
    pub fn extent(&self, size: u32) -> Range<i64> {
        let is_exact = !self.is_spread && size > 0;
        self.offset..if is_exact { self.offset.saturating_add(size.into()) } else { i64::MAX }
    }
}

/// Adds to a set that holds one pointee for each object. Returns whether it changed.
fn add(set: &mut Vec<Pointee>, pointees: impl IntoIterator<Item = Pointee>) -> bool {
    let mut changed = false;
    for pointee in pointees {
        match set.iter().position(|known| known.object == pointee.object) {
            Some(index) if set[index].is_spread || set[index] == pointee => continue,
            Some(index) => {
                set[index] = Pointee { offset: pointee.offset.min(set[index].offset), ..pointee.spread() }
            }
            None if set.len() == MOST_PLACES => continue,
            None => set.push(pointee),
        }
        changed = true;
    }
    changed
}

/// The result of arithmetic on these. Beside the address of a variable, the rest are taken for numbers.
fn moved<'a>(inputs: impl Iterator<Item = &'a Pointee>) -> Vec<Pointee> {
    let (variables, others): (Vec<_>, Vec<_>) = inputs.map(Pointee::spread).partition(Pointee::is_variable);
    if variables.is_empty() { others } else { variables }
}

#[derive(Default)]
pub struct Pointees {
    /// For each procedure, the pointees of each value.
    sets: FxHashMap<Site, Vec<Vec<Pointee>>>,
    /// The pointers in each object, by their offset, which is `None` in an array.
    contents: FxHashMap<Object, BTreeMap<Option<i64>, Vec<Pointee>>>,
    arguments: FxHashMap<(Site, usize), Vec<Pointee>>,
    /// Where variables start in each module, and in each frame.
    statics: FxHashMap<usize, BTreeSet<u64>>,
    locals: FxHashMap<Site, BTreeSet<Slot>>,
    /// Their insides would tie every allocation to every other.
    allocators: FxHashSet<Site>,
    /// Set once all that is known has spread: a pointer that still leads nowhere gets an object.
    invents: bool,
}

impl Pointees {
    pub fn find(program: &Program, procedures: &[Rc<Procedure>]) -> Self {
        let mut pointees = Self::default();
        pointees.statics.extend(program.modules().map(|(module, code)| (module, static_starts(code))));
        for (module, code) in program.modules() {
            let exported = code.linkage.symbols.iter().copied().filter(|it| it.is_defined);
            let named = exported
                .chain(code.image.static_symbols())
                .filter(|it| ALLOCATORS.iter().any(|name| name.as_bytes() == it.name));
            pointees.allocators.extend(named.map(|symbol| Site { module, address: symbol.address }));
        }
        for procedure in procedures {
            pointees.sets.insert(procedure.entry, vec![Vec::new(); procedure.values.all.len()]);
            pointees.locals.insert(procedure.entry, local_starts(procedure));
        }
        for invents in [false, true] {
            pointees.invents = invents;
            while procedures.iter().filter(|procedure| pointees.update(program, procedure)).count() > 0 {}
        }
        // A pointer that can lead to so much is a general one, which says nothing about the heap.
        let full = pointees.sets.values_mut().flatten().filter(|set| set.len() == MOST_PLACES);
        full.for_each(|set| set.retain(Pointee::is_variable));
        pointees
    }

    pub fn of(&self, procedure: &Procedure, value: ValueId) -> &[Pointee] {
        self.sets.get(&procedure.entry).map_or(&[], |sets| &sets[value as usize])
    }

    /// Whether data is followed into a callee and back.
    pub fn follows(&self, callee: &Callee) -> bool {
        callee.site().is_some_and(|site| self.is_followed(&site))
    }

    /// The functions that data is followed into from a node, whether or not its call names them.
    pub fn followed_callees(&self, program: &Program, procedure: &Procedure, id: NodeId) -> Vec<Site> {
        let node = &procedure.nodes[id];
        let Some(callee) = node.callee() else { return Vec::new() };
        let further = program.further_callees(procedure.entry.module, &node.instruction, callee);
        callee.site().iter().chain(further).copied().filter(|site| self.is_followed(site)).collect()
    }

    fn is_followed(&self, entry: &Site) -> bool {
        self.sets.contains_key(entry) && !self.allocators.contains(entry)
    }

    /// Whether a register holds the address of a variable before a node.
    pub fn holds_address(&self, procedure: &Procedure, id: NodeId, register: usize) -> bool {
        let pointees = self.of(procedure, procedure.values.before[id].registers[register]);
        pointees.iter().any(Pointee::is_variable)
    }

    /// A slot as a part of the nearest variable that starts at or below it.
    pub fn of_slot(&self, procedure: &Procedure, slot: Slot) -> Pointee {
        let below = self.locals.get(&procedure.entry).and_then(|starts| starts.range(..=slot).next_back());
        let start = below.filter(|start| start.0 == slot.0).copied().unwrap_or(slot);
        Pointee {
            offset: slot.1.wrapping_sub(start.1),
            ..Pointee::start_of(Object::Local(procedure.entry, start))
        }
    }

    fn of_static(&self, module: usize, address: u64) -> Pointee {
        let start = self.statics[&module].range(..=address).next_back().copied().unwrap_or(address);
        Pointee {
            offset: (address - start) as i64,
            ..Pointee::start_of(Object::Static(Site { module, address: start }))
        }
    }

    fn update(&mut self, program: &Program, procedure: &Procedure) -> bool {
        let (values, mut changed) = (&procedure.values, false);
        for id in 0..values.all.len() {
            let pointees = self.evaluate(program, procedure, id as ValueId);
            changed |= self.sets.get_mut(&procedure.entry).is_some_and(|sets| add(&mut sets[id], pointees));
        }
        let sets = &self.sets[&procedure.entry];
        for (id, node) in procedure.nodes.iter().enumerate() {
            if let Some(store) = values.stores[id].filter(|store| store.size == 8) {
                for pointee in &sets[store.address as usize] {
                    let fields = self.contents.entry(pointee.object.clone()).or_default();
                    let field = fields.entry((!pointee.is_spread).then_some(pointee.offset)).or_default();
                    changed |= add(field, sets[store.value as usize].iter().cloned());
                }
            }
            // Every copy goes through the same few functions, which would tie all buffers together.
            if matches!(node.callee(), Some(Callee::Bulk { .. })) {
                continue;
            }
            for callee in self.followed_callees(program, procedure, id) {
                for register in ARGUMENTS {
                    let passed = sets[values.before[id].registers[register] as usize].iter().cloned();
                    changed |= add(self.arguments.entry((callee, register)).or_default(), passed);
                }
            }
        }
        changed
    }

    fn evaluate(&self, program: &Program, procedure: &Procedure, id: ValueId) -> Vec<Pointee> {
        let (values, entry) = (&procedure.values, procedure.entry);
        let of = |value: ValueId| self.of(procedure, value).iter();
        let or_invented = |pointees: Vec<Pointee>, object| {
            if pointees.is_empty() && self.invents { vec![Pointee::start_of(object)] } else { pointees }
        };
        if let Some(slot) = values.slot(id) {
            return vec![self.of_slot(procedure, slot)];
        }
        match values.all[id as usize] {
            Value::Entry(register) if ARGUMENTS.contains(&register) => {
                match self.arguments.get(&(entry, register)) {
                    Some(passed) => passed.clone(),
                    None => or_invented(Vec::new(), Object::Passed(entry, register)),
                }
            }
            Value::Static(address) => vec![self.of_static(entry.module, address)],
            Value::ThreadPointer => vec![Pointee::start_of(Object::Thread)],
            Value::Offset(base, distance) => of(base)
                .map(|pointee| Pointee { offset: pointee.offset.wrapping_add(distance), ..pointee.clone() })
                .collect(),
            Value::Indexed { base, index, scale } => moved(of(base).chain(of(index).filter(|_| scale == 1))),
            Value::Load { address, size: 8 } => {
                of(address).flat_map(|pointee| self.loaded(program, pointee)).collect()
            }
            Value::Calculated { mnemonic, ref inputs, output } if output < 16 || output == REGISTERS => {
                let all = inputs.iter().flat_map(|&input| of(input));
                match mnemonic {
                    Mnemonic::Add | Mnemonic::Sub | Mnemonic::And => moved(all),
                    Mnemonic::Xchg => all.cloned().collect(),
                    _ if (Mnemonic::Cmova..=Mnemonic::Cmovs).contains(&mnemonic) => all.cloned().collect(),
                    _ => Vec::new(),
                }
            }
            Value::Result(call, RAX) => {
                let fresh = Object::Returned(entry, call);
                let callee = procedure.nodes[call].callee();
                if let Some(Callee::Bulk { .. }) = callee {
                    return of(values.before[call].registers[RDI]).cloned().collect();
                }
                let Some(callee) = callee.filter(|callee| self.follows(callee)).and_then(Callee::site) else {
                    return vec![Pointee::start_of(fresh)];
                };
                let callee = program.procedure(callee);
                let returned = callee
                    .exit
                    .map_or(&[][..], |exit| self.of(&callee, callee.values.before[exit].registers[RAX]));
                if returned.len() > MOST_RETURNED {
                    return vec![Pointee::start_of(fresh)];
                }
                // What a wrapper of `malloc` returns is new at each of its calls.
                let rename = |pointee: &Pointee| match pointee.object {
                    Object::Returned(owner, _) if owner == callee.entry => {
                        Pointee { object: fresh.clone(), ..*pointee }
                    }
                    _ => pointee.clone(),
                };
                returned.iter().map(rename).collect()
            }
            Value::Merged(..) => procedure.merged_in(id).flat_map(of).cloned().collect(),
            _ => Vec::new(),
        }
    }

    /// Where a pointer that is loaded from `pointee` may lead.
    fn loaded(&self, program: &Program, pointee: &Pointee) -> Vec<Pointee> {
        let mut found = Vec::new();
        if let Some(fields) = self.contents.get(&pointee.object) {
            let extent = pointee.extent(1);
            let matching = fields.range(Some(extent.start)..Some(extent.end)).map(|field| field.1);
            matching
                .chain(fields.get(&None))
                .for_each(|pointers| _ = add(&mut found, pointers.iter().cloned()));
        }
        if let Object::Static(Site { module, address }) = pointee.object {
            let image = &program.code(module).image;
            let initial = image.word(address.wrapping_add_signed(pointee.offset));
            let pointer = initial.filter(|word| image.writable_pages().contains(word));
            found.extend(pointer.map(|pointer| self.of_static(module, pointer)));
        }
        if found.is_empty() && self.invents {
            let links = if let Object::Behind(.., links) = pointee.object { links } else { 0 };
            let offset = if pointee.is_spread { 0 } else { pointee.offset };
            found.extend((links < MOST_LINKS).then(|| {
                Pointee::start_of(Object::Behind(Rc::new(pointee.object.clone()), offset, links + 1))
            }));
        }
        found
    }
}

/// Symbols say where variables start. Between them, so does every address that the code uses.
fn static_starts(code: &Code) -> BTreeSet<u64> {
    let symbols = code.linkage.symbols.iter().copied().chain(code.image.static_symbols());
    let sizes: BTreeMap<_, _> =
        symbols.filter(|it| it.is_defined && it.len > 0).map(|it| (it.address, it.len)).collect();
    let is_named = |address: &u64| {
        sizes.range(..=address).next_back().is_some_and(|(start, len)| address - start < *len)
    };
    let taken =
        code.graph.instructions.iter().filter_map(|instruction| addresses_taken(instruction, &code.image));
    let bounds = sizes.iter().flat_map(|(&start, &len)| [start, start.saturating_add(len)]);
    taken.filter(|address| !is_named(address)).chain(bounds).collect()
}

/// A variable starts at each slot whose address is put in a register, or is indexed.
fn local_starts(procedure: &Procedure) -> BTreeSet<Slot> {
    let values = &procedure.values;
    let held = procedure.nodes.iter().zip(&values.after).flat_map(|(node, state)| {
        let written = members(node.effects.writes).filter(|&register| register != RSP);
        written.map(|register| state.registers[register])
    });
    let indexed = values.all.iter().filter_map(|value| match *value {
        Value::Indexed { base, .. } => Some(base),
        _ => None,
    });
    held.chain(indexed).filter_map(|address| values.slot(address)).collect()
}
