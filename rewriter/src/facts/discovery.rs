//! Finds a module's instructions.
//!
//! Taking data for code does no harm: it is copied and never run, and the original bytes stay
//! readable. Missing code stops the program if it is reached. So the search errs towards code.

use std::collections::BTreeSet;
use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::facts::Frames;
use tacit_elf::{Image, Linkage, Symbol};

pub struct Discovered {
    /// In order of address. They overlap where a jump enters an instruction, as past a `lock` prefix.
    pub instructions: Vec<Instruction>,
    /// Where unwind entries and symbols say that functions start.
    pub function_starts: BTreeSet<u64>,
    /// Code addresses that the program holds as values.
    pub pointers: BTreeSet<u64>,
    /// The no-ops that lie between instructions, each with the address after the last of its run. A case
    /// of a switch may start with one.
    pub padding: FxHashMap<u64, u64>,
    /// As `Linkage::definitions_of_imports`.
    pub imports: FxHashMap<u64, Option<u64>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Byte {
    Unknown,
    Start,
    Inside,
    /// Inside an instruction that only a guess led to. It does not speak against another guess.
    InsideGuess,
}

struct Search<'a> {
    image: &'a Image<'a>,
    /// One for each of the image's code ranges.
    decoders: Vec<Decoder<'a>>,
    bytes: Vec<Byte>,
    instructions: Vec<Instruction>,
    /// Values that may be code addresses, still to be tried.
    candidates: Vec<u64>,
    function_ends: FxHashSet<u64>,
    padding: FxHashMap<u64, u64>,
}

pub fn discover(
    image: &Image,
    linkage: &Linkage,
    frames: &Frames,
    executed: impl Iterator<Item = u64>,
) -> Discovered {
    let decoder = |range: &Range<u64>| Decoder::new(64, image.bytes_from(range.start), DecoderOptions::NONE);
    let mut search = Search {
        image,
        decoders: image.code_ranges.iter().map(decoder).collect(),
        bytes: vec![Byte::Unknown; (image.text.end - image.text.start) as usize],
        padding: FxHashMap::default(),
        instructions: Vec::new(),
        candidates: linkage.pointers.clone(),
        function_ends: frames.frames.iter().map(|frame| frame.range().end).collect(),
    };
    let symbols = || linkage.symbols.iter().copied().chain(image.static_symbols());
    let is_function = |symbol: &Symbol| symbol.is_function && symbol.is_defined;
    let described = frames.frames.iter().map(|frame| frame.range().start);
    let mut function_starts: BTreeSet<_> =
        described.chain(symbols().filter(is_function).map(|symbol| symbol.address)).collect();
    function_starts.insert(image.entry());

    let pads = frames.frames.iter().flat_map(|frame| frame.landing_pads());
    function_starts
        .iter()
        .copied()
        .chain(pads)
        .chain(executed)
        .for_each(|root| search.descend(root, Byte::Inside));
    // What lies within a described function is far more likely code than a word of data is a pointer to it.
    frames.frames.iter().for_each(|frame| search.sweep_gaps(frame.range(), Byte::Inside));
    search.candidates.extend(linkage.symbols.iter().map(|symbol| symbol.address).chain([image.entry()]));
    if !image.is_position_independent() {
        search.candidates.extend(words_in_data(image));
    }
    let mut pointers = BTreeSet::new();
    search.try_candidates(&mut pointers);
    image.code_ranges.iter().for_each(|range| search.sweep_gaps(range.clone(), Byte::InsideGuess));
    search.try_candidates(&mut pointers);

    function_starts.retain(|&address| search.byte(address) == Some(Byte::Start));
    pointers.retain(|&address| search.byte(address) == Some(Byte::Start));
    let mut padding = std::mem::take(&mut search.padding);
    padding.retain(|&nop, &mut next| {
        search.byte(nop) != Some(Byte::Start) && search.byte(next) == Some(Byte::Start)
    });
    search.instructions.sort_unstable_by_key(Instruction::ip);
    Discovered {
        instructions: search.instructions,
        function_starts,
        pointers,
        padding,
        imports: linkage.definitions_of_imports(),
    }
}

/// Without relocations, any aligned word may be a pointer.
fn words_in_data(image: &Image) -> impl Iterator<Item = u64> {
    let addresses = image
        .loadable()
        .flat_map(|segment| (segment.address.next_multiple_of(8)..segment.file_range().end).step_by(8));
    addresses.filter_map(|address| image.word(address)).filter(|word| image.text.contains(word))
}

/// Whether the next instruction can run after this one.
pub fn falls_through(instruction: &Instruction) -> bool {
    use FlowControl::*;
    !matches!(instruction.flow_control(), UnconditionalBranch | IndirectBranch | Return | Exception)
        && instruction.mnemonic() != Mnemonic::Hlt
}

pub fn direct_target(instruction: &Instruction) -> Option<u64> {
    (instruction.op_count() == 1 && instruction.op0_kind() == OpKind::NearBranch64)
        .then(|| instruction.near_branch64())
}

/// The addresses that an instruction makes values of.
pub fn addresses_taken(instruction: &Instruction, image: &Image) -> Option<u64> {
    if instruction.mnemonic() == Mnemonic::Lea && instruction.is_ip_rel_memory_operand() {
        return Some(instruction.ip_rel_memory_address());
    }
    let moves =
        matches!(instruction.mnemonic(), Mnemonic::Mov | Mnemonic::Push) && !image.is_position_independent();
    moves.then(|| instruction.try_immediate(instruction.op_count() - 1).ok()).flatten()
}

/// Whether an application would contain this instruction.
fn is_plausible(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    let is_odd = matches!(instruction.mnemonic(), Retf | Iret | Iretd | Iretq | Int | Int1 | Enter)
        || instruction.is_call_far_indirect()
        || instruction.is_jmp_far_indirect()
        || (instruction.is_privileged() && instruction.mnemonic() != Hlt)
        // What two zero bytes decode to.
        || (instruction.code() == iced_x86::Code::Add_rm8_r8 && instruction.len() == 2 && instruction.memory_base() == iced_x86::Register::RAX);
    !instruction.is_invalid() && !is_odd
}

impl Search<'_> {
    fn byte(&self, address: u64) -> Option<Byte> {
        self.image.code_range(address).map(|_| self.bytes[(address - self.image.text.start) as usize])
    }

    fn decode(&mut self, address: u64) -> Instruction {
        let ranges = &self.image.code_ranges;
        let Some(index) = ranges.iter().position(|range| range.contains(&address)) else {
            return Instruction::default();
        };
        let decoder = &mut self.decoders[index];
        decoder.set_ip(address);
        match decoder.set_position((address - ranges[index].start) as usize) {
            Ok(()) => decoder.decode(),
            Err(_) => Instruction::default(),
        }
    }

    /// Takes everything reachable from `root` for code, and marks its inner bytes with `inside`.
    fn descend(&mut self, root: u64, inside: Byte) {
        let mut pending = vec![root];
        while let Some(address) = pending.pop() {
            if self.byte(address).is_none_or(|byte| byte == Byte::Start) {
                continue;
            }
            let instruction = self.decode(address);
            if instruction.is_invalid() {
                continue;
            }
            let bytes = &mut self.bytes[(address - self.image.text.start) as usize..][..instruction.len()];
            bytes.iter_mut().filter(|byte| **byte == Byte::Unknown).for_each(|byte| *byte = inside);
            bytes[0] = Byte::Start;
            pending.extend(direct_target(&instruction));
            // A call that ends a function does not return, and padding follows it.
            let goes_on = falls_through(&instruction)
                && !(instruction.mnemonic() == Mnemonic::Call
                    && self.function_ends.contains(&instruction.next_ip()));
            pending.extend(goes_on.then(|| instruction.next_ip()));
            self.candidates.extend(addresses_taken(&instruction, self.image));
            self.instructions.push(instruction);
        }
    }

    /// Whether the instructions near `root` are plausible, and fit with the code already found.
    fn looks_like_code(&mut self, root: u64) -> bool {
        const ENOUGH: usize = 400;
        let (mut pending, mut seen) = (vec![root], FxHashSet::default());
        while let Some(address) = pending.pop() {
            match self.byte(address) {
                Some(Byte::Unknown | Byte::InsideGuess) if seen.insert(address) => {}
                Some(Byte::Inside) | None => return false,
                Some(_) => continue,
            }
            let instruction = self.decode(address);
            if !is_plausible(&instruction) {
                return false;
            }
            if seen.len() > ENOUGH {
                break;
            }
            pending.extend(direct_target(&instruction));
            // A call may not return, and then anything may follow it.
            let is_call = matches!(instruction.flow_control(), FlowControl::Call | FlowControl::IndirectCall);
            pending.extend((falls_through(&instruction) && !is_call).then(|| instruction.next_ip()));
        }
        true
    }

    fn try_candidates(&mut self, pointers: &mut BTreeSet<u64>) {
        while let Some(address) = self.candidates.pop() {
            if self.byte(address).is_some() && pointers.insert(address) && self.looks_like_code(address) {
                self.descend(address, Byte::InsideGuess);
            }
        }
    }

    /// Finds the cases of jump tables, and assembly that nothing is known to refer to.
    fn sweep_gaps(&mut self, range: Range<u64>, inside: Byte) {
        let (mut address, mut nops) = (range.start, Vec::new());
        while address < range.end {
            let instruction = (self.byte(address) == Some(Byte::Unknown)).then(|| self.decode(address));
            if let Some(nop) = instruction.filter(|it| it.mnemonic() == Mnemonic::Nop) {
                nops.push(address);
                address = nop.next_ip();
                continue;
            }
            self.padding.extend(nops.drain(..).map(|nop| (nop, address)));
            match instruction {
                Some(found) if found.mnemonic() != Mnemonic::Int3 && self.looks_like_code(address) => {
                    self.descend(address, inside)
                }
                Some(found) if found.mnemonic() != Mnemonic::Int3 => {
                    address = (address + 1).next_multiple_of(16)
                }
                _ => address += 1,
            }
        }
    }
}
