//! In a module that does not handle secrets itself: which functions may meet one on an input, or a processor,
//! that training did not see.

use tacit_elf::{Image, Linkage};
use tacit_profile::Module as Trained;

use crate::facts::{Function, Graph, addresses_taken};

pub struct Suspicion<'a> {
    image: &'a Image<'a>,
    graph: &'a Graph,
    linkage: &'a Linkage<'a>,
    runs: &'a [u64],
    suspect: Vec<bool>,
}

/// For each function, whether its untrained stores and its saves of registers need fresh masks.
pub fn suspects(
    image: &Image,
    graph: &Graph,
    linkage: &Linkage,
    trained: &Trained,
    runs: &[u64],
) -> Vec<bool> {
    let mut search = Suspicion { image, graph, linkage, runs, suspect: vec![false; graph.functions.len()] };
    let sites = trained.secret_stores.keys().chain(trained.secret_loads.keys());
    let touching: Vec<_> = sites.filter_map(|&address| graph.function_at(address)).collect();
    search.add(touching.clone());
    for variants in search.variant_groups() {
        if variants.iter().any(|variant| touching.contains(variant)) {
            search.add(variants);
        }
    }
    search.suspect
}

impl Suspicion<'_> {
    /// Adds functions and their callees. Through functions that never ran, calls are followed to any depth.
    fn add(&mut self, mut callers: Vec<usize>) {
        callers.sort_unstable();
        callers.dedup();
        callers.iter().for_each(|&function| self.suspect[function] = true);
        while let Some(caller) = callers.pop() {
            for callee in self.callees(&self.graph.functions[caller]) {
                if !std::mem::replace(&mut self.suspect[callee], true)
                    && !self.has_run(&self.graph.functions[callee])
                {
                    callers.push(callee);
                }
            }
        }
    }

    fn has_run(&self, function: &Function) -> bool {
        function.blocks.iter().any(|&block| self.runs[self.graph.blocks[block].instructions.start] > 0)
    }

    fn callees(&self, function: &Function) -> Vec<usize> {
        let targets = function.blocks.iter().flat_map(|&block| self.graph.blocks[block].successors());
        let behind_stub =
            |target| self.graph.import_behind(target).map_or(Some(target), |import| Some(import.own?.0));
        targets.filter_map(behind_stub).map(|callee| self.graph.blocks[callee].function).collect()
    }

    /// The functions among which each ifunc resolver chooses.
    fn variant_groups(&self) -> Vec<Vec<usize>> {
        let exported =
            self.linkage.symbols.iter().filter(|symbol| symbol.is_resolver).map(|symbol| symbol.address);
        let resolvers = exported
            .chain(self.linkage.resolvers.iter().copied())
            .filter_map(|address| self.graph.function_at(address));
        let variants = |resolver: usize| {
            let taken = self
                .graph
                .instructions_of(&self.graph.functions[resolver])
                .filter_map(|instruction| addresses_taken(instruction, self.image));
            taken.filter_map(|address| self.graph.function_at(address)).collect()
        };
        resolvers.map(variants).collect()
    }
}
