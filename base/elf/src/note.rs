//! Keeps one ELF note in a section of its own, which `strip` leaves in place.

use object::elf::{self, FileHeader64, SectionHeader64};
use object::read::elf::{FileHeader, SectionHeader, SectionTable};
use object::{LittleEndian as LE, U32, U64};

use crate::Problem;

/// The owner of every note that Tacit writes.
const OWNER: &[u8] = b"Tacit";

type Header = FileHeader64<LE>;

fn parse(file: &[u8]) -> Result<(&Header, SectionTable<'_, Header>), Problem> {
    let malformed = |error: object::Error| Problem::malformed(error);
    let header = Header::parse(file).map_err(malformed)?;
    header.endian().map_err(malformed)?;
    if header.e_machine(LE) != elf::EM_X86_64 {
        return Err(Problem::Malformed("it is for another architecture".into()));
    }
    Ok((header, header.sections(LE, file).map_err(malformed)?))
}

/// What a file has in a note's section.
#[non_exhaustive]
pub enum Found<'a> {
    /// It has no such section.
    Nothing,
    /// The section holds no whole note of Tacit's.
    Damaged,
    /// The note's type and contents.
    Note(u32, &'a [u8]),
}

/// Looks for the note in the section of this name.
pub fn find<'a>(file: &'a [u8], section_name: &str) -> Result<Found<'a>, Problem> {
    let Some((_, section)) = parse(file)?.1.section_by_name(LE, section_name.as_bytes()) else {
        return Ok(Found::Nothing);
    };
    let note = section.notes(LE, file).ok().flatten().and_then(|mut notes| notes.next().ok().flatten());
    Ok(note
        .filter(|note| note.name() == OWNER)
        .map_or(Found::Damaged, |note| Found::Note(note.n_type(LE), note.desc())))
}

/// Appends the note, and new section names and headers that list it.
pub fn attach(file: &[u8], section_name: &str, kind: u32, contents: &[u8]) -> Result<Vec<u8>, Problem> {
    let (&(mut header), table) = parse(file)?;
    let mut sections: Vec<_> = table.iter().copied().collect();
    if sections.len() + 1 >= elf::SHN_LORESERVE.into() {
        return Err(Problem::Malformed("it has too many sections".into()));
    }
    let (names_index, mut names) = if sections.is_empty() {
        sections = vec![new_section(0, elf::SHT_NULL, 0), new_section(1, elf::SHT_STRTAB, 1)];
        (1, b"\0.shstrtab\0".to_vec())
    } else {
        let index = usize::from(header.e_shstrndx(LE));
        let names = sections.get(index).and_then(|section| section.data(LE, file).ok());
        (index, names.ok_or(Problem::Malformed("its section names are missing".into()))?.to_vec())
    };
    let note_index =
        table.section_by_name(LE, section_name.as_bytes()).map_or(sections.len(), |(index, _)| index.0);
    if note_index == sections.len() {
        sections.push(new_section(names.len() as u32, elf::SHT_NOTE, 4));
        names.extend(section_name.bytes().chain([0]));
    }

    let mut output = file.to_vec();
    for (index, bytes) in [(note_index, encode_note(kind, contents)), (names_index, names)] {
        sections[index].sh_offset.set(LE, append(&mut output, &bytes));
        sections[index].sh_size.set(LE, bytes.len() as u64);
    }
    header.e_shoff.set(LE, append(&mut output, object::bytes_of_slice(&sections)));
    header.e_shnum.set(LE, sections.len() as u16);
    header.e_shentsize.set(LE, size_of::<SectionHeader64<LE>>() as u16);
    header.e_shstrndx.set(LE, names_index as u16);
    output[..size_of::<Header>()].copy_from_slice(object::bytes_of(&header));
    Ok(output)
}

fn encode_note(kind: u32, contents: &[u8]) -> Vec<u8> {
    let fields = [OWNER.len() as u32 + 1, contents.len() as u32, kind];
    let mut note: Vec<u8> = fields.into_iter().flat_map(u32::to_le_bytes).collect();
    for part in [&[OWNER, b"\0"].concat(), contents] {
        note.extend(part);
        note.resize(note.len().next_multiple_of(4), 0);
    }
    note
}

/// Returns the offset at which the bytes start.
fn append(file: &mut Vec<u8>, bytes: &[u8]) -> u64 {
    let offset = file.len().next_multiple_of(8);
    file.resize(offset, 0);
    file.extend(bytes);
    offset as u64
}

fn new_section(name: u32, kind: u32, alignment: u64) -> SectionHeader64<LE> {
    SectionHeader64 {
        sh_name: U32::new(LE, name),
        sh_type: U32::new(LE, kind),
        sh_flags: U64::default(),
        sh_addr: U64::default(),
        sh_offset: U64::default(),
        sh_size: U64::default(),
        sh_link: U32::default(),
        sh_info: U32::default(),
        sh_addralign: U64::new(LE, alignment),
        sh_entsize: U64::default(),
    }
}
