//! Why a secret branch cannot run both ways.

use iced_x86::{FlowControl, Mnemonic, OpKind, Register};

use crate::facts::procedures::{Callee, Node, Program, Site, Step};

/// How many regions the core can have open.
pub const MOST_DEPTH: usize = tacit_hints::DualPath::MOST_DEPTH;

#[derive(Clone, Debug, PartialEq)]
pub enum Refusal {
    Loop,
    Length,
    Target,
    Form,
    Recursion,
    NoJoin,
    Stack,
    Holds(Obstacle, Site),
    /// A nested branch is refused.
    Nested(Box<Refusal>, Site),
    /// It is only suspected, and lies in a loop whose count is suspected too.
    InLoop(Site),
    /// It is only suspected, and its false path would use a null pointer.
    Guard,
    TooDeep,
    TooLarge,
    NoRoom,
    SystemLibrary,
    ThreadHeader,
    /// Why sJMP does not serve, if that was asked, and why a predicate does not either.
    Unrepaired(Box<Option<Refusal>>, crate::plan::constant_time::Refusal),
}

/// What must not run on a false path.
#[derive(Clone, Debug, PartialEq)]
pub enum Obstacle {
    SystemCall,
    Foreign(String),
    Pointer,
    Atomic,
    Ending,
    Instruction(Mnemonic),
    Recursion,
    /// A call that would make the copy too large.
    Size,
    Fault,
}

impl Obstacle {
    /// A word for scripts.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Ending | Self::Fault => "no-join",
            Self::SystemCall => "system-call",
            Self::Foreign(_) | Self::Pointer => "call",
            Self::Atomic | Self::Instruction(_) => "instruction",
            Self::Recursion => "recursion",
            Self::Size => "limit",
        }
    }

    /// What a path does.
    pub fn explain(&self) -> String {
        match self {
            Self::SystemCall => "makes a system call".into(),
            Self::Foreign(name) => {
                format!("calls {name}, which is not rewritten and may make a system call,")
            }
            Self::Pointer => "calls through a pointer".into(),
            Self::Atomic => "synchronises with other threads".into(),
            Self::Ending => "ends the program or jumps out of the function".into(),
            Self::Instruction(mnemonic) => {
                format!("runs {mnemonic:?}, which cannot be undone,").to_lowercase()
            }
            Self::Recursion => "calls a function that is already running".into(),
            Self::Size => "makes more calls than can be copied".into(),
            Self::Fault => "faults, or uses memory that the kernel does not vouch for,".into(),
        }
    }

    pub fn of(program: &Program, module: usize, node: &Node) -> Option<Self> {
        use Mnemonic::*;
        let instruction = &node.instruction;
        let is_usable = match &node.step {
            Step::Call { callee: Callee::Foreign(name), .. } => return Some(Self::Foreign(name.clone())),
            Step::Call { callee: Callee::Pointer, .. } => return Some(Self::Pointer),
            // Its copy is called, so its arguments on the stack would lie too far up.
            Step::Call { callee: Callee::Imported { target, .. }, is_tail: true } => {
                let values = &program.procedure(*target).values;
                !(0..values.all.len())
                    .any(|id| values.slot(id as u32).is_some_and(|at| values.is_callers((at.0, at.1 - 8))))
            }
            Step::Call { .. } => !program.code(module).graph.pops_return_address(instruction),
            Step::Branch => instruction.is_jcc_short_or_near(),
            Step::Switch(_) | Step::Return => true,
            Step::Plain => match instruction.mnemonic() {
                Syscall | Sysenter | Int => return Some(Self::SystemCall),
                Xchg if node.store.is_some() => return Some(Self::Atomic),
                _ if instruction.has_lock_prefix() => return Some(Self::Atomic),
                Std | Popfq | Enter | Wrfsbase | Wrgsbase | Wrpkru | Clzero => false,
                _ => instruction.flow_control() == FlowControl::Next && can_log(node),
            },
        };
        (!is_usable).then_some(Self::Instruction(instruction.mnemonic()))
    }
}

/// Whether the bytes that an instruction writes are known before it runs.
fn can_log(node: &Node) -> bool {
    use Mnemonic::*;
    let (instruction, Some(store)) = (&node.instruction, node.store) else { return true };
    let reaches_further = match instruction.mnemonic() {
        Bts | Btr | Btc => instruction.op1_kind() == OpKind::Register,
        Pop | Maskmovq | Maskmovdqu | Vmaskmovdqu | Vmaskmovps | Vmaskmovpd | Vpmaskmovd | Vpmaskmovq => true,
        _ => instruction.op_mask() != Register::None,
    };
    let is_plain = |register: Register| register == Register::None || register.is_gpr64();
    (node.repeats() || (1..=64).contains(&store.memory_size().size()))
        && !reaches_further
        && is_plain(store.base())
        && is_plain(store.index())
        && store.segment() != Register::GS
}

impl Refusal {
    /// Whether the branch, or one under it, is a loop's, a `switch` or a call through a pointer.
    pub fn suits_predication(&self) -> bool {
        match self {
            Self::Nested(cause, _) => cause.suits_predication(),
            _ => matches!(self, Self::Loop | Self::Length | Self::Target | Self::Holds(Obstacle::Pointer, _)),
        }
    }

    /// A word for scripts.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Loop | Self::Length | Self::InLoop(_) => "loop",
            Self::Target => "indirect",
            Self::Recursion => "recursion",
            Self::NoJoin => "no-join",
            Self::Holds(obstacle, _) => obstacle.kind(),
            Self::Form | Self::Stack => "instruction",
            Self::Guard => "guard",
            Self::Nested(..) => "nested",
            Self::TooDeep | Self::TooLarge | Self::NoRoom => "limit",
            Self::SystemLibrary | Self::ThreadHeader => "c-library",
            Self::Unrepaired(own, other) => own.as_ref().as_ref().map_or(other.kind(), Self::kind),
        }
    }

    pub fn explain(&self, is_sure: bool, locate: &impl Fn(Site) -> String) -> String {
        let is = if is_sure { "is" } else { "may be" };
        match self {
            Self::Loop => format!("it ends a loop whose count {is} secret"),
            Self::Length => format!("it is a copying or filling loop whose count {is} secret"),
            Self::Target => "it jumps to a secret address, as a switch or a function pointer does".into(),
            Self::Unrepaired(own, other) => match &**own {
                Some(own) => format!("{}, and {}", own.explain(is_sure, locate), other.explain(locate)),
                None => other.explain(locate),
            },
            Self::Form => "it is not a plain conditional jump".into(),
            Self::Recursion => "it is reached again by recursion from its own paths".into(),
            Self::NoJoin => "one of its paths never returns, so the two do not join".into(),
            Self::Stack => "its paths leave the stack pointer in different places".into(),
            Self::Holds(obstacle, site) => format!("a path {} at {}", obstacle.explain(), locate(*site)),
            Self::Nested(cause, site) => {
                format!(
                    "a path holds an unprotected branch at {}: {}",
                    locate(*site),
                    cause.explain(is_sure, locate)
                )
            }
            Self::InLoop(site) => {
                format!("it is in a loop whose count may be secret too, at {}", locate(*site))
            }
            Self::Guard => "it guards the use of a pointer, so its false path could fault".into(),
            Self::TooDeep => format!("secret branches are nested more than {MOST_DEPTH} deep in it"),
            Self::TooLarge => "its nested paths are too many to copy".into(),
            Self::NoRoom => "there is no room beside it for a jump".into(),
            Self::SystemLibrary => "it is in the C library or the loader, which stay the system's own".into(),
            Self::ThreadHeader => "the program's C library leaves no room for the log's cursor".into(),
        }
    }
}
