//! Chooses the memory that stands in for a secret address: all of it is touched, whichever part is meant.

use super::forms::{Form, Term, Value, WIDEST};
use super::steps::{StepId, Steps};
use crate::facts::addresses_taken;
use crate::facts::procedures::Code;

/// Nothing says how long a table behind a pointer is. It starts with so many entries.
const USUAL_ENTRIES: i64 = 256;
/// Each time that training overruns a guess, it grows so many times.
pub const GROWTH: i64 = 4;
const LONGEST: i64 = 16 * WIDEST;

/// So many bytes from a public start.
#[derive(Clone)]
pub struct Table {
    pub terms: Vec<(Term, i64)>,
    pub offset: i64,
    pub bytes: i64,
    /// Whether the code that computes the address keeps it within.
    pub is_proved: bool,
    /// Whether each entry is taken to lie at a multiple of its size.
    pub is_aligned: bool,
}

/// Where the variable at an address ends: by its symbol, or else at the next address that the code names.
fn end_of_static(code: &Code, address: u64) -> Option<u64> {
    let symbols = code.image.static_symbols().chain(code.linkage.symbols.iter().copied());
    let around = symbols.filter(|it| it.is_defined && address.wrapping_sub(it.address) < it.len);
    around.map(|it| it.address + it.len).max().or_else(|| {
        let segment = code.image.loadable().find(|it| it.range().contains(&address))?;
        let named = code.graph.instructions.iter().filter_map(|it| addresses_taken(it, &code.image));
        // A compiler may name a table by an address a little before it.
        named.filter(|&it| it > address + 16).chain([segment.range().end]).min()
    })
}

/// One table for each pointer that the address may be based on. `None` if any of them has no public start.
pub fn of(code: &Code, steps: &Steps, id: StepId, address: &Value, overruns: u32) -> Option<Vec<Table>> {
    let bytes = steps.all[id].access?.bytes as i64;
    let is_null = |form: &&Form| form.terms.is_empty() && form.most < tacit_elf::PAGE as i64;
    let is_thread = steps.all[id].instruction()?.memory_segment() == iced_x86::Register::FS;
    let table = |form: &Form| {
        let start = if form.is_wide() && form.least < -WIDEST { 0 } else { form.least };
        let end = match form.terms[..] {
            _ if !form.is_wide() => Some(form.most + bytes),
            [(Term::Module, 1)] => end_of_static(code, start as u64).map(|end| end as i64),
            [(Term::Frame, 1)] => {
                let bases = steps.callers(id).map(|it| it.0.base).chain([0]);
                bases.filter(|&base| base > start).min()
            }
            _ => None,
        };
        let len = end.map(|end| end - start).filter(|&len| len <= WIDEST + bytes);
        let len = len.unwrap_or(USUAL_ENTRIES * form.stride.clamp(1, WIDEST / USUAL_ENTRIES)).max(bytes);
        let is_aligned = start % bytes == 0 && form.stride % bytes == 0;
        let is_proved = !form.is_wide() && !form.is_guess && overruns == 0;
        let table = Table {
            terms: form.terms.clone(),
            offset: start,
            bytes: len.checked_mul(GROWTH.checked_pow(overruns)?)?,
            is_proved,
            is_aligned,
        };
        Some(table).filter(|it| {
            it.bytes <= LONGEST && (is_thread || !it.terms.is_empty()) && i32::try_from(start).is_ok()
        })
    };
    let tables = address.forms().iter().filter(|form| is_thread || !is_null(form)).map(table);
    tables.collect::<Option<Vec<_>>>().filter(|tables| !tables.is_empty())
}
