//! The events of a traced program, as an observer sees them.

use std::ffi::OsStr;
use std::ops::Range;
use std::path::Path;

use crate::Runs;

/// Receives the events of all processes and threads, in an order in which they could have happened.
pub trait Observer {
    fn event(&mut self, origin: Origin, event: Event<'_>);

    /// Consecutive executions of whole blocks by one thread.
    fn runs(&mut self, origin: Origin, runs: &mut Runs);

    /// A signal interrupted the instruction at `from`, and its handler has the thread go on at `to` instead.
    fn redirection(&mut self, _origin: Origin, _from: u64, _to: u64) {}
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Origin {
    /// The process that owns the address space: for the child of a `vfork`, its parent.
    pub process: u32,
    pub thread: u32,
}

impl Origin {
    /// From the first word of a message.
    pub(crate) fn from_word(ids: u64) -> Self {
        Self { process: ids as u32, thread: (ids >> 32) as u32 }
    }
}

/// One execution of a block.
#[derive(Clone, Copy, Debug)]
pub struct Run<'a> {
    pub block: u32,
    /// The captured registers, where [`Capture::word`] says.
    pub words: &'a [u64],
}

#[derive(Clone, Debug)]
pub enum Event<'a> {
    /// The process starts a program, at launch or by `exec`. Its earlier blocks and threads are gone.
    Program {
        path: &'a Path,
    },
    /// Part of a file that may be a module is now mapped, from `offset` on.
    Mapping {
        address: u64,
        offset: u64,
        path: &'a Path,
    },
    Argument {
        index: u64,
        bytes: Range<u64>,
    },
    Variable {
        name: &'a OsStr,
        value: Range<u64>,
    },
    /// Defines a block before its first run. Ids are per process, and a fork inherits them.
    Block(&'a Block),
    /// A run that ended before the instruction at `address`, which faulted.
    Fault {
        run: Run<'a>,
        address: u64,
    },
    ThreadStart {
        is_vfork: bool,
    },
    ThreadExit,
    /// The process is about to be copied, as it is now.
    Forking {
        fork: u64,
    },
    /// The first event of the copy.
    Forked {
        fork: u64,
    },
    SyscallEntry(&'a Syscall),
    /// A call that a signal interrupts, or that ends the thread, may have no exit.
    SyscallExit {
        call: &'a Syscall,
        result: i64,
    },
    Opened {
        fd: i32,
        path: &'a Path,
    },
    /// A new pipe or socket pair: what is written to one end is read from the other.
    Channel {
        ends: [FileId; 2],
    },
    /// Memory now holds one of [`Launch::values`](crate::Launch::values).
    Value {
        index: usize,
        bytes: Range<u64>,
    },
    /// A handler starts, with its stack pointer at `frame`.
    Signal {
        number: i32,
        frame: u64,
    },
    /// The handler that started at `frame` has returned.
    SignalReturn {
        frame: u64,
    },
}

/// Instructions that run one after another.
#[derive(Clone, Debug, Default)]
pub struct Block {
    pub id: u32,
    pub address: u64,
    pub code: Vec<u8>,
    /// In the order of their offsets.
    pub captures: Vec<Capture>,
}

#[derive(Clone, Copy, Debug)]
pub struct Capture {
    /// The register is read just before the instruction at this offset in the block's code.
    pub offset: u16,
    pub register: Captured,
    /// Where a run holds the value. A vector takes four words.
    pub word: u16,
}

/// Registers are numbered as the instruction set encodes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Captured {
    General(u8),
    FsBase,
    GsBase,
    Vector(u8),
}

impl Block {
    /// Whether runs hold `register` as it is just before the instruction at `offset`.
    pub fn captures_at(&self, register: Captured, offset: usize) -> bool {
        self.up_to(offset).take_while(|it| usize::from(it.offset) == offset).any(|it| it.register == register)
    }

    /// The latest comes first.
    fn up_to(&self, offset: usize) -> impl Iterator<Item = &Capture> {
        self.captures[..self.captures.partition_point(|it| usize::from(it.offset) <= offset)].iter().rev()
    }

    /// Where a run holds `register`, for an instruction at `offset` that forms an address from it.
    /// Since then, `rsp` may have moved by `push`, `pop`, or the addition or subtraction of a constant.
    pub fn word_of(&self, register: Captured, offset: usize) -> Option<u16> {
        self.up_to(offset).find(|it| it.register == register).map(|it| it.word)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Syscall {
    pub number: i64,
    pub arguments: [u64; 6],
    /// The file that the call reads, writes or maps.
    pub file: Option<File>,
    /// Set for the calls that move bytes between `file` and `buffers`.
    pub direction: Option<Direction>,
    pub buffers: Vec<Range<u64>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    IntoMemory,
    OutOfMemory,
}

#[derive(Clone, Copy, Debug)]
pub struct File {
    pub id: FileId,
    /// Where in a regular file the call starts.
    pub position: Option<u64>,
}

/// A character device is its device number with inode zero, whichever node names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileId {
    pub device: u64,
    pub inode: u64,
}

impl From<&std::fs::Metadata> for FileId {
    fn from(metadata: &std::fs::Metadata) -> Self {
        use std::os::unix::fs::{FileTypeExt, MetadataExt};
        if metadata.file_type().is_char_device() {
            Self { device: metadata.rdev(), inode: 0 }
        } else {
            Self { device: metadata.dev(), inode: metadata.ino() }
        }
    }
}
