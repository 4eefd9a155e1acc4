//! Writes `struct settings` of the start-up library; see `startup/startup.h`.

use iced_x86::{Decoder, DecoderOptions};
use tacit_hints::non_transient::{MOST_MODULES, MOST_RANGES, SecretMemory};

use super::survey::Survey;
use crate::folder::Draft;
use tacit_elf::Image;
use tacit_elf::origins::Origins;

pub const MAGIC: &[u8; 16] = b"tacit settings 1";
/// A site beyond these counts as unknown, and so allocates in the arena.
const MOST_SITES: usize = 8192;
const NAME_BYTES: usize = 64;
const MODULE_BYTES: usize = 7 * size_of::<u32>() + NAME_BYTES;
const RANGE_BYTES: usize = 2 * size_of::<u32>();

pub struct Settings {
    pub record: SecretMemory,
    /// How many buffers masking keeps for each byte.
    pub shadows: u32,
    pub splits_stacks: bool,
    pub surveys: Vec<Survey>,
}

fn words(values: impl IntoIterator<Item = u64>) -> impl Iterator<Item = u8> {
    values.into_iter().flat_map(|value| (value as u32).to_le_bytes())
}

/// The addresses, in order, to which these calls of the original return in the file that will run.
fn return_addresses(file: &[u8], calls: &[u64]) -> Vec<u64> {
    let Ok(image) = Image::parse_headers(file) else { return Vec::new() };
    let decode = |address, len| {
        Decoder::with_ip(64, image.bytes(address, len), address, DecoderOptions::NONE).into_iter()
    };
    let Some(origins) = Origins::read(file) else {
        let first = |&call: &u64| decode(call, image.bytes_from(call).len() as u64).next();
        return calls.iter().filter_map(first).map(|call| call.next_ip()).collect();
    };
    let pieces = origins.pieces().zip(origins.pieces().skip(1));
    let templates = pieces.filter(|((_, original), _)| calls.binary_search(original).is_ok());
    let instructions = templates.flat_map(|((start, _), (end, _))| decode(start, end - start));
    instructions.filter(|it| it.is_call_near() || it.is_call_near_indirect()).map(|it| it.next_ip()).collect()
}

impl Settings {
    pub fn encode(&self, draft: &Draft) -> Vec<u8> {
        let (mut modules, mut ranges, mut sites) = (Vec::new(), Vec::new(), Vec::new());
        for survey in &self.surveys {
            let (secrets, first_range, first_site) = (&survey.secrets, ranges.len(), sites.len());
            let file =
                draft.outputs[survey.source].bytes.as_ref().unwrap_or(&draft.sources.all[survey.source].data);
            ranges.extend(secrets.pages.iter().map(|range| [range.start, range.end]));
            sites.extend(return_addresses(file, &secrets.public_sites));
            sites.truncate(MOST_SITES);
            let slices = [first_range, ranges.len(), first_site, sites.len()].map(|index| index as u64);
            modules.extend(words(survey.fingerprint.into_iter().chain(slices)));
            let name = secrets.name.bytes().take(NAME_BYTES - 1);
            modules.extend(name.chain(std::iter::repeat(0)).take(NAME_BYTES));
        }
        modules.resize(MOST_MODULES * MODULE_BYTES, 0);
        let mut ranges: Vec<u8> = words(ranges.concat()).collect();
        ranges.resize(MOST_RANGES * RANGE_BYTES, 0);

        let record = &self.record;
        let flags = [record.stacks, record.arena, record.thread_storage, record.mappings, self.splits_stacks];
        let flags = flags.iter().enumerate().map(|(bit, &is_set)| u64::from(is_set) << bit).sum();
        let header = words([flags, self.shadows.into(), self.surveys.len() as u64]);
        MAGIC.iter().copied().chain(header).chain(modules).chain(ranges).chain(words(sites)).collect()
    }
}
