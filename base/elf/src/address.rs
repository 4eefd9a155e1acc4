//! The three kinds of position that meet when a file is rewritten.
//!
//! Code that reads one file knows only that file's own addresses, and keeps them as plain numbers.

use std::ops::{Add, Sub};

/// The size of a page of memory.
pub const PAGE: u64 = 4096;

/// The start of the page that holds `address`.
pub fn page_down(address: u64) -> u64 {
    address & !(PAGE - 1)
}

/// The first start of a page at or after `address`.
pub fn page_up(address: u64) -> u64 {
    address.next_multiple_of(PAGE)
}

macro_rules! position {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(u64);

        impl $name {
            /// Takes a number for a position of this kind.
            pub const fn new(number: u64) -> Self {
                Self(number)
            }

            /// The number, as the file's tables hold it.
            pub const fn get(self) -> u64 {
                self.0
            }

            /// The first position at or after this one that is a multiple of `alignment`.
            pub const fn aligned(self, alignment: u64) -> Self {
                Self(self.0.next_multiple_of(alignment))
            }
        }

        impl Add<u64> for $name {
            type Output = Self;
            fn add(self, bytes: u64) -> Self {
                Self(self.0 + bytes)
            }
        }

        /// The distance between two positions of one kind.
        impl Sub for $name {
            type Output = u64;
            fn sub(self, earlier: Self) -> u64 {
                self.0 - earlier.0
            }
        }
    };
}

position! {
    /// A virtual address of the original file, as `objdump` prints it. Profiles and reports use these.
    OriginalAddress
}
position! {
    /// A virtual address in what a rewrite adds behind the original's segments.
    NewAddress
}
position! {
    /// A count of bytes from the start of a file.
    FileOffset
}
