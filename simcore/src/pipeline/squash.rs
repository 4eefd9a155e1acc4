//! Throws away a wrong path. Caches, TLBs and prefetchers keep what it did to them.

use super::{Core, Defenses, InstructionId, Sequel, State};
use crate::statistics::Stall;
use crate::uops::{BranchKind, Resource, registers};

/// Where the window is to be cut. Of two, the lesser counts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Redirect {
    first: InstructionId,
    /// Otherwise it is the branch before `first` that went wrong.
    repeats_load: bool,
}

impl Core {
    pub(super) fn redirect_after_branch(&mut self, branch: InstructionId) {
        self.request(Redirect { first: branch + 1, repeats_load: false });
    }

    pub(super) fn redirect_to_load(&mut self, load: InstructionId) {
        self.request(Redirect { first: load, repeats_load: true });
    }

    fn request(&mut self, redirect: Redirect) {
        self.redirect = Some(self.redirect.map_or(redirect, |other| other.min(redirect)));
    }

    #[inline]
    pub(super) fn take_redirect(&mut self, defenses: &mut Defenses) {
        let Some(Redirect { first, repeats_load }) = self.redirect.take() else { return };
        self.squash(first, defenses);
        if repeats_load {
            let address = self.instructions[first].address;
            self.counts.order_violations += 1;
            self.loads.learn_dependence(address, self.cycle);
            return self.front_end.restart(address, self.cycle, Some(Stall::MemoryOrder));
        }
        let branch = &self.instructions[first - 1];
        let stall = match (branch.sequel, branch.shape.branch) {
            (Sequel::Awaited, _) => Stall::Defense,
            (_, Some(BranchKind::Repeat)) => Stall::Serializing,
            _ => Stall::Misprediction,
        };
        self.predictor.correct(branch.next);
        self.front_end.restart(branch.next, self.cycle, Some(stall));
        self.mark_resolved(first - 1);
    }

    /// Removes the instructions from `first` on. The caller restarts fetch.
    pub(super) fn squash(&mut self, first: InstructionId, defenses: &mut Defenses) {
        defenses.each(|it| it.squashed(self, first));
        if first == self.instructions.tail {
            return;
        }
        self.counts.squashed += self.instructions.tail - first;
        if self.trace.is_some() {
            (first..self.instructions.tail).for_each(|id| self.trace_end(id, true));
        }
        self.machine.state().roll_back(self.instructions[first].before);
        self.predictor.squash(first);
        self.guesses.truncate(self.guesses.partition_point(|&it| it < first));
        if first < self.renamer.next {
            self.undo_renaming(first);
        }
        self.instructions.tail = first;
    }

    fn undo_renaming(&mut self, first: InstructionId) {
        for id in first..self.renamer.next {
            self.renamer.release(&self.instructions[id].shape.needs);
        }
        self.renamer.next = first;
        let (end, store_end) = (self.instructions[first].uops.start, self.instructions[first].store_id);
        for id in end..self.uops.tail {
            let uop = &mut self.uops[id];
            if std::mem::replace(&mut uop.state, State::Squashed) == State::Waiting {
                self.renamer.release_one(uop.op.queue);
                self.scheduler.release_port(uop.op.ports);
            }
            self.scheduler.unmark(id);
        }
        self.uops.tail = end;
        self.renamer.writers.fill(0);
        for id in self.uops.ids() {
            registers::each(self.uops[id].op.writes).for_each(|register| self.renamer.writers[register] = id);
            // Each list of consumers starts with the youngest.
            let mut link = self.uops[id].first_consumer;
            while link.distance != 0
                && id + u64::from(link.distance) >= end
                && self.uops[id].state != State::Done
            {
                link = self.uops[id + u64::from(link.distance)].next_consumer[usize::from(link.source)];
            }
            self.uops[id].first_consumer = link;
        }
        self.scheduler.held.retain(|&id| id < end);
        self.loads.parked.retain(|it| it.1 < end);
        self.loads.awaited_lines.retain(|it| it.1 < end);
        self.loads.bypasses.retain(|it| it.1 < first);
        self.renamer.free[Resource::StoreQueue as usize] += (self.store_queue.tail - store_end) as i16;
        self.store_queue.tail = store_end;
        self.advance_resolved_stores();
    }
}
