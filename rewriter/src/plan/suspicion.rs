//! Which functions may handle a secret on an input, or a processor, that training did not see.

use iced_x86::CpuidFeature;

use super::Knowledge;
use crate::facts::{Function, Graph, addresses_taken};
use tacit_elf::{Image, Linkage};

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
    knowledge: Knowledge,
    runs: &[u64],
) -> Vec<bool> {
    let mut search = Suspicion { image, graph, linkage, runs, suspect: vec![false; graph.functions.len()] };
    let sites = knowledge.trained.secret_stores.keys().chain(knowledge.trained.secret_loads.keys());
    let touching: Vec<_> = sites.filter_map(|&address| graph.function_at(address)).collect();
    search.add(touching.clone());
    for variants in search.variant_groups() {
        if variants.iter().any(|variant| touching.contains(variant)) {
            search.add(variants);
        }
    }
    let is_untrained = knowledge.trained.blocks.is_empty() && knowledge.saw_secrets;
    if (is_untrained || !touching.is_empty()) && !linkage.is_c_library() {
        // With threads, a needless mask on an atomic word could be read half-changed.
        let qualifies = |function: &Function| {
            !search.has_run(function)
                && (!knowledge.may_start_threads || search.is_processor_specific(function))
        };
        search.add(
            (0..graph.functions.len()).filter(|&function| qualifies(&graph.functions[function])).collect(),
        );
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

    fn is_processor_specific(&self, function: &Function) -> bool {
        use CpuidFeature::*;
        let mut features =
            self.graph.instructions_of(function).flat_map(|instruction| instruction.cpuid_features());
        features.any(|feature| {
            matches!(
                feature,
                SSSE3 | SSE4_1 | AVX | AVX2 | AES | VAES | PCLMULQDQ | VPCLMULQDQ | SHA | BMI2 | ADX | GFNI
            )
        })
    }
}
