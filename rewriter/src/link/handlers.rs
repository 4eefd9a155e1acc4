//! Exception tables for the rewritten code.

use tacit_elf::{NewAddress, OriginalAddress};

use super::AddressMap;
use crate::facts::Handlers;

/// The size of a field that `put_wide` writes.
const WIDE: u64 = 10;

/// LEB128 padded to a fixed size, so that a field's size does not depend on the addresses after it.
fn put_wide(out: &mut Vec<u8>, value: u64) {
    out.extend((0..9).map(|group| (value >> (7 * group)) as u8 | 0x80).chain([(value >> 63) as u8]));
}

/// The table for the copy of a function, which starts at `function`. The table will lie at `address`.
///
/// Only the call sites are new. Offsets wrap around, so they can lead back to the original
/// actions and types, whose extent no header states.
pub fn translate(
    handlers: &Handlers,
    map: &AddressMap,
    function: NewAddress,
    address: NewAddress,
) -> Vec<u8> {
    let in_function = |new: NewAddress| new.get().wrapping_sub(function.get());
    let mut out =
        vec![gimli::DW_EH_PE_omit.0, handlers.types.map_or(gimli::DW_EH_PE_omit, |types| types.0).0];
    if let Some((_, types)) = handlers.types {
        put_wide(&mut out, types.wrapping_sub(address.get() + 2 + WIDE));
    }
    let sites = handlers.call_sites.iter().filter_map(|site| {
        let range = OriginalAddress::new(site.range.start)..OriginalAddress::new(site.range.end);
        Some((map.range(range)?, site))
    });
    let sites: Vec<_> = sites.collect();
    let table_len = sites.len() as u64 * (3 * 4 + WIDE);
    out.push(gimli::DW_EH_PE_udata4.0);
    put_wide(&mut out, table_len);
    let actions = address.get() + out.len() as u64 + table_len;
    for (range, site) in sites {
        let pad = site.landing_pad.map_or(0, |pad| in_function(map.entrance(OriginalAddress::new(pad))));
        for field in [in_function(range.start), range.end - range.start, pad] {
            out.extend((field as u32).to_le_bytes());
        }
        put_wide(&mut out, site.action.map_or(0, |action| action.wrapping_sub(actions).wrapping_add(1)));
    }
    out
}
