//! ELF in, ELF out.

mod dynamic;
mod editor;
mod image;
mod output;
mod runtime;
mod sections;

pub use dynamic::Linkage;
pub use editor::Editor;
pub use image::{Image, Symbol};
pub use output::{Additions, Layout, write};
pub use runtime::ProgramSettings;

pub const PAGE: u64 = 4096;

fn page_down(address: u64) -> u64 {
    address & !(PAGE - 1)
}

fn page_up(address: u64) -> u64 {
    address.next_multiple_of(PAGE)
}
