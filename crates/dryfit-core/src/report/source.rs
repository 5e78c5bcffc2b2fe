//! Quoting the user's code.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use super::Report;

const MAX_SOURCE_BYTES: u64 = 4 << 20;
const MAX_CHARACTERS: usize = 160;

impl Report {
    /// The start of that line, if the file can still be read. Only a fresh rehearsal quotes it: any other
    /// report may come from another machine, where the same path held other code.
    pub(super) fn source_line(&self, file: &str, line: u32) -> Option<String> {
        let opened =
            (self.ran_to_its_end.is_some() && Path::new(file).is_file()).then(|| File::open(file))?;
        let mut lines = BufReader::new(opened.ok()?.take(MAX_SOURCE_BYTES)).split(b'\n');
        let code = lines.nth(line.checked_sub(1)? as usize)?.ok()?;
        Some(shortened(String::from_utf8_lossy(&code).trim(), MAX_CHARACTERS))
    }
}

pub(super) fn shortened(code: &str, room: usize) -> String {
    let cut = if code.chars().count() > room { "..." } else { "" };
    code.chars().take(room).chain(cut.chars()).collect()
}
