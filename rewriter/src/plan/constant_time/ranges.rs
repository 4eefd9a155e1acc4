//! Follows forms through all of a repair's steps, for the extents of tables, the bounds of loops, and constant divisors.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::rc::Rc;

use super::evaluation::{Evaluation, State};
use super::forms::{Capture, Form, Holder, Term, Value};
use super::steps::{Op, StepId, Steps};
use crate::facts::procedures::Program;

/// After so many visits of a loop's head, what still changes there is unbounded.
const PATIENCE: u32 = 3;
/// And after so many, nothing there is followed further.
const MOST_VISITS: u32 = 40;

pub struct Ranges {
    /// Before each step.
    pub states: Vec<State>,
    /// What each branch compared when it was first reached, before any loop around it had turned.
    pub first_compared: BTreeMap<StepId, Rc<[Value; 2]>>,
    is_swapped: bool,
}

/// Combines two states, value by value.
fn merged(ours: &State, theirs: &State, merge: impl Fn(&Value, &Value, Holder) -> Value) -> State {
    let register = |index: usize| match (&ours.registers[index], &theirs.registers[index]) {
        (a, b) if a == b => a.clone(),
        (a, b) => Rc::new(merge(a, b, Holder::Register(index as u8))),
    };
    let slot = |(&at, held): (&i64, &(usize, Value))| {
        let other = theirs.slots.get(&at).filter(|other| other.0 == held.0)?;
        Some((
            at,
            (held.0, if held == other { held.1.clone() } else { merge(&held.1, &other.1, Holder::Slot(at)) }),
        ))
    };
    let slots = if ours.slots == theirs.slots {
        ours.slots.clone()
    } else {
        Rc::new(ours.slots.iter().filter_map(slot).collect())
    };
    State { registers: std::array::from_fn(register), slots, compared: ours.compared.clone() }
}

impl Ranges {
    pub fn new(program: &Program, steps: &Steps, loops: &[RangeInclusive<StepId>], is_swapped: bool) -> Self {
        let mut ranges = Self {
            states: vec![State::default(); steps.all.len()],
            first_compared: BTreeMap::new(),
            is_swapped,
        };
        let (predecessors, heads) =
            (steps.predecessors(), BTreeSet::from_iter(loops.iter().map(|it| *it.start())));
        let joins: BTreeSet<_> = steps.all.iter().filter_map(|step| step.join).collect();
        let (mut after, mut visits) = (vec![None::<State>; steps.all.len()], vec![0; steps.all.len()]);
        let mut pending = BTreeSet::from([steps.first]);
        while let Some(id) = pending.pop_first() {
            let arrivals: Vec<_> =
                predecessors[id].iter().filter_map(|&from| Some((from, after[from].as_ref()?))).collect();
            let is_chosen = (joins.contains(&id) || steps.all[id].is_guarded)
                && !heads.contains(&id)
                && steps.all[id].op != Op::Latch;
            let mut state = if id == steps.first { State::default() } else { arrive(&arrivals, is_chosen) };
            visits[id] += 1;
            if heads.contains(&id) && visits[id] > 1 {
                state = merged(&ranges.states[id], &state, |old, new, _| match old.or(new) {
                    both if both == *old || (visits[id] <= PATIENCE && both.single().is_some()) => both,
                    both if both.number().is_some() && visits[id] < MOST_VISITS => {
                        old.or(&Form::wide().into()).number().map(|_| Form::wide()).into()
                    }
                    _ => Value::Unknown,
                });
            }
            ranges.first_compared.entry(id).or_insert_with(|| state.compared.clone());
            ranges.states[id] = state;
            let result = Some(ranges.at(program, steps, id).after());
            if after[id] != result && visits[id] < 4 * MOST_VISITS {
                after[id] = result;
                pending.extend(&steps.all[id].next);
            }
        }
        ranges
    }

    pub fn at<'a>(&'a self, program: &'a Program<'a>, steps: &'a Steps, id: StepId) -> Evaluation<'a> {
        let code = program.code(steps.spot_of(id).site.module);
        Evaluation { code, id, step: &steps.all[id], is_swapped: self.is_swapped, before: &self.states[id] }
    }
}

/// Where a secret has chosen the way, any of the pointers that arrive may be the one in use. Each is then noted down.
fn arrive(arrivals: &[(StepId, &State)], is_chosen: bool) -> State {
    let Some((&(_, first), others)) = arrivals.split_first() else { return State::default() };
    let mut state = others.iter().fold(first.clone(), |all, other| merged(&all, other.1, |a, b, _| a.or(b)));
    if !is_chosen || others.is_empty() {
        return state;
    }
    let chosen = |holder: Holder| {
        let values = arrivals.iter().map(|&(step, state)| {
            let value = match holder {
                Holder::Slot(at) => &state.slots[&at].1,
                Holder::Register(register) => &state.registers[usize::from(register)],
                Holder::Static(_) => &Value::Unknown,
            };
            let captured = Form::at(Term::Captured(Capture { step, is_after: true, holder }), 0);
            if value.forms().is_empty() { captured.into() } else { value.clone() }
        });
        values.reduce(|all, value| all.or(&value)).unwrap_or_default()
    };
    // What every way has left alone is still the same.
    for register in (0..16)
        .filter(|&it| arrivals.iter().any(|other| !Rc::ptr_eq(&other.1.registers[it], &first.registers[it])))
    {
        state.registers[register] = chosen(Holder::Register(register as u8)).into();
    }
    state
}
