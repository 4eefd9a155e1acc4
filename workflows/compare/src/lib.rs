//! Runs `tacit` many times: to compare the defences on one program, and to sweep a core's parameters.
//!
//! Each run is a process of its own, so one that fails costs only its row.

mod candidates;
mod comparison;
mod leak_check;
pub mod render;
mod repeated_input;
mod results;
mod rows;
mod runner;
mod study;
mod sweep;
mod tampering;

pub use comparison::Comparison;
pub use leak_check::OtherSecret;
pub use repeated_input::RepeatedInput;
pub use runner::Runner;
pub use study::{Request, compare};
pub use sweep::{Axis, Sweep};

/// Why a comparison or a sweep did not finish.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The user stopped it.
    #[error("interrupted")]
    Interrupted,
    /// What a run of tacit said, or why it cannot start.
    #[error("{0}")]
    Failed(String),
}

impl Error {
    fn io(action: impl std::fmt::Display) -> impl FnOnce(std::io::Error) -> Self {
        move |cause| Self::Failed(format!("cannot {action}: {cause}"))
    }
}

/// Turns a failure into a value, and lets only an interrupt through.
fn attempt<T>(result: Result<T, Error>) -> Result<Result<T, String>, Error> {
    match result {
        Ok(value) => Ok(Ok(value)),
        Err(Error::Failed(reason)) => Ok(Err(reason)),
        Err(interrupted) => Err(interrupted),
    }
}
