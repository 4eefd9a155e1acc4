//! Repairs one module, as far as is known: plan, lower, link.

use std::collections::{BTreeMap, BTreeSet};

use tacit_elf::Editor;
use tacit_profile::Kind;

use crate::error::ModuleFailure;
use crate::facts::procedures::Site;
use crate::link::detours;
use crate::lower::constant_time::{Call, Origin, Settings, lower};
use crate::plan::constant_time::{Callees, Knowledge, Refusal, Repair, Spot};
use crate::plan::{Claims, Detours};

/// A repair holds the stack of its deepest call all the time.
const MOST_STACK_BYTES: i64 = 1 << 20;

#[derive(Default)]
pub struct Rewritten {
    /// `None` if nothing could be repaired.
    pub bytes: Option<Vec<u8>>,
    pub repairs: Vec<Repair>,
    /// By the address at which each starts.
    pub pieces: BTreeMap<u64, Origin>,
    pub calls: Vec<Call<u64>>,
    pub refusals: Vec<(Kind, Spot, Refusal)>,
    pub claims: Claims,
}

/// One repair for each procedure that has something to repair, and the leaks whose repair is given up.
fn plan(
    callees: &Callees,
    knowledge: &Knowledge,
    module: usize,
) -> (Vec<Repair>, Vec<(Kind, Spot, Refusal)>) {
    let (program, code) = (callees.program, callees.program.code(module));
    let leaking = knowledge.leaks.iter().filter(|leak| leak.1.call.is_none()).map(|leak| leak.1.site);
    let sites: BTreeSet<_> =
        leaking.chain(knowledge.calls.iter().copied()).filter(|site| site.module == module).collect();
    let (mut repairs, mut covered, mut tried) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
    let mut refusals = Vec::new();
    for site in sites {
        if code.graph.function_at(site.address).is_none() {
            continue;
        }
        // What no entry leads to, as in an exception handler, starts a procedure itself.
        for entry in program.entries_around(site).into_iter().chain([site]) {
            let has_site = || program.procedure(entry).node_at(site.address).is_some();
            if knowledge.too_costly.contains(&entry) && has_site() {
                refusals.extend(Kind::ALL.map(|kind| (kind, Spot::anywhere(site), Refusal::TooCostly)));
                break;
            } else if !covered.contains(&site.address) && has_site() && tried.insert(entry) {
                let repair = Repair::new(callees, knowledge, entry);
                let own = (0..repair.steps.all.len())
                    .filter(|&id| repair.steps.all[id].context == 0 && repair.steps.all[id].is_first_of_node);
                covered.extend(own.flat_map(|id| repair.steps.node_of(id).addresses.iter().copied()));
                repairs.push(repair);
            }
        }
    }
    (repairs, refusals)
}

/// `name` gives the function at an address.
pub fn rewrite(
    callees: &Callees,
    knowledge: &Knowledge,
    module: usize,
    is_alone: bool,
    name: impl Fn(Site) -> Option<String>,
) -> Result<Rewritten, ModuleFailure> {
    let (code, no_claims) = (callees.program.code(module), Claims::default());
    let ((repairs, mut refusals), mut detours) =
        (plan(callees, knowledge, module), Detours::new(code, &no_claims));
    let (mut gates, mut entered) = (BTreeMap::new(), Vec::new());
    for (number, repair) in repairs.iter().enumerate() {
        let steps = &repair.steps;
        let is_too_deep = steps.all.iter().any(|step| step.height.abs() > MOST_STACK_BYTES);
        refusals.extend(repair.refusals.iter().cloned());
        for &id in &repair.entrances {
            for &address in &steps.node_of(id).addresses {
                if !is_too_deep && detours.add(address) {
                    gates.entry(address).or_insert((number, id));
                    continue;
                }
                let refusal = if is_too_deep { Refusal::TooLarge } else { Refusal::NoRoom };
                refusals.extend(
                    Kind::ALL.map(|kind| (kind, Spot::anywhere(Site { module, address }), refusal.clone())),
                );
            }
        }
        let copied = (0..steps.all.len()).filter(|&id| repair.is_copied[id]);
        let reached = copied.flat_map(|id| steps.all[id].onward().iter().copied().chain([id]));
        entered.extend(
            reached
                .map(|id| steps.spot_of(id).site)
                .filter(|site| site.module == module)
                .map(|site| site.address),
        );
    }
    if gates.is_empty() {
        return Ok(Rewritten { refusals, ..Rewritten::default() });
    }

    let mut editor = Editor::new(code.image.data)?;
    let settings =
        Settings { module, stand_in_module: callees.stand_in_module, data: editor.next_address(), is_alone };
    let new = lower(callees.program, &repairs, &gates, &detours, &settings);
    if !new.imports.is_empty() {
        (settings.data..)
            .step_by(8)
            .zip(&new.imports)
            .for_each(|(slot, &symbol)| editor.bind_import(slot, symbol));
        editor.add_data(&vec![0; 8 * new.imports.len()]);
    }
    let start = detours::add_code(&mut editor, &new.asm, &detours, &new.diverted)?;
    let address_of = |label| start + new.asm.offset_of(label) as u64;
    let pieces: BTreeMap<_, _> =
        new.pieces.iter().map(|&(label, origin)| (address_of(label), origin)).collect();
    let placed = |it: &Call<_>| Call {
        repair: it.repair,
        routine: address_of(it.routine),
        returns_to: address_of(it.returns_to),
    };
    let calls = new.calls.iter().map(placed).collect();
    let owner = |origin: &Origin| if let Origin::Step { repair, .. } = origin { Some(*repair) } else { None };
    let mut starts: Vec<_> = pieces.iter().map(|(&address, origin)| (address, owner(origin))).collect();
    starts.dedup_by_key(|start| start.1);
    let ends = starts.iter().skip(1).map(|next| next.0).chain([start + new.asm.len() as u64]);
    for (&(address, owner), end) in starts.iter().zip(ends) {
        let entry = owner.map(|repair| repairs[repair].entry());
        let stem = entry
            .map_or("tacit".into(), |entry| name(entry).unwrap_or_else(|| format!("{:#x}", entry.address)));
        editor.name_function(format!("{stem}.constant_time"), address, end - address);
    }
    Ok(Rewritten {
        bytes: Some(editor.finish()?),
        claims: detours.claims(entered),
        repairs,
        pieces,
        calls,
        refusals,
    })
}
