//! When each fault is due, and what its symbols stand for.

use rustc_hash::FxHashMap;
use tacit_elf::names::is_named;
use tacit_elf::{Image, Linkage};

use super::fault::{Change, Fault, Moment, SymbolicAddress};
use crate::error::{Error, Result};
use crate::machine::MappedModule;

/// The symbol for what the instruction at the moment is about to load.
const OPERAND: &str = "%operand";
/// Before a file's name, it makes the symbol for that module's address zero.
const MODULE: char = '/';

/// Something to do for one of the faults, by its index.
#[derive(Clone, Copy)]
pub enum Act {
    /// Keep a copy, for a replay.
    Record(usize),
    Alter(usize),
}

impl Act {
    pub fn fault(self) -> usize {
        let (Self::Record(fault) | Self::Alter(fault)) = self;
        fault
    }
}

pub struct Plan {
    pub faults: Vec<Fault>,
    /// Each moment counts its arrivals down.
    awaited: Vec<(Moment, Act)>,
    /// The addresses of those moments, as far as they are known.
    stops: Vec<u64>,
    /// Each symbol that the faults name, with its address in the first module that defines it.
    symbols: FxHashMap<String, Option<u64>>,
}

impl Plan {
    pub fn new(faults: &[Fault]) -> Self {
        let (mut awaited, mut places) = (Vec::new(), Vec::new());
        for (index, fault) in faults.iter().enumerate() {
            awaited.push((fault.moment.clone(), Act::Alter(index)));
            places.extend([&fault.place, &fault.moment.code]);
            match &fault.change {
                Change::Flip(_) => {}
                Change::Swap(other) => places.push(other),
                Change::Replay(earlier) => {
                    awaited.push((earlier.clone(), Act::Record(index)));
                    places.push(&earlier.code);
                }
            }
        }
        let symbols = places.into_iter().filter_map(|it| Some((it.symbol.clone()?, None))).collect();
        Self { faults: faults.to_vec(), awaited, stops: Vec::new(), symbols }
    }

    pub fn learn_symbols(&mut self, module: &MappedModule, file: &[u8]) {
        let Ok(image) = Image::parse_loosely(file) else { return };
        let paths = [Some(module.path().to_owned()), module.path().canonicalize().ok()];
        for name in paths.iter().flatten().filter_map(|path| path.file_name()?.to_str()) {
            if let Some(address) = self.symbols.get_mut(&format!("{MODULE}{name}")) {
                address.get_or_insert(module.base);
            }
        }
        for symbol in image.static_symbols().chain(Linkage::read(&image).symbols).filter(|it| it.is_defined) {
            let name = String::from_utf8_lossy(symbol.name);
            // A place is an offset from one symbol, so a function's copies and parts do not count.
            let means_it = |wanted: &str| name == wanted || (!name.contains('.') && is_named(&name, wanted));
            for (_, address) in self.symbols.iter_mut().filter(|(wanted, _)| means_it(wanted)) {
                address.get_or_insert(module.base.wrapping_add(symbol.address));
            }
        }
        self.find_stops();
    }

    fn find_stops(&mut self) {
        self.stops = self.awaited.iter().filter_map(|it| self.find(&it.0.code)).collect();
    }

    fn find(&self, place: &SymbolicAddress) -> Option<u64> {
        let base = place.symbol.as_ref().map_or(Some(0), |name| self.symbols[name])?;
        Some(base.wrapping_add(place.offset))
    }

    pub fn address_of(&self, place: &SymbolicAddress, fault: usize) -> Result<u64> {
        self.find(place).ok_or_else(|| {
            let name = place.symbol.as_deref().unwrap_or_default();
            let problem = match name {
                OPERAND => "the instruction at its moment loads nothing; name another".into(),
                _ => format!("no loaded module has the symbol `{name}`; name another, or an address"),
            };
            self.refuse(fault, &problem)
        })
    }

    #[inline]
    pub fn stops_at(&self, address: u64) -> bool {
        self.stops.contains(&address)
    }

    /// Counts an arrival at an instruction, which loads `operand`, and returns what is now due.
    pub fn arrive(&mut self, address: u64, operand: Option<u64>) -> Vec<Act> {
        self.symbols.entry(OPERAND.into()).and_modify(|known| *known = operand);
        let mut due = Vec::new();
        for (mut moment, act) in std::mem::take(&mut self.awaited) {
            moment.arrival -= u64::from(self.find(&moment.code) == Some(address));
            if moment.arrival == 0 { due.push(act) } else { self.awaited.push((moment, act)) }
        }
        self.find_stops();
        due
    }

    /// A run that missed a fault must not pass for one that withstood it.
    pub fn check_all_done(&self) -> Result<()> {
        let Some((moment, act)) = self.awaited.first() else { return Ok(()) };
        self.address_of(&moment.code, act.fault())?;
        Err(self.refuse(
            act.fault(),
            "its moment never came; name code that runs that often while the core is timed",
        ))
    }

    pub fn refuse(&self, fault: usize, problem: &str) -> Error {
        Error::Defense(format!("cannot inject {}: {problem}", self.faults[fault].text))
    }
}
