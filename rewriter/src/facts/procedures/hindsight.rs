//! What training adds to the code: where calls through pointers and into the C library led, and what ran after a leak.
//!
//! Another input may go elsewhere, so this serves guesses, and never new code.

use iced_x86::{Instruction, Mnemonic};
use rustc_hash::{FxHashMap, FxHashSet};

use super::procedure::Node;
use super::program::{Callee, Code, Program, Site};

#[derive(Default)]
pub struct Hindsight<'a> {
    by_name: FxHashMap<&'a [u8], Site>,
    by_pointer: FxHashMap<Site, Vec<Site>>,
    /// Instructions. Empty if that is not known.
    after_leak: FxHashSet<Site>,
}

impl<'a> Program<'a> {
    /// Adds modules that are only read. Calls go on naming their functions as foreign.
    pub fn add_system_libraries(&mut self, codes: Vec<Option<Code<'a>>>) {
        for (module, code) in codes.into_iter().enumerate().filter_map(|(module, it)| Some((module, it?))) {
            let functions = code.linkage.symbols.iter().filter(|it| it.is_defined && !it.is_resolver);
            let entered = functions.filter(|it| code.entered.binary_search(&it.address).is_ok());
            self.hindsight.by_name.extend(entered.map(|it| (it.name, Site { module, address: it.address })));
            self.codes[module] = Some(code);
        }
    }

    pub fn add_pointer_target(&mut self, from: Site, to: Site) {
        if self.codes[to.module].as_ref().is_some_and(|code| code.starts.contains(&to.address)) {
            self.hindsight.by_pointer.entry(from).or_default().push(to);
        }
    }

    pub fn add_block_after_leak(&mut self, start: Site) {
        let Some(code) = &self.codes[start.module] else { return };
        let bytes = code.trained.blocks.get(&start.address).map_or(0, |block| block.bytes);
        let onward =
            code.graph.index_of(start.address).into_iter().flat_map(|it| &code.graph.instructions[it..]);
        let addresses = onward.map(Instruction::ip).take_while(|it| it - start.address < bytes.into());
        self.hindsight.after_leak.extend(addresses.map(|address| Site { address, ..start }));
    }

    /// Whether a node can see what a leaking branch left behind. Code that only prepares, as by reading a header, cannot.
    pub fn may_follow_leak(&self, module: usize, node: &Node) -> bool {
        let known = &self.hindsight.after_leak;
        let is_known = |&address: &u64| known.contains(&Site { module, address });
        known.is_empty() || node.addresses.is_empty() || node.addresses.iter().any(is_known)
    }

    /// Where a call or jump went that names no analysed function.
    pub fn further_callees(&self, module: usize, call: &Instruction, callee: &Callee) -> &[Site] {
        match callee {
            Callee::Local(_) | Callee::Imported { .. } => &[],
            // A stub that is bound lazily leads to the loader at first.
            Callee::Foreign(name) if self.hindsight.by_name.contains_key(name.as_bytes()) => {
                std::slice::from_ref(&self.hindsight.by_name[name.as_bytes()])
            }
            _ => {
                let graph = &self.code(module).graph;
                let stub = graph.index_of(call.near_branch_target()).filter(|_| call.is_call_near());
                let mut body = stub.into_iter().flat_map(|index| &graph.instructions[index..]);
                let address = body.find(|it| it.mnemonic() != Mnemonic::Endbr64).unwrap_or(call).ip();
                self.hindsight.by_pointer.get(&Site { module, address }).map_or(&[], Vec::as_slice)
            }
        }
    }
}
