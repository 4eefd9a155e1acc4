//! Streams a trace to a private temporary file, which takes the trace's name once it is whole.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::write::ZlibEncoder;
use tacit_output::{AtomicFile, PRIVATE};

use super::events::{Codec, MAX_EVENT_BYTES};
use super::{Event, INDEX_CHUNK, Index, MAGIC, MAX_CHUNK_BYTES, VERSION, is_trace};
use crate::Error;

#[derive(Default)]
struct Stream {
    codec: Codec,
    bytes: Vec<u8>,
    chunks: usize,
}

pub struct Writer {
    path: PathBuf,
    file: AtomicFile,
    streams: Vec<Stream>,
    /// The first failure, which `finish` reports.
    status: io::Result<()>,
}

impl Writer {
    pub fn create(path: &Path) -> Result<Self, Error> {
        let unwritable = |cause| Error::Write { path: path.to_owned(), cause };
        match fs::metadata(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(unwritable(error)),
            // `mktemp` leaves an empty file.
            Ok(metadata) if metadata.is_file() && (metadata.len() == 0 || is_trace(path)) => {}
            Ok(_) => return Err(Error::WouldOverwrite(path.to_owned())),
        }
        let mut file = AtomicFile::create(path, PRIVATE).map_err(unwritable)?;
        file.write_all(&[&MAGIC[..], &VERSION.to_le_bytes()].concat()).map_err(unwritable)?;
        Ok(Self { path: path.to_owned(), file, streams: Vec::new(), status: Ok(()) })
    }

    /// Returns the new thread's number.
    pub fn add_thread(&mut self) -> usize {
        self.streams.push(Stream::default());
        self.streams.len() - 1
    }

    pub fn push(&mut self, thread: usize, event: Event) {
        let Stream { codec, bytes, .. } = &mut self.streams[thread];
        codec.encode(event, bytes).expect("a vector takes any write");
        if bytes.len() > MAX_CHUNK_BYTES - MAX_EVENT_BYTES {
            self.flush(thread);
        }
    }

    /// Frees what the thread holds. It has no more events.
    pub fn end_thread(&mut self, thread: usize) {
        self.flush(thread);
        self.streams[thread].codec = Codec::default();
    }

    fn flush(&mut self, thread: usize) {
        let bytes = std::mem::take(&mut self.streams[thread].bytes);
        if !bytes.is_empty() && self.status.is_ok() {
            self.streams[thread].chunks += 1;
            self.status = self.write_chunk(thread as u32, &bytes);
        }
    }

    fn write_chunk(&mut self, thread: u32, bytes: &[u8]) -> io::Result<()> {
        let mut encoder = ZlibEncoder::new(Vec::new(), Compression::new(2));
        encoder.write_all(bytes)?;
        let packed = encoder.finish()?;
        let header = [thread, packed.len() as u32].map(u32::to_le_bytes);
        self.file.write_all(&[header.as_flattened(), &packed].concat())
    }

    /// Completes `index`, whose threads are in the order of their numbers, and returns the file's size.
    pub fn finish(mut self, index: &mut Index) -> Result<u64, Error> {
        for (number, thread) in index.threads.iter_mut().enumerate() {
            self.flush(number);
            thread.chunks = self.streams[number].chunks;
        }
        let path = self.path.clone();
        self.seal(index).map_err(|cause| Error::Write { path, cause })
    }

    fn seal(mut self, index: &Index) -> io::Result<u64> {
        std::mem::replace(&mut self.status, Ok(()))?;
        self.write_chunk(INDEX_CHUNK, &serde_json::to_vec(index)?)?;
        self.file.commit()?;
        Ok(self.path.metadata()?.len())
    }
}
