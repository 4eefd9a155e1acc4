//! Unwind tables for the rewritten code.

use std::ops::Range;

use gimli::write::{self, Address, CallFrameInstruction as New, EndianVec, Expression, FrameTable};
use gimli::{
    BaseAddresses, CallFrameInstruction as Old, CallFrameInstructionIter, CieOrFde, CommonInformationEntry,
};
use gimli::{DwEhPe, EhFrame, LittleEndian, Pointer, UnwindExpression, UnwindSection};

use tacit_elf::{NewAddress, OriginalAddress, Problem};

use super::{AddressMap, handlers};
use crate::facts::{Bytes, Frames, UnwindEntry};

const RELATIVE: DwEhPe = DwEhPe(gimli::DW_EH_PE_pcrel.0 | gimli::DW_EH_PE_sdata4.0);

/// The contents of three sections, which follow one another in this order.
pub struct Tables {
    pub handlers: Vec<u8>,
    pub frames: Vec<u8>,
    pub index: Vec<u8>,
}

/// Describes the copy of every function, in tables that start at `address`.
pub fn translate(original: &Frames, map: &AddressMap, address: NewAddress) -> Result<Tables, Problem> {
    let mut handlers = Vec::new();
    let mut copies = Vec::new();
    for frame in &original.frames {
        let range = frame.range();
        let Some(copy) = map.range(OriginalAddress::new(range.start)..OriginalAddress::new(range.end)) else {
            continue;
        };
        let at = address + handlers.len() as u64;
        if let Some(table) = &frame.handlers {
            handlers.extend(handlers::translate(table, map, copy.start, at));
        }
        copies.push((frame, copy.start.get()..copy.end.get(), frame.handlers.as_ref().map(|_| at.get())));
    }
    handlers.resize(handlers.len().next_multiple_of(8), 0);

    let frames_address = address.get() + handlers.len() as u64;
    let mut table = FrameTable::default();
    for (frame, range, handlers) in copies {
        if frame.entry.is_signal_trampoline() {
            // Handlers return to the original address of the restorer.
            let range = frame.entry.initial_address()..frame.entry.end_address();
            original.add(&mut table, frame, range, None, frames_address, |old| old)?;
        }
        let end = OriginalAddress::new(frame.range().end);
        let moved = |old| map.range(OriginalAddress::new(old)..end).map_or(u64::MAX, |rest| rest.start.get());
        original.add(&mut table, frame, range, handlers, frames_address, moved)?;
    }
    let mut section = write::EhFrame(EndianVec::new(LittleEndian));
    table
        .write_eh_frame(&mut section)
        .map_err(|error| Problem::malformed(format!("unwind tables: {error}")))?;
    let mut frames = section.0.into_vec();
    frames.extend([0; 4]);
    // A signal handler is shown an original address, from which it may unwind.
    let entries =
        original.frames.iter().map(|frame| &frame.entry).filter(|entry| !entry.is_signal_trampoline());
    let rows = entries.map(|entry| [entry.initial_address(), original.address + entry.offset() as u64]);
    let index = index(&frames, frames_address, rows.collect())?;
    Ok(Tables { handlers, frames, index })
}

impl Frames<'_> {
    /// Adds an entry for the code in `range`, with the rules of `frame` at the addresses that `place` gives them.
    fn add(
        &self,
        table: &mut FrameTable,
        frame: &UnwindEntry,
        range: Range<u64>,
        handlers: Option<u64>,
        section: u64,
        place: impl Fn(u64) -> u64,
    ) -> Result<(), Problem> {
        // The writer takes the section to start at zero.
        let relative = |address: u64| Address::Constant(address.wrapping_sub(section));
        let old = frame.entry.cie();
        let factor =
            i8::try_from(old.data_alignment_factor()).ok().filter(|&factor| factor != 0 && factor != -1);
        let encoding = gimli::Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 1 };
        let mut common = write::CommonInformationEntry::new(
            encoding,
            1,
            factor.unwrap_or(1),
            old.return_address_register(),
        );
        common.fde_address_encoding = RELATIVE;
        common.signal_trampoline = old.is_signal_trampoline();
        common.lsda_encoding = handlers.map(|_| RELATIVE);
        common.personality = old.personality().map(|pointer| match pointer {
            Pointer::Direct(address) => (RELATIVE, relative(address)),
            Pointer::Indirect(address) => {
                (DwEhPe(RELATIVE.0 | gimli::DW_EH_PE_indirect.0), relative(address))
            }
        });
        for (_, rule) in self.rules(old, old.instructions(&self.section, &self.bases), 0)? {
            common.add_instruction(rule);
        }
        let mut entry =
            write::FrameDescriptionEntry::new(relative(range.start), (range.end - range.start) as u32);
        entry.lsda = handlers.map(relative);
        let mut offset = 0;
        for (at, rule) in self.rules(
            old,
            frame.entry.instructions(&self.section, &self.bases),
            frame.entry.initial_address(),
        )? {
            offset = (place(at).clamp(range.start, range.end) - range.start).max(offset);
            entry.add_instruction(offset as u32, rule);
        }
        let common = table.add_cie(common);
        table.add_fde(common, entry);
        Ok(())
    }

    /// Each rule, with the original address from which it holds.
    fn rules(
        &self,
        common: &CommonInformationEntry<Bytes>,
        mut instructions: CallFrameInstructionIter<Bytes>,
        mut at: u64,
    ) -> Result<Vec<(u64, New)>, Problem> {
        let scaled = |factored: i64| i32::try_from(factored.saturating_mul(common.data_alignment_factor()));
        let offset = |offset: Result<i32, _>| {
            offset
                .ok()
                .filter(|&offset| offset != i32::MIN)
                .ok_or_else(|| Problem::malformed("an unwind offset is too large"))
        };
        let expression = |old: UnwindExpression<usize>| {
            old.get(&self.section).map(|bytes| Expression::raw(bytes.0.to_vec()))
        };
        let mut rules = Vec::new();
        while let Some(instruction) = instructions.next()? {
            let rule = match instruction {
                Old::SetLoc { address } => {
                    at = address;
                    continue;
                }
                Old::AdvanceLoc { delta } => {
                    at = at.saturating_add(u64::from(delta).saturating_mul(common.code_alignment_factor()));
                    continue;
                }
                Old::DefCfa { register, offset: bytes } => New::Cfa(register, offset(bytes.try_into())?),
                Old::DefCfaSf { register, factored_offset } => {
                    New::Cfa(register, offset(scaled(factored_offset))?)
                }
                Old::DefCfaRegister { register } => New::CfaRegister(register),
                Old::DefCfaOffset { offset: bytes } => New::CfaOffset(offset(bytes.try_into())?),
                Old::DefCfaOffsetSf { factored_offset } => New::CfaOffset(offset(scaled(factored_offset))?),
                Old::DefCfaExpression { expression: old } => New::CfaExpression(expression(old)?),
                Old::Undefined { register } => New::Undefined(register),
                Old::SameValue { register } => New::SameValue(register),
                Old::Offset { register, factored_offset } => {
                    New::Offset(register, offset(scaled(factored_offset as i64))?)
                }
                Old::OffsetExtendedSf { register, factored_offset } => {
                    New::Offset(register, offset(scaled(factored_offset))?)
                }
                Old::ValOffset { register, factored_offset } => {
                    New::ValOffset(register, offset(scaled(factored_offset as i64))?)
                }
                Old::ValOffsetSf { register, factored_offset } => {
                    New::ValOffset(register, offset(scaled(factored_offset))?)
                }
                Old::Register { dest_register, src_register } => New::Register(dest_register, src_register),
                Old::Expression { register, expression: old } => New::Expression(register, expression(old)?),
                Old::ValExpression { register, expression: old } => {
                    New::ValExpression(register, expression(old)?)
                }
                Old::Restore { register } => New::Restore(register),
                Old::RememberState => New::RememberState,
                Old::RestoreState => New::RestoreState,
                Old::ArgsSize { size } => New::ArgsSize(size as u32),
                _ => continue,
            };
            rules.push((at, rule));
        }
        Ok(rules)
    }
}

/// The sorted search table of `.eh_frame_hdr`, which follows the frames. `rows` are those for other entries.
fn index(frames: &[u8], frames_address: u64, mut rows: Vec<[u64; 2]>) -> Result<Vec<u8>, Problem> {
    let address = frames_address + frames.len() as u64;
    let (section, bases) =
        (EhFrame::new(frames, LittleEndian), BaseAddresses::default().set_eh_frame(frames_address));
    let mut entries = section.entries(&bases);
    while let Some(entry) = entries.next()? {
        if let CieOrFde::Fde(partial) = entry {
            let entry = partial.parse(EhFrame::cie_from_offset)?;
            rows.push([entry.initial_address(), frames_address + entry.offset() as u64]);
        }
    }
    rows.sort_unstable();
    let mut index =
        vec![1, RELATIVE.0, gimli::DW_EH_PE_udata4.0, gimli::DW_EH_PE_datarel.0 | gimli::DW_EH_PE_sdata4.0];
    let fields = [frames_address.wrapping_sub(address + 4), rows.len() as u64].into_iter();
    let fields = fields.chain(rows.into_iter().flatten().map(|target| target.wrapping_sub(address)));
    index.extend(fields.flat_map(|field| (field as u32).to_le_bytes()));
    Ok(index)
}
