//! Follows data through the code, to find the secret branches that training cannot see.
//!
//! These analyses guess where a binary does not say, as about the extent of a variable. A wrong guess
//! changes which branches are protected, never what the program computes: the new code relies only on
//! the stack pointer's values, which are facts.

mod memory;
mod pointees;
mod secrecy;
mod taint;
mod uses;

pub use pointees::Pointees;
pub use secrecy::Secrecy;
pub use taint::Taint;
