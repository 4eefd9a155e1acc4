//! Unwind entries: they guide the search for code, and `link` writes them again for the copy.

mod handlers;

use std::ops::Range;

use gimli::{BaseAddresses, CieOrFde, EhFrame, EhFrameHdr, EndianSlice, FrameDescriptionEntry};
use gimli::{LittleEndian, Pointer, UnwindSection};

use crate::error::Problem;
pub use handlers::Handlers;
use tacit_elf::Image;

pub type Bytes<'a> = EndianSlice<'a, LittleEndian>;

/// How to unwind one function, and where it catches exceptions.
pub struct UnwindEntry<'a> {
    pub entry: FrameDescriptionEntry<Bytes<'a>>,
    pub handlers: Option<Handlers>,
}

impl UnwindEntry<'_> {
    /// The code that it describes. A signal frame's entry starts one byte before its code.
    pub fn range(&self) -> Range<u64> {
        self.entry.initial_address() + u64::from(self.entry.is_signal_trampoline())..self.entry.end_address()
    }

    pub fn landing_pads(&self) -> impl Iterator<Item = u64> {
        self.handlers.iter().flat_map(|handlers| &handlers.call_sites).filter_map(|site| site.landing_pad)
    }
}

/// A module's `.eh_frame`.
pub struct Frames<'a> {
    pub section: EhFrame<Bytes<'a>>,
    pub address: u64,
    pub bases: BaseAddresses,
    /// In order of address.
    pub frames: Vec<UnwindEntry<'a>>,
}

impl<'a> Frames<'a> {
    pub fn read(image: &Image<'a>) -> Result<Self, Problem> {
        let (address, len) = locate(image).unwrap_or((0, 0));
        let section = EhFrame::new(image.bytes(address, len), LittleEndian);
        let bases = BaseAddresses::default().set_eh_frame(address);
        let mut frames = Vec::new();
        let mut entries = section.entries(&bases);
        loop {
            let partial = match entries.next() {
                Ok(Some(CieOrFde::Fde(partial))) => partial,
                Ok(Some(CieOrFde::Cie(_))) => continue,
                Err(error) if len != u64::MAX => return Err(error.into()),
                // Without a section header, other data may follow the last entry.
                Ok(None) | Err(_) => break,
            };
            let entry = partial.parse(EhFrame::cie_from_offset)?;
            if !image.text.contains(&entry.initial_address())
                || entry.len() > image.text.end - entry.initial_address()
            {
                continue;
            }
            let handlers = match entry.lsda() {
                Some(Pointer::Direct(address)) if image.file_offset(address).is_some() => {
                    Some(Handlers::read(image, address, entry.initial_address())?)
                }
                _ => None,
            };
            frames.push(UnwindEntry { entry, handlers });
        }
        frames.sort_by_key(|frame| frame.entry.initial_address());
        Ok(Self { section, address, bases, frames })
    }
}

fn locate(image: &Image) -> Option<(u64, u64)> {
    if let Some(range) = image.section(".eh_frame").map(|section| section.range()) {
        return Some((range.start, range.end - range.start));
    }
    let address = image.segment(tacit_elf::constants::PT_GNU_EH_FRAME)?.address;
    let bases = BaseAddresses::default().set_eh_frame_hdr(address);
    let index = EhFrameHdr::new(image.bytes_from(address), LittleEndian).parse(&bases, 8).ok()?;
    Some((index.eh_frame_ptr().direct().ok()?, u64::MAX))
}
