//! What a repair cannot run, and why a leak is left.

use iced_x86::{EncodingKind, FlowControl, Instruction, Mnemonic, OpKind, Register, RflagsBits};

use crate::facts::Registers;
use crate::facts::procedures::{Node, NodeId, Procedure, RSP, Site, Step};
use crate::plan::dual_path::Obstacle;

/// The widest access that a repair can stand in for.
const WIDEST: usize = 32;

/// Why a leak is not repaired.
#[derive(Clone, Debug, PartialEq)]
pub enum Refusal {
    /// A path that training ran holds this.
    Holds(Obstacle, Site),
    /// A path that another secret would take holds this.
    WouldReach(Obstacle),
    NoJoin,
    Form(Mnemonic),
    UnknownTarget,
    NoTable,
    Unbounded,
    NoRoom,
    TooLarge,
    TooCostly,
    SystemLibrary,
    /// The module's original was loaded, and not its copy.
    Bypassed,
    Unsettled,
}

/// What keeps an instruction that is no call from running in a repair.
pub fn of_instruction(procedure: &Procedure, id: NodeId) -> Option<Obstacle> {
    use Mnemonic::*;
    let (node, values) = (&procedure.nodes[id], &procedure.values);
    let instruction = &node.instruction;
    let keeps_stack_known = values.split(values.after[id].registers[RSP]).0 == values.stack_at(id).0;
    let is_usable = match (&node.step, instruction.mnemonic()) {
        (Step::Return, _) => true,
        (Step::Branch, _) => instruction.is_jcc_short_or_near() || instruction.mnemonic() == Jrcxz,
        (Step::Switch(_) | Step::Call { .. }, _) => has_plain_operands(node),
        (_, Syscall | Sysenter | Int) => return Some(Obstacle::SystemCall),
        _ if instruction.has_lock_prefix() => return Some(Obstacle::Atomic),
        (_, Xchg) if node.store.is_some() => return Some(Obstacle::Atomic),
        _ if instruction.is_string_instruction() => is_move_or_fill(instruction) && has_plain_operands(node),
        (_, Push | Pop) => {
            instruction.stack_pointer_increment().abs() == 8
                && has_plain_operands(node)
                && instruction.op0_register() != Register::RSP
                && (instruction.mnemonic() == Push || instruction.op0_kind() == OpKind::Register)
        }
        (_, Bt | Bts | Btr | Btc) => {
            instruction.op0_kind() != OpKind::Memory || instruction.op1_kind() != OpKind::Register
        }
        (
            _,
            Std | Pushfq | Popfq | Lahf | Enter | Xlatb | Ldmxcsr | Vldmxcsr | Wrfsbase | Wrgsbase | Wrpkru,
        ) => false,
        (_, Clflush | Clflushopt | Clwb | Clzero | Emms | Fninit | Fnclex | Wait | Xgetbv | Rdpmc) => false,
        (_, Maskmovdqu | Vmaskmovdqu | Vmaskmovps | Vmaskmovpd | Vpmaskmovd | Vpmaskmovq) => false,
        _ => {
            let is_x87 = (0xd8..=0xdf).contains(&instruction.op_code().op_code())
                && instruction.op_code().table() == iced_x86::OpCodeTableKind::Normal;
            instruction.flow_control() == FlowControl::Next
                && !instruction.is_privileged()
                && !is_x87
                && has_plain_operands(node)
        }
    };
    // No template keeps the adjust flag, and none sets flags where the stack pointer moves.
    let live_after =
        node.successors.iter().fold(Registers::NONE, |all, &next| all | procedure.nodes[next].live);
    let moves_stack = node.step == Step::Plain && instruction.op0_register() == Register::RSP;
    let needs_flags = node.live.intersects(Registers::flags(RflagsBits::AF))
        || (moves_stack
            && live_after.intersects(node.effects.writes & Registers::FLAGS)
            && node.effects.writes.intersects(crate::facts::Gpr::RSP));
    (!is_usable || !keeps_stack_known || needs_flags).then_some(Obstacle::Instruction(instruction.mnemonic()))
}

fn is_move_or_fill(instruction: &Instruction) -> bool {
    instruction.op0_kind() == OpKind::MemoryESRDI
        && matches!(instruction.op1_kind(), OpKind::MemorySegRSI | OpKind::Register)
        && instruction.op1_register() != Register::DX
        && !instruction.has_segment_prefix()
}

fn has_plain_operands(node: &Node) -> bool {
    let instruction = &node.instruction;
    let is_followed = |it: Register| it == Register::None || it.is_gpr() || it.is_xmm() || it.is_ymm();
    let is_plain = |it: Register| it == Register::None || it.is_gpr64();
    matches!(instruction.encoding(), EncodingKind::Legacy | EncodingKind::VEX)
        && (0..instruction.op_count()).all(|operand| is_followed(instruction.op_register(operand)))
        && node.load.iter().chain(&node.store).all(|access| {
            (node.repeats() || (1..=WIDEST).contains(&access.memory_size().size()))
                && is_plain(access.base())
                && is_plain(access.index())
                && access.segment() != Register::GS
        })
}

impl Refusal {
    /// A word for scripts.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Holds(obstacle, _) | Self::WouldReach(obstacle) => obstacle.kind(),
            Self::NoJoin => "no-join",
            Self::Form(_) => "instruction",
            Self::UnknownTarget => "indirect",
            Self::NoTable => "table",
            Self::Unbounded => "loop",
            Self::NoRoom | Self::TooLarge | Self::Unsettled => "limit",
            Self::TooCostly => "cost",
            Self::SystemLibrary => "c-library",
            Self::Bypassed => "original",
        }
    }

    pub fn explain(&self, locate: &impl Fn(Site) -> String) -> String {
        match self {
            Self::Holds(obstacle, site) => format!("a path {} at {}", obstacle.explain(), locate(*site)),
            Self::WouldReach(obstacle) => format!("for some secrets, a path {} there", obstacle.explain()),
            Self::NoJoin => "one of its paths never returns, so the two do not join".into(),
            Self::Form(mnemonic) => format!("{mnemonic:?} has no constant-time form here").to_lowercase(),
            Self::UnknownTarget => "it leads to code that is not among its known targets".into(),
            Self::NoTable => "its address is no public start with a bounded offset".into(),
            Self::Unbounded => "its loop ran past every bound that was tried".into(),
            Self::NoRoom => "there is no room beside it for a jump".into(),
            Self::TooLarge => "its paths are too large to copy".into(),
            Self::TooCostly => {
                "the repair of its function would make the program hundreds of times slower".into()
            }
            Self::SystemLibrary => "it is in the C library or the loader, which stay the system's own".into(),
            Self::Bypassed => {
                "the program loads the original library by its path; have it load the repaired one".into()
            }
            Self::Unsettled => "the analysis of the result still finds it".into(),
        }
    }
}
