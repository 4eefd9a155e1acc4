//! The global branch history, folded to the widths that each tagged table needs.

pub const TABLES: usize = 8;
pub const TAG_BITS: u32 = 10;
const SHORTEST: f64 = 4.0;
/// Room for the longest history, and for every bit that may yet be taken back.
const RING_BITS: usize = 1 << 17;

/// All that is needed to return to a moment of the history.
#[derive(Clone, Copy, Default)]
pub struct Folded {
    position: u32,
    /// To the width of an index, a tag, and a tag less one bit.
    folds: [[u16; TABLES]; 3],
}

impl Folded {
    /// The index, yet to be masked, and the tag of a branch in a table.
    #[inline]
    pub fn hash(&self, table: usize, address: u64) -> (usize, u16) {
        let index = (address ^ address >> (table + 3)) as usize ^ usize::from(self.folds[0][table]);
        let tag = (address ^ address >> TAG_BITS) as u16 ^ self.folds[1][table] ^ self.folds[2][table] << 1;
        (index, tag & ((1 << TAG_BITS) - 1))
    }
}

pub struct History {
    pub folded: Folded,
    bits: Box<[bool; RING_BITS]>,
    lengths: [u32; TABLES],
    widths: [u32; 3],
    /// For each fold, the bit at which an outcome leaves it.
    exits: [[u16; TABLES]; 3],
}

impl History {
    pub fn new(longest: u32, index_bits: u32) -> Self {
        let ratio = (f64::from(longest) / SHORTEST).powf(1.0 / (TABLES - 1) as f64);
        let lengths = std::array::from_fn(|table| (SHORTEST * ratio.powi(table as i32)).round() as u32);
        let widths = [index_bits, TAG_BITS, TAG_BITS - 1];
        let exits = widths.map(|width| lengths.map(|length| 1 << (length % width)));
        Self { folded: Folded::default(), bits: Box::new([false; RING_BITS]), lengths, widths, exits }
    }

    #[inline]
    pub fn push(&mut self, bit: bool) {
        let position = self.folded.position.wrapping_add(1);
        self.folded.position = position;
        self.bits[position as usize % RING_BITS] = bit;
        let leaving =
            self.lengths.map(|it| u16::from(self.bits[position.wrapping_sub(it) as usize % RING_BITS]));
        for ((folds, exits), width) in self.folded.folds.iter_mut().zip(&self.exits).zip(self.widths) {
            for table in 0..TABLES {
                let shifted =
                    (folds[table] << 1 | u16::from(bit)) ^ (exits[table] & leaving[table].wrapping_neg());
                folds[table] = (shifted ^ shifted >> width) & ((1 << width) - 1);
            }
        }
    }
}
