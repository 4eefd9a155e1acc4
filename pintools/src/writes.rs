//! Delivers the contents of written memory, in order with the runs that wrote it.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use crate::decode::{Decoder, as_bytes, is_writes_header};
use crate::{Error, Event, Observer, Origin, Run, Runs};

/// The unit in which memory is encrypted.
pub const BLOCK_BYTES: usize = 16;
const ENTRY_HEADER_WORDS: usize = 4;

/// One store, or at most 4 KiB of a string instruction's.
#[derive(Clone, Copy, Debug)]
pub struct Write<'a> {
    /// The address of the instruction that wrote.
    pub instruction: u64,
    /// The first byte written.
    pub address: u64,
    /// How many were.
    pub bytes: usize,
    /// Whether it wrote behind `gs`, as masked code does to a mask.
    pub uses_gs: bool,
    /// The aligned blocks that it touches.
    pub before: &'a [[u8; BLOCK_BYTES]],
    /// The same blocks afterwards.
    pub after: &'a [[u8; BLOCK_BYTES]],
}

/// Receives every event and run, and after each run its writes. Every run has `rsp` at offset 0.
pub trait WriteObserver {
    /// Anything but a run or a write.
    fn event(&mut self, origin: Origin, event: Event<'_>);
    /// One execution of a block.
    fn run(&mut self, origin: Origin, run: Run<'_>);
    /// A write of the last run.
    fn write(&mut self, origin: Origin, write: Write<'_>);
}

/// A second observer of a traced program, beside the one that its tracer feeds.
#[derive(Clone)]
pub struct WriteWatch {
    /// Receives the events, runs and writes.
    pub observer: Rc<RefCell<dyn WriteObserver>>,
    /// Fixes the clocks and the C library's own random numbers. Addresses are fixed in any case.
    pub is_repeatable: bool,
}

/// The entries of a thread's `writes` messages, which arrive ahead of the message with their runs.
#[derive(Default)]
struct Waiting {
    messages: VecDeque<Vec<u64>>,
    /// In the first message.
    next_word: usize,
}

pub(crate) struct WriteReader {
    watch: WriteWatch,
    decoder: Decoder,
    waiting: HashMap<u64, Waiting>,
}

impl WriteReader {
    pub fn new(watch: WriteWatch) -> Self {
        Self { watch, decoder: Decoder::default(), waiting: HashMap::new() }
    }

    pub fn message(&mut self, message: &[u64]) -> Result<(), Error> {
        let &[ids, header, ref entries @ ..] = message else { return Ok(()) };
        if is_writes_header(header) {
            self.waiting.entry(ids).or_default().messages.push_back(entries.to_vec());
            return Ok(());
        }
        let mut merger = Merger {
            observer: &mut *self.watch.observer.borrow_mut(),
            waiting: self.waiting.remove(&ids).unwrap_or_default(),
            message_start: message.as_ptr().addr(),
            is_malformed: false,
        };
        self.decoder.message(message, &mut merger)?;
        self.decoder.new_processes.clear();
        merger.deliver_up_to(Origin::from_word(ids), usize::MAX);
        if merger.is_malformed { Err(Error::Malformed("an invalid write")) } else { Ok(()) }
    }
}

struct Merger<'a> {
    observer: &'a mut dyn WriteObserver,
    waiting: Waiting,
    message_start: usize,
    is_malformed: bool,
}

/// Returns the write, how many words of the runs' message precede it, and its own length in words.
fn parse(entries: &[u64]) -> Option<(Write<'_>, usize, usize)> {
    let (&[position, instruction, address, bytes], rest) = entries.split_first_chunk()?;
    let bytes = usize::from(u16::try_from(bytes).ok()?);
    address.checked_add((bytes + BLOCK_BYTES) as u64)?;
    let blocks = (address as usize % BLOCK_BYTES + bytes).div_ceil(BLOCK_BYTES);
    let contents = rest.get(..2 * blocks * BLOCK_BYTES / 8)?;
    let (before, after) = as_bytes(contents).as_chunks().0.split_at(blocks);
    let write = Write { instruction, address, bytes, uses_gs: position >> 32 != 0, before, after };
    Some((write, position as u32 as usize, ENTRY_HEADER_WORDS + contents.len()))
}

impl Merger<'_> {
    fn deliver_up_to(&mut self, origin: Origin, limit: usize) {
        let Waiting { messages, next_word } = &mut self.waiting;
        while let Some(entries) = messages.front().map(|message| &message[*next_word..]) {
            match parse(entries) {
                Some((_, position, _)) if position > limit => return,
                Some((write, _, words)) => {
                    self.observer.write(origin, write);
                    *next_word += words;
                }
                None => {
                    self.is_malformed |= !entries.is_empty();
                    messages.pop_front();
                    *next_word = 0;
                }
            }
        }
    }

    fn run(&mut self, origin: Origin, run: Run<'_>) {
        let end = (run.words.as_ptr_range().end.addr() - self.message_start) / 8;
        self.deliver_up_to(origin, end - 1);
        self.observer.run(origin, run);
        self.deliver_up_to(origin, end);
    }
}

impl Observer for Merger<'_> {
    fn event(&mut self, origin: Origin, event: Event<'_>) {
        match event {
            Event::Fault { run, .. } => self.run(origin, run),
            _ => self.observer.event(origin, event),
        }
    }

    fn runs(&mut self, origin: Origin, runs: &mut Runs) {
        runs.for_each(|run| self.run(origin, run));
    }
}
