//! Gathers the branches that are not known to be secret, but may show what the unprotected ones leave behind.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::rc::Rc;

use tacit_profile::{Conduct, Profile};

use super::listing::Verdicts;
use crate::error::Error;
use crate::facts::procedures::{Program, Site, Step};
use crate::folder::{Part, Source};
use crate::passes::{read_codes, source_at};
use crate::plan::dual_path::{Region, suspects};

pub fn find<'a>(
    mut program: Program<'a>,
    sources: &'a [Source],
    profile: &'a Profile,
    conduct: &Conduct,
    verdicts: &Verdicts,
    regions: &[BTreeMap<u64, Rc<Region>>],
) -> Result<BTreeSet<Site>, Error> {
    let site = |path: &Path, address| Some(Site { module: source_at(sources, path)?, address });
    let unprotected = verdicts.iter().filter(|it| it.1.0.is_sure() && it.1.1.is_some());
    let mut open: BTreeSet<_> = unprotected.map(|it| *it.0).collect();
    // Where no address is secret, the wide taint only adds branches on the public bits of a byte.
    if profile.modules.iter().any(|module| !module.secret_addresses.is_empty()) {
        let wide = conduct.wide_branches.iter().filter_map(|(path, address)| site(path, *address));
        // A store at a secret index leaves the other entries public to taint, and a region may well test those.
        let contents = regions.iter().flat_map(BTreeMap::values).flat_map(|region| region.contents());
        let inner = contents.filter(|(procedure, id)| procedure.nodes[*id].step == Step::Branch);
        let inner = inner.map(|(procedure, id)| procedure.site_of(id));
        open.extend(wide.chain(inner).filter(|site| !verdicts.contains_key(site)));
    }
    if !open.is_empty() && program.modules().next().is_some() {
        add_hindsight(&mut program, sources, profile, conduct)?;
        open.extend(suspects(&program, &open));
    }
    open.retain(|site| !verdicts.contains_key(site));
    Ok(open)
}

fn add_hindsight<'a>(
    program: &mut Program<'a>,
    sources: &'a [Source],
    profile: &'a Profile,
    conduct: &Conduct,
) -> Result<(), Error> {
    let is_c_library = |source: &Source| source.is_part_of_glibc() && source.part != Part::Loader;
    program.add_system_libraries(read_codes(sources, profile, is_c_library)?);
    for (module, source) in sources.iter().enumerate() {
        for &address in conduct.blocks_after_leak.get(&source.path).into_iter().flatten() {
            program.add_block_after_leak(Site { module, address });
        }
        for (path, pairs) in conduct.pointer_targets.get(&source.path).into_iter().flatten() {
            let Some(other) = source_at(sources, path) else { continue };
            for &(from, to) in pairs {
                program
                    .add_pointer_target(Site { module, address: from }, Site { module: other, address: to });
            }
        }
    }
    Ok(())
}
