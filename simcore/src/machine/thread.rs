//! What each thread has for itself.

use super::cpu::{Cpu, word};
use super::kernel::ThreadSignals;

pub(crate) struct Thread {
    pub cpu: Cpu,
    /// The next instruction for `Machine::step`.
    pub pc: u64,
    pub(super) signals: ThreadSignals,
    /// As `PR_SET_NAME` gave it.
    pub(super) name: [u64; 2],
}

impl Thread {
    pub(super) fn new(pc: u64, stack: u64) -> Self {
        let mut cpu = Cpu::new();
        cpu[word::RSP] = stack;
        Self { cpu, pc, signals: ThreadSignals::new(), name: [0; 2] }
    }
}
