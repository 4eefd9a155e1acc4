//! Ranges of addresses that have been checked to be none of the runtime's own. The runtime holds no reference into
//! the program's memory or into the masks, so whatever happens there is safe for it. A page that is missing there is
//! no undefined behaviour either: the fault goes to the runtime's handler, which stops the program.

use core::ops::Range;
use core::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use crate::kernel::{self, Hint};
use crate::raw::{Plain, peek, poke};
use crate::sys::{self, MAP_FIXED, MREMAP_TO_FIXED, PAGE, failed, nr, page_down};
use crate::{layout, limits};

/// 1, 2, 4 or 8 bytes of the program's memory, as they lie there, with their masks and their secrecy.
#[derive(Clone, Copy)]
pub struct Piece {
    address: u64,
    size: u64,
}

/// Which of the bytes that belong to an address.
#[derive(Clone, Copy)]
pub enum Layer {
    Data,
    Mask,
    /// Only level `base` has it. Elsewhere it reads as zero, and takes no stores.
    Secrecy,
}

/// # Safety
/// As for `peek`.
pub unsafe fn load(address: u64, size: u64) -> u64 {
    // SAFETY: as the caller promises.
    unsafe {
        match size {
            8 => peek(address),
            4 => peek::<u32>(address).into(),
            2 => peek::<u16>(address).into(),
            _ => peek::<u8>(address).into(),
        }
    }
}

/// # Safety
/// As for `poke`.
pub unsafe fn store(address: u64, size: u64, value: u64) {
    // SAFETY: as the caller promises.
    unsafe {
        match size {
            8 => poke(address, value),
            4 => poke(address, value as u32),
            2 => poke(address, value as u16),
            _ => poke(address, value as u8),
        }
    }
}

impl Piece {
    pub fn new(address: u64, size: u64) -> Option<Self> {
        (matches!(size, 1 | 2 | 4 | 8) && layout::covers(address, size)).then_some(Self { address, size })
    }

    /// The pieces of as much of a range as is the program's. They are aligned, so no word is split that need not be.
    pub fn all_in(start: u64, len: u64) -> impl Iterator<Item = Self> {
        layout::covered_parts(start, len).flat_map(|Range { start: mut at, end }| {
            core::iter::from_fn(move || {
                let size = 1 << (at | 8).trailing_zeros().min((end - at).checked_ilog2()?);
                at += size;
                Some(Self { address: at - size, size })
            })
        })
    }

    pub fn address(self) -> u64 {
        self.address
    }

    pub fn size(self) -> u64 {
        self.size
    }

    fn place(self, layer: Layer) -> Option<u64> {
        match layer {
            Layer::Data => Some(self.address),
            Layer::Mask => Some(layout::mask_of(self.address)),
            Layer::Secrecy => layout::secrecy_of(self.address),
        }
    }

    pub fn get(self, layer: Layer) -> u64 {
        // SAFETY: the piece is the program's.
        self.place(layer).map_or(0, |at| unsafe { load(at, self.size) })
    }

    pub fn set(self, layer: Layer, value: u64) {
        if let Some(at) = self.place(layer) {
            // SAFETY: the piece is the program's.
            unsafe { store(at, self.size, value) }
        }
    }

    /// Flips these bits of an aligned piece's data in one step, whatever other threads do to the rest.
    pub fn flip(self, bits: u64) {
        // SAFETY: the word is aligned, and lies in the same page of the program's.
        let word = unsafe { AtomicU64::from_ptr((self.address & !7) as *mut u64) };
        word.fetch_xor(bits << (8 * (self.address % 8)), Ordering::Relaxed);
    }

    /// The data as an atomic word, if it is four aligned bytes.
    pub fn as_futex(&self) -> Option<&AtomicU32> {
        // SAFETY: the word is aligned, and the program's.
        (self.size == 4 && self.address.is_multiple_of(4))
            .then(|| unsafe { AtomicU32::from_ptr(self.address as *mut u32) })
    }
}

/// Whole pages among which the program may map what it likes.
pub struct ProgramPages(Range<u64>);

impl ProgramPages {
    pub fn new(pages: &Range<u64>) -> Option<Self> {
        layout::covers(pages.start, pages.end.checked_sub(pages.start)?).then(|| Self(pages.clone()))
    }

    /// As much of these pages as is the program's.
    pub fn all_in(pages: &Range<u64>) -> impl Iterator<Item = Self> {
        layout::covered_parts(pages.start, pages.end - pages.start).map(Self)
    }

    pub fn range(&self) -> &Range<u64> {
        &self.0
    }

    /// Each page on its own.
    pub fn each(&self) -> impl Iterator<Item = Self> + use<> {
        self.0.clone().step_by(PAGE as usize).map(|page| Self(page..page + PAGE))
    }

    /// Makes a call that takes the pages' start and length first.
    fn call(&self, number: u64, [third, fourth, fifth, sixth]: [u64; 4]) -> u64 {
        // SAFETY: each caller's system call changes only these pages, which are the program's.
        unsafe { sys::call(number, [self.0.start, self.0.end - self.0.start, third, fourth, fifth, sixth]) }
    }

    /// Replaces whatever is there.
    pub fn map(&self, protection: u64, flags: u64, fd: u64, offset: u64) -> u64 {
        self.call(nr::MMAP, [protection, flags | MAP_FIXED, fd, offset])
    }

    pub fn map_zeros(&self, protection: u64) -> Option<u64> {
        sys::checked(self.map(protection, sys::MAP_PRIVATE | sys::MAP_ANONYMOUS | sys::MAP_NORESERVE, !0, 0))
    }

    pub fn unmap(&self) -> u64 {
        self.call(nr::MUNMAP, [0; 4])
    }

    pub fn protect(&self, protection: u64, key: Option<u64>) -> u64 {
        let number = if key.is_some() { nr::PKEY_MPROTECT } else { nr::MPROTECT };
        self.call(number, [protection, key.unwrap_or(0), 0, 0])
    }

    pub fn advise(&self, advice: u64) -> u64 {
        self.call(nr::MADVISE, [advice, 0, 0, 0])
    }
}

/// Bytes among the masks, or at level `base`, among the secrecy. Those methods that map or protect need whole pages,
/// and stop the program if the kernel refuses.
pub struct ShadowBytes(Range<u64>);

impl ShadowBytes {
    pub fn new(bytes: Range<u64>) -> Self {
        assert!(bytes.is_empty() || layout::is_shadow(&bytes));
        Self(bytes)
    }

    /// The page that holds the byte at `at`.
    pub fn page_of(at: u64) -> Self {
        Self::new(page_down(at)..page_down(at) + PAGE)
    }

    pub fn len(&self) -> u64 {
        self.0.end.saturating_sub(self.0.start)
    }

    pub fn get<T: Plain>(&self, offset: u64) -> T {
        assert!(offset + size_of::<T>() as u64 <= self.len());
        // SAFETY: these are shadow bytes.
        unsafe { peek(self.0.start + offset) }
    }

    /// The bytes must be writable.
    pub fn set(&self, offset: u64, bytes: &[u8]) {
        assert!(offset + bytes.len() as u64 <= self.len());
        // SAFETY: these are shadow bytes, to which `bytes` cannot refer.
        unsafe {
            core::ptr::copy_nonoverlapping(bytes.as_ptr(), (self.0.start + offset) as *mut u8, bytes.len())
        }
    }

    /// For bytes that start and end on a multiple of eight.
    pub fn is_zero(&self) -> bool {
        (0..self.len()).step_by(8).all(|offset| self.get::<u64>(offset) == 0)
    }

    /// Makes a call that takes the pages' start and length first.
    fn insist_on(&self, number: u64, [third, fourth, fifth, sixth]: [u64; 4]) {
        let arguments = [self.0.start, self.len(), third, fourth, fifth, sixth];
        // SAFETY: each caller's system call changes only these pages of shadow bytes.
        if self.len() != 0 && failed(unsafe { sys::call(number, arguments) }) {
            limits::stop_at_shortage();
        }
    }

    pub fn protect(&self, is_writable: bool) {
        self.insist_on(nr::MPROTECT, [if is_writable { sys::READ_WRITE } else { sys::PROT_READ }, 0, 0, 0]);
    }

    pub fn advise(&self, advice: u64) {
        self.insist_on(nr::MADVISE, [advice, 0, 0, 0]);
    }

    /// Replaces the pages by zeros. `sharing` is `MAP_PRIVATE` or `MAP_SHARED`.
    pub fn map_zeros(&self, protection: u64, sharing: u64) {
        let flags = sharing | MAP_FIXED | sys::MAP_ANONYMOUS | sys::MAP_NORESERVE;
        self.insist_on(nr::MMAP, [protection, flags, !0, 0]);
        self.spare_memory();
    }

    /// Replaces the pages by those of a file.
    pub fn map_file(&self, fd: u64, offset: u64) {
        self.insist_on(nr::MMAP, [sys::PROT_READ, sys::MAP_PRIVATE | MAP_FIXED, fd, offset]);
    }

    /// Both hints only save memory or disk, so a kernel may refuse them.
    pub fn spare_memory(&self) {
        if self.len() != 0 {
            spare_memory(self.0.start, self.len());
        }
    }

    /// Moves the pages of `source` to the start of these, and leaves a hole. Returns whether the kernel could.
    pub fn take_from(&self, source: &Self) -> bool {
        // SAFETY: they are pages of shadow bytes.
        source.len() == 0 || unsafe { self.take(source.0.start, source.len()) }
    }

    /// As `take_from`, for pages of masks that were loaded as a part of the program.
    pub fn take_from_program(&self, source: &ProgramPages) -> bool {
        // SAFETY: they are the program's.
        unsafe { self.take(source.0.start, source.0.end - source.0.start) }
    }

    /// # Safety
    /// The runtime has no further use for the pages at `start`.
    unsafe fn take(&self, start: u64, len: u64) -> bool {
        // SAFETY: the caller gives up the source, and the destination holds shadow bytes.
        !failed(unsafe { sys::call(nr::MREMAP, [start, len, self.len(), MREMAP_TO_FIXED, self.0.start]) })
    }

    /// Changes some bytes of one read-only page. Another thread's store must not find it writable meanwhile, so a
    /// changed copy takes its place.
    pub fn set_in_closed_page(&self, offset: u64, bytes: &[u8]) {
        assert!(self.len() == PAGE && offset + bytes.len() as u64 <= PAGE);
        let copy = kernel::map_new(0, PAGE, sys::READ_WRITE, sys::MAP_PRIVATE);
        let copy = copy.unwrap_or_else(|| limits::stop_at_shortage());
        spare_memory(copy, PAGE);
        // SAFETY: nothing else knows of the copy, and the bytes fit in it.
        let is_replaced = unsafe {
            core::ptr::copy_nonoverlapping(self.0.start as *const u8, copy as *mut u8, PAGE as usize);
            core::ptr::copy_nonoverlapping(bytes.as_ptr(), (copy + offset) as *mut u8, bytes.len());
            !failed(sys::call(nr::MPROTECT, [copy, PAGE, sys::PROT_READ])) && self.take(copy, PAGE)
        };
        if !is_replaced {
            limits::stop_at_shortage();
        }
    }
}

fn spare_memory(start: u64, len: u64) {
    kernel::hint(start, len, Hint::NoHugePages);
    kernel::hint(start, len, Hint::LeaveOutOfCoreFiles);
}
