//! Runs loads that got a dummy again, and with them only what has used the dummy.
//!
//! What runs again waits in a queue of its own, and needs no entry in the issue queue.

use super::window::{Link, Loaded};
use super::{Core, InFlight, InstructionId, Sequel, State, Uop, UopId};
use crate::machine::Access;
use crate::uops::Kind;

impl Core {
    /// `loads` are in order. No branch or address may have used their dummies, except to get another.
    pub fn replay_dummies(&mut self, loads: &[InstructionId]) {
        let Some(&oldest) = loads.first() else { return };
        let first = self.instructions[oldest].uops.start;
        // For each micro-operation from `first` on, whether a result that it had given out is taken back.
        let mut is_withdrawn = Vec::with_capacity((self.uops.tail - first) as usize);
        let mut stale_stores: Vec<Access> = Vec::new();
        for id in first..self.uops.tail {
            let (kind, state, instruction) =
                (self.uops[id].op.kind, self.uops[id].state, self.uops[id].instruction);
            let mut has_stale_input = false;
            for (source, distance) in self.uops[id].producers.into_iter().enumerate() {
                let Some(place) = (id - first).checked_sub(distance.into()).filter(|_| distance != 0) else {
                    continue;
                };
                if is_withdrawn[place as usize] {
                    self.await_again(id, Link { distance, source: source as u8 });
                    has_stale_input = true;
                }
            }
            let owner = &self.instructions[instruction];
            let took_stale_store =
                || owner.loaded.forwarded.is_some() && stale_stores.iter().any(|it| it.overlaps(owner.load));
            let is_stale =
                has_stale_input || kind == Kind::Load && (loads.contains(&instruction) || took_stale_store());
            // One that is parked with a stale input was stopped by its instruction's fault.
            let runs_again =
                is_stale && state != State::Waiting && (state != State::Parked || has_stale_input);
            is_withdrawn.push(runs_again && state == State::Done);
            if runs_again {
                stale_stores.extend((kind == Kind::StoreData).then_some(owner.store));
                self.take_back(id);
            }
        }
        self.rerun_and_check(oldest);
    }

    /// An instruction that faulted on a dummy left its registers unchanged, and so may have misled some that did not
    /// wait for it. Those, and all after them, are fetched again.
    fn rerun_and_check(&mut self, oldest: InstructionId) {
        let accesses = |it: &InFlight| it.trap.is_none().then_some((it.load, it.store));
        let before = Vec::from_iter((oldest..self.renamer.next).map(|id| accesses(&self.instructions[id])));
        self.rerun_from(oldest);
        let was_misled = |&(id, before): &(InstructionId, Option<(Access, Access)>)| {
            let now = &self.instructions[id];
            let has_started = |uop: &&Uop| !matches!(uop.state, State::Waiting | State::Parked);
            let was_fetched_past_region = now.leaves_region && now.sequel != Sequel::Drained;
            was_fetched_past_region
                || now.uops.clone().map(|uop| &self.uops[uop]).filter(has_started).any(|uop| {
                    match uop.op.kind {
                        Kind::Branch => self.has_left_path(id),
                        Kind::Load => before.is_some_and(|(load, _)| now.load != load),
                        Kind::StoreAddress => before.is_some_and(|(_, store)| now.store != store),
                        Kind::Compute | Kind::StoreData => false,
                    }
                })
        };
        if let Some((misled, _)) = (oldest..).zip(before).find(was_misled) {
            self.redirect_to_load(misled);
        }
    }

    /// Whether a branch that has resolved now leads elsewhere than fetch went.
    fn has_left_path(&self, id: InstructionId) -> bool {
        let branch = &self.instructions[id];
        let fetched = if id + 1 < self.instructions.tail {
            self.instructions[id + 1].address
        } else {
            self.front_end.pc
        };
        branch.is_resolved
            && branch.sequel != Sequel::Drained
            && branch.trap.is_none()
            && branch.next != fetched
    }

    fn await_again(&mut self, id: UopId, link: Link) {
        let others = std::mem::replace(&mut self.uops[id - u64::from(link.distance)].first_consumer, link);
        self.uops[id].next_consumer[usize::from(link.source)] = others;
        self.uops[id].awaited_sources += 1;
        self.scheduler.unmark(id);
    }

    fn take_back(&mut self, id: UopId) {
        let uop = &mut self.uops[id];
        let instruction = &mut self.instructions[uop.instruction];
        match std::mem::replace(&mut uop.state, State::Waiting) {
            State::Done => {
                (instruction.unfinished, uop.first_consumer) = (instruction.unfinished + 1, Link::default())
            }
            State::Held => self.scheduler.held.retain(|&held| held != id),
            _ => {}
        }
        uop.op.queue = None;
        if self.config.back_end.early_port_choice {
            self.scheduler.choose_port(uop.op.ports);
        }
        match uop.op.kind {
            Kind::Load if instruction.loaded.is_dummy => {
                (instruction.loaded, instruction.substitute) = Default::default()
            }
            Kind::Load => instruction.loaded = Loaded::default(),
            Kind::StoreData => self.store_queue[instruction.store_id].has_data = false,
            Kind::Compute => {}
            Kind::Branch | Kind::StoreAddress => {
                debug_assert!(false, "a dummy has decided a branch or an address")
            }
        }
        if uop.awaited_sources == 0 {
            self.scheduler.mark_ready(id);
        }
    }
}
