//! The guest's address space: regions of any size, whose pages exist only once they are touched.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use super::Trap;
use super::symbols::Module;
use super::tamper::Tripwire;

pub const PAGE: u64 = 4096;
pub const ADDRESS_LIMIT: u64 = (1 << 47) - PAGE;
/// The most that the pages in use may take.
pub const MEMORY_BYTES: u64 = 8 << 30;
pub const READ: u8 = 1;
pub const WRITE: u8 = 2;
pub const EXECUTE: u8 = 4;

/// Shared by every anonymous page that has only been read.
const ZERO_FRAME: usize = 0;
const RECENT_PAGES: usize = 1024;

#[derive(Clone)]
pub struct Region {
    pub end: u64,
    pub protection: u8,
    /// The file, and the offset in it of the region's start.
    pub file: Option<(Rc<Module>, u64)>,
}

#[derive(Clone, Copy, Default)]
struct RecentPage {
    page: u64,
    frame: u32,
    allowed: u8,
}

pub struct Memory {
    regions: BTreeMap<u64, Region>,
    frame_of_page: BTreeMap<u64, usize>,
    frames: Vec<[u8; PAGE as usize]>,
    free_frames: Vec<usize>,
    recent: Box<[RecentPage; RECENT_PAGES]>,
    /// Ranges whose code was mapped, unmapped or reprotected since the decoder last looked.
    pub changed_code: Vec<Range<u64>>,
    pub tripwire: Tripwire,
    /// `Some` while the kernel runs for a machine that is watched.
    pub notices: Option<Vec<Notice>>,
}

/// Something that the kernel did, or an instruction that saves all vectors.
pub enum Notice {
    Wrote(Range<u64>),
    /// The program asked for these pages to be marked.
    NonTransient(Range<u64>),
    Remapped {
        old: u64,
        new: Range<u64>,
    },
    HandlerEntered {
        frame: u64,
    },
    HandlerLeft {
        frame: u64,
    },
}

pub fn page_up(address: u64) -> u64 {
    address.saturating_add(PAGE - 1) & !(PAGE - 1)
}

impl Memory {
    pub fn new() -> Self {
        Self {
            regions: BTreeMap::new(),
            frame_of_page: BTreeMap::new(),
            frames: vec![[0; PAGE as usize]],
            free_frames: Vec::new(),
            recent: Box::new([RecentPage::default(); RECENT_PAGES]),
            changed_code: Vec::new(),
            tripwire: Tripwire::default(),
            notices: None,
        }
    }

    pub fn regions(&self) -> impl Iterator<Item = (u64, &Region)> {
        self.regions.iter().map(|(&start, region)| (start, region))
    }

    pub fn region_at(&self, address: u64) -> Option<(u64, &Region)> {
        let (&start, region) = self.regions.range(..=address).next_back()?;
        (address < region.end).then_some((start, region))
    }

    pub fn is_free(&self, range: Range<u64>) -> bool {
        self.regions.range(..range.end).next_back().is_none_or(|(_, region)| region.end <= range.start)
    }

    /// Whether the whole range is mapped with at least this protection.
    pub fn allows(&self, range: Range<u64>, protection: u8) -> bool {
        let mut at = range.start;
        while at < range.end {
            match self.region_at(at) {
                Some((_, region)) if region.protection & protection == protection => at = region.end,
                _ => return false,
            }
        }
        true
    }

    /// The highest place below `ceiling` with room for `len` bytes.
    pub fn find_gap(&self, len: u64, mut ceiling: u64) -> Option<u64> {
        for (&start, region) in self.regions.range(..ceiling).rev() {
            if ceiling.saturating_sub(region.end) >= len {
                break;
            }
            ceiling = start;
        }
        ceiling.checked_sub(len).filter(|&start| start >= 16 * PAGE)
    }

    pub fn map(&mut self, range: Range<u64>, protection: u8, file: Option<(Rc<Module>, u64)>) {
        self.unmap(range.clone());
        if !range.is_empty() {
            self.insert(range.start, Region { end: range.end, protection, file });
        }
    }

    pub fn unmap(&mut self, range: Range<u64>) {
        self.take_regions(range.clone());
        self.discard(range);
    }

    pub fn protect(&mut self, range: Range<u64>, protection: u8) {
        for (start, region) in self.take_regions(range) {
            self.insert(start, Region { protection, ..region });
        }
    }

    /// Returns the pages to their first contents.
    pub fn discard(&mut self, range: Range<u64>) {
        let pages = self.take_pages(range);
        self.free_frames.extend(pages.into_iter().map(|(_, frame)| frame));
    }

    /// Moves the mappings and contents of a range to a free place.
    pub fn relocate(&mut self, range: Range<u64>, to: u64) {
        for (start, region) in self.take_regions(range.clone()) {
            self.insert(start - range.start + to, Region { end: region.end - range.start + to, ..region });
        }
        for (page, frame) in self.take_pages(range.clone()) {
            self.frame_of_page.insert(page - range.start / PAGE + to / PAGE, frame);
        }
    }

    fn insert(&mut self, start: u64, region: Region) {
        if region.protection & EXECUTE != 0 {
            self.changed_code.push(start..region.end);
        }
        self.regions.insert(start, region);
    }

    fn take_pages(&mut self, range: Range<u64>) -> Vec<(u64, usize)> {
        self.recent.fill(RecentPage::default());
        let pages = self.frame_of_page.range(range.start / PAGE..range.end / PAGE);
        let pages: Vec<_> = pages.map(|(&page, &frame)| (page, frame)).collect();
        for (page, _) in &pages {
            self.frame_of_page.remove(page);
        }
        pages
    }

    fn take_regions(&mut self, range: Range<u64>) -> Vec<(u64, Region)> {
        self.recent.fill(RecentPage::default());
        self.split(range.start);
        self.split(range.end);
        let taken: Vec<_> = self.regions.range(range).map(|(&start, it)| (start, it.clone())).collect();
        for (start, region) in &taken {
            self.regions.remove(start);
            if region.protection & EXECUTE != 0 {
                self.changed_code.push(*start..region.end);
            }
        }
        taken
    }

    fn split(&mut self, at: u64) {
        if let Some((&start, lower)) = self.regions.range_mut(..at).next_back()
            && at < lower.end
        {
            let file = lower.file.clone().map(|(file, offset)| (file, offset + (at - start)));
            let upper = Region { end: lower.end, protection: lower.protection, file };
            lower.end = at;
            self.regions.insert(at, upper);
        }
    }

    #[inline]
    fn frame(&mut self, address: u64, need: u8) -> Result<usize, Trap> {
        let recent = self.recent[recent_slot(address)];
        if recent.page == address / PAGE && recent.allowed & need != 0 {
            return Ok(recent.frame as usize);
        }
        self.find_frame(address, need)
    }

    #[cold]
    fn find_frame(&mut self, address: u64, need: u8) -> Result<usize, Trap> {
        let page = address / PAGE;
        let (start, region) = self.region_at(address).ok_or(Trap::Unmapped(address))?;
        // x86 has no page that can be written or run but not read.
        let mut allowed = if region.protection == 0 { 0 } else { region.protection | READ };
        if allowed & need == 0 {
            return Err(Trap::Protected(address));
        }
        let frame = if let Some(&frame) = self.frame_of_page.get(&page) {
            frame
        } else if region.file.is_none() && need != WRITE {
            allowed &= !WRITE;
            ZERO_FRAME
        } else {
            let mut contents = [0; PAGE as usize];
            if let Some((module, offset)) = &region.file {
                let read = module.file.read_at(&mut contents, offset + (page * PAGE - start));
                read.ok().filter(|&len| len > 0).ok_or(Trap::BeyondFile(address))?;
            }
            let frame = self.free_frames.pop().unwrap_or(self.frames.len());
            if frame as u64 >= MEMORY_BYTES / PAGE
                || frame == self.frames.len() && self.frames.try_reserve(1).is_err()
            {
                return Err(Trap::OutOfMemory);
            }
            match self.frames.get_mut(frame) {
                Some(reused) => *reused = contents,
                None => self.frames.push(contents),
            }
            self.frame_of_page.insert(page, frame);
            frame
        };
        self.recent[recent_slot(address)] = RecentPage { page, frame: frame as u32, allowed };
        Ok(frame)
    }

    /// The bytes from `address` to the end of its page.
    #[inline]
    pub fn rest_of_page(&mut self, address: u64, need: u8) -> Result<&mut [u8], Trap> {
        let frame = self.frame(address, need)?;
        Ok(&mut self.frames[frame][(address % PAGE) as usize..])
    }

    #[inline]
    pub fn read(&mut self, mut address: u64, mut to: &mut [u8]) -> Result<(), Trap> {
        self.tripwire.check(address, to.len())?;
        while !to.is_empty() {
            let from = self.rest_of_page(address, READ)?;
            let len = from.len().min(to.len());
            to[..len].copy_from_slice(&from[..len]);
            (address, to) = (address + len as u64, &mut to[len..]);
        }
        Ok(())
    }

    pub fn notify(&mut self, notice: Notice) {
        if let Some(notices) = &mut self.notices {
            notices.push(notice);
        }
    }

    pub fn write(&mut self, mut address: u64, mut from: &[u8]) -> Result<(), Trap> {
        self.tripwire.check(address, from.len())?;
        if self.notices.is_some() {
            self.notify(Notice::Wrote(address..address.saturating_add(from.len() as u64)));
        }
        while !from.is_empty() {
            let to = self.rest_of_page(address, WRITE)?;
            let len = to.len().min(from.len());
            to[..len].copy_from_slice(&from[..len]);
            (address, from) = (address + len as u64, &from[len..]);
        }
        Ok(())
    }

    pub fn read_words<const N: usize>(&mut self, address: u64) -> Result<[u64; N], Trap> {
        let mut words = [0; N];
        self.read(address, bytemuck::cast_slice_mut(&mut words))?;
        Ok(words)
    }

    pub fn write_words(&mut self, address: u64, words: &[u64]) -> Result<(), Trap> {
        self.write(address, bytemuck::cast_slice(words))
    }
}

fn recent_slot(address: u64) -> usize {
    (address / PAGE) as usize % RECENT_PAGES
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_huge_region_costs_only_its_written_pages() {
        let mut memory = Memory::new();
        memory.map(PAGE..1 << 46, READ, None);
        assert_eq!(memory.read_words(1 << 40), Ok([0]));
        assert_eq!(memory.write(1 << 40, &[1]), Err(Trap::Protected(1 << 40)));
        memory.protect(1 << 40..(1 << 40) + 2 * PAGE, READ | WRITE);
        memory.write_words((1 << 40) + PAGE - 4, &[u64::MAX - 1]).unwrap();
        memory.relocate(1 << 40..(1 << 40) + 2 * PAGE, 1 << 46);
        assert_eq!(memory.read_words((1 << 46) + PAGE - 4), Ok([u64::MAX - 1]));
        assert_eq!(memory.read_words::<1>(1 << 40), Err(Trap::Unmapped(1 << 40)));
        assert_eq!(memory.frames.len(), 3);
    }
}
