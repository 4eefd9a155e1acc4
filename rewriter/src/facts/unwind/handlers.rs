//! A function's exception table, as C++, Rust and C cleanups use it.

use std::ops::Range;

use gimli::{DwEhPe, EndianSlice, LittleEndian, Reader};

use super::Bytes;
use crate::error::Problem;
use tacit_elf::Image;

const MOST_CALL_SITES: usize = 1 << 18;

pub struct CallSite {
    pub range: Range<u64>,
    pub landing_pad: Option<u64>,
    /// The address of its first action record.
    pub action: Option<u64>,
}

pub struct Handlers {
    /// The encoding and the base address of the table of types.
    pub types: Option<(DwEhPe, u64)>,
    pub call_sites: Vec<CallSite>,
}

fn read_value(input: &mut Bytes, encoding: DwEhPe) -> Result<u64, Problem> {
    Ok(match encoding.format() {
        gimli::DW_EH_PE_uleb128 => input.read_uleb128()?,
        gimli::DW_EH_PE_sleb128 => input.read_sleb128()? as u64,
        gimli::DW_EH_PE_udata2 => input.read_u16()?.into(),
        gimli::DW_EH_PE_udata4 => input.read_u32()?.into(),
        gimli::DW_EH_PE_sdata4 => input.read_i32()? as u64,
        gimli::DW_EH_PE_absptr | gimli::DW_EH_PE_udata8 | gimli::DW_EH_PE_sdata8 => input.read_u64()?,
        _ => return Err(Problem::malformed("an exception table has an unknown encoding")),
    })
}

impl Handlers {
    pub fn read(image: &Image, address: u64, function: u64) -> Result<Self, Problem> {
        let bytes = image.bytes_from(address);
        let mut input = EndianSlice::new(bytes, LittleEndian);
        let position = |input: &Bytes| address + (bytes.len() - input.len()) as u64;
        let pads_base = match DwEhPe(input.read_u8()?) {
            gimli::DW_EH_PE_omit => function,
            encoding if encoding.application() == gimli::DW_EH_PE_pcrel => {
                position(&input).wrapping_add(read_value(&mut input, encoding)?)
            }
            encoding => read_value(&mut input, encoding)?,
        };
        let types = match DwEhPe(input.read_u8()?) {
            gimli::DW_EH_PE_omit => None,
            encoding => Some((encoding, input.read_uleb128()?.wrapping_add(position(&input)))),
        };
        let encoding = DwEhPe(input.read_u8()?);
        let len = input.read_uleb128()?;
        let mut table = input.split(len as usize)?;
        let actions = position(&input);
        let mut call_sites = Vec::new();
        while !table.is_empty() {
            if call_sites.len() == MOST_CALL_SITES {
                return Err(Problem::TooLarge("a function has more than 262,144 call sites"));
            }
            let start = function.wrapping_add(read_value(&mut table, encoding)?);
            let range = start..start.wrapping_add(read_value(&mut table, encoding)?);
            let (pad, action) = (read_value(&mut table, encoding)?, table.read_uleb128()?);
            call_sites.push(CallSite {
                range,
                landing_pad: (pad != 0).then(|| pads_base.wrapping_add(pad)),
                action: action.checked_sub(1).map(|offset| actions.wrapping_add(offset)),
            });
        }
        Ok(Self { types, call_sites })
    }
}
