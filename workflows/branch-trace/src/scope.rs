//! Decides which functions are crypto code.

use std::collections::BTreeSet;

use tacit_hints::branch_trace::{Place, Region};

use crate::catalog::{Catalog, Role};
use crate::evidence::Evidence;

/// For each module, the indices of its crypto regions.
pub struct Scope<'a> {
    catalog: &'a Catalog,
    regions: Vec<BTreeSet<usize>>,
}

impl<'a> Scope<'a> {
    pub fn new(catalog: &'a Catalog, evidence: &[Evidence]) -> Self {
        let mut regions: Vec<BTreeSet<_>> =
            catalog.modules.iter().map(|it| it.named_regions().into_iter().collect()).collect();
        for place in evidence.iter().flat_map(Evidence::crypto) {
            regions[usize::from(place.module)].extend(catalog.module_of(place).regions.at(place.offset));
        }
        // Only a run can tell the C library's use of a secret from its spilling a stale one.
        let has_runs = evidence.iter().all(|evidence| evidence.run_count() > 0);
        for (module, regions) in catalog.modules.iter().zip(&mut regions).filter(|_| !catalog.is_named) {
            if module.role == Role::Other || (module.role == Role::CLibrary && !has_runs) {
                regions.extend(module.regions_with_secrets());
            } else if module.role == Role::CLibrary {
                regions.extend(module.secret_branches().into_iter().filter_map(|it| module.regions.at(it)));
            }
        }
        Self { catalog, regions }
    }

    pub fn contains(&self, place: Place) -> bool {
        let region = self.catalog.module_of(place).regions.at(place.offset);
        region.is_some_and(|region| self.regions[usize::from(place.module)].contains(&region))
    }

    pub fn regions_of(&self, module: usize) -> Vec<Region> {
        self.regions[module]
            .iter()
            .map(|&index| self.catalog.modules[module].regions.all[index].clone())
            .collect()
    }
}
