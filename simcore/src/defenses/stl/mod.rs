//! Closes store-to-load speculation, as in section 7.2 of the Cassandra paper. Every load goes to
//! the cache, so that forwarding does not show, and a load that passed a store without an address
//! keeps its result until that address is known.

use crate::pipeline::{Core, Defense, LoadRule, UopId};
use crate::uops::Kind;

pub struct Stl;

impl Defense for Stl {
    fn name(&self) -> &'static str {
        "stl"
    }

    fn restrict_load(&mut self, _: &mut Core, _: UopId, rule: &mut LoadRule) {
        rule.always_reads_cache = true;
    }

    fn may_finish(&mut self, core: &mut Core, uop: UopId) -> bool {
        let uop = &core.uops[uop];
        uop.op.kind != Kind::Load || !core.follows_unresolved_store(uop.instruction)
    }
}
