//! Plans the repair of one procedure's secret branches, addresses and divisions. `docs/constant-time.md` has the method.

mod callees;
mod evaluation;
mod expansion;
mod forms;
mod knowledge;
mod obstacles;
pub mod operands;
mod order;
mod paths;
mod ranges;
mod regions;
mod steps;
mod tables;

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use iced_x86::Mnemonic;
use tacit_profile::Kind;

pub use callees::Callees;
pub use forms::{Capture, Holder, Term};
pub use knowledge::{Ending, Knowledge, Spot};
pub use obstacles::Refusal;
pub use paths::{Kept, Paths, goes_straight, sides};
use ranges::Ranges;
pub use steps::{Access, CARRIED, Condition, MXCSR, Op, Place, Step, StepId, Steps};
pub use tables::Table;

use crate::facts::Gpr;
use crate::facts::procedures::{RDX, Site};

/// The least bound of a loop whose count nothing proves.
const LEAST_TURNS: u64 = 64;
/// That of a loop which may turn out to need none, and the most that a guess from the code gives.
const TRIAL_TURNS: u64 = 1024;
const MOST_TURNS: u64 = 1 << 20;
/// The least number of turns for which all other loops under a secret branch may run together.
const LEAST_FUEL: u64 = 1 << 22;

/// A loop that a secret can leave. Every path turns so often, and then the wanted one must have left.
pub struct Bound {
    pub steps: RangeInclusive<StepId>,
    /// The first secret branch that leaves it.
    pub branch: StepId,
    pub turns: u64,
    /// It is not yet known whether a public test ends the loop before that.
    pub is_trial: bool,
    /// Whether it comes from the range of what the branch compares, and not from training.
    pub is_derived: bool,
}

pub struct Repair {
    pub steps: Steps,
    pub paths: Paths,
    /// Which steps have new code. From any other, the original goes on.
    pub is_copied: Vec<bool>,
    /// The steps to which the original code is sent.
    pub entrances: Vec<StepId>,
    pub tables: BTreeMap<StepId, Vec<Table>>,
    pub captures: BTreeSet<Capture>,
    /// For the divisions of a single word by a constant.
    pub divisors: BTreeMap<StepId, u32>,
    pub bounds: Vec<Bound>,
    /// An unwanted path may be in a loop that never ends. After so many turns in all, it is given up.
    pub fuel: u64,
    pub refusals: Vec<(Kind, Spot, Refusal)>,
}

impl Repair {
    pub fn new(callees: &Callees, knowledge: &Knowledge, entry: Site) -> Self {
        let program = callees.program;
        let mut steps = expansion::expand(callees, knowledge, program.procedure(entry));
        let loops = order::arrange(&mut steps);
        let ranges = [false, true].map(|is_swapped| {
            let (steps, loops) = (&steps, &loops);
            LazyCell::new(move || Ranges::new(program, steps, loops, is_swapped))
        });
        let (mut tables, mut divisors, mut refusals) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
        for (id, step) in steps.all.iter().enumerate() {
            let spot = steps.spot_of(id);
            if let Some(instruction) =
                step.instruction().filter(|_| step.access.is_some_and(|it| it.is_secret))
            {
                let false_starts = knowledge.false_starts.get(&spot).copied().unwrap_or(0);
                let found = ranges.get(false_starts as usize).and_then(|ranges| {
                    let evaluation = ranges.at(program, &steps, id);
                    tables::of(
                        evaluation.code,
                        &steps,
                        id,
                        &evaluation.address(instruction),
                        knowledge.overruns_of(spot),
                    )
                });
                match found {
                    Some(found) => _ = tables.insert(id, found),
                    None => refusals.push((Kind::Address, spot, Refusal::NoTable)),
                }
            } else if matches!(step.op, Op::Divide { .. }) && knowledge.overruns_of(spot) == 0 {
                divisors.extend(constant_divisor(&steps, &ranges[0], id).map(|divisor| (id, divisor)));
            }
        }
        for context in &steps.contexts {
            refusals.extend(context.regions.refusals.iter().map(|(node, refusal)| {
                let spot =
                    Spot { site: context.procedure.site_of(*node), call: context.caller.map(|it| it.site) };
                (Kind::Branch, spot, refusal.clone())
            }));
        }
        let runs = |id: StepId| {
            let site = steps.spot_of(id).site;
            program.code(site.module).runs_of(site.address)
        };
        let bounds = loops.iter().filter_map(|it| bound(&steps, it, &ranges[0], knowledge, &runs)).collect();
        let turns: u64 =
            loops.iter().map(|it| *it.start()).filter(|&head| steps.all[head].is_guarded).map(runs).sum();
        drop(ranges);

        let captured = tables.values().flatten().flat_map(|table: &Table| &table.terms);
        let captures = captured
            .filter_map(|term| if let Term::Captured(capture) = term.0 { Some(capture) } else { None })
            .collect();
        let mut repair = Self {
            paths: Paths::new(&steps),
            is_copied: Vec::new(),
            entrances: Vec::new(),
            fuel: turns.saturating_mul(16).next_power_of_two().clamp(LEAST_FUEL, 1 << 30),
            steps,
            tables,
            captures,
            divisors,
            bounds,
            refusals,
        };
        repair.choose_extent(knowledge);
        repair
    }

    /// That of its procedure.
    pub fn entry(&self) -> Site {
        self.steps.contexts[0].procedure.entry
    }

    /// Whether a step is the end of a loop that has nothing to count or note, and so needs no code.
    pub fn is_idle_latch(&self, id: StepId) -> bool {
        self.steps.all[id].op == Op::Latch
            && self.is_copied[id]
            && self.paths.waiting[id].is_empty()
            && !self.paths.kept.contains_key(&id)
            && self.captures.iter().all(|capture| capture.step != id)
    }

    /// Copies what must change and all that lies between, and finds where the original code comes to that.
    fn choose_extent(&mut self, knowledge: &Knowledge) {
        let (steps, predecessors) = (&self.steps, self.steps.predecessors());
        let is_needed = |id: StepId| {
            let step = &steps.all[id];
            let is_hopeless = step.access.is_some_and(|it| it.is_secret)
                && !self.tables.contains_key(&id)
                && matches!(step.op, Op::Run(_));
            let is_part = step.context != 0 || !step.is_first_of_node && step.op != Op::Latch;
            !step.leaves() && ((step.needs_repair && !is_hopeless) || is_part)
        };
        let mut needed: Vec<_> =
            (0..steps.all.len()).filter(|&id| is_needed(id) || !self.paths.waiting[id].is_empty()).collect();
        needed
            .extend(self.captures.iter().map(|capture| capture.step).chain(self.paths.kept.keys().copied()));
        let reach = |edges: &dyn Fn(StepId) -> Vec<StepId>| {
            let (mut reached, mut pending) = (vec![false; steps.all.len()], needed.clone());
            while let Some(id) = pending.pop() {
                if !std::mem::replace(&mut reached[id], true) {
                    pending.extend(edges(id));
                }
            }
            reached
        };
        let after = reach(&|id| steps.all[id].onward().to_vec());
        let before =
            reach(&|id| predecessors[id].iter().copied().filter(|&from| !steps.all[from].leaves()).collect());
        self.is_copied = after.iter().zip(before).map(|(&after, before)| after && before).collect();

        // The original runs from the entry, and from wherever the repair ends. A step is seen in either, or in both.
        let is_forced = |id: StepId| knowledge.entrances.contains(&steps.spot_of(id).site);
        let is_site = |id: StepId| {
            steps.all[id].context == 0 && steps.all[id].is_first_of_node && !steps.all[id].leaves()
        };
        let needed: BTreeSet<_> = needed.into_iter().filter(|&id| is_site(id)).collect();
        let forced = needed.iter().copied().filter(|&id| is_forced(id));
        let mut pending: Vec<_> = forced.chain([steps.first]).map(|id| (id, false)).collect();
        let (mut seen, mut entrances) = (BTreeSet::new(), BTreeSet::new());
        while let Some((id, was_inside)) = pending.pop() {
            let step = &steps.all[id];
            let is_parted = !step.is_first_of_node || step.context != 0;
            let enters = !was_inside
                && needed.contains(&id)
                && (step.needs_repair || is_forced(id) || self.captures.iter().any(|it| it.step == id));
            entrances.extend(enters.then_some(id));
            let is_inside = (was_inside || enters)
                && (self.is_copied[id] || is_parted && !step.leaves() && step.op != Op::Latch);
            if seen.insert((id, is_inside)) && !(is_inside && step.escapes()) {
                pending.extend(step.next.iter().map(|&next| (next, is_inside && !step.leaves())));
            }
        }
        self.entrances = entrances.into_iter().collect();
    }
}

/// The divisor, if it is a constant and the dividend has only been extended into rdx.
fn constant_divisor(steps: &Steps, ranges: &Ranges, id: StepId) -> Option<u32> {
    const NEARBY: usize = 8;
    let (Op::Divide { bytes: 2.., is_signed }, state) = (&steps.all[id].op, &ranges.states[id]) else {
        return None;
    };
    let divisor =
        state.registers[evaluation::CARRIED].constant().filter(|it| (2..=i32::MAX.into()).contains(it))?;
    let is_single = if *is_signed {
        let writes = |step: &&Step| {
            step.effects.writes.intersects(Gpr::RAX) || step.effects.writes.intersects(Gpr(RDX as u8))
        };
        let last = steps.all[id.saturating_sub(NEARBY)..id].iter().rfind(writes)?;
        matches!(last.instruction()?.mnemonic(), Mnemonic::Cwd | Mnemonic::Cdq | Mnemonic::Cqo)
    } else {
        state.registers[RDX].constant() == Some(0)
    };
    is_single.then_some(divisor as u32)
}

fn bound(
    steps: &Steps,
    turning: &RangeInclusive<StepId>,
    ranges: &LazyCell<Ranges, impl FnOnce() -> Ranges>,
    knowledge: &Knowledge,
    runs: &impl Fn(StepId) -> u64,
) -> Option<Bound> {
    let leaves = |&id: &StepId| steps.all[id].join.is_some_and(|join| !turning.contains(&join));
    let branch = turning.clone().find(leaves)?;
    let spot = steps.spot_of(branch);
    let has_public_exit = turning.clone().map(|id| &steps.all[id]).any(|step| {
        step.join.is_none()
            && step.onward().iter().any(|next| !turning.contains(next) && !steps.all[*next].escapes())
    });
    let ending = if has_public_exit { knowledge.endings.get(&spot).copied() } else { Some(Ending::Bound) };
    if ending == Some(Ending::Public) {
        return None;
    }
    // The distance between the two sides of a comparison, when the loop starts.
    let distance = |id: StepId| {
        let compared = match steps.all[id].op {
            Op::Branch(Condition::RcxIsZero) => {
                [(*ranges.states[id].registers[1]).clone(), Default::default()]
            }
            _ => (**ranges.first_compared.get(&id)?).clone(),
        };
        let forms = || compared.iter().flat_map(|value| value.forms());
        let is_bounded = forms().all(|form| !form.is_wide()) && forms().any(|form| !form.is_fixed());
        let ends = || {
            forms()
                .flat_map(|form| [form.least, form.most])
                .chain((compared[1].forms().is_empty() || compared[0].forms().is_empty()).then_some(0))
        };
        Some((ends().max()? - ends().min()?) as u64 + 2)
            .filter(|&turns| is_bounded && turns <= TRIAL_TURNS + 2)
    };
    let derived = turning
        .clone()
        .filter(leaves)
        .map(distance)
        .collect::<Option<Vec<_>>>()
        .and_then(|all| all.into_iter().max());
    let entries =
        (0..*turning.start()).filter(|&id| steps.all[id].next.iter().any(|next| turning.contains(next)));
    let trained = (4 * runs(*turning.start()) / entries.map(runs).sum::<u64>().max(1)).next_power_of_two();
    let first = match ending {
        None => trained.max(TRIAL_TURNS),
        Some(_) => derived.unwrap_or(trained.max(LEAST_TURNS)),
    };
    let overruns = knowledge.overruns_of(spot);
    let turns = first.saturating_mul((tables::GROWTH as u64).saturating_pow(overruns)).min(MOST_TURNS);
    Some(Bound {
        steps: turning.clone(),
        branch,
        turns,
        is_trial: ending.is_none(),
        is_derived: derived.is_some() && overruns == 0,
    })
}
