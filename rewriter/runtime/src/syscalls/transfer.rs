//! Makes a system call according to its effects on memory.

use super::buffers::Buffers;
use super::table::{Effect, Len};
use super::{Arguments, Outcome};
use crate::sys::{self, peek, poke};
use crate::{masks, modules, signals};

/// The kernel refuses longer `iovec` arrays and batches, and transfers no more at once.
const MOST_PIECES: u64 = 1024;
const MOST_BYTES: u64 = 0x7fff_f000;
const MESSAGE_BYTES: u64 = 56;
/// A `struct mmsghdr`: a message, then the length that the kernel fills in.
const BATCH_ENTRY_BYTES: u64 = 64;

#[repr(C)]
#[derive(Clone, Copy)]
struct Message {
    name: u64,
    name_len: u32,
    pieces: u64,
    piece_count: u64,
    control: u64,
    control_len: u64,
}

impl Len {
    /// The length as known before the call.
    fn before(self, arguments: &Arguments) -> u64 {
        let argument = |index: u8| arguments[usize::from(index)];
        match self {
            Self::Bytes(count) => count.into(),
            Self::Count(index, size) | Self::Returned(index, size) => match size {
                1 => argument(index).min(MOST_BYTES),
                _ => u64::from(argument(index) as u32) * u64::from(size),
            },
            Self::Int(index) => u64::from(argument(index) as u32).min(MOST_BYTES),
            Self::Bits(index) => u64::from(argument(index) as u32).div_ceil(64) * 8,
            Self::Pages(index) => argument(index).div_ceil(sys::PAGE),
            Self::Pointed(index) if argument(index) == 0 => 0,
            Self::Pointed(index) => masks::read::<u32>(argument(index)).into(),
            Self::Encoded(index) => argument(index) >> 16 & 0x3fff,
        }
    }
}

pub fn perform(number: u64, effects: &[Effect], arguments: Arguments) -> Outcome {
    if effects.iter().any(|effect| !matches!(effect, Effect::Updates(..))) {
        return Outcome::Done(call(number, effects, arguments));
    }
    let mut kernel = arguments;
    effects.iter().for_each(|effect| prepare(effect, &arguments, &mut kernel, &mut Buffers::new()));
    Outcome::Proceed
}

pub fn call(number: u64, effects: &[Effect], arguments: Arguments) -> u64 {
    let (mut buffers, mut kernel, mut capacities) = (Buffers::new(), arguments, [0; 6]);
    for effect in effects {
        prepare(effect, &arguments, &mut kernel, &mut buffers);
        if let Effect::Writes(index, len) | Effect::Delivers(index, len) = *effect
            && arguments[usize::from(index)] != 0
        {
            capacities[usize::from(index)] = len.before(&arguments);
        }
    }
    let result = signals::interruptible_call(number, &kernel);
    if !sys::failed(result) {
        let call = Finished { number, arguments, kernel, capacities, result };
        effects.iter().for_each(|effect| call.finish(effect));
    }
    drop(buffers);
    signals::finish_call();
    result
}

fn prepare(effect: &Effect, arguments: &Arguments, kernel: &mut Arguments, buffers: &mut Buffers) {
    let index = effect.argument();
    let start = arguments[index];
    if start == 0 {
        return;
    }
    let following = || arguments[index + 1].min(MOST_PIECES);
    kernel[index] = match *effect {
        Effect::Reads(_, len) => buffers.decoded(start, len.before(arguments)),
        Effect::Path(_) => buffers.decoded_string(start),
        Effect::Strings(_) => {
            let count = (start..).step_by(8).take_while(|&at| masks::read::<u64>(at) != 0).count() as u64;
            let copy = buffers.copy(start, 8 * (count + 1));
            (copy..copy + 8 * count).step_by(8).for_each(|at| poke(at, buffers.decoded_string(peek(at))));
            copy
        }
        Effect::Pieces(_) | Effect::Gathers(_) => {
            let count = if matches!(effect, Effect::Pieces(_)) { 1 } else { following() };
            let copy = buffers.copy(start, 16 * count);
            buffers.decode_pieces(copy, count);
            copy
        }
        Effect::Scatters(_) => buffers.decoded(start, 16 * following()),
        Effect::Sends(_) => decoded_messages(start, 1, MESSAGE_BYTES, buffers),
        Effect::SendsBatch(_) => decoded_messages(start, following(), BATCH_ENTRY_BYTES, buffers),
        Effect::Receives(_) => {
            unmask_message(start, MESSAGE_BYTES);
            start
        }
        Effect::ReceivesBatch(_) => {
            (0..following())
                .for_each(|entry| unmask_message(start + entry * BATCH_ENTRY_BYTES, BATCH_ENTRY_BYTES));
            start
        }
        Effect::Updates(_, len) => {
            masks::unmask(start, len.before(arguments));
            start
        }
        Effect::Filter(_) => {
            let copy = buffers.copy(start, 16);
            poke(copy + 8, buffers.decoded(peek(copy + 8), 8 * u64::from(peek::<u16>(copy))));
            copy
        }
        Effect::Writes(..) | Effect::Delivers(..) => start,
    };
}

fn decoded_messages(start: u64, count: u64, size: u64, buffers: &mut Buffers) -> u64 {
    let copy = buffers.copy(start, count * size);
    for at in (0..count).map(|entry| copy + entry * size) {
        let mut message: Message = peek(at);
        message.name = buffers.decoded(message.name, message.name_len.into());
        message.control = buffers.decoded(message.control, message.control_len.min(MOST_BYTES));
        if message.piece_count <= MOST_PIECES {
            message.pieces = buffers.copy(message.pieces, 16 * message.piece_count);
            buffers.decode_pieces(message.pieces, message.piece_count);
        }
        poke(at, message);
    }
    copy
}

/// Prepares everything of a message to be received but its payload.
fn unmask_message(at: u64, size: u64) {
    masks::unmask(at, size);
    let message: Message = peek(at);
    masks::unmask(message.name, message.name_len.into());
    masks::unmask(message.control, message.control_len.min(MOST_BYTES));
    masks::unmask(message.pieces, 16 * message.piece_count.min(MOST_PIECES));
}

/// A call that has succeeded.
struct Finished {
    number: u64,
    arguments: Arguments,
    /// The arguments as the kernel got them.
    kernel: Arguments,
    /// The room in each output buffer.
    capacities: [u64; 6],
    result: u64,
}

impl Finished {
    fn finish(&self, effect: &Effect) {
        let index = effect.argument();
        let start = self.arguments[index];
        let entries = |array: u64| (0..self.result).map(move |entry| array + entry * BATCH_ENTRY_BYTES);
        match *effect {
            _ if start == 0 => {}
            Effect::Writes(_, len) => masks::clear(start, self.written(len).min(self.capacities[index])),
            Effect::Delivers(_, len) => self.arrived(start, self.written(len).min(self.capacities[index])),
            Effect::Scatters(_) => self.scattered(self.kernel[index], self.arguments[index + 1], self.result),
            Effect::Receives(_) => self.received(start, self.result),
            Effect::ReceivesBatch(_) => {
                entries(start).for_each(|at| self.received(at, peek::<u32>(at + MESSAGE_BYTES).into()));
            }
            Effect::SendsBatch(_) => {
                for (at, copy) in entries(start).zip(entries(self.kernel[index])) {
                    masks::write(at + MESSAGE_BYTES, peek::<u32>(copy + MESSAGE_BYTES));
                }
            }
            _ => {}
        }
    }

    fn written(&self, len: Len) -> u64 {
        match len {
            Len::Returned(_, size) => self.result * u64::from(size),
            _ => len.before(&self.arguments),
        }
    }

    fn received(&self, message: u64, len: u64) {
        let message: Message = peek(message);
        self.scattered(message.pieces, message.piece_count, len);
    }

    fn scattered(&self, pieces: u64, count: u64, mut left: u64) {
        for [start, len] in (0..count).map(|piece| peek::<[u64; 2]>(pieces + 16 * piece)) {
            self.arrived(start, len.min(left));
            left -= len.min(left);
        }
    }

    fn arrived(&self, start: u64, len: u64) {
        let secret_calls = modules::program().1.secret_syscalls;
        if secret_calls.get(self.number as usize / 64).is_some_and(|bits| bits >> (self.number % 64) & 1 != 0)
        {
            masks::mask_arrivals(start, len);
        } else {
            masks::clear(start, len);
        }
    }
}
