//! Reads a file of observations a record at a time.

use std::fs::File;
use std::io::{self, BufRead, Read};
use std::path::Path;

use rustc_hash::FxHashMap;

use super::{END, Event, LONGEST_TEXT, MAGIC, SITE, VERSION};
use crate::machine::Site;

const MOST_SITES: usize = 1 << 24;

/// Whether this is a regular file that starts as one of `tacit sim --observe`.
pub fn holds_observations(path: &Path) -> bool {
    let mut magic = [0; MAGIC.len()];
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
        && &magic == MAGIC
}

#[derive(Clone, Copy, PartialEq)]
pub struct Record {
    pub cycle: u64,
    pub event: Event,
    /// An index into [`Sites`].
    pub site: usize,
    pub detail: u64,
}

/// The sites of all the files being read, so that equal sites have equal numbers.
#[derive(Default)]
pub struct Sites {
    pub all: Vec<Site>,
    numbers: FxHashMap<Site, usize>,
}

pub struct Reader<R> {
    from: R,
    /// Of the last record.
    pub cycle: u64,
    sites: Vec<usize>,
    has_ended: bool,
}

fn damaged(problem: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem.into())
}

impl<R: BufRead> Reader<R> {
    pub fn new(mut from: R) -> io::Result<Self> {
        let (mut magic, mut version) = ([0; MAGIC.len()], [0; 4]);
        if from.read_exact(&mut magic).and_then(|()| from.read_exact(&mut version)).is_err()
            || &magic != MAGIC
        {
            return Err(damaged("it holds something else"));
        }
        match u32::from_le_bytes(version) {
            VERSION => Ok(Self { from, cycle: 0, sites: Vec::new(), has_ended: false }),
            other => Err(damaged(format!("it has version {other}, not {VERSION}"))),
        }
    }

    pub fn next(&mut self, sites: &mut Sites) -> io::Result<Option<Record>> {
        while !self.has_ended {
            match self.byte()? {
                END if self.from.fill_buf()?.is_empty() => self.has_ended = true,
                SITE => self.define_site(sites)?,
                kind => return self.event(kind).map(Some),
            }
        }
        Ok(None)
    }

    fn event(&mut self, kind: u8) -> io::Result<Record> {
        let &event =
            Event::ALL.get(usize::from(kind)).ok_or_else(|| damaged("a record is of no known kind"))?;
        self.cycle = self.cycle.saturating_add(self.number()?);
        let site = self.number()? as usize;
        let &site = self.sites.get(site).ok_or_else(|| damaged("a record names no known site"))?;
        let detail = if event == Event::Commit { 0 } else { self.number()? };
        Ok(Record { cycle: self.cycle, event, site, detail })
    }

    fn define_site(&mut self, sites: &mut Sites) -> io::Result<()> {
        if self.sites.len() == MOST_SITES {
            return Err(damaged(format!("it has more than {MOST_SITES} sites")));
        }
        let (offset, module, function) = (self.number()?, self.text()?, self.text()?);
        let site = Site { module, offset, function: Some(function).filter(|it| !it.is_empty()) };
        let number = sites.numbers.entry(site).or_insert_with_key(|site| {
            sites.all.push(site.clone());
            sites.all.len() - 1
        });
        self.sites.push(*number);
        Ok(())
    }

    #[inline]
    fn byte(&mut self) -> io::Result<u8> {
        let &byte = self.from.fill_buf()?.first().ok_or_else(|| damaged("it is cut short"))?;
        self.from.consume(1);
        Ok(byte)
    }

    fn number(&mut self) -> io::Result<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(damaged("a number is too long"))
    }

    fn text(&mut self) -> io::Result<String> {
        let len = self.number()?;
        if len > LONGEST_TEXT as u64 {
            return Err(damaged(format!("a name is longer than {LONGEST_TEXT} bytes")));
        }
        let bytes: io::Result<Vec<_>> = (0..len).map(|_| self.byte()).collect();
        Ok(String::from_utf8_lossy(&bytes?).into())
    }
}
