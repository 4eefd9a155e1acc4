//! Lists a program's crypto ranges, branch hints and trace pages.

use serde_json::{Value, json};
use tacit_branch_trace::Census;
use tacit_hints::Record;
use tacit_hints::branch_trace::{BranchTraces, Hint, Place, Trace};

use super::Section;

struct Listing<'a> {
    record: &'a BranchTraces,
    trace_offsets: Vec<u64>,
}

pub fn list(record: &BranchTraces, with_elements: bool) -> Section {
    let listing = Listing { record, trace_offsets: record.trace_offsets() };
    let census = Census::of(record);
    let mut lines = census.lines();
    lines.push(format!("Modes: {}.", record.modes.join(", ")));
    let (mut ranges, mut branches) = (Vec::new(), Vec::new());
    for module in &record.modules {
        let mut hinted = module.branches.iter().peekable();
        for region in &module.crypto {
            let (start, end, function) = (region.addresses.start, region.addresses.end, &region.function);
            ranges.push(json!({"module": module.name, "start": start, "end": end, "function": function}));
            let name = function.as_deref().unwrap_or_default();
            lines.push(format!("crypto range {}+{start:#x}..{end:#x} {name}", module.name).trim_end().into());
            while let Some(branch) = hinted.next_if(|branch| branch.offset < end) {
                let (text, mut hint) = listing.hint(&branch.hint);
                lines.push(format!("  {:#x}  {text}", branch.offset));
                (hint["module"], hint["offset"]) = (json!(module.name), json!(branch.offset));
                hint["function"] = json!(function);
                branches.push(hint);
            }
        }
    }
    let mut traces = Vec::new();
    for (trace, offset) in record.traces.iter().zip(&listing.trace_offsets) {
        let mut entry = json!({"offset": offset, "short": trace.is_short(), "size": trace.size()});
        if with_elements {
            lines.push(format!("trace at {offset:#x}"));
            lines.extend(listing.elements(trace));
            let steps = trace
                .patterns
                .iter()
                .map(|it| json!({"target": listing.place(it.target).1, "repeats": it.repeats}));
            (entry["patterns"], entry["elements"]) = (steps.collect(), json!(trace.elements));
        }
        traces.push(entry);
    }
    let json = json!({"summary": census, "modes": record.modes, "crypto_ranges": ranges, "branches": branches, "traces": traces});
    Section::new(BranchTraces::KIND, lines, json)
}

impl Listing<'_> {
    fn place(&self, Place { module, offset }: Place) -> (String, Value) {
        let name = &self.record.modules[usize::from(module)].name;
        (format!("{name}+{offset:#x}"), json!({"module": name, "offset": offset}))
    }

    fn hint(&self, hint: &Hint) -> (String, Value) {
        match hint {
            Hint::SingleTarget(target) => {
                let (text, target) = self.place(*target);
                (format!("single-target  {text}"), json!({"hint": "single-target", "target": target}))
            }
            Hint::Trace(index) => {
                let (trace, offset) =
                    (&self.record.traces[*index as usize], self.trace_offsets[*index as usize]);
                let (kind, size) =
                    (if trace.is_short() { "short-trace" } else { "long-trace" }, trace.size());
                (
                    format!("{kind:<13}  at offset {offset:#x}, size {size}"),
                    json!({"hint": kind, "trace_offset": offset, "size": size}),
                )
            }
            Hint::ByMode(traces) => {
                let offsets: Vec<_> =
                    traces.iter().map(|index| index.map(|it| self.trace_offsets[it as usize])).collect();
                let texts = self.record.modes.iter().zip(&offsets).map(|(mode, offset)| match offset {
                    Some(offset) => format!("{mode} at offset {offset:#x}"),
                    None => format!("{mode} stalls"),
                });
                let text = format!("by-mode        {}", texts.collect::<Vec<_>>().join(", "));
                (text, json!({"hint": "by-mode", "trace_offsets": offsets}))
            }
            Hint::Stall(reason) => {
                let reason = json!(reason);
                (
                    format!("stall          {}", reason.as_str().unwrap_or_default()),
                    json!({"hint": "stall", "reason": reason}),
                )
            }
        }
    }

    fn elements(&self, trace: &Trace) -> impl Iterator<Item = String> {
        trace.elements.iter().map(|element| {
            let steps = trace.patterns[element.steps()]
                .iter()
                .map(|it| format!("{} x{}", self.place(it.target).0, it.repeats));
            format!("  {:>5} x ({})", element.count, steps.collect::<Vec<_>>().join(", "))
        })
    }
}
