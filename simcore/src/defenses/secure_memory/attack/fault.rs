//! A fault to inject, as the user writes it.

use std::str::FromStr;

/// An address, perhaps relative to a symbol.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct SymbolicAddress {
    pub symbol: Option<String>,
    pub offset: u64,
}

/// The `arrival`th time, from 1, that the program is about to run the instruction at `code`.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Moment {
    pub code: SymbolicAddress,
    pub arrival: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Change {
    /// Flips these bits of the little-endian word at the place.
    Flip(u64),
    /// Exchanges the block and its MAC with those of another place.
    Swap(SymbolicAddress),
    /// Puts back the block, its MAC and its page's counters as they were at an earlier moment.
    Replay(Moment),
}

/// `flip:PLACE:BITS@MOMENT`, `swap:PLACE:PLACE@MOMENT` or `replay:PLACE:MOMENT@MOMENT`.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub(super) text: String,
    pub(super) place: SymbolicAddress,
    pub(super) change: Change,
    pub(super) moment: Moment,
}

fn number(text: &str) -> Result<u64, String> {
    let parsed = text.strip_prefix("0x").map_or_else(|| text.parse(), |hex| u64::from_str_radix(hex, 16));
    parsed.map_err(|_| format!("`{text}` is not a number like 64 or 0x40"))
}

fn positive(text: &str) -> Result<u64, String> {
    Some(number(text)?).filter(|&it| it != 0).ok_or_else(|| format!("`{text}` must be at least 1"))
}

fn place(text: &str) -> Result<SymbolicAddress, String> {
    if text.starts_with(|it: char| it.is_ascii_digit()) {
        return Ok(SymbolicAddress { symbol: None, offset: number(text)? });
    }
    match text.rsplit_once('+').unwrap_or((text, "0")) {
        ("", _) => Err("a place is a symbol, SYMBOL+OFFSET or an address".into()),
        (symbol, offset) => Ok(SymbolicAddress { symbol: Some(symbol.into()), offset: number(offset)? }),
    }
}

fn moment(text: &str) -> Result<Moment, String> {
    let (code, arrival) = text.split_once('#').unwrap_or((text, "1"));
    Ok(Moment { code: place(code)?, arrival: positive(arrival)? })
}

impl FromStr for Fault {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const FORMS: &str =
            "write flip:PLACE:BITS@FUNCTION, swap:PLACE:PLACE@FUNCTION or replay:PLACE:FUNCTION@FUNCTION";
        let (what, when) = text.split_once('@').ok_or(FORMS)?;
        let (target, change) = match what.split(':').collect::<Vec<_>>()[..] {
            ["flip", target, bits] => (target, Change::Flip(positive(bits)?)),
            ["swap", target, other] => (target, Change::Swap(place(other)?)),
            ["replay", target, earlier] => (target, Change::Replay(moment(earlier)?)),
            _ => return Err(FORMS.into()),
        };
        Ok(Self { text: text.into(), place: place(target)?, change, moment: moment(when)? })
    }
}
