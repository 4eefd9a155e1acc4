//! Encrypted, integrity-checked memory, after "PoisonIvy: Safe Speculation for Secure Memory".
//!
//! The [`engine`] takes the memory controller's place. The policies differ in what the core may do
//! with a line that is decrypted and not yet verified: [`poison`] and [`authen_then_write`] hold
//! their rules, `wait` never lets it see one, and `unsafe` has no rule. [`attack`] alters DRAM, and
//! [`ciphertexts`] reads it.

mod attack;
mod authen_then_write;
mod ciphertexts;
mod counters;
mod engine;
mod epochs;
mod layout;
mod pads;
mod poison;

use std::cell::RefCell;
use std::rc::Rc;

use self::attack::Attacker;
pub use self::attack::Fault;
pub(crate) use self::attack::check_faults;
use self::authen_then_write::AuthenThenWrite;
pub(crate) use self::ciphertexts::CiphertextWatch;
use self::engine::Engine;
use self::poison::Poison;
use super::MemoryPolicy;
use crate::error::{Error, Result};
use crate::memory::{Bus, Controller, PlainController, Reply, Request};
use crate::pipeline::{Core, Defense, Figure};
use crate::simulation::Options;
use crate::tag::Tag;

type SharedEngine = Rc<RefCell<Engine>>;

/// What a memory policy puts behind the caches, and the defences that go with it in the core.
pub(crate) struct MemorySide {
    pub controller: Box<dyn Controller>,
    pub defenses: Vec<Box<dyn Defense>>,
}

impl MemorySide {
    pub fn new(options: &Options) -> Self {
        if options.memory == MemoryPolicy::Plain {
            return Self { controller: Box::<PlainController>::default(), defenses: Vec::new() };
        }
        let engine = Rc::new(RefCell::new(Engine::new(&options.config, options.memory)));
        let mut defenses: Vec<Box<dyn Defense>> = vec![Box::new(SecureMemory(engine.clone()))];
        match options.memory {
            MemoryPolicy::AuthenThenWrite => defenses.push(Box::new(AuthenThenWrite(engine.clone()))),
            MemoryPolicy::Poison => defenses.push(Box::new(Poison::new(engine.clone(), &options.config))),
            MemoryPolicy::Plain | MemoryPolicy::Wait | MemoryPolicy::Unsafe => {}
        }
        if !options.faults.is_empty() {
            defenses.push(Box::new(Attacker::new(engine.clone(), options)));
        }
        Self { controller: Box::new(SecureMemory(engine)), defenses }
    }
}

/// The engine as the caches and the statistics see it.
struct SecureMemory(SharedEngine);

impl Controller for SecureMemory {
    fn read(&mut self, request: Request, bus: &mut Bus) {
        self.0.borrow_mut().read(request, bus);
    }

    fn write(&mut self, request: Request, bus: &mut Bus) {
        self.0.borrow_mut().write(request, bus);
    }

    fn next_reply(&mut self, bus: &mut Bus) -> Option<Reply> {
        self.0.borrow_mut().next_reply(bus)
    }

    fn locks(&self, tag: Tag) -> bool {
        self.0.borrow().confines(tag)
    }
}

impl Defense for SecureMemory {
    fn name(&self) -> &'static str {
        "secure-memory"
    }

    fn tick(&mut self, core: &mut Core) -> Result<()> {
        let engine = self.0.borrow();
        if engine.layout.has_overflowed() {
            let size = core.config.secure_memory.gigabytes;
            let problem = format!("the program needs more than the {size} GB of protected memory");
            return Err(Error::Defense(format!("{problem}; raise secure_memory.gigabytes with --set")));
        }
        if engine.epochs.are_running_out() {
            let problem = "the run has more verification epochs than the simulator can number";
            return Err(Error::Defense(format!("{problem}; shorten it with --max-instructions")));
        }
        Ok(())
    }

    fn counters(&self) -> Vec<Figure> {
        self.0.borrow().counts.figures()
    }

    fn facts(&self) -> Vec<Figure> {
        let engine = self.0.borrow();
        let mut facts = vec![("tree_levels".into(), engine.layout.tree_levels().into())];
        facts.extend(engine.counts.shortest_verification.map(|it| ("shortest_verification".into(), it)));
        facts
    }
}
