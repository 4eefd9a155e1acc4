//! What the program has mapped, and which of it has masks.
//!
//! Where nothing is mapped, the masks are zero. Memory whose masks are shared has no neighbours, as a page of
//! masks cannot be half shared.

use core::cell::UnsafeCell;
use core::ops::Range;

use crate::ranges::ShadowBytes;
use crate::stop::stop;
use crate::sys::{self, PROT_WRITE};
use crate::{company, layout, lock, modules, shadows};

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Kind {
    pub protection: u8,
    /// False where others see the bytes, or can take the pages away: in mapped files, and in the arguments
    /// and environment, which the kernel shows in /proc. A module's constants need none either.
    pub has_masks: bool,
    pub is_shared: bool,
    /// Its shared masks are also seen from a part that this process has unmapped, or from another process.
    pub is_entangled: bool,
    /// It grows downwards.
    pub is_stack: bool,
    /// Rewritten code may read it without decoding, so it must never be written.
    pub is_constant: bool,
    /// It holds rewritten code or trampolines, and so may be executable.
    pub is_code: bool,
    pub is_left_out_of_fork: bool,
    pub is_wiped_on_fork: bool,
    /// For System V shared memory, the number of the page at which it was attached; otherwise zero.
    pub attached_at: u64,
}

impl Kind {
    pub fn private(protection: u64) -> Self {
        Self { protection: protection as u8, has_masks: true, ..Self::default() }
    }

    /// A segment of a rewritten module.
    pub fn segment(protection: u64) -> Self {
        let is_constant = protection & PROT_WRITE == 0;
        let is_code = protection & sys::PROT_EXEC != 0;
        Self { has_masks: !is_constant, is_constant, is_code, ..Self::private(protection) }
    }

    pub fn is_writable(self) -> bool {
        u64::from(self.protection) & PROT_WRITE != 0
    }

    pub fn shares_masks(self) -> bool {
        self.has_masks && self.is_shared
    }

    /// Whether its masks must be writable.
    pub fn changes_masks(self) -> bool {
        self.has_masks && (self.is_writable() || self.is_shared)
    }

    /// Whether its masks must not be writable.
    pub fn forbids_masks(self) -> bool {
        !self.has_masks && self.is_writable()
    }
}

#[derive(Clone, Copy)]
pub struct Region {
    pub start: u64,
    pub end: u64,
    pub kind: Kind,
}

impl Region {
    pub fn pages(&self) -> Range<u64> {
        self.start..self.end
    }

    pub fn len(&self) -> u64 {
        self.end - self.start
    }
}

/// In order of address. Neighbours of one kind are one region.
pub struct Regions {
    room: &'static mut [Region],
    count: usize,
}

struct Guarded(UnsafeCell<Regions>);

// SAFETY: `with` hands it out only under the lock.
unsafe impl Sync for Guarded {}

static REGIONS: Guarded = Guarded(UnsafeCell::new(Regions { room: &mut [], count: 0 }));

/// Runs `work` while no other thread changes the address space.
pub fn with<T>(work: impl FnOnce(&mut Regions) -> T) -> T {
    // SAFETY: the lock is held, and cannot be taken twice.
    lock::holding(|| work(unsafe { &mut *REGIONS.0.get() }))
}

impl Regions {
    pub fn all(&self) -> &[Region] {
        &self.room[..self.count]
    }

    /// The first region that overlaps `pages`, cut to fit them.
    pub fn first_in(&self, pages: &Range<u64>) -> Option<Region> {
        let found = self.all().get(self.all().partition_point(|region| region.end <= pages.start))?;
        let (start, end) = (found.start.max(pages.start), found.end.min(pages.end));
        (start < end).then_some(Region { start, end, kind: found.kind })
    }

    pub fn kind_at(&self, address: u64) -> Option<Kind> {
        self.first_in(&(address..address.saturating_add(1))).map(|region| region.kind)
    }

    /// The parts of regions that lie in `pages`.
    pub fn within(&self, pages: &Range<u64>) -> impl Iterator<Item = Region> {
        let end = pages.end;
        core::iter::successors(self.first_in(pages), move |last| self.first_in(&(last.end..end)))
    }

    /// As `within`, for a `visit` that changes them.
    pub fn change_within(&mut self, pages: &Range<u64>, mut visit: impl FnMut(&mut Self, Region)) {
        let mut next = pages.start;
        while let Some(region) = self.first_in(&(next..pages.end)) {
            next = region.end;
            visit(self, region);
        }
    }

    /// Records what is mapped at `pages`, and leaves their masks as they are.
    pub fn record(&mut self, pages: &Range<u64>, kind: Option<Kind>) {
        if pages.is_empty() {
            return;
        }
        if kind.is_some_and(|kind| kind.is_shared && (kind.has_masks || kind.is_writable())) {
            company::note_shared(pages);
        }
        // These overlap or touch the pages, and are replaced by at most three.
        let first = self.all().partition_point(|region| region.end < pages.start);
        let after = self.all().partition_point(|region| region.start <= pages.end);
        let touched = &self.all()[first..after];
        let below =
            touched.first().filter(|it| it.start < pages.start).map(|&it| Region { end: pages.start, ..it });
        let above =
            touched.last().filter(|it| it.end > pages.end).map(|&it| Region { start: pages.end, ..it });
        let new = kind.map(|kind| Region { start: pages.start, end: pages.end, kind });

        let (mut parts, mut len) = ([Region { start: 0, end: 0, kind: Kind::default() }; 3], 0usize);
        for part in [below, new, above].into_iter().flatten() {
            match parts[..len].last_mut() {
                Some(last) if last.end == part.start && last.kind == part.kind => last.end = part.end,
                _ => {
                    parts[len] = part;
                    len += 1;
                }
            }
        }
        if self.count + parts.len() > self.room.len() {
            self.grow();
        }
        self.room.copy_within(after..self.count, first + len);
        self.room[first..first + len].copy_from_slice(&parts[..len]);
        self.count = self.count + len - (after - first);
    }

    fn grow(&mut self) {
        // The old room stays mapped. All old rooms together take a third of the new one.
        let bytes = sys::page_up(4 * size_of_val(self.room) as u64).max(sys::PAGE);
        // SAFETY: the memory is new, and zeros are valid regions.
        let room = unsafe {
            core::slice::from_raw_parts_mut(
                layout::map_own(bytes) as *mut Region,
                bytes as usize / size_of::<Region>(),
            )
        };
        room[..self.count].copy_from_slice(self.all());
        self.room = room;
    }

    /// Records a new mapping, and gives it zero masks.
    pub fn add(&mut self, pages: &Range<u64>, kind: Kind) {
        for neighbour in neighbours(pages) {
            self.give_up_shared_masks(neighbour);
        }
        if self.first_in(pages).is_some() {
            shadows::wipe(self, pages);
        }
        if kind.shares_masks() {
            shadows::share(pages);
        }
        self.add_with_masks(pages, kind);
    }

    /// Records memory whose masks already hold what they should: a module's segment, or more of a stack.
    pub fn add_with_masks(&mut self, pages: &Range<u64>, kind: Kind) {
        self.record(pages, Some(kind));
        shadows::follow(self, pages, kind, false);
    }

    /// Records that nothing is mapped at `pages` any more.
    pub fn remove(&mut self, pages: &Range<u64>) {
        if self.within(pages).any(|region| region.kind.is_constant) {
            modules::forget(pages);
        }
        if self.first_in(pages).is_some() {
            shadows::wipe(self, pages);
            self.record(pages, None);
            shadows::reopen(self, pages);
            for neighbour in neighbours(pages) {
                self.entangle(&self.shared_around(neighbour));
            }
        }
    }

    /// Records a new protection for the part `region` of a mapping, and gives it to the masks.
    pub fn protect(&mut self, region: Region, protection: u64) {
        let kind = Kind { protection: protection as u8, ..region.kind };
        self.record(&region.pages(), Some(kind));
        shadows::follow(self, &region.pages(), kind, region.kind.changes_masks());
    }

    /// Records that a stack has grown down to `address`, if one lies above it and it is not mapped.
    pub fn grow_stack_to(&mut self, address: u64) {
        if let Some(growth) = self.stack_above(address) {
            self.add_with_masks(&growth.pages(), growth.kind);
        }
    }

    /// The stack that `address` would belong to if that stack grew, with the pages that it would gain.
    pub fn stack_above(&self, address: u64) -> Option<Region> {
        let above =
            self.first_in(&(address..u64::MAX)).filter(|it| it.start > address && it.kind.is_stack)?;
        Some(Region { start: sys::page_down(address), end: above.start, kind: above.kind })
    }

    /// All of the memory with shared masks that `address` lies in. It is empty if there is none.
    fn shared_around(&self, address: u64) -> Range<u64> {
        let holding = |address: u64| {
            let found = self.all().get(self.all().partition_point(|region| region.end <= address));
            found.filter(|region| region.start <= address && region.kind.shares_masks())
        };
        let lowest = core::iter::successors(holding(address), |it| holding(it.start.wrapping_sub(1))).last();
        let highest = core::iter::successors(holding(address), |it| holding(it.end)).last();
        lowest.zip(highest).map_or(0..0, |(lowest, highest)| lowest.start..highest.end)
    }

    /// Notes that the shared masks within `pages` can now be seen from elsewhere.
    pub fn entangle(&mut self, pages: &Range<u64>) {
        self.change_within(pages, |regions, region| {
            if region.kind.shares_masks() {
                regions.record(&region.pages(), Some(Kind { is_entangled: true, ..region.kind }));
            }
        });
    }

    /// Lets the memory at `address` move or have neighbours, if its masks are shared: it goes on without any.
    pub fn give_up_shared_masks(&mut self, address: u64) {
        let pages = self.shared_around(address);
        if pages.is_empty() {
            return;
        }
        let masks = layout::mask_of(pages.start)..layout::mask_of(pages.end);
        if self.within(&pages).any(|region| region.kind.is_entangled) || !ShadowBytes::new(masks).is_zero() {
            stop!(
                "the program moves or grows shared memory that is in use at {:#x}, or maps other memory against it, which its masks cannot follow",
                pages.start
            );
        }
        shadows::wipe(self, &pages);
        self.change_within(&pages, |regions, region| {
            regions.record(&region.pages(), Some(Kind { has_masks: false, ..region.kind }));
        });
    }
}

/// The bytes on either side.
fn neighbours(pages: &Range<u64>) -> [u64; 2] {
    [pages.start.wrapping_sub(1), pages.end]
}
