//! The taint of the bytes in flight in the pipes and socket pairs that the program made.

use std::collections::{HashMap, VecDeque};

use tacit_pintools::FileId;

use crate::taint::Taint;

#[derive(Default)]
pub struct Channels {
    /// The end from which the bytes written to each end are read.
    readers: HashMap<FileId, FileId>,
    /// By reading end: runs of equal taint, with their lengths.
    queues: HashMap<FileId, VecDeque<(Taint, u64)>>,
}

impl Channels {
    pub fn connect(&mut self, [one, other]: [FileId; 2]) {
        self.readers.extend([(one, other), (other, one)]);
        self.queues.extend([(one, VecDeque::new()), (other, VecDeque::new())]);
    }

    pub fn is_channel(&self, end: FileId) -> bool {
        self.readers.contains_key(&end)
    }

    fn queue_written_by(&mut self, end: FileId) -> Option<&mut VecDeque<(Taint, u64)>> {
        self.queues.get_mut(self.readers.get(&end)?)
    }

    pub fn write(&mut self, end: FileId, taint: Taint, length: u64) {
        let Some(queue) = self.queue_written_by(end) else { return };
        match queue.back_mut() {
            Some((last, run)) if *last == taint => *run = run.saturating_add(length),
            _ => queue.push_back((taint, length)),
        }
    }

    /// Takes back the end of a write that the kernel did not accept in full.
    pub fn retract(&mut self, end: FileId, mut length: u64) {
        let Some(queue) = self.queue_written_by(end) else { return };
        while length > 0
            && let Some((taint, run)) = queue.pop_back()
        {
            if run > length {
                queue.push_back((taint, run - length));
            }
            length = length.saturating_sub(run);
        }
    }

    /// The runs in the next `length` bytes. They are shorter if a program that is not analysed wrote some.
    pub fn read(&mut self, end: FileId, mut length: u64, is_peek: bool) -> Vec<(Taint, u64)> {
        let Some(queue) = self.queues.get_mut(&end) else { return Vec::new() };
        let mut runs = Vec::new();
        while length > 0
            && let Some((taint, run)) = queue.pop_front()
        {
            if run > length {
                queue.push_front((taint, run - length));
            }
            runs.push((taint, run.min(length)));
            length = length.saturating_sub(run);
        }
        if is_peek {
            runs.iter().rev().for_each(|&run| queue.push_front(run));
        }
        runs
    }
}
