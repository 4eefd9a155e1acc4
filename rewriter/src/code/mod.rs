//! Static analysis of a module's code: where it is, how control flows, which registers are live.

mod discovery;
mod graph;
mod groups;
mod jump_tables;
mod liveness;
mod loops;
mod partition;
mod registers;

pub use discovery::{addresses_taken, discover, falls_through};
pub use graph::{Block, BlockId, Exit, Function, Graph, Import};
pub use groups::Groups;
pub use liveness::Liveness;
pub use loops::loops;
pub use registers::{Effects, Gpr, Registers, Vector};
