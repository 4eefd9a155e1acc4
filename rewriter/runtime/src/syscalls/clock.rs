//! Reads the time through the vDSO, which the program itself is not shown.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Arguments;
use crate::elf::Segment;
use crate::masks;
use crate::signals::without_handlers;
use crate::sys::{self, peek};

static CLOCK_GETTIME: AtomicU64 = AtomicU64::new(0);

pub fn init(vdso: u64) {
    if vdso != 0 {
        CLOCK_GETTIME.store(find(vdso, b"__vdso_clock_gettime").unwrap_or(0), Relaxed);
    }
}

fn find(vdso: u64, name: &[u8]) -> Option<u64> {
    const PT_DYNAMIC: u32 = 2;
    let (segments, count): (u64, u16) = (peek(vdso + 32), peek(vdso + 56));
    let dynamic = (0..u64::from(count))
        .map(|index| peek::<Segment>(vdso + segments + index * size_of::<Segment>() as u64))
        .find(|segment| segment.kind == PT_DYNAMIC)?;
    let table = |tag: u64| {
        let entries = (vdso + dynamic.offset..).step_by(16).map(peek::<[u64; 2]>);
        entries.take_while(|entry| entry[0] != 0).find(|entry| entry[0] == tag).map(|entry| vdso + entry[1])
    };
    let (hash, strings, symbols) = (table(4)?, table(5)?, table(6)?);
    (0..u64::from(peek::<u32>(hash + 4)))
        .map(|index| symbols + 24 * index)
        .find(|&symbol| sys::string_at(strings + u64::from(peek::<u32>(symbol))) == name)
        .map(|symbol| vdso + peek::<u64>(symbol + 8))
}

fn now(clock: u64) -> Option<[u64; 2]> {
    let function = Some(CLOCK_GETTIME.load(Relaxed)).filter(|&address| address != 0)?;
    // SAFETY: that is the signature of the vDSO's function.
    let function: extern "C" fn(u64, &mut [u64; 2]) -> i32 = unsafe { core::mem::transmute(function) };
    let mut time = [0; 2];
    (without_handlers(|| function(clock, &mut time)) == 0).then_some(time)
}

/// The result of the call, if it asks for the time and the vDSO can answer.
pub fn read(number: u64, [first, second, ..]: Arguments) -> Option<u64> {
    const GETTIMEOFDAY: u64 = 96;
    const TIME: u64 = 201;
    const CLOCK_GETTIME: u64 = 228;
    const REALTIME: u64 = 0;
    const REALTIME_COARSE: u64 = 5;
    match number {
        CLOCK_GETTIME => masks::write(second, now(first)?),
        GETTIMEOFDAY if first != 0 && second == 0 => {
            let [seconds, nanoseconds] = now(REALTIME)?;
            masks::write(first, [seconds, nanoseconds / 1000]);
        }
        TIME if first == 0 => return Some(now(REALTIME_COARSE)?[0]),
        _ => return None,
    }
    Some(0)
}
