//! Turns the client's messages into events.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::event::{
    Answer, Block, Capture, Captured, Direction, Event, File, FileId, Observer, Origin, Outreach, Request,
    Run, StringCall, Syscall,
};
use crate::{Error, SocketAddress};

const STREAM_VERSION: u64 = 1;
const RECORD_FLAG: u64 = 1 << 63;
/// Threads define blocks concurrently, so ids may arrive out of order, but not by much.
const MAX_ID_GAP: usize = 1 << 16;

/// `PIECE_BYTES` in requests.c.
const MAX_ANSWER_BYTES: u64 = 4096;

/// `enum record_kind` in client.h.
mod kind {
    pub const PROGRAM: u8 = 1;
    pub const MAPPING: u8 = 2;
    pub const ARGUMENT: u8 = 3;
    pub const VARIABLE: u8 = 4;
    pub const BLOCK: u8 = 5;
    pub const FAULT: u8 = 6;
    pub const THREAD_START: u8 = 7;
    pub const THREAD_EXIT: u8 = 8;
    pub const FORKING: u8 = 9;
    pub const FORKED: u8 = 10;
    pub const SYSCALL_ENTRY: u8 = 11;
    pub const SYSCALL_EXIT: u8 = 12;
    pub const OPENING: u8 = 13;
    pub const CHANNEL: u8 = 14;
    pub const SIGNAL: u8 = 15;
    pub const SIGNAL_RETURN: u8 = 16;
    pub const VALUE: u8 = 17;
    pub const WRITES: u8 = 18;
    pub const REDIRECTION: u8 = 19;
    pub const REQUEST: u8 = 20;
    pub const LOOKUP: u8 = 21;
    pub const ADDRESS: u8 = 22;
    pub const BUSY_PORT: u8 = 23;
    pub const STRINGS: u8 = 24;
}

const FAULT_HEADER: u64 = RECORD_FLAG | 2 << 8 | kind::FAULT as u64;

/// The words in a run of each block, its id included. Zero for an id that is not defined.
type RunLengths = Vec<u16>;

/// A fork whose child has yet to report.
struct Fork {
    lengths: RunLengths,
    /// The thread that is in the call, until it returns.
    caller: Option<Origin>,
    /// What other threads defined meanwhile, which the child may have inherited.
    late_blocks: Vec<Block>,
}

#[derive(Default)]
pub struct Decoder {
    processes: HashMap<u32, RunLengths>,
    forks: HashMap<u64, Fork>,
    calls_in_progress: HashMap<Origin, Syscall>,
    /// Processes whose first event has arrived since the owner last emptied this.
    pub new_processes: Vec<u32>,
    /// Answers that the owner has yet to put on the shelf, each with its slot.
    pub answers: Vec<(u64, Answer)>,
}

/// Yields runs up to the first record of another kind, or the first run that a fault cut short.
pub struct Runs<'a> {
    rest: &'a [u64],
    lengths: &'a [u16],
}

impl<'a> Runs<'a> {
    /// The rest of the message, for an observer that reads runs itself. Records of other kinds may follow them.
    #[inline]
    pub fn words(&self) -> &'a [u64] {
        self.rest
    }

    /// Passes over whole runs, each of which another run follows.
    #[inline]
    pub fn skip_words(&mut self, words: usize) {
        self.rest = &self.rest[words..];
    }

    /// The block of the next run.
    #[inline]
    pub fn next_block(&self) -> Option<u32> {
        self.peek().map(|(run, _)| run.block)
    }

    #[inline]
    fn peek(&self) -> Option<(Run<'a>, &'a [u64])> {
        let id = *self.rest.first()?;
        let (record, rest) = self.rest.split_at_checked(usize::from(*self.lengths.get(id as usize)?))?;
        Some((Run { block: id as u32, words: record.get(1..)? }, rest))
    }
}

impl<'a> Iterator for Runs<'a> {
    type Item = Run<'a>;

    #[inline]
    fn next(&mut self) -> Option<Run<'a>> {
        let (run, rest) = self.peek().filter(|(_, rest)| rest.first() != Some(&FAULT_HEADER))?;
        self.rest = rest;
        Some(run)
    }
}

impl Decoder {
    pub fn message(&mut self, message: &[u64], observer: &mut impl Observer) -> Result<(), Error> {
        let (&ids, mut rest) = message.split_first().ok_or(Error::Malformed("an empty message"))?;
        let origin = Origin::from_word(ids);
        while let Some(&header) = rest.first() {
            if header & RECORD_FLAG == 0 {
                rest = &rest[self.runs(origin, rest, observer)?..];
                continue;
            }
            let length = (header >> 8) as u32 as usize;
            let body = rest.get(1..length).ok_or(Error::Malformed("a record that overruns its message"))?;
            self.record(origin, header as u8, body, observer).ok_or(Error::Malformed("an invalid record"))?;
            rest = &rest[length..];
        }
        Ok(())
    }

    /// Returns how many words the runs at the start of `rest` take.
    fn runs(&self, origin: Origin, rest: &[u64], observer: &mut impl Observer) -> Result<usize, Error> {
        let lengths = self.processes.get(&origin.process).ok_or(Error::Malformed("an unknown process"))?;
        let mut runs = Runs { rest, lengths };
        observer.runs(origin, &mut runs);
        runs.by_ref().for_each(drop);
        match runs.peek() {
            Some((run, &[_, address, ref after @ ..])) => {
                observer.event(origin, Event::Fault { run, address });
                runs.rest = after;
            }
            _ if runs.rest.first().is_some_and(|header| header & RECORD_FLAG == 0) => {
                return Err(Error::Malformed("a run of an unknown block"));
            }
            _ => {}
        }
        Ok(rest.len() - runs.rest.len())
    }

    fn record(&mut self, origin: Origin, kind: u8, body: &[u64], observer: &mut impl Observer) -> Option<()> {
        let (block, call);
        let event = match (kind, body) {
            (kind::PROGRAM, &[STREAM_VERSION, length, ref tail @ ..]) => {
                self.start_process(origin, RunLengths::new());
                Event::Program { path: Path::new(text(tail, length)?) }
            }
            (kind::MAPPING, &[address, offset, length, ref tail @ ..]) => {
                Event::Mapping { address, offset, path: Path::new(text(tail, length)?) }
            }
            (kind::ARGUMENT, &[index, address, length]) => {
                Event::Argument { index, bytes: span(address, length) }
            }
            (kind::VARIABLE, &[address, length, name_length, ref tail @ ..]) => {
                Event::Variable { name: text(tail, name_length)?, value: span(address, length) }
            }
            (kind::BLOCK, _) => {
                block = parse_block(body)?;
                self.define(origin, &block)?;
                let is_under_way =
                    |fork: &&mut Fork| fork.caller.is_some_and(|it| it.process == origin.process);
                self.forks
                    .values_mut()
                    .filter(is_under_way)
                    .for_each(|fork| fork.late_blocks.push(block.clone()));
                Event::Block(&block)
            }
            // A fault outside every run, such as a jump to unmapped memory, cuts nothing short.
            (kind::FAULT, [_]) => return Some(()),
            // These are for the `WriteReader`.
            (kind::WRITES, _) => return Some(()),
            (kind::THREAD_START, &[is_vfork]) => Event::ThreadStart { is_vfork: is_vfork != 0 },
            (kind::THREAD_EXIT, []) => {
                self.calls_in_progress.remove(&origin);
                Event::ThreadExit
            }
            (kind::FORKING, &[fork]) => {
                let lengths = self.processes.get(&origin.process)?.clone();
                self.forks.insert(fork, Fork { lengths, caller: Some(origin), late_blocks: Vec::new() });
                Event::Forking { fork }
            }
            (kind::FORKED, &[fork]) => {
                let Fork { lengths, late_blocks, .. } = self.forks.remove(&fork)?;
                self.start_process(origin, lengths);
                observer.event(origin, Event::Forked { fork });
                for block in &late_blocks {
                    self.define(origin, block)?;
                    observer.event(origin, Event::Block(block));
                }
                return Some(());
            }
            (kind::SYSCALL_ENTRY, _) => Event::SyscallEntry(
                self.calls_in_progress.entry(origin).insert_entry(syscall(body)?).into_mut(),
            ),
            (kind::SYSCALL_EXIT, &[result]) => {
                self.forks.values_mut().for_each(|fork| _ = fork.caller.take_if(|caller| *caller == origin));
                // The child of a fork leaves a call that its parent entered.
                let Some(entered) = self.calls_in_progress.remove(&origin) else { return Some(()) };
                call = entered;
                Event::SyscallExit { call: &call, result: result as i64 }
            }
            (kind::OPENING, &[fd, length, ref tail @ ..]) => {
                Event::Opened { fd: fd as i32, path: Path::new(text(tail, length)?) }
            }
            (kind::CHANNEL, &[device, inode, peer_device, peer_inode]) => Event::Channel {
                ends: [FileId { device, inode }, FileId { device: peer_device, inode: peer_inode }],
            },
            (kind::SIGNAL, &[number, frame]) => Event::Signal { number: number as i32, frame },
            // By now the handler has popped its return address.
            (kind::SIGNAL_RETURN, &[stack]) => Event::SignalReturn { frame: stack.wrapping_sub(8) },
            (kind::REDIRECTION, &[from, to]) => {
                observer.redirection(origin, from, to);
                return Some(());
            }
            (kind::REQUEST, &[topic, slot, address, length, ref tail @ ..]) => {
                let answer = observer.request(origin, request(topic, span(address, length), tail)?);
                self.answers.extend((slot != u64::MAX).then_some((slot, answer)));
                return Some(());
            }
            (kind::LOOKUP | kind::ADDRESS | kind::BUSY_PORT, _) => {
                outreach(kind, body)?.into_iter().for_each(|it| observer.outreach(origin, it));
                return Some(());
            }
            (kind::STRINGS, &[first, first_bytes, second, second_bytes, second_width, has_limit]) => {
                let call = StringCall {
                    strings: [span(first, first_bytes), span(second, second_bytes)],
                    argument_bytes: [8, second_width as u8, if has_limit == 0 { 0 } else { 8 }],
                };
                observer.string_call(origin, &call);
                return Some(());
            }
            (kind::VALUE, &[index, address, length]) => {
                Event::Value { index: index as usize, bytes: span(address, length) }
            }
            _ => return None,
        };
        observer.event(origin, event);
        Some(())
    }

    fn start_process(&mut self, origin: Origin, lengths: RunLengths) {
        self.processes.insert(origin.process, lengths);
        self.calls_in_progress.retain(|caller, _| caller.process != origin.process);
        self.new_processes.push(origin.process);
    }

    fn define(&mut self, origin: Origin, block: &Block) -> Option<()> {
        let lengths = self.processes.get_mut(&origin.process)?;
        let index = Some(block.id as usize).filter(|&index| index < lengths.len() + MAX_ID_GAP)?;
        lengths.resize(lengths.len().max(index + 1), 0);
        let words = |capture: &Capture| if let Captured::Vector(_) = capture.register { 4 } else { 1 };
        lengths[index] = block.captures.last().map_or(0, |last| last.word + words(last)).checked_add(1)?;
        Some(())
    }
}

fn parse_block(body: &[u64]) -> Option<Block> {
    let (&[id, address, capture_count, code_bytes], tail) = body.split_first_chunk()?;
    let (capture_words, code) = tail.split_at_checked(capture_count as usize)?;
    let mut captures = Vec::new();
    let mut word = 0u16;
    for &entry in capture_words {
        let (bank, mut registers) = ((entry >> 46) as u8 & 3, entry >> 16 & !(3 << 30));
        while registers != 0 {
            let (register, words) = match registers.trailing_zeros() as u8 {
                number @ 0..16 => (Captured::General(number), 1),
                16 => (Captured::FsBase, 1),
                17 => (Captured::GsBase, 1),
                18 => (Captured::CONDITION, 1),
                19 => (Captured::MEMORY_WORD, 1),
                bit @ 20..22 => (Captured::memory_half(bit == 21), 4),
                bit @ 22..30 => (Captured::opmask(bit - 22), 1),
                bit @ 32..48 => (Captured::Vector(16 * bank + bit - 32), 4),
                _ => return None,
            };
            captures.push(Capture { offset: entry as u16, register, word });
            word = word.checked_add(words)?;
            registers &= registers - 1;
        }
    }
    Some(Block { id: id as u32, address, code: text(code, code_bytes)?.as_bytes().to_vec(), captures })
}

/// `topic` is as in requests.c.
fn request(topic: u64, bytes: Range<u64>, tail: &[u64]) -> Option<Request<'_>> {
    Some(match topic {
        0 => Request::MakeSecret(bytes),
        1 => Request::MakePublic(bytes),
        2 => Request::SetBits(bytes.start, text(tail, bytes.end - bytes.start)?.as_bytes()),
        3 if bytes.end - bytes.start <= MAX_ANSWER_BYTES => Request::GetBits(bytes),
        4 => Request::ExpectPublic(bytes),
        5 => Request::CountLeaks,
        6 => Request::HideLeaks,
        7 => Request::ShowLeaks,
        _ => return None,
    })
}

fn syscall(body: &[u64]) -> Option<Syscall> {
    let (&number, body) = body.split_first()?;
    let (&arguments, body) = body.split_first_chunk()?;
    let (&[direction, mode, device, inode, position], buffers) = body.split_first_chunk()?;
    let is_regular = mode as u32 & libc::S_IFMT == libc::S_IFREG;
    Some(Syscall {
        number: number as i64,
        arguments,
        file: (mode != 0)
            .then_some(File { id: FileId { device, inode }, position: is_regular.then_some(position) }),
        direction: *[None, Some(Direction::IntoMemory), Some(Direction::OutOfMemory)]
            .get(direction as usize)?,
        buffers: buffers.chunks_exact(2).map(|buffer| span(buffer[0], buffer[1])).collect(),
    })
}

fn span(address: u64, length: u64) -> Range<u64> {
    address..address.saturating_add(length)
}

pub fn is_writes_header(word: u64) -> bool {
    word & RECORD_FLAG != 0 && word as u8 == kind::WRITES
}

pub fn as_bytes(words: &[u64]) -> &[u8] {
    // SAFETY: the words are initialised, and bytes need no alignment.
    unsafe { std::slice::from_raw_parts(words.as_ptr().cast::<u8>(), size_of_val(words)) }
}

fn text(words: &[u64], length: u64) -> Option<&OsStr> {
    as_bytes(words).get(..length as usize).map(OsStr::from_bytes)
}

/// `Some(None)` for the address of a socket of some other family.
fn outreach(kind: u8, body: &[u64]) -> Option<Option<Outreach<'_>>> {
    Some(match (kind, body) {
        (kind::LOOKUP, &[number, length, ref tail @ ..]) => {
            Some(Outreach::Lookup(number as i64, Path::new(text(tail, length)?)))
        }
        (kind::ADDRESS, &[device, inode, length, ref tail @ ..]) => {
            SocketAddress::from_bytes(text(tail, length)?.as_bytes())
                .map(|address| Outreach::Address(FileId { device, inode }, address))
        }
        (kind::BUSY_PORT, &[port]) => Some(Outreach::BusyPort(port as u16)),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Default)]
    struct Seen(Vec<(u32, u32)>);

    impl Observer for Seen {
        fn event(&mut self, _: Origin, _: Event<'_>) {}

        fn runs(&mut self, origin: Origin, runs: &mut Runs) {
            self.0.extend(runs.map(|run| (origin.process, run.block)));
        }
    }

    #[test]
    fn a_child_inherits_what_another_thread_defined_during_the_fork() {
        let (forker, other, child) = (1 << 32 | 1, 2 << 32 | 1, 3 << 32 | 3);
        let (mut decoder, mut seen) = (Decoder::default(), Seen::default());
        let records: [(u64, u8, &[u64]); 4] = [
            (forker, kind::PROGRAM, &[STREAM_VERSION, 0]),
            (forker, kind::FORKING, &[7]),
            (other, kind::BLOCK, &[5, 0x1000, 0, 1, 0xc3]),
            (child, kind::FORKED, &[7]),
        ];
        for (origin, kind, body) in records {
            let header = RECORD_FLAG | (body.len() as u64 + 1) << 8 | u64::from(kind);
            decoder.message(&[&[origin, header], body].concat(), &mut seen).unwrap();
        }
        decoder.message(&[child, 5], &mut seen).unwrap();
        assert_eq!(seen.0, [(3, 5)]);
    }
}
