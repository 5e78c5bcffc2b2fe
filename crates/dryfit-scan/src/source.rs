//! A file's bytes, decompressed.

use std::fs::File;
use std::io::{self, Cursor, Read, Seek};
use std::path::Path;

const HEAD_BYTES: u64 = 64 << 10;
/// What `zstd --long=31` needs.
const MAX_WINDOW_LOG: u32 = 31;

pub struct Source {
    /// The first bytes, by which a format is known.
    pub head: Vec<u8>,
    rest: Box<dyn Read>,
    /// The file itself, if it is neither compressed nor a pipe.
    plain: Option<File>,
}

impl Source {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let plain = file.metadata()?.is_file().then(|| file.try_clone()).transpose()?;
        let source = Self::new(file, plain)?;
        match source.head[..] {
            [0x1f, 0x8b, 8, ..] => Self::new(flate2::read::MultiGzDecoder::new(source.stream()), None),
            // The second is a skippable frame, with which pzstd begins.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                let mut decoder = zstd::Decoder::new(source.stream())?;
                decoder.window_log_max(MAX_WINDOW_LOG)?;
                Self::new(decoder, None)
            }
            _ => Ok(source),
        }
    }

    pub fn new(mut rest: impl Read + 'static, plain: Option<File>) -> io::Result<Self> {
        let mut head = Vec::new();
        rest.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
        Ok(Self { head, rest: Box::new(rest), plain })
    }

    pub fn stream(self) -> impl Read + 'static {
        Cursor::new(self.head).chain(self.rest)
    }

    /// For formats that are read out of order. What can't seek is copied to a temporary file.
    pub fn seekable(mut self) -> io::Result<File> {
        let mut file = match self.plain.take() {
            Some(file) => file,
            None => {
                let mut copy = tempfile::tempfile()?;
                io::copy(&mut self.stream(), &mut copy)?;
                copy
            }
        };
        file.rewind()?;
        Ok(file)
    }
}
