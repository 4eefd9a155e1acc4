//! Fault injection: alters the simulated DRAM, and halts the machine when the engine finds out.
//!
//! Every line that crosses the bus goes through the real cryptography of an [`Image`]. The program
//! runs on plaintext, so it is given what an altered block decrypts to. That block is first pushed
//! out of the caches, so the core cannot use it without asking the engine.

mod fault;
mod image;
mod plan;

use std::ops::Range;

pub use self::fault::Fault;
use self::fault::{Change, SymbolicAddress};
use self::image::{Check, Image, Sealed};
use self::plan::{Act, Plan};
use super::SharedEngine;
use super::counters::PageCounters;
use super::engine::{Ticket, Traffic};
use super::layout::{BLOCKS_PER_PAGE, page_around};
use super::pads::Bytes;
use crate::defenses::MemoryPolicy;
use crate::error::{Error, Result};
use crate::machine::{Exit, MappedModule, Trap};
use crate::memory::{LINE, Purpose, Request};
use crate::pipeline::{Core, Defense, Figure, InstructionId, StoreId};
use crate::simulation::Options;
use crate::tag::Tag;

pub fn check_faults(options: &Options) -> Result<()> {
    let problem = match options {
        _ if options.faults.is_empty() => return Ok(()),
        Options { memory: MemoryPolicy::Plain, .. } => "plain memory has no checks; choose another --memory",
        Options { region: Some(_), .. } => "nothing is checked outside a region; use --fast-forward instead",
        _ => return Ok(()),
    };
    Err(Error::Defense(format!("cannot inject faults: {problem}")))
}

/// A line of the program, and the check that it fails.
type Forgery = (u64, Check);

pub struct Attacker {
    engine: SharedEngine,
    image: Image,
    plan: Plan,
    /// What is due once the lines that it concerns have reached DRAM.
    due: Option<Vec<Act>>,
    /// The instruction at a stop that may now be fetched.
    released: InstructionId,
    /// By fault.
    recordings: Vec<Option<(Sealed, PageCounters)>>,
    /// The addresses of the altered blocks.
    altered: Vec<Range<u64>>,
    /// Reads that are under way and will fail.
    doomed: Vec<(Ticket, Forgery)>,
    injected: u64,
    has_halted: bool,
}

/// What no mapping backs, such as the page tables, holds zeros.
fn plaintext(core: &mut Core, line: u64) -> Bytes {
    let mut bytes = [0; LINE as usize];
    core.machine.process.memory.read(line * LINE, &mut bytes).map_or([0; LINE as usize], |()| bytes)
}

impl Attacker {
    pub fn new(engine: SharedEngine, options: &Options) -> Self {
        engine.borrow_mut().traffic = Some(Vec::new());
        let image = Image::new(engine.borrow().layout.tree_levels(), options.seed);
        Self {
            engine,
            image,
            plan: Plan::new(&options.faults),
            due: None,
            released: 0,
            recordings: vec![None; options.faults.len()],
            altered: Vec::new(),
            doomed: Vec::new(),
            injected: 0,
            has_halted: false,
        }
    }

    fn block_of(&self, line: u64) -> u64 {
        self.engine.borrow_mut().layout.block_of(line)
    }

    /// Follows the engine and the kernel, and returns what either has just been stopped by.
    fn find_forgery(&mut self, core: &mut Core) -> Option<Forgery> {
        let mut found = core.machine.process.memory.tripwire.disarm().and_then(|it| self.check(it / LINE));
        let traffic = self.engine.borrow_mut().traffic.replace(Vec::new());
        for Traffic { line, ticket } in traffic.into_iter().flatten() {
            let block = self.block_of(line);
            if let Some(ticket) = ticket {
                self.image.load(block, || plaintext(core, line));
                if let Some(forgery) = self.check(line) {
                    self.engine.borrow_mut().condemn(ticket);
                    self.doomed.push((ticket, forgery));
                }
            } else if let Err((forged, check)) = self.image.write(block, plaintext(core, line)) {
                found = found.or(Some((page_around(line).start + forged % BLOCKS_PER_PAGE, check)));
            }
        }
        let failed = self.engine.borrow().failed;
        found.or(self.doomed.iter().find(|it| Some(it.0) == failed).map(|it| it.1))
    }

    fn check(&self, line: u64) -> Option<Forgery> {
        self.image.verify(self.block_of(line)).err().map(|check| (line, check))
    }

    fn halt(&mut self, core: &mut Core, (line, check): Forgery) {
        let problem = match check {
            Check::Mac => "does not match its MAC",
            Check::Tree => "has counters that do not match the integrity tree",
        };
        let description = format!("a machine check: the block at {:#x} {problem}", line * LINE);
        core.halt(Exit::Killed { signal: libc::SIGBUS as u8, description });
        self.has_halted = true;
    }

    fn line_at(&self, place: &SymbolicAddress, fault: usize) -> Result<u64> {
        Ok(self.plan.address_of(place, fault)? / LINE)
    }

    /// The lines whose blocks an act reads or changes.
    fn targets(&self, act: Act) -> Result<Vec<u64>> {
        let index = act.fault();
        let Fault { place, change, .. } = &self.plan.faults[index];
        let address = self.plan.address_of(place, index)?;
        let other = match change {
            Change::Flip(bits) => address.wrapping_add((bits.ilog2() / 8).into()) / LINE,
            Change::Swap(other) => self.line_at(other, index)?,
            Change::Replay(_) => address / LINE,
        };
        Ok(if other == address / LINE { vec![other] } else { vec![address / LINE, other] })
    }

    /// The lines that may decrypt or verify differently after an act.
    fn reach(&self, act: Act) -> Result<Vec<u64>> {
        let targets = self.targets(act)?;
        Ok(match act {
            Act::Alter(index) if matches!(self.plan.faults[index].change, Change::Replay(_)) => {
                page_around(targets[0]).collect()
            }
            _ => targets,
        })
    }

    /// Takes the lines in reach out of the caches. The kernel and fast-forwarding write past the
    /// caches, so with `write_back` the targets go to DRAM whether or not they are dirty.
    fn evict(&self, core: &mut Core, act: Act, write_back: bool) -> Result<()> {
        let cause = core.machine.fetch(core.machine.thread.pc).unwrap_or_default();
        let request = |line| Request { line, purpose: Purpose::Store, tag: Tag::default(), cause };
        self.reach(act)?
            .into_iter()
            .for_each(|line| core.memory.caches.flush(request(line), &mut core.observer));
        for line in self.targets(act)?.into_iter().filter(|_| write_back) {
            if core.machine.process.memory.read(line * LINE, &mut [0]).is_err() {
                let problem = format!("nothing can be read at {:#x}; name mapped memory", line * LINE);
                return Err(self.plan.refuse(act.fault(), &problem));
            }
            core.memory.caches.write_through(request(line), &mut core.observer);
        }
        Ok(())
    }

    fn carry_out(&mut self, core: &mut Core, act: Act) -> Result<()> {
        let blocks: Vec<_> = self.targets(act)?.into_iter().map(|it| self.block_of(it)).collect();
        let fault = match act {
            Act::Alter(fault) => fault,
            Act::Record(fault) => {
                self.recordings[fault] =
                    Some((self.image.blocks[&blocks[0]], self.image.counters_of(blocks[0])));
                return Ok(());
            }
        };
        let mut before = Vec::new();
        for line in self.reach(act)? {
            let block = self.block_of(line);
            self.image.load(block, || plaintext(core, line));
            before.push((line, block, self.image.decrypt(block)));
        }
        self.alter(fault, &blocks)?;
        for (line, block, old) in before {
            let new = self.image.decrypt(block);
            if new != old {
                core.machine.overwrite(line * LINE, &new);
            }
            self.altered.push(line * LINE..(line + 1) * LINE);
        }
        self.injected += 1;
        Ok(())
    }

    fn alter(&mut self, fault: usize, blocks: &[u64]) -> Result<()> {
        let Fault { place, change, .. } = &self.plan.faults[fault];
        let mut sealed: Vec<_> = blocks.iter().map(|it| self.image.blocks[it]).collect();
        match change {
            Change::Flip(bits) => {
                let offset = (self.plan.address_of(place, fault)? % LINE) as usize;
                let bytes = sealed.iter_mut().flat_map(|it| &mut it.ciphertext).skip(offset);
                bytes.zip(bits.to_le_bytes()).for_each(|(byte, bits)| *byte ^= bits);
            }
            Change::Swap(_) if blocks.len() == 1 => {
                return Err(self.plan.refuse(fault, "both places are in one 64-byte block; name two blocks"));
            }
            Change::Swap(_) => sealed.swap(0, 1),
            Change::Replay(_) => {
                let unrecorded =
                    || self.plan.refuse(fault, "nothing is recorded yet; name an earlier moment");
                let (old, counters) = self.recordings[fault].ok_or_else(unrecorded)?;
                sealed[0] = old;
                self.image.counters.insert(blocks[0] / BLOCKS_PER_PAGE, counters);
                self.engine.borrow_mut().forget_metadata();
            }
        }
        self.image.blocks.extend(blocks.iter().copied().zip(sealed));
        Ok(())
    }

    /// Goes on from a stop, with nothing in flight.
    fn act(&mut self, core: &mut Core) -> Result<()> {
        if let Some(due) = self.due.take() {
            // A late prefetch may have brought a line back.
            due.iter().try_for_each(|&act| self.evict(core, act, false))?;
            due.iter().try_for_each(|&act| self.carry_out(core, act))?;
            self.released = core.instructions.tail;
            // Fetch must read its line again.
            core.start(false);
        } else {
            let due = self.plan.arrive(core.machine.thread.pc, core.machine.operand().map(|it| it.0));
            due.iter().try_for_each(|&act| self.evict(core, act, true))?;
            self.due = Some(due);
        }
        Ok(())
    }

    /// The kernel goes past the caches, so its accesses are checked as it makes them.
    fn watch_kernel(&self, core: &mut Core) {
        let forged = self.altered.iter().filter(|it| self.check(it.start / LINE).is_some());
        core.machine.process.memory.tripwire.arm(forged.cloned().collect());
    }

    fn holds_fetch(&self, id: InstructionId, address: u64) -> bool {
        self.due.is_some() || id != self.released && self.plan.stops_at(address)
    }
}

impl Defense for Attacker {
    fn name(&self) -> &'static str {
        "faults"
    }

    fn module_mapped(&mut self, _: &mut Core, module: &MappedModule, file: &[u8]) -> Result<()> {
        self.plan.learn_symbols(module, file);
        Ok(())
    }

    fn tick(&mut self, core: &mut Core) -> Result<()> {
        if let Some(forgery) = self.find_forgery(core) {
            self.halt(core, forgery);
        } else if core.instructions.is_empty()
            && core.store_queue.is_empty()
            && self.holds_fetch(core.instructions.tail, core.machine.thread.pc)
            && self.engine.borrow().is_idle()
        {
            self.act(core)?;
        }
        Ok(())
    }

    fn may_fetch(&mut self, _: &mut Core, id: InstructionId, address: u64) -> bool {
        !self.holds_fetch(id, address)
    }

    fn may_commit(&mut self, core: &mut Core, id: InstructionId) -> bool {
        if !self.has_halted && core.instructions[id].trap == Some(Trap::System) {
            self.watch_kernel(core);
        }
        !self.has_halted
    }

    fn faulted(&mut self, core: &mut Core) -> Result<()> {
        self.watch_kernel(core);
        // An instruction that faults sends no request, though its operand may be the cause.
        core.machine.touch_operand();
        Ok(())
    }

    fn may_write(&mut self, _: &mut Core, _: StoreId) -> bool {
        !self.has_halted
    }

    /// Verification goes on after the program's last instruction.
    fn ended(&mut self, core: &mut Core) -> Result<()> {
        if self.has_halted {
            return Ok(());
        }
        match self.find_forgery(core).or(self.doomed.first().map(|it| it.1)) {
            Some(forgery) => self.halt(core, forgery),
            None => self.plan.check_all_done()?,
        }
        Ok(())
    }

    fn facts(&self) -> Vec<Figure> {
        vec![("injected".into(), self.injected), ("detected".into(), self.has_halted.into())]
    }
}
