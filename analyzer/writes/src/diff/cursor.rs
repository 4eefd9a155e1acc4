//! Reads one thread of one trace, with the common site numbers and a bounded look ahead.

use std::collections::VecDeque;

use super::places::Places;
use crate::Error;
use crate::file::{BlockWrite, Event, Events, Trace};

pub struct Cursor<'a> {
    events: Events<'a>,
    places: &'a Places,
    side: usize,
    ahead: VecDeque<Event>,
}

impl<'a> Cursor<'a> {
    pub fn new(trace: &'a Trace, thread: usize, places: &'a Places, side: usize) -> Self {
        Self { events: trace.events(thread), places, side, ahead: VecDeque::new() }
    }

    /// The event `distance` after the next one, or `None` beyond the end.
    pub fn peek(&mut self, distance: usize) -> Result<Option<Event>, Error> {
        while self.ahead.len() <= distance {
            let Some(event) = self.events.read()? else { return Ok(None) };
            self.ahead.push_back(self.places.renumber(self.side, event));
        }
        Ok(Some(self.ahead[distance]))
    }

    pub fn take(&mut self) -> Result<Option<Event>, Error> {
        match self.ahead.pop_front() {
            None => Ok(self.events.read()?.map(|event| self.places.renumber(self.side, event))),
            event => Ok(event),
        }
    }
}

/// Visits every write of a trace, thread by thread, for as long as `visit` returns true.
pub fn visit_writes(
    trace: &Trace,
    places: &Places,
    side: usize,
    mut visit: impl FnMut(BlockWrite) -> bool,
) -> Result<(), Error> {
    for thread in 0..trace.index.threads.len() {
        let mut cursor = Cursor::new(trace, thread, places, side);
        while let Some(event) = cursor.take()? {
            if matches!(event, Event::Write(write) if !visit(write)) {
                return Ok(());
            }
        }
    }
    Ok(())
}
