//! One module for each part of `docs/figures.md`. Its `print` measures that part.

pub mod analysis;
pub mod branch_traces;
pub mod constant_time;
pub mod dual_path;
pub mod masking;
pub mod non_transient;
mod overheads;
pub mod protection;
pub mod secure_memory;
pub mod sim_accuracy;
pub mod sim_sampling;
pub mod sim_speed;
