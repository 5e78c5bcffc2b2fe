//! An input's bytes, unpacked and decoded, and what kind of thing they are.

use std::io::{self, Cursor, Read};
use std::sync::LazyLock;

use encoding_rs_io::DecodeReaderBytesBuilder;
use regex::bytes::Regex;

use crate::Refusal;

const HEAD_BYTES: u64 = 64 << 10;
const WANTED: &str = "Give an error message, a log, a PyTorch memory snapshot or a saved report.";
const UNPACK: &str = "is packed in a format that dryfit doesn't read. Unpack it first.";
const SCREENSHOT: &str = "is a picture. Copy the message as text, and paste it into `dryfit explain -`.";
const FOREIGN: [(&[u8], &str); 7] = [
    (
        b"PK\x03\x04",
        "is a zip archive, as torch.save writes. Unpack the log in it, or save a snapshot with \
         torch.cuda.memory._dump_snapshot.",
    ),
    (b"BZh9", UNPACK),
    (b"\xfd7zXZ", UNPACK),
    (b"7z\xbc\xaf", UNPACK),
    (b"\x89PNG", SCREENSHOT),
    (b"\xff\xd8\xff", SCREENSHOT),
    (
        b"(dp0\n",
        "is a pickle of protocol 0. Save it again with torch.cuda.memory._dump_snapshot, or protocol 2 to 5.",
    ),
];

/// A tool may have reordered the keys, and a log in JSON may have some of the same ones.
static SAVED: LazyLock<Regex> = LazyLock::new(|| {
    let first =
        r#"schema"\s*:\s*\d+\s*,\s*"kind"|kind"\s*:\s*"(report|max|scan)"|largest"|verdict"|breakdown""#;
    let anywhere = r#"kind"\s*:\s*"report"|peak_is_lower_bound""#;
    Regex::new(&format!(r#"(?s-u)^\s*\{{(\s*"({first}|allocator")|.*"({anywhere}))"#))
        .expect("the pattern is valid")
});

pub enum Kind {
    Pickle,
    Saved,
    Text,
}

pub struct Input<'a> {
    head: Vec<u8>,
    rest: Box<dyn Read + 'a>,
}

impl<'a> Input<'a> {
    pub fn open(source: impl Read + 'a) -> io::Result<Self> {
        let packed = Self::peek(source)?;
        let plain = if packed.head.starts_with(b"\x1f\x8b\x08") {
            Self::peek(flate2::read::MultiGzDecoder::new(packed.stream()))?
        } else if packed.head.starts_with(b"\x28\xb5\x2f\xfd") {
            Self::peek(zstd::Decoder::new(packed.stream())?)?
        } else {
            packed
        };
        // Only a byte order mark makes this change anything.
        Self::peek(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(plain.stream()))
    }

    fn peek(mut rest: impl Read + 'a) -> io::Result<Self> {
        let mut head = Vec::new();
        rest.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
        // A terminal would wait for a second Ctrl-D.
        let has_ended = head.len() < HEAD_BYTES as usize;
        Ok(Self { head, rest: if has_ended { Box::new(io::empty()) } else { Box::new(rest) } })
    }

    pub fn stream(self) -> impl Read + 'a {
        Cursor::new(self.head).chain(self.rest)
    }

    pub fn kind(&self) -> Result<Kind, Refusal> {
        let head = self.head.as_slice();
        if let Some((_, refusal)) = FOREIGN.iter().find(|(magic, _)| head.starts_with(magic)) {
            return Err(Refusal((*refusal).into()));
        }
        // A log that was rotated while open has runs of zeros, so those alone don't make a file binary.
        let is_stray = |byte: &&u8| matches!(**byte, 1..=6 | 14..=26 | 28..=31);
        let filled = head.iter().filter(|byte| **byte != 0).count();
        match head {
            [] => Err(Refusal(format!("is empty. {WANTED}"))),
            [0x80] | [0x80, 2..=9, ..] => Ok(Kind::Pickle),
            _ if SAVED.is_match(head) => Ok(Kind::Saved),
            _ if filled == 0 || head.iter().filter(is_stray).count() > 2 + filled / 30 => {
                Err(Refusal(format!("is neither text nor a pickle of protocol 2 to 5. {WANTED}")))
            }
            _ => Ok(Kind::Text),
        }
    }
}
