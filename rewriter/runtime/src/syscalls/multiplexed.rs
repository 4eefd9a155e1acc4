//! Calls whose effects on memory depend on an operation code.

use super::Arguments;
use super::table::Effect::{self, *};
use super::table::Len::*;
use crate::stop::stop;
use crate::sys::nr;

pub fn effects(number: u64, arguments: &Arguments) -> &'static [Effect] {
    let (name, code, effects): (_, u32, fn(u32) -> _) = match number {
        nr::IOCTL => ("ioctl", arguments[1] as u32, ioctl),
        nr::FCNTL => ("fcntl", arguments[1] as u32, fcntl),
        nr::FUTEX => ("futex", arguments[1] as u32 & 0x7f, futex),
        nr::SETSOCKOPT => return setsockopt(arguments[1] as u32, arguments[2] as u32),
        _ => ("prctl", arguments[0] as u32, prctl),
    };
    effects(code).unwrap_or_else(|| {
        stop!("system call {name} with operation {code:#x} is not supported under masking")
    })
}

fn ioctl(request: u32) -> Option<&'static [Effect]> {
    Some(match request {
        // Terminals: attributes, window size, and requests with a number or an `int`.
        0x5401 => &[Writes(2, Bytes(36))],
        0x5402..=0x5404 => &[Reads(2, Bytes(36))],
        0x5413 => &[Writes(2, Bytes(8))],
        0x5414 => &[Reads(2, Bytes(8))],
        0x5409..=0x540e | 0x5422 | 0x5425 | 0x5427 | 0x5428 | 0x5441 | 0x5450 | 0x5451 => &[],
        0x540f..=0x5411 | 0x5415..=0x5418 | 0x541b | 0x5420 | 0x5421 | 0x5423 | 0x5424 | 0x5429 | 0x5452 => {
            &[Updates(2, Bytes(4))]
        }
        // Sockets: the owner, the urgent mark, and queries about one interface.
        0x8901..=0x8905 | 0x894b => &[Updates(2, Bytes(4))],
        0x8910 | 0x8913..=0x8927 | 0x8933 | 0x8942 => &[Updates(2, Bytes(40))],
        // FICLONE takes a descriptor; BLKSSZGET predates encoded sizes.
        0x4004_9409 => &[],
        0x1268 => &[Updates(2, Bytes(4))],
        // FICLONERANGE, and families whose structures hold no pointers: terminals, randomness, tapes.
        _ if request == 0x4020_940d || (request >> 30 != 0 && b"TRm".contains(&((request >> 8) as u8))) => {
            &[Updates(2, Encoded(1))]
        }
        // Anything too small to hold a pointer, file flags, and BLKGETSIZE64.
        _ if request >> 30 != 0 && request >> 16 & 0x3fff < 8 => &[Updates(2, Encoded(1))],
        0x8008_6601 | 0x4008_6602 | 0x8008_1272 => &[Updates(2, Encoded(1))],
        _ => return None,
    })
}

fn fcntl(command: u32) -> Option<&'static [Effect]> {
    Some(match command {
        0..=4 | 8..=11 | 1024..=1034 => &[],
        5..=7 | 36..=38 => &[Updates(2, Bytes(32))],
        15 | 16 | 1035..=1038 => &[Updates(2, Bytes(8))],
        _ => return None,
    })
}

fn futex(operation: u32) -> Option<&'static [Effect]> {
    Some(match operation {
        // The waits, which take a timeout.
        0 | 6 | 9 | 13 => &[Updates(0, Bytes(4)), Updates(3, Bytes(16))],
        11 => &[Updates(0, Bytes(4)), Updates(3, Bytes(16)), Updates(4, Bytes(4))],
        // Plain wakes do not read the word, which may be unmapped by now.
        1 | 10 => &[],
        7 | 8 => &[Updates(0, Bytes(4))],
        3..=5 | 12 => &[Updates(0, Bytes(4)), Updates(4, Bytes(4))],
        _ => return None,
    })
}

fn setsockopt(level: u32, option: u32) -> &'static [Effect] {
    match (level, option) {
        // SO_ATTACH_FILTER and SO_ATTACH_REUSEPORT_CBPF.
        (1, 26 | 51) => &[Filter(3)],
        _ => &[Reads(3, Int(4))],
    }
}

fn prctl(option: u32) -> Option<&'static [Effect]> {
    Some(match option {
        1
        | 3
        | 4
        | 7
        | 8
        | 13
        | 14
        | 21
        | 23
        | 24
        | 27..=34
        | 36
        | 38
        | 39
        | 41
        | 42
        | 47
        | 52
        | 53
        | 65
        | 66 => &[],
        0x5961_6d61 => &[],
        2 | 37 => &[Writes(1, Bytes(4))],
        15 => &[Path(1)],
        16 => &[Writes(1, Bytes(16))],
        40 => &[Writes(1, Bytes(8))],
        0x5356_4d41 => &[Path(4)],
        _ => return None,
    })
}
