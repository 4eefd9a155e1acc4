//! What each finding gives away, and which defence or source change answers it.

use iced_x86::{FlowControl, Instruction, Mnemonic, Register};
use tacit_profile::{Finding, Kind};

use crate::model::{Advice, Part};

/// An observer can list every content of a block in which no more bytes than this vary.
const FEW_BYTES: u8 = 2;
const REPAIR: &str = "constant-time";

/// `preceding` holds the instructions before the finding's own. `source_selects` says that its source line asks for
/// no branch.
pub fn advise(
    finding: &Finding,
    instruction: &Instruction,
    preceding: &[Instruction],
    source_selects: bool,
) -> Advice {
    match finding.kind {
        Kind::Branch => branch(instruction, source_selects),
        Kind::Address => address(instruction),
        Kind::Latency => Advice {
            repair: matches!(instruction.mnemonic(), Mnemonic::Div | Mnemonic::Idiv).then_some(REPAIR),
            ..timing(
                "the instruction's duration depends on a secret operand",
                "multiply by a reciprocal and shift, or use Barrett or Montgomery reduction",
            )
        },
        Kind::Collision => collision(finding, stores_a_selection(instruction, preceding)),
    }
}

fn timing(detail: &'static str, remedy: &'static str) -> Advice {
    Advice { detail, remedy, defense: None, repair: None, rank: 0 }
}

/// A timing leak that a defence can repair.
fn repairable(detail: &'static str, remedy: &'static str) -> Advice {
    Advice { repair: Some(REPAIR), ..timing(detail, remedy) }
}

fn address(instruction: &Instruction) -> Advice {
    const LARGEST_SIZE: &str = "always use the largest possible size";
    let name = format!("{:?}", instruction.mnemonic()).to_lowercase();
    if instruction.mnemonic() == Mnemonic::Syscall {
        timing("a system call is given a size or an address that depends on a secret", LARGEST_SIZE)
    } else if instruction.flow_control() != FlowControl::Next && instruction.memory_index() == Register::None
    {
        timing("the size of an allocation depends on a secret", LARGEST_SIZE)
    } else if instruction.op0_register() == Register::RSP {
        timing(
            "the size of the stack frame depends on a secret, and so does every later address in it",
            LARGEST_SIZE,
        )
    } else if instruction.has_op_mask() && instruction.vsib().is_none() || name.contains("maskmov") {
        timing(
            "the mask or the address depends on a secret, and decides which memory is touched",
            "load and store every element, and blend in registers",
        )
    } else {
        repairable(
            "the address depends on a secret, which the cache shows",
            "read every entry and select with a mask, or use bitsliced code or the CPU's own instructions",
        )
    }
}

fn branch(instruction: &Instruction, source_selects: bool) -> Advice {
    if instruction.mnemonic() == Mnemonic::Xchg {
        timing(
            "the program asks memcheck whether some memory is defined, and it is secret",
            "mark it as defined first, if it is public",
        )
    } else if instruction.is_string_instruction() {
        repairable(
            "the number of repetitions depends on a secret",
            "always process the largest possible length",
        )
    } else if instruction.flow_control() == FlowControl::ConditionalBranch {
        let advice = if source_selects {
            timing(
                "the direction depends on a secret; the source only selects, and the compiler made a branch of it",
                "select with a mask, and hide the mask from the optimiser with a value barrier such as `__asm__(\"\" : \"+r\"(mask))`",
            )
        } else {
            timing("the direction depends on a secret", "compute both sides and select with a mask")
        };
        Advice { defense: Some("dual-path"), repair: Some(REPAIR), ..advice }
    } else {
        repairable("the target depends on a secret", "run every case and select the result with a mask")
    }
}

/// Whether the stored value comes straight from an instruction that can end a constant-time select or swap.
fn stores_a_selection(store: &Instruction, preceding: &[Instruction]) -> bool {
    let selects = |instruction: &Instruction| {
        let name = format!("{:?}", instruction.mnemonic()).to_lowercase();
        let name = name.trim_start_matches(['v', 'p']);
        ["xor", "or", "cmov", "blend"].iter().any(|start| name.starts_with(start))
    };
    let value = store.op1_register().full_register();
    let producer = preceding.iter().rev().find(|it| it.op0_register().full_register() == value);
    selects(store) || value != Register::None && producer.is_some_and(selects)
}

fn collision(finding: &Finding, is_selection: bool) -> Advice {
    let (rank, detail) = match finding {
        Finding { is_in_place: true, overwrites_secret: true, .. } if is_selection => {
            (1, "updates a secret in place, as a select or swap does; the block shows whether it changed")
        }
        Finding { secret_bytes: ..=FEW_BYTES, .. } => {
            (2, "writes one or two secret bytes; their few values can be told apart")
        }
        Finding { overwrites_secret: true, .. } => {
            (3, "writes a secret over another; a repeated value shows")
        }
        _ => (4, "writes a secret over public data; it shows if the block held it before"),
    };
    let remedy = "keep the value in registers, or store it beside a counter or under a fresh mask";
    Advice { detail, remedy, defense: Some("mask"), repair: None, rank }
}

impl Advice {
    /// Outside the algorithm, other remedies come first.
    pub fn within(self, part: Part) -> Self {
        let remedy = match part {
            Part::Assertion => {
                "if this holds for every key, it leaks nothing: suppress it with part:assertion"
            }
            Part::Parsing if self.rank == 0 => {
                "decode keys in constant time, or name only the key's own bytes with --secret-value"
            }
            _ => return self,
        };
        Self { remedy, defense: None, repair: None, ..self }
    }

    /// The defence and the source change in one line.
    pub fn answer(&self) -> String {
        match self.repair.or(self.defense) {
            Some("mask") => format!("run `tacit harden`; or {}", self.remedy),
            Some(defense) => format!("{}; or run `tacit harden --defense {defense}`", self.remedy),
            None => self.remedy.to_owned(),
        }
    }
}
