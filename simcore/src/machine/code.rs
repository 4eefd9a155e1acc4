//! Keeps decoded instructions by address, and forgets them when their bytes change.

use std::ops::Range;

use iced_x86::{DecoderError, DecoderOptions};
use rustc_hash::FxHashMap;

use super::Trap;
use super::decode::{Decoded, Decoder};
use super::memory::{EXECUTE, Memory, WRITE};
use super::symbols::Origin;

const LONGEST_INSTRUCTION: usize = 15;
/// The address of an instruction that must be looked up the slow way. No code can be there.
const NO_SHORTCUT: u64 = u64::MAX;

/// Names a decoded instruction for the whole run. Ids count up from zero.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct CodeId(pub u32);

pub struct Code {
    pub decoder: Decoder,
    decoded: Vec<Decoded>,
    origins: Vec<Origin>,
    /// The address of each instruction that is still current, and cannot be overwritten.
    shortcuts: Vec<u64>,
    by_address: FxHashMap<u64, CodeId>,
    /// The bytes of instructions on writable pages, which each fetch compares.
    writable: FxHashMap<u64, Vec<u8>>,
    /// For each instruction, the one last fetched after it, which is likely to follow again.
    successors: Vec<CodeId>,
    last: usize,
}

impl std::ops::Index<CodeId> for Code {
    type Output = Decoded;

    fn index(&self, id: CodeId) -> &Decoded {
        &self.decoded[id.0 as usize]
    }
}

impl Code {
    pub fn new(decoder: Decoder) -> Self {
        let (by_address, writable) = Default::default();
        Self {
            decoder,
            decoded: vec![],
            origins: vec![],
            shortcuts: vec![],
            by_address,
            writable,
            successors: vec![],
            last: 0,
        }
    }

    pub fn origin(&self, id: CodeId) -> &Origin {
        &self.origins[id.0 as usize]
    }

    #[inline]
    pub fn fetch(&mut self, address: u64, memory: &mut Memory) -> Result<CodeId, Trap> {
        if let Some(&id) = self.successors.get(self.last)
            && self.shortcuts[id.0 as usize] == address
            && address != NO_SHORTCUT
        {
            self.last = id.0 as usize;
            return Ok(id);
        }
        self.look_up(address, memory)
    }

    #[inline(never)]
    fn look_up(&mut self, address: u64, memory: &mut Memory) -> Result<CodeId, Trap> {
        let id = match self.by_address.get(&address) {
            Some(&id) if self.shortcuts[id.0 as usize] == address => id,
            _ => self.decode(address, memory)?,
        };
        self.successors[self.last] = id;
        self.last = id.0 as usize;
        Ok(id)
    }

    pub fn forget(&mut self, range: Range<u64>) {
        let range = range.start.saturating_sub(LONGEST_INSTRUCTION as u64)..range.end;
        self.shortcuts.iter_mut().filter(|it| range.contains(it)).for_each(|it| *it = NO_SHORTCUT);
        self.writable.retain(|address, _| !range.contains(address));
    }

    #[cold]
    fn decode(&mut self, address: u64, memory: &mut Memory) -> Result<CodeId, Trap> {
        let mut bytes: Vec<u8> = Vec::with_capacity(LONGEST_INSTRUCTION);
        let instruction = loop {
            let more = memory.rest_of_page(address + bytes.len() as u64, EXECUTE)?;
            bytes.extend(more.iter().take(LONGEST_INSTRUCTION - bytes.len()));
            if self.writable.get(&address).is_some_and(|known| bytes.starts_with(known)) {
                return Ok(self.by_address[&address]);
            }
            let mut decoder = iced_x86::Decoder::with_ip(64, &bytes, address, DecoderOptions::NONE);
            let instruction = decoder.decode();
            if decoder.last_error() != DecoderError::NoMoreBytes || bytes.len() == LONGEST_INSTRUCTION {
                break instruction;
            }
        };
        let id = CodeId(self.decoded.len() as u32);
        let ends = [address, instruction.next_ip() - 1];
        let writable = ends.into_iter().any(|at| memory.allows(at..at + 1, WRITE));
        if writable {
            if !instruction.is_invalid() {
                bytes.truncate(instruction.len());
            }
            self.writable.insert(address, bytes);
        }
        self.shortcuts.push(if writable { NO_SHORTCUT } else { address });
        self.decoded.push(self.decoder.decode(instruction));
        self.successors.push(id);
        self.origins.push(Origin::of(address, memory));
        self.by_address.insert(address, id);
        Ok(id)
    }
}
