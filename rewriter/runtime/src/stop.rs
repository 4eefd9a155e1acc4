//! Ends the program with one `tacit:` line.

use core::fmt::{self, Write};

use crate::{kernel, sys};

macro_rules! stop {
    ($($message:tt)*) => { $crate::stop::with_message(format_args!($($message)*)) };
}
pub(crate) use stop;

/// Bytes from a file or a path, printed so that they cannot act on a terminal.
pub struct Text<'a>(pub &'a [u8]);

impl fmt::Display for Text<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.escape_ascii().fmt(out)
    }
}

struct Line {
    bytes: [u8; 512],
    len: usize,
}

impl Write for Line {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let taken = text.len().min(self.bytes.len() - 1 - self.len);
        self.bytes[self.len..][..taken].copy_from_slice(&text.as_bytes()[..taken]);
        self.len += taken;
        Ok(())
    }
}

#[cold]
pub fn with_message(message: fmt::Arguments) -> ! {
    kernel::try_signal_mask(!0);
    let mut line = Line { bytes: [0; 512], len: 0 };
    let _ = write!(line, "tacit: {message}");
    line.bytes[line.len] = b'\n';
    kernel::write(2, &line.bytes[..=line.len]);
    kernel::die_of(sys::SIGABRT)
}
