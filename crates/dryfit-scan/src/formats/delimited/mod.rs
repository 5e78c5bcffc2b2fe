//! CSV, TSV and their like.

mod layout;
mod record;

use serde_json::value::RawValue;

use super::cells::{Cells, Flaw};
use super::{Format, Reader, Stop};
use crate::columns::Survey;
use crate::text::{Text, decode};
use layout::Layout;
use record::Record;

pub fn read(text: &mut Text, format: Format, reader: &mut Reader) -> Result<(), Stop> {
    let expected = if format == Format::Tsv { b'\t' } else { b',' };
    let Some(layout) = layout::detect(text, expected, reader.request)? else { return Ok(()) };
    let Layout { delimiter, names: header, has_header, .. } = &layout;
    let names = distinct(header);
    let mut survey = Survey::default();
    for (index, name) in names.iter().enumerate() {
        let rows = layout.sample.iter().filter(|row| {
            row.cells.len() == names.len() || row.cells.len() > index && layout.sample.len() < 10
        });
        let path = [name.clone()];
        [""].into_iter()
            .chain(rows.map(|row| row.cells[index].as_str()))
            .for_each(|cell| survey.written(&path, cell));
    }
    let chosen = reader.choose(&survey, reader.wanted());
    let column = chosen.map_err(|stop| match stop {
        Stop::File(message) if !has_header => {
            format!("{message} It seems to have no header; if it has, give --header.").into()
        }
        other => other,
    })?;
    let ledger = &mut reader.pool.ledger;
    ledger.file().format = if *delimiter == b'\t' { Format::Tsv } else { Format::Csv }.name();
    if let Some(line) = layout.title_end {
        ledger.remark(format!("the text down to line {line} was taken as a title, and skipped."));
    }
    if !has_header && reader.request.header.is_none() {
        ledger.remark(
            "it seems to have no header, so its columns are numbered from 0. If it has, give --header.",
        );
    }

    let position = |path: &[String]| names.iter().position(|name| path == [name.as_str()]);
    let index = position(&column.path).unwrap_or_default();
    let companion = column.companion.as_deref().and_then(position).unwrap_or(usize::MAX);
    let mut cells = Cells::new(move |meter, cell, companion| {
        let (cell, companion) = (meter.decode(cell)?, decode(companion));
        let companion = (!companion.is_empty()).then(|| serde_json::from_str::<&RawValue>(&companion));
        meter.written(
            column.kind,
            &cell,
            companion.transpose().map_err(|_| "has a mask or tools that aren't JSON")?,
        )
    });
    let mut record = Record::default();
    while !(text.is_all && text.window().is_empty()) {
        let window = text.window();
        if !record.parse(window, *delimiter, text.is_all) {
            text.widen()?;
            continue;
        }
        if record.lines > 1 && record.width() != names.len() && record.filled_width(window) > names.len() {
            // Two stray quotes have met. Each line is better read alone.
            record.parse_line(window, *delimiter, text.is_all);
        }
        let line = text.line;
        let row = text.advance(record.bytes, record.lines);
        if record.filled_width(row) == 0 && !(names.len() == 1 && record.is_one_quoted_field()) {
            // Loaders skip a blank line, but keep a row of empty cells.
            let is_kept_by_loaders = record.width() > 1;
            if !(is_kept_by_loaders && reader.request.keep_empty) {
                reader.pool.ledger.empty_rows += u64::from(is_kept_by_loaders);
                continue;
            }
        }
        let flaw = flaw(&record, row, &layout, index, line);
        cells.push(line, [&record.cell(row, index), &record.cell(row, companion)], flaw, reader.pool)?;
    }
    cells.flush(reader.pool)
}

/// Names for the columns that have none, or share one, as pandas gives them.
fn distinct(header: &[String]) -> Vec<String> {
    let mut seen = std::collections::HashMap::<&str, usize>::new();
    let names = header.iter().enumerate().map(|(index, name)| {
        match (name.trim(), *seen.entry(name.trim()).and_modify(|count| *count += 1).or_default()) {
            ("", _) => format!("Unnamed: {index}"),
            (name, 0) => name.into(),
            (name, earlier) => format!("{name}.{earlier}"),
        }
    });
    names.collect()
}

fn flaw(record: &Record, row: &[u8], layout: &Layout, index: usize, line: u64) -> Option<Flaw> {
    let (width, expected) = (record.width(), layout.names.len());
    let misfit = || format!("has {width} {}, not {expected}", if width == 1 { "field" } else { "fields" });
    let is_unreadable = width <= index || (width > expected && record.filled_width(row) > expected);
    if record.has_stray_quote {
        let reason = "has a quote that isn't closed or doubled";
        return Some(match is_unreadable {
            true => Flaw::Unreadable(format!("{reason}, and {}", misfit())),
            false => Flaw::Doubtful(format!(
                "{reason}; it was read as plain text, but a loader may join it to the next rows"
            )),
        });
    }
    if is_unreadable {
        return Some(Flaw::Unreadable(misfit()));
    }
    // A header may end in separators that the rows don't have.
    if width < expected && layout.names[width..].iter().any(|name| !name.trim().is_empty()) {
        return Some(Flaw::Doubtful(misfit()));
    }
    if record.lines > 1 && expected > 1 && holds_rows(row, layout) {
        let last = line + record.lines - 1;
        return Some(Flaw::Doubtful(format!(
            "is quoted down to line {last}, over lines that look like rows of their own"
        )));
    }
    let is_header =
        || (0..width.min(expected)).all(|index| *record.cell(row, index) == *layout.names[index].as_bytes());
    (layout.has_header && expected > 1 && is_header()).then(|| Flaw::Doubtful("repeats the header".into()))
}

/// Two stray quotes make a valid field of all the rows between them.
fn holds_rows(row: &[u8], layout: &Layout) -> bool {
    let mut lines = row.split(|byte| matches!(byte, b'\n' | b'\r')).filter(|line| !line.is_empty());
    let is_row = |line: &[u8]| {
        // In prose, a space follows a comma.
        let separates = |&at: &usize| layout.delimiter == b'\t' || line.get(at + 1) != Some(&b' ');
        memchr::memchr_iter(layout.delimiter, line).filter(separates).count() == layout.names.len() - 1
    };
    lines.all(is_row)
}
