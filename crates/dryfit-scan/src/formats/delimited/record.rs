//! Splits a table's text into records.
//!
//! CSV libraries let a stray quote swallow the rows after it. Here a record whose quotes don't pair ends
//! with its first line, so it costs one row, and is reported.

use std::borrow::Cow;
use std::ops::Range;

use memchr::{memchr, memchr3};

use crate::text::{count_line_breaks, first_line, line_break};

#[derive(Clone)]
struct Field {
    span: Range<usize>,
    is_quoted: bool,
}

#[derive(Clone, Default)]
pub struct Record {
    fields: Vec<Field>,
    /// With the line break that ends it.
    pub bytes: usize,
    pub lines: u64,
    /// Some quotes didn't pair, and were taken as plain characters.
    pub has_stray_quote: bool,
}

/// Where a quoted field ends.
enum Closing {
    At { quote: usize, next: usize },
    Stray,
}

/// `start` follows the opening quote. None if `text` can't tell yet.
fn closing(text: &[u8], mut start: usize, delimiter: u8, is_all: bool) -> Option<Closing> {
    loop {
        let Some(offset) = memchr(b'"', &text[start..]) else { return is_all.then_some(Closing::Stray) };
        let quote = start + offset;
        let spaces = text[quote + 1..].iter().take_while(|&&byte| byte == b' ' && byte != delimiter).count();
        let next = quote + 1 + spaces;
        match text.get(next) {
            Some(b'"') if spaces == 0 => start = next + 1,
            None if !is_all => return None,
            Some(&byte) if byte != delimiter && byte != b'\n' && byte != b'\r' => {
                return Some(Closing::Stray);
            }
            _ => return Some(Closing::At { quote, next }),
        }
    }
}

impl Record {
    /// Reads the record that begins `text`. False if it may go on past the end of `text`.
    pub fn parse(&mut self, text: &[u8], delimiter: u8, is_all: bool) -> bool {
        let parsed = self.split(text, delimiter, is_all);
        if parsed && self.has_stray_quote && self.lines > 1 {
            return self.parse_line(text, delimiter, is_all);
        }
        parsed
    }

    /// Reads only the first line, whose last quote is then left open.
    pub fn parse_line(&mut self, text: &[u8], delimiter: u8, is_all: bool) -> bool {
        first_line(text, is_all)
            .is_some_and(|(length, ending)| self.split(&text[..length + ending], delimiter, true))
    }

    fn split(&mut self, text: &[u8], delimiter: u8, is_all: bool) -> bool {
        self.fields.clear();
        (self.lines, self.has_stray_quote) = (1, false);
        // Joining files with `cat` leaves their byte-order marks inside.
        let mut start = if text.starts_with("\u{feff}".as_bytes()) { 3 } else { 0 };
        loop {
            let spaces = text[start..].iter().take_while(|&&byte| byte == b' ' && byte != delimiter).count();
            let opening = start + spaces + 1;
            let quoted = match text.get(opening - 1) {
                Some(b'"') => match closing(text, opening, delimiter, is_all) {
                    None => return false,
                    Some(Closing::At { quote, next }) => Some((opening..quote, next)),
                    // After a space, a quote is plain text to most readers.
                    Some(Closing::Stray) => {
                        self.has_stray_quote |= spaces == 0;
                        None
                    }
                },
                _ => None,
            };
            let is_quoted = quoted.is_some();
            let (span, end) = quoted.unwrap_or_else(|| {
                let end = memchr3(delimiter, b'\n', b'\r', &text[start..])
                    .map_or(text.len(), |offset| start + offset);
                (start..end, end)
            });
            if is_quoted {
                self.lines += count_line_breaks(&text[span.clone()]);
            }
            self.fields.push(Field { span, is_quoted });
            let ending = match text.get(end) {
                Some(&byte) if byte == delimiter => {
                    start = end + 1;
                    continue;
                }
                Some(_) => line_break(&text[end..], is_all),
                None => is_all.then_some(0),
            };
            self.bytes = end + ending.unwrap_or(0);
            return ending.is_some();
        }
    }

    pub fn width(&self) -> usize {
        self.fields.len()
    }

    pub fn cell<'a>(&self, text: &'a [u8], index: usize) -> Cow<'a, [u8]> {
        let Some(field) = self.fields.get(index) else { return Cow::Borrowed(b"") };
        let mut rest = &text[field.span.clone()];
        if !field.is_quoted || memchr(b'"', rest).is_none() {
            return rest.into();
        }
        let mut cell = Vec::with_capacity(rest.len());
        while let Some(quote) = memchr(b'"', rest) {
            cell.extend_from_slice(&rest[..=quote]);
            rest = &rest[quote + 2..];
        }
        cell.extend_from_slice(rest);
        cell.into()
    }

    /// The fields up to the last that isn't blank.
    pub fn filled_width(&self, text: &[u8]) -> usize {
        // Ctrl-Z ends files from DOS.
        let is_filled = |field: &Field| !matches!(text[field.span.clone()].trim_ascii(), b"" | b"\x1a");
        self.fields.iter().rposition(is_filled).map_or(0, |last| last + 1)
    }

    pub fn is_one_quoted_field(&self) -> bool {
        matches!(&self.fields[..], [field] if field.is_quoted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn records(text: &[u8], window: usize) -> Vec<(Vec<String>, u64, bool)> {
        let (mut record, mut found, mut start, mut end) = (Record::default(), Vec::new(), 0, 0);
        while start < text.len() {
            let view = &text[start..end];
            if !record.parse(view, b',', end == text.len()) {
                end = text.len().min(end + window);
                continue;
            }
            let cells =
                (0..record.width()).map(|index| String::from_utf8_lossy(&record.cell(view, index)).into());
            found.push((cells.collect(), record.lines, record.has_stray_quote));
            start += record.bytes;
        }
        found
    }

    fn scrawl(random: &mut fastrand::Rng, length: usize) -> String {
        (0..random.usize(0..length))
            .map(|_| *random.choice(&["a", " ", ",", "\"", "\n", "\r", "\r\n", "é"]).unwrap())
            .collect()
    }

    #[test]
    fn reads_back_what_a_writer_quoted() {
        let mut random = fastrand::Rng::with_seed(0);
        for _ in 0..2000 {
            let table: Vec<Vec<_>> =
                (0..3).map(|_| (0..3).map(|_| scrawl(&mut random, 5)).collect()).collect();
            let quoted = |cell: &String| match cell.contains([',', '"', '\n', '\r']) {
                true => format!("\"{}\"", cell.replace('"', "\"\"")),
                false => cell.clone(),
            };
            let lines: Vec<_> =
                table.iter().map(|row| row.iter().map(quoted).collect::<Vec<_>>().join(",")).collect();
            let text = lines.join(random.choice(["\n", "\r\n", "\r"]).unwrap());
            let read = records(text.as_bytes(), random.usize(1..9));
            assert_eq!(read.iter().map(|(cells, ..)| cells.clone()).collect::<Vec<_>>(), table, "{text:?}");
            assert!(read.iter().all(|(.., has_stray_quote)| !has_stray_quote));
        }
    }

    #[test]
    fn any_text_reads_alike_through_any_window_and_loses_no_line() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let text = scrawl(&mut random, 20) + "a";
            let whole = records(text.as_bytes(), text.len());
            assert_eq!(records(text.as_bytes(), random.usize(1..4)), whole, "{text:?}");
            assert_eq!(
                whole.iter().map(|(_, lines, _)| lines).sum::<u64>(),
                count_line_breaks(text.as_bytes()) + 1
            );
        }
    }
}
