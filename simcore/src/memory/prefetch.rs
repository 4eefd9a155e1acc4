//! Prefetchers. Each is told of an access, and names the lines to fetch. None leaves its 4 KB page.

use super::{LINE, Purpose, Request};
use crate::sets::Sets;
use crate::tag::Tag;

const LINES_PER_PAGE: u64 = 4096 / LINE;
const STRIDE_ENTRIES: usize = 256;
const STREAMS: u32 = 32;
pub const PREFETCHER_ENTRIES: u32 = STRIDE_ENTRIES as u32 + STREAMS;
/// How often a step must repeat before it is trusted.
const CONFIDENT: u8 = 2;
/// The most lines that one access sends for.
const STREAM_DEGREE: i64 = 4;

/// A prefetch of the line `distance` from the one that `trigger` wanted.
pub fn nearby(trigger: &Request, distance: i64) -> Option<Request> {
    let line = trigger.line.wrapping_add_signed(distance);
    let same_page = line / LINES_PER_PAGE == trigger.line / LINES_PER_PAGE;
    same_page.then_some(Request { line, purpose: Purpose::Prefetch, ..*trigger })
}

#[derive(Clone, Copy, Default)]
struct Stride {
    instruction: u64,
    line: u64,
    step: i64,
    repeats: u8,
    tag: Tag,
}

/// Follows each load instruction that steps evenly through lines.
pub struct StridePrefetcher {
    strides: Box<[Stride; STRIDE_ENTRIES]>,
    ahead: i64,
}

impl StridePrefetcher {
    pub fn new(ahead: u32) -> Self {
        Self { strides: Box::new([Stride::default(); STRIDE_ENTRIES]), ahead: ahead.into() }
    }

    #[inline]
    pub fn train(&mut self, instruction: u64, request: &Request) -> Option<Request> {
        let entry = &mut self.strides[(instruction ^ instruction >> 8) as usize % STRIDE_ENTRIES];
        if entry.instruction != instruction {
            *entry = Stride { instruction, line: request.line, tag: request.tag, ..Stride::default() };
        }
        let step = request.line.wrapping_sub(entry.line) as i64;
        if step == 0 || self.ahead == 0 {
            return None;
        }
        entry.repeats = if step == entry.step { entry.repeats.saturating_add(1) } else { 0 };
        (entry.line, entry.step, entry.tag) = (request.line, step, entry.tag.merge(request.tag));
        let trigger = Request { tag: entry.tag, ..*request };
        nearby(&trigger, step.saturating_mul(self.ahead)).filter(|_| entry.repeats >= CONFIDENT)
    }
}

#[derive(Clone, Copy, Default)]
struct Stream {
    line: u64,
    direction: i64,
    repeats: u8,
    /// How many lines beyond `line` have been sent for.
    lead: i64,
    tag: Tag,
}

/// Runs ahead of accesses that move one way through a page.
pub struct StreamPrefetcher {
    streams: Sets<Stream>,
    ahead: i64,
}

impl StreamPrefetcher {
    pub fn new(ahead: u32) -> Self {
        Self { streams: Sets::new(STREAMS, STREAMS), ahead: ahead.into() }
    }

    pub fn train(&mut self, request: &Request) -> impl Iterator<Item = Request> + use<> {
        let page = request.line / LINES_PER_PAGE;
        let (mut distances, mut direction, mut trigger) = (0..0, 0, *request);
        match self.streams.touch(page) {
            Some(stream) if stream.line == request.line => {}
            Some(stream) => {
                let step = request.line.wrapping_sub(stream.line) as i64;
                direction = step.signum();
                // The stride prefetcher's requests run ahead of the loads, so short steps back are forgiven.
                if direction != stream.direction && stream.repeats >= CONFIDENT && step.abs() <= stream.lead {
                    direction = 0;
                } else {
                    let continues = direction == stream.direction;
                    stream.repeats = if continues { stream.repeats.saturating_add(1) } else { 1 };
                    stream.lead = if continues { (stream.lead - step.abs()).max(0) } else { 0 };
                    (stream.line, stream.direction) = (request.line, direction);
                }
                stream.tag = stream.tag.merge(request.tag);
                trigger.tag = stream.tag;
                if direction != 0 && stream.repeats >= CONFIDENT {
                    let lead = (stream.lead + STREAM_DEGREE).min(self.ahead);
                    distances = std::mem::replace(&mut stream.lead, lead) + 1..lead + 1;
                }
            }
            None => {
                self.streams
                    .insert(page, Stream { line: request.line, tag: request.tag, ..Stream::default() });
            }
        }
        distances.filter_map(move |distance| nearby(&trigger, distance * direction))
    }
}
