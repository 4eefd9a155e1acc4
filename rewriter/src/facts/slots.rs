//! The words of a stack frame that only their own function can reach, and only by name.
//!
//! This is a proof, not a guess: the stack pointer is known at every instruction, the frame's address goes nowhere,
//! and each load of a slot follows a store to it on every path.

use iced_x86::{Code, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};
use rustc_hash::FxHashMap;
use tacit_abi::RED_ZONE;

use super::{BlockId, Doors, Exit, Gpr, Graph};

/// Some of a frame's slots, a bit for each.
pub type SlotSet = u64;

/// No frame that is worth the trouble is deeper.
const DEEPEST: i32 = 1 << 15;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Slot {
    /// From the return address, and so negative.
    pub offset: i32,
    /// Four or eight. Every store writes them all.
    pub bytes: u8,
}

/// One instruction's use of the frame.
#[derive(Clone, Copy, Debug)]
pub struct SlotUse {
    pub index: usize,
    offset: i32,
    bytes: i32,
    reads: bool,
    pub writes: bool,
    /// It also has another operand in memory, or may write only on a condition.
    is_awkward: bool,
}

/// What the slots hold at some point.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Contents {
    /// Written on every path to here.
    certain: SlotSet,
    /// Written on some path.
    pub filled: SlotSet,
    /// Written on some path since the last call.
    pub changed: SlotSet,
}

/// How far the stack pointer, and the frame pointer if there is one, lie below the return address.
#[derive(Clone, Copy, Default, PartialEq)]
struct Pointers {
    stack: i32,
    frame: Option<i32>,
}

/// A function's frame.
pub struct PrivateFrame {
    /// Each with its uses, in order.
    pub slots: Vec<(Slot, Vec<SlotUse>)>,
    /// For each of the function's instructions, how far the stack pointer is below the return address.
    pub depths: Vec<i32>,
    /// For each of its blocks, the contents and that depth as control leaves it.
    pub at_ends: Vec<(Contents, i32)>,
}

/// Walks one function. Blocks are named by their positions in it.
struct Walk<'a> {
    graph: &'a Graph,
    doors: &'a Doors,
    blocks: &'a [BlockId],
}

impl PrivateFrame {
    /// `None` unless all that the function does with its frame is understood.
    pub fn of(graph: &Graph, doors: &Doors, function: usize) -> Option<Self> {
        let walk = Walk { graph, doors, blocks: &graph.functions[function].blocks };
        if walk.blocks.is_empty() || !walk.blocks.iter().all(|&block| walk.is_orderly(block)) {
            return None;
        }
        let (depths, uses) = walk.follow_pointers()?;
        let mut slots = candidates(uses);
        let unproven = walk.follow_contents(&slots, &depths).1;
        let mut number = 0..;
        slots.retain(|_| unproven >> number.next().unwrap_or(0) & 1 == 0);
        let ends = walk.follow_contents(&slots, &depths).0.into_iter().zip(&depths);
        Some(Self {
            at_ends: ends.map(|(contents, depths)| (contents, depths[depths.len() - 1])).collect(),
            depths: depths.iter().flat_map(|depths| &depths[..depths.len() - 1]).copied().collect(),
            slots,
        })
    }
}

/// The places that are always written whole, and that no other use overlaps.
fn candidates(mut uses: Vec<SlotUse>) -> Vec<(Slot, Vec<SlotUse>)> {
    uses.sort_by_key(|it| (it.offset, it.index));
    let mut reach = i32::MIN;
    let mut overlapping: Vec<Vec<SlotUse>> = Vec::new();
    for used in uses {
        match overlapping.last_mut() {
            Some(group) if used.offset < reach => group.push(used),
            _ => overlapping.push(vec![used]),
        }
        reach = reach.max(used.offset + used.bytes);
    }
    let slot = |group: Vec<SlotUse>| {
        let SlotUse { offset, bytes, .. } = *group.iter().find(|it| it.writes)?;
        let fits = |it: &SlotUse| {
            it.offset == offset && !it.is_awkward && (it.bytes == bytes || (it.bytes < bytes && !it.writes))
        };
        let is_word = matches!(bytes, 4 | 8) && offset % 4 == 0 && offset + bytes <= 0;
        (is_word && group.iter().all(fits)).then_some((Slot { offset, bytes: bytes as u8 }, group))
    };
    overlapping.into_iter().rev().filter_map(slot).take(SlotSet::BITS as usize).collect()
}

impl Walk<'_> {
    /// Whether the block is entered and left only in ways that can be followed.
    fn is_orderly(&self, id: BlockId) -> bool {
        let (graph, block) = (self.graph, &self.graph.blocks[id]);
        let leaves_plainly = match block.exit {
            Exit::Call(Some(callee)) => {
                !graph.drops_return_address(callee) && !graph.pops_return_address(graph.last_of(block))
            }
            Exit::IndirectJump | Exit::ReturnAsJump => false,
            Exit::Plain | Exit::Jump(_) => block.next.is_none_or(|next| self.doors.stays(graph, id, next)),
            _ => true,
        };
        leaves_plainly && (!self.doors.is_door(graph, id) || self.doors.is_start(graph, id))
    }

    fn successors(&self, position: usize) -> impl Iterator<Item = usize> {
        let (id, block) = (self.blocks[position], &self.graph.blocks[self.blocks[position]]);
        let target = if let Exit::Jump(target) = block.exit { target } else { None };
        let onward = target.into_iter().chain(block.next);
        onward
            .filter(move |&next| self.doors.stays(self.graph, id, next))
            .filter_map(|next| self.blocks.binary_search(&next).ok())
    }

    fn starts(&self) -> impl Iterator<Item = usize> {
        (0..self.blocks.len()).filter(|&position| self.doors.is_start(self.graph, self.blocks[position]))
    }

    /// The depth before each instruction of each block and after its last, and every use of the frame.
    fn follow_pointers(&self) -> Option<(Vec<Vec<i32>>, Vec<SlotUse>)> {
        let mut factory = InstructionInfoFactory::new();
        let (mut depths, mut uses) = (vec![Vec::new(); self.blocks.len()], Vec::new());
        let mut at_start = vec![None; self.blocks.len()];
        let mut pending: Vec<_> = self.starts().map(|start| (start, Pointers::default())).collect();
        while let Some((position, mut pointers)) = pending.pop() {
            match at_start[position].replace(pointers) {
                Some(known) if known == pointers => continue,
                Some(_) => return None,
                None => {}
            }
            for index in self.graph.blocks[self.blocks[position]].instructions.clone() {
                depths[position].push(pointers.stack);
                pointers = pointers.step(self.graph, index, &mut factory, &mut uses)?;
            }
            depths[position].push(pointers.stack);
            pending.extend(self.successors(position).map(|next| (next, pointers)));
        }
        at_start.iter().all(Option::is_some).then_some((depths, uses))
    }

    /// The contents at the end of each block, and the slots that some load may find unwritten.
    fn follow_contents(
        &self,
        slots: &[(Slot, Vec<SlotUse>)],
        depths: &[Vec<i32>],
    ) -> (Vec<Contents>, SlotSet) {
        let numbered = || slots.iter().zip((0..).map(|number| 1 << number));
        let uses: FxHashMap<usize, (SlotUse, SlotSet)> = numbered()
            .flat_map(|((_, uses), bit)| uses.iter().map(move |&it| (it.index, (it, bit))))
            .collect();
        let within = |depth: i32| -> SlotSet {
            numbered().filter(|((slot, _), _)| slot.offset >= -depth).map(|(_, bit)| bit).sum()
        };
        let mut at_start = vec![None; self.blocks.len()];
        let (mut at_end, mut unproven) = (vec![Contents::default(); self.blocks.len()], 0);
        let mut pending: Vec<_> = self.starts().map(|start| (start, Contents::default())).collect();
        while let Some((position, arriving)) = pending.pop() {
            let mut now = at_start[position].map_or(arriving, |known: Contents| known.joined(arriving));
            if at_start[position].replace(now) == Some(now) {
                continue;
            }
            let block = &self.graph.blocks[self.blocks[position]];
            let mut last_depth = None;
            for (index, &depth) in (block.instructions.start..).zip(&depths[position]) {
                // A signal handler may overwrite what lies beyond the red zone.
                if last_depth.replace(depth) != Some(depth) {
                    now = now.limited_to(within(depth + RED_ZONE as i32));
                }
                if let Some(&(used, bit)) = uses.get(&index).filter(|_| index < block.instructions.end) {
                    let is_beyond = used.offset < -(depth + RED_ZONE as i32);
                    unproven |= if is_beyond || (used.reads && now.certain & bit == 0) { bit } else { 0 };
                    now = if used.writes { now.with(bit) } else { now };
                }
            }
            let is_call = matches!(block.exit, Exit::Call(_) | Exit::IndirectCall);
            at_end[position] = if is_call { now.limited_to(within(last_depth.unwrap_or(0))) } else { now };
            let leaving = Contents { changed: if is_call { 0 } else { now.changed }, ..at_end[position] };
            pending.extend(self.successors(position).map(|next| (next, leaving)));
        }
        (at_end, unproven)
    }
}

impl Contents {
    fn joined(self, other: Self) -> Self {
        Self {
            certain: self.certain & other.certain,
            filled: self.filled | other.filled,
            changed: self.changed | other.changed,
        }
    }

    fn limited_to(self, kept: SlotSet) -> Self {
        Self { certain: self.certain & kept, filled: self.filled & kept, changed: self.changed & kept }
    }

    fn with(self, written: SlotSet) -> Self {
        Self {
            certain: self.certain | written,
            filled: self.filled | written,
            changed: self.changed | written,
        }
    }
}

impl Pointers {
    /// How far below the return address a register points, if it points into the frame.
    fn depth_of(self, register: Register) -> Option<i32> {
        match register.full_register() {
            Register::RSP => Some(self.stack),
            Register::RBP => self.frame,
            _ => None,
        }
    }

    /// The offset of the memory operand from the return address. `None` if it is not a fixed one.
    fn offset_of(self, instruction: &Instruction) -> Option<i32> {
        let displacement = i16::try_from(instruction.memory_displacement64() as i64).ok()?;
        let is_fixed = instruction.memory_base().is_gpr64()
            && instruction.memory_index() == Register::None
            && !matches!(instruction.segment_prefix(), Register::FS | Register::GS);
        Some(i32::from(displacement) - self.depth_of(instruction.memory_base()).filter(|_| is_fixed)?)
    }

    /// The pointers after an instruction that only moves one of them.
    fn adjusted(self, instruction: &Instruction) -> Option<Self> {
        let amount = || i16::try_from(instruction.try_immediate(1).ok()? as i64).ok().map(i32::from);
        let stack = match (instruction.mnemonic(), instruction.op0_register(), instruction.op1_register()) {
            (Mnemonic::Mov, Register::RBP, Register::RSP) => {
                return Some(Self { frame: Some(self.stack), ..self });
            }
            (Mnemonic::Mov, Register::RSP, Register::RBP) => self.frame?,
            (Mnemonic::Sub, Register::RSP, _) => self.stack + amount()?,
            (Mnemonic::Add, Register::RSP, _) => self.stack - amount()?,
            (Mnemonic::Lea, Register::RSP, _) => -self.offset_of(instruction)?,
            _ => return None,
        };
        Some(Self { stack, ..self })
    }

    /// Goes past one instruction, and adds its uses of the frame.
    fn step(
        self,
        graph: &Graph,
        index: usize,
        factory: &mut InstructionInfoFactory,
        uses: &mut Vec<SlotUse>,
    ) -> Option<Self> {
        use Mnemonic::*;
        let instruction = &graph.instructions[index];
        let is_sane = |pointers: &Self| (0..DEEPEST).contains(&pointers.stack);
        if let Some(adjusted) = self.adjusted(instruction) {
            return Some(adjusted).filter(is_sane);
        } else if instruction.mnemonic() == Nop {
            return Some(self);
        }
        let operands = || 0..instruction.op_count();
        let memory = operands().find(|&operand| instruction.op_kind(operand) == OpKind::Memory);
        let is_pop = instruction.code() == Code::Pop_r64 && instruction.op0_register() != Register::RSP;
        if !is_pop && operands().any(|operand| self.depth_of(instruction.op_register(operand)).is_some()) {
            return None;
        }
        let mut note = |offset: i32, bytes: usize, reads: bool, writes: bool, is_awkward: bool| {
            uses.push(SlotUse { index, offset, bytes: bytes as i32, reads, writes, is_awkward });
        };
        let addressing = [instruction.memory_base(), instruction.memory_index()];
        if let Some(operand) = memory.filter(|_| addressing.iter().any(|&it| self.depth_of(it).is_some())) {
            let (bytes, access) =
                (instruction.memory_size().size(), factory.info(instruction).op_access(operand));
            if bytes == 0 || matches!(instruction.mnemonic(), Lea | Pop | Bt | Bts | Btr | Btc) {
                return None;
            }
            let is_awkward = instruction.is_stack_instruction()
                || !matches!(access, OpAccess::Read | OpAccess::Write | OpAccess::ReadWrite);
            note(
                self.offset_of(instruction)?,
                bytes,
                access != OpAccess::Write,
                access != OpAccess::Read,
                is_awkward,
            );
        }
        let is_awkward = memory.is_some() || matches!(instruction.mnemonic(), Pushfq | Popfq);
        let stack = match (instruction.mnemonic(), instruction.stack_pointer_increment()) {
            (Push | Pushfq, -8) => {
                note(-self.stack - 8, 8, false, true, is_awkward);
                self.stack + 8
            }
            (Pop | Popfq, 8) if instruction.op0_register() != Register::RSP => {
                note(-self.stack, 8, true, false, is_awkward);
                self.stack - 8
            }
            (Leave, _) if instruction.code() == Code::Leaveq => {
                note(-self.frame?, 8, true, false, false);
                self.frame? - 8
            }
            (Call, -8) => self.stack,
            (Ret, 8) if self.stack == 0 => 0,
            _ if graph.effects[index].touched().intersects(Gpr::RSP)
                && instruction.is_stack_instruction() =>
            {
                return None;
            }
            _ => self.stack,
        };
        let frame = self.frame.filter(|_| !graph.effects[index].writes.intersects(Gpr::RBP));
        Some(Self { stack, frame }).filter(is_sane)
    }
}
