//! What a block does to taint, as a short list of operations on words.

use tacit_profile::Kind;

use super::address::Address;
use super::bits::Refinement;
use super::observed::Leak;
use super::registers::{BITS, Word};

/// An instruction's position in its block.
pub type Position = u16;

#[derive(Clone, Debug, Default)]
pub struct Summary {
    /// The address of each site.
    pub sites: Vec<u64>,
    pub exit: Exit,
    /// Whether it ends in a call or jump through a pointer.
    pub exits_by_pointer: bool,
    pub(super) ops: Vec<Op>,
    pub(super) accesses: Vec<Access>,
    pub(super) shortcut: Option<Shortcut>,
    /// Whether it follows secret bits too.
    pub by_bits: bool,
    pub uses_avx512: bool,
    pub(super) refinements: Vec<Refinement>,
    /// The words whose bits a run must trim before it starts.
    pub(super) trimmed: Vec<Word>,
}

/// The whole effect of a run that reads nothing secret: what it writes becomes public.
#[derive(Clone, Debug, Default)]
pub struct Shortcut {
    pub inputs: Vec<(Word, u64)>,
    pub outputs: Vec<(Word, u64)>,
    pub loads: Vec<Access>,
    pub stores: Vec<Access>,
}

/// How the block ends. `slot` is where the return address lies.
#[derive(Clone, Copy, Debug, Default)]
pub enum Exit {
    #[default]
    Other,
    /// An unconditional jump, which may be a tail call.
    Jump,
    Call {
        slot: Address,
    },
    /// `result` is where a run holds rax.
    Return {
        slot: Address,
        result: u16,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Access {
    pub address: Address,
    pub bytes: u16,
    pub site: Position,
    /// The words whose taint the address has.
    pub depends_on: [Word; 2],
    /// A `mov` from a general register or an immediate, which is how C11 stores an atomic.
    pub is_plain_move: bool,
}

/// Operations name an access or a refinement by its index in the summary. One whose words lie among the `BITS` works
/// on that plane, also in memory.
#[derive(Clone, Copy, Debug)]
#[repr(u8)]
pub enum Op {
    Flow(Flow),
    /// Fills as many words as the access has bytes for, at most four.
    Load {
        to: Word,
        access: u16,
    },
    Store {
        from: Word,
        access: u16,
    },
    /// Gives every byte of `to` the union of an access of any size.
    LoadUnion {
        to: Word,
        access: u16,
    },
    /// Gives every byte of an access the union of `from`. A store that may not happen only adds taint.
    StoreUnion {
        from: Word,
        access: u16,
        is_certain: bool,
    },
    Branch {
        on: Word,
        site: Position,
    },
    /// The instruction's duration depends on `on`, or which memory it or later ones touch.
    Leak {
        kind: Kind,
        on: Word,
        site: Position,
    },
    Refine(u16),
    Special(Special),
}

/// `to = to & keep | spread((a | b) & take).rotate_left(rotate) & put`, with masks of whole bytes for taint.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    pub to: Word,
    pub a: Word,
    pub b: Word,
    pub spread: Spread,
    pub rotate: u8,
    pub take: u64,
    pub put: u64,
    pub keep: u64,
}

/// Which other bytes of its word a byte's taint reaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spread {
    None,
    /// The more significant ones, as a carry does.
    Upwards,
    /// None, but for bits it is `Lanes(1)`.
    Within1,
    Within2,
    Within4,
    All,
    /// For bits: the lowest that is set reaches all above it.
    Carry,
    /// For bits: each reaches all in its element, which has so many bytes.
    Lanes(u8),
    /// For bits: the top one of each such element goes to the bottom of the word, as in `pmovmskb`.
    Signs(u8),
}

/// Operations that rule out the shortcut. A `u16` other than `access` says where a run holds a register.
#[derive(Clone, Copy, Debug)]
pub enum Special {
    String(StringOp),
    /// `components` holds eax, and is absent for `fxsave` and `fxrstor`.
    SaveState {
        access: u16,
        components: Option<u16>,
    },
    RestoreState {
        access: u16,
        components: Option<u16>,
    },
    Atomic {
        access: u16,
    },
    /// Its `to` may lie among the bits, as no other's words do.
    Random {
        to: Word,
    },
    Mark {
        pointer: u16,
        length: u16,
        is_secret: bool,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct StringOp {
    pub kind: StringKind,
    /// The first element at rsi and at rdi. An instruction that uses one names it twice.
    pub source: u16,
    pub destination: u16,
    pub repeat: Option<Repeat>,
}

/// Where a run holds the count and one of the pointers, before the instruction and after.
#[derive(Clone, Copy, Debug)]
pub struct Repeat {
    pub count: [u16; 2],
    pub pointer: [u16; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StringKind {
    Move,
    Store,
    Load,
    Compare,
    Scan,
}

impl Op {
    /// The access that a load or a store makes.
    pub fn access(&self) -> Option<u16> {
        match *self {
            Self::Load { access, .. }
            | Self::LoadUnion { access, .. }
            | Self::Store { access, .. }
            | Self::StoreUnion { access, .. } => Some(access),
            _ => None,
        }
    }

    /// Whether a load or a store works on the plane of bits.
    pub fn moves_bits(&self) -> bool {
        use Op::{Load, LoadUnion, Store, StoreUnion};
        matches!(*self, Load { to: word, .. } | LoadUnion { to: word, .. } | Store { from: word, .. } | StoreUnion { from: word, .. } if word >= BITS)
    }

    pub fn is_store(&self) -> bool {
        matches!(self, Self::Store { .. } | Self::StoreUnion { .. })
    }
}

impl Spread {
    pub fn within(element: usize) -> Self {
        match element {
            1 => Self::Within1,
            2 => Self::Within2,
            4 => Self::Within4,
            _ => Self::All,
        }
    }

    /// What stands for this in the plane of bits.
    pub fn for_bits(self) -> Self {
        match self {
            Self::Upwards => Self::Carry,
            Self::Within1 => Self::Lanes(1),
            Self::Within2 => Self::Lanes(2),
            Self::Within4 => Self::Lanes(4),
            Self::All => Self::Lanes(8),
            other => other,
        }
    }

    #[inline(always)]
    pub fn apply(self, mut word: u64) -> u64 {
        const EVEN_BYTES: u64 = 0x00ff_00ff_00ff_00ff;
        const LOW_OF_FOUR: u64 = 0x0000_00ff_0000_00ff;
        match self {
            Self::None | Self::Within1 => word,
            Self::Upwards => {
                word |= word << 8;
                word |= word << 16;
                word | word << 32
            }
            Self::Within2 => ((word | word >> 8) & EVEN_BYTES) * 0x0101,
            Self::Within4 => {
                word |= word >> 16;
                ((word | word >> 8) & LOW_OF_FOUR) * 0x0101_0101
            }
            Self::All => super::repeat(super::union(word)),
            Self::Carry => word | word.wrapping_neg(),
            Self::Lanes(8) => u64::from(word != 0).wrapping_neg(),
            Self::Lanes(element) => {
                let tops = (u64::MAX / super::low_bytes(element.into())) << (8 * element - 1);
                let set = (((word & !tops) + !tops) | word) & tops;
                (set - (set >> (8 * element - 1))) | set
            }
            Self::Signs(element) => (0..8 / element)
                .fold(0, |all, lane| all | (word >> (8 * element * (lane + 1) - 1) & 1) << lane),
        }
    }
}

impl Summary {
    /// Whether the run that captured `words` loaded from where `store` writes, up to that instruction.
    pub fn has_loaded(&self, store: &Leak, words: &[u64]) -> bool {
        self.ops.iter().any(|op| {
            let (Op::Load { access, .. } | Op::LoadUnion { access, .. }) = *op else { return false };
            let load = &self.accesses[usize::from(access)];
            !op.moves_bits() && load.site <= store.site && load.address.resolve(words) == store.address
        })
    }

    pub fn draws_random(&self) -> bool {
        self.ops.iter().any(|op| matches!(op, Op::Special(Special::Random { .. })))
    }
}
