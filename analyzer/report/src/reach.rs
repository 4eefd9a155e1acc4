//! Checks that a secret reached a named function, so that a clean report is not one of a wrong run.

use tacit_profile::Module;

use crate::binary::Binary;
use crate::{Error, Pattern};

/// Whether a matching function, or one that it called, used a secret.
pub fn was_reached(function: &Pattern, modules: &[Module], binaries: &[Binary]) -> Result<bool, Error> {
    let is_at = |binary: &Binary, address: u64| {
        binary.names_at(address).iter().any(|name| function.matches_function(name))
    };
    let pairs = || modules.iter().zip(binaries);
    let is_reached = pairs().any(|(module, binary)| {
        // An inlined function may lie in the middle of a block.
        let timing = module.secret_branches.keys().chain(module.secret_addresses.keys());
        let mut inside = module.reached_by_secret.iter().flat_map(|&start| {
            let end = start.saturating_add(module.blocks.get(&start).map_or(0, |block| block.bytes.into()));
            let accesses = [&module.secret_loads, &module.secret_stores].map(|sites| sites.range(start..end));
            accesses.into_iter().flatten().map(|(site, _)| site)
        });
        module
            .reached_by_secret
            .iter()
            .chain(timing)
            .chain(&mut inside)
            .any(|&address| is_at(binary, address))
    });
    let exists = || {
        binaries.iter().any(|binary| binary.symbol_names().any(|name| function.matches_function(&name)))
            || pairs().any(|(module, binary)| module.blocks.keys().any(|&start| is_at(binary, start)))
    };
    if is_reached || exists() {
        Ok(is_reached)
    } else {
        Err(Error::UnknownFunction(function.as_str().into()))
    }
}
