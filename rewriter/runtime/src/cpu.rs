//! What the runtime needs from the processor, and what it hides from the program.

use core::arch::asm;
use core::arch::x86_64::{__cpuid_count, CpuidResult};
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::stop::stop;

/// Where each `xsave` component ends in the standard layout, which no compacted one exceeds.
static COMPONENT_ENDS: [AtomicU64; 32] = [const { AtomicU64::new(0) }; 32];

#[allow(unused_unsafe, reason = "the intrinsic is safe in newer compilers")]
fn cpuid(leaf: u32, subleaf: u32) -> CpuidResult {
    // SAFETY: every x86-64 processor has the instruction.
    unsafe { __cpuid_count(leaf, subleaf) }
}

pub fn check_features(hwcap2: u64) {
    let (basic, extended) = (cpuid(1, 0), cpuid(7, 0));
    let required = [
        (basic.ecx >> 25, "AES-NI"),
        (basic.ecx >> 27, "AVX state saving"),
        (extended.ebx >> 5, "AVX2"),
        (extended.ebx >> 8, "BMI2"),
        (hwcap2 as u32 >> 1, "FSGSBASE (Linux 5.9 or later)"),
    ];
    if let Some((_, name)) = required.iter().find(|(bits, _)| bits & 1 == 0) {
        stop!("this hardened program needs {name}, which this machine lacks");
    }
}

/// What the program is told: eax, ebx, ecx and edx.
pub fn visible_cpuid(leaf: u32, subleaf: u32) -> [u32; 4] {
    let (result, allowed) = (cpuid(leaf, subleaf), tacit_platform::cpuid::allowed(leaf, subleaf));
    [result.eax & allowed[0], result.ebx & allowed[1], result.ecx & allowed[2], result.edx & allowed[3]]
}

/// The most bytes that `xsave` uses for the requested components.
pub fn xsave_bytes(requested: u32) -> u64 {
    const LEGACY_AND_HEADER: u64 = 576;
    let enabled: u32;
    // SAFETY: `check_features` saw that the kernel enabled the instruction.
    unsafe { asm!("xgetbv", in("ecx") 0, out("eax") enabled, out("edx") _, options(nomem, nostack)) };
    let end_of = |component: u32| {
        // CPUID leaves a virtual machine, so it is asked once.
        let known = &COMPONENT_ENDS[component as usize];
        if known.load(Relaxed) == 0 {
            let layout = cpuid(0xd, component);
            known.store(u64::from(layout.ebx + layout.eax), Relaxed);
        }
        known.load(Relaxed)
    };
    (2..32).filter(|bit| (requested & enabled) >> bit & 1 != 0).map(end_of).fold(LEGACY_AND_HEADER, u64::max)
}
