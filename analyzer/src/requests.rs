//! What Valgrind's client requests do to taint: undefined memory is secret, and defined memory is public.

use std::ops::Range;

use tacit_pintools::{Answer, Request};
use tacit_profile::Kind;

use crate::execution::Engine;
use crate::process::Process;
use crate::taint::{MAX_MARKED_BYTES, Taint, span};

fn bounded(bytes: Range<u64>) -> Range<u64> {
    span(bytes.start, (bytes.end - bytes.start).min(MAX_MARKED_BYTES))
}

/// `marked` is the taint of what the program marks as secret.
pub fn serve(
    request: Request,
    process: &mut Process,
    thread: u32,
    engine: &mut Engine,
    marked: Taint,
) -> Answer {
    let (thread, memory) = (process.threads.entry(thread).or_default(), &mut process.memory);
    let (hiding_depth, mut answer) = (&mut thread.calls.scope.hiding_depth, Answer::default());
    match request {
        Request::MakeSecret(bytes) => memory.classify(bounded(bytes), marked),
        // Libraries also say this of memory that is merely initialised, so masking must not go by it.
        Request::MakePublic(bytes) => memory.excuse(bytes),
        Request::SetBits(start, bits) => {
            for (address, &bits) in (start..).zip(bits) {
                if bits == 0 {
                    memory.excuse(span(address, 1));
                } else {
                    memory.classify(span(address, 1), marked);
                    memory.store_bits(address, 1, bits.into());
                }
            }
        }
        Request::GetBits(bytes) => {
            answer.bits = bytes.map(|address| memory.load_bits(address, 1) as u8).collect()
        }
        Request::ExpectPublic(bytes) => {
            if let Some(address) = memory.first_secret(bytes) {
                answer.value = address;
                engine.blocks.leak_at_end(thread, Kind::Branch, memory.byte(address));
            }
        }
        Request::CountLeaks => answer.value = engine.timing_leaks(),
        Request::HideLeaks => *hiding_depth = hiding_depth.saturating_add(1),
        Request::ShowLeaks => *hiding_depth = hiding_depth.saturating_sub(1),
        _ => {}
    }
    answer
}
