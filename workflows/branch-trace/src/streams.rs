//! Keeps what a program reads from inherited descriptors, so that later runs can read it too.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::sync::{Arc, Mutex};

use tacit_simcore::anonymous_file;

const MOST_BYTES: usize = 256 << 20;
/// How long to wait for a pipe that nobody has read yet, and that may be there only by inheritance.
const PATIENCE_MILLISECONDS: i32 = 500;

/// An inherited descriptor whose contents are kept, so that a later run can read them again.
pub struct Stream {
    fd: i32,
    kept: Arc<Mutex<Vec<u8>>>,
}

pub(crate) fn in_memory(bytes: &[u8]) -> io::Result<File> {
    let file = anonymous_file()?;
    file.write_all_at(bytes, 0).map(|()| file)
}

fn put_in_place(file: impl AsFd, fd: i32) -> io::Result<()> {
    // SAFETY: the call takes no pointers, and no Rust object owns an inherited descriptor.
    let result = unsafe { libc::dup2(file.as_fd().as_raw_fd(), fd) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn has_input(file: &File) -> bool {
    let mut entry = libc::pollfd { fd: file.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: the pointer is to one pollfd, as the count says.
    unsafe { libc::poll(&mut entry, 1, PATIENCE_MILLISECONDS) > 0 }
}

impl Stream {
    /// Starts keeping `fd`. `None` for one that is closed or a device, such as a terminal.
    ///
    /// A pipe may never end. So if training `will_read` it, it is copied as it flows.
    pub fn keep(fd: i32, will_read: bool) -> io::Result<Option<Self>> {
        // SAFETY: the call takes no pointers.
        if unsafe { libc::fcntl(fd, libc::F_GETFD) } != 0 {
            return Ok(None);
        }
        // SAFETY: the descriptor is open, and nothing closes it during the copy.
        let mut source = File::from(unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned()?);
        let (kind, mut bytes) = (source.metadata()?.file_type(), Vec::new());
        if kind.is_file() {
            let start = source.stream_position()?;
            (&source).take(MOST_BYTES as u64).read_to_end(&mut bytes)?;
            source.seek(io::SeekFrom::Start(start))?;
        } else if !kind.is_fifo() && !kind.is_socket() {
            return Ok(None);
        } else if will_read {
            return Self::tap(fd, source).map(Some);
        } else if has_input(&source) {
            source.take(MOST_BYTES as u64).read_to_end(&mut bytes)?;
        }
        Ok(Some(Self { fd, kept: Arc::new(bytes.into()) }))
    }

    /// Keeps standard input and these descriptors, as far as they can be kept.
    pub fn keep_all(descriptors: &[i32], will_read: bool) -> io::Result<Vec<Self>> {
        let descriptors: BTreeSet<_> = descriptors.iter().copied().chain([0]).collect();
        descriptors.into_iter().filter_map(|fd| Self::keep(fd, will_read).transpose()).collect()
    }

    fn tap(fd: i32, mut source: File) -> io::Result<Self> {
        let (reader, mut writer) = io::pipe()?;
        put_in_place(reader, fd)?;
        let stream = Self { fd, kept: Arc::default() };
        let kept = stream.kept.clone();
        std::thread::spawn(move || {
            let mut buffer = vec![0; 1 << 16];
            while let Ok(len @ 1..) = source.read(&mut buffer) {
                if let Some(mut kept) = kept.lock().ok().filter(|kept| kept.len() < MOST_BYTES) {
                    kept.extend(&buffer[..len]);
                }
                if writer.write_all(&buffer[..len]).is_err() {
                    break;
                }
            }
        });
        Ok(stream)
    }

    /// The descriptor, and what has come through it.
    pub fn contents(&self) -> (i32, Vec<u8>) {
        (self.fd, self.kept.lock().map(|kept| kept.clone()).unwrap_or_default())
    }

    /// Lets another training run read the same from the start.
    pub fn rewind(&self) -> io::Result<()> {
        put_in_place(in_memory(&self.contents().1)?, self.fd)
    }
}
