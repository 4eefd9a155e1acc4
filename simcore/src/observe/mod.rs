//! What another program on the same processor could learn: changes to caches, TLBs and predictors,
//! the memory bus, and when each instruction commits. It sees addresses and times, and no data. On request
//! the file also says when a ciphertext in DRAM repeats, which only the host can see.
//!
//! A file is `TACITOBS`, a 32-bit version, and records. A record is a kind byte and LEB128 numbers:
//!
//! | Kind | Fields |
//! |---|---|
//! | an [`Event`] | cycles since the last event, the site's number, and for all but commits a detail |
//! | `SITE` | offset, module and function, each text after its length; sites count up from zero |
//! | `END` | none; a file without it is incomplete |

mod compare;
mod read;
mod write;

pub use self::compare::{
    Difference, DifferingSite, Divergence, compare_buses, compare_ciphertexts, compare_observations,
};
pub use self::read::holds_observations;
pub use self::write::Recording;
use crate::machine::CodeId;

const MAGIC: &[u8; 8] = b"TACITOBS";
const VERSION: u32 = 1;
const SITE: u8 = 0xfe;
const END: u8 = 0xff;
/// Longer names are cut short.
const LONGEST_TEXT: usize = 4096;

macro_rules! events {
    ($($name:ident $text:literal,)*) => {
        /// Its detail is a line, a page for the TLB, or the next address for a predictor. For a repeat it is the
        /// block's address, with its count of writes above and the ciphertext's age below. Add new kinds at the end.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Event { $($name),* }

        impl Event {
            const ALL: &[Self] = &[$(Self::$name),*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$name => $text),* }
            }
        }
    };
}

events! {
    Commit "commit",
    PredictorUpdate "predictor update",
    L1iFill "L1I fill",
    L1dFill "L1D fill",
    L2Fill "L2 fill",
    L3Fill "L3 fill",
    L1iEviction "L1I eviction",
    L1dEviction "L1D eviction",
    L2Eviction "L2 eviction",
    L3Eviction "L3 eviction",
    TlbFill "TLB fill",
    BusRead "bus read",
    BusWrite "bus write",
    CiphertextsWatched "start of the watch on ciphertexts",
    CiphertextRepeat "repeated ciphertext",
}

#[derive(Clone, Copy)]
struct Observation {
    cycle: u64,
    event: Event,
    cause: CodeId,
    detail: u64,
}

/// Collects observations until a [`Recording`] takes them.
#[derive(Default)]
pub struct Observer {
    pub cycle: u64,
    pub is_on: bool,
    pending: Vec<Observation>,
}

impl Observer {
    #[inline]
    pub fn record(&mut self, event: Event, cause: CodeId, detail: u64) {
        if self.is_on {
            self.pending.push(Observation { cycle: self.cycle, event, cause, detail });
        }
    }
}
