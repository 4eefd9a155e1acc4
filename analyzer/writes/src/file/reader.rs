//! Opens a trace, checks its structure, and reads one thread's events a chunk at a time.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use flate2::read::ZlibDecoder;

use super::events::Codec;
use super::{Event, INDEX_CHUNK, Index, MAGIC, MAX_CHUNK_BYTES, MAX_INDEX_BYTES, MAX_MODULES, VERSION};
use crate::Error;

const HEADER_BYTES: u64 = 12;
/// A zlib stream has two bytes of header and four of checksum.
const MIN_CHUNK_BYTES: usize = 6;

#[derive(Clone, Copy)]
struct Chunk {
    offset: u64,
    bytes: usize,
}

enum Contents {
    File(File),
    Memory(Vec<u8>),
}

/// An open trace file. Its events are read as they are needed.
pub struct Trace {
    /// What it says about the run as a whole.
    pub index: Index,
    pub(crate) path: PathBuf,
    contents: Contents,
    chunks: HashMap<u32, Vec<Chunk>>,
}

/// Whether `path` starts as a trace of any version does.
pub fn is_trace(path: &Path) -> bool {
    let mut magic = [0; MAGIC.len()];
    // Opening a pipe might never end.
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
        && magic == MAGIC
}

impl Trace {
    /// Reads and checks the index.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let unreadable = |cause| Error::Read { path: path.to_owned(), cause };
        let metadata = path.metadata().map_err(unreadable)?;
        let file = metadata.is_file().then(|| File::open(path)).transpose().map_err(unreadable)?;
        let file = file.filter(|_| is_trace(path)).ok_or_else(|| Error::NotATrace(path.to_owned()))?;
        Self::check(Contents::File(file), metadata.len(), path)
    }

    /// Reads a trace that is in memory. `path` only names it in errors.
    pub fn from_bytes(bytes: &[u8], path: &Path) -> Result<Self, Error> {
        if !bytes.starts_with(&MAGIC) {
            return Err(Error::NotATrace(path.to_owned()));
        }
        Self::check(Contents::Memory(bytes.to_vec()), bytes.len() as u64, path)
    }

    fn check(contents: Contents, file_bytes: u64, path: &Path) -> Result<Self, Error> {
        let mut trace =
            Self { index: Index::default(), path: path.to_owned(), contents, chunks: HashMap::new() };
        match trace.number_at(MAGIC.len() as u64)? {
            VERSION => {}
            version => return Err(Error::Version { path: trace.path, version }),
        }
        let index = trace.find_chunks(file_bytes)?;
        trace.index = serde_json::from_slice(&trace.unpack(index, MAX_INDEX_BYTES)?)
            .map_err(|_| trace.damaged("its index is invalid"))?;
        if trace.is_consistent() { Ok(trace) } else { Err(trace.damaged("its index does not match it")) }
    }

    /// Returns the index's chunk, which is the last.
    fn find_chunks(&mut self, file_bytes: u64) -> Result<Chunk, Error> {
        let mut offset = HEADER_BYTES;
        loop {
            let thread = self.number_at(offset)?;
            let chunk = Chunk { offset: offset + 8, bytes: self.number_at(offset + 4)? as usize };
            offset = chunk.offset + chunk.bytes as u64;
            if offset > file_bytes {
                return Err(self.damaged("it is cut short"));
            } else if chunk.bytes < MIN_CHUNK_BYTES || (thread == INDEX_CHUNK && offset < file_bytes) {
                return Err(self.damaged("a chunk is invalid"));
            } else if thread == INDEX_CHUNK {
                return Ok(chunk);
            }
            self.chunks.entry(thread).or_default().push(chunk);
        }
    }

    fn is_consistent(&self) -> bool {
        let Index { modules, sites, threads, .. } = &self.index;
        (1..=MAX_MODULES).contains(&modules.len())
            && sites.iter().all(|site| site.module < modules.len())
            && self.chunks.keys().all(|&thread| (thread as usize) < threads.len())
            && threads.iter().enumerate().all(|(number, it)| self.chunks_of(number).len() == it.chunks)
            && threads.iter().map(|thread| &thread.name).collect::<HashSet<_>>().len() == threads.len()
    }

    fn chunks_of(&self, thread: usize) -> &[Chunk] {
        self.chunks.get(&(thread as u32)).map_or(&[], Vec::as_slice)
    }

    fn damaged(&self, detail: &'static str) -> Error {
        Error::Damaged { path: self.path.clone(), detail }
    }

    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> Result<(), Error> {
        let read = match &self.contents {
            Contents::File(file) => file.read_exact_at(bytes, offset),
            Contents::Memory(all) => all.get(offset as usize..).unwrap_or_default().read_exact(bytes),
        };
        read.map_err(|cause| match cause.kind() {
            std::io::ErrorKind::UnexpectedEof => self.damaged("it is cut short"),
            _ => Error::Read { path: self.path.clone(), cause },
        })
    }

    fn number_at(&self, offset: u64) -> Result<u32, Error> {
        let mut bytes = [0; 4];
        self.read_at(offset, &mut bytes).map(|()| u32::from_le_bytes(bytes))
    }

    fn unpack(&self, chunk: Chunk, limit: usize) -> Result<Vec<u8>, Error> {
        if chunk.bytes > 2 * limit {
            return Err(self.damaged("a chunk is too large"));
        }
        let (mut packed, mut bytes) = (vec![0; chunk.bytes], Vec::new());
        self.read_at(chunk.offset, &mut packed)?;
        let mut decoder = ZlibDecoder::new(&packed[..]).take(limit as u64 + 1);
        match decoder.read_to_end(&mut bytes) {
            Ok(length) if length > limit => Err(self.damaged("a chunk is too large")),
            Ok(_) => Ok(bytes),
            Err(_) => Err(self.damaged("a chunk fails its checksum")),
        }
    }

    pub(crate) fn events(&self, thread: usize) -> Events<'_> {
        Events {
            trace: self,
            chunks: self.chunks_of(thread),
            bytes: Vec::new(),
            at: 0,
            codec: Codec::default(),
        }
    }
}

pub struct Events<'a> {
    trace: &'a Trace,
    /// Those that are still unread.
    chunks: &'a [Chunk],
    bytes: Vec<u8>,
    at: usize,
    codec: Codec,
}

impl Events<'_> {
    pub fn read(&mut self) -> Result<Option<Event>, Error> {
        while self.at == self.bytes.len() {
            let Some(&chunk) = self.chunks.split_off_first() else { return Ok(None) };
            (self.bytes, self.at) = (self.trace.unpack(chunk, MAX_CHUNK_BYTES)?, 0);
        }
        let decoded = self.codec.decode(&self.bytes[self.at..], self.trace.index.sites.len());
        let (event, length) = decoded.ok_or_else(|| self.trace.damaged("an event is invalid"))?;
        self.at += length;
        Ok(Some(event))
    }
}
