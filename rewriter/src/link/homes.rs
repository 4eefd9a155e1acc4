//! The tables from which the runtime brings a stack frame up to date for a signal handler.

use rustc_hash::FxHashMap;
use tacit_abi::homes::{Resident, Stretch};

use crate::facts::Graph;
use crate::plan::{Home, Homes, Household};

#[derive(Default)]
pub struct HomeTables {
    /// In order of address.
    pub stretches: Vec<Stretch>,
    pub residents: Vec<Resident>,
}

fn residents(household: &Household) -> Vec<Resident> {
    let slots = household.homes_in(!0).map(|(slot, home)| match home {
        Home::InPlace => Resident::new(Resident::IN_PLACE, 0, slot.offset as i16, slot.bytes),
        Home::Vector(vector) => Resident::new(Resident::IN_VECTOR, vector.0, slot.offset as i16, slot.bytes),
        Home::Salted(number) => Resident::new(Resident::SALTED, number, slot.offset as i16, slot.bytes),
    });
    let spares = household.spares.iter();
    slots
        .chain(
            spares.map(|(register, vector)| Resident::new(Resident::SPARE, vector.0, register.0.into(), 8)),
        )
        .collect()
}

impl HomeTables {
    pub fn new(graph: &Graph, homes: &Homes) -> Self {
        let mut tables = Self::default();
        // Most functions only save registers, and so share their lists.
        let mut known: FxHashMap<Vec<Resident>, u32> = FxHashMap::default();
        for block in &graph.blocks {
            let household = homes.of_function(block.function);
            let list = household.map(residents).unwrap_or_default();
            let count = list.len() as u16;
            let first = *known.entry(list).or_insert_with_key(|list| {
                tables.residents.extend(list);
                (tables.residents.len() - list.len()) as u32
            });
            for index in block.instructions.clone() {
                let depth = household.map_or(0, |household| household.depth_at(index) as u16);
                let stretch = Stretch::new(graph.instructions[index].ip() as u32, first, count, depth);
                if tables
                    .stretches
                    .last()
                    .is_none_or(|last| (last.first, last.count, last.depth) != (first, count, depth))
                {
                    tables.stretches.push(stretch);
                }
            }
        }
        tables
    }
}
