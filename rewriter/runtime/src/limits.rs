//! The limits on address space and data. The kernel would count the masks against them, so the runtime
//! keeps the limits that the program sets, and applies them to the program's own mappings.

use core::ops::Range;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::kernel::{self, Limit};
use crate::masks::{self, Fault};
use crate::regions::{Kind, Region, Regions};
use crate::stop::stop;
use crate::sys::{self, PAGE};
use crate::{lock, modules, thread};

pub const RLIMIT_STACK: u64 = 3;
const RLIMIT_DATA: u64 = 2;
const RLIMIT_AS: u64 = 9;
const KEPT: [u64; 2] = [RLIMIT_DATA, RLIMIT_AS];
const UNLIMITED: u64 = !0;

/// The limits in `KEPT`, as the program believes them to be.
pub struct Believed([[AtomicU64; 2]; KEPT.len()]);

impl Believed {
    pub const fn new() -> Self {
        Self([const { [const { AtomicU64::new(UNLIMITED) }; 2] }; KEPT.len()])
    }

    fn slot(&self, resource: u64) -> &[AtomicU64; 2] {
        &self.0[usize::from(resource == RLIMIT_AS)]
    }

    fn get(&self, resource: u64) -> Limit {
        self.slot(resource).each_ref().map(|word| word.load(Relaxed))
    }

    fn set(&self, resource: u64, limit: Limit) {
        self.slot(resource).iter().zip(limit).for_each(|(word, value)| word.store(value, Relaxed));
    }

    /// Takes over the limits that the program was started with, and lifts the real ones as far as they go.
    pub fn inherit(&self) {
        for resource in KEPT {
            let [soft, hard] = kernel::limit(resource);
            self.set(resource, [soft, hard]);
            if soft != UNLIMITED && !set_real(resource, [UNLIMITED; 2]) {
                set_real(resource, [hard; 2]);
            }
        }
    }
}

fn set_real(resource: u64, limit: Limit) -> bool {
    !sys::failed(kernel::set_limit(resource, limit))
}

/// Whether the runtime, not the kernel, answers for this limit of this process.
pub fn is_kept(process: u64, resource: u64) -> bool {
    let process = u64::from(process as u32);
    KEPT.contains(&u64::from(resource as u32)) && (process == 0 || process == kernel::process_id())
}

/// `prlimit` for a limit that `is_kept`.
pub fn exchange(resource: u64, new: u64, old: u64) -> Result<u64, Fault> {
    let (believed, resource) = (&thread::current().process.limits, u64::from(resource as u32));
    let previous = believed.get(resource);
    match masks::read_optional::<Limit>(new)? {
        Some([soft, hard]) if soft > hard => return Ok(sys::EINVAL),
        Some([_, hard]) if hard > previous[1] && !may_raise_hard_limits() => return Ok(sys::EPERM),
        Some(limit) => lock::holding(|| believed.set(resource, limit)),
        None => {}
    }
    masks::write_optional(old, previous).map(|()| 0)
}

fn may_raise_hard_limits() -> bool {
    const CAP_SYS_RESOURCE: u32 = 24;
    kernel::capabilities() >> CAP_SYS_RESOURCE & 1 != 0
}

/// Runs `exec` under the believed limits, which the next program inherits. A hard limit cannot be lifted
/// again, so they are left alone unless `may_succeed`.
pub fn bequeath(may_succeed: impl FnOnce() -> bool, exec: impl FnOnce() -> u64) -> u64 {
    let believed = &thread::current().process.limits;
    if KEPT.iter().all(|&resource| believed.get(resource)[0] == UNLIMITED) || !may_succeed() {
        return exec();
    }
    let before = KEPT.map(kernel::limit);
    for resource in KEPT {
        sys::insist("prlimit64", kernel::set_limit(resource, believed.get(resource)));
    }
    let result = exec();
    // If one stays low, the next mapping stops the program with its name.
    for (resource, limit) in KEPT.into_iter().zip(before) {
        set_real(resource, limit);
    }
    result
}

/// Whether the original would have this region too.
pub fn is_originals(region: &Region) -> bool {
    !(region.kind.is_constant && modules::is_addition(region.start))
}

fn counts(resource: u64, kind: Kind) -> bool {
    resource == RLIMIT_AS || (kind.is_writable() && !kind.is_shared && !kind.is_stack)
}

fn has_room(regions: &Regions, resource: u64, len: u64, replaced: &Range<u64>) -> bool {
    /// What the kernel maps of a stack at first. The runtime does not learn how far one has grown.
    const STACK_IN_USE: u64 = 132 << 10;
    let used = |pages: &Range<u64>| -> u64 {
        let counted =
            regions.within(pages).filter(|region| counts(resource, region.kind) && is_originals(region));
        counted
            .map(|region| if region.kind.is_stack { region.len().min(STACK_IN_USE) } else { region.len() })
            .sum()
    };
    let limit = match thread::current().process.limits.get(resource) {
        // The kernel takes a soft limit of zero on data for none.
        [0, hard] if resource == RLIMIT_DATA => hard,
        [soft, _] => soft,
    };
    limit == UNLIMITED || used(&(0..u64::MAX)).saturating_sub(used(replaced)).saturating_add(len) <= limit
}

/// Whether the believed limits allow `len` more bytes of this kind, in place of what is at `replaced`.
pub fn allow(regions: &Regions, len: u64, kind: Kind, replaced: &Range<u64>) -> bool {
    KEPT.into_iter().all(|resource| !counts(resource, kind) || has_room(regions, resource, len, replaced))
}

/// Whether they allow `len` bytes that are mapped already to become writable.
pub fn allow_data(regions: &Regions, len: u64) -> bool {
    has_room(regions, RLIMIT_DATA, len, &(0..0))
}

/// Stops the program if the kernel holds it to a limit that the masks count against.
pub fn stop_if_inherited() {
    for (resource, name) in
        [(RLIMIT_AS, "RLIMIT_AS (`ulimit -v`)"), (RLIMIT_DATA, "RLIMIT_DATA (`ulimit -d`)")]
    {
        if kernel::limit(resource)[0] != UNLIMITED {
            stop!("the masks do not fit under the hard limit {name}; lift it, or set only a soft one");
        }
    }
}

/// To be called when the kernel refuses the program memory. Stops it if the original would have got that
/// memory, for all that the runtime can tell.
pub fn stop_if_masks_are_to_blame() {
    /// More than one call can need, for its own mappings and those of the masks.
    const SPARE_MAPPINGS: usize = 8;
    stop_if_inherited();
    // Shared mappings never merge with their neighbours.
    let trials = [(); SPARE_MAPPINGS].map(|()| kernel::map_new(0, PAGE, sys::PROT_NONE, sys::MAP_SHARED));
    if trials.contains(&None) {
        stop!("the program and its masks need more mappings than vm.max_map_count allows; raise it");
    }
    for trial in trials.into_iter().flatten() {
        // SAFETY: it was only a trial.
        unsafe { sys::unmap(trial, PAGE) };
    }
}

/// The kernel has refused the runtime memory.
pub fn stop_at_shortage() -> ! {
    stop_if_masks_are_to_blame();
    stop!("out of memory for the masks; free some, or set vm.overcommit_memory to 0")
}
