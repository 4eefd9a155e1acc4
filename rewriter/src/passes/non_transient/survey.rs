//! What one module's file and its profile say about its secret memory.

use std::collections::BTreeSet;
use std::ops::Range;

use tacit_elf::constants as elf;
use tacit_hints::non_transient::ModuleSecrets;
use tacit_profile::Profile;

use crate::error::{Error, OfFile};
use crate::folder::Source;
use tacit_elf::{Image, Linkage, PAGE};

/// From `tacit.h`: where `TACIT_SECRET` puts variables, and the NOP after `tacit_malloc_nospec`'s call.
const SECRET_SECTION: &str = "tacit_secret";
const ALLOCATION_MARKER: &[u8] = b"\x0f\x1f\x84\x37TACN";
/// The compiler may put a few moves between the call and its marker.
const MARKER_REACH: u64 = 64;

pub struct Survey {
    /// Its index in the draft.
    pub source: usize,
    pub secrets: ModuleSecrets,
    /// The size of its first code segment, and the address and size of its first data segment.
    pub fingerprint: [u64; 3],
    pub has_secret_section: bool,
    pub asks_for_arena: bool,
    /// Whether it can free a block other than through the C library's `free`.
    pub brings_allocator: bool,
    /// Whether it seems to ask the kernel for memory with an instruction of its own.
    pub asks_kernel: bool,
}

fn pages_of(range: Range<u64>) -> impl Iterator<Item = u64> {
    (range.start & !(PAGE - 1)..range.end).step_by(PAGE as usize)
}

fn runs_of(pages: BTreeSet<u64>) -> Vec<Range<u64>> {
    let mut runs: Vec<Range<u64>> = Vec::new();
    for page in pages {
        match runs.last_mut() {
            Some(last) if last.end == page => last.end += PAGE,
            _ => runs.push(page..page + PAGE),
        }
    }
    runs
}

fn markers(image: &Image) -> Vec<u64> {
    let code = image.loadable().filter(|segment| segment.flags & elf::PF_X != 0);
    code.flat_map(|segment| {
        let found =
            memchr::memmem::find_iter(image.bytes(segment.address, segment.file_len), ALLOCATION_MARKER);
        found.map(|offset| segment.address + offset as u64)
    })
    .collect()
}

/// Looks for the number of `mmap` or `brk` in `eax`, shortly before a `syscall`.
fn asks_kernel(image: &Image) -> bool {
    const REACH: usize = 64;
    const NUMBERS: [&[u8]; 2] = [b"\xb8\x09\0\0\0", b"\xb8\x0c\0\0\0"];
    image.loadable().filter(|segment| segment.is_executable()).any(|segment| {
        let code = image.bytes(segment.address, segment.file_len);
        let mut before_calls =
            memchr::memmem::find_iter(code, b"\x0f\x05").map(|at| &code[at.saturating_sub(REACH)..at]);
        before_calls.any(|before| before.windows(5).any(|bytes| NUMBERS.contains(&bytes)))
    })
}

fn brings_allocator(linkage: &Linkage) -> bool {
    let defines = |name: &[u8]| linkage.symbols.iter().any(|it| it.is_defined && it.name == name);
    let imports = |name: &[u8]| linkage.symbols.iter().any(|it| !it.is_defined && it.name == name);
    defines(b"free") && !defines(b"__libc_start_main")
        || imports(b"__libc_free")
        || imports(b"__libc_realloc")
}

impl Survey {
    pub fn new(index: usize, source: &Source, profile: &Profile) -> Result<Self, Error> {
        let image = Image::parse_headers(&source.data).map_err(|problem| problem.of(&source.path))?;
        let trained = crate::passes::trained_of(profile, source);
        let start = image.loadable().next().map_or(0, |first| first.address & !(PAGE - 1));
        let end = image.loadable().next_back().map_or(0, |last| last.range().end.min(1 << 31));
        let extent = start..end.max(start + 1).next_multiple_of(PAGE);

        let section = image.section(SECRET_SECTION).map(|it| it.range()).filter(|it| !it.is_empty());
        let annotated = section.iter().flat_map(|it| pages_of(it.start..it.end.min(extent.end)));
        let pages = trained.secret_pages.iter().map(|page| page & !(PAGE - 1)).chain(annotated);
        let markers = markers(&image);
        let is_secret = |call: &u64| {
            trained.allocations[call]
                || markers.iter().any(|marker| marker.wrapping_sub(*call) < MARKER_REACH)
        };
        let calls = trained.allocations.keys().copied().filter(|call| extent.contains(call));
        let (secret_sites, public_sites) = calls.partition(is_secret);
        let first_with =
            |flag| image.loadable().find(|it| it.flags & flag != 0).map_or([0; 2], |it| [it.address, it.len]);
        let ([_, code_bytes], [data_start, data_bytes]) = (first_with(elf::PF_X), first_with(elf::PF_W));
        Ok(Self {
            source: index,
            secrets: ModuleSecrets {
                name: source.name.to_string_lossy().into(),
                pages: runs_of(pages.filter(|page| extent.contains(page)).collect()),
                extent,
                secret_sites,
                public_sites,
            },
            fingerprint: [code_bytes, data_start, data_bytes],
            has_secret_section: section.is_some(),
            asks_for_arena: !markers.is_empty(),
            asks_kernel: !source.is_part_of_glibc() && asks_kernel(&image),
            brings_allocator: brings_allocator(&Linkage::read(&image)),
        })
    }

    pub fn allocates(&self) -> bool {
        !self.secrets.secret_sites.is_empty() || !self.secrets.public_sites.is_empty()
    }
}
